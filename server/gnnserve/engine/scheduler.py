"""The scheduler is the queue, and the policy that makes batches of it.

It has no thread and no clock of its own, and it knows nothing of torch or gRPC.

A batch is whatever is waiting when the engine thread falls idle, in order of arrival, up to a
budget of work. Work is measured in batches throughout: a row that fills a tenth of one has size
0.1. A job too large for one batch is run one part at a time, and shorter jobs run in between.

When many jobs wait, a batch is *stretched* to several times its budget. Targets share more of their
neighbours in a larger batch, so throughput rises. The batch takes longer, but with so many jobs
waiting, latency is poor in any case. A batch is not stretched so far that a job in it is expected
to miss its deadline.

A job that would wait too long is refused at once. Under overload the queue thus stays short, and
the model's time goes to callers who are still there when it has finished.
"""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from gnnserve.graph.kernels import Array

T = TypeVar("T")

# Work is measured in batches, so a full batch has size 1. The small excess allows for rounding
# errors.
_FULL = 1 + 1e-9

# A job is never refused for its expected wait if at most this many batches of work are ahead of it.
# That keeps batches full. It also keeps batches running when the estimate of a batch's time is too
# high, so that new measurements can correct the estimate.
_ALWAYS_ADMITTED = 2

# A job's expected wait may exceed --max-queue-seconds, if the wait is at most this many times as
# long as the job's own work. For example, a job that needs 1 s of work may wait 4 s.
_PATIENCE = 4

# The time that a batch takes is only estimated. To be safe, a job's expected time is multiplied by
# this factor before it is compared with the job's deadline.
_SAFETY_FACTOR = 2

# The time that a batch takes is estimated by a moving average. Whenever a batch is timed, the
# weight of all earlier batches is multiplied by this factor.
_PACE_DECAY = 0.9


@dataclass(eq=False)
class Job(Generic[T]):
    """A `Job` is one entry in the queue.

    It holds either the stale rows of one query, or one slice of a longer task such as a ranking. A
    slice counts as a single row.

    Attributes:
        sizes: This holds each row's work, as a share of one batch.
        taken: This says how many of the rows have gone into batches.
        cumulative_sizes: Entry i is the total size of the first i rows.
        remaining: This is the size of the rows that have not been taken.
    """

    owner: T
    sizes: Array
    deadline: float = math.inf
    taken: int = field(default=0, init=False)
    cumulative_sizes: list[float] = field(init=False)
    remaining: float = field(init=False)


class Part(NamedTuple, Generic[T]):
    """A `Part` is the rows from `start` to `stop` of one job, as they go into a batch."""

    job: Job[T]
    start: int
    stop: int

    @property
    def size(self) -> float:
        return self.job.cumulative_sizes[self.stop] - self.job.cumulative_sizes[self.start]


class _Pace:
    """`_Pace` estimates how long a batch takes.

    A batch is timed from its start until the next batch is taken. If the queue empties meanwhile,
    the batch is not counted, because its time could include idle time.
    """

    def __init__(self) -> None:
        self._total_seconds = 0.0
        self._total_size = 0.0
        self._running: tuple[float, float] | None = None  # This is a batch's start and its size.

    def seconds_for(self, size: float) -> float:
        return size * self._total_seconds / max(self._total_size, 1)

    def size_left(self, now: float) -> float:
        """Estimate how much of the batch that is being timed is still to be done."""
        if not self._running or not self._total_seconds:
            return 0
        started, size = self._running
        return max(size - (now - started) / self.seconds_for(1), 0)

    def start(self, now: float, size: float) -> None:
        self._running = now, size

    def finish(self, now: float) -> None:
        if self._running:
            started, size = self._running
            self._total_seconds = _PACE_DECAY * self._total_seconds + now - started
            self._total_size = _PACE_DECAY * self._total_size + size
            self._running = None

    def abandon(self) -> None:
        """Stop timing the running batch, because idle time may follow it."""
        self._running = None


class Scheduler(Generic[T]):
    """A `Scheduler` queues jobs, and cuts them into batches. Its owner must lock around each call.

    Attributes:
        max_stretch: When many jobs wait, a batch may grow to this many times its usual size.
        queue_nodes: This says how many rows are waiting.
    """

    def __init__(self, max_queue_nodes: int, max_queue_seconds: float, max_stretch: float) -> None:
        self.max_stretch = max_stretch
        self.queue_nodes = 0
        self._max_queue_nodes = max_queue_nodes
        self._max_queue_seconds = max_queue_seconds
        self._jobs: deque[Job[T]] = deque()
        self._long_jobs: set[Job[T]] = set()  # These jobs were larger than a batch when they came.
        # This is the total size of the waiting rows, measured in batches.
        self._backlog = 0.0
        # This is the job, if any, that did not fit in the last batch and was cut short.
        self._cut_job: Job[T] | None = None
        self._pace = _Pace()

    def admit(self, job: Job[T], now: float) -> str | None:
        """Queue a job, or return the reason why it is refused."""
        if self.queue_nodes + len(job.sizes) > self._max_queue_nodes:
            return (
                f"{self.queue_nodes:,} nodes are waiting, and {len(job.sizes):,} more would pass"
                f" --max-queue-nodes ({self._max_queue_nodes:,})"
            )
        if self._jobs and (refusal := self._refusal(job, now)):
            return refusal
        self.insist(job)
        return None

    def insist(self, job: Job[T]) -> None:
        """Queue a job, however much is waiting."""
        job.cumulative_sizes = list(accumulate(job.sizes.tolist(), initial=0.0))
        self.repeat(job)

    def repeat(self, job: Job[T]) -> None:
        """Put a job at the back of the queue, with all of its rows waiting.

        This is how a task gets its next slice. No limit is checked, because work that has begun is
        never refused.
        """
        job.taken = 0
        job.remaining = job.cumulative_sizes[-1]
        self._jobs.append(job)
        if job.remaining > _FULL:
            self._long_jobs.add(job)
        self._backlog += job.remaining
        self.queue_nodes += len(job.sizes)

    def withdraw(self, job: Job[T]) -> None:
        """Drop whatever of a job is still waiting."""
        if job.taken < len(job.sizes):
            self._remove_rows(job, len(job.sizes))

    def take(self, now: float) -> tuple[list[Part[T]], list[Job[T]]]:
        """Return the next batch, and the jobs that were dropped because they had expired."""
        self._pace.finish(now)
        self._let_shorter_jobs_pass()
        parts: list[Part[T]] = []
        expired = []
        size = 0.0
        budget = _FULL * max(1, min(self._work_ahead(1) / 2, self.max_stretch))
        while self._jobs:
            job = self._jobs[0]
            if job.deadline <= now:
                self.withdraw(job)
                expired.append(job)
                continue
            if budget > _FULL:
                budget = min(budget, self._stretch_allowed_by(job, now))
            room = budget - size
            if parts and job.remaining > room:
                break  # This job starts the next batch.
            start = job.taken
            fitting = bisect_right(job.cumulative_sizes, job.cumulative_sizes[start] + room) - 1
            stop = max(fitting, start + 1)
            parts.append(Part(job, start, stop))
            size += self._remove_rows(job, stop)
            if stop < len(job.sizes):
                self._cut_job = job
                break
        if self._jobs:
            self._pace.start(now, size)
        return parts, expired

    def _stretch_allowed_by(self, job: Job[T], now: float) -> float:
        """Return the largest size of a batch that would safely end before a job's deadline."""
        seconds_a_batch = _SAFETY_FACTOR * self._pace.seconds_for(1)
        if not seconds_a_batch:
            return math.inf
        return max((job.deadline - now) / seconds_a_batch, _FULL)

    def _refusal(self, job: Job[T], now: float) -> str | None:
        running = self._pace.size_left(now)
        if self._backlog + running <= _ALWAYS_ADMITTED:
            return None
        size = float(job.sizes.sum())
        ahead = self._work_ahead(math.ceil(size)) + running
        if ahead <= _ALWAYS_ADMITTED:
            return None
        wait_seconds = self._pace.seconds_for(ahead)
        own_seconds = self._pace.seconds_for(size)
        if wait_seconds > max(self._max_queue_seconds, _PATIENCE * own_seconds):
            limit = f"--max-queue-seconds is {self._max_queue_seconds:g}"
        elif wait_seconds and _SAFETY_FACTOR * (wait_seconds + own_seconds) > job.deadline - now:
            limit = "its deadline is too near for that"
        else:
            return None
        return f"the call would wait about {wait_seconds:.2g} s in the queue, and {limit}"

    def _work_ahead(self, size: int) -> float:
        """Estimate how much queued work a new job of this size would wait for.

        `size` is in batches. A longer job in the queue would take turns with the new job, one batch
        each. So the new job waits for only `size` batches of the longer job's work.
        """
        passed = [job.remaining - size for job in self._long_jobs if job.remaining > size]
        return self._backlog - sum(passed)

    def _let_shorter_jobs_pass(self) -> None:
        """Let shorter jobs go ahead of the job that did not fit in the last batch.

        That job still stays ahead of other long jobs that have more work left. If long jobs all
        took turns with each other, then under overload all of them would finish late.
        """
        cut_job = self._cut_job
        self._cut_job = None
        if not (cut_job and self._jobs and self._jobs[0] is cut_job):
            return
        bound = max(cut_job.remaining, _FULL)
        self._jobs = deque(sorted(self._jobs, key=lambda j: j is cut_job or j.remaining > bound))

    def _remove_rows(self, job: Job[T], stop: int) -> float:
        """Take a job's rows up to `stop` out of the queue, and return their size."""
        size = job.cumulative_sizes[stop] - job.cumulative_sizes[job.taken]
        self.queue_nodes -= stop - job.taken
        self._backlog -= size
        job.taken = stop
        job.remaining -= size
        if stop == len(job.sizes):
            self._jobs.remove(job)
            self._long_jobs.discard(job)
        if not self._jobs:
            self._backlog = 0.0  # The subtractions above may have left a rounding error.
            self._pace.abandon()
        return size
