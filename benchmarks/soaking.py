"""Send one server every kind of call for a long time. Nothing may fail, be wrong or pile up."""

import argparse
import asyncio
import itertools
import json
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
import uvloop

import gnnserve
from benchmarks import memory, workload
from benchmarks.contest import Contest, Entrant, Running
from benchmarks.mirror import Mirror, Step
from gnnserve_client import AsyncClient, DeadlineExceededError

# The run is cut into this many parts. The verdict ignores the first, during which the caches fill.
_PARTS = 5
_MEMORY_NOISE = 0.05
# The number of threads or of files may grow by this many without counting as a leak.
_COUNT_NOISE = 2


class Sample(NamedTuple):
    anonymous_bytes: int
    threads: int
    # This counts the open files, and the deleted files that are still mapped.
    files: int
    gained_bytes: int


class Soak:
    def __init__(self, server: Running, bundle: Path, client: AsyncClient) -> None:
        self._server, self._bundle, self._client = server, bundle, client
        self._rng, self._mirror = np.random.default_rng(0), Mirror()
        # Each change is recorded here before it is sent, under the version that it will make.
        self._log: dict[int, list[Step]] = {}
        self._versions = itertools.count(1)
        self._models: dict[str, torch.nn.Module] = {}
        self.counts: Counter[str] = Counter()
        self.samples: list[Sample] = []

    async def run(self, seconds: float) -> None:
        async def repeat(act: Callable[[], Awaitable[None]], pause: float) -> None:
            while time.monotonic() + pause < end:
                await asyncio.sleep(pause)
                await act()
                self.counts[act.__name__] += 1

        end = time.monotonic() + seconds
        self._models[(await self._client.describe()).model_version] = workload.make_model("sage")
        pauses = [(self.read, 0.02)] * 3 + [(self.what_if, 0.05), (self.update, 0.02)]
        pauses += [(self.cancel, 0.5), (self.check, 1), (self.scrape, 1), (self.reload, 50)]
        async with asyncio.TaskGroup() as tasks:
            for act, pause in pauses:
                tasks.create_task(repeat(act, pause))

    async def read(self) -> None:
        await self._client.predict(self._ids(32))

    async def what_if(self) -> None:
        await self._client.predict([-1], assuming=self._mirror.change(self._mirror.visit(-1)))

    async def update(self) -> None:
        self._log[version := next(self._versions)] = steps = self._mirror.draw()
        if await self._client.update(self._mirror.change(steps)) != version:
            raise SystemExit("error: a change got another version")

    async def cancel(self) -> None:
        """Make a large call on a new connection, and let its deadline or its caller cancel it."""
        limits = [60, self._rng.uniform(0.001, 0.02)]
        deadline, patience = self._rng.permutation(limits).tolist()
        async with AsyncClient(self._server.address, retries=0) as client:
            with suppress(TimeoutError, DeadlineExceededError):
                async with asyncio.timeout(patience):
                    await client.predict(self._ids(500), timeout=deadline)

    async def check(self) -> None:
        """Compare the nodes that the latest change touched, and some others, with plain PyG.

        Every second check is a what-if.
        """
        assumed = self._mirror.visit(-1) * (self.counts["check"] % 2)
        ids = [*self._mirror.touched, *self._ids(8).tolist()]
        if assumed:
            ids.append(-1)
        assuming = self._mirror.change(assumed) if assumed else None
        answer = await self._client.predict(ids, assuming=assuming)
        while self._mirror.version < answer.graph_version:
            self._mirror.apply(self._log.pop(self._mirror.version + 1))
        model = self._models[answer.model_version]
        reference = await asyncio.to_thread(self._mirror.outputs, model, ids, assumed)
        workload.check(answer.outputs, reference)

    async def scrape(self) -> None:
        if not await asyncio.to_thread(self._server.metric, "gnnserve_serving"):
            raise SystemExit("error: it is not serving")
        process = psutil.Process(pid := self._server.pid)
        files = process.num_fds() + memory.deleted_files(pid)
        gained = self._mirror.gained_bytes
        self.samples.append(Sample(memory.anonymous(pid), process.num_threads(), files, gained))

    async def reload(self) -> None:
        """Pack the model with weights that it has not had before, and have the server reload it."""
        model = workload.make_model("sage")
        with torch.no_grad():
            for each in model.parameters():
                each.mul_(1 + len(self._models) / 50)
        options = {"build": workload.make_model, "args": {"name": "sage"}}
        data = await asyncio.to_thread(workload.make_graph)
        await asyncio.to_thread(gnnserve.pack, self._bundle, model=model, data=data, **options)
        version = json.loads((self._bundle / "manifest.json").read_text())["model"]["version"]
        self._models[version] = model
        await self._client.reload()

    def _ids(self, count: int) -> np.ndarray:
        return self._rng.integers(workload.NODES, size=count)


def _report(soak: Soak) -> bool:
    """Print the server's use of memory, threads and files, and return whether none has leaked.

    The figures are medians, because a reload holds two models for a while.
    """
    print(", ".join(f"{name} {count:,}" for name, count in soak.counts.items()))
    print("\n| fifth of the run | MB in no file | threads | files | MB that the graph gained |")
    print("| --: | --: | --: | --: | --: |")
    parts = [Sample(*np.median(part, axis=0)) for part in np.array_split(soak.samples, _PARTS)]
    for number, (nbytes, threads, files, gained) in enumerate(parts, 1):
        print(
            f"| {number} | {nbytes / 1e6:,.0f} | {threads:.0f} | {files:.0f} | {gained / 1e6:.0f} |"
        )
    early, late = parts[1], parts[-1]
    allowed = (1 + _MEMORY_NOISE) * early.anonymous_bytes + late.gained_bytes - early.gained_bytes
    more = max(late.threads - early.threads, late.files - early.files)
    return late.anonymous_bytes <= allowed and more <= _COUNT_NOISE


def main() -> None:
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = 60 * parser.parse_args().minutes

    async def run() -> Soak:
        async with AsyncClient(server.address, retries=0) as client:
            await (soak := Soak(server, contest.bundle("sage"), client)).run(seconds)
        return soak

    with tempfile.TemporaryDirectory(dir=".tools") as scratch:
        contest = Contest(Path(scratch), "auto", 0)
        flags = f"--state-dir {scratch}/state --compact-after 2000"
        with contest.serving(Entrant("gnnserve", arguments=flags)) as server:
            soak = uvloop.run(run())
            for result in ("ok", "failed"):
                chores = server.metric("gnnserve_chores_total", chore="compact", result=result)
                soak.counts[f"compaction {result}"] = int(chores)
            for result in ("match", "mismatch"):
                audits = server.metric("gnnserve_audits_total", result=result)
                soak.counts[f"audit {result}"] = int(audits)
    if not _report(soak) or soak.counts["compaction failed"] or soak.counts["audit mismatch"]:
        raise SystemExit("error: something grew, a compaction failed, or an audit found a mismatch")


main()
