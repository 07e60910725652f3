"""An erased node leaves no byte behind."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.nn import GraphSAGE

import gnnserve
from gnnserve.errors import StateError
from gnnserve.storage.logs.sqlite import SqliteLog
from gnnserve_client import Change, InvalidRequestError, UnavailableError
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.live.logs import Log, compacted
from tests.live.mirror import Mirror
from tests.postgres import execute
from tests.servers import ServedBundle
from tests.waiting import wait_until

ARGS = {"in_channels": FEATURES, "hidden_channels": 8, "num_layers": 2}
SPELLINGS = {"integer": lambda n: 0x5EC2E7_0000_0000 + 977 * n, "text": "person-{}-@".format}


def as_bytes(id):
    return id.encode() if isinstance(id, str) else np.int64(id).tobytes()


def files_of(log):
    """Return the contents of every file that a server or its log's tables have, by name."""
    files = {path: path.read_bytes() for path in log.state.rglob("*") if path.is_file()}
    if log.database:
        execute(log.database, "CHECKPOINT")
        tables = "SELECT oid, reltoastrelid FROM pg_class WHERE relname ~ '^gnnserve_'"
        for oid in filter(None, np.ravel(execute(log.database, tables)).tolist()):
            query = "SELECT pg_read_binary_file(pg_relation_filepath(%s::oid))"
            [[files[oid]]] = execute(log.database, query, oid)
    return files


class Case:
    """One node of the bundle and one new node have been through every kind of step."""

    def __init__(self, folder, spell):
        torch.manual_seed(0)
        self.model, data = GraphSAGE(**ARGS).eval(), directed_graph(20, 60)
        self.ids = [spell(number) for number in range(21)]
        options = {"build": GraphSAGE, "args": ARGS, "ids": self.ids[:20]}
        self.bundle = gnnserve.pack(folder / "b", model=self.model, data=data, **options)
        self.erased = packed, new = self.ids[0], self.ids[20]
        rows = torch.randn(4, FEATURES)
        self.secrets = [*map(as_bytes, self.erased)]
        self.secrets += [row.numpy().tobytes() for row in (data.x[0], *rows[:3])]
        other, another = self.ids[1:3]
        self.changes = [
            Change().add_nodes([new], rows[:1]),
            Change().set_features([packed, other, new], rows[[1, 3, 2]]),
            Change().add_edges([new, other, packed], [other, another, new], True, keys=[1, 2, 3]),
            Change().remove_edges_by_key([1]).remove_edges([new], [packed]),
        ]
        self.left = Mirror(data, self.ids[:20])
        self.left.nodes["node"][other] = {"x": rows[3]}
        del self.left.nodes["node"][packed]
        [(of, edges)] = self.left.edges.items()
        edges += [(other, another, {}), (another, other, {})]
        self.left.edges[of] = [edge for edge in edges if packed not in edge[:2]]

    def holders(self, log):
        files = files_of(log).items()
        return {name for name, data in files if any(secret in data for secret in self.secrets)}

    def assert_served(self, served):
        data, ids = self.left.data(), list(self.left.nodes["node"])
        assert served.client.ids() == ids
        assert_exact(served.predict(ids), oracle(self.model, data.x, data.edge_index))


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path, SPELLINGS["text"])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("compact_after", [3, 1000])
@pytest.mark.parametrize("kind", SPELLINGS)
def test_no_file_holds_an_erased_node(kind, compact_after, log, tmp_path):
    case = Case(tmp_path, SPELLINGS[kind])
    with ServedBundle(case.bundle, compact_after=compact_after, **log.flags) as served:
        for change in case.changes:
            served.client.update(change)
        if compact_after == 3:
            compacted(served)
        older = Path(served.client.snapshot())
        assert (log.state / "layers").exists()
        assert len({name for name in case.holders(log) if str(older) not in str(name)}) > 0

        assert served.client.erase(case.erased) == [str(case.bundle), str(older)]
        served.client.snapshot()
        assert not (log.state / "layers").exists()
        assert all(str(older) in str(name) for name in case.holders(log))
        case.assert_served(served)
    with ServedBundle(case.bundle, **log.flags) as served:
        case.assert_served(served)
        assert all(str(older) in str(name) for name in case.holders(log))


def test_a_node_that_was_removed_earlier_can_be_erased_and_can_come_back(case, log, connect):
    with ServedBundle(case.bundle, **log.flags) as served:
        for change in (*case.changes, Change().remove_nodes(case.erased)):
            served.client.update(change)
        connect(served.address).erase(case.erased)
        assert not case.holders(log)
        served.client.update(Change().add_nodes(case.erased[:1], [[0] * FEATURES]))
        served.client.erase(["nobody"])
    with ServedBundle(case.bundle, **log.flags) as served:
        assert served.client.ids()[-1] == case.erased[0]


def test_a_later_snapshot_has_no_row_of_a_removed_node(case, log):
    with ServedBundle(case.bundle, **log.flags) as served:
        served.client.update(Change().remove_nodes(case.erased[:1]))
        snapshot = served.client.snapshot()
    assert not any(snapshot in str(name) for name in case.holders(log))


@pytest.mark.slow
def test_other_replicas_clean_their_folders_and_new_ones_can_still_start(case, replica, tmp_path):
    folder = Log(tmp_path / "other")
    first = replica(case.bundle)
    other = replica(case.bundle, state_dir=folder.state, compact_after=2)
    for change in case.changes:
        first.client.update(change)
    wait_until(lambda: other.metric("gnnserve_graph_version") == 4)
    wait_until(lambda: other.metric("gnnserve_uncompacted_changes") < 2)
    assert (folder.state / "graph").exists()
    first.client.erase(case.erased)
    wait_until(lambda: other.metric("gnnserve_graph_version") == 5)
    wait_until(lambda: not other.metric("gnnserve_uncompacted_changes"))
    assert not case.holders(folder)
    for each in (first, other, replica(case.bundle)):
        case.assert_served(each)
    assert other.client.update(Change().remove_edges_by_key([2])) == 6


@pytest.mark.slow_after_first
@pytest.mark.parametrize("num_followed", [0, 2])
def test_a_follower_of_the_log_erases_too(case, log, tmp_path, num_followed):
    folder = Log(tmp_path / "follower")
    with (
        ServedBundle(case.bundle, **log.flags) as leader,
        ServedBundle(case.bundle, state_dir=folder.state) as follower,
    ):
        for change in case.changes[:num_followed]:
            leader.client.update(change)
        for _, change in leader.client.changes(follow=False):
            follower.client.update(change)
        for change in case.changes[num_followed:]:
            leader.client.update(change)
        leader.client.erase(case.erased)
        for _, change in leader.client.changes(num_followed, follow=False):
            follower.client.update(change)
        case.assert_served(follower)
        assert not case.holders(log) | case.holders(folder)


def test_a_restart_finishes_an_erasure_that_failed(case, state, monkeypatch):
    def fail(*_):
        raise gnnserve.StateError("the disk is full")

    folder = Log(state)
    with ServedBundle(case.bundle, state_dir=state) as served, monkeypatch.context() as patch:
        patch.setattr("gnnserve.storage.logs.log.Log.rewrite", fail)
        for change in case.changes:
            served.client.update(change)
        with pytest.raises(UnavailableError, match="removed, and not yet erased"):
            served.client.erase(case.erased)
        assert case.holders(folder)
    with ServedBundle(case.bundle, state_dir=state) as served:
        compacted(served)
        assert not case.holders(folder)
        case.assert_served(served)


def test_a_faulty_erasure_is_refused(case, state):
    with ServedBundle(case.bundle, state_dir=state) as served:
        with pytest.raises(InvalidRequestError, match="has text ids"):
            served.client.erase([1])
        with pytest.raises(InvalidRequestError, match="would leave no node"):
            served.client.erase(case.ids)


def test_a_server_restarts_after_an_erasure_that_stopped_half_way(bundle, state, monkeypatch):
    rewrite, rewritten = SqliteLog.rewrite, []

    def only_once(log, version, steps):
        if rewritten:
            raise StateError("the disk is full")
        rewritten.append(rewrite(log, version, steps))

    with ServedBundle(bundle, state_dir=state, client={"retries": 0}) as served:
        served.client.update(Change().add_nodes([500], np.ones((1, FEATURES))))
        served.client.update(Change().add_edges([500], [1]))
        with monkeypatch.context() as patched, pytest.raises(UnavailableError):
            patched.setattr(SqliteLog, "rewrite", only_once)
            served.client.erase([500])
        served.server.stop()
    with ServedBundle(bundle, state_dir=state) as served:
        assert rewritten and 500 not in served.client.ids()


def test_a_server_restarts_although_an_erased_node_was_once_the_only_one(bundle, state):
    x = np.ones((1, FEATURES))
    with ServedBundle(bundle, state_dir=state) as served:
        assert not list(served.client.changes(follow=False))  # So the log is not trimmed.
        served.client.update(Change().add_nodes([500], x).remove_nodes(range(400)))
        served.client.update(Change().add_nodes([501], x))
        served.client.erase([500])
    with ServedBundle(bundle, state_dir=state) as served:
        assert served.client.ids() == [501]
