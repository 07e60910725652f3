"""A model that gives a row for each edge is served by `predict_edges`."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.nn import BatchNorm, GCNConv, GINEConv, GraphNorm, HeteroConv, SAGEConv

import gnnserve
from gnnserve_client import Change, InvalidRequestError, UnknownNodeError
from tests import typed
from tests.graphs import EDGE_FEATURES, FEATURES, assert_exact, directed_graph, with_edge_data
from tests.http.calling import call
from tests.live.mirror import EDGE, KINDS, STREAM_KINDS, Mirror
from tests.servers import Served, ServedBundle, cli


class EdgeUpdating(nn.Module):
    """GINE layers, with an update of every edge's state after each."""

    def __init__(self, norm="batch"):
        super().__init__()
        self.nodes, self.edges = nn.Linear(FEATURES, 8), nn.Linear(EDGE_FEATURES, 8)
        self.convs = nn.ModuleList(GINEConv(nn.Linear(8, 8)) for _ in range(2))
        self.norms = nn.ModuleList((BatchNorm if norm == "batch" else GraphNorm)(8) for _ in "ab")
        self.updates = nn.ModuleList(nn.Linear(24, 8) for _ in range(2))
        self.head = nn.Linear(24, 2)

    def forward(self, x, edge_index, edge_attr):
        source, target = edge_index
        x, state = self.nodes(x), self.edges(edge_attr)
        for conv, norm, update in zip(self.convs, self.norms, self.updates, strict=True):
            x = (x + norm(conv(x, edge_index, state)).tanh()) / 2
            state = state + update(torch.cat([x[source], x[target], state], dim=1)).tanh()
        return self.head(torch.cat([x[edge_index.T].reshape(-1, 16), state], dim=1))


class WithDegrees(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(FEATURES, 3), GCNConv(3, 3)

    def forward(self, x, edge_index, edge_attr):
        z = self.second(self.first(x, edge_index).relu(), edge_index)
        return (z[edge_index[0]] * z[edge_index[1]] * edge_attr).sum(dim=1)


class DeeperAtTarget(WithDegrees):
    def forward(self, x, edge_index, edge_attr):
        z = self.second(self.first(x, edge_index).relu(), edge_index)
        return z[edge_index[1]] * x[edge_index[0], :3] + edge_attr


class EdgeAlone(nn.Module):
    def forward(self, x, edge_index, edge_attr):
        return edge_attr.tanh()


MODELS = {
    "updating": (EdgeUpdating, {}, "subgraph"),
    "degrees": (WithDegrees, {}, "subgraph"),
    "deeper-at-target": (DeeperAtTarget, {}, "subgraph"),
    "alone": (EdgeAlone, {}, "subgraph"),
    "not-local": (EdgeUpdating, {"norm": "graph"}, "whole"),
}


def payments():
    data = with_edge_data(directed_graph(120, 300), "edge_attr")
    data.edge_keys = np.arange(data.num_edges)
    return data


def rows_by_key(model, mirror):
    data = mirror.data()
    with torch.no_grad():
        rows = model(data.x, data.edge_index, data.edge_attr).numpy()
    found = {}
    for (*_, attributes), row in zip(mirror.edges[EDGE], rows, strict=True):
        if "key" in attributes:
            found.setdefault(attributes["key"], row)
    return found


def assert_edges(client, model, mirror, **options):
    expected = rows_by_key(model, mirror)
    keys = list(expected)
    for some in (keys[::-1], *([key] for key in keys[::23] + keys[-4:])):
        found = client.predict_edges(some, **options)
        assert_exact(found.outputs, np.array([expected[key] for key in some]))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", MODELS)
def test_edges_are_exact_under_changes_and_when_only_assumed(name, device, tmp_path):
    build, args, plan = MODELS[name]
    torch.manual_seed(0)
    model, data, rng = build(**args).eval(), payments(), np.random.default_rng(0)
    expect = model(data.x, data.edge_index, data.edge_attr)
    path = gnnserve.pack(
        tmp_path / "b", model=model, data=data, build=build, args=args, expect=expect
    )
    mirror = Mirror(data)
    with ServedBundle(path, state_dir=tmp_path / "s", compact_after=2, device=device) as served:
        described = served.client.describe()
        assert (described.plan, described.exactness) == (plan, "proven")
        assert_edges(served.client, model, mirror)
        for _ in range(3):
            change = mirror.random_change(rng, [*KINDS, *STREAM_KINDS, "add_keyed_edges"])
            assert_edges(served.client, model, mirror, assuming=change)
            served.client.update(change)
            assert_edges(served.client, model, mirror)


def test_a_payment_can_be_asked_about_before_it_is_made(connect):
    model, data = EdgeUpdating().eval(), payments()
    mirror, row = Mirror(data), torch.ones(EDGE_FEATURES)
    mirror.edges[EDGE].append((7, 3, {"edge_attr": row, "key": -1}))
    expected = rows_by_key(model, mirror)[-1]
    payment = Change().add_edges([7], [3], keys=[-1], edge_attr=row[None])
    with Served(model, data, classes=["fine", "fraud"], http_port=0) as served:
        client = connect(served.address)
        found = client.predict_edges([-1], assuming=payment)
        assert_exact(found.outputs[0], expected)
        assert (found.ids, found.labels) == ([-1], [["fine", "fraud"][expected.argmax()]])
        with pytest.raises(UnknownNodeError, match="1 key is not in the graph") as caught:
            client.predict_edges([0, -1])
        assert caught.value.ids == [-1]
        assert client.predict_edges([0, -1], missing="nan").found.tolist() == [True, False]
        assert client.predict_edges([]).outputs.shape == (0, 2)
        assert call(served, "predict_edges", keys=[0])["labels"] == client.predict_edges([0]).labels
        assert client.describe().edge_types[EDGE].outputs[""].classes == ("fine", "fraud")
        with pytest.raises(InvalidRequestError, match="ask PredictEdges"):
            client.predict([7])
        with pytest.raises(InvalidRequestError, match="integer keys"):
            client.predict_edges(["a"])


def test_an_edge_reads_only_as_far_as_its_ends_do():
    """Two layers need two hops from each end, and not three from the target."""
    with Served(EdgeUpdating().eval(), payments()) as served:
        field = served.server._tasks.runtime.model.plan.forward.edge_field
    assert (field.field.hops, field.is_from_both_ends) == (2, True)


class NodesAndEdges(nn.Module):
    def __init__(self):
        super().__init__()
        convs = {typed.BUYS: SAGEConv((5, 7), 4), typed.BOUGHT: SAGEConv((7, 5), 4)}
        self.conv = HeteroConv(convs)

    def forward(self, x_dict, edge_index_dict):
        z = self.conv(x_dict, edge_index_dict)
        users, items = edge_index_dict[typed.BUYS]
        return z, z["user"][users] - z["item"][items]


def test_a_typed_model_gives_both_node_and_edge_outputs(tmp_path, compiled):
    model, data = NodesAndEdges().eval().requires_grad_(False), typed.shop_graph()
    z, rows = model(data.x_dict, data.edge_index_dict)
    keys = [f"order-{number}" for number in range(len(rows))]
    options = {"outputs": {"z": 0, "fraud": 1}, "edge_keys": {typed.BUYS: keys}, "links": "dot"}
    path = gnnserve.pack(tmp_path / "b", model=model, data=data, build=NodesAndEdges, **options)
    with ServedBundle(path, compile=compiled) as served:
        assert_exact(served.client.predict_edges(keys[::7]).outputs, rows[::7].numpy())
        assert_exact(served.predict([0, 9], node_type="item"), z["item"][[0, 9]].numpy())
    assert (
        "509 edge fraud answers differ" in (verified := cli("verify", path, "--rounds", 1)).stdout
    )
    assert verified.returncode == 0


def test_a_model_of_nodes_and_a_graph_without_keys_say_what_is_missing(sage_server):
    with pytest.raises(InvalidRequestError, match="gives no row for each edge"):
        sage_server.client.predict_edges([1])
    data = with_edge_data(directed_graph(120, 300), "edge_attr")
    with Served(EdgeAlone(), data) as served, pytest.raises(UnknownNodeError, match="edge_keys="):
        served.client.predict_edges([1])
