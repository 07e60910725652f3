"""The loops that NumPy cannot vectorise, compiled by numba. All are pure and release the GIL.

`mix`, `hash_texts` and `_sample` decide which neighbours --fanout draws. Changing any of them
changes users' sampled answers.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]

F = TypeVar("F", bound=Callable[..., Any])

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _kernel(function: F) -> F:
    try:
        return cast(F, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # no writable folder for the cache: compile at each start
        return cast(F, numba.njit(nogil=True)(function))


@_kernel
def mix(state: Any, value: Any) -> Any:
    """Fold a 64-bit value into a hash, with the SplitMix64 finaliser."""
    z = (np.uint64(state) ^ np.uint64(value)) + _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@_kernel
def hash_texts(utf8: Array, offsets: Indices) -> Indices:
    hashes = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(hashes)):
        state = np.uint64(0)
        for byte in utf8[offsets[i] : offsets[i + 1]]:
            state = mix(state, byte)
        hashes[i] = np.int64(state)
    return hashes


@_kernel
def find_texts(
    utf8: Array,
    offsets: Indices,
    sorted_hashes: Indices,
    rows_by_hash: Indices,
    wanted_utf8: Array,
    wanted_offsets: Indices,
) -> Indices:
    """The row of each wanted text, or -1. Bytes are compared, so hashes may collide."""
    hashes = hash_texts(wanted_utf8, wanted_offsets)
    rows = np.full(len(hashes), -1, np.int64)
    for i in range(len(hashes)):
        wanted = wanted_utf8[wanted_offsets[i] : wanted_offsets[i + 1]]
        at = np.searchsorted(sorted_hashes, hashes[i])
        while at < len(sorted_hashes) and sorted_hashes[at] == hashes[i] and rows[i] < 0:
            row = rows_by_hash[at]
            if np.array_equal(utf8[offsets[row] : offsets[row + 1]], wanted):
                rows[i] = row
            at += 1
    return rows


@_kernel
def group_by(groups: Indices, num_groups: int) -> tuple[Indices, Indices]:
    """A stable counting sort: where each group starts, and the order that sorts the items."""
    starts = np.zeros(num_groups + 1, np.int64)
    for group in groups:
        starts[group + 1] += 1
    starts = np.cumsum(starts)
    free, order = starts.copy(), np.empty(len(groups), np.int64)
    for item, group in enumerate(groups):
        order[free[group]] = item
        free[group] += 1
    return starts, order


@_kernel
def _sample(state: Any, size: int, into: Indices) -> None:
    """Fill `into` with distinct positions below `size`, ascending, by Floyd's algorithm."""
    count = len(into)
    for taken in range(count):
        top = size - count + taken
        drawn = np.int64(mix(state, taken) % np.uint64(top + 1))
        at = np.searchsorted(into[:taken], drawn)
        if at < taken and into[at] == drawn:
            into[taken] = top
        else:
            for later in range(taken, at, -1):
                into[later] = into[later - 1]
            into[at] = drawn


@_kernel
def edge_slots(
    starts: Indices, rows: Indices, counts: Indices, identities: Indices, salt: int
) -> tuple[Indices, Indices]:
    """Pick `counts[i]` edges of each row, in their stored order.

    A row with more edges than that is sampled, as a function of `identities[i]` and `salt` alone.
    Returns each picked edge's index into `rows`, and its slot in the adjacency.
    """
    owners, slots = np.empty(counts.sum(), np.int64), np.empty(counts.sum(), np.int64)
    end = 0
    for i, row in enumerate(rows):
        begin, end = end, end + counts[i]
        degree = starts[row + 1] - starts[row]
        sampled = counts[i] < degree
        if sampled:
            _sample(mix(salt, identities[i]), degree, slots[begin:end])
        for at in range(begin, end):
            owners[at] = i
            slots[at] = starts[row] + (slots[at] if sampled else at - begin)
    return owners, slots


@_kernel
def relabel(known: Indices, keys: Indices, grow: bool) -> tuple[Indices, Indices]:
    """Find each key in `known`, through a hash table. Returns the indices and the known keys.

    With `grow`, new keys are appended in order of appearance. Without, they get `len(known)`.
    """
    capacity = len(known) + (len(keys) if grow else 0)
    bits = 4
    while 1 << bits < 2 * capacity:
        bits += 1
    table, mask = np.full(1 << bits, -1, np.int32), (1 << bits) - 1
    merged, count = np.empty(capacity, np.int64), 0
    indices = np.empty(len(keys), np.int64)
    for i in range(-len(known), len(keys)):  # the known keys first, then the others
        key = known[i] if i < 0 else keys[i]
        cell = np.int64((np.uint64(key) * _GOLDEN) >> np.uint64(64 - bits))
        while table[cell] >= 0 and merged[table[cell]] != key:
            cell = (cell + 1) & mask
        if table[cell] < 0 and (grow or i < 0):
            table[cell], merged[count] = count, key
            count += 1
        if i >= 0:
            indices[i] = table[cell] if table[cell] >= 0 else count
    return indices, merged[:count]


@_kernel
def sum_neighbours(starts: Indices, neighbours: Array, values: Array) -> Array:
    sums = np.zeros(len(starts) - 1, values.dtype)
    for row in range(len(sums)):
        for neighbour in neighbours[starts[row] : starts[row + 1]]:
            sums[row] += values[neighbour]
    return sums


@_kernel
def interleave(ends: Indices) -> Indices:
    """Where each item goes when parts, each sorted by level, are merged level by level.

    `ends[part, level]` counts that part's items up to and including that level.
    """
    sizes = ends[:, -1].copy()
    firsts = np.cumsum(sizes) - sizes
    places, free = np.empty(sizes.sum(), np.int64), 0
    for level in range(ends.shape[1]):
        for part in range(ends.shape[0]):
            for item in range(ends[part, level - 1] if level else 0, ends[part, level]):
                places[firsts[part] + item] = free
                free += 1
    return places
