"""This module measures a changing graph: reads between writes, what-ifs, and added edges."""

import gc
import itertools
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import uvloop
from torch_geometric.utils import k_hop_subgraph

from benchmarks import workload
from benchmarks.contest import Contest, Entrant, Running
from gnnserve.cli.load import Load, Result, draw, drive
from gnnserve.cli.load_results import as_table
from gnnserve_client import AsyncClient, Change, Timing

_ROUNDS = 4
# The load first runs untimed for this long, so that the share of stale answers levels off.
_LEAD_IN_SECONDS = 8
# About this many calls are checked in a round, because each needs its own run of plain PyG.
_CHECKED_CALLS = 25
_NEW_NODE, _NEW_EDGES = workload.NODES, 10

Step = Callable[[AsyncClient, np.ndarray], Awaitable[None]]


class Changing:
    """A `Changing` sends changes to one server, and checks its answers against plain PyG.

    It makes each change to its own copy of the graph too, which is the graph that PyG runs on.
    """

    def __init__(self, server: Running, scale: float = 1) -> None:
        self._server = server
        self._data, self._model = workload.make_graph(scale=scale), workload.make_model("sage")
        self._rng = np.random.default_rng(1)
        self._features = itertools.cycle(self._rng.standard_normal((4096, 1, 128), np.float32))
        self._seeds = itertools.count(1)

    def write_and_read(
        self, result: Result, seconds: float, lead_in: float = _LEAD_IN_SECONDS
    ) -> None:
        writes, reads = {}, []

        async def step(client: AsyncClient, ids: np.ndarray) -> None:
            node, x = self._rng.integers(self._data.num_nodes, size=1), next(self._features)
            version = await client.update(Change().set_features(node, x))
            writes[version] = node, x
            reads.append(await client.predict(ids, min_version=version))

        self._play(step, result, seconds, lead_in)
        stale = self._server.metric("gnnserve_stale_nodes") / self._data.num_nodes
        _note("Stale answers", f"{stale:.0%}")
        checked = {read.graph_version: read for read in _some(reads[-len(result.latencies) :])}
        for version, (node, x) in sorted(writes.items()):
            self._data.x[node] = torch.from_numpy(x)
            if read := checked.get(version):
                self._check(read, self._data.x, self._data.edge_index)

    def what_if(self, result: Result, seconds: float) -> None:
        asked = []

        async def step(client: AsyncClient, _: np.ndarray) -> None:
            friends, x = (
                self._rng.integers(self._data.num_nodes, size=_NEW_EDGES),
                next(self._features),
            )
            change = Change().add_nodes([_NEW_NODE], x)
            change.add_edges([_NEW_NODE] * _NEW_EDGES, friends, undirected=True)
            asked.append((friends, x, await client.predict([_NEW_NODE], assuming=change)))

        self._play(step, result, seconds)
        _note("Median ms", _profile([answer.timing for *_, answer in asked]))
        for friends, x, answer in _some(asked):
            edges = torch.tensor([[_NEW_NODE] * _NEW_EDGES, friends.tolist()])
            edges = torch.cat([self._data.edge_index, edges, edges.flip(0)], dim=1)
            self._check(answer, torch.cat([self._data.x, torch.from_numpy(x)]), edges)

    def add_edges(self, result: Result, seconds: float) -> None:
        added, answers = [], []

        async def step(client: AsyncClient, targets: np.ndarray) -> None:
            sources = self._rng.integers(self._data.num_nodes, size=len(targets))
            await client.update(Change().add_edges(sources, targets))
            added.append(torch.from_numpy(np.stack([sources, targets])))

        async def read(client: AsyncClient, _: np.ndarray) -> None:
            answers.append(await client.predict(added[-1][1, :32]))

        self._play(step, result, seconds)
        self._play(read, Result(Load(1, 1)), 0)
        self._data.edge_index = torch.cat([self._data.edge_index, *added], dim=1)
        self._check(answers[0], self._data.x, self._data.edge_index)

    def wait_until_idle(self) -> None:
        """Wait until no node is stale, so that refreshing takes no core from the next timing."""
        while self._server.metric("gnnserve_stale_nodes"):
            time.sleep(0.2)

    def _play(self, step: Step, result: Result, seconds: float, lead_in: float = 0) -> None:
        calls = draw(np.arange(self._data.num_nodes), result.load, next(self._seeds))

        async def main() -> None:
            async with AsyncClient(self._server.address, retries=0) as client:
                await drive(lambda ids: step(client, ids), calls, lead_in, Result(result.load))
                await drive(lambda ids: step(client, ids), calls, seconds, result)

        gc.freeze()
        uvloop.run(main())
        if result.failures:
            raise SystemExit(f"error: {result.failures}")

    @torch.no_grad()
    def _check(self, answer: Any, x: torch.Tensor, edge_index: torch.Tensor) -> None:
        """Compare an answer with plain PyG on its 2-hop subgraph, which is all the model sees."""
        nodes, edges, places, _ = k_hop_subgraph(answer.ids, 2, edge_index, True, len(x))
        workload.check(answer.outputs, self._model(x[nodes], edges)[places].numpy())


@contextmanager
def changing(contest: Contest, flags: str = "", scale: float = 1) -> Iterator[Changing]:
    """Start a writable server, and yield a `Changing` that drives it."""
    # The state folder avoids the system's temp folder, which may be in memory, where fsync is free.
    Path(".tools").mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=".tools") as state,
        contest.serving(Entrant("gnnserve", arguments=f"--state-dir {state} {flags}")) as server,
    ):
        yield Changing(server, scale)


def against(
    contest: Contest, peer: Entrant, load: Load, name: str, play: Callable[..., None]
) -> tuple[Result, Result]:
    """Time `play`, a method of `Changing`, and a peer that only reads, in alternating rounds."""
    ours, theirs, seconds = Result(load), Result(load), contest.seconds / _ROUNDS
    with changing(contest) as server, contest.serving(peer) as other:
        for turn in range(_ROUNDS):
            play(server, ours, seconds)
            server.wait_until_idle()
            contest.play(other, theirs, seconds, turn + 1)
    print(f"\n{as_table(str(load), [(name, ours), (peer.name, theirs)])}", flush=True)
    return ours, theirs


def edge_rates(contest: Contest) -> None:
    print("\n| adding edges | edges/s | p50 ms | p99 ms |\n| --- | --: | --: | --: |")
    with changing(contest) as server:
        for load in (Load(1, 1), Load(1, 32), Load(1000, 1), Load(1000, 4)):
            server.add_edges(result := Result(load), contest.seconds / 2)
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
