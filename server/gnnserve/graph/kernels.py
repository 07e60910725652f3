"""This module holds the loops that NumPy cannot vectorise, as stateless numba kernels.

A *slot* is an edge's place in an adjacency's arrays, where each row's edges fill consecutive slots.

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

# The sampler identifies a node by a *key*, whose low bits hold the node's row. When each target
# needs its own copy of its neighbours, the high bits hold the number of the target.
ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1

NOTHING = np.empty(0, np.int64)
NO_EDGES = np.empty((2, 0), np.int64)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

# `compiled_for` records each kernel here, once for each of its signatures.
_declared: list[tuple[Any, str]] = []


def kernel(function: F, *, nogil: bool = True) -> F:
    """Have numba compile a function and cache it on disk. By default it runs without the GIL."""
    try:
        return cast(F, numba.njit(nogil=nogil, cache=True)(function))
    except RuntimeError:
        # numba found no writable folder for its cache, so the kernel is compiled at each start.
        return cast(F, numba.njit(nogil=nogil)(function))


def brief_kernel(function: F) -> F:
    """Make a kernel that keeps the GIL, for short work on the event loop.

    Getting the GIL back would take longer than such a kernel runs.
    """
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
        # The signature is converted to types, because a call looks a kernel up in numba's cache by
        # its argument types, and would miss an entry that was stored under the signature's text.
        argument_types, _ = normalize_signature(signature)
        function.compile(argument_types)


def are_spans(starts: Array, count: int, total: int) -> bool:
    """Return whether `starts` cuts `total` items into `count` runs, which the kernels assume."""
    if starts.dtype != np.int64 or starts.shape != (count + 1,):
        return False
    return bool(starts[0] == 0 and starts[-1] == total and (starts[:-1] <= starts[1:]).all())


@compiled_for("i8[::1], i8")
@brief_kernel
def find_row_ids(ids: Indices, num_nodes: int) -> Indices:
    """Return each id's row, or -1 if it is out of range, for a type whose ids are its rows."""
    return np.where((ids >= 0) & (ids < num_nodes), ids, -1)


@compiled_for("i8[::1], i8[::1], i8[::1]")
@brief_kernel
def find_integers(sorted_ids: Indices, rows_by_id: Indices, ids: Indices) -> Indices:
    """Return the row of each integer id, or -1 if the id is unknown, by binary search."""
    positions = np.minimum(np.searchsorted(sorted_ids, ids), len(sorted_ids) - 1)
    return np.where(sorted_ids[positions] == ids, rows_by_id[positions], -1)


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
    """Return a 64-bit hash of each text, where text i is `utf8[offsets[i] : offsets[i + 1]]`."""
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
    """Return the row of each wanted text, or -1 if the text is unknown.

    A text is found by its hash and confirmed by its bytes, so hashes that collide do no harm.
    """
    hashes = hash_texts(wanted_utf8, wanted_offsets)
    rows = np.full(len(hashes), -1, np.int64)
    for i in range(len(hashes)):
        wanted = wanted_utf8[wanted_offsets[i] : wanted_offsets[i + 1]]
        position = np.searchsorted(sorted_hashes, hashes[i])
        while (
            position < len(sorted_hashes) and sorted_hashes[position] == hashes[i] and rows[i] < 0
        ):
            row = rows_by_hash[position]
            if np.array_equal(utf8[offsets[row] : offsets[row + 1]], wanted):
                rows[i] = row
            position += 1
    return rows


@compiled_for("i8[::1], i8")
@kernel
def group_by(groups: Indices, num_groups: int) -> tuple[Indices, Indices]:
    """Return where each group starts, and the order that sorts the items stably by group."""
    starts = np.zeros(num_groups + 1, np.int64)
    for group in groups:
        starts[group + 1] += 1
    starts = np.cumsum(starts)
    next_free = starts.copy()
    order = np.empty(len(groups), np.int64)
    for item, group in enumerate(groups):
        order[next_free[group]] = item
        next_free[group] += 1
    return starts, order


@kernel
def _sample(state: Any, size: int, into: Indices) -> None:
    """Fill `into` with distinct positions below `size`, ascending, by Floyd's algorithm."""
    count = len(into)
    for taken in range(count):
        top = size - count + taken
        drawn = np.int64((mix(state, taken) >> np.uint64(11)) * 2.0**-53 * (top + 1))
        # `rank` counts the earlier draws below this one. Adding the comparison avoids a branch.
        rank = 0
        for earlier in range(taken):
            rank += into[earlier] < drawn
        if rank < taken and into[rank] == drawn:
            # If a position is drawn twice, Floyd's algorithm takes the highest possible one.
            into[taken] = top
        else:
            for later in range(taken, rank, -1):
                into[later] = into[later - 1]
            into[rank] = drawn


@compiled_for("i8[::1], i8[::1]")
@brief_kernel
def find_spans(starts: Indices, keys: Indices) -> tuple[Indices, Indices]:
    """Return the first slot and the degree of each key's row. A row past the last has no edges."""
    begins = np.zeros(len(keys), np.int64)
    degrees = np.zeros(len(keys), np.int64)
    for i, row in enumerate(keys & ROW_MASK):
        if row + 1 < len(starts):
            begins[i] = starts[row]
            degrees[i] = starts[row + 1] - starts[row]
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

    A row with more edges than that is sampled. The draw depends only on `identities[i]`, which
    stands for the node's id, on `seed`, and on `place`, which stands for the edge type, the
    direction and the hop.

    Returns:
        Three arrays have an entry for each picked edge: its key's position in `keys`, its slot,
        and the high bits of its far end's key, to which the caller adds the far end's row.
    """
    owners = np.empty(counts.sum(), np.int64)
    slots = np.empty(counts.sum(), np.int64)
    far_keys = np.empty_like(slots)
    salt = mix(mix(0, seed), place)
    end = 0
    for i, key in enumerate(keys):
        begin = end
        end = begin + counts[i]
        sampled = counts[i] < degrees[i]
        if sampled:
            _sample(mix(salt, identities[i]), degrees[i], slots[begin:end])
        for edge in range(begin, end):
            owners[edge] = i
            far_keys[edge] = key & ~ROW_MASK
            offset = slots[edge] if sampled else edge - begin
            slots[edge] = begins[i] + offset
    return owners, slots, far_keys


@compiled_for("i4[::1], i8, i8[::1], i8[::1]", "i8[::1], i8, i8[::1], i8[::1]")
@kernel
def add_slots(values: Array, first: int, slots: Indices, into: Indices) -> None:
    """Add the value in `slots[i]` to `into[i]`, skipping the slots that `values` does not cover.

    `values` covers consecutive slots, of which the lowest is `first`.
    """
    for i, slot in enumerate(slots):
        if 0 <= slot - first < len(values):
            into[i] += values[slot - first]


@compiled_for("i8[::1], i8[::1], b1")
@kernel
def relabel(known: Indices, keys: Indices, grow: bool) -> tuple[Indices, Indices]:
    """Return each key's index among the known keys, and those known keys, using a hash table.

    With `grow`, new keys are appended to the known keys in order of appearance. Without it, every
    new key gets the index `len(known)`.
    """
    capacity = len(known) + (len(keys) if grow else 0)
    bits = 4
    while 1 << bits < 2 * capacity:
        bits += 1
    table = np.full(1 << bits, -1, np.int32)
    mask = (1 << bits) - 1
    merged = np.empty(capacity, np.int64)
    count = 0
    indices = np.empty(len(keys), np.int64)
    # While i is negative, the loop inserts the known keys. From 0 on, it looks up `keys`.
    for i in range(-len(known), len(keys)):
        key = known[i] if i < 0 else keys[i]
        cell = np.int64((np.uint64(key) * _GOLDEN) >> np.uint64(64 - bits))
        while table[cell] >= 0 and merged[table[cell]] != key:
            cell = (cell + 1) & mask
        if table[cell] < 0 and (grow or i < 0):
            table[cell] = count
            merged[count] = key
            count += 1
        if i >= 0:
            indices[i] = table[cell] if table[cell] >= 0 else count
    return indices, merged[:count]


@compiled_for("i8[::1], i4[::1], f4[::1]")
@kernel
def sum_neighbours(starts: Indices, neighbours: Array, values: Array) -> Array:
    """Return, for each row of a compressed adjacency, the sum of its neighbours' values."""
    sums = np.zeros(len(starts) - 1, values.dtype)
    for row in range(len(sums)):
        for neighbour in neighbours[starts[row] : starts[row + 1]]:
            sums[row] += values[neighbour]
    return sums


@compiled_for("i8[:, ::1]")
@kernel
def interleave(ends: Indices) -> Indices:
    """Return each item's place when several parts, each sorted by level, are merged by level.

    `ends[part, level]` counts that part's items up to and including that level. The result lists
    the items of the first part, then those of the second, and so on.
    """
    sizes = ends[:, -1].copy()
    firsts = np.cumsum(sizes) - sizes
    places = np.empty(sizes.sum(), np.int64)
    next_place = 0
    for level in range(ends.shape[1]):
        for part in range(ends.shape[0]):
            start = ends[part, level - 1] if level else 0
            for item in range(start, ends[part, level]):
                places[firsts[part] + item] = next_place
                next_place += 1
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
    """Fill `into` with one row of the `edge_index` of a union of subgraphs, which are its *parts*.

    `ends` holds the same row of each part's `edge_index`, end to end, and part p has `counts[p]`
    edges. Edge e goes to `edge_places[e]`. Node i of part p becomes `node_places[firsts[p] + i]`.
    """
    edge = 0
    for part, count in enumerate(counts):
        for _ in range(count):
            into[edge_places[edge]] = node_places[firsts[part] + ends[edge]]
            edge += 1
