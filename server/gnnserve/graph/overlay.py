"""A graph with edits on top. The graph being served is one, and so is a draft on top of that.

- What lies under an overlay is never written to, and must not change while the overlay is in use.
- New nodes and edges take the next rows and edge ids. Removed ones stay as *dead* rows, which no
  id names and no edge reaches, until the overlay is folded into a new base.
- `count` includes the dead. `attributes` are the base's: they give each name, type and width,
  while the current values are in `Features`.
- One thread at a time may edit an overlay. After `settle`, any number may read it.
"""

from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gnnserve.graph.adjacency import Adjacency, Rewired
from gnnserve.graph.ids import ChangedIds, Ids
from gnnserve.graph.kernels import NO_EDGES, NOTHING, Array, Indices
from gnnserve.graph.store import Direction, Edges, Graph, Nodes, Typed
from gnnserve_client.wire.changes import EDGE_KINDS, Kind
from gnnserve_client.wire.ids import NodeIds

_EDIT_BYTES, _ID_BYTES = 800, 150


class Edit(NamedTuple):
    """A step of a change that has been checked, in rows. It is never empty."""

    kind: Kind
    store_key: Any  # the node type or the edge type
    rows: Indices  # of the nodes, or the ids of the edges. They are distinct
    attributes: dict[str, Array]
    ids: NodeIds = NOTHING  # of nodes that are added
    edge_index: Indices = NO_EDGES  # [2, edges]: the rows that edges join

    @property
    def nbytes(self) -> int:
        """About what it costs an overlay, Python's objects included."""
        arrays = self.rows, self.edge_index, *self.attributes.values()
        return _EDIT_BYTES + _ID_BYTES * len(self.ids) + sum(each.nbytes for each in arrays)


class _Changed:
    def __init__(self, under: "AnyStore") -> None:
        self.count: int = under.count
        self.attributes: dict[str, Array] = under.attributes
        self.num_alive: int = getattr(under, "num_alive", under.count)
        self._under: Any = under
        self._removed: list[Indices] = []

    @property
    def dead(self) -> Indices:
        return np.concatenate([self._under.dead, *self._removed])

    def apply(self, edit: Edit) -> None:
        if edit.kind in (Kind.ADD_NODES, Kind.ADD_EDGES):
            self.count += len(edit.rows)
            self.num_alive += len(edit.rows)
        elif edit.kind in (Kind.REMOVE_NODES, Kind.REMOVE_EDGES):
            self._removed.append(edit.rows)
            self.num_alive -= len(edit.rows)


class ChangedNodes(_Changed):
    def __init__(self, under: "Nodes | ChangedNodes") -> None:
        super().__init__(under)
        self.ids: Ids = under.ids

    @cached_property
    def _own_ids(self) -> ChangedIds:
        self.ids = ids = ChangedIds(self._under.ids, self._under.count)
        return ids

    def apply(self, edit: Edit) -> None:
        super().apply(edit)
        if edit.kind is Kind.ADD_NODES:
            self._own_ids.add(edit.ids)
        elif edit.kind is Kind.REMOVE_NODES:
            self._own_ids.remove(edit.rows)


class ChangedEdges(_Changed):
    def __init__(self, under: "Edges | ChangedEdges") -> None:
        super().__init__(under)
        self._edits: list[Edit] = []
        self._rewired: dict[Direction, tuple[Rewired, int]] = {}  # and how many edits it has

    def apply(self, edit: Edit) -> None:
        super().apply(edit)
        self._edits.append(edit)

    def adjacency(self, direction: Direction) -> Adjacency:
        """Rewired when it is asked for, which a draft that only adds edges may never be."""
        if not self._edits:
            return self._under.adjacency(direction)  # type: ignore[no-any-return]
        rewired, done = self._rewired.get(direction, (None, 0))
        rewired = rewired or Rewired(self._under.adjacency(direction))
        if pending := self._edits[done:]:
            near = int(direction is Direction.IN)
            # No edge id comes twice, so all additions may go before all removals.
            if added := _joined(pending, Kind.ADD_EDGES):
                rewired.add(added[0][near], added[0][1 - near], added[1])
            if removed := _joined(pending, Kind.REMOVE_EDGES):
                rewired.remove(removed[0][near], removed[1])
            self._rewired[direction] = rewired, len(self._edits)
        return rewired

    def edge_index(self) -> Indices:
        """Every edge, dead ones too, in order: [2, count]."""
        added = [edit.edge_index for edit in self._edits if edit.kind is Kind.ADD_EDGES]
        return np.concatenate([self._under.edge_index(), *added], axis=1)


class Overlay(Typed[ChangedNodes, ChangedEdges]):
    def __init__(self, under: "AnyGraph") -> None:
        self.base: Graph = under.base
        self.version: int = under.version
        self.nodes = {k: ChangedNodes(v) for k, v in under.nodes.items()}
        self.edges = {k: ChangedEdges(v) for k, v in under.edges.items()}
        self.edits: list[Edit] = []  # its own, in order
        self.nbytes = 0  # of those

    def apply(self, edit: Edit) -> None:
        (
            self.edges[edit.store_key] if edit.kind in EDGE_KINDS else self.nodes[edit.store_key]
        ).apply(edit)
        self.edits.append(edit)
        self.nbytes += edit.nbytes

    def settle(self) -> None:
        """Do now whatever a reader would otherwise have to."""
        for edges in self.edges.values():
            edges.adjacency(Direction.IN)
            edges.adjacency(Direction.OUT)

    def become(self, other: "Overlay") -> None:
        """For all who hold this one."""
        vars(self).update(vars(other))


AnyGraph: TypeAlias = Graph | Overlay
AnyStore: TypeAlias = Nodes | Edges | ChangedNodes | ChangedEdges


def alive(store: AnyStore, start: int = 0, stop: int | None = None) -> Indices:
    """The rows, or the edge ids, that are not dead."""
    stop, dead = store.count if stop is None else min(stop, store.count), store.dead
    rows = np.arange(start, stop)
    return np.delete(rows, dead[(start <= dead) & (dead < stop)] - start) if len(dead) else rows


def _joined(edits: list[Edit], kind: Kind) -> tuple[Indices, Indices] | None:
    if not (some := [edit for edit in edits if edit.kind is kind]):
        return None
    if len(some) == 1:
        return some[0].edge_index, some[0].rows
    index = np.concatenate([edit.edge_index for edit in some], axis=1)
    return index, np.concatenate([edit.rows for edit in some])
