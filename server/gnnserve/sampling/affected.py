"""How far some edits are felt: the nodes whose neighbourhoods they lie in."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from gnnserve.graph.kernels import NOTHING, Indices, relabel
from gnnserve.graph.overlay import AnyGraph, Edit
from gnnserve.graph.store import Direction, traversals
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import NodeBlock
from gnnserve_client.wire.changes import EDGE_KINDS, Kind


def affected_nodes(
    graph: AnyGraph, receptive_field: ReceptiveField, edits: Iterable[Edit]
) -> dict[str, NodeBlock]:
    """By node type, with `ends[h]` counting those that are affected within h hops.

    `graph` has the edits already. A removed edge need not be followed, since whatever crossed it
    reached an end that is affected in any case.
    """
    found: defaultdict[tuple[int, str], list[Indices]] = defaultdict(list)  # by hop and type
    for edit in edits:
        if edit.kind in (Kind.ADD_NODES, Kind.SET_FEATURES):
            found[0, edit.store_key].append(edit.rows)
        elif edit.kind in EDGE_KINDS:
            for way, name, rows in zip(
                (Direction.OUT, Direction.IN), edit.store_key[::2], edit.edge_index, strict=True
            ):
                if (
                    receptive_field.degrees
                ):  # which are read like a feature, a hop sooner than the edge is
                    found[0, name].append(rows)
                elif way in receptive_field.direction_followed:
                    found[1, name].append(rows)

    back = (
        receptive_field.direction_followed
        if receptive_field.direction_followed is Direction.BOTH
        else ~receptive_field.direction_followed
    )
    known, ends = dict.fromkeys(graph.nodes, NOTHING), {name: [0] for name in graph.nodes}
    for hop in range(receptive_field.hops + 1):
        for edge_type, direction, near, far in traversals(tuple(graph.edges), back) if hop else ():
            if len(newest := known[near][ends[near][-2] :]):
                adjacency = graph.edges[edge_type].adjacency(direction)
                found[hop, far].append(adjacency.edges_of(newest)[1])
        for name in known:
            if parts := found.pop((hop, name), None):
                _, known[name] = relabel(known[name], np.concatenate(parts), True)
            ends[name].append(len(known[name]))
    return {name: NodeBlock(rows, ends[name][1:]) for name, rows in known.items()}
