"""Snapshots, and the loop of snapshot, retrain, pack and reload."""

import gc
import signal
import weakref
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import DirGNNConv, GCNConv, GraphSAGE, LightGCN, SAGEConv

import gnnserve
from gnnserve_client import Change, Client, InvalidRequestError
from tests import typed
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.live.logs import Log, compacted
from tests.live.mirror import KINDS, Mirror
from tests.servers import Command, Served, ServedBundle
from tests.waiting import rounds, wait_until
from tests.zoo import HIDDEN, NODES, OUT, ZOO, OnMatrix, Stack

ARGS = {"in_channels": FEATURES, "hidden_channels": 8, "num_layers": 2, "out_channels": 3}
X = np.ones((1, FEATURES), np.float32)


def repack(bundle, data, ids=None, **options):
    args = ARGS | {"in_channels": data.num_features}
    model = GraphSAGE(**args)
    gnnserve.pack(bundle, model=model, data=data, ids=ids, build=GraphSAGE, args=args, **options)
    return model


def both_ways():
    return Stack(DirGNNConv(SAGEConv(FEATURES, HIDDEN)), DirGNNConv(SAGEConv(HIDDEN, OUT)))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("fanout", [None, "3,2"])
def test_a_snapshot_gives_the_same_answers_sampled_ones_too(fanout, state):
    (model, data), ids = ZOO["both-directions"].make(), [f"n{row}" for row in range(NODES)]
    mirror, rng = Mirror(data, ids), np.random.default_rng(0)
    with Served(model, data, ids=ids, build=both_ways, fanout=fanout, state_dir=state) as served:
        first = Path(served.client.snapshot())  # before any request
        for _ in range(3):
            served.client.update(mirror.random_change(rng, KINDS * 4))
        ids = served.client.ids()
        live, path = served.client.predict(ids), Path(served.client.snapshot())
    assert path.parent == first.parent == state / "snapshots"
    with ServedBundle(path, fanout=fanout) as served:
        again = served.client.predict(ids)
    assert_exact(again.outputs, live.outputs)
    assert (again.graph_version, again.model_version) == (3, live.model_version)

    loaded, loaded_ids = gnnserve.load_graph(path)
    assert loaded_ids == ids == list(mirror.nodes["node"])
    assert torch.equal(loaded.x, mirror.data().x)
    assert torch.equal(loaded.edge_index, mirror.data().edge_index)
    assert torch.equal(gnnserve.load_graph(first)[0].edge_index, data.edge_index)


def test_a_model_in_memory_has_no_snapshot_without_build_and_no_reload(sage, state):
    with Served(*sage[:2], state_dir=state) as served:
        with pytest.raises(InvalidRequestError, match="no build="):
            served.client.snapshot()
        with pytest.raises(InvalidRequestError, match="did not start from a bundle"):
            served.client.reload()
        with Client([served.address] * 2) as either, pytest.raises(InvalidRequestError):
            either.reload()


def on_matrix():
    return OnMatrix(GCNConv(FEATURES, HIDDEN), GCNConv(HIDDEN, OUT))


def in_sequence():
    return Stack(SAGEConv(FEATURES, OUT, aggr="lstm"))


class Amounts(Stack):
    def forward(self, x, edge_index, amount):
        return self.run(x, edge_index, amount)


def by_amount():
    return Amounts(GCNConv(FEATURES, OUT))


def awkward_cases():
    edge = Change().add_edges([399, 5, 5], [0, 0, 0])
    yield on_matrix(), ZOO["gcn-on-matrix"].make()[1], on_matrix, edge
    yield in_sequence(), ZOO["lstm-aggregation"].make()[1], in_sequence, edge
    shop = Change().add_nodes([8], node_type="shop", node_id=[3])
    yield *typed.TYPED["tables"].make()[:2], typed.Tables, shop
    data = Data(
        x=torch.rand(9, FEATURES), edge_index=torch.randint(9, (2, 8)), amount=torch.rand(8)
    )
    yield by_amount(), data, by_amount, Change().add_edges([1], [2], amount=1)


@pytest.mark.slow
@pytest.mark.parametrize("case", range(4), ids=["matrix", "sorted", "featureless", "equal-counts"])
def test_what_load_graph_gives_packs_into_a_bundle_that_belongs(case, tmp_path, state):
    model, data, build, change = next(islice(awkward_cases(), case, None))
    bundle = gnnserve.pack(tmp_path / "bundle", model=model, data=data, build=build)
    with ServedBundle(bundle, state_dir=state) as served:
        served.client.update(change)
        data, ids = gnnserve.load_graph(served.client.snapshot())
        gnnserve.pack(bundle, model=model, data=data, ids=ids, build=build)
        served.client.reload()
        assert served.metric("gnnserve_uncompacted_changes") == 0  # so replay began there


@pytest.mark.slow
def test_table_rows_follow_ids_through_compaction_reload_and_restart(tmp_path, state):
    def pack(data, ids):
        args = {"num_nodes": data.num_nodes, "embedding_dim": 4, "num_layers": 2}
        options = {"build": LightGCN, "args": args, "method": "get_embedding", "ids": ids}
        gnnserve.pack(bundle, model=(model := LightGCN(**args)), data=data, **options)
        return dict(zip(ids, model.embedding.weight.detach(), strict=True))

    def remove_and_check():
        served.client.update(mirror.random_change(rng, ["remove_nodes", "add_edges"]))
        model = LightGCN(len(mirror.nodes["node"]), 4, 2)
        model.embedding.weight.data = torch.stack([table[id] for id in mirror.nodes["node"]])
        z = model.get_embedding(mirror.data().edge_index).detach()
        mirror.assert_served(served.client, {"node": z})

    data, bundle, rng = directed_graph(), tmp_path / "bundle", np.random.default_rng(0)
    table, mirror = pack(data, range(NODES)), Mirror(data)
    with ServedBundle(bundle, state_dir=state, compact_after=1) as served:
        remove_and_check()
        loaded = gnnserve.load_graph(served.client.snapshot())
        remove_and_check()
        wait_until(lambda: not served.metric("gnnserve_uncompacted_changes"))
        remove_and_check()
        table = pack(*loaded)
        served.client.reload()
        remove_and_check()
    with ServedBundle(bundle, state_dir=state) as served:
        remove_and_check()


@pytest.mark.slow
def test_frequent_reloads_do_not_keep_the_log_from_being_trimmed(bundle, state):
    with ServedBundle(bundle, state_dir=state, compact_after=2) as served:
        served.client.update(Change().add_nodes([400], X))
        repack(bundle, *gnnserve.load_graph(served.client.snapshot()))
        served.client.reload()
        served.client.update(Change().add_nodes([401], X))
        wait_until(lambda: served.metric("gnnserve_chores_total", chore="compact", result="ok"))
    with ServedBundle(bundle, state_dir=state) as served:
        assert served.client.ids()[-2:] == [400, 401]


def damage(bundle, data):
    next(bundle.rglob("*.safetensors")).write_bytes(b"")


def widen(bundle, data):
    repack(bundle, data.clone().update({"x": data.x.repeat(1, 2)}))


def rename(bundle, data):
    repack(bundle, data, list(map(str, range(NODES))))


def add_a_transform(bundle, data):
    repack(bundle, data, transform="torch:tanh")


def swap_the_graph(bundle, data):
    repack(bundle, directed_graph(seed=1))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (damage, "is damaged"),
        (widen, r"another schema: the attributes of 'node' are \['x float\[12\]'\]"),
        (rename, "another schema: the ids"),
        (add_a_transform, "another transform"),
        (swap_the_graph, "does not belong to the log"),
    ],
)
def test_a_bundle_that_does_not_fit_leaves_the_old_model_serving(
    sage, bundle, state, spoil, message
):
    with ServedBundle(bundle, state_dir=state) as served:
        spoil(bundle, sage[1])
        with pytest.raises(InvalidRequestError, match=f"old model is still serving.*{message}"):
            served.client.reload()
        served.client.update(Change().add_nodes([400], X))
        assert_exact(served.predict(range(NODES)), sage[2])
        assert served.metric("gnnserve_chores_total", chore="reload", result="failed") == 1


def test_the_same_transform_in_another_script_is_the_same(sage, bundle, tmp_path):
    def pack_with(name, text, function="scale"):
        (tmp_path / name).write_text(text)
        repack(bundle, sage[1], transform=f"{tmp_path / name}:{function}")

    pack_with("train.py", "FACTOR = 2\ndef scale(x):\n    return x * FACTOR\n")
    with ServedBundle(bundle) as served:
        pack_with("again.py", "FACTOR = 2\nOTHER = 1\ndef f(x):  # a\n 'b'\n return x*FACTOR", "f")
        served.client.reload()
        pack_with("third.py", "FACTOR = 3\ndef scale(x):\n    return x * FACTOR\n")
        with pytest.raises(InvalidRequestError, match="another transform"):
            served.client.reload()


def test_a_restart_holds_to_the_transform_too_and_a_snapshot_gives_it_back(sage, bundle, state):
    repack(bundle, sage[1], transform=lambda x: x * 3)
    with ServedBundle(bundle, state_dir=state) as served:
        served.client.update(Change().set_features([399], X))
        data, ids = gnnserve.load_graph(snapshot := served.client.snapshot())
    repack(bundle, data, ids)
    with pytest.raises(gnnserve.StateError, match=r"it has none.*load_transform"):
        ServedBundle(bundle, state_dir=state)
    model = repack(bundle, data, ids, transform=gnnserve.load_transform(snapshot))
    with ServedBundle(bundle, state_dir=state) as served:
        outputs = served.predict([399], assuming=Change().set_features([399], X))
    assert_exact(outputs, oracle(model, data.x, data.edge_index)[399:])


@pytest.mark.slow
def test_a_read_only_server_takes_the_new_graph_under_a_new_version(bundle, device):
    data = directed_graph(300, seed=1)
    with ServedBundle(bundle, device=device) as served:
        assert served.client.predict([0]).labels[0] in "abc"
        model = repack(bundle, data, classes=list("xyz"))
        for _ in range(2):
            version = served.client.reload()
            answer = served.client.predict(served.client.ids())
            assert (answer.model_version, answer.graph_version) == (version, 1)
        assert_exact(answer.outputs, oracle(model, data.x, data.edge_index))
        assert answer.labels[0] in "xyz"
        assert served.metric("gnnserve_model_info", version=version) == 1
        assert served.metric("gnnserve_model_info") == 1


def test_a_replaced_model_gives_back_its_memory_without_a_collection(bundle, state):
    """The command freezes the collector, so a cycle would keep the first model for good."""
    gc.disable()
    try:
        with ServedBundle(bundle, state_dir=state) as served:
            served.client.update(Change().set_features([1], X))
            served.predict(range(NODES), assuming=Change().set_features([2], X))
            model = served.server._tasks.runtime.model
            kept = [model.caches["node"], model.plan.state, model.servable.bound.model.module]
            held = [weakref.ref(each) for each in kept]
            del model, kept
            served.client.reload()
            wait_until(lambda: not any(each() for each in held))
    finally:
        gc.enable()


@pytest.mark.slow
def test_sighup_reloads_with_no_failed_call(sage, bundle, state):
    with Command("serve", bundle, "--state-dir", state) as served:
        client = Client(served.address, retries=0)
        client.update(Change().remove_nodes([399]))
        data, ids = gnnserve.load_graph(client.snapshot())
        model, old = repack(bundle, data, ids), client.describe().model_version
        served.process.send_signal(signal.SIGHUP)
        for _ in rounds():
            if (answer := client.predict(ids)).model_version != old:
                break
            assert_exact(answer.outputs, sage[2][:399])
        assert_exact(answer.outputs, oracle(model, data.x, data.edge_index))
        served.process.terminate()
        assert served.exit_code() == 0


def test_a_model_in_memory_is_held_to_the_transform_too(sage, bundle, state):
    repack(bundle, sage[1], transform=lambda x: x * 3)
    with ServedBundle(bundle, state_dir=state) as served:
        served.client.update(Change().set_features([399], X))
    for transform in (None, lambda x: x * 4):
        with pytest.raises(gnnserve.StateError, match="another transform"):
            Served(*sage[:2], build=GraphSAGE, args=ARGS, transform=transform, state_dir=state)


@pytest.mark.slow
@pytest.mark.parametrize("moved", [False, True])
def test_a_model_that_is_tied_to_its_edges_takes_a_checkpoint_only_with_those(sage, state, moved):
    class Frozen(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = sage[0]
            self.register_buffer("edges", sage[1].edge_index)

        def forward(self, x, edge_index):
            return self.inner(x, self.edges)

    change = Change().add_edges([1], [2]) if moved else Change().set_features([0], sage[1].x[:1])
    with Served(*sage[:2], state_dir=state, compact_after=1) as served:
        served.client.update(change)
        compacted(served)
        wait_until(lambda: not Log(state).execute("SELECT * FROM {changes}"))
    refusal = pytest.raises(gnnserve.ModelError, match="nodes or edges have changed")
    with refusal if moved else nullcontext(), Served(Frozen(), sage[1], state_dir=state) as served:
        assert_exact(served.predict(range(NODES)), sage[2])
