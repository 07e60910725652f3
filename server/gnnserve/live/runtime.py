"""The runtime holds all that outlives a model: the live graph, its store, and the threads."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from gnnserve.config import Config
from gnnserve.device import CPU, allocated_bytes, require_working
from gnnserve.engine.paging import Pages
from gnnserve.engine.served_model import ServedModel
from gnnserve.engine.worker import Worker
from gnnserve.errors import DeviceFailedError, RequestError
from gnnserve.graph.constraints import Constraints
from gnnserve.graph.naming import find_model
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.store import Graph
from gnnserve.live.admission import naming_model
from gnnserve.live.gauges import connect_gauges
from gnnserve.live.live_graph import LiveGraph
from gnnserve.live.polling import LogReaders, WriteSignal
from gnnserve.live.slot import Slot
from gnnserve.live.starting import find_base, load_models
from gnnserve.live.version_lock import PATIENCE_SECONDS
from gnnserve.live.warm_up import Warmer
from gnnserve.metrics import Metrics, Timings
from gnnserve.model.servable import Servable
from gnnserve.plans.placement import MemoryBudget, MemoryTier, Neighbours, release_pages
from gnnserve.progress import phase
from gnnserve.resources import release_free_memory
from gnnserve.storage.state_store import StateStore
from gnnserve_client.wire import DEFAULT_MODEL
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")

T = TypeVar("T")

# A draft of up to this size holds only a few small edits, so applying it takes little time.
_MAX_BRIEF_DRAFT_BYTES = 8 << 10


class Versions(NamedTuple):
    graph: int
    model: str


def for_a_caller(error: Exception) -> str:
    """Return an error's message, cut to 2,000 bytes.

    gRPC sends the message in the call's trailers, which it limits to 8 KB.
    """
    return str(error).encode()[:2000].decode(errors="ignore")


class Runtime:
    """A `Runtime` holds the live graph, the models in service, the state store and the threads.

    After `start`, only the event loop may use it.

    Attributes:
        state_store: This holds the log and the state folder. A read-only server has none.
        write_lock: Only the task that holds this may change the graph or replace a model.
        slots: Each model's name maps to its slot. The default model comes first.
        constraints: These refuse a change if any model does.
        may_need_compaction: Each change sets this, to have the overlay's size checked.
        checkpoint_version: This server last wrote a checkpoint at this version, if it has done so.
        on_new_model: This is called with each model that goes into service.
        reload_secrets: This reads tokens and certificates again, or raises ConfigError.
    """

    graph: LiveGraph
    constraints: Constraints

    def __init__(
        self,
        state_store: StateStore | None,
        config: Config,
        device: torch.device,
        metrics: Metrics,
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self.state_store = state_store
        self.config = config
        self.device = device
        self.metrics = metrics
        self.slots: dict[str, Slot] = {}
        self.warmer = Warmer(config, MemoryBudget(config, device), metrics)
        self.pages = Pages()
        self.write_lock = asyncio.Lock()
        self.may_need_compaction = asyncio.Event()
        self.write_signal = WriteSignal()
        self.log_readers = LogReaders()
        self.checkpoint_version = 0
        self.on_new_model: Callable[[ServedModel], None] = lambda model: None
        self.reload_secrets: Callable[[], None] = lambda: None
        self._on_fatal = on_fatal
        self._background = ThreadPoolExecutor(1, "gnnserve-background")

    @property
    def default(self) -> Slot:
        return self.slots[DEFAULT_MODEL]

    @property
    def model(self) -> ServedModel:
        """Return the default model."""
        return self.default.model

    def start(self, default: Servable) -> None:
        """Warm up every model, and replay the log. Call `stop` afterwards, even if this fails.

        Raises:
            GnnServeError: The settings, the models and the stored state do not go together.
        """
        servables = load_models(default, self.config)
        base = find_base(self.state_store, servables)
        for servable in servables:
            with naming_model(servable.name, servable.path):
                self._add_slot(servable, base)
        for slot in self.slots.values():
            self.put_in_service(slot.model)
            slot.may_have_stale_rows.set()
        if store := self.state_store:
            head = store.log.extent().head
            if head > base.version:
                with phase(f"Replaying {head - base.version:,} of the log's changes"):
                    self.catch_up(self.graph, self.constraints, head)
            store.delete_layer_state(but_for=self.slots)
            log.info("The graph is at version %d, in %s", self.graph.version, store.log.name)
        connect_gauges(self.metrics, self.graph, self.slots.values())
        self.metrics.device_bytes.set_function(lambda: allocated_bytes(self.device))
        release_free_memory()

    def stop(self) -> None:
        """Stop the threads. This waits for their work, so the event loop must not call it."""
        for slot in self.slots.values():
            slot.worker.stop()
        self._background.shutdown(cancel_futures=True)

    def find_slot(self, name: str) -> Slot:
        return find_model(self.slots, name)

    def require_state_store(self) -> StateStore:
        if not self.state_store:
            message = "this server is read-only: start it with --state-dir or --database, for a log"
            raise RequestError(message, Reason.READ_ONLY)
        return self.state_store

    async def apply(self, draft: Overlay, timings: Timings) -> None:
        """Apply a draft's changes to the graph in service.

        The changes must already be in the log, and the caller must hold `write_lock`.
        """
        is_brief = (
            self.device == CPU
            and all(slot.model.plan.divisible for slot in self.slots.values())
            and draft.nbytes <= _MAX_BRIEF_DRAFT_BYTES
            and self.graph.has_room_for(draft)
        )
        async with self.draining():
            await self.write(partial(self.graph.apply, draft), is_brief=is_brief)
        for slot in self.slots.values():
            slot.worker.last_asked_at = time.monotonic()
        self.may_need_compaction.set()
        timings.lap("apply")

    def draft_from_log(self, version: int) -> Overlay:
        """Return a draft with the log's changes up to a version, which is ready for `apply`.

        This method blocks. The caller must hold `write_lock`.
        """
        draft = Overlay(self.graph.structure)
        self.require_state_store().replay(draft, self.constraints, version)
        self.graph.reserve(draft)
        return draft

    async def replay_up_to(self, version: int) -> None:
        """Apply the log's changes up to a version. The caller must hold `write_lock`."""
        if version > self.graph.version:
            await self.apply(await self.in_background(self.draft_from_log, version), Timings())

    @asynccontextmanager
    async def draining(self, *, to_the_last: bool = False) -> AsyncIterator[None]:
        """Get ready for `write`, as `VersionLock.draining` does.

        A write must wait for every model's running batch. The batches of slow models are waited
        for first, so that the other models go on answering meanwhile.
        """
        lock = self.graph.lock
        slots = self.slots.values()
        slow = [slot for slot in slots if slot.worker.batch_seconds > PATIENCE_SECONDS]
        if to_the_last or len(slow) in (0, len(slots)):
            async with lock.draining(to_the_last=to_the_last):
                yield
        else:
            await lock.wait_for_room()  # A paused model could never make that room.
            async with self.pausing(slow), lock.draining():
                yield

    @asynccontextmanager
    async def pausing(self, slots: Iterable[Slot]) -> AsyncIterator[None]:
        """Wait for some models' running batches to end, and start no others during the block."""
        async with AsyncExitStack() as stack:
            for slot in slots:
                await stack.enter_async_context(slot.worker.paused())
            yield

    async def write(self, change: Callable[[], None], *, is_brief: bool = False) -> None:
        """Run `change`, which alters the graph or a model, while the engine threads are paused.

        The caller must hold `write_lock`, and be within `draining`. This method first waits for the
        running batches to end. During that wait, a read is still answered if its
        outputs are all cached. No new read can start while `change` runs.

        A brief change runs here on the event loop, because handing it to another thread would take
        as long as making it. Any other change runs on an engine thread, which leaves the event
        loop free to answer health checks.
        """

        def change_apart_from_old_reads() -> None:
            if has_reads_left_behind:
                self.graph.freeze_view()
            change()

        async with self.pausing(self.slots.values()):
            with self.graph.lock.writing() as has_reads_left_behind:
                try:
                    if is_brief and not has_reads_left_behind:
                        change()
                    else:
                        await self.default.worker.perform_in_pause(change_apart_from_old_reads)
                except Exception as error:
                    # A half-applied change can be neither served nor undone, so the server must
                    # stop. The wait below never ends, which holds the lock and keeps reads out
                    # until the server has stopped.
                    self._on_fatal(error)
                    await asyncio.Future()
        for slot in self.slots.values():
            slot.may_have_stale_rows.set()
        self.write_signal.fire()

    def put_in_service(self, model: ServedModel) -> None:
        """Make new reads use a model. After the start, only `write` may call this."""
        slot = self.slots[model.name]
        slot.model = model
        models = [each.model for each in self.slots.values()]
        self.constraints = Constraints.of_all({each.name: each.constraints for each in models})
        for each in models:
            own = each.constraints
            each.what_if_constraints = replace(
                self.constraints, refusals=own.refusals, ranges=own.ranges
            )
        model.executor.on_new_plan = partial(self._take_note_of_plan, slot)
        self._take_note_of_plan(slot)
        self.on_new_model(model)

    def catch_up(self, graph: LiveGraph, constraints: Constraints, version: int) -> None:
        """Replay the log onto a graph that is not in service yet, up to a version."""
        if self.state_store:
            draft = Overlay(graph.structure)
            self.state_store.replay(draft, constraints, version)
            graph.apply(draft)

    async def in_background(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run slow work on the background thread, which does one thing at a time."""
        return await asyncio.get_running_loop().run_in_executor(self._background, work, *arguments)

    async def check_device(self) -> None:
        """Stop the server if work outside the engine thread has left the device unusable."""
        try:
            await self.in_background(require_working, self.device)
        except DeviceFailedError as error:
            self._on_fatal(error)

    def _take_note_of_plan(self, slot: Slot) -> None:
        plan = slot.model.plan
        slot.worker.scheduler.max_stretch = plan.max_stretch
        version = slot.model.servable.model_version
        self.metrics.describe_model(slot.name, version, plan.name, str(self.device))

    def _add_slot(self, servable: Servable, base: Graph) -> None:
        """Warm up a model on an engine thread of its own. The first one also makes the graph."""
        placements = [slot.model.plan.forward.placement for slot in self.slots.values()]
        tier = placements[0].features.tier if placements else None
        features = self.graph.view.features if placements else None
        slot = Slot(servable.name, Worker(self.metrics, self.config, self.device, self._on_fatal))
        neighbours = Neighbours(base, tier, placements)
        warm = partial(self.warmer.warm, servable, slot.worker, neighbours, features)
        slot.model, graph = slot.worker.start(warm)
        self.slots[slot.name] = slot
        if placements:
            self.graph.subscribe(slot.model)
            if tier is not MemoryTier.MAPPED:  # The server has a copy of what warm-up has read.
                for array in base.attribute_arrays:
                    release_pages(array)
        else:
            self.graph = graph
