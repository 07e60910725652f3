"""This module declares the Prometheus metrics. docs/monitoring.md defines each one.

Label values come from the fixed lists here, from gRPC's codes and from the bundle, never from a
caller.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    Metric,
    ProcessCollector,
)

from gnnserve_client.wire import DEFAULT_MODEL, LATENCY_BUCKETS_SECONDS

STAGES = ("decode", "lookup", "queue", "sample", "gather", "forward", "score", "encode")
CHANGE_STAGES = ("commit", "apply")
MAINTENANCE_TASKS = ("compact", "erase", "snapshot", "reload")
AUDIT_RESULTS = ("match", "mismatch", "skipped")
CACHES = ("answer", "subgraph")

_BATCH_NODE_BUCKETS = tuple(2**exponent for exponent in range(14))


class Timings:
    """A `Timings` records what one call or one batch cost, like a stopwatch with laps.

    Attributes:
        seconds: This holds the time spent in each stage, measured on one monotonic clock.
        lookups: This holds the number of hits and the number of misses in each cache.
        started: This is the value of `time.perf_counter` when the timing began.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._first_starts: dict[str, float] = {}
        self._batches: frozenset[Timings] = frozenset()
        self.lookups: dict[str, tuple[int, int]] = {}
        self.started = time.perf_counter()
        self._last = self.started

    def lap(self, stage: str) -> None:
        """Count the time since the last lap towards `stage`."""
        now = time.perf_counter()
        self.seconds[stage] += now - self._last
        self._first_starts.setdefault(stage, self._last)
        self._last = now

    def count(self, cache: str, hits: int, misses: int) -> None:
        """Add to the hits and the misses of one cache."""
        earlier_hits, earlier_misses = self.lookups.get(cache, (0, 0))
        self.lookups[cache] = earlier_hits + hits, earlier_misses + misses

    def record_wait(self, queue_seconds: float, batches: "list[Timings]") -> None:
        """Record that a call waited in the queue, and was then computed in `batches`.

        A call may wait several times, for example for the two ends of a link query. Two waits that
        end in the same batch have overlapped. To avoid counting such time twice, `queue_seconds` is
        added only if none of `batches` has been recorded before.
        """
        if self._batches.isdisjoint(batches):
            self.seconds["queue"] += queue_seconds
            self._first_starts.setdefault("queue", self._last)
        self.skip()
        self.share(batches)

    def share(self, batches: "list[Timings]") -> None:
        """Record that a call was part of some batches, or that an update was part of a group."""
        self._batches = self._batches.union(batches)

    def stages(self) -> list[tuple[str, float, float]]:
        """List each stage of this call and of its batches, with its first start and its seconds."""
        starts: dict[str, float] = {}
        seconds: defaultdict[str, float] = defaultdict(float)
        for timings in (self, *self._batches):
            # The engine thread may still be adding to the batch of a call that has given up.
            for stage, started in list(timings._first_starts.items()):
                starts[stage] = min(started, starts.get(stage, started))
                seconds[stage] += timings.seconds[stage]
        return [
            (stage, starts[stage], seconds[stage])
            for stage in sorted(starts, key=starts.__getitem__)
        ]

    @property
    def shared_seconds(self) -> defaultdict[str, float]:
        """Return the seconds in each stage, summed over the batches that this call was in."""
        total: defaultdict[str, float] = defaultdict(float)
        for batch in self._batches:
            for stage, seconds in batch.seconds.items():
                total[stage] += seconds
        return total

    def skip(self) -> None:
        """Start a new lap, and discard the time since the last one, so that no stage counts it."""
        self._last = time.perf_counter()


class Metrics:
    """A `Metrics` holds one server's metrics, in a Prometheus registry of their own."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        requests = Histogram(
            "gnnserve_request_duration_seconds",
            "From receiving a request to having its encoded response.",
            ["method", "code"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._requests = cache(requests.labels)
        # These series are created at zero, before any call is counted. Otherwise a series would
        # first appear with a count of 1 or more, and Prometheus's `rate`, which sees only
        # increases, would miss those first calls.
        for code in ("OK", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "INTERNAL"):
            self._requests("Predict", code)
        self._requests("Update", "UNAVAILABLE")
        model_requests = Histogram(
            "gnnserve_model_request_duration_seconds",
            "As gnnserve_request_duration_seconds, for the reads of one model.",
            ["model", "method", "code"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._model_requests = cache(model_requests.labels)
        stages = Histogram(
            "gnnserve_stage_duration_seconds",
            "Time in one stage, of a call, a batch or a group of changes.",
            ["stage"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.stage_seconds = {stage: stages.labels(stage) for stage in STAGES + CHANGE_STAGES}
        self.batch_nodes = Histogram(
            "gnnserve_batch_nodes",
            "Distinct nodes in a batch.",
            buckets=_BATCH_NODE_BUCKETS,
            registry=registry,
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
        self._lookups = {
            name: (lookups.labels(name, "hit"), lookups.labels(name, "miss")) for name in CACHES
        }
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
        maintenance = Counter(
            "gnnserve_chores",
            "Compactions, erasures, snapshots and reloads that have ended.",
            ["chore", "result"],
            registry=registry,
        )
        self._maintenance = {
            task: (maintenance.labels(task, "ok"), maintenance.labels(task, "failed"))
            for task in MAINTENANCE_TASKS
        }
        audits = Counter(
            "gnnserve_audits",
            "Times that served answers were compared with the plain model's.",
            ["result"],
            registry=registry,
        )
        self._audits = {result: audits.labels(result) for result in AUDIT_RESULTS}
        self._model_audits = Counter(
            "gnnserve_model_audits",
            "As gnnserve_audits, for one model.",
            ["model", "result"],
            registry=registry,
        )

        def by_model(name: str, help: str) -> Gauge:
            return Gauge(f"gnnserve_model_{name}", help, ["model"], registry=registry)

        self.model_queue_nodes = by_model("queue_nodes", "Nodes waiting for one model.")
        self.model_stale_nodes = by_model("stale_nodes", "One model's stale answers.")
        self.model_state_bytes = by_model("state_bytes", "One model's weights and kept results.")
        self.serving = Gauge(
            "gnnserve_serving", "1 if health is SERVING, and else 0.", registry=registry
        )
        self._default_model = Info(
            "gnnserve_model", "The default model, and how it is served.", registry=registry
        )
        self._models = Info(
            "gnnserve_served_model",
            "Each model, and how it is served.",
            ["model"],
            registry=registry,
        )
        # The service replaces this function with one that collects from the models in service.
        self.collect_distributions: Callable[[], Iterable[Metric]] = tuple
        registry.register(self)

    def collect(self) -> Iterable[Metric]:
        """Give a scrape the distributions of the served answers. The registry calls this."""
        return self.collect_distributions()

    def observe(self, method: str, code: str, seconds: float, model: str = "") -> None:
        """Record how long one RPC took, under its method, its gRPC status code and any model."""
        self._requests(method, code).observe(seconds)
        if model:
            self._model_requests(model, method, code).observe(seconds)

    def describe_model(self, name: str, version: str, plan: str, device: str) -> None:
        facts = {"version": version, "plan": plan, "device": device}
        self._models.labels(name).info(facts)
        if name == DEFAULT_MODEL:
            self._default_model.info(facts)
        # As in the constructor, these series start at zero, so that `rate` sees their first counts.
        self._model_requests(name, "Predict", "OK")
        for result in AUDIT_RESULTS:
            self._model_audits.labels(name, result)

    def count_audit(self, model: str, result: str) -> None:
        self._audits[result].inc()
        self._model_audits.labels(model, result).inc()

    @contextmanager
    def counting(self, task: str) -> Iterator[None]:
        """Count the `with` block as one run of a maintenance task, such as "compact".

        The run counts as failed if the block raises an exception.
        """
        ok, failed = self._maintenance[task]
        with failed.count_exceptions():
            yield
        ok.inc()

    def record(self, timings: Timings) -> None:
        """Add the stage times and the cache look-ups in `timings` to the metrics."""
        for stage, seconds in timings.seconds.items():
            self.stage_seconds[stage].observe(seconds)
        for name, counts in timings.lookups.items():
            for counter, count in zip(self._lookups[name], counts, strict=True):
                if count:
                    counter.inc(count)
