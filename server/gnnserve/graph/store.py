"""The graph as it is stored. An overlay holds whatever has changed since.

- A graph is typed. A homogeneous one has one node type and one edge type.
- A *row* is a node's place in its type's arrays. An *edge id* is an edge's place in the user's
  `edge_index`, and in its type's attribute arrays.
- Nothing is mirrored, merged or dropped, and each node's edges keep the user's order, so that
  sums are taken in the order that the model was trained with.
- Arrays may be memory-mapped, and are never written to. They are checked on the way in, by
  `convert` or as they are read from a folder, and trusted from then on.
"""

from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cache, cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from gnnserve.graph.adjacency import Compressed
from gnnserve.graph.ids import Ids
from gnnserve.graph.kernels import NOTHING, Array, Indices

MAX_NODES = 2**31 - 1  # of one type: neighbours are stored as int32


class EdgeType(NamedTuple):
    source: str
    relation: str
    target: str


StoreKey: TypeAlias = str | EdgeType  # a node type or an edge type

NODE = "node"
EDGE = EdgeType(NODE, "to", NODE)


class Direction(Flag):
    """Which of a node's edges: those that enter it, those that leave it, or both."""

    NONE = 0
    IN = auto()
    OUT = auto()
    BOTH = IN | OUT


@cache
def traversals(
    edge_types: tuple[EdgeType, ...], directions: Direction
) -> list[tuple[EdgeType, Direction, str, str]]:
    """Each way to step from a node: (edge type, direction, near node type, far node type)."""
    return [
        (edge_type, direction, near, far)
        for edge_type in edge_types
        for direction, near, far in (
            (Direction.IN, edge_type.target, edge_type.source),
            (Direction.OUT, edge_type.source, edge_type.target),
        )
        if direction in directions
    ]


@dataclass(frozen=True)
class Nodes:
    count: int
    ids: Ids
    attributes: dict[str, Array]
    dead: ClassVar[Indices] = NOTHING  # only an overlay has any


@dataclass(frozen=True)
class Edges:
    incoming: Compressed  # CSC
    num_sources: int
    attributes: dict[str, Array]
    dead: ClassVar[Indices] = NOTHING

    @classmethod
    def build(cls, index: Indices, shape: tuple[int, int], attributes: dict[str, Array]) -> Self:
        """From an `edge_index` between shape[0] sources and shape[1] targets."""
        return cls(Compressed.build(index[1], index[0], shape[1]), shape[0], attributes)

    @property
    def count(self) -> int:
        return len(self.incoming.edge_ids)

    @property
    def is_sorted_by_target(self) -> bool:
        """An aggregation such as an LSTM may rely on it."""
        edge_ids = self.incoming.edge_ids
        return bool((edge_ids[1:] > edge_ids[:-1]).all())

    def adjacency(self, direction: Direction) -> Compressed:
        return self.incoming if direction is Direction.IN else self._outgoing

    def edge_index(self) -> Indices:
        """Every edge, in the user's order: [2, count]."""
        csc, index = self.incoming, np.empty((2, self.count), np.int64)
        index[0, csc.edge_ids] = csc.neighbours
        index[1, csc.edge_ids] = np.repeat(np.arange(len(csc.starts) - 1), np.diff(csc.starts))
        return index

    @cached_property
    def _outgoing(self) -> Compressed:
        """Built on first use: few models follow a leaving edge, so mostly only a change does."""
        sources, targets = self.edge_index()
        return Compressed.build(sources, targets, self.num_sources)


class _Counted(Protocol):
    @property
    def count(self) -> int: ...


N = TypeVar("N", bound=_Counted)
E = TypeVar("E", bound=_Counted)


class Typed(Generic[N, E]):
    """A store for each node type and each edge type."""

    nodes: dict[str, N]
    edges: dict[EdgeType, E]  # in training order

    @property
    def num_nodes(self) -> int:
        return sum(nodes.count for nodes in self.nodes.values())

    @property
    def num_edges(self) -> int:
        return sum(edges.count for edges in self.edges.values())

    @property
    def stores(self) -> dict[StoreKey, N | E]:
        return dict([*self.nodes.items(), *self.edges.items()])


@dataclass(frozen=True)
class Graph(Typed[Nodes, Edges]):
    nodes: dict[str, Nodes]
    edges: dict[EdgeType, Edges]
    constants: dict[str, Any] = field(default_factory=dict)  # graph-level arrays and JSON values
    version: int = 0

    @property
    def base(self) -> "Graph":
        return self

    @property
    def attribute_arrays(self) -> list[Array]:
        return [array for store in self.stores.values() for array in store.attributes.values()]

    @property
    def structure_arrays(self) -> list[Array]:
        ids = [array for nodes in self.nodes.values() for array in nodes.ids.arrays.values()]
        return ids + [
            array for each in self.edges.values() for array in vars(each.incoming).values()
        ]

    @property
    def attribute_bytes(self) -> int:
        return sum(array.nbytes for array in self.attribute_arrays)
