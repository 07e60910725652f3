"""This module gives a graph's edges the keys that the user has for them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gnnserve.errors import DataError
from gnnserve.graph.adjacency import pair_keys
from gnnserve.graph.convert import EDGE_KEYS, AnyData, edge_stores
from gnnserve.graph.edge_keys import EdgeKeys, wrongly_shared
from gnnserve.graph.store import Edges, EdgeType, Graph
from gnnserve_client.wire.ids import as_node_ids, pick, preview


def with_edge_keys(
    graph: Graph, data: AnyData, given: Any, reverses: Mapping[EdgeType, EdgeType]
) -> Graph:
    """Return the graph with the keys in `given`, which is `pack`'s `edge_keys`, or else in `data`.

    A reverse edge type that has no keys of its own shares those of the type that it mirrors.

    Raises:
        DataError: The keys are not valid, or are not one for each edge.
    """
    keys_by_type = {}
    for edge_type, values in _by_edge_type(graph, data, given).items():
        try:
            keys_by_type[edge_type] = _checked(values, edge_type, graph.edges[edge_type])
        except ValueError as error:
            where = f" of {tuple(edge_type)}" if len(graph.edges) > 1 else ""
            raise DataError(f"the edge_keys{where} cannot be used: {error}") from None
    for edge_type, keys in list(keys_by_type.items()):
        reverse = reverses.get(edge_type)
        if keys and reverse and reverse not in keys_by_type:
            keys_by_type[reverse] = _mirrored(keys, graph, edge_type, reverse)
    edges = {
        edge_type: replace(store, keys=keys_by_type.get(edge_type))
        for edge_type, store in graph.edges.items()
    }
    return replace(graph, edges=edges) if keys_by_type else graph


def _by_edge_type(graph: Graph, data: AnyData, given: Any) -> dict[EdgeType, Any]:
    if given is None:
        # `read_graph` and `load_graph` leave a NumPy array there. A tensor is the model's own.
        found = {name: store.get(EDGE_KEYS) for name, store in edge_stores(data).items()}
        return {name: keys for name, keys in found.items() if isinstance(keys, np.ndarray)}
    types = list(map(tuple, graph.edges))
    if not isinstance(given, Mapping):
        if len(types) > 1:
            raise DataError(f"edge_keys must be a dict by edge type: {types}")
        return dict.fromkeys(graph.edges, given)
    by_type = {}
    for name, keys in given.items():
        matches = [each for each in graph.edges if name in (each, each.relation)]
        if len(matches) != 1:
            raise DataError(f"edge_keys has {name!r}, but the edge types are {types}")
        by_type[matches[0]] = keys
    return by_type


def _checked(values: Any, edge_type: EdgeType, edges: Edges) -> EdgeKeys | None:
    """Return one type's keys, in which None stands for no key. Raise ValueError at a fault."""
    has_key = None
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
        has_key = np.array([value is not None for value in values], np.bool_)
        values = [value for value in values if value is not None]
    listed = as_node_ids(values, "key")
    if has_key is None:
        has_key = np.ones(len(listed), np.bool_)
    if len(has_key) != edges.count:
        raise ValueError(f"there are {len(has_key):,} keys for {edges.count:,} edges")
    if not len(listed):
        return None
    keys = EdgeKeys.of(np.flatnonzero(has_key), listed)
    may_pair = np.full(len(listed), edge_type.source == edge_type.target)
    repeated = wrongly_shared(keys.identities(), edges.edge_index()[:, has_key], may_pair)
    if len(repeated):
        raise ValueError(
            "only an edge and its way back may share a key, but other edges share"
            f" {preview(pick(listed, repeated[:10]))}"
        )
    return keys


def _mirrored(keys: EdgeKeys, graph: Graph, edge_type: EdgeType, reverse: EdgeType) -> EdgeKeys:
    """Give each edge of a reverse type its way back's key. Parallel edges pair off in order."""
    forward_pairs = pair_keys(*graph.edges[edge_type].edge_index())
    reverse_pairs = pair_keys(*graph.edges[reverse].edge_index()[::-1])
    forward_order = forward_pairs.argsort(kind="stable")
    reverse_order = reverse_pairs.argsort(kind="stable")
    if not np.array_equal(forward_pairs[forward_order], reverse_pairs[reverse_order]):
        raise DataError(
            f"the edges of {tuple(reverse)} are not those of {tuple(edge_type)} reversed, so they"
            " cannot share their keys. Give edge_keys for both types"
        )
    way_back = np.empty_like(forward_order)
    way_back[forward_order] = reverse_order
    edge_ids = way_back[keys.edge_ids]
    order = edge_ids.argsort()
    listed = keys.as_ids()
    reordered = [listed[place] for place in order] if isinstance(listed, list) else listed[order]
    return EdgeKeys.of(edge_ids[order], reordered)
