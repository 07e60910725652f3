"""This module holds the loops that NumPy cannot vectorise, as stateless numba kernels.

An adjacency stores edges grouped by node, as a CSR matrix does. A *slot* is an edge's position in
the adjacency's arrays, so the edges of one node fill consecutive slots.

With --fanout, the server samples each node's neighbours. `mix`, `hash_texts`, `_sample` and
`pick_edges` decide which neighbours are drawn, so a change to what they compute changes users'
answers.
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

# The sampler identifies a node by a *key*, whose low bits hold the node's row. With neighbour
# sampling, each target gets its own copy of its neighbours. The high bits then say which target a
# copy belongs to, so that two copies of one node have different keys.
ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1

NOTHING = np.empty(0, np.int64)
NO_EDGES = np.empty((2, 0), np.int64)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

# `compiled_for` records each kernel here, once for each of its signatures.
_declared: list[tuple[Any, str]] = []


def kernel(function: F, *, nogil: bool = True, **options: Any) -> F:
    """Have numba compile a function and cache it on disk. By default it runs without the GIL."""
    try:
        return cast(F, numba.njit(nogil=nogil, cache=True, **options)(function))
    except RuntimeError:
        # numba found no writable folder for its cache, so the kernel is compiled at each start.
        return cast(F, numba.njit(nogil=nogil, **options)(function))


def brief_kernel(function: F) -> F:
    """Make a kernel that keeps the GIL, for short work on the event loop.

    If such a kernel released the GIL, another thread could take it. The wait to get the GIL back
    would then be longer than the kernel's own work.
    """
    return kernel(function, nogil=False)


def summing_kernel(function: F) -> F:
    """Make a kernel that may add floats in any order, so that its sums can be vectorised.

    It still treats NaN and infinity as usual.
    """
    return kernel(function, fastmath={"reassoc", "contract"})


def compiled_for(*signatures: str) -> Callable[[F], F]:
    """Declare the argument types of a kernel, so that `compile_kernels` can compile it early.

    Give one signature, in numba's notation, for each combination of types that a server uses.

    For example, `i8[::1]` is a contiguous array of int64. A kernel that only other kernels call
    needs no declaration.
    """

    def declare(function: F) -> F:
        _declared.extend((function, f"({signature},)") for signature in signatures)
        return function

    return declare


def compile_kernels() -> None:
    """Compile the declared kernels, or load them from numba's cache, so that no request waits."""
    for function, signature in _declared:
        # numba's cache stores a kernel under the signature that `compile` was given, but an
        # ordinary call looks the kernel up by its argument types. The signature's text is therefore
        # converted to types first. Otherwise, such a call would not find the cached kernel.
        argument_types, _ = normalize_signature(signature)
        function.compile(argument_types)


def are_spans(starts: Array, count: int, total: int) -> bool:
    """Return whether `starts` is a valid array of offsets for `count` runs of `total` items in all.

    As with the row pointers of a CSR matrix, the offsets must go from 0 to `total` and never fall.
    The kernels assume this, and do not check it.
    """
    if starts.dtype != np.int64 or starts.shape != (count + 1,):
        return False
    return bool(starts[0] == 0 and starts[-1] == total and (starts[:-1] <= starts[1:]).all())


@compiled_for("i8[::1], i8")
@brief_kernel
def find_row_ids(ids: Indices, num_nodes: int) -> Indices:
    """Look up the ids of a node type in which each node's id is simply its row.

    The result is the id itself, or -1 if the id is out of range.
    """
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
        # `rank` counts the earlier draws that are below `drawn`, so it is where `drawn` belongs in
        # the sorted output. The loop adds each comparison's result as 0 or 1, to avoid a branch.
        rank = 0
        for earlier in range(taken):
            rank += into[earlier] < drawn
        if rank < taken and into[rank] == drawn:
            # This position has been drawn before, so Floyd's algorithm takes `top` instead. No
            # earlier draw can be as high as `top`, so the output stays distinct and sorted.
            into[taken] = top
        else:
            for later in range(taken, rank, -1):
                into[later] = into[later - 1]
            into[rank] = drawn


@compiled_for("i8[::1], i8[::1]")
@brief_kernel
def find_spans(starts: Indices, keys: Indices) -> tuple[Indices, Indices]:
    """Return where each node's edges begin, which is their first slot, and how many it has.

    Each node is given as a key, whose low bits hold its row. A row that `starts` does not cover,
    such as that of a newly added node, has no edges.
    """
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

    If a row has more than `counts[i]` edges, a random sample of them is picked. The sample depends
    on only three values: `identities[i]`, `seed` and `place`. `identities[i]` is a number that
    stands for the node's id. `place` is a number that stands for the edge type, the direction and
    the hop.

    Returns:
        There are three arrays, each with an entry for each picked edge. The first holds the
        position in `keys` of the node that the edge was picked for, and the second holds the edge's
        slot. The third holds that node's key with the row bits cleared. The caller adds the row at
        the edge's other end, which gives the neighbour's key.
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

    `values[0]` is the value in the slot `first`, `values[1]` is the value in the next slot, and so
    on.
    """
    for i, slot in enumerate(slots):
        if 0 <= slot - first < len(values):
            into[i] += values[slot - first]


@compiled_for("i8[::1], i8[::1], b1")
@kernel
def relabel(known: Indices, keys: Indices, grow: bool) -> tuple[Indices, Indices]:
    """Find each of `keys` in `known` through a hash table. Return the indices and the known keys.

    With `grow`, a key that is not in `known` is appended to the known keys that are returned, in
    order of appearance. Without `grow`, every such key gets the index `len(known)`.

    For example, with `grow`, `known` [7, 3] and `keys` [3, 9, 9] give the indices [1, 2, 2] and the
    known keys [7, 3, 9].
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
