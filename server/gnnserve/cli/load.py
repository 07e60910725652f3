"""Sends calls at a set load, and times them."""

import asyncio
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnnserve_client import DeadlineExceededError, OverloadedError, UnavailableError

Predict = Callable[[NDArray[Any]], Awaitable[object]]

_ZIPF_EXPONENT = 1.1
_DRAWN_IDS = 1 << 19
_MAX_IN_FLIGHT = 10_000

# What load can cause. Any other error ends the run.
_FAILURES = {
    OverloadedError: "overloaded",
    DeadlineExceededError: "timed_out",
    UnavailableError: "unavailable",
}


@dataclass(frozen=True)
class Load:
    """Closed-loop, where each caller waits for its last answer, or else at a fixed rate."""

    ids_per_call: int
    callers: int = 0
    rate: float = 0  # calls a second
    skewed: bool = False  # ids by Zipf's law, in place of uniformly

    @property
    def pressure(self) -> str:
        return f"{self.rate:,g} calls/s" if self.rate else _count(self.callers, "caller")

    @property
    def calls(self) -> str:
        return f"{_count(self.ids_per_call, 'node')} a call" + ", skewed ids" * self.skewed

    def __str__(self) -> str:
        return f"{self.calls}, {self.pressure}"


@dataclass
class Result:
    """What came of a load. Several runs may add to one."""

    load: Load
    seconds: float = 0  # from the first call to the last answer
    latencies: list[float] = field(default_factory=list)  # of the calls that were answered
    failures: Counter[str] = field(default_factory=Counter)
    lags: list[float] = field(default_factory=list)  # how late each call at a fixed rate was sent

    @property
    def calls_per_second(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def nodes_per_second(self) -> float:
        return self.calls_per_second * self.load.ids_per_call

    def milliseconds(self, percentile: float) -> float:
        return 1000 * float(np.percentile(self.latencies or [math.nan], percentile))


def draw(ids: NDArray[Any], load: Load, seed: int) -> Iterator[NDArray[Any]]:
    """Each call's ids. Which nodes are popular is the same for every seed."""
    weights = np.arange(1.0, len(ids) + 1) ** -(_ZIPF_EXPONENT * load.skewed)
    shape = max(_DRAWN_IDS // load.ids_per_call, 16), load.ids_per_call
    ranks = np.random.default_rng(seed).choice(len(ids), shape, p=weights / weights.sum())
    by_popularity = np.random.default_rng(1 << 30).permutation(ids)
    return itertools.cycle(by_popularity[ranks])


async def drive(
    predict: Predict, calls: Iterator[NDArray[Any]], seconds: float, result: Result
) -> None:
    """Apply `result.load` for a time, and then wait for the answers still due."""
    load, loop, start = result.load, asyncio.get_running_loop(), time.perf_counter()
    in_flight: set[asyncio.Task[None]] = set()
    over = threading.Event()

    async def call(intended: float) -> None:
        try:
            await predict(next(calls))
        except tuple(_FAILURES) as error:
            result.failures[_FAILURES[type(error)]] += 1
        else:
            result.latencies.append(time.perf_counter() - intended)

    async def keep_calling() -> None:
        await call(time.perf_counter())
        while (now := time.perf_counter()) < start + seconds:
            await call(now)

    def send(intended: float) -> None:
        """Latency counts from the intended time, so a stall shows in every call that it delays."""
        result.lags.append(time.perf_counter() - intended)
        if len(in_flight) == _MAX_IN_FLIGHT:
            result.failures["not_sent"] += 1
        elif not over.is_set():
            in_flight.add(task := tasks.create_task(call(intended)))
            task.add_done_callback(in_flight.discard)

    def keep_rate() -> None:
        """On a thread, as the loop's timers round to a millisecond: more than a call may take."""
        for number in range(math.ceil(seconds * load.rate)):
            intended = start + number / load.rate
            if over.wait(intended - time.perf_counter()):
                return
            loop.call_soon_threadsafe(send, intended)
        over.wait(start + seconds - time.perf_counter())

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(load.callers):
                tasks.create_task(keep_calling())
            if load.rate:
                try:
                    await asyncio.to_thread(keep_rate)
                finally:
                    over.set()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    result.seconds += time.perf_counter() - start


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
