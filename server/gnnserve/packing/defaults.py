"""This module applies the options of `pack` that say what a new node or edge is given."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch

from gnnserve.analysis.indices import find_indices
from gnnserve.analysis.proof.capture import capture
from gnnserve.errors import DataError, ModelError, summary
from gnnserve.graph.convert import DEFAULTS, TABLE_ROW, AnyData
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import AttributeKey, Graph, StoreKey, describe_attribute
from gnnserve.model.accuracy import TOLERANCE, worst_deviation
from gnnserve.model.bound import BoundModel
from gnnserve.model.embedding_tables import append_spare_rows, fill_spare_rows, is_library_weight


def with_defaults(bound: BoundModel, data: AnyData, given: Any) -> BoundModel:
    """Give the graph the `defaults` option, on top of those that `load_graph` has left in `data`.

    Raises:
        DataError: A default is for an attribute that is not stored, or does not fit it.
    """
    graph = bound.graph
    stored = {(key, name) for key, store in graph.stores.items() for name in store.attributes}
    values = {key: row for key, row in getattr(data, DEFAULTS, {}).items() if key in stored}
    if not isinstance(given, Mapping | None):
        raise DataError('defaults must be a dict by attribute, such as {"age": 0}')
    for outer, value in (given or {}).items():
        is_by_type = isinstance(value, Mapping)
        for name, row in (value if is_by_type else {outer: value}).items():
            keys = [key for key in stored if key[1] == name and (key[0] == outer or not is_by_type)]
            if not keys:
                names = sorted(describe_attribute(key) for key in stored if key[1] != TABLE_ROW)
                raise DataError(f"defaults has {name!r}, but the bundle stores only {names}")
            values |= dict.fromkeys(keys, row)
    rows = {key: _as_row(graph, key, values[key]) for key in graph.attribute_keys if key in values}
    return bound.with_graphs(replace(graph, defaults=rows), bound.golden_graph) if rows else bound


def with_default_rows(bound: BoundModel, given: Any) -> BoundModel:
    """Apply the `default_row` option, which may lengthen the model's tables.

    Raises:
        ModelError: The option is not valid, or the model has no embedding table for it.
    """
    if given is None:
        return bound
    model = bound.model
    indices = _indices_into_tables(bound)
    by_type = (
        given if isinstance(given, Mapping) else {node_type: given for node_type, _ in indices}
    )
    if not by_type or not by_type.keys() <= {node_type for node_type, _ in indices}:
        having = sorted({str(node_type) for node_type, _ in indices})
        found = f"embedding tables only for {having}" if having else "no embedding table"
        raise ModelError(f"default_row was given, but the model has {found}")

    rows: dict[AttributeKey, int] = {}
    spare_rows: dict[str, str] = {}
    for key, table_rows in indices.items():
        rule = by_type.get(key[0])
        if isinstance(rule, str) and rule in ("mean", "zeros"):
            rows[key] = table_rows
            spare_rows |= dict.fromkeys(_tables_of_length(bound, table_rows), rule)
        elif isinstance(rule, Integral) and 0 <= int(rule) < table_rows:
            rows[key] = int(rule)
        elif rule is not None:
            wanted = f"'mean', 'zeros' or a row from 0 to {table_rows - 1}"
            raise ModelError(f"default_row must be {wanted}, not {rule!r}")

    # A node's row is either gnnserve's own `TABLE_ROW`, or an attribute of the user's.
    default_rows = {str(key): row for (key, name), row in rows.items() if name == TABLE_ROW}
    model.signature = replace(model.signature, default_rows=default_rows, spare_rows=spare_rows)
    append_spare_rows(model)
    fill_spare_rows(model)
    _require_usable(bound, rows)
    graph = bound.graph
    defaults = {key: _as_row(graph, key, row) for key, row in rows.items() if key[1] != TABLE_ROW}
    return bound.with_graphs(replace(graph, defaults=graph.defaults | defaults), bound.golden_graph)


def _as_row(graph: Graph, key: AttributeKey, value: Any) -> Array:
    stored = graph.attributes_of(key[0])[key[1]]
    try:
        given = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
        with np.errstate(all="ignore"):
            row = np.broadcast_to(given, stored.shape[1:]).astype(stored.dtype)
        if given.dtype.kind in "biuf" and (stored.dtype.kind == "f" or (row == given).all()):
            return row
    except (TypeError, ValueError):
        pass
    raise DataError(
        f"the default of {describe_attribute(key)} must be a number, or a row of shape"
        f" {list(stored.shape[1:])}, that {stored.dtype} can hold"
    )


def _indices_into_tables(bound: BoundModel) -> dict[AttributeKey, int]:
    """Find the attributes that give each node a row of its own, with the length of their tables."""
    nodes = bound.graph.nodes
    found: dict[AttributeKey, int] = {
        (name, TABLE_ROW): nodes[name].count for name in bound.model.signature.tables.values()
    }
    for use in find_indices(capture(bound.model, bound.golden_graph)):
        store_key, name = use.attribute
        is_index = use.table_rows and use.is_unchanged and store_key in nodes
        if is_index and _tells_nodes_apart(bound.graph.attributes_of(store_key)[name]):
            found.setdefault(use.attribute, use.table_rows or 0)
    return found


def _tells_nodes_apart(values: Array) -> bool:
    """Return whether an attribute numbers the nodes, and is not a category that many share.

    The nodes that an earlier model's default row has served may all have one number.
    """
    _, counts = np.unique(values, return_counts=True)
    return values.size == len(values) and int((counts > 1).sum()) <= 1 < len(counts)


def _tables_of_length(bound: BoundModel, length: int) -> list[str]:
    model = bound.model
    own = {path for path, _ in model.module.named_modules()}
    paths = {}
    for path, tensor in model.tensors().items():
        may_be_table = path.rpartition(".")[0] in own and tensor.shape[:1] == (length,)
        if may_be_table and not is_library_weight(model.module, path):
            paths[id(tensor)] = path  # A tensor that is tied to another is listed once.
    return list(paths.values())


def _require_usable(bound: BoundModel, rows: dict[AttributeKey, int]) -> None:
    """Raise ModelError unless the old nodes keep their answers, and new nodes can be served."""
    golden = bound.golden_graph

    def all_new(store_key: StoreKey) -> dict[str, Array]:
        arrays = golden.stores[store_key].attributes
        return {
            name: np.full_like(array, rows[store_key, name]) if (store_key, name) in rows else array
            for name, array in arrays.items()
        }

    advice = "Train the tables with a spare row, and give its number as default_row"
    try:
        deviation = worst_deviation(bound.model.run_on(golden), bound.answers)
        bound.model.run_on(golden.with_attributes(all_new))
    except Exception as error:
        raise ModelError(f"the model fails with default_row: {summary(error)}. {advice}") from error
    if deviation > TOLERANCE:
        raise ModelError(f"a longer table changes the model's answers. {advice}")
