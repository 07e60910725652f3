"""Registers the stand-in with torch: a kernel for each operation, and the few that are special."""

from functools import partial

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils import backend_registration

from tests.standin.kernels import Kernel
from tests.standin.memory import (
    NAME,
    as_device_tensor,
    as_host_storage,
    as_host_tensor,
    dispatch_keys,
    gpu,
    is_on_device,
)

# These touch only sizes, strides and storages, so the CPU's kernel takes a device tensor as it is.
_DENSE_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "view_as_real"}
_DENSE_VIEWS |= {"is_set_to"}
_SPARSE_VIEWS = {"_indices", "_values", "indices", "values", "crow_indices", "col_indices"}
_SPARSE_VIEWS |= {"ccol_indices", "row_indices", "sparse_dim", "dense_dim", "_dimI", "_dimV"}
_SPARSE_VIEWS |= {"_nnz", "is_coalesced", "_coalesced_", "empty", "resize_", "resize_as_sparse_"}
_SPARSE_VIEWS |= {"_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"}
_SPARSE_VIEWS |= {"sparse_resize_", "sparse_resize_and_clear_"}
_VIEWS = {"CPU": _DENSE_VIEWS, "SparseCPU": _SPARSE_VIEWS, "SparseCsrCPU": _SPARSE_VIEWS}

_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")  # Its kernels last only as long as it does.


def register():
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    for (name, cpu_key), kernel in (_generic_kernels() | _special_kernels()).items():
        _library.impl(name, kernel, cpu_key.replace("CPU", "PrivateUse1"))
    module = torch.get_device_module(NAME)
    for name in ("synchronize", "mem_get_info", "memory_allocated", "set_device"):
        setattr(module, name, getattr(gpu, name))
    module.memory_reserved = gpu.memory_allocated  # The stand-in caches no memory.
    _pretend_to_pin()
    _let_cuda_mean_the_stand_in()
    _copy_storages_by_hand()


def _generic_kernels():
    """Make a kernel for each of the CPU's, by the operation's name and the CPU's dispatch key."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    kernels = {}
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace != "aten" or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        packet, _, overload = name.partition(".")
        for key in (key for key in _VIEWS if has_kernel(full_name, key)):
            operation = getattr(getattr(_aten, packet), overload or "default")
            if packet in _VIEWS[key]:
                kernels[name, key] = partial(operation.redispatch, dispatch_keys(key))
            else:
                kernels[name, key] = Kernel(operation)
    return kernels


def _special_kernels():
    return {
        ("copy_", "CPU"): Kernel(_aten.copy_.default),
        ("convolution", "CPU"): Kernel(_aten.convolution.default),
        ("resize_", "CPU"): _resize,
        ("_to_copy", "SparseCPU"): _copy_sparse,
        ("_to_copy", "SparseCsrCPU"): _copy_sparse,
        # Away from the CPU, torch's recurrent layers call fused cells, which only GPUs have.
        ("_thnn_fused_lstm_cell", "CPU"): _lstm_cell,
        ("_thnn_fused_gru_cell", "CPU"): _gru_cell,
    }


def _resize(tensor, size, memory_format=None):
    resized = tensor.new_empty(size)
    if kept := min(tensor.numel(), resized.numel()):
        resized.view(-1)[:kept] = tensor.reshape(-1)[:kept]
    return tensor.set_(resized.untyped_storage(), 0, resized.shape, resized.stride())


def _copy_sparse(tensor, device=None, dtype=None, **_):
    copy = _aten._to_copy(as_host_tensor(tensor) if is_on_device(tensor) else tensor, dtype=dtype)
    return as_device_tensor(copy) if (device or tensor.device).type == NAME else copy


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    write, forget, candidate, output = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = _biased(from_input, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, dim=1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new.lerp(hidden, (input_update + hidden_update).sigmoid()), from_input


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _pretend_to_pin():
    """torch's CPU build cannot pin memory, so the stand-in only notes how much was asked for."""
    empty = torch.empty

    def unpinned_empty(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        if pin_memory:
            gpu.largest_pinned_bytes = max(gpu.largest_pinned_bytes, tensor.nbytes)
        return tensor

    torch.empty = unpinned_empty


def _let_cuda_mean_the_stand_in():
    def cuda(tensor, *args, **kwargs):
        if has_torch_function_unary(tensor):  # A mode must see this call, as it would see torch's.
            return handle_torch_function(cuda, [tensor], tensor, *args, **kwargs)
        return tensor.to(NAME)

    torch.Tensor.cuda = cuda


def _copy_storages_by_hand():
    """The backend has no allocator, so torch's own copy of a bare storage would crash."""
    stock_clone, stock_cpu = torch.UntypedStorage.clone, torch.UntypedStorage.cpu

    def cpu(storage):
        if storage.device.type != NAME:
            return stock_cpu(storage)
        return stock_clone(as_host_storage(storage))

    def clone(storage):
        if storage.device.type != NAME:
            return stock_clone(storage)
        copy = torch.empty(0, dtype=torch.uint8).set_(cpu(storage))
        return as_device_tensor(copy).untyped_storage()

    torch.UntypedStorage.cpu, torch.UntypedStorage.clone = cpu, clone
