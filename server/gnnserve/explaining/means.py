"""This module finds the mean of each column of a node attribute, over the graph's nodes."""

from typing import NamedTuple

import numpy as np

from gnnserve.engine.jobs import Slices
from gnnserve.graph.kernels import NOTHING, Array, Indices
from gnnserve.graph.overlay import alive
from gnnserve.graph.view import GraphView

_SLICE_VALUES = 1 << 21


class _Known(NamedTuple):
    """A `_Known` holds one attribute's totals, and the state of the nodes that they are for."""

    base_version: int
    num_edits: int
    totals: Array


class ColumnMeans:
    """`ColumnMeans` remembers each attribute's sums until a change edits nodes of its type.

    A value that is not finite is left out of its column's mean. Only the engine thread may call.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], _Known] = {}

    def of(self, view: GraphView, node_type: str, name: str) -> Slices[Array]:
        """Return the means of an attribute's flattened columns, in the attribute's own dtype."""
        sums, counts = yield from self._totals(view, node_type, name)
        dtype = view.structure.nodes[node_type].attributes[name].dtype
        means: Array = (sums / np.maximum(counts, 1)).astype(dtype)
        return means

    def _totals(self, view: GraphView, node_type: str, name: str) -> Slices[Array]:
        nodes = view.structure.nodes[node_type]
        if parent := view.parent:
            # A what-if edits few rows, so the sums of the graph beneath it are only corrected.
            edited = [edit.rows for edit in view.assumed_edits if edit.store_key == node_type]
            rows = np.unique(np.concatenate([NOTHING, *edited]))
            old_rows = rows[rows < parent.structure.nodes[node_type].count]
            before = yield from self._totals(parent, node_type, name)
            old = yield from _add_up(parent, node_type, name, old_rows)
            new = yield from _add_up(view, node_type, name, np.setdiff1d(rows, nodes.dead))
            corrected: Array = before - old + new
            return corrected
        stamp = view.structure.base.version, nodes.num_edits
        known = self._known.get((node_type, name))
        if not known or (known.base_version, known.num_edits) != stamp:
            totals = yield from _add_up(view, node_type, name, alive(nodes))
            known = self._known[node_type, name] = _Known(*stamp, totals)
        return known.totals


def _add_up(view: GraphView, node_type: str, name: str, rows: Indices) -> Slices[Array]:
    """Return each column's sum and its number of finite values, as [2, columns]."""
    width = view.structure.nodes[node_type].attributes[name][0].size
    totals = np.zeros((2, width))
    step = max(_SLICE_VALUES // max(width, 1), 1)
    for start in range(0, len(rows), step):
        if start:
            yield
        block = rows[start : start + step]
        values = view.features.read(node_type, name, block).reshape(len(block), width)
        is_finite = np.isfinite(values)
        totals[0] += np.where(is_finite, values, 0).sum(axis=0, dtype=np.float64)
        totals[1] += is_finite.sum(axis=0)
    return totals
