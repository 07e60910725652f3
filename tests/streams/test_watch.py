"""Alerts for the nodes whose output crosses a threshold."""

import asyncio
from contextlib import closing

import numpy as np
import pytest

from gnnserve_client import AsyncClient, Change, Client, InvalidRequestError, UnavailableError
from tests.graphs import assert_exact, oracle
from tests.live.logs import compacted
from tests.live.mirror import KINDS, STREAM_KINDS, Mirror
from tests.servers import Served, ServedBundle
from tests.streams.summing import Summing, payments
from tests.streams.timed import timed_graph
from tests.streams.watcher import Watcher
from tests.waiting import PATIENCE_SECONDS, free_ports, wait_until


def scored(**scores):
    return Change().set_features(list(scores), [[score, 0] for score in scores.values()])


def seen(prediction):
    return dict(zip(prediction.ids, prediction.outputs[:, 0].tolist(), strict=True))


@pytest.fixture
def served(state):
    with Served(Summing(), payments(), ids=list("abcde"), state_dir=state, compact_after=9) as it:
        yield it


def test_first_come_the_nodes_above_and_then_those_that_cross(served):
    update = served.client.update
    update(scored(a=2, b=1))
    alerts = served.client.watch(above=1)
    assert seen(next(alerts)) == {"a": 2}
    version = update(scored(a=3, b=4))
    crossed = next(alerts)
    assert (seen(crossed), crossed.graph_version) == ({"b": 4}, version)
    update(scored(a=0).add_nodes(["f"], [[5, 0]]))
    assert seen(next(alerts)) == {"a": 0, "f": 5}
    update(Change().remove_nodes(["b", "c"]))
    gone = next(alerts)
    assert (gone.ids, gone.found.tolist()) == (["b"], [False])
    assert np.isnan(gone.outputs).all()


def test_a_slow_reader_gets_only_the_net_crossings(served):
    update, alerts = served.client.update, served.client.watch(above=1)
    assert not len(next(alerts))
    update(scored(a=2, b=2, c=2))
    assert len(next(alerts)) == 3
    for change in (scored(a=0, d=2), scored(a=3, d=0), Change().remove_nodes(["b", "c"])):
        update(change)
    update(Change().add_nodes(["b"], [[7, 0]]))  # It left while above, and is above again.
    for score in range(5):
        version = update(scored(e=score))
    compacted(served)  # The rows of the later nodes have moved.
    crossed = next(alerts)
    assert (sorted(crossed.ids), crossed.graph_version) == (["c", "e"], version)


def test_a_watch_computes_only_what_the_changes_reach(state, never_idle):
    with Served(Summing(), payments(), state_dir=state, answer_cache=False) as served:
        alerts = served.client.watch(above=1)
        next(alerts)
        before = served.metric("gnnserve_batch_nodes_sum")
        served.client.update(Change().set_features([4], [[2, 0]]))  # This node has no edges.
        served.client.update(Change().add_nodes([5], [[0, 0]]))
        assert next(alerts).ids == [4]
        assert served.metric("gnnserve_batch_nodes_sum") == before + 2


def test_many_crossings_come_as_one_prediction(sage, state):
    with Served(*sage[:2], state_dir=state, max_ids_per_call=20) as served:
        alerts = served.client.watch(above=-np.inf, column=2)
        first = next(alerts)
        assert_exact(first.outputs, sage[2][first.ids])
        assert sorted(first.ids) == list(range(400))
        served.client.update(Change().remove_nodes(range(25)).add_nodes([500], [[0] * 6]))
        assert next(alerts).found.tolist() == [False] * 25 + [True]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["layered", "subgraph", "whole"])
def test_under_writes_each_alert_is_exact_for_its_version(plan, decaying, state, monkeypatch):
    monkeypatch.setattr("gnnserve.live.version_lock.PATIENCE_SECONDS", 0)  # No write waits.
    data, rng = timed_graph(), np.random.default_rng(0)
    mirror = Mirror(data)

    def reference():
        return dict(zip(mirror.nodes["node"], oracle(decaying, mirror.data()), strict=True))

    changes, references = [], [reference()]
    for _ in range(60):
        changes.append(mirror.random_change(rng, rng.choice(KINDS + STREAM_KINDS, 4)))
        references.append(reference())
    above = float(np.median([row[0] for row in references[0].values()])) + 0.001
    with (
        Served(decaying, data, state_dir=state, compact_after=10, plan=plan) as served,
        closing(Watcher(served.address, above)) as watcher,
    ):
        for change in changes:
            served.client.update(change)
        watcher.wait_for(list(references[-1]), list(references[-1].values()))
    ids = set()
    for alert in watcher.predictions:
        outputs = references[alert.graph_version]
        ids ^= set(alert.ids)
        clear = {id for id, row in outputs.items() if abs(row[0] - above) > 1e-4}
        assert {id for id in clear if outputs[id][0] > above} == ids - (set(outputs) - clear)
        for id, row, found in zip(alert.ids, alert.outputs, alert.found, strict=True):
            assert found == (id in outputs)
            if found:
                assert_exact(row, outputs[id])


@pytest.mark.slow
def test_the_sdk_goes_on_at_another_replica_and_misses_no_crossing(sage, replica):
    replicas, x = [replica(), replica()], sage[1].x.clone()
    with Client([each.address for each in replicas]) as client:
        alerts = client.watch(above=0.0)
        ids = set(next(alerts).ids)
        calls = "gnnserve_request_duration_seconds_count"
        replicas.sort(key=lambda each: each.metric(calls, method="Watch"))
        replicas[1].close()
        replicas[0].client.update(Change().set_features(range(400), -x))
        crossed = next(alerts)
    after = oracle(sage[0], -x, sage[1].edge_index)
    assert ids ^ set(crossed.ids) == set(np.flatnonzero(after[:, 0] > 0).tolist())
    assert_exact(crossed.outputs, after[crossed.ids])


def test_a_watch_that_was_dropped_is_opened_again(served, monkeypatch):
    monkeypatch.setattr("gnnserve.engine.watches.MAX_WATCHES", 1)
    served.client.update(scored(a=2, b=2))
    first, second = served.client.watch(above=1), served.client.watch(above=1)
    assert len(next(first)) == len(next(second)) == 2
    served.client.update(scored(a=0, c=2).remove_nodes(["b"]))
    assert sorted(next(first).ids) == sorted(next(second).ids) == ["a", "b", "c"]


def test_a_watch_goes_on_when_a_lone_server_is_restored_to_an_older_version(tmp_path):
    [port] = free_ports(1)
    with Client(f"127.0.0.1:{port}", timeout=PATIENCE_SECONDS) as client:
        alerts = client.watch(above=1)
        with Served(Summing(), payments(), ids=list("abcde"), state_dir=tmp_path, port=port):
            client.update(scored(a=2))
            assert seen(next(alerts)) == {"a": 2}
        with Served(Summing(), payments(), ids=list("abcde"), port=port):
            assert seen(next(alerts)) == {"a": 0}


def test_the_async_client_watches_too(served):
    async def two_alerts():
        async with AsyncClient(served.address) as client:
            alerts = client.watch(7.5, column=1)
            first = await anext(alerts)
            await client.update(Change().add_edges(["a"], ["b"], amount=1))
            return first.ids, (await anext(alerts)).ids

    assert asyncio.run(two_alerts()) == (["c"], ["b"])


def test_a_waiting_watch_does_not_hold_up_a_shutdown(bundle, pool, monkeypatch):
    longer_than_the_test = 10 * PATIENCE_SECONDS
    monkeypatch.setattr("gnnserve_client._streams._WAIT_SECONDS", longer_than_the_test)
    monkeypatch.setattr("gnnserve.frontend.context._MAX_WAIT_SECONDS", longer_than_the_test)
    with (
        ServedBundle(bundle, shutdown_grace_seconds=longer_than_the_test) as served,
        Client(served.address, retries=0, timeout=2 * longer_than_the_test) as client,
    ):
        alerts = client.watch(above=0)
        next(alerts)
        waiting = pool.submit(next, alerts)
        wait_until(lambda: served.server._ports._protocols[0]._dispatcher.calls_in_flight())
        pool.submit(served.server.stop).result(PATIENCE_SECONDS)
        assert isinstance(waiting.exception(PATIENCE_SECONDS), UnavailableError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 3), "columns are 0 to 2"),
        ((0, -1), "column must be an integer from 0"),
        ((np.nan,), "above must be a number"),
        (("0.9",), "above must be a number"),
        ((0, 0, "user"), "node_type is 'user'"),
    ],
)
def test_a_faulty_watch_is_refused(sage_server, arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        next(sage_server.client.watch(*arguments))
