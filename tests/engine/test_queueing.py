"""Batching, overload and faults, on a real server whose model the test can hold still."""

import asyncio
from functools import partial

import pytest
import torch
from torch_geometric.data import Data

from gnnserve_client import (
    AsyncClient,
    Client,
    DeadlineExceededError,
    GnnServeError,
    OverloadedError,
)
from tests.gate import BROKEN, GREEDY, HELD, GatedServer
from tests.servers import Served
from tests.waiting import PATIENCE_SECONDS, wait_until


def queue_up(served, pool, *calls):
    """Send each call from a client of its own, and wait until it is in the queue."""
    futures = []
    for ids in calls:
        expected = served.queued() + len(ids)
        futures.append(pool.submit(served.enter_context(Client(served.address)).predict, ids))
        wait_until(lambda: served.queued() == expected)  # noqa: B023
    return futures


def doubled(future):
    return [row / 2 for row in future.result().outputs.flatten()]


def test_calls_that_wait_together_make_one_deduplicated_batch(pool):
    with GatedServer() as served:
        served.hold(pool)
        futures = queue_up(served, pool, [5, 3], [3, 4, 3], [5])
        served.gate.released.set()
        assert list(map(doubled, futures)) == [[5, 3], [3, 4, 3], [5]]
        assert served.gate.batches == [[HELD], [3, 4, 5]]
        assert futures[0].result().timing.stage_seconds["queue"] > 0


def test_a_fresh_answer_does_not_wait_for_the_model(pool):
    with GatedServer() as served:
        served.predict([7])
        served.hold(pool)
        assert served.predict([7], timeout=10).tolist() == [[14]]
        assert served.gate.batches == [[7], [HELD]]


def test_without_the_answer_cache_each_call_is_computed():
    with GatedServer(answer_cache=False) as served:
        assert [served.predict([7]).item() for _ in range(2)] == [14, 14]
        assert served.gate.batches == [[7], [7]]
        assert served.metric("gnnserve_cache_bytes", cache="answer") == 0


def test_a_full_queue_refuses_and_then_recovers(pool):
    with GatedServer(max_queue_nodes=4) as served, Client(served.address, retries=0) as hasty:
        served.hold(pool)
        [waiting] = queue_up(served, pool, [1, 2, 3])
        with pytest.raises(OverloadedError, match="--max-queue-nodes"):
            hasty.predict([4, 5])
        retrying = pool.submit(
            served.enter_context(Client(served.address, retries=50)).predict, [4, 5]
        )
        wait_until(
            lambda: (
                served.metric("gnnserve_request_duration_seconds_count", code="RESOURCE_EXHAUSTED")
                >= 2
            )
        )
        served.gate.released.set()
        assert (doubled(waiting), doubled(retrying)) == ([1, 2, 3], [4, 5])


def test_an_expired_call_is_never_computed(pool):
    with GatedServer() as served:
        served.hold(pool)
        with pytest.raises(DeadlineExceededError):
            served.predict([1], timeout=0.2)
        wait_until(lambda: served.queued() == 0)
        served.gate.released.set()
        served.predict([2])
        assert served.gate.batches == [[HELD], [2]]
        assert (
            served.metric("gnnserve_request_duration_seconds_count", code="DEADLINE_EXCEEDED") == 1
        )


def test_cancelled_calls_are_dropped_and_the_others_are_answered():
    async def scenario(served):
        async def call(ids):
            async with AsyncClient(served.address) as client:
                return await client.predict(ids)

        running = asyncio.create_task(call([HELD]))
        await asyncio.to_thread(served.gate.entered.wait, PATIENCE_SECONDS)
        waiting, staying = asyncio.create_task(call([1])), asyncio.create_task(call([2]))
        await asyncio.to_thread(wait_until, lambda: served.queued() == 2)
        running.cancel()
        waiting.cancel()
        await asyncio.to_thread(wait_until, lambda: served.queued() == 1)
        served.gate.released.set()
        return await staying

    with GatedServer() as served:
        assert asyncio.run(scenario(served)).outputs.item() == 4
        assert served.gate.batches == [[HELD], [2]]


def test_one_bad_request_does_not_fail_its_batch(pool, caplog):
    with GatedServer() as served:
        served.hold(pool)
        first, bad, last = queue_up(served, pool, [1], [2, BROKEN], [2, 3])
        served.gate.released.set()
        assert (doubled(first), doubled(last)) == ([1], [2, 3])
        assert served.gate.batches[1] == [1, 2, 3, BROKEN]
        with pytest.raises(GnnServeError) as caught:
            bad.result()
    assert caught.value.reason == "INTERNAL"
    assert "secret" not in str(caught.value)
    assert "secret" in caplog.text


def test_a_batch_that_runs_out_of_memory_is_halved():
    with GatedServer() as served:
        ids = list(range(GREEDY, GREEDY + 8))
        assert (served.predict(ids).flatten() / 2).tolist() == ids
        assert [len(batch) for batch in served.gate.batches] == [8, 4, 2, 2, 4]


def test_only_a_large_batch_runs_on_several_threads(request):
    class CountsThreads(torch.nn.Module):
        def forward(self, x):
            seen.append(torch.get_num_threads())
            return x

    seen = []
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    options = {"plan": "subgraph", "compile": False, "threads": 2}
    with Served(CountsThreads(), Data(x=torch.zeros(8000, 1)), **options) as served:
        seen.clear()
        for ids in ([0], range(1, 7000), [7001]):
            served.predict(ids)
        assert seen == [1, 2, 1]
