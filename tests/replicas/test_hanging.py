"""A client leaves a server that hangs, and stays with one that is only slow."""

import socket

import pytest

from gnnserve_client import Client, _watchdog
from tests.gate import HELD, GatedServer
from tests.graphs import assert_exact
from tests.live.logs import new_node
from tests.replicas.relay import Relay
from tests.waiting import PATIENCE_SECONDS, free_ports, wait_until

CALLS = "gnnserve_request_duration_seconds_count"


@pytest.fixture
def silent():
    """An address that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.slow_after_first
@pytest.mark.parametrize("method", ["is_serving", "wait_ready"])
def test_a_wait_for_a_server_looks_past_one_that_hangs(connect, sage_server, silent, method):
    client = connect([silent, sage_server.address])
    for _ in range(2):  # One of the two begins at the silent address.
        assert getattr(client, method)(timeout=4) is not False


def test_wait_ready_looks_past_an_address_that_refuses(connect, sage_server):
    client = connect([f"127.0.0.1:{free_ports(1)[0]}", sage_server.address])
    assert [client.wait_ready(4), client.wait_ready(4)] == [None, None]


@pytest.mark.slow
def test_a_read_looks_past_an_address_that_never_answers(connect, sage, sage_server, silent):
    client = connect([silent, sage_server.address], timeout=4)
    for node in range(4):
        assert_exact(client.predict([node]).outputs, sage[2][[node]])


@pytest.mark.slow
def test_calls_leave_a_replica_that_freezes_and_come_back_when_it_thaws(connect, replica):
    working, hung = replica(), replica()
    with Relay(hung.address) as relay:
        client = connect([relay.address, working.address], timeout=15)
        assert [client.update(new_node(id)) for id in (500, 501)] == [1, 2]
        relay.freeze()
        assert [client.update(new_node(id)) for id in (502, 503, 504)] == [3, 4, 5]
        relay.thaw()  # The update that was left behind may arrive now, and must not apply again.
        wait_until(lambda: client.predict([504]) and hung.metric(CALLS, method="Predict"))
        assert client.ids()[400:] == [500, 501, 502, 503, 504]
        assert client.describe().graph_version == 5


@pytest.mark.slow
def test_merged_calls_leave_a_replica_that_freezes(sage, sage_server, pool):
    with (
        Relay(sage_server.address) as relay,
        Client([relay.address, sage_server.address], timeout=15) as client,
    ):
        list(pool.map(client.predict, [[0]] * 64))
        relay.freeze()
        for node, answer in enumerate(pool.map(client.predict, [[node] for node in range(200)])):
            assert_exact(answer.outputs, sage[2][[node]])


@pytest.mark.slow
def test_a_slow_call_is_neither_cut_short_nor_sent_twice(pool, monkeypatch):
    def counted(address, seconds):
        checks.append(address)
        return check(address, seconds)

    checks, check = [], _watchdog._check
    monkeypatch.setattr(_watchdog, "_check", counted)
    with GatedServer() as a, GatedServer() as b, Client([a.address, b.address]) as client:
        call = pool.submit(client.predict, [HELD], timeout=PATIENCE_SECONDS)
        wait_until(lambda: len(checks) >= 2)
        for each in (a, b):
            each.gate.released.set()
        assert call.result().outputs.item() == 2 * HELD
        assert a.gate.batches + b.gate.batches == [[HELD]]
        assert a.metric(CALLS) + b.metric(CALLS) == 1
