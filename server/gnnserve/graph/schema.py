"""What makes two graphs the same, or of the same kind. A model's table rows are no part of it."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from gnnserve.graph.columns import chunks
from gnnserve.graph.convert import ADJ_T, TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import Graph, Nodes


def schema(graph: Graph, *, ids: bool = True) -> dict[str, Any]:
    """Facts for people to read, each by what it is about.

    A float's width is not one of them, because each model gets the width that it was packed with.
    """
    facts: dict[str, Any] = {
        "the node types": list(graph.nodes),
        "the edge types": list(map(tuple, graph.edges)),
        "the graph-level attributes": sorted(graph.constants),
    }
    for store_key, store in graph.stores.items():
        name = repr(store_key if isinstance(store_key, str) else tuple(store_key))
        facts[f"the attributes of {name}"] = [
            f"{key} {'float' if array.dtype.kind == 'f' else array.dtype}{list(array.shape[1:])}"
            for key, array in _own(store.attributes)
        ]
        if ids and isinstance(store, Nodes):
            facts[f"the ids of {name}"] = store.ids.kind
    return facts


def same_structure(one: Graph, other: Graph) -> bool:
    """Whether two graphs of one schema have the same nodes and edges, in the same order."""

    def arrays(graph: Graph) -> Iterator[Array]:
        for nodes in graph.nodes.values():
            yield nodes.ids.identities(np.arange(nodes.count))
        for edges in graph.edges.values():
            yield from vars(edges.incoming).values()

    return all(map(np.array_equal, arrays(one), arrays(other)))


def fingerprint(graph: Graph, floats_as: Any = None) -> str:
    """Hash a graph's contents, in a way that survives `load_graph` and `pack`.

    Logs store the hash, so what it covers is part of their format. With `floats_as`, the hash is
    that of the graph with every float cast to that type.
    """
    constants = sorted(graph.constants.items())
    digest = hashlib.sha256()

    def add(array: Array, order: Any = None) -> None:
        dtype = np.dtype(floats_as) if floats_as and array.dtype.kind == "f" else array.dtype
        digest.update(json.dumps([dtype.str, array.shape]).encode())
        for chunk in chunks(array):
            rows = array[chunk if order is None else order[chunk]]
            digest.update(rows.astype(dtype, copy=False).tobytes())

    values = {k: None if isinstance(v, np.ndarray) else v for k, v in constants}
    names = [
        (store_key, [key for key, _ in _own(each.attributes)])
        for store_key, each in graph.stores.items()
    ]
    digest.update(json.dumps([values, names, [n.ids.kind for n in graph.nodes.values()]]).encode())
    for value in (value for _, value in constants if isinstance(value, np.ndarray)):
        add(np.atleast_1d(value))
    for nodes in graph.nodes.values():
        add(nodes.ids.identities(np.arange(nodes.count)))
        for _, array in _own(nodes.attributes):
            add(array)
    for edges in graph.edges.values():
        csc = edges.incoming
        starts, neighbours, edge_ids = csc.starts, csc.neighbours, csc.edge_ids
        if ADJ_T in edges.attributes:  # a matrix does not keep the order of a row's entries
            order = np.lexsort((neighbours, np.arange(len(starts) - 1).repeat(np.diff(starts))))
            neighbours, edge_ids = neighbours[order], edge_ids[order]
        add(starts)
        add(neighbours)
        for _, array in _own(edges.attributes):
            add(array, edge_ids)
    return digest.hexdigest()


def _own(attributes: dict[str, Array]) -> list[tuple[str, Array]]:
    return [(name, attributes[name]) for name in sorted(attributes) if name != TABLE_ROW]
