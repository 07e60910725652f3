"""The follower applies the changes that other replicas append to the shared log."""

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

# The database sends a notice whenever the log has a new version, but a notice may be lost. So the
# follower also asks for the newest version this often.
HEARTBEAT_SECONDS = 1.0

# A call waits at most this long for this replica to reach the call's min_version. After that, it is
# quicker for the caller to try another replica.
_MAX_WAIT_SECONDS = 1.0

# The follower applies at most this many changes at once, because calls must wait while it does.
_MAX_ROUND_CHANGES = 1024


class Follower:
    """A `Follower` keeps this replica up to date with the shared log.

    It works in rounds. Each round reads the log's *head*, which is its newest version, and applies
    some or all of the changes that this replica lacks.

    Only the event loop may use a follower.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.require_state_store()
        self._thread = ThreadPoolExecutor(1, "gnnserve-follower")
        self._round_wanted = asyncio.Event()
        self._round_ended = asyncio.Event()
        self._is_failing = False
        # This is the newest version that this replica has heard of.
        self._head = self._version
        # This is when a call with a min_version last asked for the log to be checked.
        self._asked_at = time.monotonic()
        # This is when the log was last checked. It is the start of the last round that caught up
        # with the log, or the time of the last failed round if that is later.
        self._checked_at = 0.0
        # This is when the replica was last known to be up to date. It is the start of the last
        # round that caught up with the log.
        self._current_at = self._asked_at
        runtime.metrics.lag_changes.set_function(lambda: max(self._head - self._version, 0))
        runtime.metrics.lag_seconds.set_function(lambda: time.monotonic() - self._current_at)

    async def start(self) -> None:
        """Catch up with the log. Raise StateError if this replica cannot."""
        loop = asyncio.get_running_loop()

        def on_append(head: int) -> None:
            with suppress(RuntimeError):  # The loop has closed, because the server is stopping.
                loop.call_soon_threadsafe(self._hear_of, head)

        self._store.log.watch(on_append)
        while self._is_asked:
            await self._round()

    def stop(self) -> None:
        self._thread.shutdown()

    async def run(self) -> None:
        """Follow the log until cancelled. Raise StateError if this replica can never catch up."""
        while True:
            is_behind = self._head > self._version and not self._is_failing
            if not self._is_asked and not is_behind:
                await self._wait_for_next_round()
            self._round_wanted.clear()
            try:
                await self._round()
            except (LogUnavailableError, NoRoomError) as error:
                if not self._is_failing:
                    log.error("This replica cannot follow the log, while reads go on: %s", error)
                self._is_failing = True
                self._checked_at = time.monotonic()
            self._round_ended.set()
            self._round_ended.clear()

    async def wait_for_version(self, version: int, deadline: float) -> None:
        """Wait briefly for a version. The wait ends early if the log turns out not to have it."""
        asked_at = self._asked_at = time.monotonic()
        self._round_wanted.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(min(_MAX_WAIT_SECONDS, (deadline - asked_at) / 2)):
                while self._version < version and self._checked_at < asked_at:
                    await self._round_ended.wait()

    @property
    def _version(self) -> int:
        return self._runtime.graph.version

    @property
    def _is_asked(self) -> bool:
        """Return whether a call has asked for the log to be checked since the last check."""
        return self._asked_at > self._checked_at

    def _hear_of(self, head: int) -> None:
        if head > max(self._head, self._version):
            self._head = head
            self._round_wanted.set()

    async def _wait_for_next_round(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._checked_at + HEARTBEAT_SECONDS - time.monotonic()):
                await self._round_wanted.wait()

    async def _round(self) -> None:
        runtime = self._runtime
        loop = asyncio.get_running_loop()
        async with runtime.write_lock:
            started = time.monotonic()
            is_due = self._is_asked or started >= self._checked_at + HEARTBEAT_SECONDS
            # No check of the log is due, and this replica already has every version that it has
            # heard of. That happens when the database announces a change that this replica wrote
            # itself.
            if not is_due and self._head <= self._version:
                return
            heard_before = self._head
            draft, head = await loop.run_in_executor(self._thread, self._read_log)
            # A database failover may lose changes that were already announced. The version just
            # read from the log therefore replaces any version that was announced before the read. A
            # version that was announced during the read is kept if it is higher.
            self._head = head if self._head == heard_before else max(head, self._head)
            if draft.version > self._version:
                timings = Timings()
                await runtime.apply(draft, timings)
                runtime.metrics.record(timings)
        if self._is_failing:
            log.info("This replica is following the log again")
        self._is_failing = False
        if draft.version >= head:
            self._checked_at = started
            self._current_at = started

    def _read_log(self) -> tuple[Overlay, int]:
        """Return an overlay with the next changes from the log, and the log's newest version."""
        head = self._store.log.extent().head
        last = min(head, self._runtime.graph.version + _MAX_ROUND_CHANGES)
        return self._runtime.draft_from_log(last), head
