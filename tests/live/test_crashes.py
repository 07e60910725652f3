"""kill -9 during writes, compactions and snapshots. `make test-crashes` runs 100 rounds.

It shows what the process's death does. It does not show what a loss of power would.
"""

import itertools
import os
import random
import shutil
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest

import gnnserve
from gnnserve_client import Client, UnavailableError
from tests.live.ledger import Ledger
from tests.servers import Command
from tests.waiting import rounds, until, wait_until

ROUNDS = int(os.environ.get("ROUNDS", 3))
WRITERS = 4


@pytest.mark.slow
@pytest.mark.timeout(200 + 100 * ROUNDS)
def test_no_acknowledged_change_is_lost_and_none_is_applied_by_half(tmp_path, log, pool):
    ledger, state = Ledger(tmp_path / "bundle", 20_000), log.state
    rng, serial, acknowledged, unsure = random.Random(0), itertools.count(), {}, set()
    # What shows on disk that each kind of work is under way.
    signs = {
        "a snapshot": lambda: any(state.glob("snapshots/.*")),
        "a compaction": lambda: len([*state.glob("graph/contents-*"), *state.glob(".graph.*")]) > 1,
        "writes": lambda: True,
    }
    killed_during = Counter()

    def write(client):
        with suppress(UnavailableError):
            for _ in rounds():
                unsure.add(number := next(serial))
                acknowledged[number] = client.update(ledger.change(number), f"change-{number}")
                unsure.remove(number)

    def take_snapshots(client, killed):
        with suppress(UnavailableError):
            for _ in until(killed):
                client.snapshot()
                killed.wait(0.05)

    def check(client):
        numbers = ledger.changes_in(client)
        assert acknowledged.keys() <= set(numbers) <= acknowledged.keys() | unsure
        assert all(numbers[version - 1] == number for number, version in acknowledged.items())
        for path in state.glob("snapshots/*"):
            graph, ids = gnnserve.load_graph(path)
            version = int(path.name.partition("-")[0])
            assert ledger.whole_changes(ids, graph.num_edges) == numbers[:version]
            shutil.rmtree(path)

    for round, aim in zip(range(ROUNDS + 1), itertools.cycle(signs)):
        with (
            Command("serve", ledger.bundle, *log.arguments, "--compact-after", 40) as served,
            Client(served.address, retries=0) as client,
        ):
            check(client)
            while unsure:  # as a caller would retry them
                number = unsure.pop()
                acknowledged[number] = client.update(ledger.change(number), f"change-{number}")
            check(client)
            if round == ROUNDS:
                break
            killed, enough = threading.Event(), len(acknowledged) + rng.randrange(20, 120)
            work = [pool.submit(write, client) for _ in range(WRITERS)]
            work.append(pool.submit(take_snapshots, client, killed))
            wait_until(lambda: len(acknowledged) > enough and signs[aim]())  # noqa: B023
            time.sleep(rng.uniform(0, 0.02))
            served.process.kill()
            served.process.wait()
            killed.set()
            for each in work:
                each.result()
            killed_during.update(name for name, sign in signs.items() if sign())
    print(f"\n{len(acknowledged):,} changes. Killed during: {dict(killed_during)}")
