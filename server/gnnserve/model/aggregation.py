"""This module runs `propagate` as a sparse aggregation, which stores no message for each edge.

A sparse aggregation multiplies the adjacency matrix by the node features. `embedding_bag` is
torch's fastest way to do that: on a CPU it takes under half the time of a CSR matrix product. It
also keeps each node's edges in order, including repeated ones, and can take a maximum on CUDA.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.index import index2ptr
from torch_geometric.nn import MessagePassing, aggr

_REDUCTIONS = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean", aggr.MaxAggregation: "max"}

# A sparse aggregation can replace a layer's `propagate` only if the layer's `message` uses nothing
# but the operations below, which scale a tensor or read its shape. The names of the operations are
# checked, because a comparison of results is not enough. For example, a `message` that clips very
# large values would give equal results on any test data that has no such values.
_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_SCALING_OPERATIONS = _PRODUCTS | {"view", "reshape", "unsqueeze", "__getitem__"}
_SHAPE_OPERATIONS = {"size", "dim", "__get__", "__len__"}

_EDGES_PER_SPARE_ROW = 32

# `torch.embedding_bag` takes these numbers for its modes.
_SUM = 0
_MAX = 2


@dataclass(frozen=True)
class SparseAggregation:
    """A `SparseAggregation` replaces a `propagate` call that only reduces the neighbours' rows.

    Attributes:
        source: This keyword of `propagate` holds the rows to reduce, and is usually "x".
        weight: This keyword of `propagate` holds the edge weights. It is None if there are none.
        reduction: The reduction is "sum", "mean" or "max".
    """

    source: str
    weight: str | None
    reduction: str

    def __call__(
        self, x: Tensor, sources: Tensor, targets: Tensor, weights: Any, num_rows: int
    ) -> Tensor:
        """Reduce `x[sources]` into `num_rows` rows.

        `targets` must be sorted, and each must be below `num_rows`.
        """
        if not len(sources):
            return x.new_zeros(num_rows, x.size(1))
        bounds = index2ptr(targets, num_rows)
        if self.reduction == "max":
            return reduce_rows(x, sources, bounds, "amax")
        sums = reduce_rows(x, sources, bounds, "sum", None if weights is None else weights.to(x))
        # A mean is taken as a sum and a division, because `embedding_bag`'s own mean is slower.
        return sums.div_(bounds.diff().clamp_(min=1)[:, None]) if self.reduction == "mean" else sums


def reduce_rows(
    table: Tensor, rows: Tensor, bounds: Tensor, reduction: str, weights: Tensor | None = None
) -> Tensor:
    """Return the "sum" or the "amax" of each group of a table's rows, or zeros for an empty group.

    Group i is `table[rows[bounds[i] : bounds[i + 1]]]`. A sum may have a weight for each of `rows`.
    """
    if weights is not None:
        weights = weights.reshape(-1)
    sums, *_ = torch.embedding_bag(table, rows, bounds, False, _SUM, False, weights, True)
    if reduction == "sum":
        return sums
    maxima, *_ = torch.embedding_bag(table, rows, bounds, False, _MAX, False, None, True)
    # PyG's maximum is NaN if any value is, but `embedding_bag` passes over most NaNs. The sums show
    # where they are. A sum is also NaN for opposite infinities, which are left alone.
    return maxima.masked_fill_(sums.isnan() & (maxima != torch.inf), torch.nan)


def as_sparse_aggregation(
    layer: MessagePassing, kwargs: dict[str, Any], per_edge: list[str], operations: list[str]
) -> SparseAggregation | None:
    """Return the sparse aggregation that can replace a call of `propagate`, or None if none can.

    `kwargs` are the call's keywords, and `per_edge` names those that have a row for each edge.
    `operations` names the torch functions that the layer's `message` was seen to call.
    """
    reduction = _plain_reduction(layer)
    if reduction is None or layer.flow != "source_to_target" or len(per_edge) > 1:
        return None

    allowed = _SHAPE_OPERATIONS
    if per_edge and reduction != "max":
        allowed = allowed | _SCALING_OPERATIONS
    # A second product could square the weights, which no trial would see if they were all 1.
    num_products = sum(name in _PRODUCTS for name in operations)
    if not allowed.issuperset(operations) or num_products > 1:
        return None

    source = _source_keyword(layer)
    if source is None:
        return None
    x, _ = source_and_target(kwargs.get(source))
    if not isinstance(x, Tensor) or x.dim() != 2 or not torch.is_floating_point(x):
        return None

    weight = per_edge[0] if num_products else None
    if weight and torch.promote_types(x.dtype, kwargs[weight].dtype) != x.dtype:
        return None  # A sparse aggregation would round the weights to the dtype of the rows.
    return SparseAggregation(source, weight, reduction)


def _plain_reduction(layer: MessagePassing) -> str | None:
    """Return "sum", "mean" or "max" if that is how the layer combines its messages, or else None.

    Also return None if the layer overrides `aggregate` or `update`, because it may then do more.
    """
    for step in ("aggregate", "update"):
        if getattr(type(layer), step) is not getattr(MessagePassing, step):
            return None
    return _REDUCTIONS.get(type(layer.aggr_module))


def _source_keyword(layer: MessagePassing) -> str | None:
    """Return the name of the one node feature that `message` takes, such as "x" for `x_j`.

    Return None unless `message` takes exactly one node feature, and takes it from the source node.
    """
    parameters = layer.inspector.get_param_names("message")
    gathered = [name for name in parameters if name.endswith(("_i", "_j"))]
    if len(gathered) == 1 and gathered[0].endswith("_j"):
        return str(gathered[0].removesuffix("_j"))
    return None


def set_aside(edge_index: Tensor, needed: int) -> tuple[Tensor, int]:
    """Send the unneeded edges to spare rows, whose results the caller will throw away.

    An edge is unneeded if its target is not among the first `needed` rows. The spare rows come
    after those. Unlike dropping the edges, this keeps the number of edges known, so the host need
    not wait for a GPU to count them.

    Return the new edges and the number of spare rows. Each spare row gets only a few edges. A GPU
    adds up the edges of one row one after another, so a single spare row would be slow.
    """
    sources, targets = edge_index.unbind()
    is_needed = targets < needed
    spare = needed + torch.arange(len(targets), device=targets.device) // _EDGES_PER_SPARE_ROW
    new_edges = torch.stack([sources.where(is_needed, 0), targets.where(is_needed, spare)])
    return new_edges, len(targets) // _EDGES_PER_SPARE_ROW + 1


def source_and_target(x: Any) -> tuple[Any, Any]:
    """Return the features of the source and target nodes, from one tensor or a bipartite pair."""
    if not isinstance(x, tuple | list):
        return x, x
    if x[1] is None:
        return x[0], x[0]
    return x[0], x[1]
