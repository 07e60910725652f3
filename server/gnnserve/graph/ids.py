"""The caller's node ids, and their rows in the store. No Python object is stored for a node."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

import numpy as np

from gnnserve.errors import DataError
from gnnserve.graph.kernels import (
    NOTHING,
    Array,
    Indices,
    are_spans,
    find_integers,
    find_row_ids,
    find_texts,
    hash_texts,
)
from gnnserve_client.wire.ids import NodeIds, as_list, as_node_ids, pick, preview


class Ids(ABC):
    kind: str
    arrays: dict[str, Array]  # all that must be stored: `restore_ids` takes them back

    @abstractmethod
    def rows(self, ids: Any) -> Indices:
        """The row of each id, or -1 for an unknown one. The ids must be of this `kind`."""

    @abstractmethod
    def identities(self, rows: Indices) -> Indices:
        """A number for each node that depends on its id and not on its row."""

    def of(self, rows: Indices) -> NodeIds:
        return self.identities(rows)

    def edited(self, kept: Indices, added: NodeIds) -> "Ids":
        """The ids of some ascending rows, and then others."""
        integers = np.concatenate([self.identities(kept), added])
        in_order = np.array_equal(integers, np.arange(len(integers)))
        return RowIds(len(integers)) if in_order else IntegerIds(integers)

    def id_of(self, row: int) -> int | str:
        return pick(self.of(np.array([row])), [0])[0]


class RowIds(Ids):
    """Each node's id is its row."""

    kind = "integer"

    def __init__(self, num_nodes: int) -> None:
        self.arrays = {}
        self._num_nodes = num_nodes

    def rows(self, ids: Indices) -> Indices:
        return find_row_ids(ids, self._num_nodes)

    def identities(self, rows: Indices) -> Indices:
        return rows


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

    def edited(self, kept: Indices, added: NodeIds) -> Ids:
        lengths, is_kept = np.diff(self._offsets), np.zeros(len(self._offsets) - 1, np.bool_)
        is_kept[kept] = True
        utf8, offsets = _encode(as_list(added))
        ends = np.concatenate([[0], lengths[kept], np.diff(offsets)]).cumsum()
        return TextIds(np.concatenate([self._utf8[is_kept.repeat(lengths)], utf8]), ends)


class ChangedIds(Ids):
    """Ids that have come or gone, on top of others. Only these cost a Python object each."""

    def __init__(self, under: Ids, count: int) -> None:
        self.kind, self._under, self._first = under.kind, under, count
        self._rows: dict[Any, int] = {}  # -1 for one that has gone
        self._added: list[Any] = []  # by row, from `_first` on
        self._identities = NOTHING  # of the same, with some to spare

    def rows(self, ids: Any) -> Indices:
        rows = self._under.rows(ids)
        if not self._rows:
            return rows
        return np.fromiter(map(self._rows.get, as_list(ids), rows.tolist()), np.int64, len(rows))

    def identities(self, rows: Indices) -> Indices:
        found = self._under.identities(np.minimum(rows, self._first - 1))
        added = rows >= self._first
        found[added] = self._identities[rows[added] - self._first]
        return found

    def of(self, rows: Indices) -> NodeIds:
        if self.kind != TextIds.kind:
            return self.identities(rows)
        found = as_list(self._under.of(np.minimum(rows, self._first - 1)))
        for at in np.flatnonzero(rows >= self._first):
            found[at] = self._added[rows[at] - self._first]
        return found

    def copy(self) -> "ChangedIds":
        """Return ids that can be edited apart from these."""
        other = ChangedIds(self._under, self._first)
        other._rows = dict(self._rows)
        other._added = list(self._added)
        other._identities = self._identities.copy()
        return other

    def add(self, ids: NodeIds) -> None:
        """Give them the next rows."""
        start, end = len(self._added), len(self._added) + len(ids)
        self._added += (listed := as_list(ids))
        self._rows.update(zip(listed, range(self._first + start, self._first + end), strict=True))
        if end > len(self._identities):
            self._identities = np.concatenate([self._identities, np.empty(end, np.int64)])
        self._identities[start:end] = hash_texts(*_encode(ids)) if isinstance(ids, list) else ids

    def remove(self, rows: Indices) -> None:
        """`of` still names these rows."""
        self._rows.update(dict.fromkeys(as_list(self.of(rows)), -1))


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
    """Raises ValueError."""
    shapes = {name: (array.dtype.name, array.ndim) for name, array in arrays.items()}
    if not arrays:
        return RowIds(num_nodes)
    if shapes == {"integers": ("int64", 1)} and len(arrays["integers"]) == num_nodes:
        return IntegerIds(**arrays)
    if shapes.get("utf8") == ("uint8", 1) and are_spans(
        arrays["offsets"], num_nodes, len(arrays["utf8"])
    ):
        return TextIds(**arrays)
    raise ValueError(f"these are not the ids of {num_nodes} nodes")


def _encode(texts: list[str]) -> tuple[Array, Indices]:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return np.frombuffer(bytearray().join(encoded), np.uint8), offsets
