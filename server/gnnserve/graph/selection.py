"""A *selection* is the part of a shared graph that one model is given.

The live graph holds the attributes of every model on it. Each model gets only those that it was
packed with, in the dtypes that it was packed with. It also gets its own `TABLE_ROW`, which the live
graph does not hold, because it belongs to that model's embedding tables.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnserve.errors import ModelError
from gnnserve.graph.columns import AnyColumn, ComputedColumn
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.features import Features
from gnnserve.graph.ids import Ids
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import Edit
from gnnserve.graph.store import Graph, StoreKey
from gnnserve.graph.view import GraphView
from gnnserve_client.wire.changes import ATTRIBUTE_KINDS, Kind
from gnnserve_client.wire.ids import preview

_SETTING_KINDS = (Kind.SET_FEATURES, Kind.SET_EDGE_FEATURES, Kind.SET_GRAPH)
_NO_TABLE_ROWS = torch.zeros(0, dtype=torch.int64)


class _Table(NamedTuple):
    """A `_Table` gives the row in the embedding tables of each packed node, and of any other."""

    ids: Ids
    rows: Indices
    default_row: int | None

    def rows_for(self, ids: Ids, graph_rows: Indices) -> Indices:
        """Return the table row of some nodes of another graph, or -1 for one that has none."""
        packed_rows = self.ids.rows(ids.of(graph_rows))
        missing = -1 if self.default_row is None else self.default_row
        return np.where(packed_rows < 0, missing, self.rows[packed_rows])


class Selection:
    """A `Selection` remembers what a model was packed with, and picks that from other graphs."""

    def __init__(self, like: Graph, packed: Graph, default_rows: Mapping[str, int]) -> None:
        """`like` has the model's attributes, and `packed` has its nodes with their `TABLE_ROW`."""
        self.dtypes = {
            key: {name: it.dtype for name, it in store.attributes.items() if name != TABLE_ROW}
            for key, store in like.stores.items()
        }
        self.attributes = frozenset(key for key in like.attribute_keys if key[1] != TABLE_ROW)
        self.tables = {
            name: _Table(nodes.ids, nodes.attributes[TABLE_ROW], default_rows.get(name))
            for name, nodes in packed.nodes.items()
            if TABLE_ROW in nodes.attributes
        }
        self._constants = like.constants
        # No change can set these graph-level values, such as a text, so each model has its own.
        self.fixed_constants = {
            k: it for k, it in like.constants.items() if k not in like.graph_attributes
        }

    def of_graph(self, graph: Graph) -> Graph:
        """Return a graph with only the model's attributes. Any `TABLE_ROW` stays as it is."""

        def selected(store_key: StoreKey) -> dict[str, Array]:
            stored = graph.stores[store_key].attributes
            dtypes = self.dtypes[store_key]
            return {
                name: array.astype(dtypes.get(name, array.dtype), copy=False)
                for name, array in stored.items()
                if name in dtypes or name == TABLE_ROW
            }

        defaults = {key: row for key, row in graph.defaults.items() if key in self.attributes}
        constants = self.constants_from(graph.constants)
        return replace(graph.with_attributes(selected), constants=constants, defaults=defaults)

    def with_table_rows(self, graph: Graph) -> Graph:
        """Return a graph with the model's `TABLE_ROW`, for which nodes are matched by their ids.

        Raises:
            ModelError: The graph has a node that the model's embedding tables have no row for.
        """
        nodes_by_type = dict(without_table_rows(graph).nodes)
        for name, table in self.tables.items():
            nodes = nodes_by_type[name]
            is_packed = nodes.ids is table.ids
            rows = table.rows if is_packed else table.rows_for(nodes.ids, np.arange(nodes.count))
            if (rows < 0).any():
                unknown_id = preview([nodes.ids.id_of(int(rows.argmin()))])
                raise ModelError(
                    f"the model's table has no row for {name} {unknown_id}. Pack it on a newer"
                    " snapshot, or with default_row="
                )
            nodes_by_type[name] = replace(nodes, attributes=nodes.attributes | {TABLE_ROW: rows})
        return replace(graph, nodes=nodes_by_type)

    def constants_from(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """Return the model's graph-level values, in the form that it takes them."""
        return {
            name: packed if name in self.fixed_constants else _in_form_of(packed, shared[name])
            for name, packed in self._constants.items()
        }

    def require_no_narrower(self, graph: Graph, base: Graph, name: str) -> None:
        """Raise ModelError if `graph` rounds an attribute that the model now gets in full."""
        for store_key, dtypes in self.dtypes.items():
            for attribute, array in graph.stores[store_key].attributes.items():
                held = base.stores[store_key].attributes.get(attribute, array)
                if array.itemsize < min(dtypes.get(attribute, array.dtype).itemsize, held.itemsize):
                    raise ModelError(
                        f"the bundle holds {attribute} as {array.dtype}, and model {name!r} needs"
                        f" it as {dtypes[attribute]}"
                    )

    def is_touched_by(self, edit: Edit) -> bool:
        """Return False for an edit that sets only attributes which the model is not given."""
        if edit.kind in _SETTING_KINDS:
            return any((edit.store_key, name) in self.attributes for name in edit.attributes)
        return edit.kind not in ATTRIBUTE_KINDS


class ModelInputs:
    """`ModelInputs` shows the features of any view through one model's selection."""

    def __init__(self, selection: Selection, graph: Graph) -> None:
        """`graph` is the base that the model warms up on, with the model's `TABLE_ROW`."""
        self._selection = selection
        self._dtypes = {
            key: {name: torch.from_numpy(np.empty(0, it)).dtype for name, it in dtypes.items()}
            for key, dtypes in selection.dtypes.items()
        }
        # These are the table rows of the base's nodes. A later node is looked up by its id.
        self._table_rows = {
            name: graph.nodes[name].attributes[TABLE_ROW] for name in selection.tables
        }

    def features_of(self, view: GraphView) -> Features:
        """Return a view's features as the model takes them. Nothing is copied."""
        shared = view.features
        columns: dict[StoreKey, dict[str, AnyColumn]] = {}
        for store_key, dtypes in self._dtypes.items():
            stored = shared.columns[store_key]
            columns[store_key] = {name: _as(stored[name], it) for name, it in dtypes.items()}
        for name in self._table_rows:
            rows_of = partial(self._table_rows_of, name, view.structure.nodes[name].ids)
            columns[name][TABLE_ROW] = ComputedColumn(_NO_TABLE_ROWS, rows_of)
        constants = self._selection.constants_from(shared.constants)
        for name, value in constants.items():
            if isinstance(value, np.ndarray):
                constants[name] = torch.from_numpy(value).to(shared.device)
        return _Selected(shared.device, columns, constants)

    def on_rebase(self, dead: dict[StoreKey, Indices]) -> None:
        """Take note of a compaction, which has dropped the `dead` rows."""
        self._table_rows = {
            name: np.delete(rows, dead[name][dead[name] < len(rows)])
            for name, rows in self._table_rows.items()
        }

    def _table_rows_of(self, name: str, ids: Ids, rows: Indices, index: Tensor | None) -> Tensor:
        known = self._table_rows[name]
        is_new = rows >= len(known)
        if not is_new.any():
            return torch.from_numpy(known[rows])
        table_rows = np.empty(len(rows), np.int64)
        table_rows[~is_new] = known[rows[~is_new]]
        table_rows[is_new] = self._selection.tables[name].rows_for(ids, rows[is_new])
        return torch.from_numpy(table_rows)


class _Selected(Features):
    def __init__(
        self,
        device: torch.device,
        columns: dict[StoreKey, dict[str, AnyColumn]],
        constants: dict[str, Any],
    ) -> None:
        self.device = device
        self.columns = columns
        self.constants = constants


def without_table_rows(graph: Graph) -> Graph:
    """Return a graph as the live graph holds it."""
    if not any(TABLE_ROW in nodes.attributes for nodes in graph.nodes.values()):
        return graph
    stores = graph.stores
    return graph.with_attributes(
        lambda key: {name: it for name, it in stores[key].attributes.items() if name != TABLE_ROW}
    )


def _as(column: AnyColumn, dtype: torch.dtype) -> AnyColumn:
    return column if column.tensor.dtype == dtype else ComputedColumn.cast(column, dtype)


def _in_form_of(packed: Any, value: Any) -> Any:
    """Return a graph-level value as a Python number or as an array, as the model was packed."""
    if not isinstance(packed, np.ndarray):
        return value.item() if isinstance(value, Tensor | np.ndarray) else value
    if isinstance(value, Tensor):
        return value.to(torch.from_numpy(packed).dtype)
    return np.asarray(value, packed.dtype)
