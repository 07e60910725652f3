"""HTTP has the tokens, the TLS and the limits of gRPC, and keeps other sites' pages out."""

import gzip
import socket
import ssl

import pytest
import trustme

import gnnserve
from tests.gate import HELD, GatedServer
from tests.http.calling import call, send
from tests.servers import Served, ServedBundle
from tests.transport.test_rotation import issue
from tests.waiting import PATIENCE_SECONDS, wait_until

ONE = {"ids": [1]}


def connect(served):
    host, _, port = served.http_address.rpartition(":")
    return socket.create_connection((host, int(port)), PATIENCE_SECONDS)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:80", "Origin": "http://[::1]:80"}, 200),
        ({"Content-Type": "application/json; charset=utf-8"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ],
    ids=str,
)
def test_only_its_own_pages_may_use_it(web, headers, status):
    infer = {"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1], "data": [1]}]}
    for path, body in (("/v1/predict", ONE), ("/v2/models/default/infer", infer)):
        reply = send(web, path, body, headers)
        assert reply.status == status
        assert "Access-Control-Allow-Origin" not in reply.headers
    assert send(web, "/", headers=headers).status == (403 if status == 403 else 200)


def test_a_listed_name_may_be_used(sage):
    with Served(*sage[:2], http_port=0, http_hosts="GNN.internal") as served:
        assert send(served, "/v1/predict", ONE, {"Host": "gnn.internal:8080"}).status == 200
        assert "--http-hosts" in send(served, "/v1/predict", ONE, {"Host": "other"}).body["error"]


def test_tokens(sage, tmp_path):
    tokens = {"read_token": "reader", "write_token": "writer"}
    with Served(*sage[:2], http_port=0, state_dir=tmp_path, **tokens) as served:

        def statuses(path, body=None):
            headers = [{}, *({"Authorization": f"Bearer {t}"} for t in ("é", "reader", "writer"))]
            return [send(served, path, body, each).status for each in headers]

        for path in ("/v1/describe", "/metrics", "/v2/models/default"):
            assert statuses(path) == [401, 401, 200, 200]
        for name in ("update", "get_nodes", "changes"):
            assert statuses(f"/v1/{name}", {}) == [401, 401, 403, 200]
        for path in ("/", "/openapi.json", "/v2/health/ready"):
            assert statuses(path) == [200] * 4


def test_mutual_tls_takes_new_certificates_at_a_reload(sage_bundle, tmp_path):
    authorities = trustme.CA(), trustme.CA()
    old, new = (issue(each, tmp_path / name) for each, name in zip(authorities, "ab", strict=True))
    own = issue(authorities[0], tmp_path / "server")
    flags = {"tls_cert": own.cert, "tls_key": own.key, "tls_client_ca": own.ca}

    def may_read(trusted, identity):
        context = ssl.create_default_context(cafile=trusted.ca)
        if identity:
            context.load_cert_chain(identity.cert, identity.key)
        try:
            return send(served, "/v1/predict", ONE, tls=context).status == 200
        except OSError:
            return False

    with ServedBundle(sage_bundle, http_port=0, client={"tls": old}, **flags) as served:
        tries = (old, old), (old, None), (old, new), (new, old), (new, new)
        assert [may_read(*each) for each in tries] == [True, False, False, False, False]
        served.client.describe()
        issue(authorities[1], tmp_path / "server")
        served.client.reload()
        assert [may_read(*each) for each in tries] == [False, False, False, False, True]


def test_limits_on_a_request(sage, monkeypatch):
    with Served(*sage[:2], http_port=0, max_message_size="4KiB", max_ids_per_call=10) as served:
        padded = b'{"ids": [1]}' + b" " * 5000
        for body, headers, flag in (
            (padded, {}, "--max-message-size"),
            (gzip.compress(padded), {"Content-Encoding": "gzip"}, "--max-message-size"),
            ({"ids": [1] * 11}, {}, "--max-ids-per-call"),
        ):
            failure = send(served, "/v1/predict", body, headers).body
            assert failure["reason"] == "OVER_LIMIT" and flag in failure["error"]
        monkeypatch.setattr("gnnserve.frontend.limits.MIN_VALUES", 0)
        assert "separate values" in send(served, "/v1/predict", {"ids": [[]] * 300}).body["error"]


def test_a_deadline_or_a_hang_up_takes_a_call_out_of_the_queue(pool):
    with GatedServer(http_port=0) as served:
        served.hold(pool)
        late = send(served, "/v1/predict", ONE, {"X-Timeout-Seconds": "0.5"})
        assert (late.status, late.body["reason"]) == (504, "EXPIRED")
        wait_until(lambda: not served.queued())
        with connect(served) as peer:
            head = b"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 11\r\n"
            peer.sendall(head + b'Content-Type: application/json\r\n\r\n{"ids":[2]}')
            wait_until(served.queued)
        wait_until(lambda: not served.queued())
        served.gate.released.set()
        call(served, "predict", ids=[5])
        assert served.gate.batches == [[HELD], [5]]


def test_calls_beyond_the_limit_are_refused_and_a_stop_lets_the_others_finish(pool):
    with GatedServer(http_port=0, max_concurrent_rpcs=2) as served, connect(served):
        served.hold(pool)
        waiting = [pool.submit(call, served, "predict", ids=[id]) for id in (1, 2)]
        wait_until(lambda: served.queued() == 2)
        assert send(served, "/v1/predict", ONE).status == 429
        stopping = pool.submit(served.server.stop)
        wait_until(lambda: not served.metric("gnnserve_serving"))
        served.gate.released.set()
        assert [each.result()["outputs"] for each in waiting] == [[[2]], [[4]]]
        stopping.result(PATIENCE_SECONDS)


def test_connections_are_bounded_and_a_silent_one_is_dropped(sage, monkeypatch, caplog):
    monkeypatch.setattr("gnnserve.frontend.http.http_server._HANDSHAKE_SECONDS", 1)
    with Served(*sage[:2], http_port=0, max_connections=1) as served:
        with connect(served) as silent:
            with pytest.raises(OSError):
                send(served, "/v1/predict", ONE)
            assert silent.recv(1) == b""
        with connect(served) as garbled:
            garbled.sendall(b"\x16\x03 not HTTP\r\n\r\n")
            assert b" 400 " in garbled.recv(100)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_taken_port_is_named(sage, web):
    with pytest.raises(gnnserve.ConfigError, match="Change --http-port"):
        Served(*sage[:2], http_port=web.http_address.rpartition(":")[2])
