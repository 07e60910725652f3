"""The runtime holds all that outlives a model: the live graph, its store, and the threads."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from gnnserve.config import Config
from gnnserve.device import CPU, allocated_bytes, require_working
from gnnserve.engine.paging import Pages
from gnnserve.engine.served_model import ServedModel
from gnnserve.engine.worker import Worker
from gnnserve.errors import DeviceFailedError, ModelError, RequestError
from gnnserve.graph.overlay import Overlay
from gnnserve.live.live_graph import LiveGraph
from gnnserve.live.polling import LogReaders, WriteSignal
from gnnserve.live.warm_up import Warmer
from gnnserve.metrics import Metrics, Timings
from gnnserve.model.servable import Servable
from gnnserve.plans.placement import MemoryBudget
from gnnserve.progress import phase
from gnnserve.resources import release_free_memory
from gnnserve.storage.state_store import StateStore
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
    """A `Runtime` holds the live graph, the model in service, the state store and the threads.

    After `start`, only the event loop may use it.

    Attributes:
        state_store: This holds the log and the state folder. A read-only server has none.
        write_lock: Only the task that holds this may change the graph or replace the model.
        may_have_stale_rows: Each write sets this, to wake background refresh.
        may_need_compaction: Each change sets this, to have the overlay's size checked.
        checkpoint_version: This server last wrote a checkpoint at this version, if it has done so.
        on_new_model: This is called with each model that goes into service.
        reload_secrets: This reads tokens and certificates again, or raises ConfigError.
    """

    graph: LiveGraph
    model: ServedModel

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
        self.worker = Worker(metrics, config, device, on_fatal)
        self.warmer = Warmer(config, MemoryBudget(config, device), metrics, self.worker)
        self.pages = Pages()
        self.write_lock = asyncio.Lock()
        self.may_have_stale_rows = asyncio.Event()
        self.may_need_compaction = asyncio.Event()
        self.write_signal = WriteSignal()
        self.log_readers = LogReaders()
        self.checkpoint_version = 0
        self.on_new_model: Callable[[ServedModel], None] = lambda model: None
        self.reload_secrets: Callable[[], None] = lambda: None
        self._on_fatal = on_fatal
        self._background = ThreadPoolExecutor(1, "gnnserve-background")

    def start(self, servable: Servable) -> None:
        """Warm up the first model, and replay the log.

        Raises:
            GnnServeError: The settings, the model and the stored state do not go together.
        """
        model, self.graph = self.worker.start(partial(self._warm_first_model, servable))
        self.put_in_service(model)
        self.may_have_stale_rows.set()
        self._connect_gauges()
        release_free_memory()

    def stop(self) -> None:
        """Stop the threads. This waits for their work, so the event loop must not call it."""
        self.worker.stop()
        self._background.shutdown(cancel_futures=True)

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
            and self.model.plan.divisible
            and draft.nbytes <= _MAX_BRIEF_DRAFT_BYTES
            and self.graph.has_room_for(draft)
        )
        async with self.graph.lock.draining():
            await self.write(partial(self.graph.apply, draft), is_brief=is_brief)
        self.worker.last_asked_at = time.monotonic()
        self.may_need_compaction.set()
        timings.lap("apply")

    def draft_from_log(self, version: int) -> Overlay:
        """Return a draft with the log's changes up to a version, which is ready for `apply`.

        This method blocks. The caller must hold `write_lock`.
        """
        draft = Overlay(self.graph.structure)
        self.require_state_store().replay(draft, self.model.constraints, version)
        self.graph.reserve(draft)
        return draft

    async def replay_up_to(self, version: int) -> None:
        """Apply the log's changes up to a version. The caller must hold `write_lock`."""
        if version > self.graph.version:
            await self.apply(await self.in_background(self.draft_from_log, version), Timings())

    async def write(self, change: Callable[[], None], *, is_brief: bool = False) -> None:
        """Run `change`, which alters the graph or the model, while the engine thread is paused.

        The caller must hold `write_lock`, and be within the version lock's `draining`. This method
        first waits for the running batch to end. During that wait, a read is still answered if its
        outputs are all cached. No new read can start while `change` runs.

        A brief change runs here on the event loop, because handing it to another thread would take
        as long as making it. Any other change runs on the engine thread, which leaves the event
        loop free to answer health checks.
        """

        def change_apart_from_old_reads() -> None:
            if has_reads_left_behind:
                self.graph.freeze_view()
            change()

        async with self.worker.paused():
            with self.graph.lock.writing() as has_reads_left_behind:
                try:
                    if is_brief and not has_reads_left_behind:
                        change()
                    else:
                        await self.worker.perform_in_pause(change_apart_from_old_reads)
                except Exception as error:
                    # A half-applied change can be neither served nor undone, so the server must
                    # stop. The wait below never ends, which holds the lock and keeps reads out
                    # until the server has stopped.
                    self._on_fatal(error)
                    await asyncio.Future()
        self.may_have_stale_rows.set()
        self.write_signal.fire()

    def put_in_service(self, model: ServedModel) -> None:
        """Make new reads use a model. After the start, only `write` may call this."""
        self.model = model
        model.executor.on_new_plan = self._take_note_of_plan
        self._take_note_of_plan()
        self.on_new_model(model)

    def catch_up(self, graph: LiveGraph, model: ServedModel, version: int) -> None:
        """Replay the log onto a graph that is not in service yet, up to a version."""
        if self.state_store:
            draft = Overlay(graph.structure)
            self.state_store.replay(draft, model.constraints, version)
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

    def _take_note_of_plan(self) -> None:
        plan = self.model.plan
        self.worker.scheduler.max_stretch = plan.max_stretch
        version = self.model.servable.model_version
        self.metrics.model.info({"version": version, "plan": plan.name, "device": str(self.device)})

    def _warm_first_model(self, servable: Servable) -> tuple[ServedModel, LiveGraph]:
        store = self.state_store
        if not store:
            return self.warmer.warm(servable, servable.bound.graph)
        base = store.base_for(servable.bound.graph, servable.history)
        with suppress(ModelError):  # This skips the check if a function's source is not found.
            store.require_same_transforms(servable.code().transforms if servable.transforms else {})
        store.log.rely_on(base.version)
        model, graph = self.warmer.warm(servable, base)
        head = store.log.extent().head
        if head > base.version:
            with phase(f"Replaying {head - base.version:,} of the log's changes"):
                self.catch_up(graph, model, head)
        log.info("The graph is at version %d, in %s", graph.version, store.log.name)
        return model, graph

    def _connect_gauges(self) -> None:
        def output_bytes() -> int:
            return sum(cache.nbytes for cache in self.model.caches.values())

        def stale_nodes() -> int:
            caches = self.model.caches.values()
            return sum(int(np.count_nonzero(cache.is_due.array)) for cache in caches)

        metrics = self.metrics
        metrics.cache_bytes["answer"].set_function(output_bytes)
        metrics.cache_bytes["subgraph"].set_function(lambda: self.model.plan.cache_bytes)
        metrics.stale_nodes.set_function(stale_nodes)
        metrics.device_bytes.set_function(lambda: allocated_bytes(self.device))
        metrics.graph_version.set_function(lambda: self.graph.version)
        metrics.uncompacted_changes.set_function(
            lambda: self.graph.version - self.graph.structure.base.version
        )
