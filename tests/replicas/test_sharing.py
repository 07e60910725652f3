"""Replicas on one log: the order of their changes, and what a reader sees."""

import asyncio
import threading

import numpy as np
import pytest

from gnnserve_client import (
    AsyncClient,
    Change,
    Client,
    InvalidRequestError,
    Nodes,
    UnavailableError,
    UnknownNodeError,
)
from tests.graphs import assert_exact, oracle
from tests.live.logs import new_node
from tests.live.mirror import KINDS, Mirror
from tests.servers import Served
from tests.waiting import PATIENCE_SECONDS, wait_until


@pytest.mark.slow
def test_any_replica_takes_any_change_and_all_stay_exact(sage, replica):
    """Each compacts at other moments, so their rows differ while their ids agree."""
    replicas = [replica(compact_after=3), replica(compact_after=7), replica(plan="subgraph")]
    mirror, rng = Mirror(sage[1]), np.random.default_rng(0)
    for version in range(1, 41):
        writer, reader = (replicas[at].client for at in rng.permutation(3)[:2])
        assert writer.update(mirror.random_change(rng, rng.choice(KINDS, 3))) == version
        data = mirror.data()
        outputs = {"node": oracle(sage[0], data.x, data.edge_index)}
        mirror.assert_served(reader, outputs, rng, min_version=version)
    for each in replicas:
        wait_until(lambda each=each: each.metric("gnnserve_graph_version") == 40)  # unasked
        mirror.assert_served(each.client, outputs)
        assert each.metric("gnnserve_lag_changes") == 0


def test_a_replica_with_no_state_folder_leaves_the_callers_data_alone(sage, database):
    data = sage[1].clone()
    with Served(sage[0], data, database=database) as served:
        served.client.update(Change().set_features([0], data.x[:1] + 1))
    assert data.x.equal(sage[1].x)


@pytest.mark.slow
def test_a_large_change_reaches_the_others(deaf, replica):
    a, b = replica().client, replica().client
    ends = np.arange(400).repeat(1000)  # 6 MB
    changes = [new_node(500), Change().add_edges(ends, ends[::-1]), new_node(501)]
    assert [*map(a.update, changes), b.update(new_node(502))] == [1, 2, 3, 4]
    assert_exact(b.predict(range(400)).outputs, a.predict(range(400)).outputs)


def test_a_change_is_checked_against_the_version_that_it_follows(deaf, replica):
    a, b = replica().client, replica().client
    a.update(new_node(500).remove_nodes([7]))
    assert b.describe().graph_version == 0
    with pytest.raises(InvalidRequestError, match="in the graph already"):
        b.update(new_node(500))
    a.update(new_node(501).remove_nodes([8]))
    with pytest.raises(UnknownNodeError):
        b.update(Change().add_edges([8], [0]))
    a.update(new_node(502))
    assert b.update(Change().add_edges([502], [0])) == 4


@pytest.mark.slow
def test_of_racing_changes_one_wins_and_a_request_is_applied_once(replica, pool):
    clients = [replica().client for _ in range(3)]
    for turn, id in enumerate(range(500, 540, 2)):
        racing = [pool.submit(client.update, new_node(id)) for client in clients]
        assert [each.result() for each in racing if not each.exception()] == [2 * turn + 1]
        repeats = [pool.submit(client.update, new_node(id + 1), f"once-{id}") for client in clients]
        assert {each.result() for each in repeats} == {2 * turn + 2}


def test_min_version_makes_a_replica_catch_up_or_say_that_it_is_behind(deaf, replica):
    a, b = replica(), replica()
    version = a.client.update(new_node(500))
    assert b.client.predict([500], missing="nan").found.tolist() == [False]
    assert b.client.predict([500], min_version=version).graph_version == version
    with Client(b.address, retries=0) as client, pytest.raises(UnavailableError) as caught:
        client.predict([500], min_version=version + 1)
    assert caught.value.reason == "BEHIND"


READS = {
    "predict": lambda client, id: client.predict([id]).ids,
    "after another's": lambda client, id: client.predict([id], min_version=1).ids,
    "what-if": lambda client, id: client.predict([id], assuming=Change().add_edges([id], [0])).ids,
    "predict_many": lambda client, id: client.predict_many([Nodes([0]), Nodes([id])])[1].ids,
    "predict_all": lambda client, id: [*client.predict_all()][-1].ids,
    "ids": lambda client, id: client.ids(),
    "describe": lambda client, id: [client.describe().node_types["node"].num_nodes - 1],
}


def test_a_client_reads_its_own_writes_from_a_replica_that_has_not_heard(deaf, replica):
    a, b = replica(), replica()
    with Client([a.address, b.address], retries=0) as client:
        for id, read in enumerate(READS.values(), 400):
            client.update(new_node(id))
            assert read(client, id)[-1] == id
    updates = (
        each.metric("gnnserve_request_duration_seconds_count", method="Update") for each in (a, b)
    )
    assert sorted(updates) == [0, len(READS)]  # so every read went to the other


def test_merged_calls_read_their_own_writes_too(deaf, replica):
    async def main(addresses):
        async with AsyncClient(addresses, retries=0) as client:
            await client.update(new_node(500))
            return await asyncio.gather(*(client.predict([500]) for _ in range(20)))

    answers = asyncio.run(main([replica().address, replica().address]))
    assert {answer.graph_version for answer in answers} == {1}


@pytest.mark.slow
def test_an_export_goes_on_from_another_replica_whose_rows_differ(replica):
    a, b = replica(max_ids_per_call=80, compact_after=1), replica(max_ids_per_call=80)
    a.client.update(Change().remove_nodes([3, 100]))
    wait_until(lambda: not a.metric("gnnserve_uncompacted_changes"))
    met = []
    with Client([a.address, b.address]) as client:
        client.describe(), b.client.predict([0], min_version=1)
        for page in client.predict_all():
            met += page.ids
            b.client.update(Change().remove_nodes([met[-5]]))
    assert met == [id for id in range(400) if id not in (3, 100)]
    for each in (a, b):
        assert each.metric("gnnserve_request_duration_seconds_count", method="PredictAll")


def test_a_replica_that_is_far_behind_lets_others_write_while_it_catches_up(
    replica, deaf, monkeypatch, pool
):
    monkeypatch.setattr("gnnserve.live.writer._MAX_CHANGES_REPLAYED_AT_HEAD", 2)
    ahead, behind = replica(), replica()
    for id in range(500, 505):
        ahead.client.update(new_node(id))

    store = behind.server._tasks.runtime.state_store
    is_replaying, may_go_on, replay = threading.Event(), threading.Event(), store.replay

    def held(*arguments):
        is_replaying.set()
        may_go_on.wait(PATIENCE_SECONDS)
        replay(*arguments)

    monkeypatch.setattr(store, "replay", held)
    update = pool.submit(behind.client.update, Change().add_edges([500], [504]))
    try:
        assert is_replaying.wait(PATIENCE_SECONDS)
        assert ahead.client.update(new_node(505), timeout=10) == 6
    finally:
        may_go_on.set()
    assert update.result() == 7
