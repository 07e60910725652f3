"""Both ports bound their connections, and no idle peer keeps a caller out or the server up."""

import socket
import threading
from contextlib import ExitStack

import pytest

from gnnserve_client import Client, OverloadedError, UnavailableError
from tests.gate import HELD, GatedServer
from tests.servers import Served, fetch
from tests.waiting import PATIENCE_SECONDS, wait_until


def connection_to(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), PATIENCE_SECONDS)


@pytest.mark.slow
def test_idle_connections_give_way_to_a_scrape(sage):
    with Served(*sage[:2]) as served, ExitStack() as stack:
        threads = threading.active_count()
        idle = [stack.enter_context(connection_to(served.metrics_address)) for _ in range(200)]
        assert fetch(f"http://{served.metrics_address}/health") == "SERVING\n"
        wait_until(lambda: threading.active_count() <= threads + 64)
        for each in idle[: 200 - 64]:
            each.setblocking(False)
            assert each.recv(1) == b""  # The server has closed it.


@pytest.mark.slow_after_first
@pytest.mark.parametrize("limited_by", ["the flag", "the open files"])
def test_connections_past_the_limit_are_closed_while_the_others_work(sage, limited_by, monkeypatch):
    options = {"max_connections": 3}
    if limited_by == "the open files":
        options = {}
        monkeypatch.setattr("resource.getrlimit", lambda _: (12, 12))
    with Served(*sage[:2], **options) as served, ExitStack() as stack:
        clients = [stack.enter_context(Client(served.address, retries=0)) for _ in range(4)]
        for client in clients[:3]:
            client.predict([0])
        with pytest.raises(UnavailableError):
            clients[3].predict([0])
        assert len(clients[0].predict([0])) == 1
        clients[0].close()
        assert clients[3].wait_ready() is None


def test_rpcs_past_the_limit_are_refused_and_one_connection_cannot_take_them_all(pool):
    with GatedServer(max_concurrent_rpcs=4) as served, ExitStack() as stack:
        greedy, second, third = (
            stack.enter_context(Client(served.address, merge=False, retries=retries))
            for retries in (8, 0, 0)  # gRPC may refuse a stream that is at its connection's limit.
        )
        calls = [pool.submit(greedy.predict, [HELD])]
        assert served.gate.entered.wait(PATIENCE_SECONDS)
        calls += [pool.submit(greedy.predict, [node]) for node in range(5)]
        wait_until(lambda: served.queued() == 1)
        calls += [pool.submit(second.predict, [node]) for node in range(2)]
        wait_until(lambda: served.queued() == 3)
        with pytest.raises(OverloadedError):
            third.describe()
        served.gate.released.set()
        assert [call.result().outputs.item() / 2 for call in calls] == [HELD, 0, 1, 2, 3, 4, 0, 1]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("greeting", [b"", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"])
def test_a_silent_peer_does_not_hold_up_a_stop_but_a_call_does(greeting, pool):
    with GatedServer(shutdown_grace_seconds=3600) as served, connection_to(served.address) as peer:
        peer.sendall(greeting)
        statuses, call = served.watch_health(), served.hold(pool)
        assert next(statuses) == "SERVING"
        stopping = pool.submit(served.server.stop)
        assert list(statuses) == ["NOT_SERVING"]
        served.gate.released.set()
        assert call.result().item() == 2 * HELD
        stopping.result(8)  # gRPC itself would drop either peer only after 10 s or more.
