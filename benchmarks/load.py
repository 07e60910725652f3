"""A closed-loop load through the SDK: each caller sends its next call when the last returns."""

import asyncio
import itertools
import time
from dataclasses import dataclass

import numpy as np
import uvloop

from gnnserve_client import AsyncClient

_DRAWN_IDS = 1 << 21


@dataclass(frozen=True)
class Load:
    nodes_a_call: int
    callers: int
    skewed: bool = False  # ids by Zipf's law with exponent 1.1, in place of uniformly

    def __str__(self) -> str:
        nodes = f"{self.nodes_a_call} node{'s' * (self.nodes_a_call > 1)} a call"
        return (
            f"{nodes}, {self.callers} caller{'s' * (self.callers > 1)}"
            + ", skewed ids" * self.skewed
        )


@dataclass(frozen=True)
class Result:
    ids: np.ndarray  # of every timed call, end to end
    outputs: np.ndarray
    round_trips: np.ndarray
    seconds: float

    @property
    def nodes_a_second(self) -> float:
        return len(self.ids) / self.seconds

    @property
    def calls_a_second(self) -> float:
        return len(self.round_trips) / self.seconds

    def milliseconds(self, percentile: float) -> float:
        return 1000 * float(np.percentile(self.round_trips, percentile))


def drive(address: str, load: Load, num_nodes: int, seconds: float, seed: int = 0) -> Result:
    rng = np.random.default_rng(seed)
    weights = np.arange(1.0, num_nodes + 1) ** (-1.1 if load.skewed else 0)
    drawn = rng.permutation(num_nodes)[rng.choice(num_nodes, _DRAWN_IDS, p=weights / weights.sum())]
    batches = itertools.cycle(drawn.reshape(-1, load.nodes_a_call))
    calls: list[tuple[np.ndarray, np.ndarray, float]] = []

    async def caller(client: AsyncClient, end: float) -> None:
        while (start := time.perf_counter()) < end:
            prediction = await client.predict(ids := next(batches))
            calls.append((ids, prediction.outputs, time.perf_counter() - start))

    async def main() -> float:
        async with AsyncClient(address) as client:
            await client.wait_ready()
            start = time.perf_counter()
            await asyncio.gather(*(caller(client, start + seconds) for _ in range(load.callers)))
            return time.perf_counter() - start

    elapsed = uvloop.run(main())
    ids, outputs, round_trips = zip(*calls, strict=True)
    return Result(np.concatenate(ids), np.concatenate(outputs), np.array(round_trips), elapsed)
