"""This module turns an `EdgeTable` into PyG's edge attributes, such as `edge_index`."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

from gnnserve.datasets.account import Account, columns, counted, names
from gnnserve.datasets.edge_table import EdgeTable
from gnnserve.datasets.nodes import NodeStore
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column
from gnnserve.graph.convert import EDGE_KEYS
from gnnserve.graph.kernels import Array

EdgeName: TypeAlias = tuple[str, str, str]


def edge_fields(
    name: EdgeName, edges: EdgeTable, nodes: dict[str, NodeStore], account: Account
) -> dict[EdgeName, dict[str, Any]]:
    """Return the attributes of each edge type in a table, and describe them in `account`.

    Normally all the table's edges have the type `name`. The exception is when the option
    `node_type_column` has split the nodes into several types. Each edge's type is then made of its
    source's type, its relation and its target's type. `account` is the summary that the user sees.
    """
    account.add_file(edges.table)
    source, target = edges.columns
    account.add("ends", f"from {columns([source])} to {columns([target])}")
    used: list[Column] = [source, target]
    index, kept_rows = _edges_with_known_ends(edges, account)

    _, relation, _ = name
    relations = [relation]
    relation_numbers = None
    if edges.types:
        relation_numbers, relations = edges.types.numbered()
        if kept_rows is not None:
            relation_numbers = relation_numbers[kept_rows]
        used.append(edges.types.column)
        account.add("relations", f"{columns([edges.types.column])}: {names(relations)}")

    used += edges.named.columns
    keys = None
    if edges.keys:
        keys = edges.keys.keys()
        used.append(edges.keys.column)
        kind = "text" if keys.dtype == object else "integer"
        account.add("keys", f"{kind}, from {columns([edges.keys.column])}")

    def attributes(index: Array, table_rows: Array | None, *, optional: bool) -> dict[str, Any]:
        """Return the PyG attributes of some edges: `edge_index`, and any weights and features.

        `table_rows` gives the rows of the table that hold these edges, and None means all rows. If
        `optional` is true, a column that is empty in all of those rows is left out.
        """
        found: dict[str, Any] = {"edge_index": torch.from_numpy(np.ascontiguousarray(index))}
        for attribute, matrix in edges.matrices.items():
            values, origins = matrix.take(table_rows, optional=optional)
            origins = list(dict.fromkeys(origins))
            if not origins:
                continue
            used.extend(origins)
            if attribute == "edge_weight":
                values = values[:, 0]
            found[attribute] = torch.from_numpy(values)
            account.add(attribute, f"{values.dtype}, from {columns(origins)}")
        if keys is not None:
            found[EDGE_KEYS] = keys if table_rows is None else keys[table_rows]
        return found | edges.named.take(table_rows, account, optional=optional)

    stores = {}
    if any(store.rows is not None for store in nodes.values()):
        for edge_type, typed_index, chosen in _split(index, relation_numbers, relations, nodes):
            account.add("type", f"{len(chosen):,} of {', '.join(map(quoted, edge_type))}")
            table_rows = chosen if kept_rows is None else kept_rows[chosen]
            stores[edge_type] = attributes(typed_index, table_rows, optional=True)
    else:
        stores[name] = attributes(index, kept_rows, optional=False)
        if relation_numbers is not None:
            stores[name]["edge_type"] = torch.from_numpy(relation_numbers)
            stores[name]["relations"] = relations
    if filled := edges.numbers.filled:
        account.add("filled", f"{counted(filled, 'cell')}, with {edges.table.options.fill:g}")
    account.add_unused_columns(edges.table, used)
    return stores


def _edges_with_known_ends(edges: EdgeTable, account: Account) -> tuple[Array, Array | None]:
    """Drop each edge whose source or target is not a known node.

    Return the `edge_index` of the remaining edges, and the rows of the table that they came from.

    The second result is None if no edge was dropped.
    """
    index = edges.take_index()
    if not index.size or index.min() >= 0:
        return index, None
    kept_rows = np.flatnonzero(index.min(axis=0) >= 0)
    skipped = edges.count - len(kept_rows)
    account.add("passed over", f"{counted(skipped, 'edge')} with an unknown end")
    return index[:, kept_rows], kept_rows


def _split(
    index: Array, relation_numbers: Array | None, relations: list[str], nodes: dict[str, NodeStore]
) -> Iterator[tuple[EdgeName, Array, Array]]:
    """Split edges by edge type, and yield the types in sorted order.

    Each result has three parts. The first is the edge type. The second is that type's `edge_index`,
    in which the nodes of each node type are numbered from 0, as in a `HeteroData`. The third gives
    the positions of the type's edges in `index`.
    """
    node_types = list(nodes)
    node_count = sum(len(store.ids) for store in nodes.values())
    type_of_node = np.empty(node_count, np.int64)
    row_within_type = np.empty(node_count, np.int64)
    for type_number, store in enumerate(nodes.values()):
        type_of_node[store.rows] = type_number
        row_within_type[store.rows] = np.arange(len(store.ids))

    # Each edge gets one integer key that combines its source type, relation and target type.
    sizes = len(node_types), len(relations), len(node_types)
    relation_of_edge = 0 if relation_numbers is None else relation_numbers
    parts = type_of_node[index[0]], relation_of_edge, type_of_node[index[1]]
    keys = np.ravel_multi_index(parts, sizes)
    for key in np.unique(keys):
        source, relation, target = np.unravel_index(key, sizes)
        chosen = np.flatnonzero(keys == key)
        edge_type = node_types[source], relations[relation], node_types[target]
        yield edge_type, row_within_type[index[:, chosen]], chosen
