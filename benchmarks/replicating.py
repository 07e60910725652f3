"""This benchmark measures what a change costs when the log is in PostgreSQL.

It times the caller who sends the change, a replica that joins later, and a replica that follows.
"""

import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from benchmarks import workload
from benchmarks.changing import Changing, changing
from benchmarks.contest import Contest, Entrant, Running
from gnnserve.cli.load import Load, Result
from gnnserve.cli.load_results import as_table
from gnnserve_client import Change, Client

_ROUNDS = 4
_FOLLOWED_CHANGES = 2000


def compare(contest: Contest) -> Iterator[tuple[str, float]]:
    """Yield each load's title, and its rate of one-edge changes on PostgreSQL over SQLite's."""
    from tests.postgres import Postgres, find_programs

    if not (programs := find_programs()):
        raise SystemExit("error: this suite needs PostgreSQL's initdb")
    with closing(Postgres(programs)) as postgres, changing(contest) as alone:
        replica = Entrant("replica", arguments=f"--database {postgres.create()}")
        with contest.serving(replica) as first:
            servers = {"SQLite": alone, "PostgreSQL": Changing(first)}
            for load in (Load(1, 1), Load(1, 32)):
                results = {name: Result(load) for name in servers}
                for _ in range(_ROUNDS):
                    for name, server in servers.items():
                        server.add_edges(results[name], contest.seconds / _ROUNDS)
                title = f"1 edge a change, {load.pressure}"
                print(f"\n{as_table(title, list(results.items()))}", flush=True)
                sqlite, shared = (each.calls_per_second for each in results.values())
                yield title, shared / sqlite
            servers["PostgreSQL"].resume()
            with contest.serving(replica) as second:
                _follow(first, second)


def _follow(first: Running, second: Running) -> None:
    replayed, rng = second.metric("gnnserve_graph_version"), np.random.default_rng(2)

    def write() -> tuple[np.ndarray, int]:
        ends = rng.integers(workload.NODES, size=2)
        return ends, writer.update(Change().add_edges(ends[:1], ends[1:]))

    with Client(first.address) as writer, Client(second.address, retries=0) as reader:
        waits = []
        for _ in range(_FOLLOWED_CHANGES // 10):
            ends, version = write()
            answer = reader.predict(ends, min_version=version)
            waits.append(answer.timing.round_trip_seconds)
            workload.check(answer.outputs, writer.predict(ends).outputs)
        cpu_seconds, started = second.cpu_seconds(), time.perf_counter()
        for _ in range(_FOLLOWED_CHANGES):
            write()
        cpu_seconds, seconds = second.cpu_seconds() - cpu_seconds, time.perf_counter() - started
    rows = {
        "start on an empty log": f"{first.start_seconds:.1f} s",
        f"start with {replayed:,.0f} changes to catch up on": f"{second.start_seconds:.1f} s",
        "reading a changed node from the other replica, p50": f"{1000 * np.median(waits):.1f} ms",
        f"CPU time to follow a change, at {_FOLLOWED_CHANGES / seconds:.0f} a second": (
            f"{1000 * cpu_seconds / _FOLLOWED_CHANGES:.2f} ms"
        ),
    }
    print(
        "\n| a replica | |\n| --- | --: |", *(f"| {k} | {v} |" for k, v in rows.items()), sep="\n"
    )
