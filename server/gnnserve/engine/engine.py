"""The path of a request, from rows to answers."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from gnnserve.config import Config
from gnnserve.device import allocated_bytes, allow_tf32, is_out_of_memory, make_current, numpy_dtype
from gnnserve.engine.answerer import Answerer, RowTooLargeError
from gnnserve.engine.table import AnswerTable
from gnnserve.engine.worker import Call, Steps, Task, Waiter, Worker
from gnnserve.errors import ConfigError, ModelError, RequestError, summary
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import Direction
from gnnserve.metrics import Metrics, Tally
from gnnserve.model.links import sample_scores
from gnnserve.model.servable import Servable
from gnnserve.model.signature import Link
from gnnserve.plans.choose import choose_plan
from gnnserve.plans.trial import Unsuitable
from gnnserve.progress import step
from gnnserve.resources import usable_cores
from gnnserve.sizes import format_size
from gnnserve.storage.state import make_state_dir
from gnnserve_client.wire.ids import preview
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")

T = TypeVar("T")


class Answer(NamedTuple):
    outputs: Array
    missing: Indices  # the positions of unknown ids
    graph_version: int
    pending: Call | None  # if some rows are still being computed: pass it to `finish`


class Engine:
    """Making one probes the model. It answers between `start` and `stop`, on one event loop."""

    def __init__(
        self,
        servable: Servable,
        config: Config,
        device: torch.device,
        metrics: Metrics,
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self.servable, self.config, self.device, self.metrics = servable, config, device, metrics
        self.graph = graph = servable.fit.graph
        if config.state_dir:
            make_state_dir(config.state_dir)
        allow_tf32(device, False)  # the probe must see exact arithmetic
        self.plan = choose_plan(servable, config, device)
        allow_tf32(device, config.tf32)
        placement = self.plan.forward.placement
        log.info("Plan %s on %s: %s", self.plan.name, device, self.plan.reason)
        log.info("Memory: %s", placement)

        self.tables: dict[str, AnswerTable] = {}  # for each node type that has outputs
        dtype = numpy_dtype(self.plan.forward.dtype)
        for name, answers in servable.fit.answers.items():
            count = graph.nodes[name].count
            shape = (count * config.answer_cache, *answers.shape[1:])
            values = placement.allocate(placement.answers, shape, dtype)
            self.tables[name] = AnswerTable(values, count)
        self.score_shapes: dict[Link, tuple[int, ...]] = {}  # of one pair, from warm-up on
        self.answerer = Answerer(self.plan, self.tables, metrics, config.max_queue_nodes)
        self._worker = Worker(self.answerer, metrics, config, on_fatal)

        tables = self.tables.values()
        metrics.cache_bytes["answer"].set_function(lambda: sum(each.nbytes for each in tables))
        metrics.cache_bytes["subgraph"].set_function(lambda: self.plan.cache_bytes)
        metrics.device_bytes.set_function(lambda: allocated_bytes(device))
        metrics.graph_version.set_function(lambda: self.graph.version)
        metrics.model.info(
            {"version": servable.model_version, "plan": self.plan.name, "device": str(device)}
        )

    def start(self) -> None:
        """Warm up. Raises ConfigError or ModelError if the model cannot answer on this machine."""
        with step("Warming up"):
            self._worker.start(self._warm_up)

    def stop(self) -> None:
        self._worker.stop()

    def together(self) -> AbstractContextManager[Any]:
        """What is begun within this block can share a batch. The block must not wait."""
        return self._worker.queue_lock

    def begin(
        self,
        node_type: str,
        rows: Indices,
        deadline: float,
        tally: Tally,
        refuse_missing: Callable[[Indices], RequestError] | None = None,
    ) -> Answer:
        """Answer the fresh rows, with no thread hop, and queue the rest. Raises RequestError."""
        table = self.tables[node_type]
        outputs, stale, missing = table.read(rows)
        if len(missing) and refuse_missing:
            raise refuse_missing(missing)
        if table.enabled:
            tally.count("answer", len(rows) - len(missing) - len(stale), len(stale))
        tally.lap("lookup")
        call = None
        if len(stale):
            call = Call(node_type, rows[stale], outputs, stale)
            self._worker.submit(call, self.answerer.sizes(node_type, call.rows), deadline)
        return Answer(outputs, missing, self.graph.version, call)

    async def finish(self, waiter: Waiter, tally: Tally) -> Any:
        """Wait for the engine thread. `tally` gets its times even if the wait is cut short."""
        try:
            return await waiter.done
        except RowTooLargeError as error:
            node = preview([self.graph.nodes[error.node_type].ids.id_of(error.row)])
            raise RequestError(
                self._too_large(f"the neighbourhood of {error.node_type} {node}", error),
                Reason.NEIGHBOURHOOD_TOO_LARGE,
            ) from None
        finally:
            tally.waited((waiter.started_at or time.monotonic()) - waiter.queued_at, waiter.batches)

    async def run(
        self, work: Callable[[Tally], Steps[T]], size: float, deadline: float, tally: Tally
    ) -> T:
        """Run work on the engine thread. Each step is `size` of a batch, and laps its own tally."""
        own = Tally()
        self._worker.submit(task := Task(work(own), own), np.array([size]), deadline)
        return cast(T, await self.finish(task, tally))

    def _warm_up(self) -> None:
        make_current(self.device)
        torch.set_num_threads(self.config.threads or min(torch.get_num_threads(), usable_cores()))
        for name, table in self.tables.items():  # compiles the kernels that the event loop runs
            ids = self.graph.nodes[name].ids
            table.read(rows := ids.rows(ids.of(np.zeros(1, np.int64))))
            self.answerer.sizes(name, rows)
        tally = Tally()
        try:
            if self.plan.warm_up({k: t.values for k, t in self.tables.items() if t.enabled}, tally):
                for table in self.tables.values():
                    table.filled()
            self._warm_up_links()
        except (ConfigError, Unsuitable):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise ConfigError(self._too_large("the graph", error)) from None
            raise ModelError(f"the model failed during warm-up: {summary(error)}") from error
        tally.seconds.clear()  # no caller waited for it
        self.metrics.record(tally)

    def _warm_up_links(self) -> None:
        model, answers = self.servable.fit.model, self.servable.fit.answers
        scores = sample_scores(model, {name: z.to(self.device) for name, z in answers.items()})
        for link, sample in zip(model.signature.links, scores.values(), strict=True):
            self.score_shapes[link] = tuple(sample.shape[1:])
            if edges := self.graph.edges.get(link.edge_type):  # for ranking to leave out
                edges.adjacency(Direction.OUT).edges_of(np.zeros(1, np.int64))

    def _too_large(self, what: str, error: Exception) -> str:
        limit = format_size(self.plan.forward.memory_bytes)
        advice = ", or sample neighbours with --fanout" if self.plan.reach else ""
        return f"{what} is too large for one pass: {error}. Raise --batch-memory ({limit}){advice}"


def start_engine(
    servable: Servable,
    config: Config,
    device: torch.device,
    metrics: Metrics,
    on_fatal: Callable[[BaseException], None],
) -> Engine:
    """A warm engine. Raises ConfigError or ModelError."""
    engine = Engine(servable, config, device, metrics, on_fatal)
    try:
        engine.start()
    except Unsuitable as obstacle:  # what only a pass over every node could show
        if config.plan != "auto":
            raise ConfigError(f"--plan {config.plan} is refused, because {obstacle}") from None
        log.warning("Plan %s will not do after all, because %s", engine.plan.name, obstacle)
        return start_engine(servable, replace(config, plan="subgraph"), device, metrics, on_fatal)
    return engine
