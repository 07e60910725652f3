"""Three replicas under reads and writes, while one is killed and the database crashes."""

import itertools
import os
import threading
from contextlib import ExitStack

import numpy as np
import pytest

from gnnserve_client import Client, UnavailableError
from tests.graphs import assert_exact
from tests.live.ledger import Ledger
from tests.servers import Command, free_ports, rounds, until, wait_until

ROUNDS = int(os.environ.get("ROUNDS", 1))
WRITERS, READERS = 4, 3


@pytest.mark.slow
@pytest.mark.timeout(400 * ROUNDS)
def test_no_read_fails_no_change_is_lost_or_doubled_and_all_end_exact(
    postgres, database, tmp_path, pool
):
    ledger, ports, serial = Ledger(tmp_path / "bundle", 2000), free_ports(3), itertools.count()
    acknowledged, reads, refusals = {}, [], []
    finished, abandoned = threading.Event(), threading.Event()

    def start(at):
        flags = ["--port", ports[at], "--compact-after", 50 + 15 * at, "--database", database]
        flags += ["--state-dir", tmp_path / str(at)] * (at > 0)
        return stack.enter_context(Command("serve", ledger.bundle, *flags, ready=False))

    def write():
        for _ in until(finished, 400 * ROUNDS):
            number = next(serial)
            for _ in rounds():
                try:
                    acknowledged[number] = client.update(ledger.change(number), f"change-{number}")
                    break
                except UnavailableError as error:
                    refusals.append(error.reason)
                    if abandoned.is_set():
                        raise
            reads.append(client.predict(ledger.pair(number)))

    def read(seed):
        rng = np.random.default_rng(seed)
        for _ in until(finished, 400 * ROUNDS):
            reads.append(client.predict([2, *rng.integers(2000, size=8)]))
            finished.wait(0.005)

    def goes_on(done, more=60):
        enough = len(done) + more
        wait_until(lambda: len(done) > enough or any(each.done() for each in work))
        for each in work:
            assert not each.done(), each.result()

    with ExitStack() as stack:
        replicas = [start(at) for at in range(3)]
        for each in replicas:
            each.client.wait_ready(120)
        client = stack.enter_context(Client([each.address for each in replicas]))
        stack.callback(abandoned.set)  # If the test fails, no writer must go on retrying.
        work = [pool.submit(write) for _ in range(WRITERS)]
        work += [pool.submit(read, seed) for seed in range(READERS)]
        try:
            for victim in (turn % 3 for turn in range(1, ROUNDS + 1)):
                goes_on(acknowledged)
                replicas[victim].process.kill()
                goes_on(acknowledged)
                with postgres.away():
                    goes_on(refusals, WRITERS)
                    goes_on(reads)
                goes_on(acknowledged)
                replicas[victim] = start(victim)
                replicas[victim].client.wait_ready(120)
            goes_on(acknowledged)
        finally:
            finished.set()
        for each in work:
            each.result()

        order = sorted(acknowledged, key=acknowledged.get)
        assert sorted(acknowledged.values()) == list(range(1, len(order) + 1))
        for each in replicas:
            wait_until(lambda each=each: each.client.describe().graph_version == len(order))
            assert ledger.changes_in(each.client) == order

    by_version = {}
    for answer in reads:
        by_version.setdefault(answer.graph_version, []).append(answer)
    for version, answers in by_version.items():
        outputs, rows = ledger.reference(order[:version]), ledger.rows(order[:version])
        for answer in answers:
            assert_exact(answer.outputs, outputs[[rows.get(id, id) for id in answer.ids]])
    assert set(refusals) >= {"STORAGE_FAILED"}
    print(f"\n{len(order):,} changes, {len(reads):,} reads, {len(refusals):,} refused writes")
