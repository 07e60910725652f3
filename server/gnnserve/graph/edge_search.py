"""This module finds edges by their keys or by an attribute's value, without scanning the graph.

Each search uses an *index*, which is built on first use, and is brought up to date with the edits
when it is next used. An index keeps the entries of removed edges, and a search filters those out.

The graph must not change during a search. Threads may search at once: at worst, each of them makes
the same update to an index.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gnnserve.graph.edge_keys import EdgeKeys
from gnnserve.graph.ids import identities_of, kind_of
from gnnserve.graph.kernels import NO_EDGES, NOTHING, Array, Indices
from gnnserve.graph.naming import invalid
from gnnserve.graph.overlay import ChangedEdges, Edit, Overlay
from gnnserve.graph.sorted_runs import SortedRuns
from gnnserve.graph.store import Direction, Edges, EdgeType
from gnnserve_client.wire.changes import Kind
from gnnserve_client.wire.ids import NodeIds, pick, preview

AnyEdges: TypeAlias = Edges | ChangedEdges


class KeyMatches(NamedTuple):
    """The edge `edge_ids[i]` has the key at `positions[i]` of a search. The ids are ascending."""

    positions: Indices
    edge_ids: Indices


def find_by_key(edges: AnyEdges, keys: NodeIds) -> KeyMatches:
    """Find the edges that have some keys, which must be of the edges' `key_kind`."""
    positions, edge_ids = _runs_of(edges, _ByKey()).find(identities_of(keys))
    order = edge_ids.argsort()
    order = order[_are_alive(edges, edge_ids[order])]
    positions = positions[order]
    edge_ids = edge_ids[order]
    if isinstance(keys, list) and len(edge_ids):
        # A text was found by its hash, which another text may share.
        distinct, places = np.unique(edge_ids, return_inverse=True)
        stored = keys_of(edges, distinct)
        assert stored
        pairs = zip(pick(stored.as_ids(), places), pick(keys, positions), strict=True)
        is_equal = np.array([one == other for one, other in pairs])
        return KeyMatches(positions[is_equal], edge_ids[is_equal])
    return KeyMatches(positions, edge_ids)


def require_key_kind(edges: AnyEdges, keys: NodeIds) -> None:
    """Raise RequestError unless a caller's keys are of the same kind as those of the edges."""
    if kind_of(keys) != edges.key_kind:
        raise invalid(
            f"the edges have {edges.key_kind} keys, but the request has {kind_of(keys)} keys,"
            f" such as {preview(pick(keys, [0]))}"
        )


def find_below(edges: AnyEdges, name: str, threshold: np.generic) -> Indices | None:
    """Return the ids of the edges whose attribute is below a threshold, in ascending order.

    Return None if the index has no entry there, not even an outdated one.
    """
    edge_ids = np.unique(_runs_of(edges, _ByValue(name)).below(threshold))
    if not len(edge_ids):
        return None
    is_below = np.ones(len(edge_ids), np.bool_)
    positions, new_values = _runs_of(edges, _Overwritten(name)).find(edge_ids)
    positions, latest = np.unique(positions[::-1], return_index=True)
    is_below[positions] = new_values[::-1][latest] < threshold
    return edge_ids[is_below & _are_alive(edges, edge_ids)]


def ends_of(edges: AnyEdges, edge_ids: Indices) -> Indices:
    """Return the `edge_index` of some edges, whose ids must be ascending."""
    parts = [origin.ends_of(own_ids) for origin, own_ids in _origins(edges, edge_ids)]
    return np.concatenate([NO_EDGES, *parts], axis=1)


def keys_of(edges: AnyEdges, edge_ids: Indices) -> EdgeKeys | None:
    """Return the keys of some edges, whose ids must be ascending, or None if the type has none."""
    if not edges.key_kind:
        return None
    none = EdgeKeys.of(NOTHING, [] if edges.key_kind == "text" else NOTHING)
    origins = _origins(edges, edge_ids)
    parts = [origin.keys.among(own_ids) for origin, own_ids in origins if origin.keys]
    return EdgeKeys.joined([none, *parts])


def edges_at(
    graph: Overlay, edge_type: EdgeType, direction: Direction, row: int
) -> tuple[Indices, Indices]:
    """Return the far ends and the ids of one node's incoming or outgoing edges."""
    adjacency = graph.edges[edge_type].adjacency(direction)
    _, far_rows, slots = adjacency.edges_of(np.array([row]))
    return far_rows, adjacency.edge_ids_at(slots)


def build_indexes(graph: Overlay, like: Overlay | None = None) -> None:
    """Build the index of keys, and any others that `like` has, so that no change has to wait."""
    for edge_type, edges in graph.edges.items():
        indexes = list(like.base.edges[edge_type].indexes) if like else []
        if edges.key_kind:
            indexes.append(_ByKey())
        for index in indexes:
            _runs_of(edges, index)
        if indexes:
            graph.base.edges[edge_type].ends_of(NOTHING)


def _origins(edges: AnyEdges, edge_ids: Indices) -> Iterator[tuple[Edges | Edit, Indices]]:
    """Cut ascending edge ids into groups, each with the base or the edit that has those edges."""
    if isinstance(edges, Edges):
        if len(edge_ids):
            yield edges, edge_ids
        return
    start = int(edge_ids.searchsorted(edges.under.count))
    yield from _origins(edges.under, edge_ids[:start])
    while start < len(edge_ids):
        edit = edges.addition_of(int(edge_ids[start]))
        stop = int(edge_ids.searchsorted(edit.rows[-1], side="right"))
        yield edit, edge_ids[start:stop]
        start = stop


def _are_alive(edges: AnyEdges, edge_ids: Indices) -> Array:
    is_alive = np.ones(len(edge_ids), np.bool_)
    if len(edge_ids):
        removed, _ = _runs_of(edges, _Removed()).find(edge_ids)
        is_alive[removed] = False
    return is_alive


class _Index:
    """An `_Index` says which entries a base and an edit give. Equal objects name the same index."""

    def of_base(self, edges: Edges) -> SortedRuns:
        return SortedRuns()

    def after(self, runs: SortedRuns, edit: Edit) -> SortedRuns:
        raise NotImplementedError


@dataclass(frozen=True)
class _ByKey(_Index):
    """This index leads from a key, or from the hash of a text key, to edge ids."""

    def of_base(self, edges: Edges) -> SortedRuns:
        return self._with(SortedRuns(), edges.keys)

    def after(self, runs: SortedRuns, edit: Edit) -> SortedRuns:
        return self._with(runs, edit.keys)

    def _with(self, runs: SortedRuns, keys: EdgeKeys | None) -> SortedRuns:
        return runs.plus(keys.identities(), keys.edge_ids) if keys else runs


@dataclass(frozen=True)
class _ByValue(_Index):
    """This index leads from each value that an attribute has had to edge ids."""

    name: str

    def of_base(self, edges: Edges) -> SortedRuns:
        if self.name not in edges.attributes:  # An edit has added the attribute since.
            return SortedRuns()
        return SortedRuns().plus(edges.attributes[self.name].reshape(-1), np.arange(edges.count))

    def after(self, runs: SortedRuns, edit: Edit) -> SortedRuns:
        if self.name in edit.attributes:
            return runs.plus(edit.attributes[self.name].reshape(-1), edit.rows)
        if edit.expiry and edit.expiry.attribute == self.name:
            # No edge is left below the threshold, so no later search need look at those entries.
            return runs.without_those_below(edit.expiry.threshold)
        return runs


@dataclass(frozen=True)
class _Overwritten(_Index):
    """This index leads from an edge's id to the values that edits have since given an attribute."""

    name: str

    def after(self, runs: SortedRuns, edit: Edit) -> SortedRuns:
        if edit.kind is Kind.SET_EDGE_FEATURES and self.name in edit.attributes:
            return runs.plus(edit.rows, edit.attributes[self.name].reshape(-1))
        return runs


@dataclass(frozen=True)
class _Removed(_Index):
    """This index has the ids of the removed edges."""

    def after(self, runs: SortedRuns, edit: Edit) -> SortedRuns:
        return runs.plus(edit.rows, edit.rows) if edit.kind is Kind.REMOVE_EDGES else runs


def _runs_of(edges: AnyEdges, index: _Index) -> SortedRuns:
    """Return the entries of an index, and first build it or bring it up to date."""
    if isinstance(edges, Edges):
        if index not in edges.indexes:
            edges.indexes[index] = index.of_base(edges)
        return edges.indexes[index]
    runs, num_taken = edges.indexes.get(index) or (_runs_of(edges.under, index).borrowed(), 0)
    for edit in edges.edits[num_taken:]:
        runs = index.after(runs, edit)
    edges.indexes[index] = runs, len(edges.edits)
    return runs
