"""This module finds the nodes and edges of the live graph in an earlier version of it.

A node is known by its id. An edge is known by its two ends and its key. An edge that has no key
cannot be edited, so its attributes tell it from the parallel edges beside it.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from gnnserve.errors import ModelError
from gnnserve.graph.edge_search import keys_of
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import AnyGraph, alive
from gnnserve.graph.store import EdgeType, Graph, StoreKey
from gnnserve.graph.view import GraphView

_MULTIPLIER = 0x2545F4914F6CDD1D
_CHUNK_VALUES = 1 << 21


def earlier_rows(view: GraphView, earlier: Graph, store_key: StoreKey) -> tuple[Indices, Indices]:
    """Return a type's rows in a view, and the row of each in `earlier`, or -1 if it has none.

    Raises:
        ModelError: `earlier` lacks an attribute that is needed to tell its parallel edges apart.
    """
    graph = view.structure
    rows = alive(graph.stores[store_key])
    if isinstance(store_key, str):
        ids = graph.nodes[store_key].ids.of(rows)
        return rows, earlier.nodes[store_key].ids.rows(ids)

    then = earlier.edges[store_key]
    names = sorted(then.attributes.keys() & graph.edges[store_key].attributes.keys())
    identities_in = partial(_edge_identities, store_key, names, bool(then.key_kind))
    present = identities_in(graph, rows, partial(view.features.read, store_key))
    past = identities_in(earlier, alive(then), lambda name, rows: then.attributes[name][rows])
    lacking = sorted(graph.edges[store_key].attributes.keys() - then.attributes.keys())
    if lacking and len(np.unique(past)) < len(past):
        # One of two such edges may have expired since, and nothing would show which.
        raise ModelError(
            f"the bundle has parallel edges that cannot be told apart without {', '.join(lacking)}."
            f" Pack it with keep={lacking}"
        )
    return rows, match_in_order(present, past)


def match_in_order(wanted: Indices, offered: Indices) -> Indices:
    """Return a position in `offered` for each wanted number, or -1 if none is left for it.

    If a number is wanted several times, its n-th occurrence gets the n-th that is offered.
    """
    places = np.full(len(wanted), -1)
    if len(offered):
        wanted_order = wanted.argsort(kind="stable")
        offered_order = offered.argsort(kind="stable")
        numbers = wanted[wanted_order]
        occurrences = np.arange(len(numbers)) - numbers.searchsorted(numbers)
        spots = offered[offered_order].searchsorted(numbers) + occurrences
        found = offered_order.take(spots, mode="clip")
        is_found = (spots < len(offered)) & (offered[found] == numbers)
        places[wanted_order[is_found]] = found[is_found]
    return places


def _edge_identities(
    edge_type: EdgeType,
    names: list[str],
    uses_keys: bool,
    graph: AnyGraph,
    edge_ids: Indices,
    read: Callable[[str, Indices], Array],
) -> Indices:
    """Hash what stays the same in each edge's life."""
    edges = graph.edges[edge_type]
    hashes = np.zeros(len(edge_ids), np.int64)
    for name in names:
        step = max(_CHUNK_VALUES // max(edges.attributes[name][:1].size, 1), 1)
        for start in range(0, len(edge_ids), step):
            part = slice(start, start + step)
            for column in _as_integers(read(name, edge_ids[part])).T:
                hashes[part] = _mixed(hashes[part], column)
    if uses_keys and (keys := keys_of(edges, edge_ids)):
        hashes[edge_ids.searchsorted(keys.edge_ids)] = keys.identities()
    ends = edges.edge_index()[:, edge_ids]
    for node_type, rows in zip((edge_type.source, edge_type.target), ends, strict=True):
        hashes = _mixed(hashes, graph.nodes[node_type].ids.identities(rows))
    return hashes


def _as_integers(values: Array) -> Indices:
    """Return each row's values as integers. A float gives its bits as a float32."""
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = values.astype(np.float32).view(np.int32)
    return values.reshape(len(values), -1).astype(np.int64)


def _mixed(hashes: Indices, values: Indices) -> Indices:
    mixed: Indices = (hashes * _MULTIPLIER + values + 1) * _MULTIPLIER
    return mixed ^ (mixed >> 29)
