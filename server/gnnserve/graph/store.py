"""This module defines the immutable, stored graph. An overlay holds whatever has changed since.

- A graph is typed. A homogeneous one has one node type and one edge type.
- A *row* is a node's place in its type's arrays. An *edge id* is an edge's place in the user's
  `edge_index`, and in its type's attribute arrays.
- The edges are stored as the user gave them: no reverse edge is added, and no edge is merged or
  dropped. Each node's edges keep the user's order, so that sums are taken in the order that the
  model was trained with.
- Arrays may be memory-mapped, and are never written to. They are checked once, either by
  `convert.py` or as they are read from disk, and are trusted from then on.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import cache, cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from gnnserve.graph.adjacency import Compressed
from gnnserve.graph.edge_keys import EdgeKeys
from gnnserve.graph.ids import Ids
from gnnserve.graph.kernels import NOTHING, Array, Indices
from gnnserve.graph.sorted_runs import SortedRuns

# One node type can have at most this many nodes, because neighbours are stored as int32.
MAX_NODES = 2**31 - 1


class EdgeType(NamedTuple):
    source: str
    relation: str
    target: str


# A *store* holds the nodes or the edges of one type. Its key is that node type or edge type.
StoreKey: TypeAlias = str | EdgeType

# An attribute is named by its store's key, or by `GRAPH`, and its own name.
AttributeKey: TypeAlias = tuple[StoreKey, str]

# A homogeneous graph's one node type and one edge type have these names.
NODE = "node"
EDGE = EdgeType(NODE, "to", NODE)

# Where a store key is needed for a value that belongs to the whole graph, this is used.
GRAPH = ""


class Direction(Flag):
    """A `Direction` selects the edges that enter a node, those that leave it, or both."""

    NONE = 0
    IN = auto()
    OUT = auto()
    BOTH = IN | OUT


@cache
def traversals(
    edge_types: tuple[EdgeType, ...], directions: Direction
) -> list[tuple[EdgeType, Direction, str, str]]:
    """Return every way to step from a node to a neighbour in the given directions.

    Each way is a tuple of the edge type, the direction, the *near* node type that the step starts
    from, and the *far* node type that it arrives at.
    """
    ways = []
    for edge_type in edge_types:
        source, _, target = edge_type
        if Direction.IN in directions:
            ways.append((edge_type, Direction.IN, target, source))
        if Direction.OUT in directions:
            ways.append((edge_type, Direction.OUT, source, target))
    return ways


@dataclass(frozen=True)
class Nodes:
    """A `Nodes` is the store of one node type, with its ids and its attribute arrays."""

    count: int
    ids: Ids
    attributes: dict[str, Array]
    # `dead` lists the rows of removed nodes. It is always empty here, because nodes are removed
    # only in an overlay, which holds the edits on top of this graph.
    dead: ClassVar[Indices] = NOTHING


@dataclass(frozen=True)
class Edges:
    """An `Edges` is the store of one edge type, with its structure and its attribute arrays."""

    # The edges are grouped by target, which is the CSC format.
    incoming: Compressed
    num_sources: int
    attributes: dict[str, Array]
    # This is None if no edge of the type has ever had a key.
    keys: EdgeKeys | None = None
    # `dead` lists the ids of removed edges. It is always empty here, because edges are removed only
    # in an overlay, which holds the edits on top of this graph.
    dead: ClassVar[Indices] = NOTHING

    @classmethod
    def build(cls, index: Indices, shape: tuple[int, int], attributes: dict[str, Array]) -> Self:
        """Build the store from an `edge_index`. `shape` counts the source and the target nodes."""
        sources, targets = index
        num_sources, num_targets = shape
        return cls(Compressed.build(targets, sources, num_targets), num_sources, attributes)

    @property
    def count(self) -> int:
        return len(self.incoming.edge_ids)

    @property
    def key_kind(self) -> str | None:
        return self.keys.kind if self.keys else None

    @cached_property
    def indexes(self) -> dict[Any, SortedRuns]:
        """Return the indexes that `edge_search.py` has built so far."""
        return {}

    @property
    def is_sorted_by_target(self) -> bool:
        """Return whether the user sorted the edges by target, as an LSTM aggregation requires."""
        edge_ids = self.incoming.edge_ids
        return bool((edge_ids[1:] > edge_ids[:-1]).all())

    def adjacency(self, direction: Direction) -> Compressed:
        """Return the edges grouped by target for `Direction.IN`, and otherwise by source."""
        return self.incoming if direction is Direction.IN else self._outgoing

    def edge_index(self) -> Indices:
        """Return every edge in the user's order, as an array of shape [2, count]."""
        csc = self.incoming
        index = np.empty((2, self.count), np.int64)
        index[0, csc.edge_ids] = csc.neighbours
        index[1, csc.edge_ids] = np.repeat(np.arange(len(csc.starts) - 1), np.diff(csc.starts))
        return index

    def ends_of(self, edge_ids: Indices) -> Indices:
        """Return the `edge_index` of some edges."""
        return self._ends.take(edge_ids, axis=1).astype(np.int64)

    @cached_property
    def _ends(self) -> Array:
        return self.edge_index().astype(np.int32)

    @cached_property
    def _outgoing(self) -> Compressed:
        """Group the edges by source, on first use.

        Few models follow outgoing edges, so usually only a change to the graph needs this grouping.
        """
        sources, targets = self.edge_index()
        return Compressed.build(sources, targets, self.num_sources)


class _Store(Protocol):
    @property
    def count(self) -> int: ...

    @property
    def attributes(self) -> dict[str, Array]: ...


N = TypeVar("N", bound=_Store)
E = TypeVar("E", bound=_Store)


class Typed(Generic[N, E]):
    """A typed graph has a store for each node type and a store for each edge type."""

    nodes: dict[str, N]
    # The edge types keep the order that they had when the model was trained.
    edges: dict[EdgeType, E]

    @property
    def num_nodes(self) -> int:
        return sum(nodes.count for nodes in self.nodes.values())

    @property
    def num_edges(self) -> int:
        return sum(edges.count for edges in self.edges.values())

    @property
    def stores(self) -> dict[StoreKey, N | E]:
        return dict([*self.nodes.items(), *self.edges.items()])

    @property
    @abstractmethod
    def graph_attributes(self) -> dict[str, Array]:
        """Return each graph-level value that holds numbers, as an array with one row."""

    def attributes_of(self, store_key: StoreKey) -> dict[str, Array]:
        """Return the attribute arrays of a node type, of an edge type or of `GRAPH`."""
        return self.graph_attributes if store_key == GRAPH else self.stores[store_key].attributes

    @property
    def attribute_keys(self) -> list[AttributeKey]:
        return [(key, name) for key in (*self.stores, GRAPH) for name in self.attributes_of(key)]


@dataclass(frozen=True)
class Graph(Typed[Nodes, Edges]):
    """A `Graph` is one immutable version of the graph, with its ids, structure and attributes."""

    nodes: dict[str, Nodes]
    edges: dict[EdgeType, Edges]
    # The constants are the graph-level values, each of which is an array or a JSON value. They are
    # the same for every node, and a change may replace those that hold numbers.
    constants: dict[str, Any] = field(default_factory=dict)
    version: int = 0
    # A new node or edge that is given no value for one of these attributes gets this row.
    defaults: dict[AttributeKey, Array] = field(default_factory=dict)

    @property
    def base(self) -> "Graph":
        """Return this graph itself.

        An overlay's `base` is the immutable graph beneath its edits. With this property, code can
        use `base` without knowing whether it has an overlay or a plain graph.
        """
        return self

    @cached_property
    def graph_attributes(self) -> dict[str, Array]:
        arrays = {
            name: np.asarray(value)[None]
            for name, value in self.constants.items()
            if isinstance(value, np.ndarray | int | float)
        }
        return {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}

    def with_attributes(self, of_store: Callable[[StoreKey], dict[str, Array]]) -> "Graph":
        """Return the same nodes and edges, with the arrays that a function gives for each type."""
        nodes = {key: replace(it, attributes=of_store(key)) for key, it in self.nodes.items()}
        edges = {key: replace(it, attributes=of_store(key)) for key, it in self.edges.items()}
        return replace(self, nodes=nodes, edges=edges)

    @property
    def attribute_arrays(self) -> list[Array]:
        return [array for store in self.stores.values() for array in store.attributes.values()]

    @property
    def structure_arrays(self) -> list[Array]:
        """Return the arrays that hold the nodes' ids and the edges' CSC structure."""
        arrays: list[Array] = []
        for nodes in self.nodes.values():
            arrays.extend(nodes.ids.arrays.values())
        for edges in self.edges.values():
            arrays.extend(vars(edges.incoming).values())
        return arrays

    @property
    def attribute_bytes(self) -> int:
        return sum(array.nbytes for array in self.attribute_arrays)


def describe_attribute(key: AttributeKey) -> str:
    """Name an attribute for a message, such as "age" or "age of 'user'"."""
    store_key, name = key
    if store_key in (NODE, EDGE, GRAPH):
        return name
    return f"{name} of {store_key if isinstance(store_key, str) else tuple(store_key)!r}"


def store_key_from_json(value: str | list[str]) -> StoreKey:
    return value if isinstance(value, str) else EdgeType(*value)
