"""Each model's *upkeep* refreshes its stale rows, audits its answers, and drops idle watches."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np

from gnnserve.engine.audit import audit
from gnnserve.live.runtime import Runtime
from gnnserve.live.slot import Slot
from gnnserve.metrics import Timings

log = logging.getLogger("gnnserve")

# A model counts as idle once no read or change has needed its engine thread for this long.
_IDLE_SECONDS = 0.005

# While a model is not idle, background refresh gets about this share of the time.
_BUSY_REFRESH_SHARE = 0.05

_WATCH_SWEEP_SECONDS = 10

# One node with bad features can make the model fail on many of its neighbours. Background refresh
# therefore logs at most one failure in this many seconds.
_REFRESH_LOG_SECONDS = 60

_MIN_AUDIT_PAUSE_SECONDS = 1.0
_AUDITED_EDGES_A_SECOND = 5e6


class Upkeep:
    def __init__(self, runtime: Runtime, slot: Slot) -> None:
        self._runtime = runtime
        self._slot = slot
        self._next_refresh_log_at = 0.0

    def duties(self) -> list[Callable[[], Coroutine[Any, Any, None]]]:
        """Return the functions to run as tasks on the event loop. None of them ever returns."""
        config = self._runtime.config
        duties = [self._refresh_stale_rows, self._drop_idle_watches]
        # With --fanout or --tf32, the user has chosen answers that are not exact.
        if config.audit_share and not config.fanout and not config.tf32:
            duties.append(self._audit_now_and_then)
        return duties

    async def _refresh_stale_rows(self) -> None:
        """Compute stale rows a slice at a time."""
        slice_seconds = 0.0
        while await self._slot.may_have_stale_rows.wait():
            await self._wait_for_turn_to_refresh(slice_seconds)
            self._slot.may_have_stale_rows.clear()
            started = time.monotonic()
            if await self._refresh_a_slice():
                slice_seconds = time.monotonic() - started
                self._slot.may_have_stale_rows.set()

    async def _wait_for_turn_to_refresh(self, slice_seconds: float) -> None:
        """Wait until the server is idle, or refresh is owed its share of a busy one's time."""
        worker = self._slot.worker
        # A change that arrives during a slice of refresh must wait for the slice to end. Under the
        # `whole` plan, that means a pass over the whole graph. To make such waits rare, the server
        # must have been idle for as long as the last slice took.
        idle_seconds = max(_IDLE_SECONDS, slice_seconds)
        owed_at = time.monotonic() + max(slice_seconds / _BUSY_REFRESH_SHARE, idle_seconds)
        while (now := time.monotonic()) < owed_at:
            is_busy = worker.is_busy or self._runtime.write_lock.locked()
            asked_at = now if is_busy else worker.last_asked_at
            if now >= asked_at + idle_seconds:
                return
            await asyncio.sleep(min(asked_at + idle_seconds, owed_at) - now)

    async def _refresh_a_slice(self) -> bool:
        """Compute one slice of stale rows, and return whether there may be more."""
        runtime = self._runtime
        try:
            # Refresh needs no version lock. A write first waits for the engine thread to finish its
            # running batch, so the graph cannot change during this slice.
            return await self._slot.worker.perform(
                lambda: self._slot.model.executor.refresh(runtime.graph.view, Timings()),
                size=0 if self._slot.model.plan.divisible else 1,
            )
        except Exception as error:
            if time.monotonic() >= self._next_refresh_log_at:
                log.error("Background refresh passes over a row that fails", exc_info=error)
                self._next_refresh_log_at = time.monotonic() + _REFRESH_LOG_SECONDS
            return True

    async def _drop_idle_watches(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SWEEP_SECONDS)
            self._slot.model.watches.drop_idle()

    async def _audit_now_and_then(self) -> None:
        """Audit some answers, and then pause until the audit's time is a small enough share."""
        runtime = self._runtime
        rng = np.random.default_rng()

        def timed_audit() -> tuple[str, float]:
            started = time.monotonic()
            result = audit(self._slot.model, runtime.graph.view, rng)
            return result, time.monotonic() - started

        # The first audit's time is not known yet, so it is guessed from the size of the graph.
        seconds = runtime.graph.structure.num_edges / _AUDITED_EDGES_A_SECOND
        while True:
            await asyncio.sleep(max(seconds / runtime.config.audit_share, _MIN_AUDIT_PAUSE_SECONDS))
            # Like refresh, an audit needs no version lock, because it runs within one batch.
            result, seconds = await self._slot.worker.perform(timed_audit)
            runtime.metrics.count_audit(self._slot.name, result)
            if result == "mismatch":
                self._slot.may_have_stale_rows.set()
