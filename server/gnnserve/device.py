"""The device that runs the model: choosing it, its memory, and what its failures mean."""

from typing import Any

import torch

from gnnserve.errors import ConfigError, DeviceFailedError, TooLargeError, summary
from gnnserve.resources import free_host_bytes

CPU = torch.device("cpu")


def select_device(name: str) -> torch.device:
    """Resolve a --device value. Raises ConfigError if this machine has no such device."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return CPU
    if not count:
        cause = "no GPU is visible" if torch.version.cuda else "this torch has no CUDA support"
        raise ConfigError(f"--device {name} was asked for, but {cause}. Use --device cpu or auto")
    _, _, number = name.partition(":")
    index = int(number) if number else torch.cuda.current_device()
    if index >= count:
        raise ConfigError(f"--device {name} was asked for, but the last GPU is cuda:{count - 1}")
    return torch.device("cuda", index)


def allow_tf32(device: torch.device, allowed: bool) -> None:
    """TF32 keeps 10 bits of mantissa, too few for exact answers. torch has one switch a process."""
    if device != CPU:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def make_current(device: torch.device) -> None:
    """Make a bare "cuda" in the model mean the device that serves, on the calling thread."""
    if device != CPU:
        torch.get_device_module(device).set_device(device)


def free_bytes(device: torch.device) -> int:
    """Memory that torch has reserved and is not using counts as free."""
    if device == CPU:
        return free_host_bytes()
    gpu = torch.get_device_module(device)
    unreserved, _ = gpu.mem_get_info(device)
    return int(unreserved + gpu.memory_reserved(device) - gpu.memory_allocated(device))


def allocated_bytes(device: torch.device) -> int:
    return 0 if device == CPU else int(torch.get_device_module(device).memory_allocated(device))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch might succeed."""
    if isinstance(error, TooLargeError | MemoryError | torch.OutOfMemoryError):
        return True
    # torch's CPU allocator and CUDA's libraries raise a plain RuntimeError. The text of any other
    # error is never looked at, because it may quote a caller's ids.
    signs = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def require_working(device: torch.device) -> None:
    """Ask the device whether it can still compute. This waits for the work that it has in hand.

    CUDA has two kinds of error, and their text does not tell them apart. A launch that it refuses,
    for example for its size, fails once. A kernel that goes wrong, for example by an index out of
    range, ruins the process's context, and then every later call to CUDA fails as well.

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
