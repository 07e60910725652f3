"""Calls that wait together share an RPC, and each still has a fate of its own."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import gnnserve_client as sdk
from gnnserve.frontend.grpc import dispatch
from gnnserve_client.wire import SERVICE, pb
from tests.gate import BROKEN, HELD, GatedServer
from tests.graphs import FEATURES
from tests.servers import Served
from tests.waiting import wait_until

PREDICT_MANY = f"/{SERVICE}/PredictMany"
UPDATE_MANY = f"/{SERVICE}/UpdateMany"


@pytest.fixture
def merged(monkeypatch):
    """For each PredictMany that a server gets: its number of queries, and its seconds to live."""
    seen, rpc = [], dispatch._RPCS[PREDICT_MANY]

    async def spy(service, request, context):
        seen.append((len(request.queries), context.deadline - time.monotonic()))
        return await rpc.handle(service, request, context)

    monkeypatch.setitem(dispatch._RPCS, PREDICT_MANY, rpc._replace(handle=spy))
    return seen


def with_client(served, scenario, **options):
    async def main():
        async with sdk.AsyncClient(served.address, **options) as client:
            return await scenario(client)

    return asyncio.run(main())


def together(served, calls, **options):
    def scenario(client):
        return asyncio.gather(*map(client.predict, calls), return_exceptions=True)

    return with_client(served, scenario, **options)


def test_waiting_calls_are_merged_up_to_a_cap_and_counted_as_asked(merged):
    with GatedServer() as served:
        results = together(served, [[row] for row in range(100, 200)])
        assert [each.outputs.item() for each in results] == list(range(200, 400, 2))
        assert sorted(queries for queries, _ in merged) == [36, 64]
        calls = "gnnserve_request_duration_seconds_count"
        assert served.metric(calls) == served.metric(calls, method="Predict", code="OK") == 100


@pytest.mark.parametrize(
    ("calls", "options"),
    [([[1], [2], [3]], {"merge": False}), ([range(100, 400)] * 3, {}), ([[1]], {})],
)
def test_large_lone_and_opted_out_calls_are_not_merged(merged, calls, options):
    with GatedServer() as served:
        assert [len(each) for each in together(served, calls, **options)] == list(map(len, calls))
    assert merged == []


def test_each_caller_gets_its_own_error(merged):
    with GatedServer() as served:
        _, unknown, text, broken, fine = together(served, [[1], [2, -5], ["a"], [BROKEN], [3]])
        assert served.metric("gnnserve_request_duration_seconds_count", code="NOT_FOUND") == 1
    assert [queries for queries, _ in merged] == [5]
    assert (type(unknown), unknown.ids) == (sdk.UnknownNodeError, [-5])
    assert type(text) is sdk.InvalidRequestError
    assert (broken.reason, fine.outputs.item()) == ("INTERNAL", 6)


def test_each_caller_keeps_its_deadline_and_cancellation_and_later_calls_pass(merged):
    async def scenario(client):
        await client.predict([7])
        first = asyncio.create_task(client.predict([HELD]))
        await asyncio.to_thread(served.gate.entered.wait)
        hasty, fickle, patient = (
            asyncio.create_task(client.predict([row], timeout=seconds))
            for row, seconds in ((1, 0.3), (2, 30), (3, 100))
        )
        with pytest.raises(sdk.DeadlineExceededError):
            await hasty
        fickle.cancel()
        later = await asyncio.gather(client.predict([7]), client.predict([7]))
        assert [each.outputs.item() for each in later] == [14, 14]
        assert not patient.done()
        served.gate.released.set()
        assert [(await each).outputs.item() for each in (first, patient)] == [2 * HELD, 6]

    with GatedServer() as served:
        with_client(served, scenario)
        assert 1 not in served.gate.batches[-1]
    assert [queries for queries, _ in merged] == [3, 2]
    assert merged[0][1] > 90


@pytest.mark.slow
def test_an_rpc_that_every_caller_has_left_is_cancelled(merged, pool):
    async def scenario(client):
        tasks = [asyncio.create_task(client.predict([row])) for row in (1, 2, 3)]
        await asyncio.to_thread(wait_until, lambda: served.queued() == 3)
        for task in tasks:
            task.cancel()
        await asyncio.to_thread(wait_until, lambda: served.queued() == 0)

    with GatedServer() as served:
        served.hold(pool)
        with_client(served, scenario, timeout=1000)
        assert served.metric("gnnserve_request_duration_seconds_count", code="CANCELLED") == 3
    assert len(merged) == 1


def test_closing_a_client_fails_its_waiting_calls(pool):
    async def scenario(client):
        calls = asyncio.gather(
            *(client.predict([row]) for row in (1, 2, 3)), return_exceptions=True
        )
        await asyncio.to_thread(wait_until, lambda: served.queued() == 3)
        await client.close()
        return await calls

    with GatedServer() as served:
        served.hold(pool)
        assert list(map(type, with_client(served, scenario))) == [sdk.UnavailableError] * 3


def test_calls_that_are_too_large_together_are_sent_apart(merged):
    with GatedServer(max_ids_per_call=3) as served:
        assert [each.outputs.sum() for each in together(served, [[1, 2]] * 4)] == [6] * 4
    assert len(merged) == 1


def test_a_server_without_predict_many_is_still_served(monkeypatch):
    monkeypatch.delitem(dispatch._RPCS, PREDICT_MANY)
    with GatedServer() as served:
        assert [each.outputs.item() for each in together(served, [[1], [2], [3]])] == [2, 4, 6]


@pytest.mark.slow
def test_threads_are_merged_too_and_a_held_call_stops_none_of_them(merged, pool):
    def call(row):
        try:
            return served.predict([row]).item()
        except sdk.UnknownNodeError as error:
            return error.ids

    rows = [-row if row % 7 == 0 else row for row in range(100, 1100)]
    with GatedServer() as served, ThreadPoolExecutor(16) as callers:
        served.predict(range(100, 1100))
        held = served.hold(pool)
        assert list(callers.map(call, rows)) == [[row] if row < 0 else 2 * row for row in rows]
        hasty = [callers.submit(served.predict, [row], timeout=0.3) for row in range(1, 9)]
        assert {type(each.exception()) for each in hasty} == {sdk.DeadlineExceededError}
        assert not held.done()
    assert merged


def test_a_query_of_no_kind_fails_alone(sage_server):
    request = pb.PredictManyRequest(queries=[{}, {"nodes": {"ids": {"integers": [1]}}}])
    with grpc.insecure_channel(sage_server.address) as channel:
        reply = channel.unary_unary(f"/{SERVICE}/PredictMany")(request.SerializeToString(), 10)
    bad, good = pb.PredictManyResponse.FromString(reply).outcomes
    assert (bad.failure.reason, len(good.nodes.outputs.values)) == ("INVALID_REQUEST", 3)


@pytest.fixture
def merged_updates(monkeypatch):
    """The number of updates in each UpdateMany that a server gets."""
    seen, rpc = [], dispatch._RPCS[UPDATE_MANY]

    async def spy(service, request, context):
        seen.append(len(request.calls))
        return await rpc.handle(service, request, context)

    monkeypatch.setitem(dispatch._RPCS, UPDATE_MANY, rpc._replace(handle=spy))
    return seen


def setting(row, value):
    return sdk.Change().set_features([row], [[value]])


def update_together(served, calls, **options):
    def scenario(client):
        return asyncio.gather(*(client.update(*call) for call in calls), return_exceptions=True)

    return with_client(served, scenario, **options)


def test_merged_updates_keep_their_order_and_each_has_its_own_outcome(merged_updates, tmp_path):
    calls = [
        [setting(1, 10), "first"],
        [setting(-5, 0)],
        [setting(1, 20)],
        [setting(1, 10), "first"],
        [setting(1, 30), "x" * 300],
        [sdk.Change()],
    ]
    with GatedServer(state_dir=tmp_path) as served:
        first, unknown, second, repeated, too_long, empty = update_together(served, calls)
        assert (first, second, repeated, empty, served.predict([1]).item()) == (1, 2, 1, 0, 40)
        assert (unknown.ids, type(too_long)) == ([-5], sdk.InvalidRequestError)
        requests = "gnnserve_request_duration_seconds_count"
        assert served.metric(requests, method="Update") == 6
        assert served.metric(requests, method="UpdateMany") == 0
    assert merged_updates == [6]


def test_reads_and_updates_go_apart_and_a_large_update_goes_alone(
    sage, merged, merged_updates, tmp_path
):
    large = sdk.Change().add_edges([1] * 10_000, [2] * 10_000)
    small = sdk.Change().set_features([1], [[0] * FEATURES])

    def scenario(client):
        updates = map(client.update, [small, large, small])
        return asyncio.gather(client.predict([1]), *updates, client.predict([2]))

    with Served(*sage[:2], state_dir=tmp_path) as served:
        assert sorted(with_client(served, scenario)[1:4]) == [1, 2, 3]
    assert (merged_updates, [queries for queries, _ in merged]) == ([2], [2])


def test_a_server_without_update_many_is_still_updated(monkeypatch, tmp_path):
    monkeypatch.delitem(dispatch._RPCS, UPDATE_MANY)
    with GatedServer(state_dir=tmp_path) as served:
        assert sorted(update_together(served, [[setting(row, 0)] for row in range(3)])) == [1, 2, 3]


def test_a_read_token_cannot_write_through_merged_updates(tmp_path):
    for kind in ("read", "write"):
        (tmp_path / kind).write_text(f"a-long-enough-{kind}-token")
    tokens = {"read_token_file": tmp_path / "read", "write_token_file": tmp_path / "write"}
    with GatedServer(state_dir=tmp_path / "state", **tokens) as served:
        calls = [[setting(row, 0)] for row in range(3)]
        refused = update_together(served, calls, token="a-long-enough-read-token")
        assert list(map(type, refused)) == [sdk.AuthError] * 3
        assert update_together(served, calls, token="a-long-enough-write-token") == [1, 2, 3]
