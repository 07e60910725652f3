"""A model that takes a `torch_sparse.SparseTensor` is handed one.

`make test-torch-sparse` runs this folder, in an environment that has the package.
"""

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.transforms import ToSparseTensor
from torch_sparse import SparseTensor

import gnnserve
from gnnserve_client import Change, InvalidRequestError
from tests import typed
from tests.graphs import FEATURES, assert_exact, directed_graph, with_edge_data
from tests.live.mirror import KINDS, Mirror
from tests.servers import Served, ServedBundle


class Stack(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        make = getattr(gnn, layer)
        self.first, self.second = make(FEATURES, 8, **options), make(8, 3, **options)

    def forward(self, x, adj_t):
        assert isinstance(adj_t, SparseTensor)
        return self.second(self.first(x, adj_t).relu(), adj_t).log_softmax(dim=-1)


class ByHand(nn.Module):
    def forward(self, x, adj_t):
        return (adj_t @ x) / adj_t.sum(dim=1).clamp(min=1)[:, None] + adj_t.t() @ x


CASES = {
    "weighted-sage": (Stack, {"layer": "SAGEConv"}, True),
    "weighted-graph-conv": (Stack, {"layer": "GraphConv"}, True),
    "cached-gcn": (Stack, {"layer": "GCNConv", "cached": True}, False),
    "weighted-gcn": (Stack, {"layer": "GCNConv"}, True),
    "gat": (Stack, {"layer": "GATConv"}, False),
    "by-hand": (ByHand, {}, True),
}


def as_matrix(data):
    return ToSparseTensor()(data.clone())


def outputs_of(build, args, weights, data):
    model = build(**args).eval()  # A new one, because GCNConv caches its graph.
    model.load_state_dict(weights)
    return model(data.x, as_matrix(data).adj_t).detach().numpy()


def renaming_weights(change):
    """A change to the matrix gives its values as `adj_t`, and not as `edge_weight`."""
    for step in change._steps:
        if "edge_weight" in step.attributes:
            step.attributes["adj_t"] = step.attributes.pop("edge_weight")
    return change


@pytest.mark.parametrize("plan", ["auto", "subgraph"])
@pytest.mark.parametrize("name", CASES)
def test_it_is_exact_under_changes(name, plan, tmp_path):
    build, args, is_weighted = CASES[name]
    data = with_edge_data(directed_graph(120, 300), *["edge_weight"] * is_weighted)
    torch.manual_seed(0)
    model, mirror, rng = build(**args), Mirror(data), np.random.default_rng(0)
    weights = model.state_dict()
    options = {"build": build, "args": args, "expect": outputs_of(build, args, weights, data)}
    path = gnnserve.pack(tmp_path / "b", model=model, data=as_matrix(data), **options)
    with ServedBundle(path, state_dir=tmp_path / "s", plan=plan, compact_after=2) as served:
        assert served.client.describe().plan != "whole"
        for _ in range(4):
            change = renaming_weights(mirror.random_change(rng, KINDS))
            reference = {"node": outputs_of(build, args, weights, mirror.data())}
            mirror.assert_served(served.client, reference, rng, assuming=change)
            served.client.update(change)
            mirror.assert_served(served.client, reference, rng)
            mirror.assert_served(served.client, reference)
        now, ids = gnnserve.load_graph(served.client.snapshot())
        assert now.adj_t.has_value() == is_weighted
        gnnserve.pack(path, model=model, data=now, ids=ids, build=build, args=args)
        served.client.reload()
        mirror.assert_served(served.client, reference)


def test_a_matrix_without_values_takes_no_weight(tmp_path):
    model, data = Stack("SAGEConv"), as_matrix(directed_graph(120, 300))
    with Served(model, data, state_dir=tmp_path) as served:
        with pytest.raises(InvalidRequestError, match="matrix has no values"):
            served.client.update(Change().add_edges([1], [2], adj_t=0.5))
        assert served.client.explain(0).edges


def test_it_shares_a_graph_with_a_model_that_takes_edge_index(sage, sage_bundle, tmp_path):
    _, data, z = sage
    build, args, _ = CASES["cached-gcn"]
    model = build(**args)
    path = gnnserve.pack(tmp_path / "b", model=model, data=as_matrix(data), build=build, args=args)
    with ServedBundle(sage_bundle, models={"v2": path}, state_dir=tmp_path / "s") as served:
        assert_exact(served.predict(range(400)), z)
        served.client.update(Change().add_edges([1], [399]))
        now = data.clone()
        now.edge_index = torch.cat([data.edge_index, torch.tensor([[1], [399]])], dim=1)
        expected = outputs_of(build, args, model.state_dict(), now)
        assert_exact(served.predict(range(400), model="v2"), expected)


def test_each_edge_type_has_a_matrix():
    data = as_matrix(typed.shop_graph())
    model = typed.sage(data.metadata()).eval()
    expected = model(data.x_dict, data.adj_t_dict)["item"].detach().numpy()
    with Served(model, data) as served:
        assert_exact(served.predict(range(170), node_type="item"), expected)
