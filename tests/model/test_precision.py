"""An attribute keeps its own float type wherever the model runs with it."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, GraphConv, SimpleConv

import gnnserve
from gnnserve_client import Change
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.live.logs import compacted
from tests.servers import Served, ServedBundle
from tests.waiting import wait_until

NOW = 1.7e9


class Recent(torch.nn.Module):
    """It takes differences of Unix times on nodes, on edges and on the graph."""

    def __init__(self):
        super().__init__()
        self.first, self.second = GraphConv(FEATURES + 1, 4), GraphConv(4, 3)

    def forward(self, x, edge_index, time, edge_time, now):
        weight = torch.exp(-(edge_time - time[edge_index[1]]).abs().float() / 60)
        x = torch.cat([x, ((now - time) / 600).float()[:, None]], dim=1)
        return self.second(self.first(x, edge_index, weight).relu(), edge_index, weight)


def timed_graph():
    torch.manual_seed(0)
    data = directed_graph(60, 200)
    data.time = NOW + 600 * torch.rand(60, dtype=torch.float64)
    data.edge_time = NOW + 600 * torch.rand(data.num_edges, dtype=torch.float64)
    data.now = torch.tensor(NOW + 600.5, dtype=torch.float64)
    return data


def outputs(model, data):
    return oracle(model, data.x.float(), data.edge_index, data.time, data.edge_time, data.now)


def change(data):
    """Change `data`, and return the same change for a server."""
    data.time[3] = NOW + 7.25
    data.edge_index = torch.cat([data.edge_index, torch.tensor([[5], [3]])], dim=1)
    data.edge_time = torch.cat([data.edge_time, data.time[[3]] + 20.5])
    return Change().set_features([3], time=NOW + 7.25).add_edges([5], [3], edge_time=NOW + 27.75)


def dtypes(served):
    return {k: v.dtype for k, v in served.client.describe().node_types["node"].attributes.items()}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["layered", "subgraph", "whole"])
def test_float64_times_are_exact_in_a_bundle_its_changes_and_its_log(plan, device, tmp_path):
    model, data = Recent(), timed_graph()
    data.x = data.x.double()  # The model does not run with this, so x alone must be cast.
    bundle = gnnserve.pack(tmp_path / "bundle", model=model, data=data, build=Recent)
    flags = {"plan": plan, "device": device, "state_dir": tmp_path / "state"}
    with ServedBundle(bundle, **flags) as served:
        assert dtypes(served) == {"x": "float32", "time": "float64"}
        assert_exact(served.predict(range(60)), outputs(model, data))
        made = change(data)
        assert_exact(served.predict(range(60), assuming=made), outputs(model, data))
        served.client.update(made)
        assert_exact(served.predict(range(60)), outputs(model, data))
    for _source in ("the log", "the checkpoint"):
        with ServedBundle(bundle, compact_after=1, **flags) as served:
            assert_exact(served.predict(range(60)), outputs(model, data))
            wait_until(lambda served=served: not served.metric("gnnserve_uncompacted_changes"))
            snapshot = served.client.snapshot()
    assert gnnserve.load_graph(snapshot)[0].time.equal(data.time)


class Weighted(torch.nn.Module):
    """It sums float64 weights, so its layer's output is wider than its parameters."""

    def __init__(self):
        super().__init__()
        self.conv = SimpleConv(aggr="mean")
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self, x, edge_index, edge_time):
        mean_time = self.conv(torch.ones_like(x[:, :1]), edge_index, edge_time)
        return (mean_time - NOW).clamp(min=0) * self.scale


def test_float64_edge_weights_are_not_rounded_on_their_way_through_a_layer():
    model, data = Weighted(), timed_graph()
    with Served(model, data, links="dot") as served:
        assert_exact(
            served.predict(range(60)), oracle(model, data.x, data.edge_index, data.edge_time)
        )


class Widening(torch.nn.Module):
    def forward(self, x):
        return x.float()


@pytest.mark.parametrize(("own", "kept"), [(torch.float16, "float16"), (torch.bfloat16, "float32")])
def test_half_precision_features_take_changes(own, kept, tmp_path):
    data = Data(x=torch.tensor([[0.5], [1.5]], dtype=own))
    with Served(Widening(), data, state_dir=tmp_path) as served:
        assert dtypes(served) == {"x": kept}
        served.client.update(Change().add_nodes([2], [[2.5]]))
    with Served(Widening(), data, state_dir=tmp_path) as served:
        assert served.predict(range(3)).tolist() == [[0.5], [1.5], [2.5]]


def test_an_npz_keeps_its_times(tmp_path):
    data = timed_graph()
    arrays = {name: data[name].numpy() for name in ("edge_index", "time")}
    np.savez(tmp_path / "graph.npz", x=data.x.double().numpy(), y=np.ones(60), **arrays)
    read, _ = gnnserve.read_graph(tmp_path / "graph.npz", quiet=True)
    assert read.time.equal(data.time)
    assert read.x.dtype == read.y.dtype == torch.float32


def test_an_npz_keeps_times_among_its_features_and_its_weights(tmp_path):
    data = timed_graph()
    arrays = {"x": data.time[:, None], "edge_index": data.edge_index, "sent": data.edge_time}
    np.savez(tmp_path / "graph.npz", **{name: each.numpy() for name, each in arrays.items()})
    read, _ = gnnserve.read_graph(tmp_path / "graph.npz", weight="sent", quiet=True)
    assert read.x.equal(arrays["x"])
    assert read.edge_weight.equal(data.edge_time)


class KeepsFloat64(torch.nn.Linear):
    def forward(self, x, edge_index, edge_weight, time):
        return SimpleConv()(super().forward(x), edge_index, edge_weight.float()) * time.float()


class NeedsFloat32(GCNConv):
    def forward(self, x, edge_index, edge_weight, time):
        return (super().forward(x, edge_index, edge_weight) @ self.lin.weight) * time.float()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("builds", [(KeepsFloat64, NeedsFloat32), (NeedsFloat32, KeepsFloat64)])
@pytest.mark.parametrize("from_snapshot", [False, True])
@pytest.mark.parametrize("time_type", [torch.float32, torch.float64])
def test_the_next_model_may_need_other_casts(builds, from_snapshot, time_type, tmp_path):
    def pack(build, data):
        model = build(FEATURES, FEATURES)
        names = "in_features", "out_features"
        if build is NeedsFloat32:
            names = "in_channels", "out_channels"
        args = dict.fromkeys(names, FEATURES)
        gnnserve.pack(tmp_path / "b", model=model, data=data, build=build, args=args)
        return model

    data = directed_graph(60, 200)
    data.edge_weight = torch.rand(data.num_edges, dtype=torch.float64)
    data.time = torch.rand(60, 1, dtype=time_type)
    pack(builds[0], data)
    with ServedBundle(tmp_path / "b", state_dir=tmp_path / "state") as served:
        served.client.update(Change().set_features([0], np.zeros((1, FEATURES))))
        saved = gnnserve.load_graph(served.client.snapshot())[0] if from_snapshot else data
        model = pack(builds[1], saved)
        data.x[0] = 0
        reference = oracle(model, data.x, data.edge_index, data.edge_weight.float(), data.time)
        served.client.reload()
        assert_exact(served.predict(range(60)), reference)
    with ServedBundle(tmp_path / "b", state_dir=tmp_path / "state") as served:
        assert_exact(served.predict(range(60)), reference)


def rounded(data):
    """This is the graph as 0.1.0 stored it."""
    return data.clone().apply(lambda each: each.float() if each.is_floating_point() else each)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("with_checkpoint", [False, True])
@pytest.mark.parametrize("by", ["a restart", "a reload"])
def test_a_log_that_began_in_float32_takes_the_same_graph_in_float64(
    by, with_checkpoint, tmp_path, caplog
):
    model, data, bundle = Recent(), timed_graph(), tmp_path / "bundle"
    flags = {"state_dir": tmp_path / "state", "compact_after": 1 if with_checkpoint else 100}
    gnnserve.pack(bundle, model=model, data=rounded(data), build=Recent)
    with ExitStack() as stack:
        served = stack.enter_context(ServedBundle(bundle, **flags))
        served.client.update(Change().set_features([0], np.zeros((1, FEATURES))))
        if with_checkpoint:
            compacted(served)
        gnnserve.pack(bundle, model=model, data=data, build=Recent)
        if by == "a reload":
            served.client.reload()
        else:
            served.close()
            served = stack.enter_context(ServedBundle(bundle, **flags))
        assert "only with edge_time, now, time as float32" in caplog.text
        assert dtypes(served)["time"] == "float64"

        data.x[0] = 0
        if with_checkpoint:  # It has only the rounded values.
            data = rounded(data).apply(torch.Tensor.double, "time", "edge_time", "now")
        assert served.client.update(change(data)) == 2
        assert_exact(served.predict(range(60)), outputs(model, data))
