"""What the log says of calls, and the request id that ties a line to its caller."""

import asyncio
import json
import logging
import signal

import grpc
import pytest

from gnnserve_client import AsyncClient, DeadlineExceededError, GnnServeError, UnknownNodeError
from gnnserve_client.wire import SERVICE
from tests.gate import BROKEN, GatedServer
from tests.servers import GNNSERVE, Command, Served
from tests.waiting import run, wait_until


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "gnnserve")
    return lambda: {r.fields["request_id"]: r for r in caplog.records if hasattr(r, "fields")}


def test_a_slow_call_is_logged_with_its_stages_and_a_quick_one_is_not(sage, sage_server, lines):
    sage_server.predict([1])
    with Served(*sage[:2], plan="subgraph", slow_request_seconds=0) as served:
        prediction = served.client.predict([1, 2, 3])
    [(request_id, line)] = lines().items()
    assert (request_id, line.levelname) == (prediction.request_id, "WARNING")
    assert line.getMessage().startswith(f"Slow request {request_id}: Predict of 3 nodes, OK after")
    assert len(line.fields["stage_seconds"]) == 7
    reported = prediction.timing.stage_seconds
    assert line.fields["stage_seconds"]["forward"] == pytest.approx(reported["forward"], abs=1e-6)


def test_a_call_that_timed_out_is_found_by_the_id_in_its_error(pool, lines):
    with GatedServer() as served:
        served.hold(pool)
        with pytest.raises(DeadlineExceededError) as caught:
            served.predict([1], timeout=0.3)
        line = wait_until(lambda: lines().get(caught.value.request_id))
    assert caught.value.request_id in str(caught.value)
    assert line.fields["stage_seconds"]["queue"] > 0


def test_an_internal_error_has_its_traceback_under_the_callers_id(lines):
    with GatedServer() as served, pytest.raises(GnnServeError) as caught:
        served.predict([BROKEN])
    assert "secret" in str(lines()[caught.value.request_id].exc_info[1])


def test_merged_calls_keep_their_own_ids_and_a_flood_is_throttled(sage, lines):
    async def fail(count):
        async with AsyncClient(served.address) as client:
            calls = (client.predict([-987654]) for _ in range(count))
            return await asyncio.gather(*calls, return_exceptions=True)

    with Served(*sage[:2]) as served:
        assert {error.request_id for error in asyncio.run(fail(5))} == set(lines())
        assert len(lines()) == 5
        asyncio.run(fail(500))
        assert len(lines()) < 200
        wait_until(
            lambda: (
                asyncio.run(fail(1)) and any(r.fields["lines_skipped"] for r in lines().values())
            )
        )
    assert not any("987654" in line.getMessage() for line in lines().values())


@pytest.mark.parametrize(("given", "kept"), [("ours-1", True), ("two words", False), ("", False)])
def test_another_clients_id_is_echoed_or_else_one_is_made(sage_server, lines, given, kept):
    with grpc.insecure_channel(sage_server.address) as channel:
        predict = channel.unary_unary(f"/{SERVICE}/Predict")
        with pytest.raises(grpc.RpcError) as caught:
            predict(b"\xff", metadata=[("x-request-id", given)] * bool(given))
    echoed = dict(caught.value.trailing_metadata())["x-request-id"]
    assert (echoed == given) == kept
    assert echoed in lines()


@pytest.mark.slow
def test_with_the_flag_every_line_is_json(sage_bundle):
    with Command("serve", sage_bundle, "--log-format", "json") as server:
        with pytest.raises(UnknownNodeError) as caught:
            server.predict([-1])
        server.process.send_signal(signal.SIGTERM)
        assert server.exit_code() == 0
    logged = list(map(json.loads, server.output.splitlines()))
    assert all({"time", "level", "message"} <= set(line) for line in logged)
    [failure] = (line for line in logged if line.get("event") == "failed_request")
    assert (failure["request_id"], failure["reason"]) == (caught.value.request_id, "UNKNOWN_NODE")

    refused = run(*GNNSERVE, "serve", sage_bundle, "--log-format", "json", "--port", "none")
    assert (refused.returncode, json.loads(refused.stderr)["level"]) == (1, "error")
