"""What outlives a model: the threads, the history, and which engine is in service."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from gnnserve.config import Config
from gnnserve.device import allocated_bytes, require_working
from gnnserve.engine.engine import Engine
from gnnserve.engine.paging import Pages
from gnnserve.engine.worker import Worker
from gnnserve.errors import DeviceFailedError, ModelError, RequestError
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.store import Graph
from gnnserve.live.warm_up import warm_engine
from gnnserve.metrics import Metrics, Timings
from gnnserve.model.servable import Servable
from gnnserve.progress import phase
from gnnserve.resources import release_free_memory
from gnnserve.storage.state_store import StateStore
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")

T = TypeVar("T")


class Runtime:
    """Making one warms the first engine. From then on it belongs to the event loop."""

    def __init__(
        self,
        servable: Servable,
        state_store: StateStore | None,
        config: Config,
        device: torch.device,
        metrics: Metrics,
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        """Raises ConfigError, ModelError, StateError or BundleError."""
        self.state_store, self.config, self.device, self.metrics = (
            state_store,
            config,
            device,
            metrics,
        )
        self.worker, self._on_fatal = Worker(metrics, config, device, on_fatal), on_fatal
        self.gate, self.pages = self.worker.gate, Pages()
        # Whoever holds this may change the graph or the engine, and knows that nobody else does.
        self.turn = asyncio.Lock()
        self.changed = asyncio.Event()  # since the last look at what that left stale
        self.grown = asyncio.Event()  # since the last look at whether to compact
        self.on_takeover: Callable[[Engine], None] = lambda engine: None
        self.reload_secrets: Callable[[], None] = lambda: None  # Raises ConfigError.
        self._background = ThreadPoolExecutor(1, "gnnserve-background")

        def start() -> Engine:
            base = (
                state_store.base_for(servable.bound.graph) if state_store else servable.bound.graph
            )
            if state_store:
                with suppress(ModelError):  # a live function may have no source to go by
                    state_store.hold_to(servable.code().transforms if servable.transforms else {})
            engine = self.warm(servable, base)
            if state_store and (head := state_store.log.extent().head) > base.version:
                with phase(f"Replaying {head - base.version:,} of the log's changes"):
                    self.catch_up(engine, head)
            if state_store:
                log.info(
                    "The graph is at version %d, in %s", engine.graph.version, state_store.log.name
                )
            return engine

        self.take_over(self.worker.start(start))
        self.changed.set()
        self._show()
        release_free_memory()

    def stop(self) -> None:
        """Off the event loop, as it waits for the work in hand."""
        self.worker.stop()
        self._background.shutdown(cancel_futures=True)

    def require_state_store(self) -> StateStore:
        if not self.state_store:
            message = "this server is read-only: start it with --state-dir or --database, for a log"
            raise RequestError(message, Reason.READ_ONLY)
        return self.state_store

    def warm(self, servable: Servable, base: Graph) -> Engine:
        if self.state_store:
            self.state_store.log.rely_on(base.version)
        return warm_engine(servable, base, self.config, self.device, self.metrics, self.worker)

    def catch_up(self, engine: Engine, last: int | None = None) -> None:
        """Bring an engine that is not in service up to a version, or to the one that is."""
        if self.state_store:
            last = self.engine.graph.version if last is None else last
            self.state_store.replay(draft := Overlay(engine.graph), engine.constraints, last)
            engine.apply(draft)

    def take_over(self, engine: Engine) -> None:
        """While the gate is shut, on any thread."""
        self.engine, self.worker.batcher.max_stretch = engine, engine.plan.max_stretch
        model = engine.servable.model_version
        self.metrics.model.info(
            {"version": model, "plan": engine.plan.name, "device": str(self.device)}
        )
        self.on_takeover(engine)

    async def in_background(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._background, work, *arguments)

    async def check_device(self) -> None:
        """Stop the server if work outside the engine thread has ruined the device."""
        try:
            await self.in_background(require_working, self.device)
        except DeviceFailedError as error:
            self._on_fatal(error)

    async def on_engine(self, work: Callable[[], T]) -> T:
        """Between batches, and inside the gate like a call."""
        return await self.gate.through(Timings(), self.worker.perform, work)

    async def alone(self, work: Callable[..., None], *arguments: Any) -> None:
        """Change the engine, for one who has the turn. Half a change cannot be served or undone."""
        async with self.gate.shut():
            try:
                await self.worker.perform(partial(work, *arguments))
            except Exception as error:
                self._on_fatal(error)
                await asyncio.Future()  # the gate stays shut until the server has stopped
        self.changed.set()

    async def apply(self, draft: Overlay, timings: Timings) -> None:
        """Put in service what is in the log already, for one who has the turn."""
        await self.alone(self.engine.apply, draft)
        self.worker.asked_at = time.monotonic()
        self.grown.set()
        timings.lap("apply")

    def _show(self) -> None:
        def tables() -> Any:
            return self.engine.tables.values()

        metrics = self.metrics
        metrics.cache_bytes["answer"].set_function(lambda: sum(each.nbytes for each in tables()))
        metrics.cache_bytes["subgraph"].set_function(lambda: self.engine.plan.cache_bytes)
        metrics.stale_nodes.set_function(
            lambda: sum(int(np.count_nonzero(each.due.array)) for each in tables())
        )
        metrics.device_bytes.set_function(lambda: allocated_bytes(self.device))
        metrics.graph_version.set_function(lambda: self.engine.graph.version)
        metrics.uncompacted_changes.set_function(
            lambda: self.engine.graph.version - self.engine.graph.base.version
        )
