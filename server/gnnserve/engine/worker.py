"""The worker runs one model's engine thread, which alone touches that model while in service."""

import asyncio
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch

from gnnserve.config import Config
from gnnserve.device import require_working
from gnnserve.engine.jobs import StaleRows, Task, Waiter, in_one_slice, resolve
from gnnserve.engine.scheduler import Job, Part, Scheduler
from gnnserve.errors import RequestError
from gnnserve.graph.kernels import NOTHING, Array, relabel
from gnnserve.halving import run_in_halves
from gnnserve.metrics import Metrics, Timings
from gnnserve.resources import usable_cores
from gnnserve_client.wire.reasons import Reason

T = TypeVar("T")

# torch's threads spin while they wait for each other. If another process holds the core of one of
# them, every operation then takes a whole turn of the operating system's scheduler. So a batch
# below this share of a full one runs on one thread.
_MIN_PARALLEL_SIZE = 1 / 2

Outcome: TypeAlias = tuple[Waiter, Any]  # This pairs a caller with its result or its exception.


class Worker:
    """The event loop queues work here, and the engine thread takes it a batch at a time.

    Attributes:
        queue_lock: This guards the scheduler and the engine thread's flags. The engine thread
            cannot start a batch while another thread holds this lock. Everything that is queued
            during one hold of the lock can therefore share a batch.
        last_asked_at: This says when a call or a change last needed the engine thread.
        max_threads: Warm-up and large batches use this many of torch's threads.
    """

    def __init__(
        self,
        metrics: Metrics,
        config: Config,
        device: torch.device,
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self.queue_lock = threading.Condition()
        self.scheduler = Scheduler[Any](config.max_queue_nodes, config.max_queue_seconds, 1)
        self.last_asked_at = 0.0
        self.max_threads = config.threads or min(torch.get_num_threads(), usable_cores())
        self._metrics = metrics
        self._device = device
        self._on_fatal = on_fatal
        self._thread: threading.Thread | None = None
        self._is_stopping = False
        self._num_pauses = 0
        self._is_in_batch = False
        self._batch_started_at = 0.0
        self._last_batch_seconds = 0.0
        # `paused` waits on this future for the running batch to end.
        self._batch_ended: asyncio.Future[None] | None = None
        self._work_in_pause: Job[Task] | None = None

    @property
    def is_busy(self) -> bool:
        return self._is_in_batch or self.scheduler.queue_nodes > 0

    @property
    def batch_seconds(self) -> float:
        """Return how long the last batch took, or the running one so far if that is longer."""
        running = time.monotonic() - self._batch_started_at if self._is_in_batch else 0
        return max(self._last_batch_seconds, running)

    def start(self, prepare: Callable[[], T]) -> T:
        """Run `prepare` on the engine thread, and return its result. The thread then takes work."""
        prepared: Future[T] = Future()
        # A thread keeps its arguments for as long as it runs, and `prepared` will hold the first
        # model. Passed directly, it would keep that model in memory even after a reload. So the
        # arguments are passed in a list, which the thread empties.
        handed_over = [(prepare, prepared)]
        self._thread = threading.Thread(
            target=self._main, args=(handed_over,), name="gnnserve-engine", daemon=True
        )
        self._thread.start()
        return prepared.result()

    def stop(self) -> None:
        """Wait for the running batch to end, and stop the engine thread."""
        with self.queue_lock:
            self._is_stopping = True
            self.queue_lock.notify()
        if self._thread:
            self._thread.join()

    def submit(
        self, waiter: Waiter, sizes: Array, deadline: float, *, may_refuse: bool = True
    ) -> None:
        """Queue a caller's work. Cancelling `waiter.done` takes it out of the queue again.

        Raises:
            RequestError: The server is overloaded, and `may_refuse` is True.
        """
        job = Job(waiter, sizes, deadline)
        with self.queue_lock:
            if not may_refuse:
                self.scheduler.insist(job)
            elif refusal := self.scheduler.admit(job, waiter.queued_at):
                raise RequestError(f"{refusal}. Retry after a pause", Reason.OVERLOADED)
            self.queue_lock.notify()

        def on_done(done: asyncio.Future[Any]) -> None:
            self.last_asked_at = time.monotonic()
            if done.cancelled():
                self._withdraw(job)

        waiter.done.add_done_callback(on_done)

    async def perform(self, work: Callable[[], T], size: float = 0) -> T:
        """Run the server's own work on the engine thread, and return its result.

        Unlike a caller's work, it is never refused. It still runs if this coroutine is cancelled.
        `size` is the share of a batch that the work takes.
        """
        task = Task(in_one_slice(work), Timings())
        with self.queue_lock:
            self.scheduler.insist(Job(task, np.full(1, size, np.float64)))
            self.queue_lock.notify()
        return cast(T, await task.result())

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Wait for the running batch to end, and start no other during the block."""
        batch_ended = None
        with self.queue_lock:
            self._num_pauses += 1
            if self._is_in_batch:
                batch_ended = self._batch_ended = asyncio.get_running_loop().create_future()
        try:
            if batch_ended:
                await batch_ended
            yield
        finally:
            with self.queue_lock:
                self._num_pauses -= 1
                if self.scheduler.queue_nodes:
                    self.queue_lock.notify()

    async def perform_in_pause(self, work: Callable[[], T]) -> T:
        """Run work on the engine thread at once. The caller must be within `paused`."""
        task = Task(in_one_slice(work), Timings())
        with self.queue_lock:
            self._work_in_pause = Job(task, np.zeros(1))
            self.queue_lock.notify()
        return cast(T, await task.result())

    def _withdraw(self, job: Job[Any]) -> None:
        with self.queue_lock:
            self.scheduler.withdraw(job)

    def _main(self, handed_over: list[tuple[Callable[[], Any], Future[Any]]]) -> None:
        if not _fulfil(*handed_over.pop()):
            return
        try:
            while self._step():
                pass
        except BaseException as error:
            self._on_fatal(error)
        finally:
            # torch also gives the last number that was set to any thread that starts later.
            self._use_threads(is_parallel=True)

    def _has_work(self) -> bool:
        has_batch = self.scheduler.queue_nodes > 0 and not self._num_pauses
        return has_batch or self._work_in_pause is not None or self._is_stopping

    def _step(self) -> bool:
        """Wait for work, do one batch of it, and return False if the worker is stopping.

        This is a separate function so that its local variables are freed after each batch.
        Otherwise an idle thread would keep the last batch's view and model in memory.
        """
        with self.queue_lock:
            self.queue_lock.wait_for(self._has_work)
            if self._is_stopping:
                return False
            work_in_pause = self._work_in_pause
            self._work_in_pause = None
            if not work_in_pause:
                now = time.monotonic()
                parts, expired = self.scheduler.take(now)
                self._batch_started_at = now
                self._is_in_batch = True
        if work_in_pause:
            _wake(self._run_slice(work_in_pause))
            return True

        late = "the deadline passed in the queue"
        _wake([(job.owner, RequestError(late, Reason.EXPIRED)) for job in expired])
        for part in parts:
            part.job.owner.started_at = part.job.owner.started_at or now
        self._run_batch(parts)

        with self.queue_lock:
            self._is_in_batch = False
            if any(part.size for part in parts):
                self._last_batch_seconds = time.monotonic() - now
            batch_ended = self._batch_ended
            self._batch_ended = None
        if batch_ended:
            batch_ended.get_loop().call_soon_threadsafe(resolve, batch_ended, None)
        return True

    def _run_batch(self, parts: list[Part[Any]]) -> None:
        """Compute a batch's stale rows, and then run one slice of each task in the batch.

        Rows share a pass of the model only if they are for the same model and the same view.
        """
        groups = defaultdict(list)
        for part in parts:
            owner = part.job.owner
            if isinstance(owner, StaleRows):
                groups[owner.executor, owner.view].append(part)
        for (executor, _), group in groups.items():
            is_large = sum(part.size for part in group) >= _MIN_PARALLEL_SIZE
            self._use_threads(is_parallel=is_large or not executor.plan.divisible)
            # If a pass fails, its callers are split into two groups, and each group is run again.
            # In the end, the error reaches only the caller who caused it.
            for some_parts, outcome in run_in_halves(self._compute, group, self._device):
                if isinstance(outcome, Exception):
                    [failed] = some_parts
                    self._withdraw(failed.job)
                    _wake([(failed.job.owner, outcome)])
                else:
                    _wake(outcome)
        for part in parts:
            if isinstance(part.job.owner, Task):
                self._use_threads(is_parallel=part.size >= _MIN_PARALLEL_SIZE)
                _wake(self._run_slice(part.job))

    def _use_threads(self, *, is_parallel: bool) -> None:
        count = self.max_threads if is_parallel else 1
        if torch.get_num_threads() != count:  # In some builds, setting it starts a new thread pool.
            torch.set_num_threads(count)

    def _compute(self, parts: list[Part[StaleRows]]) -> list[Outcome]:
        """Compute the rows in `parts`, and return the callers whose outputs are now complete.

        A row that several callers have asked for is computed only once.
        """
        timings = Timings()
        parts_by_type = defaultdict(list)
        for part in parts:
            parts_by_type[part.job.owner.node_type].append(part)
        targets = {}
        places = {}  # For each row that was asked for, this holds its place among the targets.
        for name, own_parts in parts_by_type.items():
            rows = np.concatenate([job.owner.rows[start:stop] for job, start, stop in own_parts])
            places[name], targets[name] = relabel(NOTHING, rows, True)

        first = parts[0].job.owner
        outputs = first.executor.get(first.view, targets, timings)
        self._metrics.record(timings)
        finished = []
        for name, own_parts in parts_by_type.items():
            finished += _deliver(own_parts, outputs[name][places[name]], timings)
        return finished

    def _run_slice(self, job: Job[Task]) -> list[Outcome]:
        """Run a task until its next yield.

        If the task has ended, return its outcome. Otherwise queue it again, unless it was
        cancelled.
        """
        task = job.owner
        task.timings.skip()
        try:
            next(task.slices)
        except StopIteration as finished:
            self._metrics.record(task.timings)
            task.batches.append(task.timings)
            return [(task, finished.value)]
        except Exception as error:
            require_working(self._device)
            traceback.clear_frames(error.__traceback__)  # The frames hold the task's tensors.
            return [(task, error)]
        with self.queue_lock:
            if not task.done.cancelled():
                self.scheduler.repeat(job)
        return []


def _fulfil(work: Callable[[], T], future: Future[T]) -> bool:
    """Give a future the outcome of some work, and return whether the work succeeded."""
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
    return not future.exception()


def _deliver(parts: list[Part[StaleRows]], values: Array, timings: Timings) -> list[Outcome]:
    """Copy each part's outputs to its caller. Return the callers whose outputs are now complete."""
    finished: list[Outcome] = []
    offset = 0
    for job, start, stop in parts:
        call = job.owner
        call.outputs[call.positions[start:stop]] = values[offset : offset + stop - start]
        call.batches.append(timings)
        offset += stop - start
        if stop == len(call.rows):
            finished.append((call, None))
    return finished


def _wake(outcomes: list[Outcome]) -> None:
    """Wake some callers, with a single callback on the event loop for all of them."""

    def on_loop() -> None:
        for waiter, result in outcomes:
            waiter.end(result)

    if outcomes:
        first_waiter, _ = outcomes[0]
        first_waiter.done.get_loop().call_soon_threadsafe(on_loop)
