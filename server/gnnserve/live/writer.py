"""The writer checks an update on a draft, commits it to the log, and only then applies it.

Updates that arrive while one group is being written form the next group, and share one sync to
disk. Once a change is in the log, applying it must not fail. So the memory for its new nodes and
edges is reserved before the commit.
"""

import asyncio
import logging
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from gnnserve.engine.jobs import resolve
from gnnserve.errors import NoRoomError, RequestError
from gnnserve.graph.changes import logged_steps, make_steps
from gnnserve.graph.editor import Editor
from gnnserve.graph.overlay import Overlay
from gnnserve.live.repeats import RepeatFilter
from gnnserve.live.runtime import Runtime
from gnnserve.live.update import Update, Written
from gnnserve.metrics import Timings
from gnnserve.storage.logs.log import LogUnavailableError
from gnnserve_client.wire.changes import Step
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")

_MAX_GROUP_UPDATES = 256
_MAX_WAITING_UPDATES = 4096

# The total size of the waiting updates, in bytes, is at most this many times --max-message-size.
_MAX_WAITING_MESSAGES = 4

# A replica locks the shared log in order to write, and no other replica can write meanwhile. Under
# the lock, it replays the changes that it has missed. If it has missed more than this many, it
# releases the lock at once, catches up, and then locks the log again.
_MAX_CHANGES_REPLAYED_AT_HEAD = 64

# A replica may never catch up while the log is unlocked, if the others write faster than it
# replays. After this many tries, it keeps the lock while it catches up.
_MAX_CATCH_UP_ROUNDS = 8


Outcomes = dict[Update, Written | Exception]


class Writer:
    """A `Writer` queues updates, and writes them in groups.

    Only the event loop may use it, but `_commit` runs on the writer's own thread.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._waiting: deque[Update] = deque()
        self._has_waiting = asyncio.Event()
        self._room_bytes = _MAX_WAITING_MESSAGES * runtime.config.max_message_size
        self._thread = ThreadPoolExecutor(1, "gnnserve-writer")
        self._is_failing = False

    def stop(self) -> None:
        self._thread.shutdown()

    def submit(self, update: Update) -> None:
        """Queue an update. Raise RequestError if too many are waiting."""
        if len(self._waiting) == _MAX_WAITING_UPDATES or update.nbytes > self._room_bytes:
            message = f"{len(self._waiting):,} changes are waiting. Retry after a pause"
            raise RequestError(message, Reason.OVERLOADED)
        self._waiting.append(update)
        self._room_bytes -= update.nbytes
        self._has_waiting.set()

    async def run(self) -> None:
        while await self._has_waiting.wait():
            await self._write_group()

    async def _write_group(self) -> None:
        """Check and commit the waiting updates, apply them to the graph, and wake their callers."""
        runtime = self._runtime
        loop = asyncio.get_running_loop()
        async with runtime.write_lock:
            async with runtime.graph.lock.commit_window():
                group = self._next_group()
                timings = Timings()
                draft, outcomes = await loop.run_in_executor(self._thread, self._commit, group)
                timings.lap("commit")
            if draft.version > runtime.graph.version:
                await runtime.apply(draft, timings)
        runtime.metrics.record(timings)
        for update, outcome in outcomes.items():
            update.timings.share([timings])
            resolve(update.done, outcome)

    def _next_group(self) -> list[Update]:
        """Take the updates that are waiting, and drop those whose callers have gone."""
        group: list[Update] = []
        while self._waiting and len(group) < _MAX_GROUP_UPDATES:
            update = self._waiting.popleft()
            self._room_bytes += update.nbytes
            if update.deadline <= time.monotonic():
                late = RequestError("the deadline passed in the queue", Reason.EXPIRED)
                resolve(update.done, late)
            elif not update.done.done():
                group.append(update)
        if not self._waiting:
            self._has_waiting.clear()
        return group

    def _commit(self, group: list[Update]) -> tuple[Overlay, Outcomes]:
        """Commit a group. Return a draft of what is now in the log, and each update's outcome."""
        try:
            draft, outcomes = self._append_at_head(group)
        except (LogUnavailableError, NoRoomError) as error:
            empty_draft = Overlay(self._runtime.graph.structure)
            return empty_draft, dict.fromkeys(group, self._not_stored(error))
        if self._is_failing and any(map(_is_newly_written, outcomes.values())):
            log.info("Changes are being stored again")
            self._is_failing = False
        return draft, outcomes

    def _append_at_head(self, group: list[Update]) -> tuple[Overlay, Outcomes]:
        """Lock the log's head, replay what other replicas have appended, and append the group."""
        graph = self._runtime.graph
        store = self._runtime.require_state_store()
        constraints = self._runtime.constraints
        draft = Overlay(graph.structure)
        rounds = 0
        while True:
            rounds += 1
            with store.log.lock_head() as head:
                is_near = head - draft.version <= _MAX_CHANGES_REPLAYED_AT_HEAD
                if is_near or rounds > _MAX_CATCH_UP_ROUNDS:
                    store.replay(draft, constraints, head)
                    # The draft cannot be ahead of the log, because the log raises an error if its
                    # newest version has gone backwards.
                    assert draft.version == head
                    graph.reserve(draft)
                    return self._check_and_append(group, draft)
            store.replay(draft, constraints, head)

    def _check_and_append(self, group: list[Update], draft: Overlay) -> tuple[Overlay, Outcomes]:
        update_log = self._runtime.require_state_store().log
        repeats = RepeatFilter(update_log, group)
        editor = self._editor_of(draft)
        outcomes: Outcomes = {}
        changes = {}
        for update in group:
            if outcome := repeats.outcome_of(update):
                outcomes[update] = outcome
                continue
            num_edits_before = len(draft.edits)
            try:
                steps = self._check(update, editor)
            except Exception as error:
                is_storage_fault = isinstance(error, NoRoomError)
                outcomes[update] = self._not_stored(error) if is_storage_fault else error
                draft = _rolled_back(draft, num_edits_before, self._runtime.graph.structure)
                editor = self._editor_of(draft)
                continue
            draft.version += 1
            outcomes[update] = Written(draft.version)
            changes[draft.version] = steps
            repeats.remember(update, draft.version)
        if changes:
            update_log.append(changes, repeats.new_receipts, repeats.new_positions)
        return draft, outcomes

    def _editor_of(self, draft: Overlay) -> Editor:
        return Editor(draft, self._runtime.constraints, self._runtime.graph.view)

    def _check(self, update: Update, editor: Editor) -> list[Step]:
        """Make an update on the draft, and return the steps that the log is to hold for it."""
        for _ in make_steps(editor, update.steps):
            if update.deadline <= time.monotonic():
                message = "the deadline passed while the change was being checked"
                raise RequestError(message, Reason.EXPIRED)
        self._runtime.graph.reserve(editor.draft)
        return logged_steps(editor)

    def _not_stored(self, error: Exception) -> RequestError:
        """Return the error to give a caller whose change could not be stored.

        A failure is logged only once, until a change is stored successfully again.
        """
        if not self._is_failing:
            log.error("Changes are failing, while reads go on: %s", error)
        self._is_failing = True
        # A database can commit a change and then fail to say so, for example if the connection
        # drops. After a database error, the caller is therefore told only that the change may not
        # have been stored.
        is_in_database = self._runtime.require_state_store().log.shared
        is_unsure = is_in_database and not isinstance(error, NoRoomError)
        fate = "may not have been" if is_unsure else "was not"
        return RequestError(f"the change {fate} stored: {error}", Reason.STORAGE_FAILED)


def _is_newly_written(outcome: Written | Exception) -> bool:
    return isinstance(outcome, Written) and not outcome.repeated


def _rolled_back(draft: Overlay, num_edits: int, structure: Overlay) -> Overlay:
    """Return a draft on `structure` that has only the first `num_edits` edits of `draft`."""
    if len(draft.edits) == num_edits:
        return draft
    shorter = Overlay(structure)
    shorter.version = draft.version
    for edit in draft.edits[:num_edits]:
        shorter.apply(edit)
    return shorter
