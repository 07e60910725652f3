"""This module measures a stream of events: a sliding window of edges, and the delay of alerts.

In the workload's graph, an edge's time and its key are both its place in the stream. So removing
the edges before a time removes the oldest ones, and the window is as large as the packed graph.
"""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch

import gnnserve
from benchmarks import memory, workload
from benchmarks.contest import Contest, Entrant, Running
from benchmarks.oracle import Oracle
from gnnserve_client import AsyncClient, Change, Client

EDGES_A_CHANGE = 1000
SLIDING = "a sliding window of keyed edges"
_ROUNDS = 8
# The window is replaced this many times while its memory is read.
_TURNS = 5
_ALERTS = 200
# This share of the nodes is above the watched threshold at the start.
_WATCHED_SHARE = 0.001


def _shuffled_edges() -> np.ndarray:
    edge_index = workload.make_graph().edge_index.numpy()
    return np.random.default_rng(0).permutation(edge_index, axis=1)


def _prepare(_: str, bundle: Path) -> np.ndarray:
    data, model = workload.make_graph(), workload.make_model("sage")
    data.edge_index = torch.from_numpy(_shuffled_edges())
    data.time = torch.arange(data.num_edges)
    options = {"build": workload.make_model, "args": {"name": "sage"}}
    gnnserve.pack(bundle, model=model, data=data, edge_keys=data.time, keep=["time"], **options)
    with torch.no_grad():
        return model(data.x, data.edge_index).numpy()


class Stream:
    """A `Stream` sends edges to one server, whose process is suspended while others are timed.

    The stream repeats the packed edges with new keys and times, so the window keeps its hubs.
    """

    def __init__(self, server: Running, client: Client, has_keys: bool, expires: bool) -> None:
        self.address = server.address
        self.process = psutil.Process(server.pid)
        self._client = client
        self._has_keys = has_keys
        self._expires = expires
        self._edges = _shuffled_edges()
        self.window = self._edges.shape[1]
        self._next_time = self.window

    def next_change(self) -> Change:
        times = np.arange(self._next_time, self._next_time + EDGES_A_CHANGE)
        self._next_time += EDGES_A_CHANGE
        sources, targets = self._edges[:, times % self.window]
        keys = times if self._has_keys else None
        change = Change().add_edges(sources, targets, keys=keys, time=times)
        if self._expires:
            change.remove_edges_before("time", self._next_time - self.window)
        return change

    def send(self, count: int) -> list[float]:
        """Send `count` changes, one after another, and return the seconds that each took."""
        seconds = []
        for _ in range(count):
            started = time.perf_counter()
            self._client.update(self.next_change())
            seconds.append(time.perf_counter() - started)
        return seconds

    def oracle(self) -> Oracle:
        first = self._next_time - self.window if self._expires else 0
        oracle = Oracle("sage", 1)
        oracle.replace_edges(self._edges[:, np.arange(first, self._next_time) % self.window])
        return oracle

    def check(self) -> None:
        self.oracle().check(self._client.predict(range(32)))


@contextmanager
def _streaming(contest: Contest, has_keys: bool = True, expires: bool = True) -> Iterator[Stream]:
    contest.bundle("timed", _prepare)
    # The state folder avoids the system's temp folder, which may be in memory, where fsync is free.
    with tempfile.TemporaryDirectory(dir=".tools") as state:
        entrant = Entrant("gnnserve", arguments=f"--state-dir {state}", model="timed")
        with contest.serving(entrant) as server, Client(server.address, retries=0) as client:
            yield Stream(server, client, has_keys, expires)


def compare_rates(contest: Contest) -> dict[str, float]:
    """Return the edges added a second by each kind of stream, over one turn of the window."""
    kinds = {
        SLIDING: {},
        "adding keyed edges alone": {"expires": False},
        "adding edges with no keys": {"expires": False, "has_keys": False},
    }
    seconds: dict[str, list[float]] = {name: [] for name in kinds}
    with ExitStack() as stack:
        streams = {}
        for name, options in kinds.items():
            streams[name] = stack.enter_context(_streaming(contest, **options))
            streams[name].process.suspend()
        for _ in range(_ROUNDS):
            for name, stream in streams.items():
                stream.process.resume()
                seconds[name] += stream.send(stream.window // EDGES_A_CHANGE // _ROUNDS)
                stream.process.suspend()
        for stream in streams.values():
            stream.process.resume()
            stream.check()
    rates = {name: EDGES_A_CHANGE / np.mean(each) for name, each in seconds.items()}
    print("\n| 1,000 edges a change | edges/s | p50 ms | p99 ms |\n| --- | --: | --: | --: |")
    for name, each in seconds.items():
        print(f"| {name} | {rates[name]:,.0f} | {_percentiles(each)} |", flush=True)
    return rates


def memory_by_turn(contest: Contest) -> list[float]:
    """Return the server's median memory in bytes, for each time that the window is replaced."""
    with _streaming(contest) as stream:
        turns = []
        for _ in range(_TURNS):
            samples = []
            for _ in range(stream.window // EDGES_A_CHANGE // 10):
                stream.send(10)
                samples.append(memory.anonymous(stream.process.pid))
            turns.append(samples)
        stream.check()
    print("\n| turn of the window | median MB | largest MB |\n| --- | --: | --: |")
    for number, samples in enumerate(turns, 1):
        print(f"| {number} | {np.median(samples) / 1e6:,.0f} | {max(samples) / 1e6:,.0f} |")
    return [float(np.median(samples)) for samples in turns]


def print_alert_delays(contest: Contest) -> None:
    print("\n| from sending a change | p50 ms | p99 ms |\n| --- | --: | --: |")
    for name, slides in (("one node's features", False), ("also 1,000 edges in and out", True)):
        with _streaming(contest) as stream:
            reference = contest.reference("timed")[:, 0]
            replies, alerts = asyncio.run(_time_alerts(stream, reference, slides))
        print(f"| {name}: to its reply | {_percentiles(replies)} |")
        print(f"| {name}: to its alert | {_percentiles(alerts)} |", flush=True)


async def _time_alerts(
    stream: Stream, reference: np.ndarray, slides: bool
) -> tuple[list[float], list[float]]:
    """Raise one node after another above a threshold. Time each update's reply and its alert."""
    threshold = float(np.quantile(reference, 1 - _WATCHED_SHARE))
    # A raised node's neighbours may cross too, so the nodes to raise are drawn from the lower half.
    candidates = np.flatnonzero(reference < np.median(reference))
    nodes = np.random.default_rng(0).choice(candidates, _ALERTS, replace=False)
    raising = _raising_features()
    reply_seconds, alert_seconds = [], []
    async with AsyncClient(stream.address, retries=0) as client:
        alerts = client.watch(above=threshold)
        await anext(alerts)
        for node in nodes:
            change = stream.next_change() if slides else Change()
            change.set_features([node], raising)
            waiting = asyncio.ensure_future(anext(alerts))
            await asyncio.sleep(0.02)  # The watcher's call reaches the server meanwhile.
            started = time.perf_counter()
            version = await client.update(change)
            reply_seconds.append(time.perf_counter() - started)
            alert = await waiting
            alert_seconds.append(time.perf_counter() - started)
            if alert.graph_version != version or node not in alert.ids:
                raise SystemExit("error: an alert was missed")
    oracle = stream.oracle()
    oracle.set_features(nodes, raising)
    oracle.check(alert)
    return reply_seconds, alert_seconds


def _raising_features() -> np.ndarray:
    """Return a row of features that gives any node a high first output."""
    model = workload.make_model("sage")
    x = torch.zeros(1, workload.FEATURES, requires_grad=True)
    no_edges = torch.zeros(2, 0, dtype=torch.int64)
    for _ in range(20):
        [gradient] = torch.autograd.grad(model(x, no_edges)[0, 0], x)
        x = x + gradient / gradient.norm()
    return x.detach().numpy()


def _percentiles(seconds: list[float]) -> str:
    return " | ".join(f"{1000 * each:.2f}" for each in np.percentile(seconds, [50, 99]))
