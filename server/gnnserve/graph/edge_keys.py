"""This module holds the *keys* by which a user names edges. They are integers or text.

An edge need not have a key. Two edges of one type share a key only if each is the other's way back.
Keys are held in arrays, with no Python object for each one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gnnserve.graph.ids import IntegerIds, TextIds, decode_texts, encode_texts
from gnnserve.graph.kernels import Array, Indices, are_spans, compiled_for, hash_texts, kernel
from gnnserve_client.wire.ids import NodeIds


@dataclass(frozen=True)
class EdgeKeys:
    """`EdgeKeys` holds the keys of some edges of one type.

    Attributes:
        edge_ids: These are the edges that have keys, in ascending order.
        values: These are the integer keys, or else the UTF-8 bytes of the text keys end to end.
        offsets: Text key i is `values[offsets[i] : offsets[i + 1]]`. Integer keys have no offsets.
    """

    edge_ids: Indices
    values: Array
    offsets: Indices | None = None

    @classmethod
    def of(cls, edge_ids: Indices, keys: NodeIds) -> Self:
        return cls(edge_ids, *encode_texts(keys)) if isinstance(keys, list) else cls(edge_ids, keys)

    @classmethod
    def joined(cls, parts: Sequence["EdgeKeys"]) -> Self:
        """Join one or more parts of one kind. Each part's edges must follow the previous part's."""
        edge_ids = np.concatenate([part.edge_ids for part in parts])
        values = np.concatenate([part.values for part in parts])
        lengths = [np.diff(part.offsets) for part in parts if part.offsets is not None]
        return cls(edge_ids, values, np.concatenate([[0], *lengths]).cumsum() if lengths else None)

    @property
    def kind(self) -> str:
        return IntegerIds.kind if self.offsets is None else TextIds.kind

    @property
    def arrays(self) -> dict[str, Array]:
        """Return all that must be saved, under the names that the constructor takes."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def as_table(self, num_edges: int) -> Indices:
        """Return a row for each edge, which says whether it has a key, and that key's identity."""
        table = np.zeros((num_edges, 2), np.int64)
        table[self.edge_ids, 0] = 1
        table[self.edge_ids, 1] = self.identities()
        return table

    def identities(self) -> Indices:
        """Return each integer key itself, or the hash of each text key."""
        return self.values if self.offsets is None else hash_texts(self.values, self.offsets)

    def as_ids(self) -> NodeIds:
        if self.offsets is None:
            return self.values
        return decode_texts(self.values, self.offsets, np.arange(len(self.edge_ids)))

    def among(self, edge_ids: Indices) -> "EdgeKeys":
        """Return the keys of those of the edges that have one. `edge_ids` must be ascending."""
        places = self.edge_ids.searchsorted(edge_ids)
        places = places[places < len(self.edge_ids)]
        places = places[self.edge_ids[places] == edge_ids[: len(places)]]
        if self.offsets is None:
            return EdgeKeys(self.edge_ids[places], self.values[places])
        return EdgeKeys(self.edge_ids[places], *_take_texts(self.values, self.offsets, places))

    def require_sound(self, num_edges: int) -> None:
        """Raise ValueError unless arrays that were read from a file are safe to index with."""
        edge_ids = self.edge_ids
        is_sound = edge_ids.dtype == np.int64 and edge_ids.ndim == self.values.ndim == 1
        is_sound = is_sound and bool((np.diff(edge_ids, prepend=-1, append=num_edges) > 0).all())
        if self.offsets is None:
            fits = self.values.dtype == np.int64 and self.values.shape == edge_ids.shape
        else:
            has_spans = are_spans(self.offsets, len(edge_ids), len(self.values))
            fits = self.values.dtype == np.uint8 and has_spans
        if not (is_sound and fits):
            raise ValueError("an edge type's keys do not fit its edges")


def wrongly_shared(identities: Indices, edge_index: Indices, may_pair: Array) -> Indices:
    """Return the positions of the edges whose key an earlier edge has too.

    The second edge with a key is allowed if it is the first one's way back, and its entry in the
    mask `may_pair` is True.
    """
    order = identities.argsort(kind="stable")
    repeats = (identities[order[1:]] == identities[order[:-1]]).nonzero()[0]
    earlier = order[repeats]
    later = order[repeats + 1]
    is_way_back = (edge_index[:, later] == edge_index[::-1, earlier]).all(axis=0)
    is_second = np.diff(repeats, prepend=-2) > 1
    return np.sort(later[~(is_way_back & is_second & may_pair[later])])


@compiled_for("u1[::1], i8[::1], i8[::1]")
@kernel
def _take_texts(utf8: Array, offsets: Indices, places: Indices) -> tuple[Array, Indices]:
    new_offsets = np.zeros(len(places) + 1, np.int64)
    for i, place in enumerate(places):
        new_offsets[i + 1] = new_offsets[i] + offsets[place + 1] - offsets[place]
    taken = np.empty(new_offsets[-1], np.uint8)
    for i, place in enumerate(places):
        for step in range(new_offsets[i + 1] - new_offsets[i]):
            taken[new_offsets[i] + step] = utf8[offsets[place] + step]
    return taken, new_offsets
