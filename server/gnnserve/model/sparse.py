"""This module turns edges into a sparse matrix, for models that take `adj_t`."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch_geometric.index import index2ptr

from gnnserve.errors import ModelError

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)
warnings.filterwarnings("ignore", "Sparse invariant checks", module=__name__)

# Besides "csr" and "coo", a layout may be one of torch_sparse's. PyG's layers treat its matrices
# differently from torch's, and treat one that has no values differently from one of ones.
SPARSE_TENSOR = "SparseTensor"
SPARSE_TENSOR_WITHOUT_VALUES = "SparseTensor without values"


def layout_of(matrices: list[Any]) -> str:
    """Return the layout in which a model takes the `adj_t` of its edge types."""
    with_values = {matrix.has_value() for matrix in matrices if hasattr(matrix, "has_value")}
    if len(with_values) > 1:
        raise ModelError("either every SparseTensor must have values, or none of them")
    if with_values:
        return SPARSE_TENSOR if with_values.pop() else SPARSE_TENSOR_WITHOUT_VALUES
    is_coo = any(getattr(matrix, "layout", None) == torch.sparse_coo for matrix in matrices)
    return "coo" if is_coo else "csr"


def adj_t(edge_index: Tensor, values: Tensor, shape: tuple[int, int], layout: str) -> Any:
    """Return edges as a matrix of some layout, with a row for each target node.

    The entries of each row are sorted by source node, as they are in the matrices that torch makes.

    Raises:
        IndexError: An edge lies outside `shape`. This is checked only on the CPU.
    """
    # The sparse kernels of torch do not check their indices, so a bad index could crash the
    # process. Bad indices can arise at start-up, when the probe tries an optimisation that does not
    # suit the model. The probe runs on the CPU, so the check is made only there. On a GPU, it would
    # make the host wait for the device.
    if edge_index.is_cpu and edge_index.numel():
        last_source, last_target = edge_index.numpy().max(axis=1)
        if last_target >= shape[0] or last_source >= shape[1]:
            raise IndexError(f"an edge lies outside a matrix of shape {shape}")
    order = (edge_index[1] * shape[1] + edge_index[0]).argsort(stable=True)
    edge_index = edge_index[:, order]
    values = values[order]
    if layout.startswith(SPARSE_TENSOR):
        return _sparse_tensor(edge_index, values if layout == SPARSE_TENSOR else None, shape)
    size = (*shape, *values.shape[1:])
    if layout == "coo":
        indices = edge_index.flip(0)
        return torch.sparse_coo_tensor(indices, values, size, check_invariants=False).coalesce()
    starts = index2ptr(edge_index[1], shape[0])
    return torch.sparse_csr_tensor(starts, edge_index[0], values, size, check_invariants=False)


def _sparse_tensor(edge_index: Tensor, values: Tensor | None, shape: tuple[int, int]) -> Any:
    try:
        from torch_sparse import SparseTensor
    except ImportError:
        raise ModelError(
            "the model takes a torch_sparse.SparseTensor, so torch_sparse must be installed"
        ) from None
    sources, targets = edge_index.contiguous()
    return SparseTensor(
        row=targets, col=sources, value=values, sparse_sizes=shape, is_sorted=True, trust_data=True
    )
