"""This module finds the nodes that edits affect.

A node is affected if an edit lies within its receptive field, which is the part of the graph that
the node's output depends on.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.overlay import AnyGraph, AnyStore, Edit, alive
from gnnserve.graph.store import Direction, traversals
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import NodeBlock
from gnnserve_client.wire.changes import EDGE_KINDS, Kind

# An `Affected` maps each node type to its affected nodes. `n_id` holds their rows, with those
# nearest to an edit first, and the first `cum_sampled_nodes[h]` of them are within h hops of an
# edit.
Affected: TypeAlias = dict[str, NodeBlock]

# A `ValueDepths` says what depends on each graph-level value. For a value and a node type, it gives
# the depth of the first kept result that does. Everything depends on a value that it does not list.
ValueDepths: TypeAlias = Mapping[str, Mapping[str, int]]

_FARTHEST_HOP = np.iinfo(np.int16).max - 1


def affected_nodes(
    graph: AnyGraph,
    receptive_field: ReceptiveField,
    edits: Sequence[Edit],
    value_depths: ValueDepths,
) -> Affected:
    """Return the nodes whose outputs some edits may change, by walking outwards from the edits.

    The walk goes against the direction in which the model reads. For example, if a node reads its
    in-neighbours, an edit to a node spreads along that node's outgoing edges.

    `graph` must already have the edits, so the walk cannot cross a removed edge. No node is missed
    as a result. The walk would have crossed that edge to reach the node that read along it, and
    removing the edge makes that node a starting point of the walk anyway.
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
    affected = {name: NodeBlock(rows, counts[name][1:]) for name, rows in known.items()}
    for edit in edits:
        if edit.kind is not Kind.SET_GRAPH:
            continue
        for value in edit.attributes:
            for name, depth in value_depths.get(value, dict.fromkeys(graph.nodes, 0)).items():
                affected[name] = _with_every_node(affected[name], graph.nodes[name], depth)
    return affected


def _with_every_node(block: NodeBlock, nodes: AnyStore, hop: int) -> NodeBlock:
    """Return one type's affected nodes, with all its other nodes added at a given hop."""
    nearer_counts = block.cum_sampled_nodes[:hop]
    num_later_hops = len(block.cum_sampled_nodes) - hop
    if num_later_hops <= 0:
        return block
    nearer = block.n_id[: nearer_counts[-1]] if hop else NOTHING
    is_left = np.ones(nodes.count, np.bool_)
    is_left[nearer] = False
    is_left[nodes.dead] = False
    rows = np.concatenate([nearer, is_left.nonzero()[0]])
    return NodeBlock(rows, nearer_counts + [len(rows)] * num_later_hops)


def every_node(graph: AnyGraph) -> Affected:
    """Return all of a graph's nodes, as if an edit had touched each of them."""
    everyone = {name: alive(nodes) for name, nodes in graph.nodes.items()}
    return {name: NodeBlock(rows, [len(rows)]) for name, rows in everyone.items()}


def _starting_points(
    receptive_field: ReceptiveField, edits: Iterable[Edit]
) -> defaultdict[tuple[int, str], list[Indices]]:
    """Return the rows that edits affect directly, keyed by hop and node type.

    For example, a new feature affects its own node at hop 0. A new edge usually affects its target
    at hop 1, because the target sees the edge only after one round of message passing.
    """
    found: defaultdict[tuple[int, str], list[Indices]] = defaultdict(list)
    for edit in edits:
        if edit.kind in (Kind.ADD_NODES, Kind.SET_FEATURES):
            found[0, edit.store_key].append(edit.rows)
        elif edit.kind in EDGE_KINDS:
            source_type, _, target_type = edit.store_key
            sources, targets = edit.edge_index
            ends = (Direction.OUT, source_type, sources), (Direction.IN, target_type, targets)
            for direction, node_type, rows in ends:
                # The model reads degrees, and this edit changes the degrees of the edge's ends. A
                # node's degree is an input like its features, so both ends are affected at hop 0.
                if receptive_field.degrees:
                    found[0, node_type].append(rows)
                elif direction in receptive_field.direction_followed:
                    found[1, node_type].append(rows)
    return found


class Differences:
    """`Differences` records the nodes for which one view differs from the current graph.

    For example, the view may be a what-if, or an older version that a long read still uses. At the
    recorded nodes, results that were cached for the current graph must not be used for that view.
    """

    def __init__(self, graph: AnyGraph) -> None:
        # A node's nearness is 0 if it is not affected, and is larger the nearer the node is to an
        # edit. The operating system gives an array of zeros memory only for the pages that are
        # written to, so a change that affects few nodes takes little memory.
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
