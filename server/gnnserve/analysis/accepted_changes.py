"""This module works out which graph changes a model can accept, by running it on the CPU."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from gnnserve.analysis.indices import AttributeUse, find_indices
from gnnserve.analysis.proof.capture import capture
from gnnserve.graph.constraints import Constraints, Range
from gnnserve.graph.convert import ADJ_T, TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.graph.non_finite import nan_everywhere
from gnnserve.graph.store import AttributeKey, Graph, StoreKey
from gnnserve.model.bound import BoundModel
from gnnserve.model.embedding_tables import why_tied_to_graph
from gnnserve.model.preprocessing import on_arrays
from gnnserve.model.servable import Servable
from gnnserve.model.sparse import SPARSE_TENSOR_WITHOUT_VALUES
from gnnserve_client.wire.changes import EDGE_KINDS, Kind


def find_constraints(servable: Servable, *, allow_nan: bool = False) -> Constraints:
    """Return the constraints that a change to the graph must meet for this model."""
    non_finite = servable.non_finite
    if allow_nan:
        non_finite |= nan_everywhere(servable.bound.graph)
    transforms = {
        node_type: partial(on_arrays, transform)
        for node_type, transform in servable.transforms.items()
    }
    return Constraints(
        refusals=_refusals(servable.bound),
        ranges=_ranges(servable.bound),
        defaults=find_defaults(servable.bound.graph),
        transforms=transforms,
        reverses=servable.reverses,
        non_finite=non_finite,
        attributes=servable.select().attributes,
    )


def _refusals(bound: BoundModel) -> dict[tuple[Kind, StoreKey], str]:
    """Return the kinds of change that this model cannot accept, each with the reason.

    A key is a kind of change and a node type or an edge type, such as (ADD_NODES, "user").
    """
    graph = bound.graph
    if reason := why_tied_to_graph(bound.model, bound.golden_graph):
        refused: list[tuple[Kind, StoreKey]] = []
        for kind in set(EDGE_KINDS) - {Kind.SET_EDGE_FEATURES}:
            refused += [(kind, edge_type) for edge_type in graph.edges]
        for kind in (Kind.ADD_NODES, Kind.REMOVE_NODES):
            refused += [(kind, node_type) for node_type in graph.nodes]
        return dict.fromkeys(refused, reason)
    return {
        (Kind.ADD_NODES, name): "the model has a table with a row for each node, and no new row."
        " Pack it with default_row="
        for name, nodes in graph.nodes.items()
        if TABLE_ROW in nodes.attributes and name not in bound.model.signature.default_rows
    }


def find_defaults(graph: Graph) -> dict[AttributeKey, Array]:
    """Return the row to use for an attribute when a change adds a node or an edge without one.

    These are the defaults that the graph was packed with. Besides, if all the values of an `adj_t`
    are 1, the graph is unweighted, so a new edge gets 1 too.
    """
    defaults: dict[AttributeKey, Array] = {}
    for edge_type, edges in graph.edges.items():
        values = edges.attributes.get(ADJ_T)
        if values is not None and (values == 1).all():
            defaults[edge_type, ADJ_T] = np.ones(values.shape[1:], values.dtype)
    return defaults | graph.defaults


def _ranges(bound: BoundModel) -> dict[AttributeKey, list[Range]]:
    """Return the limits on each attribute that the model uses as an index or as a category."""
    ranges: dict[AttributeKey, list[Range]] = defaultdict(list)
    if bound.model.signature.sparse_layout == SPARSE_TENSOR_WITHOUT_VALUES:
        only_one = Range(np.ones(()), np.ones(()), "not 1, and the model's matrix has no values")
        ranges.update({(edge_type, ADJ_T): [only_one] for edge_type in bound.graph.edges})
    for use in find_indices(capture(bound.model, bound.golden_graph)):
        store_key, name = use.attribute
        if name == TABLE_ROW:
            continue
        arrays = [
            graph.attributes_of(store_key)[name] for graph in (bound.golden_graph, bound.graph)
        ]
        if found := _range(use, arrays):
            ranges[use.attribute].append(found)
    return dict(ranges)


def _range(use: AttributeUse, arrays: list[Array]) -> Range | None:
    """Return the limit on an attribute's values that follows from one use of it by the model.

    For example, an index into an embedding of 10 rows must be at least 0 and below 10. Return None
    if the use needs no limit. `arrays` hold the values that the attribute is known to have.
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
        # A barred range refuses the values inside it, which here is the one category. In the other
        # columns it runs from +inf to -inf, so it is empty and refuses nothing.
        return Range(bound_row(category, np.inf), bound_row(category, -np.inf), why, barred=True)

    # An embedding's size is the limit only if all of the graph's own values are valid indices into
    # it. If some are not, the model must be looking up only some nodes or edges there, so the size
    # does not limit every value. The range of the known values is then used instead.
    if use.table_rows and 0 <= values.min() <= values.max() < use.table_rows:
        why = "used as an index, and is outside the model's table"
        highest = np.nextafter(use.table_rows, 0)
        return Range(bound_row(0, -np.inf), bound_row(highest, np.inf), why, certain=True)

    why = "used as an index, and is outside the range that the packed graph has"
    low = bound_row(values.min(axis=0), -np.inf)
    high = bound_row(values.max(axis=0), np.inf)
    return Range(low, high, why)
