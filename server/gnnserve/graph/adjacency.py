"""This module stores one edge type's edges, grouped by one of their ends.

An *adjacency* groups the edges by their *near* end, and holds each edge's id and its other end,
called the *far* end. For example, the near end of an incoming edge is its target. The edges of one
row, which is one node, fill consecutive places in the order in which they were added. Those places
are called *slots*.

A `Compressed` adjacency is immutable. A `Rewired` adjacency holds changes on top of another
adjacency, which may itself be `Rewired`. Adjacencies therefore form a stack, whose members are
called *tiers*.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np

from gnnserve.graph.kernels import (
    NOTHING,
    ROW_BITS,
    ROW_MASK,
    Array,
    Indices,
    add_slots,
    are_spans,
    brief_kernel,
    compiled_for,
    find_spans,
    group_by,
    mix,
    pick_edges,
    relabel,
)

# Adjacencies are stacked in tiers, and one number, called a slot, locates an edge anywhere in the
# stack. The low 48 bits of a slot are the edge's position within its tier. The higher bits are the
# tier's number.
_TIER_BITS = 48

# These are the columns of a rewired adjacency's hash table: a row, its first slot, its degree, and
# how many slots are reserved for it. An empty cell has -1 in every column.
_ROW, _BEGIN, _DEGREE, _ROOM = range(4)


class Adjacency(ABC):
    """An `Adjacency` finds the edges of a row, for one edge type and one direction."""

    @abstractmethod
    def locate(self, keys: Indices) -> tuple[Indices, Indices]:
        """Return where each node's edges begin, which is their first slot, and how many it has.

        Each node is given as a key, whose low `ROW_BITS` bits hold the node's row. A plain row is
        therefore a valid key too.
        """

    @property
    @abstractmethod
    def tiers(self) -> list[tuple[Array, Indices]]:
        """Return the neighbours and the edge ids of each tier of the stack, from the bottom up."""

    def neighbours_at(self, slots: Indices, into: Indices) -> Indices:
        """Add the row at the far end of the edge in `slots[i]` to `into[i]`, and return `into`."""
        for tier, (neighbours, _) in enumerate(self.tiers):
            add_slots(neighbours, tier << _TIER_BITS, slots, into)
        return into

    def edge_ids_at(self, slots: Indices) -> Indices:
        """Return the id of the edge in each slot."""
        found = np.zeros(len(slots), np.int64)
        for tier, (_, edge_ids) in enumerate(self.tiers):
            add_slots(edge_ids, tier << _TIER_BITS, slots, found)
        return found

    def edges_of(self, rows: Indices) -> tuple[Indices, Indices, Indices]:
        """Find every edge of some rows.

        Returns:
            There are three arrays, each with an entry for each edge. The first holds the edge's
            *owner*, which is the position in `rows` of the row that the edge was found from. The
            second holds the row at the edge's other end, and the third holds the edge's slot.
        """
        begins, degrees = self.locate(rows)
        owners, slots, far_rows = pick_edges(begins, degrees, rows, degrees, rows, 0, 0)
        return owners, self.neighbours_at(slots, far_rows), slots


@dataclass(frozen=True)
class Compressed(Adjacency):
    """A `Compressed` adjacency is immutable, and has the layout of a CSR or CSC matrix.

    The edges of row r fill the slots from `starts[r]` up to `starts[r + 1]`.
    """

    starts: Indices
    neighbours: Array
    edge_ids: Indices

    @classmethod
    def build(cls, near: Indices, far: Indices, num_near: int) -> Self:
        """Group edges by their near ends. An edge's id is its position in `near` and `far`."""
        starts, edge_ids = group_by(np.ascontiguousarray(near), num_near)
        return cls(starts, far[edge_ids].astype(np.int32), edge_ids)

    def require_sound(self, num_near: int, num_far: int) -> None:
        """Raise ValueError unless arrays that were read from a file are safe to index with."""
        count = len(self.edge_ids)
        if not (
            are_spans(self.starts, num_near, count)
            and _are_below(self.neighbours, np.int32, count, num_far)
            and _are_below(self.edge_ids, np.int64, count, count)
        ):
            raise ValueError("an edge type's arrays do not fit its nodes")

    def locate(self, keys: Indices) -> tuple[Indices, Indices]:
        return find_spans(self.starts, keys)

    @property
    def tiers(self) -> list[tuple[Array, Indices]]:
        return [(self.neighbours, self.edge_ids)]


class Rewired(Adjacency):
    """A `Rewired` adjacency holds edge changes on top of another adjacency, called `under`.

    When any edge of a row changes, all the edges of that row are copied here. Unchanged rows are
    still read from `under`.

    The cost of a change is therefore in proportion to the degrees of the rows that it touches. A
    read costs one look-up in a hash table for each row. The cost of making a new `Rewired` does not
    grow with the graph.
    """

    def __init__(self, under: Adjacency) -> None:
        self._under = under
        self._first_slot = len(under.tiers) << _TIER_BITS
        # This hash table says where the edges of each changed row are, and has `_num_rows` entries.
        self._table = np.empty((0, 4), np.int64)
        self._num_rows = 0
        # The first `_num_slots` places of these two arrays have been given to rows.
        self._neighbours = np.empty(0, np.int32)
        self._edge_ids = NOTHING
        self._num_slots = 0

    def locate(self, keys: Indices) -> tuple[Indices, Indices]:
        begins, degrees = self._under.locate(keys)
        if self._num_rows:
            _override(self._table, self._first_slot, keys, begins, degrees)
        return begins, degrees

    @property
    def tiers(self) -> list[tuple[Array, Indices]]:
        return [*self._under.tiers, (self._neighbours, self._edge_ids)]

    def copy(self) -> "Rewired":
        """Return a copy that can be edited without affecting this adjacency."""
        other = Rewired(self._under)
        other._table = self._table.copy()
        other._num_rows = self._num_rows
        other._neighbours = self._neighbours[: self._num_slots].copy()
        other._edge_ids = self._edge_ids[: self._num_slots].copy()
        other._num_slots = self._num_slots
        return other

    def add(self, near: Indices, far: Indices, edge_ids: Indices) -> None:
        """Add edges. In each row, the new edges come after the edges that the row already has."""
        new_owners, rows = relabel(NOTHING, near, True)
        old_owners, old_far, slots = self.edges_of(rows)
        self._rewrite(
            rows,
            np.concatenate((old_owners, new_owners)),
            np.concatenate((old_far, far)),
            np.concatenate((self.edge_ids_at(slots), edge_ids)),
        )

    def remove(self, near: Indices, edge_ids: Indices) -> None:
        """Remove the edges with these ids, whose near ends are `near`."""
        _, rows = relabel(NOTHING, near, True)
        owners, far, slots = self.edges_of(rows)
        old_edge_ids = self.edge_ids_at(slots)
        keep = ~among(old_edge_ids, edge_ids)
        self._rewrite(rows, owners[keep], far[keep], old_edge_ids[keep])

    def _rewrite(self, rows: Indices, owners: Indices, far: Indices, edge_ids: Indices) -> None:
        """Replace all the edges of some distinct rows. New edge i belongs to `rows[owners[i]]`."""
        self._table, begins, self._num_rows, self._num_slots = _allot(
            self._table, self._num_rows, self._num_slots, rows, owners
        )
        if self._num_slots > len(self._edge_ids):
            # The arrays grow to twice the size that is needed, so that they seldom have to grow.
            extra = 2 * self._num_slots - len(self._edge_ids)
            self._neighbours = np.concatenate([self._neighbours, np.empty(extra, np.int32)])
            self._edge_ids = np.concatenate([self._edge_ids, np.empty(extra, np.int64)])
        _fill(self._neighbours, self._edge_ids, begins, owners, far, edge_ids)


def among(keys: Indices, known: Indices) -> Array:
    """Return a mask of the keys that are in `known`.

    `np.isin` gives the same result, but takes ten times as long when there are few keys.
    """
    places, distinct = relabel(known, keys, False)
    return places < len(distinct)


def pair_keys(first: Indices, second: Indices) -> Indices:
    """Pack each pair of rows into one number, so that pairs can be compared as keys."""
    return (first << ROW_BITS) | second


def _are_below(array: Array, dtype: type, count: int, limit: int) -> bool:
    """Return whether an array has `count` values of `dtype`, which are all in `range(limit)`."""
    if array.dtype != dtype or array.shape != (count,):
        return False
    return not count or bool(0 <= array.min() <= array.max() < limit)


@brief_kernel
def _cell(table: Indices, row: int) -> int:
    """Return the hash table's cell that holds a row, or the empty cell that the row would take."""
    mask = len(table) - 1
    cell = int(np.int64(mix(0, row)) & mask)
    while table[cell, _ROW] >= 0 and table[cell, _ROW] != row:
        cell = (cell + 1) & mask
    return cell


@compiled_for("i8[:, ::1], i8, i8[::1], i8[::1], i8[::1]")
@brief_kernel
def _override(table: Indices, first: int, keys: Indices, begins: Indices, degrees: Indices) -> None:
    """Overwrite `begins[i]` and `degrees[i]` for each key whose row is in the hash table.

    The table holds positions within its own tier of the stack. Adding `first`, which is the tier's
    lowest slot, turns such a position into a slot.
    """
    for i, row in enumerate(keys & ROW_MASK):
        cell = _cell(table, row)
        if table[cell, _ROW] == row:
            begins[i] = first + table[cell, _BEGIN]
            degrees[i] = table[cell, _DEGREE]


@compiled_for("i8[:, ::1], i8, i8, i8[::1], i8[::1]")
@brief_kernel
def _allot(
    table: Indices, num_rows: int, num_slots: int, rows: Indices, owners: Indices
) -> tuple[Indices, Indices, int, int]:
    """Reserve slots for the edges that some rows will have. Edge i belongs to `rows[owners[i]]`.

    A row keeps its old slots if its edges fit in them.

    Returns:
        There are four results: the hash table, each row's first slot, the new `num_rows` and the
        new `num_slots`. The table is a new array if the old table had to grow.
    """
    size = max(len(table), 16)
    while size < 2 * (num_rows + len(rows)):
        size *= 2
    if size > len(table):
        old_table = table
        table = np.full((size, 4), -1, np.int64)
        for entry in old_table:
            if entry[_ROW] >= 0:
                table[_cell(table, entry[_ROW])] = entry
    degrees = np.zeros(len(rows), np.int64)
    begins = np.empty(len(rows), np.int64)
    for owner in owners:
        degrees[owner] += 1
    for i, row in enumerate(rows):
        entry = table[_cell(table, row)]
        if entry[_ROW] < 0:
            num_rows += 1
        if entry[_ROOM] < degrees[i]:
            # The row's edges no longer fit, so the row gets new slots, with about a quarter more
            # than it needs. Without those spare slots, all the edges of a growing hub would have to
            # move each time that the hub gained an edge.
            entry[_BEGIN] = num_slots
            entry[_ROOM] = degrees[i] + degrees[i] // 4 + 2
            num_slots += entry[_ROOM]
        entry[_ROW] = row
        entry[_DEGREE] = degrees[i]
        begins[i] = entry[_BEGIN]
    return table, begins, num_rows, num_slots


@compiled_for("i4[::1], i8[::1], i8[::1], i8[::1], i8[::1], i8[::1]")
@brief_kernel
def _fill(
    neighbours: Array,
    edge_ids: Indices,
    next_free: Indices,
    owners: Indices,
    far: Indices,
    new_edge_ids: Indices,
) -> None:
    """Write each edge's far end and id into the slots that are reserved for the edge's row.

    Edge i goes into the slot `next_free[owners[i]]`, and that entry of `next_free` then advances.
    """
    for edge, owner in enumerate(owners):
        slot = next_free[owner]
        neighbours[slot] = far[edge]
        edge_ids[slot] = new_edge_ids[edge]
        next_free[owner] += 1
