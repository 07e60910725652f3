"""One suite for both clients."""

import math
import socket
import sys

import numpy as np
import pytest
import torch

import gnnserve_client as sdk
from tests.graphs import assert_exact
from tests.servers import Served
from tests.waiting import run


@pytest.fixture
def client(connect, sage_server):
    return connect(sage_server.address)


@pytest.fixture
def nobody():
    """An address of ours where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        iter,
        np.array,
        torch.tensor,
        lambda ids: np.array(ids, np.uint32),
        lambda ids: list(torch.tensor(ids)),
    ],
)
def test_rows_come_in_the_order_asked(client, sage, form):
    prediction = client.predict(form([7, 3, 7, 399]))
    assert prediction.ids == [7, 3, 7, 399]
    assert prediction.outputs.flags.writeable
    assert_exact(prediction.outputs, sage[2][[7, 3, 7, 399]])


def test_no_ids_give_no_rows(client):
    prediction = client.predict([])
    assert (prediction.outputs.shape, prediction.labels, prediction.top_k(2)) == ((0, 3), [], [])


@pytest.mark.parametrize(
    "ids",
    [
        [1.5],
        [True],
        [1, True],
        [None],
        [1, "a"],
        [2**63],
        [[1]],
        7,
        "ab",
        ["\ud800"],
        np.ones(2, bool),
        torch.ones(2),
        torch.ones(1, 1).long(),
    ],
)
def test_what_is_no_id_is_refused_before_it_is_sent(connect, nobody, ids):
    with pytest.raises(sdk.InvalidRequestError):
        connect(nobody).predict(ids)


@pytest.mark.parametrize("unknown", [[-1], [400], [400, -1, 400], list(range(400, 5400))])
def test_unknown_ids_are_all_listed_in_a_short_error(client, unknown):
    with pytest.raises(sdk.UnknownNodeError) as caught:
        client.predict([3, *unknown, 5])
    assert caught.value.ids == unknown
    assert str(caught.value).startswith(f"{len(unknown):,} id")
    assert len(str(caught.value)) < 200


def test_unknown_ids_can_give_nan(client, sage):
    prediction = client.predict([3, -1, 5], missing="nan")
    assert prediction.found.tolist() == [True, False, True]
    assert np.isnan(prediction.outputs[1]).all()
    assert (prediction.labels[1], prediction.top_k(1)[1]) == (None, [])
    assert_exact(prediction.outputs[[0, 2]], sage[2][[3, 5]])


def test_a_wrong_node_type_is_told_the_right_one(client):
    assert len(client.predict([1], "node")) == 1
    with pytest.raises(sdk.InvalidRequestError, match=r"'user', .* does not have: use 'node'"):
        client.predict([1], node_type="user")


def test_labels_and_top_k_follow_the_softmax(client, sage):
    chances = torch.from_numpy(sage[2][:50]).softmax(dim=1)
    for _ in range(2):  # the second response leaves the class names out
        prediction = client.predict(range(50))
        assert prediction.labels == ["abc"[best] for best in chances.argmax(dim=1)]
        for top, row in zip(prediction.top_k(2), chances, strict=True):
            values, columns = row.topk(2)
            assert top == [
                ("abc"[c], pytest.approx(v.item(), abs=1e-5))
                for c, v in zip(columns, values, strict=True)
            ]


def test_a_description_has_the_plan_the_schema_and_the_limits(client, sage):
    description = client.describe()
    assert (description.hops, description.device, description.fanout) == (2, "cpu", None)
    assert description.node_types == {
        "node": sdk.NodeType(
            400,
            "integer",
            {"x": sdk.Attribute("float32", (6,))},
            sdk.OutputSpec((3,), ("a", "b", "c"), "softmax"),
        )
    }
    assert description.edge_types == {("node", "to", "node"): sdk.EdgeType(sage[1].num_edges, {})}
    assert description.limits == sdk.Limits(65_536, 64 << 20, 262_144)
    assert description.model_version == client.predict([0]).model_version


def test_timings_nest_and_add_up_to_percentiles(connect, sage):
    with Served(*sage[:2], plan="subgraph") as served:
        client = connect(served.address)
        assert math.isnan(client.latency().p50)
        timings = [client.predict([node]).timing for node in range(5)]
    for timing in timings:
        assert (
            0
            < sum(timing.stage_seconds.values())
            < timing.server_seconds
            < timing.round_trip_seconds
        )
        assert min(timing.stage_seconds.values()) > 0
    latency = client.latency()
    assert latency.p50 == np.median([timing.round_trip_seconds for timing in timings])
    assert latency.p50 <= latency.p95 <= latency.p99
    assert latency.calls == 5


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "limit", [{"max_ids_per_call": 7}, {"max_message_size": "1KiB"}, {"max_queue_nodes": 9}]
)
def test_any_number_of_ids_is_chunked(connect, sage, limit):
    model, data, reference = sage
    ids = [f"{'é' * 20}{row}" for row in range(400)]
    with Served(model, data, ids=ids, **limit) as served:
        client = connect(served.address)
        assert_exact(client.predict(ids).outputs, reference)
        found = client.predict([*ids, "?", ids[0]], missing="nan").found
        assert np.flatnonzero(~found).tolist() == [400]
        with pytest.raises(sdk.UnknownNodeError) as caught:
            client.predict(["!", *ids, "?"])
        assert caught.value.ids == ["!", "?"]


def test_a_call_moves_on_from_an_address_that_is_away(connect, nobody, sage_server):
    assert len(connect([nobody, sage_server.address]).predict([1])) == 1


def test_no_server_is_a_clear_error(connect, nobody):
    with pytest.raises(sdk.UnavailableError, match=nobody):
        connect(nobody, retries=1).predict([1])
    with pytest.raises(sdk.UnavailableError, match=r"not ready within 0\.3 s"):
        connect(nobody).wait_ready(0.3)


def test_a_closed_client_says_so(client):
    client.predict([1])
    client.close()
    with pytest.raises(sdk.UnavailableError, match="closed"):
        client.predict([1])


def test_loopback_is_reached_directly_despite_a_proxy(connect, nobody, sage_server, monkeypatch):
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://{nobody}")
    monkeypatch.setenv("no_proxy", "")
    assert len(connect(sage_server.address).predict([1])) == 1


def test_a_token_is_not_sent_in_clear_text_beyond_loopback(connect, sage_server):
    with pytest.raises(sdk.AuthError, match="clear text"):
        connect("gnn.invalid:50051", token="secret")
    assert len(connect(sage_server.address, token="secret").predict([1])) == 1


def test_a_client_that_crosses_a_fork_fails_at_once(sage_server):
    script = f"""
import os, sys
from gnnserve_client import Client, UnavailableError
with Client({sage_server.address!r}) as client:
    client.predict([1])
    if not (child := os.fork()):
        try:
            client.predict([1])
        except UnavailableError as error:
            client.close()
            print(error, flush=True)
        os._exit(0)
    os.waitpid(child, 0)
    print(len(client.predict([1, 2])), "torch" in sys.modules)
"""
    child, parent = run(sys.executable, "-c", script).stdout.splitlines()
    assert "before a fork" in child
    assert parent == "2 False"


def test_a_port_is_not_wrapped_round_and_a_huge_timeout_does_not_overflow(connect, sage_server):
    with pytest.raises(sdk.InvalidRequestError, match="at most 65535"):
        connect(f"127.0.0.1:{65536 + int(sage_server.address.split(':')[1])}")
    assert len(connect(sage_server.address, timeout=1e30).predict([1])) == 1
