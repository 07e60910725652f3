"""Propagation as a sparse product, which never holds a message for each edge.

`embedding_bag` is torch's fastest one: on a CPU it takes under half the time of a CSR product.
It also keeps each node's edges in order, repeats and all, and has a maximum on CUDA.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch_geometric.index import index2ptr
from torch_geometric.nn import MessagePassing, aggr

_REDUCTIONS = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean", aggr.MaxAggregation: "max"}

# All that `message` may do. A comparison of numbers would miss one that clips only rare values.
_SCALING = {"mul", "__mul__", "__rmul__", "view", "reshape", "unsqueeze", "__getitem__"}
_SHAPE = {"size", "dim", "__get__", "__len__"}

_EDGES_PER_SPARE_ROW = 32


@dataclass(frozen=True)
class SparseAggregation:
    """A propagation that only reduces the rows of one keyword, perhaps weighted by another."""

    source: str
    weight: str | None
    reduction: str

    def __call__(
        self, x: Tensor, sources: Tensor, targets: Tensor, weights: Any, rows: int
    ) -> Tensor:
        """Reduce x[sources] into `rows` rows. `targets` must be sorted, and below `rows`."""
        if not len(sources):
            return x.new_zeros(rows, x.size(1))
        starts = index2ptr(targets, rows)
        if weights is not None:
            weights = weights.reshape(-1).to(x.dtype)
        mode = "max" if self.reduction == "max" else "sum"  # torch's own mean is slower
        found = embedding_bag(
            sources, x, starts, mode=mode, per_sample_weights=weights, include_last_offset=True
        )
        return (
            found.div_(starts.diff().clamp_(min=1)[:, None]) if self.reduction == "mean" else found
        )


def as_product(
    layer: MessagePassing, kwargs: dict[str, Any], per_edge: list[str], operations: set[str]
) -> SparseAggregation | None:
    """The product that a call of `propagate` looks like, given what its `message` did."""
    reduction = _REDUCTIONS.get(type(layer.aggr_module))
    captured = [
        name for name in layer.inspector.get_param_names("message") if name[-2:] in ("_i", "_j")
    ]
    if (
        reduction is None
        or any(
            getattr(type(layer), step) is not getattr(MessagePassing, step)
            for step in ("aggregate", "update")
        )
        or not operations <= _SHAPE | (_SCALING if per_edge and reduction != "max" else set())
        or len(per_edge) > 1
        or [name[-2:] for name in captured] != ["_j"]
        or layer.flow != "source_to_target"
    ):
        return None
    source = sides(kwargs.get(captured[0][:-2]))[0]
    if not isinstance(source, Tensor) or source.dim() != 2 or not torch.is_floating_point(source):
        return None
    weight = per_edge[0] if operations & _SCALING else None
    if weight and torch.promote_types(source.dtype, kwargs[weight].dtype) != source.dtype:
        return None  # The product would round the weights to the rows' type.
    return SparseAggregation(captured[0][:-2], weight, reduction)


def set_aside(edge_index: Tensor, needed: int) -> tuple[Tensor, int]:
    """Lead each edge whose target is not among the first `needed` rows into a spare row after them.

    Returns the new edges and the number of spare rows. Each spare row gets only a few edges,
    because a GPU adds up one row's edges in turn.
    """
    sources, targets = edge_index.unbind()
    is_needed = targets < needed
    spare = needed + torch.arange(len(targets), device=targets.device) // _EDGES_PER_SPARE_ROW
    led = torch.stack([sources.where(is_needed, 0), targets.where(is_needed, spare)])
    return led, len(targets) // _EDGES_PER_SPARE_ROW + 1


def sides(x: Any) -> tuple[Any, Any]:
    """The sources' rows and the targets', from one tensor or from a bipartite pair."""
    if isinstance(x, tuple | list):
        return x[0], x[0] if x[1] is None else x[1]
    return x, x
