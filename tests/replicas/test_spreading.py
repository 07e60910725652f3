"""The SDK over several servers: as a list, and behind a DNS name."""

import socket
import struct
import threading
from contextlib import ExitStack, suppress

import pytest

from gnnserve.storage.bundle import load_bundle
from gnnserve_client import Client, InvalidRequestError, UnavailableError
from tests.live.logs import new_node
from tests.replicas.relay import Relay
from tests.servers import ServedBundle
from tests.waiting import PATIENCE_SECONDS, free_ports, rounds, until, wait_until

HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]


class Dns(ExitStack):
    """A name server on loopback, for which every name has the IPv4 addresses in `hosts`."""

    def __init__(self, hosts):
        super().__init__()
        self.hosts, [self.port], closed = hosts, free_ports(1), threading.Event()
        self.lookups = 0
        self._socket = self.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        self._socket.bind(("127.0.0.1", 0))
        self._socket.settimeout(0.05)
        self.address = f"dns://127.0.0.1:{self._socket.getsockname()[1]}/replicas.test:{self.port}"
        (thread := threading.Thread(target=self._answer, args=[closed])).start()
        self.callback(thread.join)
        self.callback(closed.set)

    def _answer(self, closed):
        for _ in until(closed, 400):
            with suppress(TimeoutError):
                query, asker = self._socket.recvfrom(512)
                question = query[12 : query.index(0, 12) + 5]
                wants_ipv4 = question[-4:-2] == b"\0\1"
                hosts = self.hosts if wants_ipv4 else []
                self.lookups += wants_ipv4
                head = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0) + question
                record = struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4)
                records = (record + socket.inet_aton(host) for host in hosts)
                self._socket.sendto(head + b"".join(records), asker)


@pytest.fixture
def dns():
    try:
        socket.create_server((HOSTS[0], 0)).close()
    except OSError:
        pytest.skip(f"needs the loopback address {HOSTS[0]}")
    with Dns(HOSTS[:2]) as server:
        yield server


def answered(served):
    return served.metric("gnnserve_request_duration_seconds_count", method="Predict", code="OK")


def shares(client, servers):
    before = [answered(each) for each in servers]
    for _ in range(12):
        client.predict([0])
    return [answered(each) - count for each, count in zip(servers, before, strict=True)]


@pytest.mark.slow
def test_a_list_is_taken_in_turn_without_one_that_has_gone_until_it_is_back(connect, replica):
    a, b, c = replica(), replica(), replica()
    client = connect([a.address, b.address, c.address])
    assert shares(client, [a, b, c]) == [4, 4, 4]
    c.close()
    assert min(shares(client, [a, b])) >= 4
    assert client.is_serving()
    c = replica(port=int(c.address.rpartition(":")[2]))
    wait_until(lambda: shares(client, [a, b, c]) == [4, 4, 4])


@pytest.mark.slow
def test_a_replica_that_cannot_catch_up_is_passed_over(connect, sage_bundle, replica):
    with ServedBundle(sage_bundle) as stuck:
        good = replica()
        version, client = good.client.update(new_node(500)), connect([stuck.address, good.address])
        assert {client.predict([0], min_version=version).graph_version for _ in range(4)} == {1}
        assert stuck.metric("gnnserve_request_duration_seconds_count", code="UNAVAILABLE")


@pytest.mark.slow
def test_a_dns_name_is_taken_in_turn_and_looked_up_again(connect, replica, dns):
    a, b = (replica(host=host, port=dns.port, max_connection_seconds=1) for host in HOSTS[:2])
    client = connect(dns.address)
    wait_until(lambda: shares(client, [a, b]) == [6, 6])
    c, dns.hosts = replica(host=HOSTS[2], port=dns.port), HOSTS
    wait_until(lambda: shares(client, [a, b, c]) == [4, 4, 4])
    a.close()
    for id in range(500, 506):
        client.update(new_node(id))
        assert client.predict([id]).found.all()


@pytest.mark.slow
def test_the_chunks_of_a_call_stay_with_one_replica(connect, replica, dns):
    a, b = (replica(host=host, port=dns.port, max_ids_per_call=40) for host in HOSTS[:2])
    client = connect(dns.address)
    wait_until(lambda: shares(client, [a, b]) == [6, 6])
    client.describe()  # which tells it the limit
    before = answered(a)
    assert len(client.predict(range(400)).ids) == 400
    assert answered(a) - before in (0, 10)


@pytest.mark.slow
def test_behind_a_dns_name_no_call_goes_to_a_replica_that_is_warming_up(
    replica, dns, pool, monkeypatch
):
    def held(path):
        entered.set()
        assert go.wait(PATIENCE_SECONDS)
        return load_bundle(path)

    entered, go = threading.Event(), threading.Event()
    warm = replica(host=HOSTS[0], port=dns.port)
    monkeypatch.setattr("tests.servers.load_bundle", held)
    cold = pool.submit(replica, host=HOSTS[1], port=dns.port)
    try:
        assert entered.wait(PATIENCE_SECONDS)
        with Client(dns.address, retries=0) as client:
            assert shares(client, [warm]) == [12]
            warm.close()
            wait_until(lambda: not _is_serving(client))
            go.set()
            client.wait_ready()
    finally:
        go.set()
        cold.result()


def _is_serving(client):
    with suppress(UnavailableError):
        return client.is_serving()


@pytest.mark.slow
@pytest.mark.parametrize("order", ["reload", "snapshot"])
def test_an_order_for_one_server_never_goes_to_one_by_chance(
    connect, replica, dns, order, tmp_path, monkeypatch
):
    def look_up(host, *_, **__):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, 0)) for each in HOSTS]

    served = replica(state_dir=tmp_path)
    assert getattr(connect(served.address.replace("127.0.0.1", "localhost")), order)()
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    twice = [served.address] * 2
    for address in (twice, f"ipv4:{','.join(twice)}", dns.address, "two.test:50051"):
        with pytest.raises(InvalidRequestError, match=r"single address|any of several"):
            getattr(connect(address), order)()
    monkeypatch.undo()
    assert served.metric("gnnserve_chores_total") == 1


@pytest.mark.slow
@pytest.mark.parametrize("had_a_server", [False, True])
def test_a_name_that_has_had_no_address_is_found_once_it_is_back(
    connect, replica, dns, had_a_server
):
    dns.hosts, client = HOSTS[:1], connect(dns.address)
    if had_a_server:
        with replica(host=HOSTS[0], port=dns.port):
            client.wait_ready()
    dns.hosts, dns.lookups = [], 0
    for _ in rounds():  # After so many failures, gRPC would leave the name alone for 20 s or more.
        with pytest.raises(UnavailableError):
            client.predict([0])
        if dns.lookups >= 8:
            break
    served, dns.hosts = replica(host=HOSTS[1], port=dns.port), HOSTS[1:2]
    client.wait_ready(10)
    assert shares(client, [served]) == [12]


@pytest.mark.slow
def test_behind_a_dns_name_calls_leave_a_replica_that_has_frozen(connect, replica, dns):
    working, hung = replica(host=HOSTS[0], port=dns.port), replica()
    with Relay(hung.address, HOSTS[1], dns.port) as relay:
        client = connect(dns.address, timeout=15)
        wait_until(lambda: shares(client, [working, hung]) == [6, 6])
        relay.freeze()
        assert shares(client, [working, hung]) == [12, 0]
