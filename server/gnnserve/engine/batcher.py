"""The queue, and the policy that makes batches of it. No torch, no gRPC, no thread and no clock.

A batch is whatever is waiting when the model falls idle, in order of arrival, up to a budget of
edges. A job too large for one batch gives up one part and goes to the back, so that small jobs
pass between its parts.
"""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from gnnserve.graph.kernels import Array, Indices

T = TypeVar("T")


@dataclass(eq=False)
class Job(Generic[T]):
    """The stale rows of one call."""

    owner: T
    rows: Indices
    costs: Array  # of each row, in edges
    deadline: float = math.inf
    taken: int = field(default=0, init=False)  # how many rows have gone into batches


class Part(NamedTuple, Generic[T]):
    job: Job[T]
    start: int
    stop: int

    @property
    def rows(self) -> Indices:
        return self.job.rows[self.start : self.stop]


class Batcher(Generic[T]):
    """Its owner holds a lock around every call."""

    def __init__(self, max_queue_nodes: int, batch_edges: float, batch_nodes: int) -> None:
        self._max_queue_nodes = max_queue_nodes
        self._batch_edges, self._batch_nodes = batch_edges, batch_nodes
        self._jobs: deque[Job[T]] = deque()
        self._cut: Job[T] | None = None
        self.queue_nodes = 0

    def admit(self, job: Job[T]) -> bool:
        """Queue a job, unless that would pass the limit."""
        if self.queue_nodes + len(job.rows) > self._max_queue_nodes:
            return False
        self._jobs.append(job)
        self.queue_nodes += len(job.rows)
        return True

    def withdraw(self, job: Job[T]) -> None:
        """Drop whatever of a job is still waiting."""
        if waiting := len(job.rows) - job.taken:
            self._jobs.remove(job)
            self.queue_nodes -= waiting
            job.taken += waiting

    def take(self, now: float) -> tuple[list[Part[T]], list[Job[T]]]:
        """The next batch, and the jobs that were dropped on the way because they had expired."""
        parts: list[Part[T]] = []
        expired = []
        # A job that gave a part to the last batch yields to all that have arrived since.
        if self._jobs and self._jobs[0] is self._cut:
            self._jobs.rotate(-1)
        self._cut = None
        edges, nodes = self._batch_edges, self._batch_nodes
        while self._jobs and nodes:
            job = self._jobs[0]
            if job.deadline <= now:
                self.withdraw(job)
                expired.append(job)
                continue
            waiting = len(job.rows) - job.taken
            spent = list(accumulate(job.costs[job.taken : job.taken + nodes].tolist()))
            count = bisect_right(spent, edges)
            if count < waiting and parts:
                break  # it starts the next batch
            count = max(count, 1)
            parts.append(Part(job, job.taken, job.taken + count))
            job.taken += count
            self.queue_nodes -= count
            edges, nodes = edges - spent[count - 1], nodes - count
            if count < waiting:
                self._cut = job
                break
            self._jobs.popleft()
        return parts, expired
