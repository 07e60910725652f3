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
from gnnserve.graph.convert import DEFAULTS, TABLE_ROW, AnyData, fields_of, node_counts
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import AttributeKey, Graph, StoreKey, describe_attribute
from gnnserve.model.accuracy import TOLERANCE, worst_deviation
from gnnserve.model.bound import BoundModel
from gnnserve.model.embedding_tables import append_spare_rows, fill_spare_rows, is_library_weight
from gnnserve.model.signature import Inputs, Signature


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
    lengths = _table_lengths(bound)
    by_type = given if isinstance(given, Mapping) else dict.fromkeys(lengths, given)
    if not by_type or not by_type.keys() <= lengths.keys():
        found = f"embedding tables only for {sorted(lengths)}" if lengths else "no embedding table"
        raise ModelError(
            f"default_row was given, but the model has {found} that it reads whole, or by an"
            " attribute that counts the nodes from 0. For any other index, use defaults="
        )

    rows: dict[str, int] = {}
    spare_rows: dict[str, str] = {}
    for node_type, rule in by_type.items():
        length = lengths[node_type]
        if isinstance(rule, str) and rule in ("mean", "zeros"):
            rows[node_type] = length
            spare_rows |= dict.fromkeys(_tables_of_length(bound, length), rule)
        elif isinstance(rule, Integral) and 0 <= int(rule) < length:
            rows[node_type] = int(rule)
        else:
            wanted = f"'mean', 'zeros' or a row from 0 to {length - 1}"
            raise ModelError(f"default_row must be {wanted}, not {rule!r}")
    # Every type gets row numbers if one does. Any number will do for a type whose are never read.
    for name, nodes in bound.graph.nodes.items():
        if TABLE_ROW in nodes.attributes and name not in lengths:
            outputs = bound.model.run_on(_with_one_row(bound.golden_graph, {name: 0}))
            if not worst_deviation(outputs, bound.answers):
                rows[name] = 0

    model.signature = replace(model.signature, default_rows=rows, spare_rows=spare_rows)
    append_spare_rows(model)
    fill_spare_rows(model)
    _require_usable(bound, rows)
    return bound


def with_own_row_numbers(signature: Signature, data: AnyData) -> Signature:
    """Bind `TABLE_ROW` in place of each attribute that only counts the nodes, as `node_id` may.

    A stored attribute would not do for a default row. All models share it, and the number of one
    model's default row is that of a trained row in the next model.
    """
    counts = node_counts(data)
    is_count: dict[str, bool] = {}
    for owner, name, value in fields_of(data):
        has_integers = isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)
        counts_nodes = owner in counts and has_integers and value.dim() == 1
        is_count[name] = (
            is_count.get(name, True)
            and counts_nodes
            and np.array_equal(value.cpu(), np.arange(counts[str(owner)]))
        )

    def rebound(inputs: Inputs) -> Inputs:
        return {key: TABLE_ROW if is_count.get(it or "") else it for key, it in inputs.items()}

    return replace(signature, inputs=rebound(signature.inputs), fields=rebound(signature.fields))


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


def _table_lengths(bound: BoundModel) -> dict[str, int]:
    """Return the length of the embedding tables of each node type that has some."""
    nodes = bound.graph.nodes
    lengths = {name: nodes[name].count for name in bound.model.signature.tables.values()}
    for use in find_indices(capture(bound.model, bound.golden_graph)):
        store_key, name = use.attribute
        if name == TABLE_ROW and use.table_rows and use.is_unchanged:
            lengths.setdefault(str(store_key), use.table_rows)
    return lengths


def _tables_of_length(bound: BoundModel, length: int) -> list[str]:
    model = bound.model
    own = {path for path, _ in model.module.named_modules()}
    paths = {}
    for path, tensor in model.tensors().items():
        may_be_table = path.rpartition(".")[0] in own and tensor.shape[:1] == (length,)
        if may_be_table and not is_library_weight(model.module, path):
            paths[id(tensor)] = path  # A tensor that is tied to another is listed once.
    return list(paths.values())


def _with_one_row(graph: Graph, rows: dict[str, int]) -> Graph:
    """Return a graph in which all nodes of some types have the same row in the tables."""

    def attributes(store_key: StoreKey) -> dict[str, Array]:
        store = graph.stores[store_key]
        if store_key not in rows:
            return store.attributes
        return store.attributes | {TABLE_ROW: np.full(store.count, rows[str(store_key)])}

    return graph.with_attributes(attributes)


def _require_usable(bound: BoundModel, rows: dict[str, int]) -> None:
    """Raise ModelError unless the old nodes keep their answers, and new nodes can be served."""
    golden = bound.golden_graph
    advice = "Train the tables with a spare row, and give its number as default_row"
    try:
        deviation = worst_deviation(bound.model.run_on(golden), bound.answers)
        bound.model.run_on(_with_one_row(golden, rows))
    except Exception as error:
        raise ModelError(f"the model fails with default_row: {summary(error)}. {advice}") from error
    if deviation > TOLERANCE:
        raise ModelError(f"a longer table changes the model's answers. {advice}")
