"""The layered plan: its warm-up, stale rows, its memory budget and its saved state."""

import logging
from unittest import mock

import pytest
import torch
from torch_geometric.nn import GAT, GCN, GraphSAGE

import gnnserve
from gnnserve.compiler.evaluation import Evaluation
from gnnserve.graph import prefetch
from gnnserve.model.layerwise import LayerwiseModel
from gnnserve_client import Change
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.servers import Served, ServedBundle
from tests.zoo import NODES, ZOO

MANY_BLOCKS = {"batch_memory": "160KiB"}


def before_each_pass(monkeypatch, watch):
    """Call `watch(depth, number of targets)` before each pass, whether it is compiled or not."""
    run_stage, run_layers = Evaluation.run, LayerwiseModel.run

    def watched_stage(self, stage, rows, timings):
        values = run_stage(self, stage, rows, timings)  # The passes that it needs come first.
        watch(stage.depth, len(rows))
        return values

    def watched_layers(self, batch, depth, read):
        watch(depth, batch.subgraph.nodes["node"].cum_sampled_nodes[0])
        return run_layers(self, batch, depth, read)

    monkeypatch.setattr(Evaluation, "run", watched_stage)
    monkeypatch.setattr(LayerwiseModel, "run", watched_layers)


@pytest.fixture
def passes(monkeypatch):
    """The number of targets in each pass that the model makes, at its depth."""
    made = []
    before_each_pass(monkeypatch, lambda *of_pass: made.append(of_pass))
    return made


@pytest.fixture
def has_computed_layers(caplog):
    """Whether a warm-up has computed the layers, and not restored them, since the last call."""
    caplog.set_level(logging.INFO, "gnnserve")
    counts = [0]

    def check():
        counts.append(caplog.text.count("Computing every layer: done"))
        return counts[-1] > counts[-2]

    return check


def test_a_stale_row_costs_one_hop_a_layer(passes, compiled, tmp_path, never_idle):
    path = torch.stack([torch.arange(399), torch.arange(1, 400)])
    model, data = GraphSAGE(FEATURES, 8, 3), directed_graph().update({"edge_index": path})
    with Served(model, data, plan="layered", compile=compiled, state_dir=tmp_path) as served:
        passes.clear()
        served.client.update(Change().set_features([100], data.x[:1]))
        served.predict([99, 104])
        assert passes == []
        served.predict([103])
    assert passes == [(1, 1), (2, 1), (3, 1)]  # rows 101, 102 and 103


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["sage-batchnorm-jk", "gcn", "sgc-cached"])
def test_warm_up_works_in_blocks_and_makes_every_answer_a_look_up(name, compiled, device, passes):
    model, data = ZOO[name].make()
    with Served(model, data, device=device, compile=compiled, **MANY_BLOCKS) as served:
        about = served.client.describe()
        assert (about.plan, about.compiled) == ("layered", compiled)
        assert (about.hops, NODES) not in passes
        passes.clear()
        assert_exact(served.predict(range(NODES)), oracle(model, data.x, data.edge_index))
        assert (passes, served.lookups("answer", "hit")) == ([], NODES)


def test_a_block_that_runs_out_of_memory_is_halved(sage, compiled, monkeypatch):
    refused = []

    def cramped(depth, num_targets):
        if num_targets == NODES:
            refused.append(depth)
            raise torch.OutOfMemoryError("CUDA out of memory")

    before_each_pass(monkeypatch, cramped)
    with Served(*sage[:2], plan="layered", compile=compiled) as served:
        assert (served.client.describe().compiled, refused) == (compiled, [1, 2])
        assert_exact(served.predict(range(NODES)), sage[2])


def test_what_layered_cannot_do_stays_exact_on_another_plan_or_is_refused():
    with_hub = GAT(FEATURES, 8, 1), directed_graph(3000, 6000)
    for (model, data), options, why in (
        (with_hub, {"batch_memory": "40KiB"}, "largest hub"),
        (with_hub, {"batch_memory": "100KiB", "compile": False}, "largest hub"),
        (ZOO["by-hand"].make(), {"compile": False}, "MessagePassing"),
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
        ("16KiB", ["in mapped files", "in host memory", "in host memory"]),
        ("1", ["in mapped files"] * 3),
    ],
)
def test_the_budget_decides_where_arrays_live(sage, sage_bundle, caplog, memory, homes):
    caplog.set_level(logging.INFO, "gnnserve")
    with ServedBundle(sage_bundle, memory=memory) as served:
        assert_exact(served.predict(range(NODES)), sage[2])
    assert (
        "features 9.4 KiB {}, layer state 9.4 KiB {}, output cache 4.7 KiB {}".format(*homes)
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
@pytest.mark.parametrize(
    "options", [{}, {"memory": 1}, {"answer_cache": False}, {"compile": False}]
)
def test_a_restart_reuses_the_state(
    sage, sage_bundle, tmp_path, device, options, has_computed_layers
):
    for is_first_start in (True, False):
        with ServedBundle(
            sage_bundle, state_dir=tmp_path / "state", device=device, **options
        ) as served:
            assert has_computed_layers() == is_first_start
            assert_exact(served.predict(range(NODES)), sage[2])


def test_compiled_state_and_the_layers_own_outputs_are_never_mistaken(tmp_path):
    """Both are one array of 4 floats a node."""
    model, data = GCN(FEATURES, 4, 2, 4, normalize=False), directed_graph()
    for compiled in (True, False, True):
        with Served(
            model, data, compile=compiled, state_dir=tmp_path, answer_cache=False
        ) as served:
            assert_exact(served.predict(range(NODES)), oracle(model, data.x, data.edge_index))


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
def test_damaged_state_is_rebuilt_and_saved_again(
    sage, sage_bundle, tmp_path, caplog, name, has_computed_layers
):
    ServedBundle(sage_bundle, state_dir=tmp_path).close()
    assert has_computed_layers()
    [path] = tmp_path.rglob(name)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    for is_damaged in (True, False):
        with ServedBundle(sage_bundle, state_dir=tmp_path) as served:
            assert has_computed_layers() == is_damaged
            assert_exact(served.predict(range(NODES)), sage[2])
    assert f"Rebuilding the state: {path} is damaged" in caplog.text


def test_a_state_dir_that_cannot_be_made_is_refused(sage):
    with pytest.raises(gnnserve.ConfigError, match="cannot make --state-dir /dev/null/state"):
        Served(*sage[:2], state_dir="/dev/null/state")
