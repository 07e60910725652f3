"""The loops that NumPy cannot vectorise, compiled by numba. They keep no state.

`mix`, `hash_texts`, `_sample` and `pick_edges` decide which neighbours --fanout draws. Changing any
of them changes users' sampled answers.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core.sigutils import normalize_signature
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]

F = TypeVar("F", bound=Callable[..., Any])

# A walk knows a node by a key: its row, with the number of a target above it when each target
# needs a copy of its own.
ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1

NOTHING = np.empty(0, np.int64)
NO_EDGES = np.empty((2, 0), np.int64)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

_declared: list[tuple[Any, str]] = []  # Kernels and their signatures, from `compiled_for`.


def kernel(function: F, *, nogil: bool = True) -> F:
    try:
        return cast(F, numba.njit(nogil=nogil, cache=True)(function))
    except RuntimeError:  # no writable folder for the cache: compile at each start
        return cast(F, numba.njit(nogil=nogil)(function))


def brief_kernel(function: F) -> F:
    """For the event loop. It keeps the GIL, as getting that back would take longer than it runs."""
    return kernel(function, nogil=False)


def compiled_for(*signatures: str) -> Callable[[F], F]:
    """Declare every list of argument types that a server calls a kernel with, in numba's notation.

    For example, `i8[::1]` is a contiguous array of int64. A kernel that only other kernels call
    needs no declaration.
    """

    def declare(function: F) -> F:
        _declared.extend((function, f"({signature},)") for signature in signatures)
        return function

    return declare


def compile_kernels() -> None:
    """Compile the declared kernels, or load them from numba's cache, so that no call has to."""
    for function, signature in _declared:
        # A call looks a kernel up in the cache by its types, and would miss one stored by its text.
        argument_types, _ = normalize_signature(signature)
        function.compile(argument_types)


def are_spans(starts: Array, count: int, total: int) -> bool:
    """Whether `starts` cuts `total` items into `count` runs. No kernel checks that."""
    if starts.dtype != np.int64 or starts.shape != (count + 1,):
        return False
    return bool(starts[0] == 0 and starts[-1] == total and (starts[:-1] <= starts[1:]).all())


@compiled_for("i8[::1], i8")
@brief_kernel
def find_row_ids(ids: Indices, num_nodes: int) -> Indices:
    return np.where((ids >= 0) & (ids < num_nodes), ids, -1)


@compiled_for("i8[::1], i8[::1], i8[::1]")
@brief_kernel
def find_integers(sorted_ids: Indices, rows_by_id: Indices, ids: Indices) -> Indices:
    at = np.minimum(np.searchsorted(sorted_ids, ids), len(sorted_ids) - 1)
    return np.where(sorted_ids[at] == ids, rows_by_id[at], -1)


@kernel
def mix(state: Any, value: Any) -> Any:
    """Fold a 64-bit value into a hash, with the SplitMix64 finaliser."""
    z = (np.uint64(state) ^ np.uint64(value)) + _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@compiled_for("u1[::1], i8[::1]")
@kernel
def hash_texts(utf8: Array, offsets: Indices) -> Indices:
    hashes = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(hashes)):
        state = np.uint64(0)
        for byte in utf8[offsets[i] : offsets[i + 1]]:
            state = mix(state, byte)
        hashes[i] = np.int64(state)
    return hashes


@compiled_for("u1[::1], i8[::1], i8[::1], i8[::1], u1[::1], i8[::1]")
@brief_kernel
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


@compiled_for("i8[::1], i8")
@kernel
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


@kernel
def _sample(state: Any, size: int, into: Indices) -> None:
    """Fill `into` with distinct positions below `size`, ascending, by Floyd's algorithm."""
    count = len(into)
    for taken in range(count):
        top = size - count + taken
        drawn = np.int64((mix(state, taken) >> np.uint64(11)) * 2.0**-53 * (top + 1))
        at = 0
        for earlier in range(taken):
            at += into[earlier] < drawn
        if at < taken and into[at] == drawn:
            into[taken] = top
        else:
            for later in range(taken, at, -1):
                into[later] = into[later - 1]
            into[at] = drawn


@compiled_for("i8[::1], i8[::1]")
@brief_kernel
def find_spans(starts: Indices, keys: Indices) -> tuple[Indices, Indices]:
    """The first slot and the degree of each key's row. A row past the last has no edges."""
    begins, degrees = np.zeros(len(keys), np.int64), np.zeros(len(keys), np.int64)
    for i, row in enumerate(keys & ROW_MASK):
        if row + 1 < len(starts):
            begins[i], degrees[i] = starts[row], starts[row + 1] - starts[row]
    return begins, degrees


@compiled_for("i8[::1], i8[::1], i8[::1], i8[::1], i8[::1], i8, i8")
@kernel
def pick_edges(
    begins: Indices,
    degrees: Indices,
    keys: Indices,
    counts: Indices,
    identities: Indices,
    seed: int,
    place: int,
) -> tuple[Indices, Indices, Indices]:
    """Pick `counts[i]` edges of each key's row, in their stored order.

    A row with more edges than that is sampled, by `identities[i]`, `seed` and `place` alone.
    Returns each edge's index into `keys`, its slot, and the key of its far end, less the row.
    """
    owners, slots = np.empty(counts.sum(), np.int64), np.empty(counts.sum(), np.int64)
    far_keys, salt, end = np.empty_like(slots), mix(mix(0, seed), place), 0
    for i, key in enumerate(keys):
        begin, end = end, end + counts[i]
        sampled = counts[i] < degrees[i]
        if sampled:
            _sample(mix(salt, identities[i]), degrees[i], slots[begin:end])
        for at in range(begin, end):
            owners[at], far_keys[at] = i, key & ~ROW_MASK
            slots[at] = begins[i] + (slots[at] if sampled else at - begin)
    return owners, slots, far_keys


@compiled_for("i4[::1], i8, i8[::1], i8[::1]", "i8[::1], i8, i8[::1], i8[::1]")
@kernel
def add_slots(values: Array, first: int, slots: Indices, into: Indices) -> None:
    """Add to `into` what is in each slot that `values` holds: those from `first` on."""
    for at, slot in enumerate(slots):
        if 0 <= slot - first < len(values):
            into[at] += values[slot - first]


@compiled_for("i8[::1], i8[::1], b1")
@kernel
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


@compiled_for("i8[::1], i4[::1], f4[::1]")
@kernel
def sum_neighbours(starts: Indices, neighbours: Array, values: Array) -> Array:
    sums = np.zeros(len(starts) - 1, values.dtype)
    for row in range(len(sums)):
        for neighbour in neighbours[starts[row] : starts[row + 1]]:
            sums[row] += values[neighbour]
    return sums


@compiled_for("i8[:, ::1]")
@kernel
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


@compiled_for("i8[::1], i8[::1], i8[::1], i8[::1], i8[::1], i8[::1]")
@kernel
def move_edges(
    ends: Indices,
    edge_places: Indices,
    counts: Indices,
    node_places: Indices,
    firsts: Indices,
    into: Indices,
) -> None:
    """Move one end of each edge of some parts to its place in their union, and renumber it.

    Part p has `counts[p]` edges, and its node i goes to `node_places[firsts[p] + i]`.
    """
    edge = 0
    for part, count in enumerate(counts):
        for _ in range(count):
            into[edge_places[edge]] = node_places[firsts[part] + ends[edge]]
            edge += 1
