"""A closed-loop load: each caller sends its next call when its last one returns."""

import asyncio
import gc
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass

import numpy as np
import uvloop

from gnnserve_client import AsyncClient

_DRAWN_IDS = 1 << 19
_READY_SECONDS = 300

Predict = Callable[[np.ndarray], Awaitable[np.ndarray]]
Connection = AbstractAsyncContextManager[Predict]


@dataclass(frozen=True)
class Load:
    nodes_a_call: int
    callers: int
    skewed: bool = False  # ids by Zipf's law with exponent 1.1, in place of uniformly

    def __str__(self) -> str:
        nodes = f"{self.nodes_a_call} node{'s' * (self.nodes_a_call > 1)} a call"
        callers = f"{self.callers} caller{'s' * (self.callers > 1)}"
        return f"{nodes}, {callers}" + ", skewed ids" * self.skewed


@dataclass(frozen=True)
class Round:
    ids: np.ndarray  # of every timed call, end to end
    outputs: np.ndarray
    round_trips: np.ndarray
    seconds: float


@asynccontextmanager
async def through_sdk(address: str, merge: bool) -> AsyncIterator[Predict]:
    async def predict(ids: np.ndarray) -> np.ndarray:
        return (await client.predict(ids)).outputs

    async with AsyncClient(address, merge=merge) as client:
        await client.wait_ready(_READY_SECONDS)
        yield predict


@asynccontextmanager
async def through_tritonclient(address: str) -> AsyncIterator[Predict]:
    from tritonclient.grpc import aio as triton

    async def predict(ids: np.ndarray) -> np.ndarray:
        tensor = triton.InferInput("ids", [len(ids), 1], "INT64").set_data_from_numpy(ids[:, None])
        return (await client.infer("default", [tensor])).as_numpy("outputs")

    async with triton.InferenceServerClient(address) as client:
        async with asyncio.timeout(_READY_SECONDS):
            while True:
                with suppress(triton.InferenceServerException):
                    if await client.is_model_ready("default"):
                        break
                await asyncio.sleep(0.5)
        yield predict


def drive(connection: Connection, load: Load, num_nodes: int, seconds: float, seed: int) -> Round:
    """Every caller makes at least one call."""
    weights = np.arange(1.0, num_nodes + 1) ** (-1.1 if load.skewed else 0)
    ranks = np.random.default_rng(seed).choice(num_nodes, _DRAWN_IDS, p=weights / weights.sum())
    popularity = np.random.default_rng(1 << 30).permutation(num_nodes)  # the same in every round
    batches = itertools.cycle(popularity[ranks].reshape(-1, load.nodes_a_call))
    calls: list[tuple[np.ndarray, np.ndarray, float]] = []

    async def caller(predict: Predict, end: float) -> None:
        while True:
            start, ids = time.perf_counter(), next(batches)
            outputs = await predict(ids)
            calls.append((ids, outputs, (now := time.perf_counter()) - start))
            if now >= end:
                return

    async def main() -> float:
        async with connection as predict:
            start = time.perf_counter()
            await asyncio.gather(*(caller(predict, start + seconds) for _ in range(load.callers)))
            return time.perf_counter() - start

    gc.freeze()  # or the collector would walk this process's torch during the round
    elapsed = uvloop.run(main())
    ids, outputs, round_trips = zip(*calls, strict=True)
    return Round(np.concatenate(ids), np.concatenate(outputs), np.array(round_trips), elapsed)
