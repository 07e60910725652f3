"""Edges grouped by one end: compressed and immutable, or rewired on top of another adjacency.

A row's edges fill consecutive *slots*, in the order in which they came.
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

_TIER_BITS = 48  # above these, a slot says which adjacency of a stack holds it

# The columns of a rewired adjacency's hash table, whose empty cells have row -1.
_ROW, _BEGIN, _DEGREE, _ROOM = range(4)


class Adjacency(ABC):
    @abstractmethod
    def locate(self, keys: Indices) -> tuple[Indices, Indices]:
        """The first slot and the degree of each key's row."""

    @property
    @abstractmethod
    def tiers(self) -> list[tuple[Array, Indices]]:
        """The neighbours and the edge ids of each adjacency of the stack, from the bottom."""

    def neighbours_at(self, slots: Indices, into: Indices) -> Indices:
        """Add the row at each edge's other end to `into`."""
        for tier, (neighbours, _) in enumerate(self.tiers):
            add_slots(neighbours, tier << _TIER_BITS, slots, into)
        return into

    def edge_ids_at(self, slots: Indices) -> Indices:
        found = np.zeros(len(slots), np.int64)
        for tier, (_, edge_ids) in enumerate(self.tiers):
            add_slots(edge_ids, tier << _TIER_BITS, slots, found)
        return found

    def edges_of(self, rows: Indices) -> tuple[Indices, Indices, Indices]:
        """Each edge's position in `rows`, the row at its other end, and its slot."""
        begins, degrees = self.locate(rows)
        owners, slots, ends = pick_edges(begins, degrees, rows, degrees, rows, 0, 0)
        return owners, self.neighbours_at(slots, ends), slots


@dataclass(frozen=True)
class Compressed(Adjacency):
    """Row r's edges fill the slots from starts[r] to starts[r + 1]."""

    starts: Indices
    neighbours: Array
    edge_ids: Indices

    @classmethod
    def build(cls, near: Indices, far: Indices, num_near: int) -> Self:
        starts, edge_ids = group_by(np.ascontiguousarray(near), num_near)
        return cls(starts, far[edge_ids].astype(np.int32), edge_ids)

    def require_sound(self, num_near: int, num_far: int) -> None:
        """For arrays from a file. Raises ValueError."""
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
    """Holds all the edges of each row that has changed, and leaves the others to `under`.

    So a change costs its rows' degrees, a read costs one probe of a hash table, and making one
    costs nothing that grows with the graph.
    """

    def __init__(self, under: Adjacency) -> None:
        self._under, self._first = under, len(under.tiers) << _TIER_BITS
        self._table, self._num_rows = np.empty((0, 4), np.int64), 0
        self._neighbours, self._edge_ids, self._used = np.empty(0, np.int32), NOTHING, 0

    def locate(self, keys: Indices) -> tuple[Indices, Indices]:
        begins, degrees = self._under.locate(keys)
        if self._num_rows:
            _override(self._table, self._first, keys, begins, degrees)
        return begins, degrees

    @property
    def tiers(self) -> list[tuple[Array, Indices]]:
        return [*self._under.tiers, (self._neighbours, self._edge_ids)]

    def copy(self) -> "Rewired":
        """Return an adjacency that can be edited apart from this one."""
        other = Rewired(self._under)
        other._table = self._table.copy()
        other._num_rows = self._num_rows
        other._neighbours = self._neighbours[: self._used].copy()
        other._edge_ids = self._edge_ids[: self._used].copy()
        other._used = self._used
        return other

    def add(self, near: Indices, far: Indices, edge_ids: Indices) -> None:
        positions, rows = relabel(NOTHING, near, True)
        owners, ends, slots = self.edges_of(rows)
        old, new = (owners, ends, self.edge_ids_at(slots)), (positions, far, edge_ids)
        self._rewrite(rows, *map(np.concatenate, zip(old, new, strict=True)))

    def remove(self, near: Indices, edge_ids: Indices) -> None:
        _, rows = relabel(NOTHING, near, True)
        owners, ends, slots = self.edges_of(rows)
        keep = ~among(held := self.edge_ids_at(slots), edge_ids)
        self._rewrite(rows, owners[keep], ends[keep], held[keep])

    def _rewrite(self, rows: Indices, owners: Indices, ends: Indices, edge_ids: Indices) -> None:
        self._table, begins, self._num_rows, self._used = _allot(
            self._table, self._num_rows, self._used, rows, owners
        )
        if (spare := 2 * self._used - len(self._edge_ids)) > self._used:
            self._neighbours = np.concatenate([self._neighbours, np.empty(spare, np.int32)])
            self._edge_ids = np.concatenate([self._edge_ids, np.empty(spare, np.int64)])
        _fill(self._neighbours, self._edge_ids, begins, owners, ends, edge_ids)


def among(keys: Indices, known: Indices) -> Array:
    """As `np.isin`, in a tenth of its time for a few keys."""
    places, distinct = relabel(known, keys, False)
    return places < len(distinct)


def pair_keys(first: Indices, second: Indices) -> Indices:
    """One number for each pair of rows."""
    return first << ROW_BITS | second


def _are_below(array: Array, dtype: type, count: int, limit: int) -> bool:
    if array.dtype != dtype or array.shape != (count,):
        return False
    return not count or bool(0 <= array.min() <= array.max() < limit)


@brief_kernel
def _cell(table: Indices, row: int) -> int:
    """The row's own, or the empty one that it would take."""
    mask = len(table) - 1
    cell = int(np.int64(mix(0, row)) & mask)
    while table[cell, _ROW] >= 0 and table[cell, _ROW] != row:
        cell = (cell + 1) & mask
    return cell


@compiled_for("i8[:, ::1], i8, i8[::1], i8[::1], i8[::1]")
@brief_kernel
def _override(table: Indices, first: int, keys: Indices, begins: Indices, degrees: Indices) -> None:
    for i, row in enumerate(keys & ROW_MASK):
        cell = _cell(table, row)
        if table[cell, _ROW] == row:
            begins[i], degrees[i] = first + table[cell, _BEGIN], table[cell, _DEGREE]


@compiled_for("i8[:, ::1], i8, i8, i8[::1], i8[::1]")
@brief_kernel
def _allot(
    table: Indices, num_rows: int, used: int, rows: Indices, owners: Indices
) -> tuple[Indices, Indices, int, int]:
    """Find slots for `rows`, which are to have the edges of `owners`: their old ones, if they fit.

    Returns the table, which may be a new one, each row's first slot, and the two new counts.
    """
    size = max(len(table), 16)
    while size < 2 * (num_rows + len(rows)):
        size *= 2
    if size > len(table):
        old, table = table, np.full((size, 4), -1, np.int64)
        for entry in old:
            if entry[_ROW] >= 0:
                table[_cell(table, entry[_ROW])] = entry
    degrees, begins = np.zeros(len(rows), np.int64), np.empty(len(rows), np.int64)
    for owner in owners:
        degrees[owner] += 1
    for i, row in enumerate(rows):
        entry = table[_cell(table, row)]
        num_rows += entry[_ROW] < 0
        if entry[_ROOM] < degrees[i]:  # with some to spare, or a growing hub would move each time
            entry[_BEGIN], entry[_ROOM] = used, degrees[i] + degrees[i] // 4 + 2
            used += entry[_ROOM]
        entry[_ROW], entry[_DEGREE], begins[i] = row, degrees[i], entry[_BEGIN]
    return table, begins, num_rows, used


@compiled_for("i4[::1], i8[::1], i8[::1], i8[::1], i8[::1], i8[::1]")
@brief_kernel
def _fill(
    neighbours: Array,
    edge_ids: Indices,
    free: Indices,
    owners: Indices,
    ends: Indices,
    ids: Indices,
) -> None:
    for at, owner in enumerate(owners):
        neighbours[free[owner]], edge_ids[free[owner]] = ends[at], ids[at]
        free[owner] += 1
