"""The path of an update: checked on a draft, committed to the log, and only then applied.

A change that is in the log must be applied, so its room in the arrays is reserved before that.
Whatever arrives while one group is being written is the next group, with one sync for all of it.
In a shared log, the draft first takes what other replicas have appended, with the head locked.
"""

import asyncio
import logging
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from gnnserve.engine.worker import settle
from gnnserve.errors import NoRoomError, RequestError
from gnnserve.graph.changes import as_steps, make_change
from gnnserve.graph.naming import invalid
from gnnserve.graph.overlay import Overlay
from gnnserve.live.runtime import Runtime
from gnnserve.metrics import Timings
from gnnserve.storage.logs.log import LogUnavailableError, Receipt
from gnnserve_client.wire.changes import Step
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")

_MAX_GROUP_UPDATES = 256
_MAX_WAITING_UPDATES = 4096
_MAX_WAITING_MESSAGES = 4  # of --max-message-size


class Written(NamedTuple):
    version: int  # the first that has the change
    repeated: bool = False


@dataclass(eq=False)
class Update:
    steps: list[Step]
    request_id: str  # may be empty
    digest: bytes
    nbytes: int
    deadline: float
    done: asyncio.Future[Written] = field(default_factory=asyncio.Future)


Outcomes = dict[Update, Written | Exception]


class Writer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._arrived = runtime, asyncio.Event()
        self._waiting: deque[Update] = deque()
        self._room_bytes = _MAX_WAITING_MESSAGES * runtime.config.max_message_size
        self._thread = ThreadPoolExecutor(1, "gnnserve-writer")
        self._failing = False

    def stop(self) -> None:
        self._thread.shutdown()

    async def write(self, update: Update) -> Written:
        """Raises RequestError."""
        if len(self._waiting) == _MAX_WAITING_UPDATES or update.nbytes > self._room_bytes:
            message = f"{len(self._waiting):,} changes are waiting. Retry after a pause"
            raise RequestError(message, Reason.OVERLOADED)
        self._waiting.append(update)
        self._room_bytes -= update.nbytes
        self._arrived.set()
        return await update.done

    async def run(self) -> None:
        while await self._arrived.wait():
            async with self._runtime.turn:
                await self._write_group()

    async def _write_group(self) -> None:
        runtime, loop = self._runtime, asyncio.get_running_loop()
        async with runtime.gate.lull():
            group, timings = self._next_group(), Timings()
            draft, outcomes = await loop.run_in_executor(self._thread, self._commit, group)
            timings.lap("commit")
        if draft.version > runtime.engine.graph.version:
            await runtime.apply(draft, timings)
        runtime.metrics.record(timings)
        for update, outcome in outcomes.items():
            settle(update.done, outcome)

    def _next_group(self) -> list[Update]:
        group: list[Update] = []
        while self._waiting and len(group) < _MAX_GROUP_UPDATES:
            self._room_bytes += (update := self._waiting.popleft()).nbytes
            if update.deadline <= time.monotonic():
                settle(
                    update.done, RequestError("the deadline passed in the queue", Reason.EXPIRED)
                )
            elif not update.done.done():
                group.append(update)
        if not self._waiting:
            self._arrived.clear()
        return group

    def _commit(self, group: list[Update]) -> tuple[Overlay, Outcomes]:
        """On the writer's thread. The draft has only what is now on disk."""
        state_store, engine = self._runtime.require_state_store(), self._runtime.engine
        try:
            with state_store.log.at_head() as head:
                state_store.replay(draft := Overlay(engine.graph), engine.constraints, head)
                assert draft.version == head  # the log has refused a head that is behind us
                engine.reserve(draft)
                draft, outcomes = self._check_and_append(group, draft)
        except (LogUnavailableError, NoRoomError) as error:
            return Overlay(engine.graph), dict.fromkeys(group, self._not_stored(error))
        if self._failing and draft.version > head:
            log.info("Changes are being stored again")
            self._failing = False
        return draft, outcomes

    def _not_stored(self, error: LogUnavailableError | NoRoomError) -> RequestError:
        """Log the first of a run of such failures, and word it for the caller."""
        if not self._failing:
            log.error("Changes are failing, while reads go on: %s", error)
        self._failing = True
        # A database can commit a change and then fail to say so.
        unsure = self._runtime.require_state_store().log.shared and not isinstance(
            error, NoRoomError
        )
        fate = "may not have been" if unsure else "was not"
        return RequestError(f"the change {fate} stored: {error}", Reason.STORAGE_FAILED)

    def _check_and_append(self, group: list[Update], draft: Overlay) -> tuple[Overlay, Outcomes]:
        engine, update_log = self._runtime.engine, self._runtime.require_state_store().log
        receipts = update_log.receipts([each.request_id for each in group])
        changes, issued = {}, []
        outcomes: Outcomes = {}
        for update in group:
            if receipt := receipts.get(update.request_id):
                outcomes[update] = _repeated(receipt, update)
                continue
            sound = len(draft.edits)
            try:
                steps = list(as_steps(draft, make_change(draft, update.steps, engine.constraints)))
                engine.reserve(draft)
            except Exception as error:
                outcomes[update] = error
                if isinstance(error, NoRoomError):
                    outcomes[update] = self._not_stored(error)
                draft = _rolled_back(draft, sound, engine.graph)
                continue
            draft.version += 1
            outcomes[update], changes[draft.version] = Written(draft.version), steps
            if update.request_id:
                issued.append(Receipt(update.request_id, update.digest, draft.version))
                receipts[update.request_id] = issued[-1]
        if changes:
            update_log.append(changes, issued)
        return draft, outcomes


def _repeated(receipt: Receipt, update: Update) -> Written | Exception:
    if receipt.digest == update.digest:
        return Written(receipt.version, repeated=True)
    return invalid(
        f"this request_id was used for another change, which made version {receipt.version}"
    )


def _rolled_back(draft: Overlay, num_edits: int, graph: Overlay) -> Overlay:
    if len(draft.edits) == num_edits:
        return draft
    other = Overlay(graph)
    other.version = draft.version
    for edit in draft.edits[:num_edits]:
        other.apply(edit)
    return other
