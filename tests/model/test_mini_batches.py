"""Models that were written for NeighborLoader's batches."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import trim_to_layer

import gnnserve
from gnnserve_client import Change
from tests import typed
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.scripts import outputs_of
from tests.servers import ServedBundle


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([SAGEConv(FEATURES, 4), SAGEConv(4, 2)])

    def plain(self, x, edge_index):
        for conv in self.convs:
            x = conv(x, edge_index).tanh()
        return x

    def forward(self, batch):
        counts = batch.num_sampled_nodes, batch.num_sampled_edges
        return self.trimmed(batch.x, batch.edge_index, *counts)[: batch.batch_size]

    def trimmed(self, x, edge_index, num_sampled_nodes, num_sampled_edges):
        for layer, conv in enumerate(self.convs):
            counts = num_sampled_nodes, num_sampled_edges
            x, edge_index, _ = trim_to_layer(layer, *counts, x, edge_index)
            x = conv(x, edge_index).tanh()
        return x

    def required(self, x, edge_index, batch_size):
        return self.plain(x, edge_index)[:batch_size]

    def small_default(self, x, edge_index, batch_size=32):
        return self.required(x, edge_index, batch_size)

    def large_default(self, x, edge_index, batch_size=256):
        return self.required(x, edge_index, batch_size)

    def none_by_default(self, x, edge_index, num_sampled_nodes=None, num_sampled_edges=None):
        return self.trimmed(x, edge_index, num_sampled_nodes, num_sampled_edges)

    def number_of_graphs(self, x, edge_index, batch_size=1):
        return self.plain(x, edge_index) / batch_size

    def beside_data(self, batch, batch_size):
        return self.required(batch.x, batch.edge_index, batch_size)

    def default_beside_data(self, batch, batch_size=256):
        return self.beside_data(batch, batch_size)

    def by_input_id(self, batch):
        return self.required(batch.x, batch.edge_index, len(batch.input_id))


def reference_for(model, data):
    with torch.no_grad():
        return model.plain(data.x, data.edge_index).numpy()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["layered", "subgraph", "whole"])
def test_each_plan_is_exact_with_a_new_node(plan, tmp_path):
    model, data = Net(), directed_graph(60, 150)
    data.batch_size = 60
    bundle = gnnserve.pack(tmp_path / "b", model=model, data=data, build=Net)
    change = Change().add_nodes([60], [[1] * FEATURES]).add_edges([60, 2], [3, 60])
    data.x = torch.cat([data.x, torch.ones(1, FEATURES)])
    data.edge_index = torch.cat([data.edge_index, torch.tensor([[60, 2], [3, 60]])], dim=1)
    reference = reference_for(model, data)
    with ServedBundle(bundle, plan=plan, state_dir=tmp_path / "state") as served:
        assert_exact(served.predict([60, 3], assuming=change), reference[[60, 3]])
        served.client.update(change)
        assert_exact(served.predict(range(61)), reference)


@pytest.mark.parametrize(
    "method",
    [
        "trimmed",
        "required",
        "small_default",
        "large_default",
        "none_by_default",
        "number_of_graphs",
        "beside_data",
        "default_beside_data",
        "by_input_id",
    ],
)
def test_a_parameter_gets_a_loaders_field_if_it_needs_one(method, tmp_path):
    model, data = Net(), directed_graph()
    bundle = gnnserve.pack(tmp_path / "b", model=model, data=data, build=Net, method=method)
    assert_exact(outputs_of(bundle), reference_for(model, data))


class Users(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv((typed.WIDTHS["item"], typed.WIDTHS["user"]), 2)

    def forward(self, x_dict, edge_index_dict, batch_size):
        pair = x_dict["item"], x_dict["user"]
        return self.conv(pair, edge_index_dict[typed.BOUGHT])[:batch_size]

    def by_type(self, x_dict, edge_index_dict, batch_size_dict):
        return self(x_dict, edge_index_dict, batch_size_dict["user"])

    def from_batch(self, batch):
        return self(batch.x_dict, batch.edge_index_dict, batch["user"].batch_size)


@pytest.mark.parametrize("method", ["forward", "by_type", "from_batch"])
def test_a_typed_model_gets_a_batch_size(method, tmp_path):
    model, data = Users(), typed.shop_graph()
    data["user"].batch_size = 16
    bundle = gnnserve.pack(tmp_path / "b", model=model, data=data, build=Users, method=method)
    assert_exact(outputs_of(bundle), oracle(model, data.x_dict, data.edge_index_dict, None))
