"""This module measures how the outputs of two models differ, a span of nodes at a time."""

from typing import NamedTuple

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve_client.wire.labels import ClassReader


class Move(NamedTuple):
    """A `Move` says how one node's answer differs between the two models."""

    difference: float
    has_other_label: bool
    node_type: str
    row: int
    labels: tuple[str, str]


class Tally:
    """A `Tally` adds up the differences between two models. `moves` are the largest so far."""

    def __init__(self, top: int) -> None:
        self.num_nodes = 0
        self.labels_changed: int | None = None
        self.max_difference: float | None = None
        self.moves: list[Move] = []
        self._top = top

    def add(
        self,
        node_type: str,
        rows: Indices,
        readers: tuple[ClassReader, ClassReader],
        outputs: tuple[Array, Array],
    ) -> None:
        """Count some nodes, with each model's outputs for them."""
        self.num_nodes += len(rows)
        differences = np.zeros(len(rows))
        if columns := shared_columns(*readers):
            one, other = (
                values.reshape(len(rows), -1)[:, own].astype(np.float64)
                for values, own in zip(outputs, columns, strict=True)
            )
            differences = _distances(one, other).max(axis=1)
            self.max_difference = max(self.max_difference or 0, float(differences.max()))
        has_classes = all(reader.has_classes for reader in readers)
        is_changed = np.zeros(len(rows), np.bool_)
        if has_classes:
            is_changed = _has_other_label(readers, outputs)
            self.labels_changed = (self.labels_changed or 0) + int(is_changed.sum())

        places = np.lexsort((~is_changed, -differences))[: self._top]
        places = places[(differences[places] > 0) | is_changed[places]]
        one_labels, other_labels = (
            _as_texts(reader, values[places]) if has_classes else [""] * len(places)
            for reader, values in zip(readers, outputs, strict=True)
        )
        for place, labels in zip(places, zip(one_labels, other_labels, strict=True), strict=True):
            facts = float(differences[place]), bool(is_changed[place]), node_type, int(rows[place])
            self.moves.append(Move(*facts, labels))
        self.moves.sort(key=lambda move: (move.difference, move.has_other_label), reverse=True)
        del self.moves[self._top :]


def shared_columns(one: ClassReader, other: ClassReader) -> tuple[list[int], list[int]] | None:
    """Return the columns that mean the same in two outputs, or None if there are none."""
    widths = [int(np.prod(reader.shape)) for reader in (one, other)]
    names = [name for name in one.classes if name in other.classes]
    if names and _has_named_columns(one) and _has_named_columns(other):
        return [*map(one.classes.index, names)], [*map(other.classes.index, names)]
    if widths[0] != widths[1] or not widths[0]:
        return None
    return [*range(widths[0])], [*range(widths[1])]


def _has_named_columns(reader: ClassReader) -> bool:
    return reader.shape == (len(reader.classes),) and len(set(reader.classes)) > 1


def _distances(one: Array, other: Array) -> Array:
    """Return each value's distance from its counterpart. A NaN is near only to another NaN."""
    is_same = (one == other) | (np.isnan(one) & np.isnan(other))
    with np.errstate(invalid="ignore"):
        return np.where(is_same, 0, np.nan_to_num(np.abs(one - other), nan=np.inf, posinf=np.inf))


def _has_other_label(
    readers: tuple[ClassReader, ClassReader], outputs: tuple[Array, Array]
) -> Array:
    """Classes are matched by their names if both models have names, and otherwise by column."""
    one, other = (reader.chosen(values) for reader, values in zip(readers, outputs, strict=True))
    by_name = all(reader.classes for reader in readers)
    keys = [
        reader.classes if by_name else range(chosen.shape[1])
        for reader, chosen in zip(readers, (one, other), strict=True)
    ]
    places = {key: place for place, key in enumerate(dict.fromkeys([*keys[0], *keys[1]]))}
    has_class = np.zeros((2, len(one), len(places)), np.bool_)
    for side, chosen in enumerate((one, other)):
        nodes, columns = chosen.nonzero()
        has_class[side, nodes, np.array([places[key] for key in keys[side]])[columns]] = True
    return np.asarray((has_class[0] != has_class[1]).any(axis=1))


def _as_texts(reader: ClassReader, outputs: Array) -> list[str]:
    labels = reader.labels(outputs)
    lists = ([] if it is None else it if isinstance(it, list) else [it] for it in labels)
    return [", ".join(map(str, names)) for names in lists]
