"""The background tasks write changes, follow the log, refresh rows, audit, and do maintenance.

*Maintenance* is a compaction, an erasure, a snapshot or a reload. Only one of those runs at a time.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gnnserve.engine.audit import audit
from gnnserve.errors import GnnServeError
from gnnserve.live.compaction import compact, erase, is_compaction_due
from gnnserve.live.follower import Follower
from gnnserve.live.reload import reload
from gnnserve.live.runtime import Runtime, Versions
from gnnserve.live.snapshot import snapshot
from gnnserve.live.update import Update, Written
from gnnserve.live.writer import Writer
from gnnserve.metrics import Timings
from gnnserve.resources import release_free_memory

log = logging.getLogger("gnnserve")

T = TypeVar("T")

# The server counts as idle once no read or change has needed the engine thread for this long.
_IDLE_SECONDS = 0.005

# While the server is not idle, background refresh gets about this share of the time.
_BUSY_REFRESH_SHARE = 0.05

_COMPACTION_RETRY_SECONDS = 30
_WATCH_SWEEP_SECONDS = 10

# One node with bad features can make the model fail on many of its neighbours. Background refresh
# therefore logs at most one failure in this many seconds.
_REFRESH_LOG_SECONDS = 60

_MIN_AUDIT_PAUSE_SECONDS = 1.0
_AUDITED_EDGES_A_SECOND = 5e6


class BackgroundTasks:
    """`BackgroundTasks` runs each of those duties as a task on the event loop."""

    def __init__(self, runtime: Runtime, on_fatal: Callable[[BaseException], None]) -> None:
        self.runtime = runtime
        self.is_replica = bool(runtime.state_store and runtime.state_store.log.shared)
        self._on_fatal = on_fatal
        self._writer = Writer(runtime)
        self._follower = Follower(runtime) if self.is_replica else None
        self._maintenance_lock = asyncio.Lock()
        # This holds each kind of maintenance that has been asked for and has not begun.
        self._queued_maintenance: dict[object, asyncio.Task[Any]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._next_refresh_log_at = 0.0

    async def start(self) -> None:
        """Start the tasks.

        A replica first applies the changes that it lacks from the shared log. It raises StateError
        if it cannot.
        """
        if self._follower:
            await self._follower.start()
            self._spawn(self._stop_server_if_failed(self._follower.run))
        if self.runtime.state_store:
            self.runtime.may_need_compaction.set()
        duties = self._writer.run, self._compact_when_due, self._refresh_stale_rows
        for duty in (*duties, self._drop_idle_watches):
            self._spawn(self._stop_server_if_failed(duty))
        config = self.runtime.config
        # With --fanout or --tf32, the user has chosen answers that are not exact.
        if config.audit_share and not config.fanout and not config.tf32:
            self._spawn(self._stop_server_if_failed(self._audit_now_and_then))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.to_thread(self._writer.stop)
        if self._follower:
            await asyncio.to_thread(self._follower.stop)

    async def wait_for_version(self, version: int, deadline: float) -> None:
        """Give a replica a moment to reach a version. The caller must not hold the version lock."""
        if self._follower:
            await self._follower.wait_for_version(version, deadline)

    def submit(self, update: Update) -> None:
        """Queue a change for the writer. Raise RequestError if the server cannot take it."""
        self.runtime.require_state_store()
        if update.steps or update.events:
            self._writer.submit(update)
        else:
            update.done.set_result(Written(self.runtime.graph.version))

    async def erase(self) -> None:
        await self._maintain(erase)

    async def snapshot(self) -> tuple[Path, Versions]:
        return await self._maintain(snapshot)

    async def reload(self) -> Versions:
        return await self._maintain(reload)

    async def _maintain(self, work: Callable[[Runtime], Awaitable[T]]) -> T:
        """Run one kind of maintenance. The work goes on even if its caller gives up.

        Callers who ask for the same work while it is still queued share one run. For example, two
        reloads that are requested during a compaction lead to a single reload.
        """

        async def run() -> T:
            async with self._maintenance_lock:
                del self._queued_maintenance[work]
                try:
                    with self.runtime.metrics.counting(work.__name__):
                        result = await work(self.runtime)
                except Exception:
                    await self.runtime.check_device()  # A reload runs a new model on the device.
                    raise
                await self.runtime.in_background(release_free_memory)
                return result

        if work not in self._queued_maintenance:
            self._queued_maintenance[work] = self._spawn(run())
        result: T = await asyncio.shield(self._queued_maintenance[work])
        return result

    async def _compact_when_due(self) -> None:
        may_need_compaction = self.runtime.may_need_compaction
        while await may_need_compaction.wait():
            may_need_compaction.clear()
            if not is_compaction_due(self.runtime):
                continue
            try:
                await self._maintain(compact)
            except Exception as error:
                is_expected = isinstance(error, GnnServeError)
                log.error(
                    "Compaction failed, and will be tried again: %s",
                    error,
                    exc_info=not is_expected,
                )
                await asyncio.sleep(_COMPACTION_RETRY_SECONDS)
            may_need_compaction.set()

    async def _refresh_stale_rows(self) -> None:
        """Compute stale rows a slice at a time."""
        runtime = self.runtime
        slice_seconds = 0.0
        while await runtime.may_have_stale_rows.wait():
            await self._wait_for_turn_to_refresh(slice_seconds)
            runtime.may_have_stale_rows.clear()
            started = time.monotonic()
            if await self._refresh_a_slice():
                slice_seconds = time.monotonic() - started
                runtime.may_have_stale_rows.set()

    async def _wait_for_turn_to_refresh(self, slice_seconds: float) -> None:
        """Wait until the server is idle, or refresh is owed its share of a busy one's time."""
        worker = self.runtime.worker
        # A change that arrives during a slice of refresh must wait for the slice to end. Under the
        # `whole` plan, that means a pass over the whole graph. To make such waits rare, the server
        # must have been idle for as long as the last slice took.
        idle_seconds = max(_IDLE_SECONDS, slice_seconds)
        owed_at = time.monotonic() + max(slice_seconds / _BUSY_REFRESH_SHARE, idle_seconds)
        while (now := time.monotonic()) < owed_at:
            is_busy = worker.is_busy or self.runtime.write_lock.locked()
            asked_at = now if is_busy else worker.last_asked_at
            if now >= asked_at + idle_seconds:
                return
            await asyncio.sleep(min(asked_at + idle_seconds, owed_at) - now)

    async def _refresh_a_slice(self) -> bool:
        """Compute one slice of stale rows, and return whether there may be more."""
        runtime = self.runtime
        try:
            # Refresh needs no version lock. A write first waits for the engine thread to finish its
            # running batch, so the graph cannot change during this slice.
            return await runtime.worker.perform(
                lambda: runtime.model.executor.refresh(runtime.graph.view, Timings()),
                size=0 if runtime.model.plan.divisible else 1,
            )
        except Exception as error:
            if time.monotonic() >= self._next_refresh_log_at:
                log.error("Background refresh passes over a row that fails", exc_info=error)
                self._next_refresh_log_at = time.monotonic() + _REFRESH_LOG_SECONDS
            return True

    async def _drop_idle_watches(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SWEEP_SECONDS)
            self.runtime.model.watches.drop_idle()

    async def _audit_now_and_then(self) -> None:
        """Audit some answers, and then pause until the audit's time is a small enough share."""
        runtime = self.runtime
        rng = np.random.default_rng()

        def timed_audit() -> tuple[str, float]:
            started = time.monotonic()
            result = audit(runtime.model, runtime.graph.view, rng)
            return result, time.monotonic() - started

        # The first audit's time is not known yet, so it is guessed from the size of the graph.
        seconds = runtime.graph.structure.num_edges / _AUDITED_EDGES_A_SECOND
        while True:
            await asyncio.sleep(max(seconds / runtime.config.audit_share, _MIN_AUDIT_PAUSE_SECONDS))
            # Like refresh, an audit needs no version lock, because it runs within one batch.
            result, seconds = await runtime.worker.perform(timed_audit)
            runtime.metrics.audits[result].inc()
            if result == "mismatch":
                runtime.may_have_stale_rows.set()

    async def _stop_server_if_failed(self, duty: Callable[[], Awaitable[None]]) -> None:
        try:
            await duty()
        except Exception as error:
            self._on_fatal(error)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        def forget(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                # Reading the exception marks it as collected. Otherwise asyncio would log it if all
                # of the task's callers had given up.
                task.exception()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(forget)
        return task
