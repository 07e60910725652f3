"""The stand-in's state and its memory: host memory that torch takes for a device's."""

import ctypes
import weakref
from dataclasses import dataclass, field

import torch
from torch.utils.dlpack import to_dlpack

NAME = "standin"
CPU = torch.device("cpu")
RUINED = "CUDA error: device-side assert triggered"

_DEFAULT_CAPACITY_BYTES = 8 << 30
_DLPACK_DEVICE_OFFSET = 8  # A DLTensor starts with a pointer, and then has its device's type.
_DLPACK_EXTENSION_DEVICE = 12  # torch reads this type as PrivateUse1.

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass
class Gpu:
    """What a test can set or look at. Its methods are those of `torch.cuda` that servers call."""

    capacity_bytes: int = _DEFAULT_CAPACITY_BYTES
    allocated_bytes: int = 0
    peak_bytes: int = 0
    largest_pinned_bytes: int = 0
    waits: int = 0
    ruined_by: str = ""  # The traceback of the operation that ruined the device.
    mixed: list[str] = field(default_factory=list)  # The tracebacks of those that mixed devices.

    def reset(self):
        """Forget all but the memory that tensors still hold."""
        self.__init__(allocated_bytes=self.allocated_bytes, peak_bytes=self.allocated_bytes)

    def synchronize(self, device=None):
        if self.ruined_by:
            raise RuntimeError(RUINED)

    def mem_get_info(self, device=None):
        return self.capacity_bytes - self.allocated_bytes, self.capacity_bytes

    def memory_allocated(self, device=None):
        return self.allocated_bytes

    def set_device(self, device):
        """There is only one."""

    def allocate(self, nbytes):
        if self.allocated_bytes + nbytes > self.capacity_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes")
        self.allocated_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)

    def release(self, nbytes):
        self.allocated_bytes -= nbytes


gpu = Gpu()


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def dispatch_keys(name):
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))


def as_device_tensor(host):
    """Hand a CPU tensor's memory over to a tensor on the device."""
    if host.layout != torch.strided:
        return _with_parts_moved(host, as_device_tensor)
    flat = torch.empty(1, dtype=host.dtype)  # DLPack needs memory, even for an empty tensor.
    if host.untyped_storage().nbytes():
        flat.set_(host.untyped_storage())
    gpu.allocate(flat.nbytes)
    capsule = to_dlpack(flat)
    address = _capsule_pointer(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET
    ctypes.c_int32.from_address(address).value = _DLPACK_EXTENSION_DEVICE
    tensor = torch._C._from_dlpack(capsule)
    weakref.finalize(tensor.untyped_storage(), gpu.release, flat.nbytes).atexit = False
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch.ops.aten.as_strided.default.redispatch(
            dispatch_keys("CPU"), tensor, host.shape, host.stride(), host.storage_offset()
        )


def as_host_tensor(tensor):
    """View a device tensor's memory as a CPU tensor. The view does not keep that memory alive."""
    if tensor.layout != torch.strided:
        return _with_parts_moved(tensor, as_host_tensor)
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = as_host_storage(tensor.untyped_storage())
    view = torch.empty(0, dtype=tensor.dtype)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def as_host_storage(storage):
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())


def _with_parts_moved(sparse, move):
    if sparse.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            move(sparse._indices()),
            move(sparse._values()),
            sparse.shape,
            is_coalesced=sparse.is_coalesced(),
            check_invariants=False,
        )
    if sparse.layout == torch.sparse_csr:
        parts = sparse.crow_indices(), sparse.col_indices(), sparse.values()
    else:
        parts = sparse.ccol_indices(), sparse.row_indices(), sparse.values()
    return torch.sparse_compressed_tensor(
        *map(move, parts), sparse.shape, layout=sparse.layout, check_invariants=False
    )
