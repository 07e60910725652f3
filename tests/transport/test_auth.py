"""TLS, mutual TLS and tokens: in the server, the SDK and the commands."""

import asyncio
import json
import logging
import os

import grpc
import pytest
import trustme

import gnnserve
from gnnserve.config import Config
from gnnserve_client import (
    AsyncClient,
    AuthError,
    Change,
    Client,
    InvalidRequestError,
    Tls,
    UnavailableError,
)
from gnnserve_client.wire import SERVICE
from tests.graphs import assert_exact
from tests.servers import Command, Served, cli, fetch
from tests.waiting import run

READ, WRITE = "read-0f3a", "write-77c1"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """ca signs server and client. other-ca signs stranger."""
    folder, ca, other = tmp_path_factory.mktemp("pems"), trustme.CA(), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    other.cert_pem.write_to_path(folder / "other-ca.pem")
    for name, issuer in (("server", ca), ("client", ca), ("stranger", other)):
        leaf = issuer.issue_cert("127.0.0.1", f"{name}.test")
        leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


@pytest.fixture(scope="module")
def tls(pems):
    return {"tls_cert": pems / "server.pem", "tls_key": pems / "server.key"}


@pytest.fixture(scope="module")
def guarded(sage):
    with Served(*sage[:2], read_token=READ, write_token=WRITE) as served:
        yield served


def predict(address, **options):
    with Client(address, retries=0, timeout=10, **options) as client:
        return client.predict([7, 3]).outputs


def test_tls_serves_both_clients_and_only_those_who_trust_it(sage, pems, tls):
    trusting = Tls(ca=pems / "ca.pem")

    async def predict_async():
        async with AsyncClient(served.address, tls=trusting) as client:
            return (await client.predict([7, 3])).outputs

    with Served(*sage[:2], **tls) as served:
        assert_exact(predict(served.address, tls=trusting), sage[2][[7, 3]])
        assert_exact(asyncio.run(predict_async()), sage[2][[7, 3]])
        assert len(predict(served.address, tls=Tls(trusting.ca, server_name="server.test"))) == 2
        for settings, hint in [
            (False, "may need TLS"),
            (True, "not trusted"),
            (Tls(pems / "other-ca.pem"), "not trusted"),
            (Tls(trusting.ca, server_name="other.test"), "for another name"),
        ]:
            with pytest.raises(UnavailableError, match=hint):
                predict(served.address, tls=settings)


def test_tls_against_a_plain_server_says_so(sage_server):
    with pytest.raises(UnavailableError, match="does not speak TLS"):
        predict(sage_server.address, tls=True)


@pytest.mark.slow
def test_mutual_tls_takes_only_clients_that_its_authority_signed(sage, pems, tls):
    def identity(name):
        return Tls(pems / "ca.pem", pems / f"{name}.pem", pems / f"{name}.key")

    with Served(*sage[:2], **tls, tls_client_ca=pems / "ca.pem") as served:
        assert_exact(predict(served.address, tls=identity("client")), sage[2][[7, 3]])
        for settings in (Tls(pems / "ca.pem"), identity("stranger")):
            with pytest.raises(UnavailableError, match="client certificate"):
                predict(served.address, tls=settings)
        assert served.metric("gnnserve_nodes_total") == 2


@pytest.mark.parametrize("token", [READ, WRITE, f"{READ}\n"])
def test_either_token_reads(sage, guarded, token):
    assert_exact(predict(guarded.address, token=token), sage[2][[7, 3]])


@pytest.mark.parametrize("token", [None, READ[:-1], READ + "0", READ.upper()])
def test_a_wrong_token_is_refused_counted_and_never_logged(guarded, token, caplog):
    caplog.set_level(logging.INFO, "gnnserve")
    calls = "gnnserve_request_duration_seconds_count"
    before = guarded.metric(calls, code="UNAUTHENTICATED")
    with pytest.raises(AuthError, match="missing or wrong") as caught:
        predict(guarded.address, token=token)
    assert guarded.metric(calls, code="UNAUTHENTICATED") == before + 1
    assert caught.value.request_id in caplog.text
    assert READ[:-1] not in (caplog.text + str(caught.value)).lower()


def test_every_rpc_but_the_health_checks_needs_the_token(guarded):
    from gnnserve.frontend.kserve.open_inference_pb2 import DESCRIPTOR as KSERVE
    from gnnserve_client.wire import pb

    def is_open(service, method):
        try:
            channel.unary_unary(f"/{service}/{method.name}")(b"", timeout=10)
        except grpc.RpcError as error:
            return error.code() is not grpc.StatusCode.UNAUTHENTICATED
        return True

    services = {SERVICE: pb.DESCRIPTOR, "inference.GRPCInferenceService": KSERVE}
    with grpc.insecure_channel(guarded.address) as channel:
        opened = [
            method.name
            for name, file in services.items()
            for service in file.services_by_name.values()
            for method in service.methods
            if is_open(name, method)
        ]
    assert opened == ["ServerLive", "ServerReady", "ModelReady"]
    assert guarded.client.is_serving()
    assert fetch(f"http://{guarded.metrics_address}/health") == "SERVING\n"


def test_a_large_request_without_a_token_is_refused_too(guarded):
    with grpc.insecure_channel(guarded.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"/{SERVICE}/Predict")(bytes(30_000_000), timeout=30)
    assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED


def test_a_write_token_alone_leaves_reads_open(sage):
    with Served(*sage[:2], write_token=WRITE) as served:
        assert len(predict(served.address)) == 2


def test_a_token_leaves_the_machine_only_under_tls_or_when_told_to():
    with pytest.raises(AuthError, match="clear text"):
        Client(["127.0.0.1:1", "gnn.invalid:50051"], token=READ)
    for permission in ({"tls": True}, {"allow_insecure_token": True}):
        Client("gnn.invalid:50051", token=READ, **permission).close()  # which never connects


@pytest.mark.slow_after_first
@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_as_editors_save_it(sage, tmp_path, encoding):
    (tmp_path / "token").write_bytes(f"{READ}\r\n".encode(encoding))
    with Served(*sage[:2], read_token_file=tmp_path / "token") as served:
        assert len(predict(served.address, token=READ)) == 2
        with pytest.raises(AuthError):
            predict(served.address)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tls_cert": "server.pem"}, "--tls-cert needs --tls-key"),
        ({"tls_client_ca": "ca.pem"}, "--tls-client-ca needs --tls-cert"),
        ({"tls_cert": "server.pem", "tls_key": "client.key"}, "not the private key of"),
        ({"tls_cert": "server.key", "tls_key": "server.key"}, "not a certificate"),
        ({"tls_cert": "absent.pem", "tls_key": "server.key"}, "cannot read absent.pem"),
        ({"tls_cert": "server.pem", "tls_key": "-----BEGIN hush"}, "given as a path"),
        ({"read_token": "hush hush"}, "printable ASCII"),
        ({"read_token": ""}, "printable ASCII"),
        ({"read_token_file": os.devnull}, "must hold one token"),
        ({"read_token_file": "hush"}, "cannot read the token file"),
        ({"write_token": "hush", "write_token_file": "ca.pem"}, "not both"),
    ],
)
def test_a_bad_setting_stops_the_server_and_shows_no_secret(
    sage, pems, monkeypatch, settings, words
):
    monkeypatch.chdir(pems)
    with pytest.raises(gnnserve.ConfigError, match=words) as caught:
        Served(*sage[:2], **settings)
    assert "hush" not in str(caught.value) + repr(Config.parse({"read_token": "hush"}))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["rsa:2048", "P-256", "P-384", "P-521", "ed25519"])
def test_a_kind_of_key_either_works_or_is_refused_at_the_start(sage, program, tmp_path, kind):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    new_key = ["ec", "-pkeyopt", f"ec_paramgen_curve:{kind}"] if kind[0] == "P" else [kind]
    files = ["-subj", "/CN=gnn.test", "-nodes", "-keyout", key, "-out", cert]
    run(program("openssl"), "req", "-x509", "-newkey", *new_key, *files, check=True)
    if kind in ("P-521", "ed25519"):
        with pytest.raises(gnnserve.ConfigError, match="use RSA, P-256 or P-384"):
            Served(*sage[:2], tls_cert=cert, tls_key=key)
    else:
        with Served(*sage[:2], tls_cert=cert, tls_key=key) as served:
            assert len(predict(served.address, tls=Tls(cert, server_name="gnn.test"))) == 2


def test_a_client_checks_its_secrets_without_showing_them(pems):
    for options in (
        {"token": "hush\nhush"},
        {"tls": Tls(cert=pems / "client.pem")},
        {"tls": Tls(ca=pems / "client.key")},
        {"tls": Tls(cert=pems / "client.pem", key=pems / "server.key")},
    ):
        with pytest.raises(AuthError) as caught:
            Client(**options)
        assert "hush" not in str(caught.value)


@pytest.mark.slow
def test_the_commands_speak_mutual_tls_with_a_token(sage, sage_bundle, pems, program):
    settings = {
        "GNNSERVE_TLS_CERT": "server.pem",
        "GNNSERVE_TLS_KEY": "server.key",
        "GNNSERVE_TLS_CLIENT_CA": "ca.pem",
        "GNNSERVE_READ_TOKEN": READ,
    }
    flags = ["--tls-ca", "ca.pem", "--tls-cert", "client.pem", "--tls-key", "client.key"]

    def command(*arguments, **env):
        return cli(*arguments, cwd=pems, env=os.environ | env)

    with Command("serve", sage_bundle, env=settings, cwd=pems) as server:
        asking = ["predict", 7, "--json", "--address", server.address, *flags]
        answer = command(*asking, GNNSERVE_READ_TOKEN=READ)
        assert json.loads(answer.stdout)["outputs"][0] == pytest.approx(sage[2][7], abs=1e-4)
        assert "error: the token is missing or wrong" in command(*asking).stderr
        assert command("health", server.address, *flags).stdout == "SERVING\n"
        # As in its container, where there is no client certificate.
        port = server.metrics_address.split(":")[1]
        assert command("health", **settings, GNNSERVE_METRICS_PORT=port).stdout == "SERVING\n"

        grpcurl = [program("grpcurl"), "-cacert=ca.pem", "-cert=client.pem", "-key=client.key"]
        header = f"authorization: Bearer {READ}"
        described = run(*grpcurl, "-H", header, server.address, f"{SERVICE}/Describe", cwd=pems)
        assert json.loads(described.stdout)["plan"] == "layered"
    assert READ not in server.output
    assert "No such option" in command("serve", sage_bundle, "--read-token", READ).stderr


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("settings", "token", "refusal"),
    [
        ({}, None, None),
        ({"write_token": WRITE}, None, "BAD_TOKEN"),
        ({"write_token": WRITE, "read_token": READ}, READ, "WRITE_DENIED"),
        ({"read_token": READ}, READ, "WRITE_DENIED"),
        ({"host": "0.0.0.0"}, None, "WRITE_DENIED"),
        ({"host": "0.0.0.0", "write_token": WRITE}, WRITE, None),
        ({"host": "0.0.0.0", "allow_anonymous_writes": True}, None, None),
        ({"allow_anonymous_writes": True, "read_token": READ}, None, "BAD_TOKEN"),
    ],
)
def test_who_may_write(sage, tmp_path, settings, token, refusal):
    change = Change().add_edges([1], [2])
    with Served(*sage[:2], state_dir=tmp_path, client={"token": token}, **settings) as served:
        client = served.client
        if token or "read_token" not in settings:
            client.predict([2], assuming=change)  # which is a read
        if not refusal:
            assert client.update(change) == 1
        for write in (lambda: client.update(change), client.snapshot, client.reload)[not refusal :]:
            with pytest.raises(AuthError if refusal else InvalidRequestError) as caught:
                write()
            assert caught.value.reason == (refusal or "NO_BUNDLE")
