"""The proof sees what no trial triggers, and lets harmless code keep its fast plan."""

import inspect
import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphConv, GroupAddRev, SAGEConv, aggr
from torch_geometric.utils import degree, scatter

import gnnserve
from gnnserve_client import Change, InvalidRequestError
from tests.exactness import models
from tests.exactness.models import GLOBAL, LOCAL, Net, packed_graph, trigger
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.servers import Served
from tests.zoo import Stack, sorted_by_target


def net_of(body):
    torch.manual_seed(0)
    return Net(body)


def assert_all_exact(served, model, data, **options):
    """The batches are small, because one batch of every node would be the whole graph."""
    reference = oracle(model, **data.to_dict())
    for ids in np.array_split(np.arange(data.num_nodes), 25):
        scale = max(1, np.abs(reference).max())
        assert np.abs(served.predict(ids, **options) - reference[ids]).max() <= 1e-4 * scale


def assert_exact_once_triggered(served, model, data):
    assert_all_exact(served, model, data)
    change = trigger(data)
    assert_all_exact(served, model, data, assuming=change)
    served.client.update(change)
    assert_all_exact(served, model, data)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", LOCAL)
def test_a_local_model_is_proven_and_stays_exact(name, compiled, tmp_path):
    body, plan, hops = LOCAL[name]
    model, data = net_of(body), packed_graph()
    with Served(model, data.clone(), compile=compiled, state_dir=tmp_path) as served:
        about = served.client.describe()
        plan = "layered" if about.compiled else plan
        assert (about.plan, about.hops, about.exactness) == (plan, hops, "proven"), (
            about.plan_reason
        )
        assert_exact_once_triggered(served, model, data)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", GLOBAL)
def test_a_model_that_can_read_the_whole_graph_gets_whole_and_is_told_where(name, tmp_path):
    body, word = GLOBAL[name]
    model, data = net_of(body), packed_graph()
    with Served(model, data.clone(), state_dir=tmp_path) as served:
        about = served.client.describe()
        assert (about.plan, about.exactness) == ("whole", "proven")
        assert word in about.plan_reason
        line = int(about.plan_reason.partition("models.py:")[2].split()[0])
        source, first_line = inspect.getsourcelines(body)
        assert first_line < line < first_line + len(source)
        assert_exact_once_triggered(served, model, data)


def test_a_branch_on_num_nodes_is_found():
    class Cautious(Stack):
        def forward(self, data):
            return self.run(data.x * (2 if data.num_nodes > 400 else 1), data.edge_index)

    with Served(Cautious(SAGEConv(FEATURES, 2)), directed_graph(400)) as served:
        reason = served.client.describe().plan_reason
    assert "`data.num_nodes` decides what the model computes, at test_proof.py" in reason


def test_data_that_leaves_torch_is_only_tested_and_the_log_says_so(caplog, tmp_path):
    model, data = net_of(models.through_numpy), packed_graph()
    caplog.set_level(logging.INFO, "gnnserve")
    with Served(model, data.clone(), state_dir=tmp_path) as served:
        about = served.client.describe()
        assert (about.plan, about.exactness) == ("layered", "tested")
        assert "`numpy` lets data leave torch, at models.py" in about.plan_reason
        assert about.plan_reason in caplog.text and "Exactness: tested" in caplog.text
        assert_exact_once_triggered(served, model, data)


def test_sampling_is_called_sampled(sage):
    with Served(*sage[:2], fanout=[2, 2]) as served:
        assert served.client.describe().exactness == "sampled"


def test_the_probe_compares_layers_where_labels_would_agree():
    def labels(net, graph):
        x = torch.from_numpy(graph.x.numpy())
        return (net.gcn(net.gcn(x, graph.edges), graph.edges)[:, 0] > 100).long()

    with Served(net_of(labels), packed_graph()) as served:
        assert "with true in-degrees; this is only tested" in served.client.describe().plan_reason


@pytest.mark.parametrize("plan", ["layered", "subgraph"])
@pytest.mark.parametrize(
    ("body", "safer"),
    [(models.extra_layer_in_numpy, {"whole"}), (models.other_order_in_numpy, {"subgraph"})],
)
def test_a_run_that_diverges_falls_back(body, safer, plan, tmp_path):
    model, data = net_of(body), packed_graph()
    with Served(model, data.clone(), state_dir=tmp_path, plan=plan) as served:
        change = trigger(data)
        assert_all_exact(served, model, data, assuming=change)
        assert served.client.describe().plan == plan  # A reader cannot slow the server down.
        served.client.update(change)
        assert_all_exact(served, model, data)
        assert served.client.describe().plan in safer


def test_a_start_on_data_that_diverges_falls_back():
    def rare_layer(net, graph):
        h = graph.gnn(graph.x)
        is_rare = graph.x[:, :1] == 0.125
        return torch.where(is_rare, net.extra(h, graph.edges), h) if is_rare.numpy().any() else h

    model, data = net_of(rare_layer), packed_graph(4000)
    data.x[123, 0] = 0.125
    with Served(model, data) as served:
        assert served.client.describe().plan == "whole"
        assert_all_exact(served, model, data)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "aggregation", [aggr.MedianAggregation, lambda: aggr.SetTransformerAggregation(FEATURES)]
)
def test_a_layer_that_needs_an_edge_is_served_and_its_error_is_named(aggregation):
    torch.manual_seed(0)
    model = Stack(SAGEConv(FEATURES, 2, aggr=aggregation()))
    data = sorted_by_target(directed_graph())
    with Served(model, data) as served:
        assert "the model raises an error" in served.client.describe().plan_reason
        assert_all_exact(served, model, data)


class ByDegree(Stack):
    def __init__(self, rows):
        super().__init__(SAGEConv(FEATURES, 2))
        self.table = nn.Embedding(rows, FEATURES)

    def forward(self, x, edge_index):
        return self.run(x + self.table(degree(edge_index[1], len(x)).long()), edge_index)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("rows", "plan"), [(16, "whole"), (128, "layered")])
def test_a_table_of_degrees_is_served_and_takes_new_edges(rows, plan, tmp_path):
    torch.manual_seed(0)
    model, data = ByDegree(rows), Data(torch.randn(200, FEATURES), torch.randint(200, (2, 400)))
    with Served(model, data.clone(), state_dir=tmp_path) as served:
        assert served.client.describe().plan == plan
        served.client.update(Change().add_edges([1], [2]))
        data.edge_index = torch.cat([data.edge_index, torch.tensor([[1], [2]])], dim=1)
        assert_all_exact(served, model, data)


def test_a_reversible_model_is_served():
    class Reversible(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(GroupAddRev(SAGEConv(3, 3), num_groups=2) for _ in range(2))

        def forward(self, x, edge_index):
            for block in self.blocks:
                x = block(x.tanh(), edge_index)
            return x

    model, data = Reversible(), directed_graph()
    with Served(model, data) as served:
        assert served.client.describe().plan == "layered"
        assert_all_exact(served, model, data)


def test_only_an_attribute_that_is_an_index_has_a_range():
    class Timed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.by_channel = GraphConv(FEATURES, 2), nn.Parameter(torch.rand(9))

        def forward(self, x, edge_index, time, channel):
            age = scatter(time, edge_index[1], 0, len(x), "max")[edge_index[1]] - time
            return self.conv(x, edge_index, self.by_channel[channel] / (1 + age))

    model, data = Timed(), directed_graph()
    data.time = 1_700_000_000 + torch.arange(data.num_edges)
    data.channel = torch.arange(data.num_edges) % 3
    with Served(model, data.clone()) as served:
        with pytest.raises(InvalidRequestError, match=r"channel has 9 .* the model's table"):
            served.predict([1], assuming=Change().add_edges([0], [1], time=0, channel=9))
        later = Change().add_edges([0], [1], time=1_800_000_000, channel=8)
        data.edge_index = torch.cat([data.edge_index, torch.tensor([[0], [1]])], dim=1)
        data.time = torch.cat([data.time, torch.tensor([1_800_000_000])])
        data.channel = torch.cat([data.channel, torch.tensor([8])])
        assert_exact(served.predict([1], assuming=later), oracle(model, **data.to_dict())[[1]])


def test_expect_checks_the_plan_that_will_serve():
    def hidden(net, graph):
        """A few of the real nodes read all the others, and the probe draws none of those."""
        x = graph.x.numpy()
        return graph.gnn(graph.x) + torch.from_numpy(np.where(x[:, :1] == 0.125, x.sum() / 10, 0))

    model, data = net_of(hidden), packed_graph(4000)
    data.x[1234, 0] = 0.125
    expect = oracle(model, **data.to_dict())
    with pytest.raises(
        gnnserve.ModelError, match=r"plan layered differ .* node 1234.*--plan whole"
    ):
        Served(model, data, expect=expect)
    with Served(model, data, expect=expect, plan="whole") as served:
        assert_exact(served.predict([1234]), expect[[1234]])


@torch.library.custom_op("gnnserve_tests::double_rows", mutates_args=())
def double_rows(x: torch.Tensor) -> torch.Tensor:
    """This stands in for an extension, such as torch_sparse, that would abort on no rows."""
    ROWS_SEEN.add(len(x))
    return x * 2


ROWS_SEEN = set()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("options", [{}, {"plan": "subgraph"}, {"fanout": [50]}])
def test_an_extension_is_never_given_a_node_type_with_no_rows(options):
    class Shop(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = SAGEConv(FEATURES, 2)

        def forward(self, x_dict, edge_index_dict):
            pair = torch.ops.gnnserve_tests.double_rows(x_dict["user"]), x_dict["item"]
            return {"item": self.conv(pair, edge_index_dict["user", "buys", "item"])}

    model, data = Shop(), HeteroData()
    data["user"].x, data["item"].x = torch.randn(30, FEATURES), torch.randn(50, FEATURES)
    data["user", "buys", "item"].edge_index = torch.randint(30, (2, 80))
    reference = model(data.x_dict, data.edge_index_dict)["item"].detach().numpy()
    with Served(model, data, answer_cache=False, **options) as served:
        assert served.client.describe().plan != "whole"
        for ids in ([49], [49], [49], [3, 49]):  # Item 49 has no edges.
            assert_exact(served.predict(ids), reference[ids])
    assert 0 not in ROWS_SEEN
