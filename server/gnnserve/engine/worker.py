"""The engine thread: the one owner of the model, the loader and the device."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from gnnserve.config import Config
from gnnserve.device import is_fatal, is_out_of_memory
from gnnserve.engine.batcher import Batcher, Job, Part
from gnnserve.engine.table import AnswerTable
from gnnserve.errors import RequestError, TooLargeError
from gnnserve.graph.kernels import Array, Indices
from gnnserve.metrics import Metrics, Tally
from gnnserve.plans.plan import Plan
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")

_BATCH_NODES = 8192


class RowTooLargeError(TooLargeError):
    def __init__(self, row: int, cause: BaseException) -> None:
        super().__init__(str(cause) if isinstance(cause, TooLargeError) else "memory ran out")
        self.row = row


@dataclass(eq=False)
class Call:
    """A waiting caller. The engine thread writes to it until it settles `done`."""

    outputs: Array
    positions: Indices  # where in `outputs` each of its job's rows belongs
    done: asyncio.Future[None]
    queued_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None  # its first batch
    batches: list[Tally] = field(default_factory=list)


Outcome = tuple[Call, Exception | None]


class Worker:
    def __init__(
        self,
        plan: Plan,
        table: AnswerTable,
        metrics: Metrics,
        config: Config,
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self._plan, self._table, self._metrics, self._on_fatal = plan, table, metrics, on_fatal
        self._changed = threading.Condition()  # guards the batcher and `_stopping`
        batch_nodes = _BATCH_NODES if plan.divisible else config.max_queue_nodes
        self._batcher = Batcher[Call](
            config.max_queue_nodes,
            config.max_queue_seconds,
            plan.batch_edges,
            batch_nodes,
            plan.max_stretch,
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
        with self._changed:
            self._stopping = True
            self._changed.notify()
        if self._thread:
            self._thread.join()

    def submit(self, call: Call, rows: Indices, deadline: float) -> None:
        """Queue a call's stale rows. Cancelling its `done` takes them out again."""
        job = Job(call, rows, self._plan.costs(rows), deadline)
        with self._changed:
            if refusal := self._batcher.admit(job, call.queued_at):
                raise RequestError(f"{refusal}. Retry after a pause", Reason.OVERLOADED)
            self._changed.notify()
        call.done.add_done_callback(lambda done: self._withdraw(job) if done.cancelled() else None)

    def _withdraw(self, job: Job[Call]) -> None:
        with self._changed:
            self._batcher.withdraw(job)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._batcher.queue_nodes or self._stopping)
                if self._stopping:
                    return
                parts, expired = self._batcher.take(now := time.monotonic())
            for part in parts:
                if part.start == 0:
                    part.job.owner.started_at = now
            late = RequestError("the deadline passed in the queue", Reason.EXPIRED)
            _settle([(job.owner, late) for job in expired])
            _settle(self._run(parts) if parts else [])

    def _run(self, parts: list[Part[Call]]) -> list[Outcome]:
        """Run a batch. If it fails, run each half, so that a fault reaches only its own caller."""
        tally = Tally()
        rows, inverse = np.unique(np.concatenate([p.rows for p in parts]), return_inverse=True)
        try:
            values, stale, _ = self._table.read(rows)  # an earlier batch may have filled some
            if len(stale):
                values[stale] = self._compute(rows[stale], tally)
                self._metrics.batch_nodes.observe(len(stale))
        except Exception as error:
            if is_fatal(error):
                raise
            if len(parts) == 1:
                self._withdraw(parts[0].job)
                return [(parts[0].job.owner, error)]
        else:
            self._metrics.record(tally)
            return _deliver(parts, values[inverse], tally)
        return self._run(parts[: len(parts) // 2]) + self._run(parts[len(parts) // 2 :])

    def _compute(self, rows: Indices, tally: Tally) -> Array:
        """Compute distinct rows and publish them, in halves if memory is short."""
        try:
            values = self._plan.compute(rows, tally)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(rows) == 1 or not self._plan.divisible:
                raise RowTooLargeError(int(rows[0]), error) from None
        else:
            self._table.write(rows, values)
            return values
        # Out here, the failed attempt's tensors have been freed with its traceback.
        return np.concatenate([self._compute(half, tally) for half in np.array_split(rows, 2)])


def _deliver(parts: list[Part[Call]], values: Array, tally: Tally) -> list[Outcome]:
    finished: list[Outcome] = []
    offset = 0
    for job, start, stop in parts:
        call = job.owner
        call.outputs[call.positions[start:stop]] = values[offset : offset + stop - start]
        call.batches.append(tally)
        offset += stop - start
        if stop == len(job.rows):
            finished.append((call, None))
    return finished


def _settle(outcomes: list[Outcome]) -> None:
    """Wake the callers, with one hop to the event loop for all of them."""

    def on_loop() -> None:
        for call, error in outcomes:
            if call.done.done():  # cancelled
                continue
            if error:
                call.done.set_exception(error)
            else:
                call.done.set_result(None)

    if outcomes:
        outcomes[0][0].done.get_loop().call_soon_threadsafe(on_loop)
