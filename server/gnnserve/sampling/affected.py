"""This module finds the nodes that edits affect: those in whose receptive field an edit lies."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.overlay import AnyGraph, Edit
from gnnserve.graph.store import Direction, traversals
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import NodeBlock
from gnnserve_client.wire.changes import EDGE_KINDS, Kind

# For each node type, `cum_sampled_nodes[h]` counts the nodes of `n_id` affected within h hops.
Affected: TypeAlias = dict[str, NodeBlock]

_FARTHEST_HOP = np.iinfo(np.int16).max - 1


def affected_nodes(
    graph: AnyGraph, receptive_field: ReceptiveField, edits: Iterable[Edit]
) -> Affected:
    """Walk outwards from some edits, against the direction in which the model reads.

    `graph` must already have the edits. The walk need not cross a removed edge, because the node
    at its far end counts as affected in any case.
    """
    found = _starting_points(receptive_field, edits)
    followed = receptive_field.direction_followed
    backwards = followed if followed is Direction.BOTH else ~followed
    known = dict.fromkeys(graph.nodes, NOTHING)
    counts = {name: [0] for name in graph.nodes}
    for hop in range(receptive_field.hops + 1):
        for name in known:
            if parts := found.pop((hop, name), None):
                _, known[name] = relabel(known[name], np.concatenate(parts), True)
            counts[name].append(len(known[name]))
        if hop == receptive_field.hops:
            break
        for edge_type, direction, near, far in traversals(tuple(graph.edges), backwards):
            frontier = known[near][counts[near][-2] :]
            if len(frontier):
                _, neighbours, _ = graph.edges[edge_type].adjacency(direction).edges_of(frontier)
                found[hop + 1, far].append(neighbours)
    return {name: NodeBlock(rows, counts[name][1:]) for name, rows in known.items()}


def _starting_points(
    receptive_field: ReceptiveField, edits: Iterable[Edit]
) -> defaultdict[tuple[int, str], list[Indices]]:
    """Return the rows that edits affect directly, by the hop at which they do and by node type."""
    found: defaultdict[tuple[int, str], list[Indices]] = defaultdict(list)
    for edit in edits:
        if edit.kind in (Kind.ADD_NODES, Kind.SET_FEATURES):
            found[0, edit.store_key].append(edit.rows)
        elif edit.kind in EDGE_KINDS:
            source_type, _, target_type = edit.store_key
            sources, targets = edit.edge_index
            ends = (Direction.OUT, source_type, sources), (Direction.IN, target_type, targets)
            for direction, node_type, rows in ends:
                if receptive_field.degrees:  # A degree is read like a feature, at hop 0.
                    found[0, node_type].append(rows)
                elif direction in receptive_field.direction_followed:
                    found[1, node_type].append(rows)
    return found


class Differences:
    """`Differences` records the nodes for which one view differs from the current graph.

    A result that is kept for the current graph does not hold for that view at those nodes.
    """

    def __init__(self, graph: AnyGraph) -> None:
        # A node has 0 if it is not affected, and a larger number the nearer it is to an edit.
        # Zeros take memory only once they are written, so a small change costs little.
        self._nearness = {
            name: np.zeros(nodes.count, np.int16) for name, nodes in graph.nodes.items()
        }

    def add(self, affected: Affected) -> None:
        for name, block in affected.items():
            nearness = self._nearness[name]
            for hop, rows in enumerate(np.split(block.n_id, block.cum_sampled_nodes[:-1])):
                rows = rows[rows < len(nearness)]  # Later writes may add nodes that the view lacks.
                nearness[rows] = np.maximum(nearness[rows], _FARTHEST_HOP + 1 - hop)

    def contains(self, node_type: str, rows: Indices, hops: int | None = None) -> Array:
        """Return whether each row is affected within `hops`, or at any distance if that is None."""
        nearness = self._nearness[node_type].take(rows, mode="clip")
        return nearness > (0 if hops is None else _FARTHEST_HOP - hops)
