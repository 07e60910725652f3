"""Turns a table of edges that has been read into the attributes of PyG's stores."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

from gnnserve.datasets.account import Account, columns, counted, names
from gnnserve.datasets.edge_table import EdgeTable
from gnnserve.datasets.nodes import NodeStore
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column
from gnnserve.graph.kernels import Array

EdgeName: TypeAlias = tuple[str, str, str]


def edge_fields(
    name: EdgeName, edges: EdgeTable, nodes: dict[str, NodeStore], account: Account
) -> dict[EdgeName, dict[str, Any]]:
    """By edge type: the one that is named, unless a column has split `nodes` into types."""
    account.read(edges.table)
    account.add("ends", "from {} to {}".format(*(columns([each]) for each in edges.columns)))
    index, kept = edges.take_index(), None
    if index.size and index.min() < 0:
        kept = np.flatnonzero(index.min(axis=0) >= 0)
        account.add(
            "passed over", f"{counted(edges.count - len(kept), 'edge')} with an unknown end"
        )
        index = index[:, kept]
    used: list[Column] = list(edges.columns)
    types, relations = None, [name[1]]
    if edges.types:
        types, relations = edges.types.numbered()
        types = types if kept is None else types[kept]
        used.append(edges.types.column)
        account.add("relations", f"{columns(used[-1:])}: {names(relations)}")

    def attributes(index: Array, rows: Array | None, split: bool) -> dict[str, Any]:
        found = {"edge_index": torch.from_numpy(np.ascontiguousarray(index))}
        rows = rows if kept is None else kept if rows is None else kept[rows]
        for attribute, matrix in edges.matrices.items():
            values, sources = matrix.take(rows, optional=split)
            used.extend(sources)
            if sources:
                values = values[:, 0] if attribute == "edge_weight" else values
                found[attribute] = torch.from_numpy(values)
                account.add(attribute, f"{values.dtype}, from {columns(sources)}")
        return found

    stores = {}
    if any(each.rows is not None for each in nodes.values()):
        for edge_type, local, rows in _split(index, types, relations, nodes):
            account.add("type", f"{len(rows):,} of {', '.join(map(quoted, edge_type))}")
            stores[edge_type] = attributes(local, rows, True)
    else:
        stores[name] = attributes(index, None, False)
        if types is not None:
            stores[name] |= {"edge_type": torch.from_numpy(types), "relations": relations}
    if filled := edges.numbers.filled:
        account.add("filled", f"{counted(filled, 'cell')}, with {edges.table.options.fill:g}")
    account.left_out(edges.table, used)
    return stores


def _split(
    index: Array, types: Array | None, relations: list[str], nodes: dict[str, NodeStore]
) -> Iterator[tuple[EdgeName, Array, Array]]:
    """Each edge type in sorted order, its edges by rows within their types, and which they are."""
    node_types, count = list(nodes), sum(len(each.ids) for each in nodes.values())
    type_of, row_of = np.empty((2, count), np.int64)
    for at, each in enumerate(nodes.values()):
        type_of[each.rows], row_of[each.rows] = at, np.arange(len(each.ids))
    sizes = len(node_types), len(relations), len(node_types)
    parts = type_of[index[0]], 0 if types is None else types, type_of[index[1]]
    keys = np.ravel_multi_index(parts, sizes)
    for key in np.unique(keys):
        source, relation, target = np.unravel_index(key, sizes)
        rows = np.flatnonzero(keys == key)
        name = node_types[source], relations[relation], node_types[target]
        yield name, row_of[index[:, rows]], rows
