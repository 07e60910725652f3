"""This module finds which attributes of a graph hold a NaN or an infinity.

Such a value is usually a caller's mistake, so a change may not bring one. The exception is an
attribute that has the same value in the packed graph, where a NaN may stand for "missing".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gnnserve.graph.columns import chunks
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import GRAPH, Graph, StoreKey

# For each value that is not finite, this dict has a function that marks the value in an array.
MASKS: dict[str, Callable[[Array], Array]] = {
    "nan": np.isnan,
    "inf": np.isposinf,
    "-inf": np.isneginf,
}


class NonFinite(NamedTuple):
    """A `NonFinite` names an attribute, by its store key and its name, and a key of `MASKS`."""

    store_key: StoreKey
    attribute: str
    value: str


def find_non_finite(graph: Graph) -> frozenset[NonFinite]:
    """Return the values that are not finite in each attribute of a graph."""
    found = set()
    for store_key in (*graph.stores, GRAPH):
        for name, array in graph.attributes_of(store_key).items():
            for value in _values_in(array):
                found.add(NonFinite(store_key, name, value))
    return frozenset(found)


def nan_everywhere(graph: Graph) -> frozenset[NonFinite]:
    """Return an entry for NaN in every attribute of a graph."""
    return frozenset(
        NonFinite(store_key, name, "nan")
        for store_key in (*graph.stores, GRAPH)
        for name in graph.attributes_of(store_key)
    )


def _values_in(array: Array) -> set[str]:
    """Return the keys of `MASKS` that an array holds. The array is read a chunk at a time."""
    values: set[str] = set()
    for chunk in chunks(array):
        rows = array[chunk]
        if rows.dtype.kind != "f":
            break
        if not np.isfinite(rows).all():
            values.update(value for value, mask_of in MASKS.items() if mask_of(rows).any())
    return values
