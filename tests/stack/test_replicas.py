"""The replicas file, with TLS and a token file, while its containers are killed and paused."""

import trustme

from gnnserve_client import Client, Tls
from tests.live.ledger import Ledger
from tests.replicas.traffic import Traffic
from tests.stack.compose import ADDRESSES, REPLICAS


def test_no_read_fails_and_no_change_is_lost_while_one_is_killed_and_the_other_paused(stack):
    ledger = Ledger(stack.folder / "users.bundle", 2000)
    secrets, authority = stack.folder / "deploy/secrets", trustme.CA()
    authority.cert_pem.write_to_path(secrets / "ca.pem")
    identity = authority.issue_cert("127.0.0.1")
    identity.cert_chain_pems[0].write_to_path(secrets / "server.pem")
    identity.private_key_pem.write_to_path(secrets / "server.key")
    (secrets / "write").write_text("w\n")
    stack.configure(
        REPLICAS,
        BUNDLE="./users.bundle",
        POSTGRES_PASSWORD="chosen",
        GNNSERVE_TLS_CERT="/secrets/server.pem",
        GNNSERVE_TLS_KEY="/secrets/server.key",
        GNNSERVE_WRITE_TOKEN_FILE="/secrets/write",
        GNNSERVE_CLIENT_TLS_CA="/secrets/ca.pem",
    )
    stack.up(*ADDRESSES)
    assert "is serving" in stack.inside("gnnserve", "reload", service="gnnserve-2")

    options = {"tls": Tls(ca=secrets / "ca.pem"), "token": "w"}
    with Client(list(ADDRESSES.values()), **options) as client, Traffic(client, ledger) as traffic:
        traffic.wait_for_changes()
        stack.compose("kill", "gnnserve")
        traffic.wait_for_changes()
        stack.up("gnnserve")

        stack.compose("pause", "gnnserve-2")
        try:
            traffic.wait_for_changes()
        finally:
            stack.compose("unpause", "gnnserve-2")
        traffic.wait_for_changes()

    for address in ADDRESSES.values():
        with Client(address, **options) as replica:
            traffic.assert_all_changes_are_in(replica)
    traffic.assert_every_read_was_exact()
