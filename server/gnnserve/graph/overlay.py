"""An overlay is a graph's structure with edits on top.

The structure in service is an overlay on an immutable graph, which is called the *base*. A *draft*
is a second overlay on top of the overlay in service, and is where a change is tried out.

- What lies under an overlay is never written to, and must not change while the overlay is in use.
- New nodes and edges take the next rows and edge ids. Removed ones stay as *dead* rows, which no
  id names and no edge reaches, until compaction folds the overlay into a new base.
- A node type's or an edge type's `count` includes its dead rows. Its `attributes` are the base's
  arrays, which may be out of date, so use them only for each attribute's name, type and width. The
  present values are in `Features`.
- One thread at a time may edit an overlay. After `index_edges`, any number of threads may read it.
"""

from bisect import bisect_right
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from gnnserve.graph.adjacency import Adjacency, Rewired
from gnnserve.graph.edge_keys import EdgeKeys
from gnnserve.graph.ids import ChangedIds, Ids
from gnnserve.graph.kernels import NO_EDGES, NOTHING, Array, Indices
from gnnserve.graph.sorted_runs import SortedRuns
from gnnserve.graph.store import GRAPH, AttributeKey, Direction, Edges, Graph, Nodes, Typed
from gnnserve_client.wire.changes import ATTRIBUTE_KINDS, EDGE_KINDS, NODE_KINDS, Kind
from gnnserve_client.wire.ids import NodeIds

# These estimate the bytes that Python objects take for each edit, and for each id that an edit
# adds. `Edit.nbytes` adds them to the size of the edit's arrays.
_EDIT_BYTES = 800
_ID_BYTES = 150


class Expiry(NamedTuple):
    """An `Expiry` says that an edit removes every edge whose attribute is below a threshold."""

    attribute: str
    threshold: np.generic


class Edit(NamedTuple):
    """An `Edit` is a step of a change that has been checked, and that names its nodes by row.

    Several kinds of step give the same kind of edit. For example, every way to remove edges gives a
    `REMOVE_EDGES` edit, and `ADD_TO_FEATURES` gives a `SET_FEATURES` edit. An `ERASE_NODES` edit
    alters nothing, and only marks that the storage is due to be cleaned.

    Attributes:
        store_key: This is the node type, the edge type or `GRAPH`.
        rows: These are the distinct rows of the nodes, or the distinct ids of the edges.
        ids: These are the caller's ids of the nodes that are added.
        edge_index: This holds the rows that the edges join, as [2, edges].
        keys: These are the keys of the edges that are added, if they have any.
        default: An edit that adds an attribute may have this row, for later nodes or edges. Its
            `attributes` give every present row the same first value, without taking memory.
    """

    kind: Kind
    store_key: Any
    rows: Indices
    attributes: dict[str, Array]
    ids: NodeIds = NOTHING
    edge_index: Indices = NO_EDGES
    keys: EdgeKeys | None = None
    expiry: Expiry | None = None
    default: Array | None = None

    @property
    def nbytes(self) -> int:
        """Estimate how much memory the edit adds to an overlay."""
        arrays = [self.rows, self.edge_index, *self.attributes.values()]
        if self.keys:
            arrays += self.keys.arrays.values()
        return _EDIT_BYTES + _ID_BYTES * len(self.ids) + sum(array.nbytes for array in arrays)

    @property
    def first_value(self) -> Array:
        """Return the value that an edit which adds an attribute gives every row, as one row."""
        [values] = self.attributes.values()
        if len(values):
            return values[:1].copy()
        return np.zeros((1, *values.shape[1:]), values.dtype)

    def ends_of(self, edge_ids: Indices) -> Indices:
        """Return the `edge_index` of some of the edges that this edit adds."""
        return self.edge_index.take(edge_ids - int(self.rows[0]), axis=1)


class _ChangedStore:
    """This base class counts the rows of one node type or edge type, as edits are applied."""

    def __init__(self, under: Any) -> None:
        self.count: int = under.count
        self.attributes: dict[str, Array] = under.attributes
        self.num_alive: int = getattr(under, "num_alive", under.count)
        self.under = under
        self.num_edits = 0
        self._removed: list[Indices] = []

    @property
    def dead(self) -> Indices:
        return np.concatenate([self.under.dead, *self._removed])

    def apply(self, edit: Edit) -> None:
        self.num_edits += 1
        if edit.kind in (Kind.ADD_NODES, Kind.ADD_EDGES):
            self.count += len(edit.rows)
            self.num_alive += len(edit.rows)
        elif edit.kind in (Kind.REMOVE_NODES, Kind.REMOVE_EDGES):
            self._removed.append(edit.rows)
            self.num_alive -= len(edit.rows)

    def copy(self) -> Self:
        other = type(self)(self.under)
        other.count = self.count
        other.attributes = self.attributes
        other.num_alive = self.num_alive
        other.num_edits = self.num_edits
        other._removed = list(self._removed)
        return other


class ChangedNodes(_ChangedStore):
    def __init__(self, under: "Nodes | ChangedNodes") -> None:
        super().__init__(under)
        self.ids: Ids = under.ids

    def apply(self, edit: Edit) -> None:
        super().apply(edit)
        if edit.kind is Kind.ADD_NODES:
            self._own_ids().add(edit.ids)
        elif edit.kind is Kind.REMOVE_NODES:
            self._own_ids().remove(edit.rows)

    def copy(self) -> Self:
        other = super().copy()
        if self.ids is not self.under.ids:
            other.ids = self._own_ids().copy()
        return other

    def _own_ids(self) -> ChangedIds:
        """Return this overlay's own `ChangedIds`, and create that object if it does not exist yet.

        Until a node is first added or removed, the overlay shares the ids of the graph beneath it,
        which must not be edited.
        """
        if self.ids is self.under.ids:
            self.ids = ChangedIds(self.under.ids, self.under.count)
        assert isinstance(self.ids, ChangedIds)
        return self.ids


class ChangedEdges(_ChangedStore):
    def __init__(self, under: "Edges | ChangedEdges") -> None:
        super().__init__(under)
        self.key_kind: str | None = under.key_kind
        self.edits: list[Edit] = []
        self._additions: list[Edit] = []
        # `edge_search.py` keeps its indexes here, each with how many of `edits` it has taken in.
        self.indexes: dict[Any, tuple[SortedRuns, int]] = {}
        # Each direction maps to its adjacency, and to how many of `edits` have been applied to
        # that adjacency. The method `adjacency` applies the rest.
        self._rewired: dict[Direction, tuple[Rewired, int]] = {}

    def apply(self, edit: Edit) -> None:
        super().apply(edit)
        self.edits.append(edit)
        if edit.kind is Kind.ADD_EDGES:
            self._additions.append(edit)
        if edit.keys:
            self.key_kind = edit.keys.kind

    def addition_of(self, edge_id: int) -> Edit:
        """Return the edit of this overlay that added an edge."""
        after = bisect_right(self._additions, edge_id, key=lambda edit: int(edit.rows[0]))
        return self._additions[after - 1]

    def copy(self) -> Self:
        other = super().copy()
        other.key_kind = self.key_kind
        other.edits = list(self.edits)
        other._additions = list(self._additions)
        other.indexes = dict(self.indexes)
        for direction, (rewired, num_taken) in self._rewired.items():
            other._rewired[direction] = rewired.copy(), num_taken
        return other

    def adjacency(self, direction: Direction) -> Adjacency:
        """Return the edges grouped by one end, and first bring that grouping up to date.

        Edits are applied to the grouping here, and not as they arrive, because the grouping may
        never be read. For example, a draft that only adds edges may never look up a node's edges.
        """
        if not self.edits:
            return self.under.adjacency(direction)  # type: ignore[no-any-return]
        rewired, num_taken = self._rewired.get(direction, (None, 0))
        rewired = rewired or Rewired(self.under.adjacency(direction))
        if pending := self.edits[num_taken:]:
            near, far = (1, 0) if direction is Direction.IN else (0, 1)
            # The id of a removed edge is never given to a new edge. Applying all the additions and
            # then all the removals therefore has the same result as applying the edits in order.
            if added := _joined(pending, Kind.ADD_EDGES):
                edge_index, edge_ids = added
                rewired.add(edge_index[near], edge_index[far], edge_ids)
            if removed := _joined(pending, Kind.REMOVE_EDGES):
                edge_index, edge_ids = removed
                rewired.remove(edge_index[near], edge_ids)
            self._rewired[direction] = rewired, len(self.edits)
        return rewired

    def edge_index(self) -> Indices:
        """Return every edge in order of id, including removed edges, with the shape [2, count]."""
        added = [edit.edge_index for edit in self._additions]
        return np.concatenate([self.under.edge_index(), *added], axis=1)


class Overlay(Typed[ChangedNodes, ChangedEdges]):
    """An `Overlay` holds edits on top of a graph's structure, and leaves that graph unchanged.

    Making an overlay is cheap, however large the graph is.

    Attributes:
        edits: These are the edits of this overlay in order, without those of an overlay beneath.
        nbytes: This says about how much memory those edits take.
        attribute_edits: These are those of the edits that add an attribute to nodes or edges.
        has_erasure: This is True if one of those edits erases nodes.
    """

    def __init__(self, under: "AnyGraph") -> None:
        self.base: Graph = under.base
        self.version: int = under.version
        self.nodes = {name: ChangedNodes(nodes) for name, nodes in under.nodes.items()}
        self.edges = {name: ChangedEdges(edges) for name, edges in under.edges.items()}
        self.edits: list[Edit] = []
        self.attribute_edits: list[Edit] = []
        self.nbytes = 0
        self.has_erasure = False
        self.defaults: dict[AttributeKey, Array] = under.defaults
        self._graph_attributes: dict[str, Array] = under.graph_attributes

    @property
    def graph_attributes(self) -> dict[str, Array]:
        return self._graph_attributes

    def apply(self, edit: Edit) -> None:
        if edit.kind in EDGE_KINDS:
            self.edges[edit.store_key].apply(edit)
        elif edit.kind in NODE_KINDS:
            self.nodes[edit.store_key].apply(edit)
        elif edit.kind in ATTRIBUTE_KINDS:
            self._add_attribute(edit)
        self.has_erasure |= edit.kind is Kind.ERASE_NODES
        self.edits.append(edit)
        self.nbytes += edit.nbytes

    def index_edges(self) -> None:
        """Apply all pending edge edits to the adjacencies of both directions.

        Otherwise the first reader would apply them, which is not safe while other threads read.
        """
        for edges in self.edges.values():
            edges.adjacency(Direction.IN)
            edges.adjacency(Direction.OUT)

    def copy(self) -> "Overlay":
        """Return a copy that can be edited without affecting this overlay. Both share the base."""
        other = Overlay(self.base)
        other.version = self.version
        other.nodes = {name: nodes.copy() for name, nodes in self.nodes.items()}
        other.edges = {name: edges.copy() for name, edges in self.edges.items()}
        other.edits = list(self.edits)
        other.attribute_edits = list(self.attribute_edits)
        other.nbytes = self.nbytes
        other.has_erasure = self.has_erasure
        other.defaults = self.defaults
        other._graph_attributes = self._graph_attributes
        return other

    def _add_attribute(self, edit: Edit) -> None:
        # Each dict is replaced and not changed, because the graph beneath shares it.
        [name] = edit.attributes
        if edit.default is not None:
            self.defaults = self.defaults | {(edit.store_key, name): edit.default}
        added = {name: edit.first_value}
        if edit.store_key == GRAPH:
            self._graph_attributes = self._graph_attributes | added
        else:
            store = self.stores[edit.store_key]
            store.attributes = store.attributes | added
            store.apply(edit)
            self.attribute_edits.append(edit)


AnyGraph: TypeAlias = Graph | Overlay
AnyStore: TypeAlias = Nodes | Edges | ChangedNodes | ChangedEdges


def alive(store: AnyStore, start: int = 0, stop: int | None = None) -> Indices:
    """Return the rows, or the edge ids, from `start` up to `stop` that have not been removed."""
    stop = store.count if stop is None else min(stop, store.count)
    rows = np.arange(start, stop)
    dead = store.dead
    if not len(dead):
        return rows
    return np.delete(rows, dead[(start <= dead) & (dead < stop)] - start)


def _joined(edits: list[Edit], kind: Kind) -> tuple[Indices, Indices] | None:
    """Join the edits of one kind into one `edge_index` and one array of edge ids.

    Return None if there is no edit of that kind.
    """
    chosen = [edit for edit in edits if edit.kind is kind]
    if not chosen:
        return None
    if len(chosen) == 1:
        return chosen[0].edge_index, chosen[0].rows
    edge_index = np.concatenate([edit.edge_index for edit in chosen], axis=1)
    return edge_index, np.concatenate([edit.rows for edit in chosen])
