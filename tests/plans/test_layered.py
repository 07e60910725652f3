"""The layered plan: its warm-up, stale rows, its memory budget and its saved state."""

import logging
from unittest import mock

import pytest
import torch
from torch_geometric.nn import GAT, GraphSAGE

import gnnserve
from gnnserve.graph import prefetch
from gnnserve.model.layerwise import LayerwiseModel
from gnnserve_client import Change
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.servers import Served, ServedBundle
from tests.zoo import NODES, ZOO

MANY_BLOCKS = {"batch_memory": "160KiB"}


@pytest.fixture
def passes(monkeypatch):
    """The number of targets in each pass that the model makes, at its depth."""
    made, run = [], LayerwiseModel.run

    def counted(self, batch, depth, read):
        made.append((depth, batch.subgraph.nodes["node"].cum_sampled_nodes[0]))
        return run(self, batch, depth, read)

    monkeypatch.setattr(LayerwiseModel, "run", counted)
    return made


def test_a_stale_row_costs_one_hop_a_layer(passes, tmp_path, monkeypatch):
    path = torch.stack([torch.arange(399), torch.arange(1, 400)])
    model, data = GraphSAGE(FEATURES, 8, 3), directed_graph().update({"edge_index": path})
    monkeypatch.setattr("gnnserve.live.background._IDLE_SECONDS", 3600)
    with Served(model, data, plan="layered", state_dir=tmp_path) as served:
        passes.clear()
        served.client.update(Change().set_features([100], data.x[:1]))
        served.predict([99, 104])
        assert passes == []
        served.predict([103])
    assert passes == [(1, 1), (2, 1), (3, 1)]  # rows 101, 102 and 103


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["sage-batchnorm-jk", "gcn", "sgc-cached"])
def test_warm_up_extracts_each_block_once_and_makes_every_answer_a_look_up(name, device, passes):
    case = ZOO[name]
    model, data = case.make()
    with Served(model, data, device=device, **MANY_BLOCKS) as served:
        assert served.client.describe().plan == "layered"
        hits, misses = (served.lookups("subgraph", result) for result in ("hit", "miss"))
        assert hits == (case.hops - 1) * NODES
        assert misses >= NODES
        passes.clear()
        assert_exact(served.predict(range(NODES)), oracle(model, data.x, data.edge_index))
        assert (passes, served.lookups("answer", "hit")) == ([], NODES)


def test_blocks_are_bounded_and_can_go_uncached(sage, passes):
    model, data, reference = sage
    with Served(model, data, cached_loader=False, **MANY_BLOCKS) as served:
        assert_exact(served.predict(range(NODES)), reference)
        assert served.lookups("subgraph", "hit") == 0
    assert max(targets for _, targets in passes) < NODES / 2


def test_a_block_that_runs_out_of_memory_is_halved(sage, monkeypatch):
    run = LayerwiseModel.run

    def cramped(self, batch, depth, read):
        if batch.subgraph.nodes["node"].cum_sampled_nodes[0] > 150:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(self, batch, depth, read)

    monkeypatch.setattr(LayerwiseModel, "run", cramped)
    with Served(*sage[:2], plan="layered") as served:
        assert_exact(served.predict(range(NODES)), sage[2])


def test_what_layered_cannot_do_stays_exact_on_another_plan_or_is_refused():
    hub_too_large = (GAT(FEATURES, 8, 1), directed_graph(3000, 6000)), {"batch_memory": "100KiB"}
    by_hand = ZOO["by-hand"].make(), {}
    for ((model, data), options), why in (
        (hub_too_large, "largest hub"),
        (by_hand, "MessagePassing"),
    ):
        with Served(model, data, **options) as served:
            assert served.client.describe().plan == "subgraph"
            assert why in served.client.describe().plan_reason
            assert_exact(served.predict([5]), oracle(model, data.x, data.edge_index)[[5]])
        with pytest.raises(gnnserve.ConfigError, match=f"--plan layered is refused.*{why}"):
            Served(model, data, plan="layered", **options)


@pytest.mark.parametrize(
    ("memory", "homes"),
    [
        ("1GiB", ["in host memory"] * 3),
        ("20KiB", ["in mapped files", "in host memory", "in host memory"]),
        ("1", ["in mapped files"] * 3),
    ],
)
def test_the_budget_decides_where_arrays_live(sage, sage_bundle, caplog, memory, homes):
    caplog.set_level(logging.INFO, "gnnserve")
    with ServedBundle(sage_bundle, memory=memory) as served:
        assert_exact(served.predict(range(NODES)), sage[2])
    assert (
        "features 9.4 KiB {}, layer state 12.5 KiB {}, output cache 4.7 KiB {}".format(*homes)
        in caplog.text
    )


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["layered", "subgraph"])
def test_arrays_that_the_host_cannot_cache_are_fetched_by_row(
    sage, sage_bundle, tmp_path, monkeypatch, plan, device
):
    """tests/stack/ does this within a real limit."""
    fetched = mock.Mock(wraps=prefetch._prefetch)
    monkeypatch.setattr(prefetch, "_prefetch", fetched)
    monkeypatch.setattr("gnnserve.plans.placement.free_host_bytes", lambda: 1000)
    model, data, _ = sage
    options = {"plan": plan, "memory": 1, "state_dir": tmp_path, "device": device}
    with ServedBundle(sage_bundle, **options) as served:
        x = data.x.clone()
        x[[1, NODES - 1]] = 3
        served.client.update(Change().set_features([1, NODES - 1], x[[1, NODES - 1]]))
        fetched.reset_mock()
        assert_exact(served.predict(range(NODES)), oracle(model, x, data.edge_index))
    assert fetched.called


@pytest.mark.slow_after_first
@pytest.mark.parametrize("options", [{}, {"memory": 1}, {"answer_cache": False}])
def test_a_restart_reuses_the_state(sage, sage_bundle, tmp_path, device, options):
    for blocks_read in (NODES, 0):
        with ServedBundle(
            sage_bundle, state_dir=tmp_path / "state", device=device, **options
        ) as served:
            assert served.lookups("subgraph", "miss") == blocks_read
            assert_exact(served.predict(range(NODES)), sage[2])


def other_weights(model, data):
    model.reset_parameters()


def other_code(model, data):
    model.act = torch.tanh


def other_features(model, data):
    data.x[123, 0] += 1


def other_edges(model, data):
    data.edge_index[0, 7] = 399


@pytest.mark.slow_after_first
@pytest.mark.parametrize("change", [other_weights, other_code, other_features, other_edges])
def test_the_state_of_another_model_or_graph_is_not_reused(tmp_path, change):
    model, data = GraphSAGE(FEATURES, 8, 2, 3, act=torch.relu), directed_graph()
    Served(model, data, state_dir=tmp_path).close()
    change(model, data)
    with Served(model, data, state_dir=tmp_path) as served:
        assert_exact(served.predict(range(NODES)), oracle(model, data.x, data.edge_index))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["manifest.json", "stage-0.npy", "answers-0.npy"])
def test_damaged_state_is_rebuilt_and_saved_again(sage, sage_bundle, tmp_path, caplog, name):
    ServedBundle(sage_bundle, state_dir=tmp_path).close()
    [path] = tmp_path.rglob(name)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    for blocks_read in (NODES, 0):
        with ServedBundle(sage_bundle, state_dir=tmp_path) as served:
            assert served.lookups("subgraph", "miss") == blocks_read
            assert_exact(served.predict(range(NODES)), sage[2])
    assert f"Rebuilding the state: {path} is damaged" in caplog.text


def test_a_state_dir_that_cannot_be_made_is_refused(sage):
    with pytest.raises(gnnserve.ConfigError, match="cannot make --state-dir /dev/null/state"):
        Served(*sage[:2], state_dir="/dev/null/state")
