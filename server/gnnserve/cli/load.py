"""This module is the load generator, which sends calls at a set load and times them."""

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

# Heavy load can cause these errors, so a run counts them by name. Any other error ends the run.
_FAILURES = {
    OverloadedError: "overloaded",
    DeadlineExceededError: "timed_out",
    UnavailableError: "unavailable",
}


@dataclass(frozen=True)
class Load:
    """A `Load` describes the calls that one run of the benchmark sends.

    A run is of one of two kinds. In a *closed loop*, a fixed number of callers each have one call
    in flight. At a *fixed rate*, calls are sent on a schedule.

    Attributes:
        ids_per_call: Each call asks about this many nodes.
        callers: In a closed loop, this many callers each wait for an answer and then call again.
        rate: At a fixed rate, this many calls are sent a second, however slow the answers are.
        skewed: If this is set, ids are drawn by Zipf's law instead of uniformly.
    """

    ids_per_call: int
    callers: int = 0
    rate: float = 0
    skewed: bool = False

    @property
    def pressure(self) -> str:
        """Describe the number of callers or the rate, for example "4 callers" or "500 calls/s"."""
        return f"{self.rate:,g} calls/s" if self.rate else _count(self.callers, "caller")

    @property
    def calls(self) -> str:
        """Describe what each call asks for, for example "32 nodes a call"."""
        text = f"{_count(self.ids_per_call, 'node')} a call"
        if self.skewed:
            text += ", skewed ids"
        return text

    def __str__(self) -> str:
        return f"{self.calls}, {self.pressure}"


@dataclass
class Result:
    """A `Result` holds what was measured under one load. Several runs may add to one result.

    Attributes:
        load: The measurements were made under this load.
        seconds: This is the time from the first call to the last answer, summed over the runs.
        latencies: This holds the latency of each call that was answered, in seconds.
        failures: The calls that were not answered are counted by cause.
        lags: In a run at a fixed rate, this holds how many seconds after its scheduled time each
            call was sent.
    """

    load: Load
    seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    lags: list[float] = field(default_factory=list)

    @property
    def calls_per_second(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def nodes_per_second(self) -> float:
        return self.calls_per_second * self.load.ids_per_call

    def milliseconds(self, percentile: float) -> float:
        """Return a percentile of the latencies, or NaN if no call was answered."""
        return 1000 * float(np.percentile(self.latencies or [math.nan], percentile))


def draw(ids: NDArray[Any], load: Load, seed: int) -> Iterator[NDArray[Any]]:
    """Return an endless iterator that gives the ids to ask about in each call.

    Under a skewed load, a few nodes are drawn far more often than the rest. `seed` changes the
    draws, but it does not change which nodes are the popular ones.
    """
    exponent = _ZIPF_EXPONENT if load.skewed else 0.0
    weights = np.arange(1.0, len(ids) + 1) ** -exponent
    num_calls = max(_DRAWN_IDS // load.ids_per_call, 16)
    shape = num_calls, load.ids_per_call
    ranks = np.random.default_rng(seed).choice(len(ids), shape, p=weights / weights.sum())
    by_popularity = np.random.default_rng(1 << 30).permutation(ids)
    return itertools.cycle(by_popularity[ranks])


async def drive(
    predict: Predict, calls: Iterator[NDArray[Any]], seconds: float, result: Result
) -> None:
    """Send calls for `seconds`, as `result.load` describes, and record their times in `result`.

    When the time is up, wait for the answers to the calls that are still in flight.
    """
    load = result.load
    loop = asyncio.get_running_loop()
    start = time.perf_counter()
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
        """Start one call of a fixed-rate run.

        `intended` is the time at which the schedule says that the call should be sent. The call's
        latency is measured from that time, and not from when it is really sent. If this process
        stalls, the delay thus shows in the latency of every call that was held up.
        """
        result.lags.append(time.perf_counter() - intended)
        if len(in_flight) == _MAX_IN_FLIGHT:
            result.failures["not_sent"] += 1
        elif not over.is_set():
            task = tasks.create_task(call(intended))
            in_flight.add(task)
            task.add_done_callback(in_flight.discard)

    def keep_rate() -> None:
        """Have the event loop send each call at its intended time.

        This function runs on a thread of its own and does the waiting there. The event loop's own
        timers are too coarse: they round to a millisecond, and a whole call can take less than
        that.
        """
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
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"
