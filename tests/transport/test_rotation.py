"""Tokens and certificates are replaced by a reload, and no call fails meanwhile."""

import os
import shutil
import signal
import threading

import pytest
import trustme

from gnnserve_client import AuthError, Client, InvalidRequestError, Tls, UnavailableError
from tests.servers import Command, Served, ServedBundle
from tests.waiting import until


def may_read(served, **options):
    """Each call makes a new connection, and so a new handshake."""
    with Client(served.address, retries=0, **options) as client:
        try:
            return len(client.predict([0])) == 1
        except (AuthError, UnavailableError):
            return False


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_file_holds_a_token_on_each_line(sage, tmp_path, encoding):
    (file := tmp_path / "tokens").write_bytes("one\r\n\r\n two \r\nthree".encode(encoding))
    with Served(*sage[:2], read_token_file=file) as served:
        tried = ["one", "two", "three", "four", "onetwo", None]
        assert [token for token in tried if may_read(served, token=token)] == tried[:3]


def test_tokens_are_rotated_in_two_reloads(sage_bundle, tmp_path):
    (read := tmp_path / "read").write_text("old\n")
    (write := tmp_path / "write").write_text("writer\n")
    flags = {"read_token_file": read, "write_token_file": write, "client": {"token": "writer"}}
    with ServedBundle(sage_bundle, **flags) as served:
        read.write_text("old\nnew\n")
        assert not may_read(served, token="new")
        served.client.reload()
        assert may_read(served, token="old") and may_read(served, token="new")
        read.write_text("new\n")
        write.write_text("next\n")
        served.client.reload()
        assert [may_read(served, token=each) for each in ("old", "new", "next")] == [0, 1, 1]
        with pytest.raises(AuthError):
            served.client.describe()  # An open connection gives no right to stay.


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("content", "cause"),
    [("\n", "is empty"), ("new\nwith space\n", "line 2 of")],
)
def test_a_bad_file_changes_nothing_and_opens_nothing(
    sage_bundle, tmp_path, content, cause, caplog
):
    (file := tmp_path / "read").write_text("old")
    flags = {"read_token_file": file, "write_token": "w", "client": {"token": "w"}}
    with ServedBundle(sage_bundle, **flags) as served:
        file.write_text(content)
        with pytest.raises(InvalidRequestError, match=f"old tokens.*still in use.*{cause}"):
            served.client.reload()
        assert [may_read(served, token=each) for each in ("old", "new", None)] == [1, 0, 0]
        assert served.metric("gnnserve_chores_total", chore="reload", result="failed") == 1
    assert "with space" not in caplog.text


@pytest.mark.parametrize("kind", ["a pipe", "a file that is deleted"])
def test_a_token_that_cannot_be_read_again_stays(sage_bundle, tmp_path, kind, pool, caplog):
    file = tmp_path / "read"
    if kind == "a pipe":
        os.mkfifo(file)
        pool.submit(file.write_text, "old")
    else:
        file.write_text("old")
    flags = {"read_token_file": file, "write_token": "w", "client": {"token": "w"}}
    with ServedBundle(sage_bundle, **flags) as served:
        if kind != "a pipe":
            file.unlink()
        served.client.reload()
        assert [may_read(served, token=each) for each in ("old", None)] == [1, 0]
    assert f"{file} is gone or is not a plain file" in caplog.text


def test_a_token_is_revoked_even_if_the_bundle_is_damaged(sage_bundle, tmp_path):
    bundle, file = shutil.copytree(sage_bundle, tmp_path / "bundle"), tmp_path / "read"
    file.write_text("leaked")
    with ServedBundle(
        bundle, read_token_file=file, write_token="w", client={"token": "w"}
    ) as served:
        file.write_text("new")
        (bundle / "manifest.json").unlink()
        with pytest.raises(InvalidRequestError, match="old model is still serving"):
            served.client.reload()
        assert not may_read(served, token="leaked")


def issue(authority, folder):
    """Write an authority's certificate, and one that it has signed. Return them for a client."""
    folder.mkdir(exist_ok=True)
    signed = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    signed.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    signed.private_key_pem.write_to_path(folder / "key.pem")
    return Tls(ca=folder / "ca.pem", cert=folder / "cert.pem", key=folder / "key.pem")


@pytest.mark.slow
def test_sighup_takes_new_certificates_while_calls_go_on(sage_bundle, tmp_path, pool):
    authorities = trustme.CA(), trustme.CA()
    old, new = (issue(each, tmp_path / name) for each, name in zip(authorities, "ab", strict=True))
    own, over = issue(authorities[0], tmp_path / "server"), threading.Event()
    flags = "--tls-cert", own.cert, "--tls-key", own.key, "--tls-client-ca", own.ca
    with (
        Command("serve", sage_bundle, *flags) as served,
        Client(served.address, tls=old, retries=0) as connected,
    ):
        connected.predict([0])
        calls = pool.submit(lambda: [connected.predict([0]) for _ in until(over)])
        try:
            shutil.copy(new.key, own.key)  # This is half of a rotation.
            served.process.send_signal(signal.SIGHUP)
            served.wait_for("The reload failed.*is not the private key of")
            assert may_read(served, tls=old) and not may_read(served, tls=new)

            issue(authorities[1], tmp_path / "server")
            served.process.send_signal(signal.SIGHUP)
            served.wait_for("has taken over")
            assert may_read(served, tls=new)
            assert not may_read(served, tls=Tls(ca=new.ca, cert=old.cert, key=old.key))
            assert not may_read(served, tls=Tls(ca=new.ca))
        finally:
            over.set()
        assert calls.result()
