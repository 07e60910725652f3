"""This module measures a changing graph: reads between writes, what-ifs, and streams of changes."""

import gc
import itertools
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import uvloop

from benchmarks import workload
from benchmarks.contest import Contest, Entrant, Running
from benchmarks.oracle import Oracle
from gnnserve.cli.load import Load, Result, draw, drive
from gnnserve.cli.load_results import as_table
from gnnserve_client import AsyncClient, Change, Timing

_ROUNDS = 4
# A load first runs untimed for this long, so that the share of stale answers levels off.
_LEAD_IN_SECONDS = 8
# About this many calls are checked in a round, because each needs its own run of plain PyG.
_CHECKED_CALLS = 5
_NEW_EDGES = 10

Step = Callable[[AsyncClient, np.ndarray], Awaitable[None]]
# A `Write` is a change for the server, and a function that makes the same change to the oracle.
Write = tuple[Change, Callable[[], None]]


class Changing:
    """A `Changing` sends changes to one server, and checks its answers against plain PyG.

    The server's process is suspended between rounds. So it takes no core from another server's
    round, and it cannot use the pause to refresh its stale rows.
    """

    def __init__(
        self, server: Running, scale: float = 1, lead_in: float = _LEAD_IN_SECONDS
    ) -> None:
        self._server = server
        self._process = psutil.Process(server.pid)
        self._oracle = Oracle(server.entrant.model, scale)
        self._lead_in = lead_in
        self._warm_loads: set[Callable[[int], Write]] = set()
        self._rng = np.random.default_rng(1)
        self._features = self._rng.standard_normal((4096, workload.FEATURES), np.float32)
        num_nodes = self._oracle.count(self._oracle.node_type)
        self._random_nodes = itertools.cycle(self._rng.permutation(num_nodes))
        self._seeds = itertools.count(1)
        self._stale_nodes = 0.0

    def feature_and_read(self, result: Result, seconds: float) -> None:
        self._write_and_read(self._new_features, result, seconds)

    def edge_and_read(self, result: Result, seconds: float) -> None:
        self._write_and_read(self._new_edges, result, seconds)

    def what_if(self, result: Result, seconds: float) -> None:
        asked = []
        new_node = self._oracle.count(self._oracle.node_type)

        async def step(client: AsyncClient, _: np.ndarray) -> None:
            friends = self._rng.integers(new_node, size=_NEW_EDGES)
            x = self._features[len(asked) % len(self._features), None]
            change = Change().add_nodes([new_node], x)
            change.add_edges([new_node] * _NEW_EDGES, friends, undirected=True)
            asked.append((friends, x, await client.predict([new_node], assuming=change)))

        with self._running():
            self._wait_until_fresh()
        self._play(step, result, seconds)
        _note("Median ms", _profile([answer.timing for *_, answer in asked]))
        for friends, x, answer in _some(asked):
            self._oracle.with_new_node(x, friends).check(answer)

    def add_edges(self, result: Result, seconds: float) -> None:
        """Add edges without a pause. The load's ids a call are the edges in each change."""
        self._write(self._new_edges, result, seconds, keeps_fresh=False)

    def keep_fresh(self, result: Result, seconds: float) -> None:
        """Set features, and wait after each change until no answer is stale."""
        self._write(self._new_features, result, seconds, keeps_fresh=True)

    def resume(self) -> None:
        """Let the server run until the next round ends."""
        self._process.resume()

    def _write_and_read(self, make: Callable[[int], Write], result: Result, seconds: float) -> None:
        writes, reads = {}, []

        async def step(client: AsyncClient, ids: np.ndarray) -> None:
            change, on_oracle = make(1)
            version = await client.update(change)
            writes[version] = on_oracle
            reads.append(await client.predict(ids, min_version=version))

        if make not in self._warm_loads:
            self._warm_loads.add(make)
            self._play(step, Result(result.load), self._lead_in)
            reads.clear()
        self._play(step, result, seconds)
        stale_share = self._stale_nodes / self._oracle.count(self._oracle.node_type)
        _note("Stale answers", f"{stale_share:.0%}")
        checked = {read.graph_version: read for read in _some(reads)}
        for version, on_oracle in sorted(writes.items()):
            on_oracle()
            if read := checked.get(version):
                self._oracle.check(read)

    def _write(
        self, make: Callable[[int], Write], result: Result, seconds: float, keeps_fresh: bool
    ) -> None:
        writes, answers = {}, []

        async def step(client: AsyncClient, ids: np.ndarray) -> None:
            change, on_oracle = make(len(ids))
            writes[await client.update(change)] = on_oracle
            if keeps_fresh:
                self._wait_until_fresh()

        async def read(client: AsyncClient, ids: np.ndarray) -> None:
            answers.append(await client.predict(ids))

        self._play(step, result, seconds)
        self._play(read, Result(Load(32, 1)), 0)
        for _, on_oracle in sorted(writes.items()):
            on_oracle()
        self._oracle.check(answers[0])

    def _new_features(self, count: int) -> Write:
        node_type = self._oracle.node_type
        nodes = np.fromiter(self._random_nodes, np.int64, count)
        x = self._features[self._rng.integers(len(self._features), size=count)]
        change = Change().set_features(nodes, x, node_type=node_type)
        return change, lambda: self._oracle.set_features(nodes, x)

    def _new_edges(self, count: int) -> Write:
        edge_type = self._oracle.edge_type
        source_type, _, target_type = edge_type
        sources = self._rng.integers(self._oracle.count(source_type), size=count)
        targets = self._rng.integers(self._oracle.count(target_type), size=count)
        change = Change().add_edges(sources, targets, undirected=False, edge_type=edge_type)
        return change, lambda: self._oracle.add_edges(sources, targets)

    def _wait_until_fresh(self) -> None:
        # A scrape takes the server's time too, so a long wait has few of them.
        started = time.perf_counter()
        while self._server.metric("gnnserve_stale_nodes"):
            time.sleep(0.002 + (time.perf_counter() - started) / 10)

    def _play(self, step: Step, result: Result, seconds: float) -> None:
        ids = np.arange(self._oracle.count(self._oracle.node_type))
        calls = draw(ids, result.load, next(self._seeds))

        async def main() -> None:
            async with AsyncClient(self._server.address, retries=0) as client:
                await client.describe()  # This opens the connection.
                await drive(lambda ids: step(client, ids), calls, seconds, result)

        gc.freeze()
        with self._running():
            uvloop.run(main())
            self._stale_nodes = self._server.metric("gnnserve_stale_nodes")
        if result.failures:
            raise SystemExit(f"error: {result.failures}")

    @contextmanager
    def _running(self) -> Iterator[None]:
        self.resume()
        yield
        self._process.suspend()


@contextmanager
def changing(
    contest: Contest, model: str = "sage", flags: str = "", **options: float
) -> Iterator[Changing]:
    """Start a writable server, and yield a `Changing` that drives it, made with `options`."""
    # The state folder avoids the system's temp folder, which may be in memory, where fsync is free.
    Path(".tools").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=".tools") as state:
        entrant = Entrant("gnnserve", arguments=f"--state-dir {state} {flags}", model=model)
        with contest.serving(entrant) as server:
            yield Changing(server, **options)


def against(
    contest: Contest, peer: Entrant, load: Load, name: str, play: Callable[..., None]
) -> tuple[Result, Result]:
    """Time `play`, a method of `Changing`, and a peer that only reads, in alternating rounds."""
    ours, theirs, seconds = Result(load), Result(load), contest.seconds / _ROUNDS
    with changing(contest) as server, contest.serving(peer) as other:
        for turn in range(_ROUNDS):
            play(server, ours, seconds)
            contest.play(other, theirs, seconds, turn + 1)
    print(f"\n{as_table(str(load), [(name, ours), (peer.name, theirs)])}", flush=True)
    return ours, theirs


def write_rates(
    contest: Contest, heading: str, play: Callable[..., None], loads: list[Load]
) -> None:
    """Print how many nodes or edges a second `play`, a method of `Changing`, can change."""
    print(f"\n| {heading} | a second | p50 ms | p99 ms |\n| --- | --: | --: | --: |")
    with changing(contest) as server:
        for load in loads:
            play(server, result := Result(load), contest.seconds / 2)
            p50, p99 = (result.milliseconds(percentile) for percentile in (50, 99))
            name = f"{load.ids_per_call:,} a change, {load.pressure}"
            print(
                f"| {name} | {result.nodes_per_second:,.0f} | {p50:.2f} | {p99:.2f} |", flush=True
            )


def _note(what: str, figures: str) -> None:
    print(f"{what}, in one round: {figures}", flush=True)


def _profile(timings: list[Timing]) -> str:
    rows = [
        {
            "outside the handler": each.round_trip_seconds - each.server_seconds,
            **each.stage_seconds,
            "draft and hand-back": each.server_seconds - sum(each.stage_seconds.values()),
        }
        for each in timings
    ]
    return ", ".join(f"{k} {1000 * np.median([row[k] for row in rows]):.2f}" for k in rows[0])


def _some(items: list[Any]) -> list[Any]:
    return items[:: max(len(items) // _CHECKED_CALLS, 1)]
