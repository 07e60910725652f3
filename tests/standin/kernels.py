"""Runs one operation on the stand-in: by the CPU's kernel, and under CUDA's rules."""

import re
import traceback

import torch

from tests.standin.memory import (
    CPU,
    NAME,
    RUINED,
    as_device_tensor,
    as_host_tensor,
    gpu,
    is_on_device,
)

_COPIES = {"copy_", "_copy_from", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}

# The host needs the results of these, or their sizes, before it can go on.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_coalesce"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}

# The CPU's kernels raise these where a GPU's would trip an assertion.
_BAD_INDEX = re.compile(r"out of (bounds|range|DATA bounds)|idx < num_embeddings|valid range")
# torch finds these from shapes alone, before it starts a kernel on any device.
_BAD_SHAPE = re.compile(r"Dimension out of range|with size 0")


class Kernel:
    def __init__(self, operation):
        self._operation = operation
        self._name = operation._schema.name.removeprefix("aten::")
        self._takes_tensor = [str(each.type) == "Tensor" for each in operation._schema.arguments]

    def __call__(self, *args, **kwargs):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            gpu.synchronize()
            self._refuse_mixed_devices(args, kwargs)
            if self._makes_the_host_wait(args):
                gpu.waits += 1
            views = _Views()
            args = _mapped(views.to_host, args)
            kwargs = {name: _mapped(views.to_host, value) for name, value in kwargs.items()}
            return _mapped(views.to_device, self._run_on_the_cpu(args, kwargs))

    def _run_on_the_cpu(self, args, kwargs):
        # A number that torch had wrapped in a tensor arrives bare, and needs another overload.
        wanted = zip(self._takes_tensor, args, strict=False)
        unwrapped = any(is_tensor and isinstance(arg, int | float) for is_tensor, arg in wanted)
        operation = self._operation.overloadpacket if unwrapped else self._operation
        try:
            return operation(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if _BAD_SHAPE.search(str(error)) or not _BAD_INDEX.search(str(error)):
                raise
            gpu.ruined_by = self._traceback(error)
            raise RuntimeError(RUINED) from None

    def _refuse_mixed_devices(self, args, kwargs):
        """CUDA allows copies, CPU indices into a device tensor, and some CPU scalars."""
        if self._name in _COPIES:
            return
        indexes = self._name in _INDEXING
        operands = [args[0], *args[2:]] if indexes else args
        tensors = _tensors_in([*operands, *kwargs.values()])
        if indexes or "fill" in self._name or torch.Tag.pointwise in self._operation.tags:
            tensors = [each for each in tensors if each.dim()]
        if any(each.is_cpu for each in tensors) and any(map(is_on_device, _tensors_in(args))):
            message = f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu"
            gpu.mixed.append(self._traceback(message))
            raise RuntimeError(message)

    def _makes_the_host_wait(self, args):
        if self._name == "copy_":
            return args[0].is_cpu
        if self._name == "index":
            return any(index.dtype == torch.bool for index in _tensors_in(args[1]))
        return self._name in _WAITING

    def _traceback(self, cause):
        return f"{''.join(traceback.format_stack(limit=20))}{self._operation}: {cause}"


class _Views:
    """Turns one operation's arguments into CPU tensors, and its results into device tensors."""

    def __init__(self):
        self._arguments = {}  # By the id of each CPU view: that view, and the argument behind it.

    def to_host(self, value):
        if isinstance(value, torch.device) and value.type == NAME:
            return CPU
        if not isinstance(value, torch.Tensor):
            return value
        view = as_host_tensor(value) if is_on_device(value) else value
        self._arguments[id(view)] = view, value
        return view

    def to_device(self, result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) not in self._arguments:
            owns_memory = result.layout == torch.strided and result.untyped_storage().resizable()
            return as_device_tensor(result if owns_memory else result.clone())
        _, argument = self._arguments[id(result)]
        if argument.shape != result.shape:  # It was an empty `out=`, which the kernel has resized.
            moved = as_device_tensor(result)
            argument.set_(moved.untyped_storage(), 0, moved.shape, moved.stride())
        return argument


def _mapped(function, value):
    if isinstance(value, list | tuple):
        items = [_mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []
