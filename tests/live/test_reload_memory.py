"""A reload shares the graph's features with the old model, and keeps the start's budget."""

import logging
import re

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE, SimpleConv

import gnnserve
from gnnserve.live import reload
from gnnserve.plans.placement import Placement
from gnnserve.sizes import MIB
from gnnserve_client import Change
from tests.graphs import FEATURES, assert_exact, oracle
from tests.live.mirror import KINDS, Mirror
from tests.servers import ServedBundle


def repack(bundle, data, ids=None):
    args = {"in_channels": data.num_features, "hidden_channels": 8, "num_layers": 2}
    model = GraphSAGE(**args)
    gnnserve.pack(bundle, model=model, data=data, ids=ids, build=GraphSAGE, args=args)
    return model


@pytest.mark.slow_after_first
@pytest.mark.parametrize("packed_from", ["the first graph", "a snapshot"])
@pytest.mark.parametrize("plan", ["layered", "subgraph", "whole"])
def test_no_feature_is_copied_while_changes_go_on(
    sage, bundle, state, packed_from, plan, monkeypatch
):
    mirror, rng = Mirror(sage[1]), np.random.default_rng(0)
    with ServedBundle(bundle, state_dir=state, plan=plan) as served:

        def change():
            served.client.update(mirror.random_change(rng, KINDS))

        def refresh_after_a_change(*arguments):
            monkeypatch.setattr(reload, "_refresh_a_slice", refresh)
            change()
            return refresh(*arguments)

        change()
        saved = (sage[1], None)
        if packed_from == "a snapshot":
            saved = gnnserve.load_graph(served.client.snapshot())
        model, refresh = repack(bundle, *saved), reload._refresh_a_slice
        change()
        monkeypatch.setattr(reload, "_refresh_a_slice", refresh_after_a_change)
        monkeypatch.setattr(Placement, "hold_feature", lambda *_: pytest.fail("it was copied"))
        served.client.reload()
        for version in (3, 4):
            data = mirror.data()
            assert served.client.describe().graph_version == version
            mirror.assert_served(served.client, {"node": oracle(model, data.x, data.edge_index)})
            change()


def test_a_reload_does_not_measure_free_memory_again(sage, bundle, state, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "gnnserve")
    with ServedBundle(bundle, state_dir=state) as served:
        monkeypatch.setattr("gnnserve.plans.placement.free_host_bytes", lambda: 1000)
        served.client.reload()
        served.client.update(Change().set_features([0], np.ones((1, FEATURES))))
    first, second = re.findall("Memory: .*", caplog.text)
    assert first == second


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("is_writable", [True, False])
def test_features_stay_on_a_device_that_has_no_room_for_a_copy(
    is_writable, gauges, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "gnnserve")
    data = Data(x=torch.randn(20_000, 512), edge_index=torch.randint(20_000, (2, 20_000)))
    repack(tmp_path / "b", data)
    gauges.capacity_bytes = gauges.allocated_bytes + 84 * MIB  # The features take 39 MiB.
    flags = {"device": "cuda", "state_dir": tmp_path / "state" if is_writable else None}
    with ServedBundle(tmp_path / "b", batch_memory="8MiB", **flags) as served:
        before = served.metric("gnnserve_device_memory_bytes")
        for _ in range(2):
            model = repack(tmp_path / "b", data)
            served.client.reload()
            assert_exact(served.predict(range(20_000)), oracle(model, data.x, data.edge_index))
            assert served.metric("gnnserve_device_memory_bytes") == pytest.approx(before, rel=0.05)
    assert caplog.text.count("features 39.1 MiB on the device") == 3


class WeightForEachEdge(torch.nn.Module):
    def __init__(self, num_edges):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(num_edges))

    def forward(self, x, edge_index):
        return SimpleConv()(x, edge_index, self.weights)


@pytest.mark.slow
def test_a_model_that_is_tied_to_another_order_of_the_edges_gets_its_own_graph(sage, bundle, state):
    data, args = sage[1].clone(), {"num_edges": sage[1].num_edges}
    data.edge_index = data.edge_index[:, data.edge_index[1].argsort(stable=True)]
    model = WeightForEachEdge(**args)
    with ServedBundle(bundle, state_dir=state) as served:
        gnnserve.pack(bundle, model=model, data=data, build=WeightForEachEdge, args=args)
        served.client.reload()
        assert_exact(served.predict(range(400)), oracle(model, data.x, data.edge_index))
