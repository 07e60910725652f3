"""The graph as it is held while serving.

- A graph is typed. A homogeneous one has one node type and one edge type.
- A *row* is a node's place in its type's arrays. An *edge id* is an edge's place in the user's
  `edge_index`, and in its type's attribute arrays.
- Nothing is mirrored, merged or dropped, and each node's edges keep the user's order, so that
  sums are taken in the order that the model was trained with.
- Arrays may be memory-mapped, and are never written to. They are checked on the way in, by
  `convert` or by a bundle's checksums, and trusted from then on.
"""

from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gnnserve.graph.ids import Ids
from gnnserve.graph.kernels import Array, Indices, count_edges, group_by, pick_edges

MAX_NODES = 2**31 - 1  # of one type: neighbours are stored as int32


class EdgeType(NamedTuple):
    source: str
    relation: str
    target: str


NODE = "node"
EDGE = EdgeType(NODE, "to", NODE)


class Direction(Flag):
    """Which of a node's edges: those that enter it, those that leave it, or both."""

    NONE = 0
    IN = auto()
    OUT = auto()
    BOTH = IN | OUT


@dataclass(frozen=True)
class Adjacency:
    """Edges grouped by one end. Row r's edges fill the slots from starts[r] to starts[r + 1]."""

    starts: Indices
    neighbours: Array  # the row at each edge's other end
    edge_ids: Indices

    @classmethod
    def build(cls, near: Indices, far: Indices, num_near: int) -> Self:
        starts, edge_ids = group_by(np.ascontiguousarray(near), num_near)
        return cls(starts, far[edge_ids].astype(np.int32), edge_ids)

    def edges_of(self, rows: Indices) -> Indices:
        """Each edge's position in `rows`, and the row at its other end: [2, edges]."""
        counts, _ = count_edges(self.starts, rows, 0)
        owners, _, ends = pick_edges(self.starts, self.neighbours, rows, counts, rows, 0, 0)
        return np.stack([owners, ends])


@dataclass(frozen=True)
class Nodes:
    count: int
    ids: Ids
    attributes: dict[str, Array]


@dataclass(frozen=True)
class Edges:
    incoming: Adjacency  # CSC
    num_sources: int
    attributes: dict[str, Array]

    @classmethod
    def build(cls, index: Indices, shape: tuple[int, int], attributes: dict[str, Array]) -> Self:
        """From an `edge_index` between shape[0] sources and shape[1] targets."""
        return cls(Adjacency.build(index[1], index[0], shape[1]), shape[0], attributes)

    @property
    def count(self) -> int:
        return len(self.incoming.edge_ids)

    def adjacency(self, direction: Direction) -> Adjacency:
        return self.incoming if direction is Direction.IN else self._outgoing

    def edge_index(self) -> Indices:
        """Every edge, in the user's order: [2, count]."""
        csc, index = self.incoming, np.empty((2, self.count), np.int64)
        index[0, csc.edge_ids] = csc.neighbours
        index[1, csc.edge_ids] = np.repeat(np.arange(len(csc.starts) - 1), np.diff(csc.starts))
        return index

    @cached_property
    def _outgoing(self) -> Adjacency:
        """Built on first use, as most models never look along an edge that leaves a node."""
        sources, targets = self.edge_index()
        return Adjacency.build(sources, targets, self.num_sources)


@dataclass(frozen=True)
class Graph:
    nodes: dict[str, Nodes]
    edges: dict[EdgeType, Edges]  # in training order
    constants: dict[str, Any] = field(default_factory=dict)  # graph-level arrays and JSON values
    version: int = 0

    @property
    def num_nodes(self) -> int:
        return sum(nodes.count for nodes in self.nodes.values())

    @property
    def num_edges(self) -> int:
        return sum(edges.count for edges in self.edges.values())

    @property
    def attribute_arrays(self) -> list[Array]:
        stores: list[Nodes | Edges] = [*self.nodes.values(), *self.edges.values()]
        return [array for store in stores for array in store.attributes.values()]

    @property
    def structure_arrays(self) -> list[Array]:
        ids = [array for nodes in self.nodes.values() for array in nodes.ids.arrays.values()]
        return ids + [
            array for each in self.edges.values() for array in vars(each.incoming).values()
        ]

    @property
    def attribute_bytes(self) -> int:
        return sum(array.nbytes for array in self.attribute_arrays)
