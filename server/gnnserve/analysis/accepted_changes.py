"""This module works out which graph changes a model can accept, by running it on the CPU."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from gnnserve.analysis.indices import AttributeUse, find_indices
from gnnserve.graph.constraints import Constraints, Range
from gnnserve.graph.convert import ADJ_T, TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import Graph, StoreKey
from gnnserve.model.bound import BoundModel
from gnnserve.model.embedding_tables import why_tied_to_graph
from gnnserve.model.preprocessing import on_arrays
from gnnserve.model.servable import Servable
from gnnserve_client.wire.changes import EDGE_KINDS, Kind


def find_constraints(servable: Servable) -> Constraints:
    """Return the constraints that a change to the graph must meet for this model."""
    transforms = {
        node_type: partial(on_arrays, transform)
        for node_type, transform in servable.transforms.items()
    }
    return Constraints(
        refusals=_refusals(servable.bound),
        ranges=_ranges(servable.bound),
        defaults=_defaults(servable.bound.graph),
        transforms=transforms,
        reverses=servable.reverses,
    )


def _refusals(bound: BoundModel) -> dict[tuple[Kind, StoreKey], str]:
    """Return the reason for each kind of change that a node type or an edge type must refuse."""
    graph = bound.graph
    if reason := why_tied_to_graph(bound.model, bound.golden_graph):
        refused: list[tuple[Kind, StoreKey]] = []
        for kind in EDGE_KINDS:
            refused += [(kind, edge_type) for edge_type in graph.edges]
        for kind in (Kind.ADD_NODES, Kind.REMOVE_NODES):
            refused += [(kind, node_type) for node_type in graph.nodes]
        return dict.fromkeys(refused, reason)
    return {
        (Kind.ADD_NODES, name): "the model has a table with a row for each node, and no new row"
        for name, nodes in graph.nodes.items()
        if TABLE_ROW in nodes.attributes
    }


def _defaults(graph: Graph) -> dict[tuple[StoreKey, str], float]:
    """Return default attribute values: a new edge of an unweighted `adj_t` gets the value 1."""
    return {
        (edge_type, ADJ_T): 1
        for edge_type, edges in graph.edges.items()
        if ADJ_T in edges.attributes and (edges.attributes[ADJ_T] == 1).all()
    }


def _ranges(bound: BoundModel) -> dict[tuple[StoreKey, str], list[Range]]:
    """Return the limits on each attribute that the model uses as an index or as a category."""
    ranges = defaultdict(list)
    for use in find_indices(bound.model, bound.golden_graph):
        store_key, name = use.attribute
        if name == TABLE_ROW:
            continue
        arrays = [
            graph.stores[store_key].attributes[name] for graph in (bound.golden_graph, bound.graph)
        ]
        if found := _range(use, arrays):
            ranges[use.attribute].append(found)
    return dict(ranges)


def _range(use: AttributeUse, arrays: list[Array]) -> Range | None:
    """Return the limit that one use puts on an attribute, or None if it puts none.

    `arrays` hold the values that the attribute is known to have.
    """
    row_shape = arrays[0].shape[1:]
    width = math.prod(row_shape)
    columns = sorted(use.columns)
    values = np.concatenate([array.reshape(-1, width)[:, columns] for array in arrays])

    def bound_row(in_used_columns: Any, elsewhere: float) -> Array:
        row = np.full(width, elsewhere)
        row[columns] = in_used_columns
        return row.reshape(row_shape)

    category = use.compared_with
    if category is not None:
        if (values == category).any():
            return None
        why = "a category that the model tests for, and that the packed graph never has"
        # This range lists barred values, so it is empty in the columns that are not used.
        return Range(bound_row(category, np.inf), bound_row(category, -np.inf), why, barred=True)

    # An embedding's size is the limit only if the graph's own values all lie within it. If some do
    # not, then the model does not look every row up in that embedding.
    if use.table_rows and 0 <= values.min() <= values.max() < use.table_rows:
        why = "used as an index, and is outside the model's table"
        highest = np.nextafter(use.table_rows, 0)
        return Range(bound_row(0, -np.inf), bound_row(highest, np.inf), why, certain=True)

    why = "used as an index, and is outside the range that the packed graph has"
    low = bound_row(values.min(axis=0), -np.inf)
    high = bound_row(values.max(axis=0), np.inf)
    return Range(low, high, why)
