"""This module pairs edges with their ways back, so that an explanation can remove both at once."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial

import numpy as np

from gnnserve.explaining.subject import Edge, Removal
from gnnserve.graph.edge_search import edges_at, keys_of
from gnnserve.graph.store import Direction, EdgeType
from gnnserve.graph.view import GraphView
from gnnserve_client.wire.ids import as_list


def with_ways_back(
    view: GraphView, reverses: Mapping[EdgeType, EdgeType], edges: Sequence[Edge]
) -> list[Removal]:
    """Pair each edge with its way back, if it has one. A pair is listed only once."""
    ways_back = cache(partial(_ways_back, view))
    removals: dict[frozenset[Edge], Removal] = {}
    for edge in edges:
        edge_type, edge_id, source, target = edge
        pair: tuple[Edge, ...] = (edge,)
        reverse = reverses.get(edge_type, edge_type)
        back_id = ways_back(edge_type, reverse, source, target).get(edge_id)
        if back_id is not None:
            pair += (Edge(reverse, back_id, target, source),)
        removals.setdefault(frozenset(pair), Removal(pair))
    return list(removals.values())


def _ways_back(
    view: GraphView, edge_type: EdgeType, reverse: EdgeType, source: int, target: int
) -> dict[int, int]:
    """Map the id of each edge between two rows to the id of its way back.

    A way back shares its edge's key. Among edges that have no key, those with equal attributes pair
    off first. The rest pair off in order.
    """
    if reverse.source != edge_type.target or (reverse == edge_type and source == target):
        return {}
    stores = view.structure.edges
    shared = [name for name in stores[edge_type].attributes if name in stores[reverse].attributes]
    pairs: dict[int, int] = {}
    for names in (shared, []):
        taken = set(pairs.values())
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for back_id, traits in _traits(view, reverse, target, source, names).items():
            if back_id not in taken:
                waiting[traits].append(back_id)
        for edge_id, traits in _traits(view, edge_type, source, target, names).items():
            if edge_id not in pairs and waiting[traits]:
                pairs[edge_id] = waiting[traits].popleft()
    return pairs


def _traits(
    view: GraphView, edge_type: EdgeType, source: int, target: int, names: Sequence[str]
) -> dict[int, Hashable]:
    """Return the key and the named attributes of each edge between two rows, oldest first."""
    far_rows, edge_ids = edges_at(view.structure, edge_type, Direction.IN, target)
    edge_ids = np.sort(edge_ids[far_rows == source])
    key_by_id = {}
    if keys := keys_of(view.structure.edges[edge_type], edge_ids):
        key_by_id = dict(zip(keys.edge_ids.tolist(), as_list(keys.as_ids()), strict=True))
    columns = [view.features.read(edge_type, name, edge_ids) for name in names]
    return {
        edge_id: (key_by_id.get(edge_id), *(column[place].tobytes() for column in columns))
        for place, edge_id in enumerate(edge_ids.tolist())
    }
