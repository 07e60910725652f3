"""The sampler, on a typed graph, against a walk written with sets."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gnnserve.graph.ids import RowIds
from gnnserve.graph.store import Direction, Edges, EdgeType, Graph, Nodes
from gnnserve.sampling.sampler import ReceptiveField, Sampler

COUNTS = {"user": 6, "item": 5}
TYPES = [
    EdgeType("user", "buys", "item"),
    EdgeType("item", "by", "user"),
    EdgeType("user", "knows", "user"),
]


def pairs(edge_type):
    ends = (st.integers(0, COUNTS[name] - 1) for name in (edge_type.source, edge_type.target))
    return st.lists(st.tuples(*ends), max_size=8)


@given(
    st.fixed_dictionaries({edge_type: pairs(edge_type) for edge_type in TYPES}),
    st.builds(
        ReceptiveField,
        st.integers(0, 3),
        *(st.sampled_from(list(Direction.__members__.values())[at:]) for at in (1, 0)),
    ),
    st.lists(st.integers(0, 5), min_size=1, max_size=3, unique=True),
)
def test_a_subgraph_holds_each_edge_in_reach_once(lists, reach, targets):
    graph = Graph(
        {name: Nodes(count, RowIds(count), {}) for name, count in COUNTS.items()},
        {
            t: Edges.build(
                np.array(edges, np.int64).reshape(-1, 2).T,
                (COUNTS[t[0]], COUNTS[t[2]]),
                {"w": np.ones(len(edges))},
            )
            for t, edges in lists.items()
        },
    )
    edges = {(t, at): ((t[0], a), (t[2], b)) for t in TYPES for at, (a, b) in enumerate(lists[t])}

    def touching(nodes, way):
        return {
            key
            for key, (source, target) in edges.items()
            if (Direction.IN in way and target in nodes)
            or (Direction.OUT in way and source in nodes)
        }

    nodes, expected = {("user", row) for row in targets}, set()
    for _ in range(reach.hops):
        expected = touching(nodes, reach.direction_followed)
        nodes |= {end for key in expected for end in edges[key]}
    if reach.degrees:
        expected = touching(nodes, reach.direction_followed | reach.degrees)

    subgraph = Sampler(graph, reach).extract({"user": np.array(targets)})
    names = {
        name: [(name, row) for row in block.n_id[: block.cum_sampled_nodes[reach.hops]]]
        + ["outside"]
        for name, block in subgraph.nodes.items()
    }
    assert names["user"][: len(targets)] == [("user", row) for row in targets]
    assert sorted(node for found in names.values() for node in found[:-1]) == sorted(nodes)
    assert subgraph.num_edges == len(expected)
    assert {
        (t, at): (names[t[0]][source], names[t[2]][target])
        for t, block in subgraph.edges.items()
        for at, source, target in zip(block.e_id, *block.edge_index, strict=True)
    } == {key: tuple(end if end in nodes else "outside" for end in edges[key]) for key in expected}
