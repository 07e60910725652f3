"""This module runs a *contest*, in which several servers are timed under the same load.

The servers take turns in short rounds, so that drift in the machine's speed affects them alike.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import workload
from benchmarks.clients import through_http, through_sdk, through_tritonclient
from gnnserve.cli.load import Load, Result, draw, drive
from gnnserve.cli.load_results import as_table

# A `Prepare` function packs the named model at a path, and returns plain PyG's outputs.
Prepare = Callable[[str, Path], np.ndarray]


@dataclass(frozen=True)
class Entrant:
    """An `Entrant` describes one server of a contest, and how it is called.

    Attributes:
        kind: This is "gnnserve", or the name of one of the servers in `peers.py`.
        merge: If this is set, the SDK merges concurrent calls. It has no effect for a peer, because
            the peers have no PredictMany.
    """

    name: str
    kind: str = "gnnserve"
    arguments: str = ""
    model: str = "sage"
    merge: bool = True
    sampled: bool = False
    text_ids: bool = False
    over_http: bool = False


@dataclass(frozen=True)
class Running:
    """A `Running` is an entrant whose server has been started.

    Attributes:
        start_seconds: This is the time from the start of the process to its first answer.
    """

    entrant: Entrant
    address: str
    metrics_address: str
    pid: int
    start_seconds: float = 0

    def cpu_seconds(self) -> float:
        return sum(psutil.Process(self.pid).cpu_times()[:2])

    def metric(self, name: str, **labels: str) -> float:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.metrics_address}/metrics", timeout=5) as response:
            lines = response.read().decode().splitlines()
        # Parsing every line would take longer than the scrape itself.
        wanted = "\n".join(line for line in lines if line.startswith(name))
        families = text_string_to_metric_families(wanted)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


class Contest:
    def __init__(self, scratch: Path, device: str, seconds: float) -> None:
        self._scratch, self.device, self.seconds = scratch, device, seconds
        self._references: dict[str, np.ndarray] = {}

    def bundle(self, model: str, prepare: Prepare = workload.prepare) -> Path:
        if model not in self._references:
            self._references[model] = prepare(model, self._scratch / model)
        return self._scratch / model

    def reference(self, model: str) -> np.ndarray:
        self.bundle(model)
        return self._references[model]

    def run(
        self, loads: list[Load], entrants: list[Entrant], rounds: int = 4
    ) -> list[dict[str, Result]]:
        """Start each server anew, so that its loader is cold, and print a table for each load."""
        with ExitStack() as stack:
            servers = [stack.enter_context(self.serving(entrant)) for entrant in entrants]
            tables = []
            for number, load in enumerate(loads):
                results = {entrant.name: Result(load) for entrant in entrants}
                for turn in range(rounds):
                    for server in servers:
                        result, seed = results[server.entrant.name], 100 * number + turn + 1
                        self.play(server, result, self.seconds / rounds, seed)
                        if result.failures:
                            raise SystemExit(f"error: {server.entrant.name}: {result.failures}")
                names = [s.entrant.name + _hits(s) for s in servers]
                print(
                    f"\n{as_table(str(load), list(zip(names, results.values(), strict=True)))}",
                    flush=True,
                )
                tables.append(results)
        return tables

    def play(
        self, server: Running, result: Result, seconds: float, seed: int, timeout: float = 30
    ) -> None:
        """Put a server under `result.load`, add the timings to `result`, and check every answer."""
        entrant, answers = server.entrant, []
        calls = draw(np.arange(len(self.reference(entrant.model))), result.load, seed)
        if entrant.over_http:
            connection = through_http(server.address)
        elif entrant.kind == "triton":
            connection = through_tritonclient(server.address)
        else:
            merges = entrant.merge and entrant.kind == "gnnserve"
            connection = through_sdk(server.address, merges, timeout)

        async def main() -> None:
            async def record(ids: np.ndarray) -> None:
                asked = workload.text_ids(ids) if entrant.text_ids else ids
                answers.append((ids, await predict(asked)))

            async with connection as predict:
                await drive(record, calls, seconds, result)

        # Freezing keeps the garbage collector from walking torch's many objects during the round.
        gc.freeze()
        uvloop.run(main())
        if entrant.kind != "noop" and seconds:
            ids, outputs = map(np.concatenate, zip(*answers, strict=True))
            workload.check(outputs, self.reference(entrant.model)[ids], sampled=entrant.sampled)

    @contextmanager
    def serving(self, entrant: Entrant) -> Iterator[Running]:
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            port, metrics_port = a.getsockname()[1], b.getsockname()[1]
        command = ["benchmarks.peers", entrant.kind, port, self.device]
        if entrant.kind == "gnnserve":
            flags = ["--port", 0, "--http-port", port] if entrant.over_http else ["--port", port]
            flags += ["--metrics-port", metrics_port, "--device", self.device]
            command = ["gnnserve", "serve", self.bundle(entrant.model), *flags]
        # Triton's Python backend needs LD_LIBRARY_PATH to find libpython.
        env = os.environ | (
            {"LD_LIBRARY_PATH": f"{sys.prefix}/lib"} if entrant.kind == "triton" else {}
        )
        arguments = [*_python_dash_m(), *map(str, command), *entrant.arguments.split()]
        started = time.perf_counter()
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(arguments, stdout=log, stderr=log, env=env) as server,
        ):
            try:
                # A first call waits until the server answers. A peer also gets an untimed second of
                # load, to warm its allocator.
                load, seconds = (Load(1, 1), 0) if entrant.kind == "gnnserve" else (Load(32, 4), 1)
                running = Running(
                    entrant, f"127.0.0.1:{port}", f"127.0.0.1:{metrics_port}", server.pid
                )
                self.play(running, Result(load), seconds, 0)
                yield replace(running, start_seconds=time.perf_counter() - started)
            except Exception:
                log.seek(0)
                print(f"The log of {entrant.name}:\n{log.read()}", file=sys.stderr)
                raise
            finally:
                server.terminate()
                server.send_signal(signal.SIGCONT)  # A suspended process would never end.


def _python_dash_m() -> list[str]:
    """Return the words that ran this benchmark's module, so that a server gets the same wrapper."""
    words = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv)]
    return [sys.executable, *words[1:]]


def _hits(server: Running) -> str:
    if server.entrant.kind != "gnnserve":
        return ""
    hits, misses = (
        server.metric("gnnserve_cache_lookups_total", cache="subgraph", result=result)
        for result in ("hit", "miss")
    )
    return f" ({hits / (hits + misses):.0%} hits)" if hits else ""
