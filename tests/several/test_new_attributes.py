"""A model may bring attributes that the graph does not have yet."""

import shutil

import numpy as np
import pytest
import torch

import gnnserve
from gnnserve_client import Change, InvalidRequestError
from tests.graphs import FEATURES
from tests.live.logs import new_node
from tests.servers import ServedBundle
from tests.several.models import assert_serves, pack_candidate, pack_sage

AGE = {"of_nodes": ["age"], "defaults": {"age": -1}}


def aged(served):
    data, ids = gnnserve.load_graph(served.client.snapshot())
    data.age = torch.tensor(ids) % 50
    return data, ids


def graph_now(served):
    return gnnserve.load_graph(served.client.snapshot())


def ages(served, ids):
    return served.client.get_nodes(ids).attributes["age"].tolist()


def test_the_whole_loop_from_snapshot_to_promotion(data, first, second, log):
    old = pack_sage(first, data)
    shutil.copytree(first, second)
    with ServedBundle(first, models={"v2": second}, **log.flags) as served:
        client = served.client
        client.update(new_node(207).add_edges([207], [3]))
        new = pack_candidate(second, *aged(served), **AGE)
        client.update(new_node(300).add_edges([300], [3]).remove_nodes([4]))
        client.reload(model="v2")
        client.update(new_node(301))  # A writer that knows nothing of the attribute goes on.
        client.update(Change().add_nodes([302], np.ones((1, FEATURES)), age=9))
        assert ages(served, [57, 207, 300, 301, 302]) == [7, 7, -1, -1, 9]
        assert client.describe().node_types["node"].attributes["age"].optional
        now = graph_now(served)
        assert_serves(client, "default", old, *now)
        assert_serves(client, "v2", new, *now)
        assert client.compare("default", "v2").labels_changed > 0
        shutil.rmtree(first)
        shutil.copytree(second, first)
        client.reload()
        assert client.compare("default", "v2").max_difference == 0
    shutil.rmtree(second)
    with ServedBundle(first, **log.flags) as served:
        assert_serves(served.client, None, new, *now)


def test_a_sole_model_brings_one_too_and_can_be_rolled_back(data, first, log):
    pack_sage(first, data)
    with ServedBundle(first, **log.flags) as served:
        new = pack_candidate(first, *aged(served), **AGE)
        served.client.update(new_node(300))
        served.client.reload()
        assert_serves(served.client, None, new, *graph_now(served))
        old = pack_sage(first, data)
        served.client.reload()
        served.client.update(new_node(301))
        assert ages(served, [7, 300, 301]) == [7, -1, -1]
        assert_serves(served.client, None, old, *graph_now(served))


def test_a_replica_gets_the_values_from_the_log(data, first, second, database, tmp_path):
    pack_sage(first, data)
    with ServedBundle(first, database=database, state_dir=tmp_path / "a") as plain:
        new = pack_candidate(second, *aged(plain), **AGE)
        plain.client.update(new_node(300))
        flags = {"models": {"v2": second}, "database": database}
        with ServedBundle(first, **flags) as one, ServedBundle(first, **flags) as other:
            version = plain.client.update(new_node(301).add_edges([301], [7]))
            assert version == 3  # Only the first of those replicas has logged the attribute.
            assert ages(plain, [7, 300, 301]) == [7, -1, -1]
            for replica in (one, other):
                assert_serves(replica.client, "v2", new, *graph_now(plain), min_version=version)


def test_another_server_can_follow_the_changes(data, first, second, tmp_path, monkeypatch):
    monkeypatch.setattr("gnnserve.live.new_attributes._CHANGE_BYTES", 1000)
    pack_sage(first, data)
    data.age, data.edge_trust = torch.arange(120), torch.rand(data.num_edges)
    data.scale = torch.tensor(2.0)
    new = pack_candidate(second, data, of_edges=["edge_trust"], of_graph=["scale"], **AGE)
    with (
        ServedBundle(first, models={"v2": second}, state_dir=tmp_path / "a") as served,
        ServedBundle(first, state_dir=tmp_path / "b") as follower,
    ):
        assert_serves(served.client, "v2", new, data)
        changes = list(served.client.changes(follow=False))
        assert len(changes) > 10  # Each large attribute takes several.
        for version, change in changes:
            assert follower.client.update(change) == version
        copied, _ = graph_now(follower)
        for name in ("age", "edge_trust", "scale"):
            assert torch.equal(copied[name], data[name])
        served.client.update(Change().set_graph(scale=3))
        assert_serves(served.client, "v2", new, data.update({"scale": 3}))


def test_parallel_edges_keep_their_own_values_as_older_ones_expire(data, first, second, state):
    pack_sage(first, data, keep=["edge_weight"])
    shutil.copytree(first, second)
    with ServedBundle(first, models={"v2": second}, state_dir=state, compact_after=1) as served:
        client = served.client
        client.update(Change().add_edges([119] * 3, [119] * 3, edge_weight=[0.01, 5, 6]))
        then, ids = graph_now(served)
        then.edge_trust = 10 * then.edge_weight
        client.update(Change().remove_edges_before("edge_weight", 0.05))
        client.update(Change().add_edges([119], [119], edge_weight=7.0))
        trust = {"of_edges": ["edge_trust"], "defaults": {"edge_trust": 1}}
        pack_candidate(second, then, ids, **trust)
        with pytest.raises(InvalidRequestError, match=r"told apart .* keep=\['edge_weight'\]"):
            client.reload(model="v2")
        pack_candidate(second, then, ids, keep=["edge_weight"], **trust)
        client.reload(model="v2")
        assert [edge.attributes["edge_trust"] for edge in client.get_edges(119)] == [50, 60, 1]
        client.update(Change().remove_edges_before("edge_trust", 55))
        assert len(client.get_edges(119)) == 1


def test_newer_nodes_need_a_default(data, first, state):
    pack_sage(first, data)
    with ServedBundle(first, state_dir=state) as served:
        pack_candidate(first, *aged(served), of_nodes=["age"])
        served.client.update(new_node(300))
        with pytest.raises(InvalidRequestError, match=r'the 1 nodes .* defaults=\{"age"'):
            served.client.reload()
        assert served.client.describe().graph_version == 1
        served.client.update(Change().remove_nodes([300]))
        served.client.reload()
        with pytest.raises(InvalidRequestError, match="lacks age"):
            served.client.update(new_node(300))


def test_other_values_for_an_attribute_that_was_added_are_refused(data, first, state):
    pack_sage(first, data)
    with ServedBundle(first, state_dir=state) as served:
        then, ids = aged(served)
        pack_candidate(first, then, ids, **AGE)
        served.client.reload()
        retrained = pack_candidate(first, then, ids, seed=1, **AGE)
        served.client.reload()
        pack_candidate(first, then.clone().update({"age": then.age + 1}), ids, **AGE)
        with pytest.raises(InvalidRequestError, match="age, which the graph has been given"):
            served.client.reload()
        assert_serves(served.client, None, retrained, then)


def test_a_read_only_server_takes_them_from_the_bundle(data, first, second):
    old = pack_sage(first, data)
    data.age = torch.arange(120)
    new = pack_candidate(second, data, **AGE)
    with ServedBundle(first, models={"v2": second}, answer_cache=False) as served:
        assert_serves(served.client, "v2", new, data)
        data.edge_trust = torch.rand(data.num_edges)
        new = pack_candidate(second, data, of_edges=["edge_trust"], **AGE)
        served.client.reload(model="v2")
        assert_serves(served.client, "v2", new, data)
        assert_serves(served.client, "default", old, data)


def test_an_erasure_reaches_the_logged_values_and_every_models_layers(data, first, second, state):
    pack_sage(first, data)
    data.age = torch.arange(120).float().index_fill(0, torch.tensor(7), 123456.789)
    pack_candidate(second, data, **AGE)
    with ServedBundle(first, models={"v2": second}, state_dir=state) as served:
        assert (state / "layers-v2").exists()
        assert {str(first), str(second)} <= set(served.client.erase([7]))
    assert not (state / "layers-v2").exists()
    for path in filter(lambda path: path.is_file(), state.rglob("*")):
        assert np.float32(123456.789).tobytes() not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("defaults", "message"),
    [({"y": 0}, "stores only"), ({"x": [1, 2]}, r"row of shape \[6\]"), ({"x": "a"}, "a number")],
)
def test_a_bad_default_is_not_packed(data, first, defaults, message):
    with pytest.raises(gnnserve.DataError, match=message):
        pack_sage(first, data, defaults=defaults)
