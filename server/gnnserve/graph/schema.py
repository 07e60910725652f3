"""This module tells whether two graphs are the same, or have the same schema.

The `TABLE_ROW` attribute, which holds each node's row in a model's embedding tables, is ignored
throughout. It belongs to that model and not to the graph.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from gnnserve.graph.columns import chunks
from gnnserve.graph.convert import ADJ_T, TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.graph.overlay import AnyGraph
from gnnserve.graph.store import GRAPH, AttributeKey, Edges, Graph


def schema_conflict(one: Graph, other: Graph, *, ids: bool = True) -> str | None:
    """Return the first way in which two graphs' schemas disagree, in words, or None.

    Either graph may have attributes that the other lacks. The comparison does not tell float32 from
    float64 or float16, because each model is given its floats in the dtype that it was packed with.
    """
    facts: list[tuple[str, Any, Any]] = [
        ("the node types", list(one.nodes), list(other.nodes)),
        ("the edge types", list(map(tuple, one.edges)), list(map(tuple, other.edges))),
    ]
    for store_key in (*one.stores, GRAPH):
        if store_key != GRAPH and store_key not in other.stores:
            continue
        owner = repr(store_key if isinstance(store_key, str) else tuple(store_key))
        own, theirs = (graph.attributes_of(store_key) for graph in (one, other))
        shared = sorted(own.keys() & theirs.keys())
        described = [[_describe(name, it[name]) for name in shared] for it in (own, theirs)]
        about = f"the attributes of {owner}" if store_key else "the graph-level attributes"
        facts.append((about, described[0], described[1]))
        if ids and store_key in one.nodes:
            kinds = [graph.nodes[str(store_key)].ids.kind for graph in (one, other)]
            facts.append((f"the ids of {owner}", kinds[0], kinds[1]))
    return next((f"{about} are {a}, and not {b}" for about, a, b in facts if a != b), None)


def lacking_attributes(graph: AnyGraph, wanted: AnyGraph) -> list[AttributeKey]:
    """List the attributes of `wanted` that `graph` does not have. Both have the same types."""
    present = set(graph.attribute_keys)
    return [key for key in wanted.attribute_keys if key not in present and key[1] != TABLE_ROW]


def _describe(name: str, array: Array) -> str:
    """Return an attribute's name, dtype and row shape, for example "x float[128]"."""
    dtype = "float" if array.dtype.kind == "f" else array.dtype
    return f"{name} {dtype}{list(array.shape[1:])}"


def same_structure(one: Graph, other: Graph) -> bool:
    """Return whether two graphs of one schema have the same nodes and edges, in the same order."""

    def arrays(graph: Graph) -> Iterator[Array]:
        for nodes in graph.nodes.values():
            yield nodes.ids.identities(np.arange(nodes.count))
        for edges in graph.edges.values():
            yield from vars(edges.incoming).values()

    return all(map(np.array_equal, arrays(one), arrays(other)))


def fingerprint(graph: Graph, floats_as: Any = None) -> str:
    """Hash a graph's contents.

    The hash stays the same if a user reads the graph with `load_graph` and packs it again
    unchanged.

    Update logs store this hash to recognise their graph. A change to how the hash is computed would
    therefore stop existing logs from recognising their graphs.

    With `floats_as`, the graph is hashed as if every float had been cast to that dtype.
    """
    digest = hashlib.sha256(json.dumps(_header(graph)).encode())

    def add(array: Array, order: Any = None) -> None:
        dtype = np.dtype(floats_as) if floats_as and array.dtype.kind == "f" else array.dtype
        digest.update(json.dumps([dtype.str, array.shape]).encode())
        for chunk in chunks(array):
            rows = array[chunk if order is None else order[chunk]]
            digest.update(rows.astype(dtype, copy=False).tobytes())

    for _, value in sorted(graph.constants.items()):
        if isinstance(value, np.ndarray):
            add(np.atleast_1d(value))
    for nodes in graph.nodes.values():
        add(nodes.ids.identities(np.arange(nodes.count)))
        for _, array in _sorted_attributes(nodes.attributes):
            add(array)
    for edges in graph.edges.values():
        neighbours, edge_ids = _in_hashing_order(edges)
        add(edges.incoming.starts)
        add(neighbours)
        for _, array in _sorted_attributes(edges.attributes):
            add(array, edge_ids)
        if edges.keys and len(edges.keys.edge_ids):
            add(edges.keys.as_table(edges.count), edge_ids)
    return digest.hexdigest()


def _header(graph: Graph) -> list[Any]:
    """Return what a fingerprint covers besides arrays: JSON constants, names and kinds of id."""
    constants = {
        name: None if isinstance(value, np.ndarray) else value
        for name, value in sorted(graph.constants.items())
    }
    attribute_names = []
    for store_key, store in graph.stores.items():
        names = [name for name, _ in _sorted_attributes(store.attributes)]
        attribute_names.append((store_key, names))
    id_kinds = [nodes.ids.kind for nodes in graph.nodes.values()]
    return [constants, attribute_names, id_kinds]


def _in_hashing_order(edges: Edges) -> tuple[Array, Array]:
    """Return the edges' sources and edge ids, grouped by target, in the order that is hashed."""
    csc = edges.incoming
    if ADJ_T not in edges.attributes:
        return csc.neighbours, csc.edge_ids
    # These edges reach the model as a sparse matrix, which does not keep the order of a target's
    # edges. They are sorted by source, so that the hash does not depend on that order.
    targets = np.arange(len(csc.starts) - 1).repeat(np.diff(csc.starts))
    order = np.lexsort((csc.neighbours, targets))
    return csc.neighbours[order], csc.edge_ids[order]


def _sorted_attributes(attributes: dict[str, Array]) -> list[tuple[str, Array]]:
    """Return the attributes in order of name, without `TABLE_ROW`."""
    return [(name, attributes[name]) for name in sorted(attributes) if name != TABLE_ROW]
