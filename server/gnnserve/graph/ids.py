"""This module maps the caller's node ids to rows in the store, and back.

The ids of the immutable, stored graph are held in arrays. A dict or a list would need a Python
object for each node, and so far more memory.
"""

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
    compiled_for,
    find_integers,
    find_row_ids,
    find_texts,
    hash_texts,
    kernel,
    mix,
)
from gnnserve_client.wire.ids import NodeIds, as_list, as_node_ids, pick, preview


class Ids(ABC):
    """An `Ids` object maps between the ids and the rows of one node type.

    Attributes:
        kind: This is "integer" or "text".
        arrays: These arrays are all that must be saved. `restore_ids` rebuilds the ids from them.
    """

    kind: str
    arrays: dict[str, Array]

    @abstractmethod
    def rows(self, ids: Any) -> Indices:
        """Return the row of each id, or -1 for an unknown one. The ids must be of this `kind`."""

    @abstractmethod
    def identities(self, rows: Indices) -> Indices:
        """Return each node's *identity*, a number that depends on its id and not on its row.

        An integer id is its own identity. The identity of a text id is its hash.
        """

    def of(self, rows: Indices) -> NodeIds:
        """Return the id of each row."""
        return self.identities(rows)

    def edited(self, kept: Indices, added: NodeIds) -> "Ids":
        """Return a new `Ids` that has the ids of the `kept` rows, followed by the `added` ids.

        The `kept` rows must be in ascending order.
        """
        integers = np.concatenate([self.identities(kept), added])
        in_order = np.array_equal(integers, np.arange(len(integers)))
        return RowIds(len(integers)) if in_order else IntegerIds(integers)

    def id_of(self, row: int) -> int | str:
        """Return the id of one row, as a plain Python value."""
        return pick(self.of(np.array([row])), [0])[0]


class RowIds(Ids):
    """With `RowIds`, each node's id is its row, so no array is needed."""

    kind = "integer"

    def __init__(self, num_nodes: int) -> None:
        self.arrays = {}
        self._num_nodes = num_nodes

    def rows(self, ids: Indices) -> Indices:
        return find_row_ids(ids, self._num_nodes)

    def identities(self, rows: Indices) -> Indices:
        return rows


class _SortedIds(Ids):
    """This base class finds an id by binary search, in a sorted array of the nodes' identities.

    A node's identity is its id if that is an integer, and otherwise the hash of its text.
    """

    def __init__(self, identities: Indices) -> None:
        self._identities = identities
        self._order = np.argsort(identities, kind="stable")
        self._sorted = identities[self._order]

    def identities(self, rows: Indices) -> Indices:
        return self._identities[rows]


class IntegerIds(_SortedIds):
    """`IntegerIds` are any distinct 64-bit integers."""

    kind = "integer"

    def __init__(self, integers: Indices) -> None:
        super().__init__(integers)
        self.arrays = {"integers": integers}

    def rows(self, ids: Indices) -> Indices:
        return find_integers(self._sorted, self._order, ids)


class TextIds(_SortedIds):
    """`TextIds` are distinct strings. The id of row r is `utf8[offsets[r] : offsets[r + 1]]`."""

    kind = "text"

    def __init__(self, utf8: Array, offsets: Indices) -> None:
        super().__init__(hash_texts(utf8, offsets))
        self.arrays = {"utf8": utf8, "offsets": offsets}
        self._utf8 = utf8
        self._offsets = offsets

    def rows(self, ids: list[str]) -> Indices:
        return find_texts(self._utf8, self._offsets, self._sorted, self._order, *encode_texts(ids))

    def of(self, rows: Indices) -> list[str]:
        return decode_texts(self._utf8, self._offsets, rows)

    def edited(self, kept: Indices, added: NodeIds) -> Ids:
        lengths = np.diff(self._offsets)
        is_kept = np.zeros(len(lengths), np.bool_)
        is_kept[kept] = True
        added_utf8, added_offsets = encode_texts(as_list(added))
        utf8 = np.concatenate([self._utf8[is_kept.repeat(lengths)], added_utf8])
        offsets = np.concatenate([[0], lengths[kept], np.diff(added_offsets)]).cumsum()
        return TextIds(utf8, offsets)


class ChangedIds(Ids):
    """`ChangedIds` record which ids have been added or removed, on top of the ids in `under`.

    A Python object is kept for each added or removed id, and none for the unchanged ids.
    """

    def __init__(self, under: Ids, count: int) -> None:
        self.kind = under.kind
        self._under = under
        self._first_added_row = count
        # Each added id maps to its row, and each removed id maps to -1.
        self._changed_rows: dict[Any, int] = {}
        # `_added` lists the added ids in the order of their rows. `_identities` has a number for
        # each of them, which is the integer id itself or the hash of a text id, and has spare room
        # at its end.
        self._added: list[Any] = []
        self._identities = NOTHING

    def rows(self, ids: Any) -> Indices:
        rows = self._under.rows(ids)
        if not self._changed_rows:
            return rows
        # Each id is looked up among the changed ones, with its row in `under` as the default.
        current_rows = map(self._changed_rows.get, as_list(ids), rows.tolist())
        return np.fromiter(current_rows, np.int64, len(rows))

    def identities(self, rows: Indices) -> Indices:
        first_added = self._first_added_row
        # `under` does not have the added rows, so it is asked for its last row in their place. The
        # results for the added rows are then overwritten with the right ones.
        found = self._under.identities(np.minimum(rows, first_added - 1))
        is_added = rows >= first_added
        found[is_added] = self._identities[rows[is_added] - first_added]
        return found

    def of(self, rows: Indices) -> NodeIds:
        if self.kind != TextIds.kind:
            return self.identities(rows)
        first_added = self._first_added_row
        found = as_list(self._under.of(np.minimum(rows, first_added - 1)))
        for position in np.flatnonzero(rows >= first_added):
            found[position] = self._added[rows[position] - first_added]
        return found

    def copy(self) -> "ChangedIds":
        """Return a copy that can be edited without affecting these ids."""
        other = ChangedIds(self._under, self._first_added_row)
        other._changed_rows = dict(self._changed_rows)
        other._added = list(self._added)
        other._identities = self._identities.copy()
        return other

    def add(self, ids: NodeIds) -> None:
        """Give the next free rows to some new ids."""
        start = len(self._added)
        end = start + len(ids)
        id_list = as_list(ids)
        self._added += id_list
        rows = range(self._first_added_row + start, self._first_added_row + end)
        self._changed_rows.update(zip(id_list, rows, strict=True))
        if end > len(self._identities):
            self._identities = np.concatenate([self._identities, np.empty(end, np.int64)])
        self._identities[start:end] = identities_of(ids)

    def remove(self, rows: Indices) -> None:
        """Remove the ids of these rows, so that looking one of those ids up gives -1.

        The look-up in the other direction still works: `of` returns the id that each row had.
        """
        self._changed_rows.update(dict.fromkeys(as_list(self.of(rows)), -1))


def kind_of(ids: NodeIds) -> str:
    """Return whether a caller's ids are of the kind "text" or "integer"."""
    return TextIds.kind if isinstance(ids, list) else IntegerIds.kind


def identities_of(ids: NodeIds) -> Indices:
    """Return the integer ids themselves, or the hashes of the text ids."""
    return hash_texts(*encode_texts(ids)) if isinstance(ids, list) else ids


def make_ids(given: Any, num_nodes: int) -> Ids:
    """Index the user's ids, which are given in row order. For None, each node's id is its row.

    Raises:
        DataError: The values are not valid ids, are not one for each node, or are not distinct.
    """
    if given is None:
        return RowIds(num_nodes)
    try:
        values = as_node_ids(given)
    except ValueError as error:
        raise DataError(str(error)) from None
    if len(values) != num_nodes:
        raise DataError(f"there are {len(values):,} ids for {num_nodes:,} nodes")
    ids: Ids = TextIds(*encode_texts(values)) if isinstance(values, list) else IntegerIds(values)
    if (ids.rows(values) != np.arange(num_nodes)).any():
        counts = Counter(values if isinstance(values, list) else values.tolist())
        repeated = [value for value, count in counts.items() if count > 1]
        raise DataError(f"ids must be distinct, but {len(repeated):,} repeat: {preview(repeated)}")
    return ids


def restore_ids(arrays: dict[str, Array], num_nodes: int) -> Ids:
    """Rebuild ids from their saved `arrays`. Raise ValueError unless they fit `num_nodes` nodes."""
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


def encode_texts(texts: list[str]) -> tuple[Array, Indices]:
    """Return the UTF-8 bytes of some texts end to end, and the offsets of their boundaries."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return np.frombuffer(bytearray().join(encoded), np.uint8), offsets


def decode_texts(utf8: Array, offsets: Indices, positions: Indices) -> list[str]:
    """Return some of the texts that `encode_texts` has encoded."""
    begins = offsets[positions].tolist()
    ends = offsets[positions + 1].tolist()
    text = utf8.data
    return [str(text[begin:end], "utf-8") for begin, end in zip(begins, ends, strict=True)]


@compiled_for("i8[::1]")
@kernel
def digests_of(identities: Indices) -> Indices:
    """Hash each node's identity, so that the log can name an erased node without holding its id.

    Logs store these digests, so the way that they are computed must never change.
    """
    digests = np.empty_like(identities)
    for i, identity in enumerate(identities):
        # `mix` alone can be undone. With the identity on both sides, only a guess can be checked.
        digests[i] = np.int64(mix(mix(0, identity), identity))
    return digests
