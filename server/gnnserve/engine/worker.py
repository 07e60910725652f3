"""The engine thread: the one owner of the model, the loader and the device."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gnnserve.config import Config
from gnnserve.device import is_fatal
from gnnserve.engine.answerer import Answerer
from gnnserve.engine.batcher import Batcher, Job, Part
from gnnserve.errors import RequestError
from gnnserve.graph.kernels import Array, Indices
from gnnserve.metrics import Metrics, Tally
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]  # work that pauses at each yield, for others to pass


@dataclass(eq=False)
class Waiter:
    """A caller in the queue. The engine thread writes to it until it settles `done`."""

    done: asyncio.Future[Any] = field(init=False)
    queued_at: float = field(init=False, default_factory=time.monotonic)
    started_at: float | None = field(init=False, default=None)  # its first batch
    batches: list[Tally] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.done = asyncio.get_running_loop().create_future()


@dataclass(eq=False)
class Call(Waiter):
    """For some stale rows, which are computed together with those of other calls."""

    node_type: str
    rows: Indices
    outputs: Array
    positions: Indices  # where in `outputs` each row belongs


@dataclass(eq=False)
class Task(Waiter):
    """For other work on the device. Each step takes a turn in the queue."""

    steps: Steps[Any]
    tally: Tally  # what the steps count their time in


Outcome: TypeAlias = tuple[Waiter, Any]  # its result, or an exception


class Worker:
    def __init__(
        self,
        answerer: Answerer,
        metrics: Metrics,
        config: Config,
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self._answerer, self._metrics, self._on_fatal = answerer, metrics, on_fatal
        # Guards the batcher and `_stopping`. No batch starts while another thread holds it.
        self.queue_lock = threading.Condition()
        self._batcher = Batcher[Any](
            config.max_queue_nodes, config.max_queue_seconds, answerer.plan.max_stretch
        )
        self._stopping = False
        self._thread: threading.Thread | None = None
        metrics.queue_nodes.set_function(lambda: self._batcher.queue_nodes)

    def start(self, prepare: Callable[[], None]) -> None:
        """Run `prepare` on the engine thread, wait for it, and then take batches."""
        prepared: Future[None] = Future()

        def main() -> None:
            try:
                prepare()
            except BaseException as error:
                prepared.set_exception(error)
                return
            prepared.set_result(None)
            try:
                self._serve()
            except BaseException as error:
                log.critical("The engine has stopped", exc_info=error)
                self._on_fatal(error)

        self._thread = threading.Thread(target=main, name="gnnserve-engine", daemon=True)
        self._thread.start()
        prepared.result()

    def stop(self) -> None:
        """Finish the batch in hand, and take no other."""
        with self.queue_lock:
            self._stopping = True
            self.queue_lock.notify()
        if self._thread:
            self._thread.join()

    def submit(self, waiter: Waiter, sizes: Array, deadline: float) -> None:
        """Queue a call's rows or a task's first step. Cancelling its `done` takes it out again."""
        job = Job(waiter, sizes, deadline)
        with self.queue_lock:
            if refusal := self._batcher.admit(job, waiter.queued_at):
                raise RequestError(f"{refusal}. Retry after a pause", Reason.OVERLOADED)
            self.queue_lock.notify()
        waiter.done.add_done_callback(lambda it: self._withdraw(job) if it.cancelled() else None)

    def _withdraw(self, job: Job[Any]) -> None:
        with self.queue_lock:
            self._batcher.withdraw(job)

    def _serve(self) -> None:
        while True:
            with self.queue_lock:
                self.queue_lock.wait_for(lambda: self._batcher.queue_nodes or self._stopping)
                if self._stopping:
                    return
                parts, expired = self._batcher.take(now := time.monotonic())
            for part in parts:
                part.job.owner.started_at = part.job.owner.started_at or now
            late = RequestError("the deadline passed in the queue", Reason.EXPIRED)
            _settle([(job.owner, late) for job in expired])
            if calls := [part for part in parts if isinstance(part.job.owner, Call)]:
                _settle(self._run(calls))
            for part in parts:
                if isinstance(part.job.owner, Task):
                    _settle(self._step(part.job))

    def _run(self, parts: list[Part[Call]]) -> list[Outcome]:
        """Run a batch. If it fails, run each half, so that a fault reaches only its own caller."""
        tally, by_type = Tally(), defaultdict(list)
        for part in parts:
            by_type[part.job.owner.node_type].append(part)
        targets, inverses = {}, {}
        for name, some in by_type.items():
            rows = np.concatenate([job.owner.rows[start:stop] for job, start, stop in some])
            targets[name], inverses[name] = np.unique(rows, return_inverse=True)
        try:
            answers = self._answerer.get(targets, tally)  # an earlier batch may have filled some
        except Exception as error:
            if is_fatal(error):
                raise
            if len(parts) == 1:
                self._withdraw(parts[0].job)
                return [(parts[0].job.owner, error)]
        else:
            self._metrics.record(tally)
            return [
                outcome
                for name, some in by_type.items()
                for outcome in _deliver(some, answers[name][inverses[name]], tally)
            ]
        return self._run(parts[: len(parts) // 2]) + self._run(parts[len(parts) // 2 :])

    def _step(self, job: Job[Task]) -> list[Outcome]:
        task = job.owner
        task.tally.skip()
        try:
            next(task.steps)
        except StopIteration as finished:
            self._metrics.record(task.tally)
            task.batches.append(task.tally)
            return [(task, finished.value)]
        except Exception as error:
            if is_fatal(error):
                raise
            return [(task, error)]
        with self.queue_lock:
            if not task.done.cancelled():
                self._batcher.repeat(job)
        return []


def _deliver(parts: list[Part[Call]], values: Array, tally: Tally) -> list[Outcome]:
    finished: list[Outcome] = []
    offset = 0
    for job, start, stop in parts:
        call = job.owner
        call.outputs[call.positions[start:stop]] = values[offset : offset + stop - start]
        call.batches.append(tally)
        offset += stop - start
        if stop == len(call.rows):
            finished.append((call, None))
    return finished


def _settle(outcomes: list[Outcome]) -> None:
    """Wake the callers, with one hop to the event loop for all of them."""

    def on_loop() -> None:
        for waiter, result in outcomes:
            if waiter.done.done():  # cancelled
                continue
            if isinstance(result, Exception):
                waiter.done.set_exception(result)
            else:
                waiter.done.set_result(result)

    if outcomes:
        outcomes[0][0].done.get_loop().call_soon_threadsafe(on_loop)
