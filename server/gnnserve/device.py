"""The device that runs the model: choosing it, its memory, and what its failures mean."""

from typing import Any

import torch

from gnnserve.errors import ConfigError, TooLargeError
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
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def make_current(device: torch.device) -> None:
    """For this thread, so that a bare "cuda" in the model means the device that serves."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_bytes()
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def allocated_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch might succeed. torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, TooLargeError | MemoryError | torch.OutOfMemoryError) or any(
        sign in str(error)
        for sign in ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED")
    )


def is_fatal(error: BaseException) -> bool:
    """Whether the CUDA context is ruined, so that nothing can be computed until a restart."""
    return "CUDA error" in str(error) and not is_out_of_memory(error)


def numpy_dtype(dtype: torch.dtype) -> Any:
    return torch.empty(0, dtype=dtype).numpy().dtype
