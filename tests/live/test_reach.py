"""What a change costs: only what it reaches, and no caller's turn."""

import asyncio
import threading
import time

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCN, GraphSAGE

from gnnserve.engine.worker import Worker
from gnnserve_client import (
    AsyncClient,
    Change,
    Client,
    InvalidRequestError,
    OverloadedError,
    Prediction,
)
from tests.gate import HELD, GatedServer
from tests.graphs import FEATURES
from tests.live.logs import Log
from tests.servers import Served
from tests.waiting import PATIENCE_SECONDS, until, wait_until

REQUESTS, SHED = "gnnserve_request_duration_seconds_count", "RESOURCE_EXHAUSTED"
X = np.ones((1, FEATURES), np.float32)
PATH = Data(
    x=torch.randn(60, FEATURES), edge_index=torch.stack([torch.arange(59), torch.arange(1, 60)])
)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["layered", "subgraph"])
@pytest.mark.parametrize(
    ("kind", "change", "stale"),
    [
        (GraphSAGE, Change().set_features([10], X), [10, 11, 12]),
        (GraphSAGE, Change().add_edges([10], [30]), [30, 31]),
        (GraphSAGE, Change().remove_nodes([10]), [11, 12]),
        (GCN, Change().add_edges([10], [30]), [10, 11, 12, 30, 31, 32]),  # through their degrees
    ],
)
def test_only_the_rows_within_reach_are_computed_again(
    kind, change, stale, plan, state, never_idle
):
    with Served(kind(FEATURES, 4, 2), PATH, plan=plan, state_dir=state) as served:
        served.predict(range(60))
        served.client.update(change)
        assert served.metric("gnnserve_stale_nodes") == len(stale)
        timings = {id: served.client.predict([id]).timing for id in served.client.ids()}
        assert [id for id, timing in timings.items() if timing.stage_seconds["forward"]] == stale


@pytest.mark.parametrize("plan", ["layered", "subgraph", "whole"])
def test_stale_rows_are_computed_when_the_server_is_idle(sage, plan, state):
    with Served(*sage[:2], plan=plan, state_dir=state) as served:
        served.predict(range(400))
        served.client.update(Change().set_features([1], X))
        misses = served.lookups("answer", "miss")
        wait_until(lambda: not served.metric("gnnserve_stale_nodes"))
        served.client.update(Change().remove_nodes([]))  # which waits for the slice in hand
        served.predict(range(400))
        assert served.lookups("answer", "miss") == misses


def test_stale_rows_are_computed_under_writes_that_never_pause(state, pool, monkeypatch):
    """The engine thread seems to be asked for all the time, however the writer is scheduled."""
    always_asked = property(lambda _: time.monotonic(), lambda _, value: None)
    monkeypatch.setattr(Worker, "last_asked_at", always_asked, raising=False)
    finished = threading.Event()

    def write():
        for _ in until(finished):
            served.client.update(Change().set_features([0], X))

    with Served(GraphSAGE(FEATURES, 4, 2), PATH, state_dir=state) as served:
        writer = pool.submit(write)
        try:
            served.client.update(Change().set_features(range(10, 60), X.repeat(50, 0)))
            wait_until(lambda: served.metric("gnnserve_stale_nodes") <= 3)
            served.predict(range(10, 60))
        finally:
            finished.set()
        writer.result()
        assert served.lookups("answer", "miss") == 0


def test_a_change_waits_for_a_call_in_hand_while_look_ups_pass(state, pool):
    with GatedServer(state_dir=state) as served, Client(served.address) as other:
        served.predict([5])
        held = served.hold(pool)
        update = pool.submit(other.update, Change().set_features([5, HELD], [[50], [60]]))
        wait_until(lambda: Log(state).execute("SELECT version FROM {changes}") == [(1,)])
        for _ in range(100):
            passing = other.predict([5])
            assert (passing.outputs[0, 0], passing.graph_version) == (10, 0)
        assert not update.done()
        served.gate.released.set()
        assert (held.result()[0, 0], update.result()) == (2 * HELD, 1)
        assert served.predict([5, HELD])[:, 0].tolist() == [100, 120]


@pytest.mark.slow
def test_writers_who_never_pause_do_not_keep_a_computed_call_out(sage, state, pool):
    finished = threading.Event()

    def write():
        with Client(served.address) as client:
            for _ in until(finished):
                client.update(Change().set_features([1], X))

    with Served(*sage[:2], state_dir=state, answer_cache=False) as served:
        writers = [pool.submit(write) for _ in range(8)]
        try:
            versions = [served.client.predict([7]).graph_version for _ in range(50)]
        finally:
            finished.set()
        assert not any(writer.exception() for writer in writers)
    assert versions == sorted(versions) and versions[0] < versions[-1]


@pytest.mark.slow
def test_an_export_meets_each_lasting_node_once_through_changes_and_compactions(sage, state):
    with Served(*sage[:2], state_dir=state, compact_after=1, max_ids_per_call=80) as served:
        client, met, pages = served.client, [], served.client.predict_all()
        for number, page in enumerate(pages):
            met += page.ids
            if number < 5:  # one that it has met, and the one that it would meet next
                client.update(Change().remove_nodes([met[-3], met[-1] + 1]))
                wait_until(lambda: not served.metric("gnnserve_uncompacted_changes"))
        assert len(met) == len(set(met)) == 395
        assert set(client.ids()) < set(met)

        # After more compactions than it remembers, it finds its place by the nodes on either side.
        first, _ = next(pages := client.predict_all()), next(lost := client.predict_all())
        for row in range(10, 27):
            client.update(Change().remove_nodes([row]))
            wait_until(lambda: not served.metric("gnnserve_uncompacted_changes"))
        ids = client.ids()
        assert next(pages).ids[0] == ids[ids.index(first.ids[-1]) + 1]
        client.update(Change().remove_nodes([first.ids[-1]]))
        with pytest.raises(InvalidRequestError, match="Start again from the first page"):
            next(lost)


@pytest.mark.slow
def test_too_many_what_ifs_are_shed_although_each_is_small(pool):
    async def flood():
        async with AsyncClient(served.address, retries=0) as client:
            calls = [
                client.predict([5], assuming=Change().set_features([5], [[1]])) for _ in range(400)
            ]
            return await asyncio.gather(*calls, return_exceptions=True)

    with GatedServer(max_queue_seconds=0) as served:
        for _ in range(2):  # the first shows the server its pace
            served.gate.entered.clear()
            served.gate.released.clear()
            held = pool.submit(served.predict, [HELD], assuming=Change().remove_nodes([0]))
            assert served.gate.entered.wait(PATIENCE_SECONDS)
            outcomes = pool.submit(asyncio.run, flood())
            wait_until(lambda: served.queued() + served.metric(REQUESTS, code=SHED) >= 400)
            served.gate.released.set()
            held.result()
            kinds = set(map(type, outcomes.result()))
    assert kinds == {Prediction, OverloadedError}


def test_a_page_token_is_refused_by_a_server_with_other_nodes(sage):
    ids, small = [f"n{row}" for row in range(400)], {"max_ids_per_call": 100}
    with Served(*sage[:2], ids=ids, **small) as served:
        client = Client(served.address)
        pages, port = client.predict_all(), int(served.address.rpartition(":")[2])
        next(pages)
    with client, Served(*sage[:2], ids=ids[::-1], port=port, **small):
        client.wait_ready()
        with pytest.raises(InvalidRequestError, match="Start again from the first page"):
            next(pages)
