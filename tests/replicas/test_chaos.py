"""Three replicas under reads and writes, while one is killed and the database crashes."""

import os
from contextlib import ExitStack

import pytest

from gnnserve_client import Client
from tests.live.ledger import Ledger
from tests.replicas.traffic import WRITERS, Traffic
from tests.servers import Command
from tests.waiting import free_ports

ROUNDS = int(os.environ.get("ROUNDS", 1))


@pytest.mark.slow
@pytest.mark.timeout(400 * ROUNDS)
def test_no_read_fails_no_change_is_lost_or_doubled_and_all_end_exact(postgres, database, tmp_path):
    ledger, ports = Ledger(tmp_path / "bundle", 2000), free_ports(3)

    def start(at):
        flags = ["--port", ports[at], "--compact-after", 50 + 15 * at, "--database", database]
        flags += ["--state-dir", tmp_path / str(at)] * (at > 0)
        return stack.enter_context(Command("serve", ledger.bundle, *flags, ready=False))

    with ExitStack() as stack:
        replicas = [start(at) for at in range(3)]
        for each in replicas:
            each.client.wait_ready(120)
        client = stack.enter_context(Client([each.address for each in replicas]))
        with Traffic(client, ledger, seconds=400 * ROUNDS) as traffic:
            for victim in (turn % 3 for turn in range(1, ROUNDS + 1)):
                traffic.wait_for_changes()
                replicas[victim].process.kill()
                traffic.wait_for_changes()
                with postgres.away():
                    traffic.wait_for_more(traffic.refusals, WRITERS)
                    traffic.wait_for_more(traffic.reads)
                traffic.wait_for_changes()
                replicas[victim] = start(victim)
                replicas[victim].client.wait_ready(120)
            traffic.wait_for_changes()
        for each in replicas:
            traffic.assert_all_changes_are_in(each.client)

    traffic.assert_every_read_was_exact()
    assert "STORAGE_FAILED" in traffic.refusals
