"""Runs code that was written for one device on another.

A training script names its device in many ways: `x.to(device)`, `x.cuda()`, `device="cuda:1"`, or a
constant that was moved there once. The same code must run on the CPU to be packed and probed, and
then on whichever device serves. `moving.py` brings along what a model holds, and this module
catches the rest as the code runs.
"""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from gnnserve.device import CPU

_TAKE_A_GPU_NUMBER = (torch.device, torch._C._nn._parse_to)  # `Module.to` calls the second.


def names_a_gpu(module: Module) -> bool:
    """Whether a method of the user's own modules says "cuda", even in a branch that seldom runs."""
    classes = {kind for layer in module.modules() for kind in type(layer).__mro__}
    methods = [
        method
        for kind in classes
        if kind.__module__.partition(".")[0] not in ("torch", "torch_geometric")
        for name, method in vars(kind).items()
        if isinstance(method, FunctionType) and name != "__init__"
    ]
    words = [word for it in methods for word in (*it.__code__.co_names, *it.__code__.co_consts)]
    return any(isinstance(word, str) and word.partition(":")[0] == "cuda" for word in words)


class Redirection(TorchFunctionMode):
    """Within this context, on this thread, whatever is meant for another GPU goes to `device`.

    The CPU is never redirected, because code that asks for it may go on to call `.numpy()`.

    Attributes:
        was_needed: Whether anything has been redirected.
    """

    def __init__(self, device: torch.device = CPU) -> None:
        super().__init__()
        self.was_needed = False
        self._device = device
        # Each tensor from another GPU is copied once, so that a write to it is seen by later reads.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # by id(): the tensor, and its copy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: self._local(value) for name, value in (kwargs or {}).items()}
        args = [self._local(value) for value in args]
        if func is Tensor.cuda:
            gpu = args[1] if len(args) > 1 else kwargs.get("device")
            self._redirected("cuda" if gpu is None else gpu)
            return args[0].to(self._device)
        if func is Tensor.type and len(args) > 1 and (dtype := _dtype_of_gpu_type(args[1])):
            self._redirected("cuda")
            return args[0].to(self._device, dtype)
        if func is Tensor.to and len(args) > 1:
            args[1] = self._redirected(args[1])
        if func in _TAKE_A_GPU_NUMBER and args and type(args[0]) is int:
            args[0] = self._redirected(args[0])
        if "device" in kwargs:
            kwargs["device"] = self._redirected(kwargs["device"])
        return func(*args, **kwargs)

    def _redirected(self, given: Any) -> Any:
        """Return the device to use in place of an argument. Other arguments pass unchanged."""
        if type(given) not in (torch.device, str, int):
            return given
        if given == -1:  # This is what `get_device()` gives for a tensor on the CPU.
            self.was_needed = True
            return CPU
        asked = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
        return self._device if self._is_another_gpu(asked) else given

    def _local(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._local, value))
        if not isinstance(value, Tensor) or not self._is_another_gpu(value.device):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(self._device)
        return self._copies[id(value)][1]

    def _is_another_gpu(self, device: torch.device) -> bool:
        """A GPU with no index is the current one, which `make_current` has made the right one."""
        is_ours = device.type == self._device.type and device.index in (None, self._device.index)
        if is_ours or device.type in ("cpu", "meta"):
            return False
        self.was_needed = True
        return True


def _dtype_of_gpu_type(given: Any) -> torch.dtype | None:
    """Return the dtype of a type such as `torch.cuda.FloatTensor`, which may be given as text."""
    if isinstance(given, str) and given.startswith("torch.cuda."):
        given = getattr(torch.cuda, given.removeprefix("torch.cuda."))
    return given.dtype if getattr(given, "is_cuda", False) else None
