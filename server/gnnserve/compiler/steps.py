"""This module lays a stage's expressions out as a flat list of calls."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from gnnserve.compiler.blocks import EdgeBlock, NodeBlock
from gnnserve.compiler.expressions import (
    ABSENT,
    Aggregate,
    Apply,
    Attribute,
    Constant,
    Degree,
    Expression,
    Fill,
    FusedAggregate,
    Gather,
    GraphValue,
    IsSelfLoop,
    OverEdges,
    Uniform,
    UniformApply,
    Walk,
)

# A walk's own index arrays take about this many bytes for each edge.
_WALK_BYTES = 64

# `Steps.run` puts its three arguments in these slots.
_NODES, _WALKS, _GRAPH_VALUES = range(3)


class _Edges(NamedTuple):
    """`_Edges` says over which edges an expression is computed. `slot` holds their `EdgeBlock`."""

    walk: Walk
    slot: int


class Steps:
    """`Steps` is a list of calls. Each takes its arguments from numbered slots, and fills another.

    Attributes:
        walks: The steps need the edges of these walks.
        reads: The steps read each of these stored values, at the far ends of a walk or else at the
            nodes themselves.
        graph_values: The steps read the graph-level values that have these names.
        listing: This has a line of text for each value that the steps compute or read.
        node_bytes: The steps' results take at most this much memory for each node.
        edge_bytes: They take at most this much more for each edge.
    """

    def __init__(
        self,
        results: Sequence[Expression],
        kept: Collection[Expression],
        to_device: Callable[[Tensor], Tensor],
    ) -> None:
        """Lay out the calls that compute `results`. A value in `kept` is read and not computed."""
        self.walks: list[Walk] = []
        self.reads: list[tuple[Expression, Walk | None]] = []
        self.graph_values: set[str] = set()
        self.listing: list[str] = []
        self.node_bytes = _WALK_BYTES
        self.edge_bytes = _WALK_BYTES
        self._kept = kept
        self._to_device = to_device
        self._initial_slots: list[Any] = [None, None, None]
        self._calls: list[tuple[Callable[..., Any], tuple[int, ...], int]] = []
        self._slot_of: dict[Hashable, int] = {}
        self._result_slots = [self._slot(result, None) for result in results]

    def run(
        self, nodes: NodeBlock, walks: dict[Walk, EdgeBlock], graph_values: dict[str, Any]
    ) -> list[Tensor]:
        slots = self._initial_slots.copy()
        slots[_NODES] = nodes
        slots[_WALKS] = walks
        slots[_GRAPH_VALUES] = graph_values
        read = slots.__getitem__
        for function, arguments, result in self._calls:
            slots[result] = function(*map(read, arguments))
        return list(map(read, self._result_slots))

    def _slot(self, value: Expression, edges: _Edges | None) -> int:
        """Return the slot of a value for the nodes, or for `edges`. Add its calls if it is new."""
        if isinstance(value, Constant):
            is_tensor = isinstance(value.value, Tensor)
            return self._constant(self._to_device(value.value) if is_tensor else value.value)
        if isinstance(value, Uniform):
            edges = None
        if (value, edges) not in self._slot_of:
            if edges:
                self._slot_of[value, edges] = self._on_edges(value, edges)
                self.edge_bytes += value.form.row_bytes
            else:
                self._slot_of[value, edges] = self._on_nodes(value)
                self.node_bytes += value.form.row_bytes
            name = getattr(value, "name", type(value).__name__)
            self.listing.append(f"{'kept' if value in self._kept else name} {value.form}")
        return self._slot_of[value, edges]

    def _on_nodes(self, value: Expression) -> int:
        if isinstance(value, GraphValue):
            self.graph_values.add(value.name)
            return self._call(itemgetter(value.name), _GRAPH_VALUES)
        if value in self._kept or isinstance(value, Attribute):
            self.reads.append((value, None))
            return self._call(NodeBlock.read, _NODES, self._constant(value))
        if not isinstance(value, OverEdges):
            return self._row_by_row(value, None, _NODES)

        edges = self._edges_of(value)
        if isinstance(value, Degree):
            return self._call(EdgeBlock.degrees, edges.slot, self._constant(value.form.dtype))
        assert isinstance(value, Aggregate | FusedAggregate)
        reduction = self._constant(value.reduction)
        if isinstance(value, Aggregate):
            messages = self._slot(value.inputs[0], edges)
            return self._call(EdgeBlock.aggregate, edges.slot, messages, reduction)
        stored, weights, _ = value.inputs
        self.reads.append((stored, edges.walk))
        arguments = self._constant(stored), self._slot(weights, edges), reduction
        return self._call(EdgeBlock.aggregate_stored, edges.slot, *arguments)

    def _on_edges(self, value: Expression, edges: _Edges) -> int:
        if isinstance(value, Attribute):
            return self._call(EdgeBlock.attribute, edges.slot, self._constant(value))
        if isinstance(value, IsSelfLoop):
            return self._call(EdgeBlock.is_self_loop, edges.slot)
        if not isinstance(value, Gather):
            return self._row_by_row(value, edges, edges.slot)
        [of_nodes] = value.inputs
        if value.end is edges.walk.direction:
            return self._call(EdgeBlock.spread, edges.slot, self._slot(of_nodes, None))
        self.reads.append((of_nodes, edges.walk))
        return self._call(EdgeBlock.read, edges.slot, self._constant(of_nodes))

    def _row_by_row(self, value: Expression, edges: _Edges | None, block: int) -> int:
        inputs = [self._slot(each, edges) for each in value.inputs]
        if isinstance(value, Fill):
            return self._call(partial(_fill, value.form.shape), block, *inputs)
        assert isinstance(value, Apply | UniformApply)
        function = (
            partial(value.function, **dict(value.options)) if value.options else value.function
        )
        return self._call(function, *inputs)

    def _edges_of(self, value: OverEdges) -> _Edges:
        """Return the edges that an aggregation runs over, after its mask has picked them."""
        walk = value.walk
        mask = value.inputs[-1]
        if walk not in self.walks:
            self.walks.append(walk)
            self._slot_of[walk, ABSENT] = self._call(itemgetter(walk), _WALKS)
        if (walk, mask) not in self._slot_of:
            every_edge = _Edges(walk, self._slot_of[walk, ABSENT])
            is_picked = self._slot(mask, every_edge)
            self._slot_of[walk, mask] = self._call(EdgeBlock.pick, every_edge.slot, is_picked)
        return _Edges(walk, self._slot_of[walk, mask])

    def _constant(self, value: Any) -> int:
        self._initial_slots.append(value)
        return len(self._initial_slots) - 1

    def _call(self, function: Callable[..., Any], *arguments: int) -> int:
        result = self._constant(None)
        self._calls.append((function, arguments, result))
        return result


def _fill(shape: Any, block: NodeBlock | EdgeBlock, row: Tensor) -> Tensor:
    return row.expand([len(block) if length < 0 else length for length in shape])
