"""Random programs of row-wise steps, hops, reductions and branches never get a wrong answer.

Many steps are *dormant*: they do nothing until `trigger` changes the graph, so no trial can see
them.
"""

import os

import numpy as np
import pytest
import torch
from torch_geometric.utils import degree, scatter

from tests.exactness.models import Net, packed_graph, spike
from tests.exactness.test_proof import assert_exact_once_triggered
from tests.servers import Served

ROUNDS = int(os.environ.get("ROUNDS", 1))

EDGES = {
    "in": lambda graph: graph.edges,
    "out": lambda graph: graph.edges.flip(0),
    "both": lambda graph: torch.cat([graph.edges, graph.edges[[1, 0]]], dim=1),
    "heavy": lambda graph: graph.edges[:, graph.count > 3],
    "from flagged": lambda graph: graph.edges[:, graph.flag[graph.edges[0]]],
    "no loops": lambda graph: graph.edges[:, graph.edges[0] != graph.edges[1]],
}
GATES = {
    "always": lambda graph: 1,
    "flag": lambda graph: graph.flag[:, None],
    "spike": lambda graph: spike(graph.x).clamp(max=1),
}
# Each step is a function of (net, graph, h, edges) that gives a new value for every node.
LOCAL_STEPS = {
    "softmax": lambda net, graph, h, edges: h.softmax(dim=1),
    "columns": lambda net, graph, h, edges: torch.cat([h[:, 2:], h[:, :2].cumsum(dim=1)], dim=1),
    "norm": lambda net, graph, h, edges: h / (1 + h.norm(dim=1, keepdim=True)),
    "sage": lambda net, graph, h, edges: net.extra(h, edges),
    "gcn": lambda net, graph, h, edges: net.gcn(h, edges),
    "sum": lambda net, graph, h, edges: graph.hop(h, edges),
    "max": lambda net, graph, h, edges: graph.hop(h, edges, "max"),
    "degree": lambda net, graph, h, edges: degree(edges[1], len(h), h.dtype)[:, None].log1p(),
    "round trip": lambda net, graph, h, edges: scatter(h[edges[1]], edges[1], 0, len(h)),
    "product": lambda net, graph, h, edges: torch.zeros_like(h).index_add(
        0, edges[0], h[edges].prod(dim=0)
    ),
}
GLOBAL_STEPS = {
    "mean": lambda net, graph, h, edges: h.mean(dim=0),
    "largest spike": lambda net, graph, h, edges: spike(graph.x).amax() / 20,
    "edge total": lambda net, graph, h, edges: h[edges[0]].sum(dim=0) / 100,
    "scan": lambda net, graph, h, edges: graph.flag.cumsum(dim=0)[:, None] / 20,
    "branch": lambda net, graph, h, edges: -h if graph.flag.any() else h,
    "branch on a count": lambda net, graph, h, edges: -h if (graph.count > 3).sum() > 2 else h,
    "branch on a size": lambda net, graph, h, edges: -h if edges.size(1) > 3 else h,
}


def random_program(rng):
    def draw(table):
        return str(rng.choice(list(table)))

    tables = [
        GLOBAL_STEPS if rng.random() < 0.1 else LOCAL_STEPS for _ in range(rng.integers(2, 6))
    ]
    # Each step reads the result of any earlier step, so that programs have parallel branches.
    return [
        (draw(table), draw(EDGES), draw(GATES), int(rng.integers(number + 1)))
        for number, table in enumerate(tables)
    ]


def body_of(program):
    def body(net, graph):
        results = [graph.x.tanh()]
        for step, edges, gate, reads in program:
            new = (LOCAL_STEPS | GLOBAL_STEPS)[step](
                net, graph, results[reads], EDGES[edges](graph)
            )
            results.append((results[-1] + GATES[gate](graph) * new).tanh())
        return results[-1]

    return body


@pytest.mark.slow_after_first
@pytest.mark.parametrize("seed", range(25 * ROUNDS))
def test_a_random_program_is_exact_as_its_graph_changes(seed, compiled, tmp_path):
    program = random_program(np.random.default_rng(seed))
    print(program)
    torch.manual_seed(seed)
    model, data = Net(body_of(program)), packed_graph()
    options = {"compile": compiled, "answer_cache": seed % 3 > 0, "state_dir": tmp_path}
    with Served(model, data.clone(), **options) as served:
        about = served.client.describe()
        is_local = all(step in LOCAL_STEPS for step, *_ in program)
        assert (about.plan != "whole", about.exactness) == (is_local, "proven"), about.plan_reason
        assert_exact_once_triggered(served, model, data)
