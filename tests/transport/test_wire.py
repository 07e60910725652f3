"""The server as programs other than the SDK see it."""

import json
import threading

import grpc
import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from gnnserve_client import InvalidRequestError
from gnnserve_client.wire import KEEPALIVE_MS, SERVICE, pb
from tests.graphs import assert_exact
from tests.servers import Served
from tests.waiting import run


def refusal(address, payload):
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"/{SERVICE}/Predict")(payload, timeout=10)
    error = caught.value
    return error.code().name, dict(error.trailing_metadata())["gnnserve-reason"], error.details()


def request(**ids):
    return pb.PredictRequest(ids=ids).SerializeToString()


def test_grpcurl_finds_the_service_and_gets_readable_numbers(program, sage, sage_server):
    def grpcurl(*arguments, data="{}"):
        return run(
            program("grpcurl"), "-plaintext", "-d", data, sage_server.address, *arguments
        ).stdout

    assert {SERVICE, "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    answer = json.loads(grpcurl(f"{SERVICE}/Predict", data='{"ids": {"integers": [7, 3]}}'))
    spec = answer.get("output_spec") or answer["outputSpec"]  # by grpcurl's version
    assert spec["classes"] == ["a", "b", "c"]
    assert_exact(np.reshape(answer["outputs"]["values"], (2, 3)), sage[2][[7, 3]])


@pytest.mark.parametrize(
    ("payload", "code", "reason", "words"),
    [
        (b"\xff\xff", "INVALID_ARGUMENT", "INVALID_REQUEST", "not a valid PredictRequest"),
        (request(raw_integers=b"123"), "INVALID_ARGUMENT", "INVALID_REQUEST", "multiple of 8"),
        (request(integers=[1], texts=["a"]), "INVALID_ARGUMENT", "INVALID_REQUEST", "only one of"),
        (request(texts=["x" * 99_999]), "INVALID_ARGUMENT", "INVALID_REQUEST", "has integer ids"),
        (request(integers=[0] * 65_537), "INVALID_ARGUMENT", "OVER_LIMIT", "--max-ids-per-call"),
        (request(integers=range(-60_000, 0)), "NOT_FOUND", "UNKNOWN_NODE", "60,000 ids are not"),
    ],
    ids=["garbage", "ragged", "two-kinds", "wrong-kind", "too-many", "unknown"],
)
def test_a_bad_request_gets_its_code_its_reason_and_a_short_message(
    sage_server, payload, code, reason, words
):
    found = refusal(sage_server.address, payload)
    assert found[:2] == (code, reason)
    assert words in found[2]
    assert len(found[2]) < 300


def test_messages_over_4_mib_work_both_ways():
    ids = [f"{row:05000}" for row in range(1000)]
    data = Data(x=torch.randn(1000, 1500))
    with Served(torch.nn.Identity(), data, ids=ids, inputs={"input": "x"}) as served:
        assert np.array_equal(served.predict(ids), data.x)
        assert served.metric("gnnserve_request_duration_seconds_count", method="Predict") == 1


@pytest.mark.slow
@pytest.mark.parametrize("length", [3_000, 100_000])
def test_past_our_message_limit_the_error_names_the_setting(sage, length):
    with Served(*sage[:2], ids=list(map(str, range(400))), max_message_size="2KiB") as served:
        with pytest.raises(InvalidRequestError, match="--max-message-size"):
            served.predict(["x" * length])
        assert len(served.predict(["7"])) == 1


@pytest.mark.slow
def test_keepalive_pings_at_the_sdks_rate_are_tolerated(sage, monkeypatch):
    """With both intervals scaled down. gRPC drops a connection at the third early ping."""
    interval_ms = KEEPALIVE_MS // 100
    monkeypatch.setattr("gnnserve.frontend.grpc.grpc_server.KEEPALIVE_MS", interval_ms)
    options = [("grpc.keepalive_time_ms", interval_ms), ("grpc.http2.max_pings_without_data", 0)]
    with Served(*sage[:2]) as served, grpc.insecure_channel(served.address, options) as channel:
        watch, dropped = (
            channel.unary_stream("/grpc.health.v1.Health/Watch")(b""),
            threading.Event(),
        )
        next(watch)
        watch.add_done_callback(lambda _: dropped.set())
        assert not dropped.wait(6)
        watch.cancel()
