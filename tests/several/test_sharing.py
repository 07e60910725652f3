"""Several models share one graph, and each keeps to itself."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE

import gnnserve
from gnnserve_client import Change, Client, InvalidRequestError, Nodes
from tests.gate import HELD, NODES, GatedServer
from tests.graphs import FEATURES, assert_exact, directed_graph
from tests.http.calling import call, send
from tests.live.logs import new_node
from tests.live.mirror import KINDS, Mirror
from tests.servers import Command, ServedBundle, cli
from tests.several.models import (
    ARGS,
    Tabled,
    assert_serves,
    outputs_of,
    pack,
    pack_candidate,
    pack_gcn,
    pack_sage,
)
from tests.waiting import wait_until


@pytest.fixture
def both(data, first, second):
    """The default model reads `edge_weight`, and the bundle of the other does not have it."""
    return pack_gcn(first, data, links="dot"), pack_sage(second, data, links="cosine")


def test_every_read_takes_a_model(both, data, first, second, connect):
    z = outputs_of(both[1], data)
    with ServedBundle(first, models={"v2": second}) as served:
        client = connect(served.address)
        version = client.describe(model="v2").model_version
        assert client.describe().model_version != version
        assert client.describe(model="v2").models == ("default", "v2")
        assert_serves(client, None, both[0], data)
        assert_serves(client, "default", both[0], data)
        assert_serves(client, "v2", both[1], data)
        cosines = torch.cosine_similarity(torch.tensor(z[7:8]), torch.tensor(z)).numpy()
        assert_exact(client.score_links([(7, 3)], model="v2").scores, cosines[3:4])
        top = client.top_links([7], 1, exclude_existing=False, exclude_self=True, model="v2")
        assert top.ids == [[cosines.argsort()[-2]]]
        [many] = client.predict_many([Nodes([7])], model="v2")
        assert_exact(many.outputs, z[7:8])
        assert client.explain(7, column=1, model="v2").output == pytest.approx(z[7, 1], abs=1e-4)
        assert client.get_nodes([7], model="v2").model_version == version
        assert client.ids(model="v2") == list(range(120))
        assert_exact(next(served.client.predict_all(model="v2")).outputs, z)
        above = next(served.client.watch(0.0, 1, model="v2"))
        assert sorted(above.ids) == np.flatnonzero(z[:, 1] > 0).tolist()
        for ask in (client.describe, client.reload, lambda model: client.predict([1], model=model)):
            with pytest.raises(InvalidRequestError, match="no model 'v3', only 'default' or 'v2'"):
                ask(model="v3")


def test_merged_calls_each_get_their_own_model(both, data, first, second, pool):
    with ServedBundle(first, models={"v2": second}, plan="subgraph") as served:
        names = ["default", "v2"] * 60
        found = pool.map(lambda row: served.predict([row], model=names[row]), range(120))
        z = [outputs_of(model, data) for model in both]
        assert_exact(np.concatenate(list(found)), np.array([z[n % 2][n] for n in range(120)]))


def test_http_and_kserve_name_the_model(both, data, first, second):
    z = outputs_of(both[1], data)
    with ServedBundle(first, models={"v2": second}, http_port=0) as served:
        assert_exact(np.array(call(served, "predict", ids=[7], model="v2")["outputs"]), z[7:8])
        ids = {"name": "ids", "datatype": "INT64", "shape": [1], "data": [7]}
        _, body, _ = send(served, "/v2/models/v2/infer", {"inputs": [ids]})
        assert body["model_name"] == send(served, "/v2/models/v2").body["name"] == "v2"
        assert_exact(np.array(body["outputs"][0]["data"]), z[7])
        assert [send(served, f"/v2/models/{it}/ready").status for it in ("v2", "v3")] == [200, 404]
        queries = [{"nodes": {"ids": [7], "model": name}} for name in ("v3", "v2")]
        refused, answered = call(served, "predict_many", queries=queries)["outcomes"]
        assert refused["failure"]["reason"] == "UNKNOWN_MODEL"
        assert_exact(np.array(answered["nodes"]["outputs"]), z[7:8])


def test_each_model_reloads_by_itself(both, data, first, second, log):
    with ServedBundle(first, models={"v2": second}, **log.flags) as served:
        client, mirror = served.client, Mirror(data)
        client.update(mirror.random_change(np.random.default_rng(0), KINDS * 2))
        now, ids = mirror.data(), list(mirror.nodes["node"])
        newer = pack_gcn(first, data, seed=1), pack_sage(second, data, seed=1)
        client.reload(model="v2")
        assert_serves(client, "default", both[0], now, ids)
        assert_serves(client, "v2", newer[1], now, ids)
        shutil.rmtree(second)
        client.reload()
        with pytest.raises(InvalidRequestError, match="old model is still serving"):
            client.reload(model="v2")
        assert_serves(client, "default", newer[0], now, ids)
        assert_serves(client, "v2", newer[1], now, ids)


def test_a_change_is_refused_if_any_model_cannot_take_it(data, first, second, state):
    sage = pack_sage(first, data)
    pack(second, Tabled, {"num_nodes": 120}, data)
    with ServedBundle(first, models={"v2": second}, state_dir=state) as served:
        client = served.client
        with pytest.raises(InvalidRequestError, match=r"because of model 'v2'.*default_row"):
            client.update(new_node(500))
        assert "add_nodes" not in client.describe().node_types["node"].accepts
        assert client.describe().graph_version == 0
        # A what-if is never stored, so only the model that is asked has to take it.
        alone = sage(torch.full((1, FEATURES), 0.5), torch.empty(2, 0).long()).detach().numpy()
        assert_exact(served.predict([500], assuming=new_node(500)), alone)


def test_each_model_has_its_own_table_rows(data, first, second, state):
    old = pack(first, Tabled, {"num_nodes": 120}, data)
    with ServedBundle(first, state_dir=state, compact_after=1) as served:
        served.client.update(Change().remove_nodes([0, 5]))
        now, ids = gnnserve.load_graph(served.client.snapshot())
    new = pack(second, Tabled, {"num_nodes": 118}, now, ids=ids)
    old.table.weight.data = old.table.weight.data[ids]
    with ServedBundle(first, models={"v2": second}, state_dir=state, answer_cache=False) as served:
        assert_serves(served.client, "default", old, now, ids)
        assert_serves(served.client, "v2", new, now, ids)


class OnX(nn.Module):
    def forward(self, x_dict):
        return {name: x * len(x_dict) for name, x in x_dict.items()}


def test_a_model_is_not_given_what_another_has_brought(first, second, state):
    data = HeteroData({"user": {"x": torch.ones(3, 1)}, "item": {"num_nodes": 4}})
    data["user", "buys", "item"].edge_index = torch.tensor([[0], [1]])
    pack(first, OnX, {}, data)
    data["item"].x = torch.ones(4, 1)
    pack(second, OnX, {}, data)
    with ServedBundle(first, models={"v2": second}, state_dir=state) as served:
        assert served.predict([0]).item() == 1
        assert served.predict([0], node_type="user", model="v2").item() == 2
        snapshot = served.client.snapshot()
    with ServedBundle(snapshot, models={"v2": second}, state_dir=state) as served:
        assert served.predict([0]).item() == 1


@pytest.mark.parametrize("writable", [False, True], ids=["read-only", "writable"])
def test_a_bundle_of_another_graph_is_refused_by_name(data, first, second, state, writable):
    pack_sage(first, data)
    for other, message in [
        (directed_graph(120, 300, seed=1), "graph"),
        (data.clone().update({"x": 2 * data.x}), "its x has other values"),
        (data.clone().update({"x": data.x.double() * (1 + 1e-12)}), "needs x as float64"),
    ]:
        model = GraphSAGE(**ARGS).to(other.x.dtype)
        options = {"build": GraphSAGE, "args": ARGS, "inputs": {"edge_weight": None}}
        gnnserve.pack(second, model=model, data=other, **options)
        with pytest.raises(gnnserve.GnnServeError, match=f"model 'v2'.*{message}"):
            ServedBundle(first, models={"v2": second}, state_dir=state if writable else None)


def test_the_default_bundle_must_hold_the_whole_graph(both, data, first, second, state):
    with ServedBundle(first, models={"v2": second}, state_dir=state) as served:
        served.client.update(Change().add_edges([1], [2], edge_weight=1.0))
        pack_sage(first, data)
        with pytest.raises(InvalidRequestError, match=r"keep=\['edge_weight'\]"):
            served.client.reload()
        pack_sage(first, data, keep=["edge_weight"])
        served.client.reload()


@pytest.mark.parametrize(
    "models", ["v2", "default=b", "a b=c", "=b", "a=", "a=b,a=c", "../a=b", {"a": None}], ids=str
)
def test_a_bad_model_flag_is_refused(sage_bundle, models):
    with pytest.raises(gnnserve.ConfigError, match=r"--model is .* must be NAME=BUNDLE"):
        ServedBundle(sage_bundle, models=models)


class Tripling(nn.Module):
    def forward(self, x):
        return 3 * x


def test_a_busy_model_neither_delays_another_nor_fills_its_queue(second, pool):
    data = directed_graph(NODES).update({"x": torch.arange(NODES).float()[:, None]})
    del data.edge_index
    pack(second, Tripling, {}, data)
    flags = {"models": {"v2": second}, "answer_cache": False, "max_queue_nodes": 4}
    with GatedServer(**flags) as served, Client(served.address, merge=False) as other:
        held = served.hold(pool)
        waiting = pool.submit(other.predict, [1, 2, 3, 4])
        wait_until(lambda: served.metric("gnnserve_model_queue_nodes", model="default") == 4)
        assert other.predict([5, 6], model="v2").outputs.tolist() == [[15], [18]]
        assert not held.done()
        served.gate.released.set()
        assert (held.result().item(), len(waiting.result())) == (2 * HELD, 4)


def test_a_write_that_waits_for_a_slow_model_lets_the_other_compute(second, pool, state):
    data = directed_graph(NODES).update({"x": torch.arange(NODES).float()[:, None]})
    del data.edge_index
    pack(second, Tripling, {}, data)
    flags = {"models": {"v2": second}, "answer_cache": False, "state_dir": state}
    with GatedServer(**flags) as served, Client(served.address, merge=False) as other:
        worker = served.server._tasks.runtime.default.worker
        served.hold(pool)
        wait_until(lambda: worker.batch_seconds > 0.1)
        written = pool.submit(other.update, Change().set_features([5], [[1.0]]))
        wait_until(lambda: worker._num_pauses)
        assert other.predict([5], model="v2").outputs.item() == 15
        served.gate.released.set()
        assert other.predict([5], model="v2", min_version=written.result()).outputs.item() == 3


def test_metrics_tell_the_models_apart(data, first, second):
    pack_sage(first, data, classes=["a", "b", "c"])
    pack_candidate(second, data)
    with ServedBundle(first, models={"v2": second}) as served:
        served.predict([1])
        served.predict([1, 2], model="v2")
        served.predict([1, 2, 3], model="v2", output="class")
        calls = "gnnserve_model_request_duration_seconds_count"
        assert [served.metric(calls, model=name) for name in ("default", "v2")] == [1, 2]
        assert served.metric("gnnserve_request_duration_seconds_count", method="Predict") == 3
        assert served.metric("gnnserve_served_labels_total") == 1
        assert served.metric("gnnserve_model_served_labels_total", model="v2", output="class") == 5
        for name in ("default", "v2"):
            version = served.client.describe(model=name).model_version
            assert served.metric("gnnserve_served_model_info", model=name, version=version) == 1
            assert served.metric("gnnserve_model_state_bytes", model=name) > 120 * 3 * 4
        assert served.metric("gnnserve_model_info") == 1


@pytest.mark.slow
def test_the_command_serves_several_models_and_sighup_reloads_them(both, data, first, second):
    with Command("serve", first, "--model", f"v2={second}", "--model", f"v3={first}") as served:
        options = "--address", served.address, "--model", "v2"
        printed = json.loads(cli("predict", 7, "--json", *options).stdout)
        assert_exact(np.array(printed["outputs"]), outputs_of(both[1], data)[7:8])
        assert "as v2, beside default, v3" in cli("describe", *options).stdout
        newer = pack_sage(second, data, seed=5)
        served.process.send_signal(signal.SIGHUP)
        wait_until(lambda: served.output.count("has taken over") == 3)
        assert_serves(served.client, "v2", newer, data)
