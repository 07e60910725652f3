"""This module chooses the model's device, measures its memory and interprets its failures."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from gnnserve.errors import ConfigError, DeviceFailedError, TooLargeError, summary
from gnnserve.resources import free_host_bytes

log = logging.getLogger("gnnserve")

CPU = torch.device("cpu")
DEVICE_FILES = Path("/dev")


def select_device(name: str) -> torch.device:
    """Return the device for a --device value. Raise ConfigError if a named GPU cannot be used."""
    if name == "cpu":
        return CPU
    try:
        return _working_gpu(name.partition(":")[2])
    except (AssertionError, RuntimeError) as error:
        # torch raises AssertionError if it was built without CUDA.
        cause = summary(error) if torch.version.cuda else "this torch has no CUDA support"
    if name != "auto":
        raise ConfigError(
            f"--device {name} was asked for, but it cannot be used: {cause}."
            " Use --device cpu or auto"
        )
    if _has_visible_gpu():
        log.warning("This machine has a GPU that cannot be used, so the CPU serves: %s", cause)
    return CPU


def _working_gpu(number: str) -> torch.device:
    """Return a GPU once it has run a kernel. If it cannot, the error raised gives the cause."""
    # Starting CUDA fails if, for example, the driver is too old.
    torch.cuda.init()
    index = int(number) if number else torch.cuda.current_device()
    count = torch.cuda.device_count()
    if index >= count:
        raise RuntimeError(f"the last GPU is cuda:{count - 1}")
    device = torch.device("cuda", index)
    # Running a kernel fails if the GPU is so old that torch has no code for it.
    torch.ones(1, device=device).item()
    return device


def _has_visible_gpu() -> bool:
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden_on_purpose and any(DEVICE_FILES.glob("nvidia[0-9]*"))


def allow_tf32(device: torch.device, allowed: bool) -> None:
    """Allow or forbid TF32 arithmetic on a GPU, for the whole process.

    TF32 keeps 10 bits of mantissa, which is too few for exact answers.
    """
    if device == CPU:
        return
    backends: Any = torch.backends
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    backends.cudnn.allow_tf32 = allowed
    # From torch 2.9, an operation with no precision of its own inherits `backends.fp32_precision`,
    # so each operation's precision is set explicitly.
    if hasattr(backends, "fp32_precision"):
        for operation in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            operation.fp32_precision = "tf32" if allowed else "ieee"


def make_current(device: torch.device) -> None:
    """Make `device` the calling thread's current GPU.

    On this thread, torch then takes the name "cuda", with no number, to mean `device`.
    """
    if device != CPU:
        torch.get_device_module(device).set_device(device)


def free_bytes(device: torch.device) -> int:
    """Return a device's free memory, including what torch has reserved but is not using."""
    if device == CPU:
        return free_host_bytes()
    gpu = torch.get_device_module(device)
    unreserved, _ = gpu.mem_get_info(device)
    return int(unreserved + gpu.memory_reserved(device) - gpu.memory_allocated(device))


def allocated_bytes(device: torch.device) -> int:
    """Return the memory that tensors take on a GPU, or 0 for the CPU."""
    if device == CPU:
        return 0
    return int(torch.get_device_module(device).memory_allocated(device))


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out, so that a smaller batch might succeed."""
    if isinstance(error, TooLargeError | MemoryError | torch.OutOfMemoryError):
        return True
    # When memory runs out, torch's CPU allocator and CUDA's libraries raise a plain RuntimeError,
    # so its text must be searched. Other classes of error are not searched, because their text may
    # quote a caller's ids, and an id could contain these words.
    signs = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def require_working(device: torch.device) -> None:
    """Check that the device can still compute, by waiting for the work that is queued on it.

    CUDA has two kinds of error, and their text does not tell them apart. If CUDA refuses to launch
    a kernel, for example because it is too large, only that one call fails. If a running kernel
    goes wrong, for example by an index out of range, every later CUDA call in the process fails as
    well. So this function makes one more call, and sees whether it fails.

    Raises:
        DeviceFailedError: Nothing can be computed on the device until the process is restarted.
    """
    if device == CPU:
        return
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError as error:
        raise DeviceFailedError(f"{device} has stopped working: {summary(error)}") from error


def numpy_dtype(dtype: torch.dtype) -> Any:
    return torch.empty(0, dtype=dtype).numpy().dtype
