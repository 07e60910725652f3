"""The engine thread: the one owner of the model and the loader that are in service."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch

from gnnserve.config import Config
from gnnserve.device import require_working
from gnnserve.engine.executor import Answerer
from gnnserve.engine.scheduler import Job, Part, Scheduler
from gnnserve.errors import RequestError
from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.live.version_lock import Gate
from gnnserve.metrics import Metrics, Timings
from gnnserve_client.wire.reasons import Reason

T = TypeVar("T")
Turns: TypeAlias = Generator[None, None, T]  # work that pauses at each yield, for others to pass


@dataclass(eq=False)
class Waiter:
    """A caller in the queue. The engine thread writes to it until it settles `done`."""

    done: asyncio.Future[Any] = field(init=False)
    queued_at: float = field(init=False, default_factory=time.monotonic)
    started_at: float | None = field(init=False, default=None)  # its first batch
    batches: list[Timings] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.done = asyncio.get_running_loop().create_future()


@dataclass(eq=False)
class StaleRows(Waiter):
    """Those of one query, which are computed together with those of others."""

    answerer: Answerer
    node_type: str
    rows: Indices
    outputs: Array
    positions: Indices  # where in `outputs` each row belongs


@dataclass(eq=False)
class Task(Waiter):
    """For other work on the device. It goes back to the queue after each turn."""

    turns: Turns[Any]
    timings: Timings  # what the turns count their time in


Outcome: TypeAlias = tuple[Waiter, Any]  # its result, or an exception


class Worker:
    def __init__(
        self,
        metrics: Metrics,
        config: Config,
        device: torch.device,
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self._metrics = metrics
        self._device = device
        self._on_fatal = on_fatal
        self.gate = Gate()
        self.asked_at = 0.0  # when a caller last needed this thread
        # Guards the batcher and `_stopping`. No batch starts while another thread holds it.
        self.queue_lock = threading.Condition()
        self.batcher = Scheduler[Any](config.max_queue_nodes, config.max_queue_seconds, 1)
        self._stopping = False
        self._thread: threading.Thread | None = None
        metrics.queue_nodes.set_function(lambda: self.batcher.queue_nodes)

    def start(self, prepare: Callable[[], T]) -> T:
        """Run `prepare` on the engine thread, wait for it, and then take batches."""
        prepared: Future[T] = Future()
        # The thread empties the list, so that it does not keep the first model for good.
        self._thread = threading.Thread(
            target=self._main, args=([(prepare, prepared)],), name="gnnserve-engine", daemon=True
        )
        self._thread.start()
        return prepared.result()

    def stop(self) -> None:
        """Finish the batch in hand, and take no other."""
        with self.queue_lock:
            self._stopping = True
            self.queue_lock.notify()
        if self._thread:
            self._thread.join()

    def submit(self, waiter: Waiter, sizes: Array, deadline: float) -> None:
        """Queue a call's rows or a task's first turn. Cancelling its `done` takes it out again."""
        self.gate.require_entry()
        job, self.asked_at = Job(waiter, sizes, deadline), waiter.queued_at
        with self.queue_lock:
            if refusal := self.batcher.admit(job, waiter.queued_at):
                raise RequestError(f"{refusal}. Retry after a pause", Reason.OVERLOADED)
            self.queue_lock.notify()
        waiter.done.add_done_callback(lambda it: self._withdraw(job) if it.cancelled() else None)

    async def perform(self, work: Callable[[], T]) -> T:
        """Run work of the server's own, which is never refused, and is done even if cancelled."""
        self.gate.require_entry()
        task = Task(at_once(work), Timings())
        with self.queue_lock:
            self.batcher.insist(Job(task, np.zeros(1)))
            self.queue_lock.notify()
        return cast(T, await task.done)

    def _withdraw(self, job: Job[Any]) -> None:
        with self.queue_lock:
            self.batcher.withdraw(job)

    def _main(self, first: list[tuple[Callable[[], Any], Future[Any]]]) -> None:
        if not _fulfil(*first.pop()):
            return
        try:
            while self._take_a_turn():
                pass
        except BaseException as error:
            self._on_fatal(error)

    def _take_a_turn(self) -> bool:
        """A call of its own, so that an idle thread holds on to nothing of its last batch."""
        with self.queue_lock:
            self.queue_lock.wait_for(lambda: self.batcher.queue_nodes or self._stopping)
            if self._stopping:
                return False
            parts, expired = self.batcher.take(now := time.monotonic())
        for part in parts:
            part.job.owner.started_at = part.job.owner.started_at or now
        late = RequestError("the deadline passed in the queue", Reason.EXPIRED)
        _wake([(job.owner, late) for job in expired])
        self._work_through(parts)
        return True

    def _work_through(self, parts: list[Part[Any]]) -> None:
        calls = defaultdict(list)  # each what-if has an answerer, and so a batch, of its own
        for part in parts:
            if isinstance(part.job.owner, StaleRows):
                calls[part.job.owner.answerer].append(part)
        for answerer, some in calls.items():
            _wake(self._run(answerer, some))
        for part in parts:
            if isinstance(part.job.owner, Task):
                _wake(self._resume(part.job))

    def _run(self, answerer: Answerer, parts: list[Part[StaleRows]]) -> list[Outcome]:
        """Run a batch. If it fails, run each half, so that a fault reaches only its own caller."""
        timings, by_type = Timings(), defaultdict(list)
        for part in parts:
            by_type[part.job.owner.node_type].append(part)
        targets, inverses = {}, {}
        for name, some in by_type.items():
            rows = np.concatenate([job.owner.rows[start:stop] for job, start, stop in some])
            inverses[name], targets[name] = relabel(NOTHING, rows, True)
        try:
            answers = answerer.get(targets, timings)  # an earlier batch may have filled some
        except Exception as error:
            require_working(self._device)
            if len(parts) == 1:
                self._withdraw(parts[0].job)
                return [(parts[0].job.owner, error)]
        else:
            self._metrics.record(timings)
            return [
                outcome
                for name, some in by_type.items()
                for outcome in _deliver(some, answers[name][inverses[name]], timings)
            ]
        middle = len(parts) // 2
        return self._run(answerer, parts[:middle]) + self._run(answerer, parts[middle:])

    def _resume(self, job: Job[Task]) -> list[Outcome]:
        task = job.owner
        task.timings.skip()
        try:
            next(task.turns)
        except StopIteration as finished:
            self._metrics.record(task.timings)
            task.batches.append(task.timings)
            return [(task, finished.value)]
        except Exception as error:
            require_working(self._device)
            return [(task, error)]
        with self.queue_lock:
            if not task.done.cancelled():
                self.batcher.repeat(job)
        return []


def at_once(work: Callable[[], T]) -> Turns[T]:
    yield from ()
    return work()


def _fulfil(work: Callable[[], T], future: Future[T]) -> bool:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
    return not future.exception()


def _deliver(parts: list[Part[StaleRows]], values: Array, timings: Timings) -> list[Outcome]:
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


def settle(done: asyncio.Future[Any], outcome: Any) -> None:
    """With a result or an exception, unless its caller has cancelled it. On the event loop."""
    if done.done():
        return
    if isinstance(outcome, Exception):
        done.set_exception(outcome)
    else:
        done.set_result(outcome)


def _wake(outcomes: list[Outcome]) -> None:
    """Wake the callers, with one hop to the event loop for all of them."""

    def on_loop() -> None:
        for waiter, result in outcomes:
            settle(waiter.done, result)

    if outcomes:
        outcomes[0][0].done.get_loop().call_soon_threadsafe(on_loop)
