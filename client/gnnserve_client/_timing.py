"""How long calls take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gnnserve_client.wire import pb

_STAGES = ("lookup", "queue", "sample", "gather", "forward")


@dataclass(frozen=True)
class Timing:
    """Where one call's time went. The server's figures are summed over a chunked call.

    Attributes:
        round_trip_seconds: The whole call as the caller saw it, retries included.
        server_seconds: From the server receiving the request to its having every row.
        stage_seconds: The server's time by stage: lookup, queue, sample, gather and forward,
            and score if pairs were scored.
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
    """Round-trip percentiles in seconds, over `calls` recent calls. NaN if there were none."""

    p50: float
    p95: float
    p99: float
    calls: int


def summarise(round_trips: Sequence[float]) -> Latency:
    p50, p95, p99 = np.percentile(round_trips or [np.nan], [50, 95, 99]).tolist()
    return Latency(p50, p95, p99, len(round_trips))
