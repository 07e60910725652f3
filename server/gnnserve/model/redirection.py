"""This module runs code that was written for one device on another.

A training script names its device in many ways: `x.to(device)`, `x.cuda()`, `device="cuda:1"`, or a
constant that was moved there once. The same code must run on the CPU to be packed and probed, and
then on whichever device serves. `moving.py` moves the tensors and devices that a model holds in its
attributes. This module intercepts torch calls while the code runs, and redirects any that still
name another GPU.
"""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from gnnserve.device import CPU

# These functions take a GPU's number as their first argument. `Module.to` calls `_parse_to`.
_TAKE_A_GPU_NUMBER = (torch.device, torch._C._nn._parse_to)


def names_a_gpu(module: Module) -> bool:
    """Return whether the code of a method of the user's own modules mentions "cuda".

    The code is searched instead of run, so that a mention in a rarely taken branch is found too.
    """
    classes = {cls for layer in module.modules() for cls in type(layer).__mro__}
    for cls in classes:
        if cls.__module__.partition(".")[0] in ("torch", "torch_geometric"):
            continue
        for name, method in vars(cls).items():
            if isinstance(method, FunctionType) and name != "__init__" and _says_cuda(method):
                return True
    return False


def _says_cuda(function: FunctionType) -> bool:
    words = (*function.__code__.co_names, *function.__code__.co_consts)
    return any(isinstance(word, str) and word.partition(":")[0] == "cuda" for word in words)


class Redirection(TorchFunctionMode):
    """A `Redirection` is a context that sends torch calls meant for any other GPU to `device`.

    For example, if `device` is the CPU, `x.cuda()` returns a tensor on the CPU. Only the thread
    that entered the context is affected.

    A call that asks for the CPU, such as `x.cpu()`, is never redirected, because the code may go on
    to call `.numpy()`.

    Attributes:
        was_needed: This becomes True as soon as anything has been redirected.
    """

    def __init__(self, device: torch.device = CPU) -> None:
        super().__init__()
        self.was_needed = False
        self._device = device
        # A tensor from another GPU is copied to our device only once, and the copy is reused. If
        # the model writes to the tensor, its later reads therefore see the write. This dict maps
        # the `id()` of such a tensor to the tensor and its copy.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: self._local(value) for name, value in (kwargs or {}).items()}
        args = [self._local(value) for value in args]
        # For `.cuda()` and `.type()`, `_redirected` is called only to update `was_needed`.
        if func is Tensor.cuda:
            gpu = args[1] if len(args) > 1 else kwargs.get("device")
            self._redirected("cuda" if gpu is None else gpu)
            return args[0].to(self._device)
        if func is Tensor.type and len(args) > 1:
            dtype = _dtype_of_gpu_type(args[1])
            if dtype:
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
        if given == -1:  # `get_device()` returns -1 for a tensor on the CPU.
            self.was_needed = True
            return CPU
        asked = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
        return self._device if self._is_another_gpu(asked) else given

    def _local(self, value: Any) -> Any:
        """Return an argument with each tensor from another GPU replaced by a copy on our device."""
        if type(value) in (list, tuple):
            return type(value)(map(self._local, value))
        if not isinstance(value, Tensor) or not self._is_another_gpu(value.device):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(self._device)
        return self._copies[id(value)][1]

    def _is_another_gpu(self, device: torch.device) -> bool:
        """Return whether a device is a GPU other than ours, and if so set `was_needed`.

        A plain "cuda" with no index means the current GPU. If we serve on a GPU, that is our own,
        because `make_current` has selected it.
        """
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
