"""This module turns edges into a torch sparse matrix, for models that take `adj_t`."""

import warnings

import torch
from torch import Tensor
from torch_geometric.index import index2ptr

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)
warnings.filterwarnings("ignore", "Sparse invariant checks", module=__name__)


def adj_t(edge_index: Tensor, values: Tensor, shape: tuple[int, int], layout: str) -> Tensor:
    """Return edges as a "csr" or "coo" matrix with a row for each target node.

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
    size = (*shape, *values.shape[1:])
    if layout == "coo":
        indices = edge_index.flip(0)
        return torch.sparse_coo_tensor(indices, values, size, check_invariants=False).coalesce()
    starts = index2ptr(edge_index[1], shape[0])
    return torch.sparse_csr_tensor(starts, edge_index[0], values, size, check_invariants=False)
