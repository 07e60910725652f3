"""The queue, and the policy that makes batches of it. No torch, no gRPC, no thread and no clock.

A batch is whatever is waiting when the model falls idle, in order of arrival, up to a budget of
work. A job too large for one batch gives up one part at a time, and shorter jobs pass between its
parts. Work is measured in batches throughout: a row that fills a tenth of one has size 0.1.

When many jobs wait, a batch is stretched to several times that budget. Targets share more of their
neighbours in a larger one, so throughput rises just when latency is poor in any case.

A job that would wait too long is refused at once. So under overload the queue stays short, and the
model's time goes to callers who are still there when it has finished.
"""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from gnnserve.graph.kernels import Array

T = TypeVar("T")

_FULL = 1 + 1e-9  # a batch, with room for rounding
_ALWAYS_ADMITTED = 2  # of waiting work. So batches stay full, and a wrong pace is soon corrected
_PATIENCE = 4  # any job may wait this many times its own work
_PACE_DECAY = 0.9  # a batch


@dataclass(eq=False)
class Job(Generic[T]):
    """The stale rows of one call, or one turn of other work, which counts as a single row."""

    owner: T
    sizes: Array  # of each row
    deadline: float = math.inf
    taken: int = field(default=0, init=False)  # how many rows have gone into batches
    ends: list[float] = field(init=False)  # the size of its first 0, 1, 2, ... rows
    remaining: float = field(init=False)  # the size of the rows not yet taken


class Part(NamedTuple, Generic[T]):
    job: Job[T]
    start: int
    stop: int


class _Pace:
    """How long a batch has lately taken while others were waiting."""

    def __init__(self) -> None:
        self._seconds = self._size = 0.0
        self.running: tuple[float, float] | None = None  # the start and the size of such a batch

    @property
    def seconds_a_batch(self) -> float:
        return self._seconds / max(self._size, 1)

    def finish(self, now: float) -> None:
        if self.running:
            (started, size), self.running = self.running, None
            self._seconds = _PACE_DECAY * self._seconds + now - started
            self._size = _PACE_DECAY * self._size + size


class Scheduler(Generic[T]):
    """Its owner holds a lock around every call."""

    def __init__(self, max_queue_nodes: int, max_queue_seconds: float, max_stretch: float) -> None:
        self._max_queue_nodes, self._max_queue_seconds = max_queue_nodes, max_queue_seconds
        self.max_stretch = max_stretch
        self._jobs: deque[Job[T]] = deque()
        self._long: set[Job[T]] = set()  # those that came larger than a batch
        self._backlog = 0.0  # what remains of them all
        self._cut: Job[T] | None = None  # the one that gave only a part to the last batch
        self._pace = _Pace()
        self.queue_nodes = 0

    def admit(self, job: Job[T], now: float) -> str | None:
        """Queue a job, or say why not."""
        if self.queue_nodes + len(job.sizes) > self._max_queue_nodes:
            return (
                f"{self.queue_nodes:,} nodes are waiting, and {len(job.sizes):,} more would pass"
                f" --max-queue-nodes ({self._max_queue_nodes:,})"
            )
        if self._backlog > _ALWAYS_ADMITTED and (refusal := self._refusal(job, now)):
            return refusal
        self.insist(job)
        return None

    def insist(self, job: Job[T]) -> None:
        """Queue a job, however much is waiting."""
        job.ends = list(accumulate(job.sizes.tolist(), initial=0.0))
        self.repeat(job)

    def repeat(self, job: Job[T]) -> None:
        """Put a job that was admitted at the back, whole. Work that has begun is never refused."""
        job.taken, job.remaining = 0, job.ends[-1]
        self._jobs.append(job)
        if job.remaining > _FULL:
            self._long.add(job)
        self._backlog += job.remaining
        self.queue_nodes += len(job.sizes)

    def withdraw(self, job: Job[T]) -> None:
        """Drop whatever of a job is still waiting."""
        if job.taken < len(job.sizes):
            self._advance(job, len(job.sizes))

    def take(self, now: float) -> tuple[list[Part[T]], list[Job[T]]]:
        """The next batch, and the jobs that were dropped on the way because they had expired."""
        self._pace.finish(now)
        self._let_shorter_pass()
        parts: list[Part[T]] = []
        expired = []
        room = budget = _FULL * max(1, min(self._work_ahead(1) / 2, self.max_stretch))
        while self._jobs:
            job = self._jobs[0]
            if job.deadline <= now:
                self.withdraw(job)
                expired.append(job)
                continue
            if parts and job.remaining > room:
                break  # it starts the next batch
            start = job.taken
            stop = max(bisect_right(job.ends, job.ends[start] + room) - 1, start + 1)
            parts.append(Part(job, start, stop))
            room -= self._advance(job, stop)
            if stop < len(job.sizes):
                self._cut = job
                break
        if self._jobs:
            self._pace.running = now, budget - room
        return parts, expired

    def _refusal(self, job: Job[T], now: float) -> str | None:
        size = float(job.sizes.sum())
        ahead = self._work_ahead(math.ceil(size))
        if ahead <= _ALWAYS_ADMITTED:
            return None
        wait, own = (self._pace.seconds_a_batch * work for work in (ahead, size))
        if wait > max(self._max_queue_seconds, _PATIENCE * own):
            limit = f"--max-queue-seconds is {self._max_queue_seconds:g}"
        elif wait and 2 * wait + own > job.deadline - now:  # twice, as the pace is an estimate
            limit = "its deadline is too near for that"
        else:
            return None
        return f"the call would wait about {wait:.2g} s in the queue, and {limit}"

    def _work_ahead(self, size: int) -> float:
        """Of a new job. It passes the longer ones, which get a batch for each of its own."""
        return self._backlog - sum([j.remaining - size for j in self._long if j.remaining > size])

    def _let_shorter_pass(self) -> None:
        """Jobs of one size finish in turn. Were they to share, under overload all would be late."""
        cut, self._cut = self._cut, None
        if cut and self._jobs and self._jobs[0] is cut:
            bound = max(cut.remaining, _FULL)
            self._jobs = deque(sorted(self._jobs, key=lambda j: j is cut or j.remaining > bound))

    def _advance(self, job: Job[T], stop: int) -> float:
        """Take a job's rows up to `stop` out of the queue. Returns their size."""
        size = job.ends[stop] - job.ends[job.taken]
        self.queue_nodes -= stop - job.taken
        self._backlog -= size
        job.taken, job.remaining = stop, job.remaining - size
        if stop == len(job.sizes):
            self._jobs.remove(job)
            self._long.discard(job)
        if not self._jobs:
            self._backlog, self._pace.running = 0.0, None
        return size
