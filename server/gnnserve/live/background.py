"""The background tasks write changes, follow the log, refresh rows, audit, and do maintenance.

*Maintenance* is a compaction, an erasure, a snapshot or a reload. Only one of those runs at a time.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from gnnserve.errors import GnnServeError
from gnnserve.live.compaction import compact, erase, is_compaction_due
from gnnserve.live.follower import Follower
from gnnserve.live.reload import reload
from gnnserve.live.runtime import Runtime, Versions
from gnnserve.live.slot import Slot
from gnnserve.live.snapshot import snapshot
from gnnserve.live.update import Update, Written
from gnnserve.live.upkeep import Upkeep
from gnnserve.live.writer import Writer
from gnnserve.resources import release_free_memory

log = logging.getLogger("gnnserve")

T = TypeVar("T")

_COMPACTION_RETRY_SECONDS = 30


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
        duties = [self._writer.run, self._compact_when_due]
        for slot in self.runtime.slots.values():
            duties += Upkeep(self.runtime, slot).duties()
        for duty in duties:
            self._spawn(self._stop_server_if_failed(duty))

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

    async def snapshot(self, model: str) -> tuple[Path, Versions]:
        return await self._maintain(snapshot, self.runtime.find_slot(model))

    async def reload(self, model: str) -> Versions:
        return await self._maintain(reload, self.runtime.find_slot(model))

    async def _maintain(self, work: Callable[..., Awaitable[T]], *slot: Slot) -> T:
        """Run one kind of maintenance, perhaps for one model. It goes on if its caller gives up.

        Callers who ask for the same work while it is still queued share one run. For example, two
        reloads that are requested during a compaction lead to a single reload.
        """

        async def run() -> T:
            async with self._maintenance_lock:
                del self._queued_maintenance[work, slot]
                try:
                    with self.runtime.metrics.counting(work.__name__):
                        result = await work(self.runtime, *slot)
                except Exception:
                    await self.runtime.check_device()  # A reload runs a new model on the device.
                    raise
                await self.runtime.in_background(release_free_memory)
                return result

        if (work, slot) not in self._queued_maintenance:
            self._queued_maintenance[work, slot] = self._spawn(run())
        result: T = await asyncio.shield(self._queued_maintenance[work, slot])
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
