"""The caller's node ids, and their rows in the store. No Python object is kept for a node."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, ClassVar

import numpy as np

from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array, Indices, find_integers, find_rows, find_texts, hash_texts
from gnnserve_client.wire.ids import NodeIds, as_node_ids, pick, preview

_FRAMING_BYTES = 10  # the most that protobuf adds to a text id, or takes for an integer one


class Ids(ABC):
    kind: ClassVar[str]
    arrays: dict[str, Array]  # all that must be stored: `restore_ids` takes them back

    @abstractmethod
    def rows(self, ids: Any) -> Indices:
        """The row of each id, or -1 for an unknown one. The ids must be of this `kind`."""

    @abstractmethod
    def identities(self, rows: Indices) -> Indices:
        """A number for each node that depends on its id and not on its row."""

    @abstractmethod
    def page(self, start: int, count: int, max_bytes: int) -> NodeIds:
        """The ids of up to `count` rows from `start`: one, or as many as `max_bytes` can send."""

    def of(self, rows: Indices) -> NodeIds:
        return self.identities(rows)

    def id_of(self, row: int) -> int | str:
        return pick(self.of(np.array([row])), [0])[0]


class RowIds(Ids):
    """Each node's id is its row."""

    kind = "integer"

    def __init__(self, num_nodes: int) -> None:
        self.arrays = {}
        self._num_nodes = num_nodes

    def rows(self, ids: Indices) -> Indices:
        return find_rows(ids, self._num_nodes)

    def identities(self, rows: Indices) -> Indices:
        return rows

    def page(self, start: int, count: int, max_bytes: int) -> Indices:
        return np.arange(start, min(start + _integers_in(count, max_bytes), self._num_nodes))


class _SortedIds(Ids):
    """Ids that are found by binary search over their identities."""

    def __init__(self, identities: Indices) -> None:
        self._identities = identities
        self._order = np.argsort(identities, kind="stable")
        self._sorted = identities[self._order]

    def identities(self, rows: Indices) -> Indices:
        return self._identities[rows]


class IntegerIds(_SortedIds):
    kind = "integer"

    def __init__(self, integers: Indices) -> None:
        super().__init__(integers)
        self.arrays = {"integers": integers}

    def rows(self, ids: Indices) -> Indices:
        return find_integers(self._sorted, self._order, ids)

    def page(self, start: int, count: int, max_bytes: int) -> Indices:
        return self._identities[start : start + _integers_in(count, max_bytes)]


class TextIds(_SortedIds):
    kind = "text"

    def __init__(self, utf8: Array, offsets: Indices) -> None:
        super().__init__(hash_texts(utf8, offsets))
        self.arrays = {"utf8": utf8, "offsets": offsets}
        self._utf8, self._offsets = utf8, offsets

    def rows(self, ids: list[str]) -> Indices:
        return find_texts(self._utf8, self._offsets, self._sorted, self._order, *_encode(ids))

    def of(self, rows: Indices) -> list[str]:
        spans = zip(self._offsets[rows].tolist(), self._offsets[rows + 1].tolist(), strict=True)
        text = self._utf8.data
        return [str(text[begin:end], "utf-8") for begin, end in spans]

    def page(self, start: int, count: int, max_bytes: int) -> list[str]:
        offsets = self._offsets[start : start + count + 1]
        sent = offsets - offsets[0] + _FRAMING_BYTES * np.arange(len(offsets))
        fitting = int(sent.searchsorted(max_bytes, side="right")) - 1
        return self.of(np.arange(start, start + max(fitting, 1)))


def kind_of(ids: NodeIds) -> str:
    return TextIds.kind if isinstance(ids, list) else IntegerIds.kind


def make_ids(given: Any, num_nodes: int) -> Ids:
    """Index the user's ids, given in row order. Raises DataError."""
    if given is None:
        return RowIds(num_nodes)
    try:
        values = as_node_ids(given)
    except ValueError as error:
        raise DataError(str(error)) from None
    if len(values) != num_nodes:
        raise DataError(f"there are {len(values):,} ids for {num_nodes:,} nodes")
    ids: Ids = TextIds(*_encode(values)) if isinstance(values, list) else IntegerIds(values)
    if (ids.rows(values) != np.arange(num_nodes)).any():
        counts = Counter(values if isinstance(values, list) else values.tolist())
        repeated = [value for value, count in counts.items() if count > 1]
        raise DataError(f"ids must be distinct, but {len(repeated):,} repeat: {preview(repeated)}")
    return ids


def restore_ids(arrays: dict[str, Array], num_nodes: int) -> Ids:
    if not arrays:
        return RowIds(num_nodes)
    return TextIds(**arrays) if "utf8" in arrays else IntegerIds(**arrays)


def _integers_in(count: int, max_bytes: int) -> int:
    return max(1, min(count, max_bytes // _FRAMING_BYTES))


def _encode(texts: list[str]) -> tuple[Array, Indices]:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return np.frombuffer(bytearray().join(encoded), np.uint8), offsets
