"""This module numbers distinct strings in the order they arrive, without making Python objects.

pyarrow's own look-up functions are not used, because they rebuild their hash table of the known
strings for each batch. For a long table of edges, the rebuilding would take longer than all the
rest of the reading.

Two strings count as equal if their 96-bit hashes are equal. A look-up therefore never reads the
stored text, and costs one CPU cache miss instead of three. Among a billion strings, the odds that
any two have the same hash are 1 in 10^11.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gnnserve.datasets.tables.table import Cells
from gnnserve.graph.kernels import Array, Indices, kernel, mix

Codes = NDArray[np.int32]

# A string's *key* is its 96-bit hash, held in two 64-bit words. The hash leaves the low 32 bits of
# the second word as 0. A slot of the hash table holds a key, and uses those spare bits for the
# string's code (its serial number) plus 1. Adding 1 lets a slot of all zeros mean an empty slot.
# The search for a key starts at the slot that the key's first word selects.
_CODE_MASK = (1 << 32) - 1
_CHUNK = 256


class Interner:
    """An `Interner` gives each distinct string a code: 0 to the first, 1 to the next, and so on."""

    def __init__(self) -> None:
        self._slots = np.zeros((16, 2), np.int64)
        # Joined end to end, these arrays hold the strings in the order of their codes.
        self._texts: list[Cells] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def texts(self) -> Cells:
        """Return all the strings as one pyarrow array, in the order of their codes."""
        if len(self._texts) != 1:
            self._texts = [pa.concat_arrays([pa.array([], pa.large_string()), *self._texts])]
        return self._texts[0]

    def find(self, cells: Cells) -> Codes:
        """Return the code of each cell, or -1 for a cell that has not been added."""
        return _find(self._slots, _keys(cells))

    def add(self, cells: Cells) -> Codes:
        """Give a code to each string that is new, and return the code of every cell."""
        # Grow the hash table if necessary, so that it stays at most half full even if every cell
        # holds a new string.
        slots_needed = 2 * (self._count + len(cells))
        if slots_needed > len(self._slots):
            old_slots = self._slots
            self._slots = np.zeros((1 << slots_needed.bit_length(), 2), np.int64)
            _rehash(old_slots, self._slots)
        codes, are_new = _add(self._slots, _keys(cells), self._count)
        new_texts = cells.filter(are_new)
        if len(new_texts):
            self._texts.append(new_texts.cast(pa.large_string()))
            self._count += len(new_texts)
        return codes

    def close(self) -> None:
        """Free the hash table. Afterwards `texts` still works, but `find` and `add` do not."""
        del self._slots


def _keys(cells: Cells) -> Indices:
    """Return the key of each string in a pyarrow array, with shape [cells, 2].

    A key is a string's 96-bit hash, held in two 64-bit words.
    """
    _, offsets, utf8 = cells.buffers()
    starts = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    used = np.frombuffer(utf8 or b"", np.uint8)[starts[0] : starts[-1]]
    words = np.zeros(len(used) // 8 + 2, np.uint64)
    words.view(np.uint8)[: len(used)] = used
    return _hash(words, starts - starts[0])


@kernel
def _hash(words: Array, starts: Array) -> Indices:
    """Hash strings eight bytes at a time, and return their keys.

    `words` holds the strings' bytes as 64-bit words, followed by one spare word. String `i` runs
    from byte `starts[i]` up to byte `starts[i + 1]`.
    """
    keys = np.empty((len(starts) - 1, 2), np.int64)
    for i in range(len(keys)):
        start = starts[i]
        end = starts[i + 1]
        first = mix(1, end - start)
        second = mix(-1, end - start)
        for offset in range(start, end, 8):
            # The string's next eight bytes may start in one 64-bit word and end in the next. If
            # they lie wholly in the first word, the next word must be shifted by all 64 bits. A
            # single shift by 64 is undefined, so that word is shifted in two steps.
            shift = np.uint64(8 * (offset & 7))
            low = words[offset >> 3] >> shift
            high = words[(offset >> 3) + 1] << np.uint64(1) << (np.uint64(63) - shift)
            # Any bytes past the end of the string are shifted out.
            spare = np.uint64(8 * max(offset + 8 - end, 0))
            word = (low | high) << spare
            first = mix(first, word)
            second = mix(second, word)
        keys[i, 0] = first
        keys[i, 1] = np.int64(second) & ~_CODE_MASK
    return keys


@kernel
def _slot(slots: Indices, first: int, second: int) -> int:
    """Return the slot that holds the key `(first, second)`, or the empty slot where it belongs."""
    slot = first & (len(slots) - 1)
    while slots[slot, 1] and (slots[slot, 0] != first or slots[slot, 1] & ~_CODE_MASK != second):
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def _find(slots: Indices, keys: Indices) -> Codes:
    """Return the code of each key, or -1 for a key that is not in the hash table."""
    codes = np.empty(len(keys), np.int32)
    mask = len(slots) - 1
    for start in range(0, len(keys), _CHUNK):
        end = min(start + _CHUNK, len(keys))
        # This loop reads the slot at which each key's search starts. The loop has no branches, so
        # the CPU can wait for many slots to arrive from memory at the same time.
        for i in range(start, end):
            codes[i] = slots[keys[i, 0] & mask, 1] & _CODE_MASK
        # This loop finishes each key's search, in the same way as the function `_slot`. The search
        # is written out again here, because calling `_slot` for each key would be too slow.
        for i in range(start, end):
            slot = keys[i, 0] & mask
            key = keys[i, 0], keys[i, 1]
            while codes[i] and (slots[slot, 0], slots[slot, 1] & ~_CODE_MASK) != key:
                slot = (slot + 1) & mask
                codes[i] = slots[slot, 1] & _CODE_MASK
            codes[i] -= 1
    return codes


@kernel
def _add(slots: Indices, keys: Indices, count: int) -> tuple[Codes, Array]:
    """Insert keys into a hash table that already holds `count` of them.

    Return two arrays. The first holds each key's code. The second is true where a key was inserted,
    which is at the first occurrence of each key that the table did not yet hold.
    """
    codes = _find(slots, keys)
    are_new = np.zeros(len(keys), np.bool_)
    for i in np.flatnonzero(codes < 0):
        slot = _slot(slots, keys[i, 0], keys[i, 1])
        if not slots[slot, 1]:
            count += 1
            slots[slot, 0] = keys[i, 0]
            slots[slot, 1] = keys[i, 1] | count
            are_new[i] = True
        codes[i] = (slots[slot, 1] & _CODE_MASK) - 1
    return codes, are_new


@kernel
def _rehash(old_slots: Indices, slots: Indices) -> None:
    """Copy every entry of a hash table into a larger, empty one."""
    for old_slot in range(len(old_slots)):
        if old_slots[old_slot, 1]:
            slot = _slot(slots, old_slots[old_slot, 0], old_slots[old_slot, 1] & ~_CODE_MASK)
            slots[slot, 0] = old_slots[old_slot, 0]
            slots[slot, 1] = old_slots[old_slot, 1]
