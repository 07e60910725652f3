"""Runs several servers under one load, in alternating rounds so that drift hits them alike."""

import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import workload
from benchmarks.load import Connection, Load, drive, through_sdk, through_tritonclient


@dataclass(frozen=True)
class Entrant:
    name: str
    kind: str = "gnnserve"  # or one of the peers
    arguments: str = ""
    model: str = "sage"
    merge: bool = True  # the peers have no PredictMany
    sampled: bool = False


@dataclass
class Score:
    nodes: int = 0
    seconds: float = 0
    round_trips: list[float] = field(default_factory=list)
    hit_rate: float | None = None  # of the cached loader

    @property
    def rate(self) -> float:
        return self.nodes / self.seconds

    def milliseconds(self, percentile: float) -> float:
        return 1000 * float(np.percentile(self.round_trips, percentile))


class Contest:
    def __init__(self, scratch: Path, device: str, seconds: float) -> None:
        self._scratch, self.device, self._seconds = scratch, device, seconds
        self._references: dict[str, np.ndarray] = {}

    def bundle(self, model: str) -> Path:
        if model not in self._references:
            self._references[model] = workload.prepare(model, self._scratch / model)
        return self._scratch / model

    def reference(self, model: str) -> np.ndarray:
        self.bundle(model)
        return self._references[model]

    def run(
        self, loads: list[Load], entrants: list[Entrant], rounds: int = 4
    ) -> list[dict[str, Score]]:
        """Start each server anew, so that its loader is cold, and print a table for each load."""
        results, seconds = [], self._seconds / rounds
        with ExitStack() as stack:
            ports = {entrant: stack.enter_context(self._serving(entrant)) for entrant in entrants}
            for number, load in enumerate(loads):
                scores = {entrant.name: Score() for entrant in entrants}
                for turn in range(rounds):
                    for entrant, (port, metrics_port) in ports.items():
                        self._play(
                            entrant,
                            port,
                            load,
                            seconds,
                            100 * number + turn + 1,
                            scores[entrant.name],
                        )
                        if load.skewed:
                            scores[entrant.name].hit_rate = _hit_rate(metrics_port)
                _print(load, scores)
                results.append(scores)
        return results

    def _play(
        self, entrant: Entrant, port: int, load: Load, seconds: float, seed: int, score: Score
    ) -> None:
        played = drive(_connect(entrant, port), load, workload.NODES, seconds, seed)
        if entrant.kind != "noop":
            reference = self.reference(entrant.model)[played.ids]
            workload.check(played.outputs, reference, sampled=entrant.sampled)
        score.nodes += len(played.ids)
        score.seconds += played.seconds
        score.round_trips += played.round_trips.tolist()

    @contextmanager
    def _serving(self, entrant: Entrant) -> Iterator[tuple[int, int]]:
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            port, metrics_port = a.getsockname()[1], b.getsockname()[1]
        command = ["benchmarks.peers", entrant.kind, port, self.device]
        if entrant.kind == "gnnserve":
            flags = ["--port", port, "--metrics-port", metrics_port, "--device", self.device]
            command = ["gnnserve", "serve", self.bundle(entrant.model), *flags]
        # Triton's Python backend finds libpython this way.
        env = os.environ | (
            {"LD_LIBRARY_PATH": f"{sys.prefix}/lib"} if entrant.kind == "triton" else {}
        )
        arguments = [sys.executable, "-m", *map(str, command), *entrant.arguments.split()]
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(arguments, stdout=log, stderr=log, env=env) as server,
        ):
            try:
                # Wait until it answers. A peer also gets an untimed second, to warm its allocator.
                load, seconds = (Load(1, 1), 0) if entrant.kind == "gnnserve" else (Load(32, 4), 1)
                drive(_connect(entrant, port), load, workload.NODES, seconds, 0)
                yield port, metrics_port
            except Exception:
                log.seek(0)
                print(f"The log of {entrant.name}:\n{log.read()}", file=sys.stderr)
                raise
            finally:
                server.terminate()


def _connect(entrant: Entrant, port: int) -> Connection:
    if entrant.kind == "triton":
        return through_tritonclient(f"127.0.0.1:{port}")
    return through_sdk(f"127.0.0.1:{port}", entrant.merge and entrant.kind == "gnnserve")


def _hit_rate(metrics_port: int) -> float:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{metrics_port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    counts = {
        sample.labels["result"]: sample.value
        for family in families
        for sample in family.samples
        if sample.name == "gnnserve_cache_lookups_total" and sample.labels["cache"] == "subgraph"
    }
    return counts["hit"] / max(sum(counts.values()), 1)


def _print(load: Load, scores: dict[str, Score]) -> None:
    print(f"\n| {load} | nodes/s | calls/s | p50 ms | p99 ms |\n| --- | --: | --: | --: | --: |")
    for name, score in scores.items():
        hits = f" ({score.hit_rate:.0%} hits)" if score.hit_rate else ""
        rates = f"{score.rate:,.0f} | {score.rate / load.nodes_a_call:,.0f}"
        latency = f"{score.milliseconds(50):.2f} | {score.milliseconds(99):.2f}"
        print(f"| {name}{hits} | {rates} | {latency} |", flush=True)
