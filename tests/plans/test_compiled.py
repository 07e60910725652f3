"""A compiled model runs none of the user's code, keeps narrow state, and never drifts."""

import logging

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.utils import scatter

from gnnserve.compiler import stages
from gnnserve.compiler.expressions import Apply
from gnnserve.sizes import format_size
from gnnserve_client import Change
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.servers import Served
from tests.zoo import NODES, ZOO, Stack


@pytest.mark.parametrize("options", [{}, {"plan": "subgraph"}, {"fanout": [500, 500]}])
def test_no_module_is_called_for_a_read_a_what_if_or_a_refresh(options, tmp_path, request):
    model, data = ZOO["gat"].make()
    x = data.x.clone()
    x[0] = 2
    change = Change().set_features([0], x[:1])
    reference = oracle(model, x, data.edge_index)
    called = []
    with Served(model, data, state_dir=tmp_path, **options) as served:
        assert served.client.describe().compiled
        hook = nn.modules.module.register_module_forward_hook(lambda *call: called.append(call))
        request.addfinalizer(hook.remove)
        assert_exact(served.predict(range(8), assuming=change), reference[:8])
        served.client.update(change)
        assert_exact(served.predict(range(NODES)), reference)
    assert not called


class SumsByHand(nn.Module):
    """This is a GraphSAGE with none of PyG's classes."""

    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(*it) for it in [(FEATURES, 256)] * 2 + [(256, 2)] * 2)

    def forward(self, x, edge_index):
        for of_others, of_itself in (self.maps[:2], self.maps[2:]):
            mean = scatter(x[edge_index[0]], edge_index[1], 0, len(x), "mean")
            x = (of_others(mean) + of_itself(x)).relu()
        return x


@pytest.mark.parametrize(
    ("build", "floats_a_node"),
    [
        (lambda: gnn.GraphSAGE(FEATURES, 256, 2, 2), 4),
        (SumsByHand, 4),
        (lambda: gnn.GCN(FEATURES, 256, 2, 2), 3),  # One of them comes from the degree.
        (lambda: gnn.GraphSAGE(FEATURES, 256, 2, 2, aggr="max"), 256),  # A maximum is not linear.
    ],
)
def test_a_linear_map_moves_to_the_narrow_side_of_a_sum(build, floats_a_node, caplog):
    caplog.set_level(logging.INFO, "gnnserve")
    model, data = build(), directed_graph(1024)
    with Served(model, data) as served:
        assert_exact(served.predict(range(1024)), oracle(model, data.x, data.edge_index))
    assert f"layer state {format_size(1024 * 4 * floats_a_node)}" in caplog.text


def test_a_rewrite_that_is_wrong_is_caught_and_the_model_itself_serves(sage, monkeypatch, caplog):
    def slightly_wrong(outputs, keeps):
        def scaled(tensor):
            return 1.001 * tensor

        return {
            key: Apply(output.form, (output,), name="scaled", function=scaled)
            for key, output in outputs.items()
        }

    caplog.set_level(logging.INFO, "gnnserve")
    monkeypatch.setattr(stages, "rewrite", slightly_wrong)
    with Served(*sage[:2]) as served:
        about = served.client.describe()
        assert (about.plan, about.compiled) == ("layered", False)
        assert_exact(served.predict(range(NODES)), sage[2])
    assert "not compiled, because its compiled form gives other outputs" in caplog.text


def test_a_model_that_checks_its_data_is_not_compiled_and_so_still_checks(sage, caplog):
    class Checks(Stack):
        def forward(self, x, edge_index):
            assert (x < 100).all()
            return self.run(x, edge_index)

    caplog.set_level(logging.INFO, "gnnserve")
    with Served(Checks(gnn.SAGEConv(FEATURES, 2)), sage[1]) as served:
        assert not served.client.describe().compiled
    assert "checks the data in Python, at test_compiled.py" in caplog.text


def total(values, edges, reduction="sum"):
    return scatter(values[edges[0]], edges[1], 0, len(values), reduction)


def unsigned_minimum(narrow, x, edges):
    return total((x < 100).to(torch.uint8), edges, "min").float()


def smallest_integer(narrow, x, edges):
    return total(torch.where(x > 100, torch.iinfo(torch.int64).min, 1), edges, "min").sign().float()


def values_that_cancel_out(narrow, x, edges):
    return narrow(x - total(x, edges))


def division_by_zero(narrow, x, edges):
    return narrow(total(x, edges) / total((x[:, :1] < 100).float(), edges)).nan_to_num(0, 5, -5)


def bfloat16_between_hops(narrow, x, edges):
    return total(total(x.tanh(), edges, "max").bfloat16(), edges, "max").float()


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.narrow = body, nn.Linear(FEATURES, 2)

    def forward(self, x, edge_index):
        return self.body(self.narrow, x, edge_index)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["auto", "subgraph"])
@pytest.mark.parametrize(
    "body",
    [
        unsigned_minimum,
        smallest_integer,
        values_that_cancel_out,
        division_by_zero,
        bfloat16_between_hops,
    ],
)
def test_arithmetic_that_only_a_change_makes_awkward_stays_exact(body, plan, tmp_path):
    """Two new nodes read only each other, and share one huge feature. Node 5 reads one of them."""
    torch.manual_seed(0)
    model, data = Custom(body), directed_graph()
    new_x = torch.randn(2, FEATURES).index_fill(1, torch.tensor(0), 1.7e6)
    new_edges = torch.tensor([[NODES, NODES + 1, NODES], [NODES + 1, NODES, 5]])
    edge_index = torch.cat([data.edge_index, new_edges], dim=1)
    reference = oracle(model, torch.cat([data.x, new_x]), edge_index)
    with Served(model, data, plan=plan, state_dir=tmp_path) as served:
        assert served.client.describe().compiled == (body is not bfloat16_between_hops)
        served.client.update(Change().add_nodes([NODES, NODES + 1], new_x).add_edges(*new_edges))
        for ids in ([5], [NODES, NODES + 1]):
            assert_exact(served.predict(ids), reference[ids])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["sage", "gcn", "gin"])
def test_a_million_changes_leave_no_drift_even_after_huge_values(name, tmp_path):
    """Each round sets 100 nodes' features 50 times over, and a read then computes every row.

    Every other round ends on huge values, which would wipe out the rest of a running sum.
    """
    model, data = ZOO[name].make()
    rng = np.random.default_rng(0)
    x = data.x.numpy().copy()
    with Served(model, data, state_dir=tmp_path) as served:
        assert served.client.describe().compiled
        for number in range(200):
            if number % 2 == 0:
                nodes = np.append([0, 1], 2 + rng.choice(NODES - 2, 98, replace=False))
            change = Change()
            for _ in range(50):
                x[nodes] = rng.standard_normal((100, FEATURES))
                if number % 2 == 0:
                    x[nodes[::10]] *= 10.0 ** rng.integers(6, 37)
                change.set_features(nodes, x[nodes])
            served.client.update(change)
            outputs = served.predict(range(NODES))
            if number % 20 == 19:
                assert_exact(outputs, oracle(model, torch.from_numpy(x), data.edge_index))
