"""This module reports how long calls take: one call by stage, and many calls as percentiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gnnserve_client.wire import pb

_STAGES = ("lookup", "queue", "sample", "gather", "forward")


@dataclass(frozen=True)
class Timing:
    """A `Timing` says where one call's time went.

    If the call was split into several requests, the server's figures are summed over them.

    Attributes:
        round_trip_seconds: The whole call took this long for the caller, retries included.
        server_seconds: This is the time from when the server received the request until it had
            every output that was asked for.
        stage_seconds: This gives the server's time in each stage. The stages are lookup, queue,
            sample, gather and forward, and also score if pairs were scored.
    """

    round_trip_seconds: float
    server_seconds: float
    stage_seconds: dict[str, float]

    @classmethod
    def _of(cls, round_trip_seconds: float, chunks: Sequence[pb.Timing]) -> Self:
        def total(name: str) -> float:
            return float(sum(getattr(chunk, f"{name}_seconds") for chunk in chunks))

        stages = [*_STAGES, "score"] if total("score") else _STAGES
        return cls(round_trip_seconds, total("total"), {stage: total(stage) for stage in stages})


class Latency(NamedTuple):
    """A `Latency` holds percentiles of the round-trip time of recent calls, in seconds.

    `calls` is the number of calls that were measured. If it is 0, the percentiles are NaN.
    """

    p50: float
    p95: float
    p99: float
    calls: int


def summarise(round_trips: Sequence[float]) -> Latency:
    p50, p95, p99 = np.percentile(round_trips or [np.nan], [50, 95, 99]).tolist()
    return Latency(p50, p95, p99, len(round_trips))
