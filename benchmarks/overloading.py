"""Offers a server five times what it can do, and watches what it still gets done."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.contest import Contest, Entrant, Running
from gnnserve.cli.load import Load, Result
from gnnserve.cli.load_results import as_table
from gnnserve_client import Client, GnnServeError

_IDS_PER_CALL = 256
_PROBE_SECONDS = 0.5


class Outcome(NamedTuple):
    """This is how a server did under overload.

    Attributes:
        goodput: Its rate of good answers, over its peak rate.
        over_moderate: The same rate, over one at which batches are hardly stretched.
        timed_out: The share of the admitted calls that missed their deadline.
        growth: Its resident memory at the end, over that near the start.
        probes: The share of health checks and scrapes that it answered in time.
    """

    goodput: float
    over_moderate: float
    timed_out: float
    growth: float
    probes: float


def compare(contest: Contest, entrant: Entrant) -> Iterator[tuple[str, Outcome]]:
    """The peak is the best of the closed-loop rates, each averaged over before and after."""
    with contest.serving(entrant) as server, ThreadPoolExecutor(1) as thread:
        contest.play(server, Result(Load(_IDS_PER_CALL, 4)), 2, 0)  # The allocator settles.
        for timeout in (30, 1):
            peaks = [Result(Load(_IDS_PER_CALL, callers)) for callers in (2, 8, 32)]
            for peak in peaks:
                contest.play(server, peak, contest.seconds / 2, 1)
            capacity = max(peak.calls_per_second for peak in peaks)
            flood, seconds = (
                Result(Load(_IDS_PER_CALL, rate=round(5 * capacity))),
                4 * contest.seconds,
            )
            watching = thread.submit(_watch, server, seconds)
            contest.play(server, flood, seconds, 2, timeout)
            for peak in peaks:
                contest.play(server, peak, contest.seconds / 2, 3)

            name = f"deadlines of {timeout} s"
            rows = [(each.load.pressure, each) for each in (*peaks, flood)]
            print(f"\n{as_table(f'{_IDS_PER_CALL} nodes a call, {name}', rows)}", flush=True)
            if not flood.failures["overloaded"]:
                raise SystemExit("error: no load was shed")
            memory, waits = zip(*watching.result(), strict=True)
            third = len(memory) // 3
            timed_out = flood.failures["timed_out"]
            yield (
                name,
                Outcome(
                    flood.calls_per_second / max(peak.calls_per_second for peak in peaks),
                    flood.calls_per_second / peaks[1].calls_per_second,
                    timed_out / (timed_out + len(flood.latencies)),
                    max(memory[-third:]) / max(memory[:third]),
                    sum(wait < 1 for wait in waits) / len(waits),
                ),
            )


def _watch(server: Running, seconds: float) -> list[tuple[float, float]]:
    """Twice a second, note the resident bytes and the time of a health check and a scrape."""
    samples, end = [], time.monotonic() + seconds
    with Client(server.address, retries=0, timeout=5) as client:
        while (started := time.monotonic()) < end:
            try:
                serving, memory = (
                    client.is_serving(),
                    server.metric("process_resident_memory_bytes"),
                )
            except (GnnServeError, OSError):
                serving, memory = False, 0
            samples.append((memory, time.monotonic() - started if serving else math.inf))
            time.sleep(_PROBE_SECONDS)
    return samples
