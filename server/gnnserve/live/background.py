"""Looks after a live graph: takes its changes, runs its chores, and uses its idle time."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gnnserve.errors import GnnServeError
from gnnserve.live import maintenance as chores
from gnnserve.live.follower import Follower
from gnnserve.live.runtime import Runtime
from gnnserve.live.writer import Update, Writer, Written
from gnnserve.metrics import Timings
from gnnserve.resources import release_free_memory
from gnnserve.sizes import MIB

log = logging.getLogger("gnnserve")

T = TypeVar("T")

_IDLE_SECONDS = 0.02  # with no call to compute and no change
_MAX_OVERLAY_BYTES = 256 * MIB
_COMPACTION_RETRY_SECONDS = 30


class Steward:
    """It belongs to the event loop."""

    def __init__(self, runtime: Runtime, on_fatal: Callable[[BaseException], None]) -> None:
        self.runtime, self._writer, self._on_fatal = runtime, Writer(runtime), on_fatal
        self.is_replica = bool(runtime.state_store and runtime.state_store.log.shared)
        self._follower, self._grown = Follower(runtime) if self.is_replica else None, runtime.grown
        self._chore_lock = asyncio.Lock()
        self._queued: dict[object, asyncio.Task[Any]] = {}  # chores that have not begun
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        """A replica first catches up. Raises StateError."""
        if self._follower:
            await self._follower.start()
            self._spawn(self._for_good(self._follower.run))
        if self.runtime.state_store:
            self._grown.set()
        for duty in (self._writer.run, self._compact_when_due, self._refresh_when_idle):
            self._spawn(self._for_good(duty))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.to_thread(self._writer.stop)
        if self._follower:
            await asyncio.to_thread(self._follower.stop)

    async def receptive_field(self, version: int, deadline: float) -> None:
        """Try to bring the graph up to a version. Not for one who is inside the gate."""
        if self._follower:
            await self._follower.receptive_field(version, deadline)

    async def update(self, update: Update) -> Written:
        """Raises RequestError."""
        self.runtime.require_state_store()
        if not update.steps:
            return Written(self.runtime.engine.graph.version)
        return await self._writer.write(update)

    async def snapshot(self) -> tuple[Path, chores.Versions]:
        return await self._chore(chores.snapshot)

    async def reload(self) -> chores.Versions:
        return await self._chore(chores.reload)

    async def _chore(self, work: Callable[[Runtime], Awaitable[T]]) -> T:
        """It goes on if its caller does not, and all who ask before it begins share it."""

        async def run() -> T:
            async with self._chore_lock:
                del self._queued[work]
                try:
                    with self.runtime.metrics.counting(work.__name__):
                        result = await work(self.runtime)
                except Exception:
                    await self.runtime.check_device()  # A reload runs a new model on the device.
                    raise
                await self.runtime.in_background(release_free_memory)
                return result

        if work not in self._queued:
            self._queued[work] = self._spawn(run())
        result: T = await asyncio.shield(self._queued[work])
        return result

    async def _compact_when_due(self) -> None:
        while await self._grown.wait():
            self._grown.clear()
            if not self._compaction_is_due():
                continue
            try:
                await self._chore(chores.compact)
            except Exception as error:
                unexpected = not isinstance(error, GnnServeError)
                log.error(
                    "Compaction failed, and will be tried again: %s", error, exc_info=unexpected
                )
                await asyncio.sleep(_COMPACTION_RETRY_SECONDS)
            self._grown.set()

    def _compaction_is_due(self) -> bool:
        graph, update_log = self.runtime.engine.graph, self.runtime.require_state_store().log
        # A reload may bring the base forward, while a log of our own stays as long.
        changes = graph.version - (graph.base.version if self.is_replica else update_log.trimmed)
        return changes >= self.runtime.config.compact_after or graph.nbytes > _MAX_OVERLAY_BYTES

    async def _refresh_when_idle(self) -> None:
        runtime, worker, slice_seconds = self.runtime, self.runtime.worker, 0.0
        while await runtime.changed.wait():
            # A change has to wait for a slice, which for the whole plan is a pass over the graph.
            idle_at = worker.asked_at + max(_IDLE_SECONDS, slice_seconds)
            if worker.batcher.queue_nodes or (now := time.monotonic()) < idle_at:
                await asyncio.sleep(_IDLE_SECONDS)
                continue
            runtime.changed.clear()
            try:
                if await runtime.on_engine(partial(_refresh, runtime)):
                    slice_seconds = time.monotonic() - now
                    runtime.changed.set()
            except Exception as error:  # which those who ask for the same rows will get too
                log.error("Stale rows could not be computed while idle", exc_info=error)

    async def _for_good(self, duty: Callable[[], Awaitable[None]]) -> None:
        try:
            await duty()
        except Exception as error:
            self._on_fatal(error)

    def _spawn(self, work: Any) -> asyncio.Task[Any]:
        def forget(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.exception()  # its callers may all have gone

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(forget)
        return task


def _refresh(runtime: Runtime) -> bool:
    return runtime.engine.answerer.refresh(Timings())
