"""The Prometheus metrics. docs/monitoring.md defines each one.

Label values come from the fixed lists here and from gRPC's codes, never from a caller.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from gnnserve_client.wire import LATENCY_BUCKETS_SECONDS

STAGES = ("decode", "lookup", "queue", "sample", "gather", "forward", "score", "encode")
CHANGE_STAGES = ("commit", "apply")
CHORES = ("compact", "snapshot", "reload")
CACHES = ("answer", "subgraph")

_NODES = tuple(2**e for e in range(14))


class Timings:
    """What one call or batch cost: its stages, on one monotonic clock, and its cache look-ups."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._batches: frozenset[Timings] = frozenset()
        self.lookups: dict[str, tuple[int, int]] = {}  # hits and misses, by cache
        self.started = self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        """Count the time since the last lap towards `stage`."""
        now = time.perf_counter()
        self.seconds[stage] += now - self._last
        self._last = now

    def count(self, cache: str, hits: int, misses: int) -> None:
        before = self.lookups.get(cache, (0, 0))
        self.lookups[cache] = before[0] + hits, before[1] + misses

    def waited(self, queue_seconds: float, batches: "list[Timings]") -> None:
        """A call has waited for the engine thread. It may wait again, even for the same batches."""
        self.skip()
        if self._batches.isdisjoint(batches):
            self.seconds["queue"] += queue_seconds
        self._batches = self._batches.union(batches)

    @property
    def shared_seconds(self) -> defaultdict[str, float]:
        """Those of the batches that a call was in."""
        total: defaultdict[str, float] = defaultdict(float)
        for batch in self._batches:
            for stage, seconds in batch.seconds.items():
                total[stage] += seconds
        return total

    def skip(self) -> None:
        """Count the time since the last lap towards no stage."""
        self._last = time.perf_counter()


class Metrics:
    """One server's metrics, in a registry of its own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Histogram(
            "gnnserve_request_duration_seconds",
            "From receiving a request to having its encoded response.",
            ["method", "code"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._requests = cache(requests.labels)
        for code in ("OK", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "INTERNAL"):
            self._requests("Predict", code)  # a rate misses whatever a series is born with
        self._requests("Update", "UNAVAILABLE")
        stages = Histogram(
            "gnnserve_stage_duration_seconds",
            "Time in one stage, of a call, a batch or a group of changes.",
            ["stage"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.stage_seconds = {stage: stages.labels(stage) for stage in STAGES + CHANGE_STAGES}
        self.batch_nodes = Histogram(
            "gnnserve_batch_nodes", "Distinct nodes in a batch.", buckets=_NODES, registry=registry
        )
        self.nodes = Counter("gnnserve_nodes", "Rows returned to callers.", registry=registry)
        self.non_finite_rows = Counter(
            "gnnserve_non_finite_rows",
            "Rows returned to callers in which the model gave a NaN or an infinity.",
            registry=registry,
        )
        self.links = Counter("gnnserve_links", "Scores returned to callers.", registry=registry)
        self.queue_nodes = Gauge(
            "gnnserve_queue_nodes", "Nodes waiting to be computed.", registry=registry
        )
        lookups = Counter(
            "gnnserve_cache_lookups",
            "Nodes looked up in a cache.",
            ["cache", "result"],
            registry=registry,
        )
        self._lookups = {c: (lookups.labels(c, "hit"), lookups.labels(c, "miss")) for c in CACHES}
        sizes = Gauge("gnnserve_cache_bytes", "What a cache holds.", ["cache"], registry=registry)
        self.cache_bytes = {name: sizes.labels(name) for name in CACHES}
        self.device_bytes = Gauge(
            "gnnserve_device_memory_bytes", "GPU memory in tensors; 0 on a CPU.", registry=registry
        )
        self.graph_version = Gauge(
            "gnnserve_graph_version", "The version of the graph being served.", registry=registry
        )
        self.stale_nodes = Gauge(
            "gnnserve_stale_nodes", "Answers to compute again when idle.", registry=registry
        )
        self.uncompacted_changes = Gauge(
            "gnnserve_uncompacted_changes",
            "Changes since the last checkpoint.",
            registry=registry,
        )
        self.lag_changes = Gauge(
            "gnnserve_lag_changes",
            "Changes that this replica has heard of and not yet applied.",
            registry=registry,
        )
        self.lag_seconds = Gauge(
            "gnnserve_lag_seconds",
            "Since this replica last knew that it had every change.",
            registry=registry,
        )
        chores = Counter(
            "gnnserve_chores",
            "Compactions, snapshots and reloads that have ended.",
            ["chore", "result"],
            registry=registry,
        )
        self._chores = {c: (chores.labels(c, "ok"), chores.labels(c, "failed")) for c in CHORES}
        self.serving = Gauge(
            "gnnserve_serving", "1 if health is SERVING, and else 0.", registry=registry
        )
        self.model = Info("gnnserve_model", "The model being served, and how.", registry=registry)

    def observe(self, method: str, code: str, seconds: float) -> None:
        self._requests(method, code).observe(seconds)

    @contextmanager
    def counting(self, chore: str) -> Iterator[None]:
        ok, failed = self._chores[chore]
        with failed.count_exceptions():
            yield
        ok.inc()

    def record(self, timings: Timings) -> None:
        for stage, seconds in timings.seconds.items():
            self.stage_seconds[stage].observe(seconds)
        for name, counts in timings.lookups.items():
            for counter, count in zip(self._lookups[name], counts, strict=True):
                if count:
                    counter.inc(count)
