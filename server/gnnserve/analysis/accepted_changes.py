"""Works out which changes a model can take, by running it on the CPU."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from gnnserve.analysis.indices import Use, find_indices
from gnnserve.graph.constraints import Constraints, Range
from gnnserve.graph.convert import ADJ_T, TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import StoreKey
from gnnserve.model.bound import BoundModel
from gnnserve.model.embedding_tables import why_fixed
from gnnserve.model.preprocessing import on_arrays
from gnnserve.model.servable import Servable
from gnnserve_client.wire.changes import EDGE_KINDS, Kind


def find_constraints(servable: Servable) -> Constraints:
    graph = servable.bound.graph
    return Constraints(
        _refusals(servable.bound),
        _ranges(servable.bound),
        {
            (store_key, ADJ_T): 1  # a matrix with no weights
            for store_key, edges in graph.edges.items()
            if ADJ_T in edges.attributes and (edges.attributes[ADJ_T] == 1).all()
        },
        {name: partial(on_arrays, each) for name, each in servable.transforms.items()},
        servable.reverses,
    )


def _refusals(bound: BoundModel) -> dict[tuple[Kind, StoreKey], str]:
    nodes, edges = bound.graph.nodes, bound.graph.edges
    if reason := why_fixed(bound.model, bound.golden_graph):
        barred: list[tuple[Kind, StoreKey]] = [
            (kind, store_key) for kind in EDGE_KINDS for store_key in edges
        ]
        barred += [
            (kind, store_key) for kind in (Kind.ADD_NODES, Kind.REMOVE_NODES) for store_key in nodes
        ]
        return dict.fromkeys(barred, reason)
    return {
        (Kind.ADD_NODES, name): "the model has a table with a row for each node, and no new row"
        for name, each in nodes.items()
        if TABLE_ROW in each.attributes
    }


def _ranges(bound: BoundModel) -> dict[tuple[StoreKey, str], list[Range]]:
    ranges = defaultdict(list)
    for use in find_indices(bound.model, bound.golden_graph):
        store_key, name = use.attribute
        seen = [
            graph.stores[store_key].attributes[name] for graph in (bound.golden_graph, bound.graph)
        ]
        if name != TABLE_ROW and (found := _range(use, seen)):
            ranges[use.attribute].append(found)
    return dict(ranges)


def _range(use: Use, seen: list[Array]) -> Range | None:
    shape, used = seen[0].shape[1:], sorted(use.columns)
    values = np.concatenate([each.reshape(-1, math.prod(shape))[:, used] for each in seen])

    def bounds(low: Any, high: Any, others: float) -> tuple[Array, Array]:
        flat = np.multiply.outer([-others, others], np.ones(math.prod(shape)))
        flat[0, used], flat[1, used] = low, high
        return flat[0].reshape(shape), flat[1].reshape(shape)

    if (value := use.compared_with) is not None:
        if (values == value).any():
            return None
        why = "a category that the model tests for, and that the packed graph never has"
        return Range(*bounds(value, value, -np.inf), why, barred=True)
    # If the graph itself has other values, then not every row reaches that table.
    if use.table_rows and 0 <= values.min() <= values.max() < use.table_rows:
        why = "used as an index, and is outside the model's table"
        return Range(*bounds(0, np.nextafter(use.table_rows, 0), np.inf), why, certain=True)
    why = "used as an index, and is outside the range that the packed graph has"
    return Range(*bounds(values.min(axis=0), values.max(axis=0), np.inf), why)
