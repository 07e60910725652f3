"""Keeps a replica up with the changes that others append to the log that they share."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gnnserve.errors import NoRoomError
from gnnserve.graph.overlay import Overlay
from gnnserve.live.runtime import Runtime
from gnnserve.metrics import Timings
from gnnserve.storage.logs.log import LogUnavailableError

log = logging.getLogger("gnnserve")

HEARTBEAT_SECONDS = 1.0  # between looks at the head, as a notice may be lost
_MAX_WAIT_SECONDS = 1.0  # of a call for its min_version, after which another replica is quicker
_MAX_ROUND_CHANGES = 1024  # which are applied together, while calls wait


class Follower:
    """It belongs to the event loop. A round reads the head, and applies some of what is new."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._state_store = runtime, runtime.require_state_store()
        self._thread = ThreadPoolExecutor(1, "gnnserve-follower")
        self._wanted, self._round_ended = asyncio.Event(), asyncio.Event()
        self._head = self._version  # as last heard of
        self._asked_at = time.monotonic()  # when somebody last wanted a look at the head
        self._looked_at = 0.0  # when the last round began that reached the head, or failed
        self._current_at = self._asked_at  # the same, of those that reached it
        self._failing = False
        runtime.metrics.lag_changes.set_function(lambda: max(self._head - self._version, 0))
        runtime.metrics.lag_seconds.set_function(lambda: time.monotonic() - self._current_at)

    async def start(self) -> None:
        """Returns once it has caught up. Raises StateError."""
        loop = asyncio.get_running_loop()

        def on_append(head: int) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._heard, head)

        self._state_store.log.watch(on_append)
        while self._looked_at < self._asked_at:
            await self._round()

    def stop(self) -> None:
        self._thread.shutdown()

    async def run(self) -> None:
        """Raises StateError if it can never catch up."""
        while True:
            if self._looked_at >= self._asked_at and (self._failing or self._head <= self._version):
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        self._looked_at + HEARTBEAT_SECONDS - time.monotonic()
                    ):
                        await self._wanted.wait()
            self._wanted.clear()
            try:
                await self._round()
            except (LogUnavailableError, NoRoomError) as error:
                if not self._failing:
                    log.error("This replica cannot follow the log, while reads go on: %s", error)
                self._failing, self._looked_at = True, time.monotonic()
            self._round_ended.set()
            self._round_ended.clear()

    async def receptive_field(self, version: int, deadline: float) -> None:
        """Wait a little for a version, but not once the log has shown that it lacks that."""
        asked_at = self._asked_at = time.monotonic()
        self._wanted.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(min(_MAX_WAIT_SECONDS, (deadline - asked_at) / 2)):
                while self._version < version and self._looked_at < asked_at:
                    await self._round_ended.wait()

    @property
    def _version(self) -> int:
        return self._runtime.engine.graph.version

    def _heard(self, head: int) -> None:
        if head > max(self._head, self._version):
            self._head = head
            self._wanted.set()

    async def _round(self) -> None:
        runtime, loop = self._runtime, asyncio.get_running_loop()
        async with runtime.turn:
            started = time.monotonic()
            due = started >= self._looked_at + HEARTBEAT_SECONDS or self._asked_at > self._looked_at
            if not due and self._head <= self._version:  # as after a change of our own
                return
            heard = self._head  # which a failover may have lost
            draft, head = await loop.run_in_executor(self._thread, self._read)
            self._head = head if self._head == heard else max(head, self._head)
            if draft.version > self._version:
                timings = Timings()
                await runtime.apply(draft, timings)
                runtime.metrics.record(timings)
        if self._failing:
            log.info("This replica is following the log again")
        self._failing = False
        if draft.version >= head:
            self._looked_at = self._current_at = started

    def _read(self) -> tuple[Overlay, int]:
        engine, head = self._runtime.engine, self._state_store.log.extent().head
        draft = Overlay(engine.graph)
        self._state_store.replay(
            draft, engine.constraints, min(head, draft.version + _MAX_ROUND_CHANGES)
        )
        engine.reserve(draft)
        return draft, head
