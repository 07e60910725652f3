"""What a replica needs to start, and how the log is trimmed."""

import shutil
from pathlib import Path

import pytest
from torch_geometric.nn import GCN

import gnnserve
from gnnserve_client import InvalidRequestError, UnavailableError
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.live.logs import compacted, new_node
from tests.postgres import execute
from tests.servers import Served, ServedBundle, cli


def grow(served, ids):
    for id in ids:
        served.client.update(new_node(id).add_edges([id], [0]))


def test_a_replica_has_caught_up_by_the_time_that_it_is_ready(deaf, replica, tmp_path):
    grow(first := replica(state_dir=tmp_path), range(500, 503))
    snapshot = Path(first.client.snapshot())
    grow(first, range(503, 505))
    for late, replayed in ((replica(), 5), (replica(snapshot), 2)):
        assert late.client.describe().graph_version == 5
        assert late.metric("gnnserve_uncompacted_changes") == replayed
        assert_exact(late.predict([0, 504]), first.predict([0, 504]))


@pytest.mark.slow
def test_a_new_model_joins_beside_the_old_one(replica, tmp_path):
    grow(old := replica(state_dir=tmp_path / "state"), [500])
    data, ids = gnnserve.load_graph(old.client.snapshot())
    model = GCN(**(args := {"in_channels": FEATURES, "hidden_channels": 4, "num_layers": 2}))
    bundle = gnnserve.pack(tmp_path / "new", model=model, data=data, ids=ids, build=GCN, args=args)
    grow(old, [501])
    grow(new := replica(bundle), [502])
    assert old.client.predict([502], min_version=3).graph_version == 3
    data, ids = gnnserve.load_graph(old.client.snapshot())
    assert_exact(new.predict(ids), oracle(model, data.x, data.edge_index))


@pytest.mark.slow
def test_replicas_that_start_together_on_an_empty_database_share_one_log(replica, pool):
    replicas = [*pool.map(lambda _: replica(), range(3))]
    assert [each.client.update(new_node(500 + at)) for at, each in enumerate(replicas)] == [1, 2, 3]


def test_the_first_replica_binds_the_log_to_its_graph(sage, replica, database):
    replica()
    with pytest.raises(gnnserve.StateError, match=r"does not belong.*another --database"):
        Served(sage[0], directed_graph(seed=1), database=database)


@pytest.mark.slow
def test_a_trimmed_log_refuses_an_older_graph_and_says_what_it_needs(
    deaf, replica, database, tmp_path
):
    def trim(version):
        return cli("trim", version, "--database", database)

    assert "has no log" in trim(1).stderr
    first, behind = replica(state_dir=tmp_path / "a"), replica()
    own = replica(state_dir=tmp_path / "b", compact_after=1)
    grow(first, range(500, 502))
    grow(own, [502])
    compacted(own)
    own.close()
    snapshot = Path(first.client.update(new_node(503)) and first.client.snapshot())
    grow(first, [504])

    assert "the newest snapshot is of version 4" in trim(5).stderr
    assert "holds 2 changes, up to version 5" in trim(3).stdout
    assert execute(database, "SELECT min(version) FROM gnnserve_changes") == [(4,)]
    needs = r"at version 0.*trimmed to 3\. Serve a snapshot.*the newest is 4"
    with pytest.raises(gnnserve.StateError, match=needs):
        replica()
    for able in (replica(snapshot), replica(state_dir=tmp_path / "b")):  # which has a checkpoint
        assert able.client.ids()[-5:] == list(range(500, 505))

    with pytest.raises(UnavailableError):
        behind.client.predict([0], min_version=5)
    with pytest.raises(gnnserve.GnnServeError, match=f"cannot go on.*{needs}"):
        behind.server.wait()


@pytest.mark.slow
def test_a_lone_server_becomes_replicas_through_a_snapshot(sage_bundle, replica, tmp_path):
    with ServedBundle(sage_bundle, state_dir=tmp_path / "state") as lone:
        grow(lone, [500, 501])
        snapshot = shutil.copytree(lone.client.snapshot(), tmp_path / "snapshot")
    with pytest.raises(gnnserve.StateError, match="which --database would leave behind"):
        replica(state_dir=tmp_path / "state")
    assert replica(snapshot).client.update(new_node(502)) == 3
    assert replica(snapshot).client.ids()[-3:] == [500, 501, 502]


def test_a_snapshot_needs_a_state_folder(replica):
    with pytest.raises(InvalidRequestError, match="needs --state-dir"):
        replica().client.snapshot()
