"""What a server asks of a GPU's memory, and how often it makes the host wait."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN, GraphSAGE

from gnnserve.sizes import MIB
from gnnserve_client import Change
from tests import standin
from tests.devices import GPU
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.servers import Served

pytestmark = pytest.mark.gpu

NODES, WIDTH = 20_000, 512  # The features take 39 MiB.


@pytest.fixture(scope="module")
def wide():
    torch.manual_seed(0)
    data = Data(x=torch.randn(NODES, WIDTH), edge_index=torch.randint(NODES, (2, NODES)))
    return GraphSAGE(WIDTH, 4, 2), data


def assert_serves(served, model, data):
    reference = oracle(model, data.x, data.edge_index)
    assert_exact(served.predict(np.arange(len(reference))), reference)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["whole", "layered", "subgraph"])
def test_features_that_stay_on_the_host_come_in_bounded_chunks(wide, plan):
    with Served(*wide, plan=plan, device="cuda", memory=1, answer_cache=False) as served:
        assert_serves(served, *wide)
    assert standin.gpu.largest_pinned_bytes <= 16 * MIB


@pytest.mark.slow
def test_a_large_structure_is_not_pinned_either():
    data = Data(x=torch.randn(1000, 1), edge_index=torch.randint(1000, (2, 1_200_000)))
    model = GraphSAGE(1, 1, 1)
    with Served(model, data, plan="whole", device="cuda") as served:
        assert_serves(served, model, data)
    assert standin.gpu.largest_pinned_bytes <= 16 * MIB


def grow(served, data, count):
    """Add nodes with an edge each, and return the graph as it then is."""
    ids, x = torch.arange(count) + data.num_nodes, torch.randn(count, data.num_features)
    edges = torch.stack([ids, torch.arange(count)])
    served.client.update(Change().add_nodes(ids, x).add_edges(*edges))
    return Data(x=torch.cat([data.x, x]), edge_index=torch.cat([data.edge_index, edges], dim=1))


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["layered", "subgraph"])
@pytest.mark.parametrize("limited_by", ["the device", "the budget", "another process"])
def test_an_array_with_no_room_to_grow_moves_to_the_host(wide, plan, limited_by, tmp_path, request):
    model, data = wide
    options = {"plan": plan, "device": "cuda", "state_dir": tmp_path, "answer_cache": False}
    if limited_by == "the budget":
        options["memory"] = "60MiB"
    else:
        gauges = request.getfixturevalue("gauges")
    if limited_by == "the device":
        gauges.capacity_bytes = gauges.allocated_bytes + int(data.x.nbytes / 0.45)
    with Served(model, data, batch_memory="16MiB", **options) as served:
        before = served.metric("gnnserve_device_memory_bytes")
        if limited_by == "another process":
            gauges.capacity_bytes = gauges.allocated_bytes + 20 * MIB
        for _ in range(2):
            data = grow(served, data, 4000)
            freed_bytes = before - served.metric("gnnserve_device_memory_bytes")
            assert freed_bytes > wide[1].x.nbytes / 2  # Background refresh may be holding some.
            assert_serves(served, model, data)


@pytest.mark.slow
def test_an_array_with_room_grows_on_the_device(wide, tmp_path):
    model, data = wide
    with Served(model, data, device="cuda", state_dir=tmp_path) as served:
        before = served.metric("gnnserve_device_memory_bytes")
        data = grow(served, data, 4000)
        assert served.metric("gnnserve_device_memory_bytes") > before
        assert_serves(served, model, data)


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["layered", "subgraph"])
def test_the_weights_count_before_the_features_are_placed(wide, plan, gauges, caplog):
    model, data = GraphSAGE(WIDTH, 4, 2), wide[1]
    model.register_buffer("ballast", torch.zeros(70 * MIB // 4))
    gauges.capacity_bytes = gauges.allocated_bytes + 140 * MIB
    caplog.set_level("INFO", "gnnserve")
    with Served(model, data, plan=plan, device="cuda") as served:
        assert "features 39.1 MiB in host memory" in caplog.text
        assert_exact(served.predict([0]), oracle(model, data.x, data.edge_index)[:1])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["subgraph", "layered"])
@pytest.mark.parametrize("build", [GCN, GAT, GraphSAGE])
def test_a_call_waits_for_the_device_only_where_the_layers_themselves_do(build, plan, gauges):
    model, data = build(FEATURES, 8, 2).eval(), directed_graph()
    with Served(model, data, plan=plan, device="cuda", answer_cache=False, compile=False) as served:
        gauges.waits = 0
        answers = served.predict([0, 5, 9])
        served_waits, gauges.waits = gauges.waits, 0
    assert_exact(answers, oracle(model, data.x, data.edge_index)[[0, 5, 9]])
    with torch.no_grad():
        model.to(GPU).convs[0](data.x.to(GPU), data.edge_index.to(GPU))
    assert gauges.waits == (0 if build is GraphSAGE else 1)  # The layer drops its self-loops.
    layers_run = 2 if plan == "subgraph" else 1
    assert served_waits == layers_run * gauges.waits + 1  # The last wait is for the answers.


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["subgraph", "layered"])
@pytest.mark.parametrize("build", [GCN, GAT, GraphSAGE])
def test_a_compiled_call_waits_for_the_device_only_for_its_answers(build, plan, gauges):
    options = {"plan": plan, "device": "cuda", "answer_cache": False, "cached_loader": False}
    with Served(build(FEATURES, 8, 2), directed_graph(), **options) as served:
        gauges.waits = 0
        served.predict([0, 5, 9])
        assert gauges.waits == 1


@pytest.mark.slow
@pytest.mark.parametrize("build", [GCN, GAT])
def test_a_large_propagation_drops_its_unneeded_edges(build, monkeypatch):
    monkeypatch.setattr("gnnserve.model.optimisations._MAX_UNFILTERED_EDGES", 100)
    model, data = build(FEATURES, 8, 2), directed_graph()
    with Served(model, data, device="cuda", answer_cache=False, compile=False) as served:
        assert_serves(served, model, data)
