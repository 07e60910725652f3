"""The state folder: who may use it, and what happens when it fails."""

import errno
import os
import resource
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch_geometric.nn import GraphSAGE

import gnnserve
from gnnserve_client import Change, Client, UnavailableError
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.live.logs import compacted, new_node
from tests.servers import Command, Served, ServedBundle
from tests.waiting import wait_until


def test_a_second_server_is_refused_until_the_first_has_gone(bundle, state):
    with (
        ServedBundle(bundle, state_dir=state),
        pytest.raises(gnnserve.ConfigError, match="another"),
    ):
        ServedBundle(bundle, state_dir=state)
    ServedBundle(bundle, state_dir=state).close()


def test_another_graph_may_have_the_folder_until_the_log_has_a_change(sage, state):
    Served(GraphSAGE(FEATURES, 4, 1), directed_graph(seed=1), state_dir=state).close()
    with Served(*sage[:2], state_dir=state) as served:
        assert served.client.update(new_node(500)) == 1


def overwrite_the_log(state):
    (state / "log.sqlite").write_bytes(b"nonsense" * 999)


def lose_the_log(state):
    (state / "log.sqlite").unlink()


def lose_the_checkpoint(state):
    shutil.rmtree(state / "graph")


def cut_the_checkpoint(state):
    next((state / "graph").rglob("*.npy")).write_bytes(b"")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (overwrite_the_log, "not a database"),
        (lose_the_log, "its log is lost"),
        (lose_the_checkpoint, "needs the graph at version 3"),
        (cut_the_checkpoint, "is damaged"),
    ],
)
def test_a_harmed_state_folder_is_refused_and_a_snapshot_gets_past_it(bundle, state, harm, message):
    with ServedBundle(bundle, state_dir=state, compact_after=3) as served:
        for id in range(500, 505):
            if served.client.update(new_node(id)) == 3:
                compacted(served)
            if id == 503:
                snapshot = served.client.snapshot()
    harm(state)
    with pytest.raises(gnnserve.GnnServeError, match=message):
        ServedBundle(bundle, state_dir=state)
    if "checkpoint" in harm.__name__:
        with ServedBundle(Path(snapshot), state_dir=state) as served:
            assert served.client.ids()[-5:] == list(range(500, 505))


@pytest.mark.slow
def test_a_full_disk_fails_writes_and_snapshots_while_reads_go_on(sage, bundle, state):
    """A limit on file size fails the same system calls as a full disk does."""
    with Command("serve", bundle, "--state-dir", state) as served:
        client, pid = Client(served.address, retries=0), served.process.pid
        client.update(new_node(500))
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1024, resource.RLIM_INFINITY))
        for write in (lambda: client.update(new_node(501), "again"), client.snapshot):
            with pytest.raises(UnavailableError) as caught:
                write()
            assert caught.value.reason == "STORAGE_FAILED"
        assert client.predict([500, 501], missing="nan").found.tolist() == [True, False]
        assert_exact(served.predict(range(400)), sage[2])

        resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert client.update(new_node(501), "again") == 2
        assert not list((state / "snapshots").iterdir())
    with ServedBundle(bundle, state_dir=state) as served:
        assert served.client.ids()[-2:] == [500, 501]


def test_a_compaction_that_fails_is_tried_again_and_stops_nothing(bundle, state, monkeypatch):
    monkeypatch.setattr("gnnserve.live.background._COMPACTION_RETRY_SECONDS", 0.01)
    with ServedBundle(bundle, state_dir=state, compact_after=1) as served:
        (state / "graph").write_text("in the way")
        served.client.update(new_node(500))
        wait_until(lambda: served.metric("gnnserve_chores_total", result="failed"))
        assert served.client.update(new_node(501)) == 2
        (state / "graph").unlink()
        compacted(served)
    with ServedBundle(bundle, state_dir=state) as served:
        assert served.client.ids()[-2:] == [500, 501]


@pytest.fixture
def disk(monkeypatch):
    """Set `disk.full`, and no mapped file can be made. The log has room of its own."""
    disk, allocate = SimpleNamespace(full=False), os.posix_fallocate

    def allocate_if_room(*arguments):
        if disk.full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allocate(*arguments)

    monkeypatch.setattr(os, "posix_fallocate", allocate_if_room)
    return disk


def many_new_nodes():
    return Change().add_nodes(range(1000, 3000), np.ones((2000, FEATURES)))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("memory", ["1", "5KiB", "18KiB"])  # Each maps one array fewer.
def test_a_change_that_mapped_arrays_have_no_room_for_is_not_committed(
    sage, bundle, log, disk, memory
):
    with ServedBundle(bundle, memory=memory, **log.flags) as served:
        disk.full = True
        with pytest.raises(UnavailableError, match=r"was not stored.*No space left") as caught:
            served.enter_context(Client(served.address, retries=0)).update(many_new_nodes(), "many")
        assert caught.value.reason == "STORAGE_FAILED"
        assert log.execute("SELECT * FROM {changes}") == []
        assert served.client.update(new_node(500)) == 1  # This one fits in the spare rows.
        assert_exact(served.predict(range(400)), sage[2])

        disk.full = False
        assert served.client.update(many_new_nodes(), "many") == 2
        lone = oracle(sage[0], torch.ones(1, FEATURES), torch.empty(2, 0, dtype=torch.int64))
        assert_exact(served.predict([*range(400), 2999]), np.concatenate([sage[2], lone]))


@pytest.mark.slow
def test_a_replica_with_no_room_for_anothers_change_stays_behind_and_serves(
    sage, bundle, database, disk, caplog
):
    with (
        ServedBundle(bundle, database=database) as roomy,
        ServedBundle(bundle, database=database, memory=1, client={"retries": 0}) as cramped,
    ):
        disk.full = True
        assert roomy.client.update(many_new_nodes()) == 1
        wait_until(lambda: "cannot follow the log" in caplog.text)
        with pytest.raises(UnavailableError, match="No space left"):
            cramped.client.update(new_node(500))
        assert_exact(cramped.predict(range(400)), sage[2])
        disk.full = False
        wait_until(lambda: cramped.metric("gnnserve_graph_version") == 1)
        assert_exact(cramped.predict([2999]), roomy.predict([2999]))
