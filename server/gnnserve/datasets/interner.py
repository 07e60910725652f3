"""Numbers distinct texts in the order that they come, with no Python object for any.

pyarrow's own look-ups build their hash table anew for each batch, which for a long list of edges
would cost more than all the rest.

A text is known by a hash of 96 bits, so that finding it takes one read from far memory and not
three. Among a billion texts, the odds that any two are confused are 1 in 10^11.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gnnserve.datasets.tables.table import Cells
from gnnserve.graph.kernels import Array, Indices, kernel, mix

Codes = NDArray[np.int32]

# A key is two words, and the low half of the second is 0. A slot holds a key with its code + 1
# there, or is empty and all 0. The key's first word says where it belongs.
_CODE_MASK = (1 << 32) - 1
_CHUNK = 256


class Interner:
    def __init__(self) -> None:
        self._slots = np.zeros((16, 2), np.int64)
        self._texts: list[Cells] = []  # by code
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def texts(self) -> Cells:
        """By code."""
        if len(self._texts) != 1:
            self._texts = [pa.concat_arrays([pa.array([], pa.large_string()), *self._texts])]
        return self._texts[0]

    def find(self, cells: Cells) -> Codes:
        """-1 for one that has not been added."""
        return _find(self._slots, _keys(cells))

    def add(self, cells: Cells) -> Codes:
        if 2 * (most := self._count + len(cells)) > len(self._slots):
            old, self._slots = self._slots, np.zeros((1 << (2 * most).bit_length(), 2), np.int64)
            _move(old, self._slots)
        codes, are_new = _add(self._slots, _keys(cells), self._count)
        if len(new := cells.filter(are_new)):
            self._texts.append(new.cast(pa.large_string()))
            self._count += len(new)
        return codes

    def close(self) -> None:
        """Give up the memory that `find` and `add` need."""
        del self._slots


def _keys(cells: Cells) -> Indices:
    """[cells, 2], for a pyarrow string array."""
    _, offsets, utf8 = cells.buffers()
    starts = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    used = np.frombuffer(utf8 or b"", np.uint8)[starts[0] : starts[-1]]
    words = np.zeros(len(used) // 8 + 2, np.uint64)
    words.view(np.uint8)[: len(used)] = used
    return _hash(words, starts - starts[0])


@kernel
def _hash(words: Array, starts: Array) -> Indices:
    """`words` holds the texts' bytes, and one word to spare."""
    keys = np.empty((len(starts) - 1, 2), np.int64)
    for i in range(len(keys)):
        start, end = starts[i], starts[i + 1]
        first, second = mix(1, end - start), mix(-1, end - start)
        for at in range(start, end, 8):
            shift, spare = np.uint64(8 * (at & 7)), np.uint64(8 * max(at + 8 - end, 0))
            word = words[at >> 3] >> shift | words[(at >> 3) + 1] << np.uint64(1) << (
                np.uint64(63) - shift
            )
            first, second = mix(first, word << spare), mix(second, word << spare)
        keys[i, 0] = first
        keys[i, 1] = np.int64(second) & ~_CODE_MASK
    return keys


@kernel
def _slot(slots: Indices, first: int, second: int) -> int:
    """The one that has this key, or else the empty one where it belongs."""
    at = first & (len(slots) - 1)
    while slots[at, 1] and (slots[at, 0] != first or slots[at, 1] & ~_CODE_MASK != second):
        at = (at + 1) & (len(slots) - 1)
    return at


@kernel
def _find(slots: Indices, keys: Indices) -> Codes:
    codes, mask = np.empty(len(keys), np.int32), len(slots) - 1
    for start in range(0, len(keys), _CHUNK):
        end = min(start + _CHUNK, len(keys))
        for i in range(start, end):  # with no branch here, the waits for memory overlap
            codes[i] = slots[keys[i, 0] & mask, 1] & _CODE_MASK
        for i in range(start, end):  # as `_slot` does, which costs too much to call for each
            at = keys[i, 0] & mask
            while codes[i] and (slots[at, 0], slots[at, 1] & ~_CODE_MASK) != (
                keys[i, 0],
                keys[i, 1],
            ):
                at = (at + 1) & mask
                codes[i] = slots[at, 1] & _CODE_MASK
            codes[i] -= 1
    return codes


@kernel
def _add(slots: Indices, keys: Indices, count: int) -> tuple[Codes, Array]:
    """Also returns whether each is the first of its kind."""
    codes, are_new = _find(slots, keys), np.zeros(len(keys), np.bool_)
    for i in np.flatnonzero(codes < 0):
        at = _slot(slots, keys[i, 0], keys[i, 1])
        if not slots[at, 1]:
            count += 1
            slots[at, 0] = keys[i, 0]
            slots[at, 1] = keys[i, 1] | count
            are_new[i] = True
        codes[i] = (slots[at, 1] & _CODE_MASK) - 1
    return codes, are_new


@kernel
def _move(old: Indices, slots: Indices) -> None:
    for each in range(len(old)):
        if old[each, 1]:
            at = _slot(slots, old[each, 0], old[each, 1] & ~_CODE_MASK)
            slots[at, 0] = old[each, 0]
            slots[at, 1] = old[each, 1]
