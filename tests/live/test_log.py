"""What the update log remembers and refuses, in SQLite and in PostgreSQL alike."""

from pathlib import Path

import numpy as np
import pytest
from torch_geometric.nn import GraphSAGE

import gnnserve
from gnnserve.errors import RequestError
from gnnserve.frontend.updates import UpdateCall
from gnnserve_client import Change, InvalidRequestError
from gnnserve_client.wire.reasons import Reason
from tests.graphs import FEATURES, assert_exact, directed_graph
from tests.live.logs import compacted, new_node
from tests.servers import Served, ServedBundle


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow_after_first
def test_a_restart_replays_only_what_came_after_the_checkpoint(bundle, log):
    packed = files_of(bundle)
    with ServedBundle(bundle, compact_after=5, **log.flags) as served:
        for id in range(500, 505):
            served.client.update(new_node(id).add_edges([id], [0]))
        compacted(served)
        served.client.update(Change().remove_nodes([502]))
        ids, outputs = served.client.ids(), served.predict(served.client.ids())
    # Only a log of the server's own is trimmed.
    assert log.execute("SELECT min(version) FROM {changes}") == [(1 if log.database else 6,)]
    with ServedBundle(bundle, **log.flags) as served:
        assert served.metric("gnnserve_uncompacted_changes") == 1
        assert (served.client.ids(), served.client.describe().graph_version) == (ids, 6)
        assert_exact(served.predict(ids), outputs)
    assert files_of(bundle) == packed


@pytest.mark.slow_after_first
def test_a_request_is_applied_once_whatever_is_compacted_for_24_hours(bundle, log, pool):
    with ServedBundle(bundle, compact_after=2, **log.flags) as served:
        client = served.client
        assert set(pool.map(lambda _: client.update(new_node(500), "first"), range(16))) == {1}
        assert client.update(new_node(501), "second") == 2
        compacted(served)
        with pytest.raises(InvalidRequestError, match="another change, which made version 1"):
            client.update(new_node(502), "first")
    for request_id, hours in (("first", 23.9), ("second", 24.1)):
        log.execute(
            f"UPDATE {{requests}} SET time = time - {hours * 3600} WHERE id = '{request_id}'"
        )
    with ServedBundle(bundle, **log.flags) as served:
        assert served.client.update(new_node(502)) == 3
        assert served.client.update(new_node(500), "first") == 1  # though it would not be valid
        with pytest.raises(InvalidRequestError, match="in the graph already"):
            served.client.update(new_node(501), "second")


@pytest.mark.slow
def test_the_sdks_own_retry_does_not_apply_twice(sage, log, monkeypatch):
    finish, lost = UpdateCall.finish, []

    async def lose_the_first_answer(self, response):
        await finish(self, response)
        if not lost:
            lost.append(response.graph_version)
            raise RequestError("lost on the way", Reason.NOT_SERVING)

    monkeypatch.setattr(UpdateCall, "finish", lose_the_first_answer)
    with Served(*sage[:2], **log.flags) as served:
        assert [served.client.update(Change().add_edges([1], [2]))] == lost == [1]
        [edges] = served.client.describe().edge_types.values()
    assert edges.num_edges == sage[1].num_edges + 1


@pytest.mark.slow_after_first
def test_another_graph_is_refused_whatever_the_model(sage, log):
    other = GraphSAGE(FEATURES, 4, 1), directed_graph(seed=1)
    with Served(*sage[:2], **log.flags) as served:
        served.client.update(new_node(500))
    flag = "--database" if log.database else "--state-dir"
    with pytest.raises(gnnserve.StateError, match=rf"does not belong.*load_graph.*another {flag}"):
        Served(*other, **log.flags)
    with Served(other[0], sage[1], **log.flags) as served:
        assert served.client.ids()[-1] == 500


@pytest.mark.slow
@pytest.mark.parametrize(
    "harm", ["UPDATE {changes} SET change = substr(change, 2)", "DELETE FROM {changes}"]
)
def test_a_damaged_change_is_refused_and_a_snapshot_gets_past_it(bundle, log, harm):
    with ServedBundle(bundle, **log.flags) as served:
        for id in range(500, 505):
            if served.client.update(new_node(id)) == 4:
                snapshot = served.client.snapshot()
    log.execute(f"{harm} WHERE version = 4")
    with pytest.raises(gnnserve.StateError, match="damaged at change 4"):
        ServedBundle(bundle, **log.flags)
    with ServedBundle(Path(snapshot), **log.flags) as served:
        assert served.client.ids()[-5:] == list(range(500, 505))


def test_a_log_of_a_newer_format_is_refused(bundle, log):
    ServedBundle(bundle, **log.flags).close()
    log.execute(
        "UPDATE {log} SET format_version = 99" if log.database else "PRAGMA user_version = 99"
    )
    with pytest.raises(gnnserve.StateError, match=r"format version 99.*Upgrade"):
        ServedBundle(bundle, **log.flags)


@pytest.mark.slow
def test_any_text_is_a_request_id_and_a_large_change_comes_back(bundle, log):
    ids = range(1000, 1000 + (6 << 20) // (4 * FEATURES))  # more than one read of the log takes
    large = Change().add_nodes(ids, np.ones((len(ids), FEATURES), np.float32))
    sent = {"\0'%s?{log}": new_node(500), "é" * 60: large, "last": new_node(501)}
    for _ in range(2):
        with ServedBundle(bundle, **log.flags) as served:
            assert [served.client.update(change, id) for id, change in sent.items()] == [1, 2, 3]
            assert served.client.predict([500, ids[-1], 501]).graph_version == 3


@pytest.mark.slow_after_first
@pytest.mark.parametrize("request_id", [None, "plain", "no header may hold \N{SNOWMAN}"])
def test_an_error_names_the_id_to_send_again_with_however_often(sage, request_id):
    named = []
    with Served(*sage[:2]) as served:
        for _ in range(3):
            with pytest.raises(InvalidRequestError, match="read-only") as caught:
                served.client.update(new_node(500), named[-1] if named else request_id)
            named.append(caught.value.request_id)
    assert named == [request_id or named[0]] * 3
