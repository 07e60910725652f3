"""The path of a request, from ids to answers."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from gnnserve.config import Config
from gnnserve.device import allocated_bytes, allow_tf32, is_out_of_memory, make_current, numpy_dtype
from gnnserve.engine.table import AnswerTable
from gnnserve.engine.worker import Call, RowTooLargeError, Worker
from gnnserve.errors import ConfigError, ModelError, RequestError, summary
from gnnserve.graph.ids import kind_of
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import NODE, Nodes
from gnnserve.metrics import Metrics, Tally
from gnnserve.model.servable import Servable
from gnnserve.plans.choose import choose_plan
from gnnserve.plans.trial import Unsuitable
from gnnserve.progress import step
from gnnserve.resources import usable_cores
from gnnserve.sizes import format_size
from gnnserve.storage.state import make_state_dir
from gnnserve_client.wire.ids import NodeIds, as_node_ids, describe_unknown, pick, preview
from gnnserve_client.wire.reasons import (
    MAX_UNKNOWN_POSITIONS,
    UNKNOWN_COUNT_TRAILER,
    UNKNOWN_POSITIONS_TRAILER,
    Reason,
)

log = logging.getLogger("gnnserve")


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
        self.servable, self.config, self.device = servable, config, device
        self.graph = graph = servable.fit.graph
        if config.state_dir:
            make_state_dir(config.state_dir)
        allow_tf32(device, False)  # the probe must see exact arithmetic
        self.plan = choose_plan(servable, config, device)
        allow_tf32(device, config.tf32)
        placement = self.plan.forward.placement
        log.info("Plan %s on %s: %s", self.plan.name, device, self.plan.reason)
        log.info("Memory: %s", placement)

        shape = (graph.num_nodes * config.answer_cache, *servable.fit.answers.shape[1:])
        values = placement.allocate(placement.answers, shape, numpy_dtype(self.plan.forward.dtype))
        self.table, self._metrics = AnswerTable(values, graph.num_nodes), metrics
        self._worker = Worker(self.plan, self.table, metrics, config, on_fatal)

        metrics.cache_bytes["answer"].set_function(lambda: self.table.nbytes)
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

    def begin(
        self, node_type: str, ids: NodeIds, allow_missing: bool, deadline: float, tally: Tally
    ) -> Answer:
        """Answer the fresh rows, with no thread hop, and queue the rest. Raises RequestError."""
        rows = self._rows(node_type, ids)
        outputs, stale, missing = self.table.read(rows)
        if len(missing) and not allow_missing:
            raise _unknown(ids, missing)
        if self.table.enabled:
            tally.lookups["answer"] = len(rows) - len(missing) - len(stale), len(stale)
        tally.lap("lookup")
        call = None
        if len(stale):
            call = Call(outputs, stale, asyncio.get_running_loop().create_future())
            self._worker.submit(call, rows[stale], deadline)
        return Answer(outputs, missing, self.graph.version, call)

    async def finish(self, call: Call, tally: Tally) -> None:
        """Wait for an answer's last rows. `tally` gets its times even if the wait is cut short."""
        try:
            await call.done
        except RowTooLargeError as error:
            node = preview([self.graph.nodes[NODE].ids.id_of(error.row)])
            raise RequestError(
                self._too_large(f"the neighbourhood of node {node}", error),
                Reason.NEIGHBOURHOOD_TOO_LARGE,
            ) from None
        finally:
            tally.skip()
            tally.seconds["queue"] = (call.started_at or time.monotonic()) - call.queued_at
            for batch in call.batches:
                tally.share(batch)

    def nodes(self, node_type: str) -> Nodes:
        nodes = self.graph.nodes.get(node_type or NODE)
        if nodes is None:
            known = preview(list(self.graph.nodes))
            message = f"node_type is {preview([node_type])}, but the graph has only {known}"
            raise RequestError(message, Reason.INVALID_REQUEST)
        return nodes

    def _rows(self, node_type: str, ids: NodeIds) -> Indices:
        nodes = self.nodes(node_type)
        if not len(ids):
            return np.empty(0, np.int64)
        if kind_of(ids) != nodes.ids.kind:
            raise RequestError(
                f"this graph has {nodes.ids.kind} ids, such as {preview([nodes.ids.id_of(0)])},"
                f" but the request has {kind_of(ids)} ids, such as {preview(pick(ids, [0]))}",
                Reason.INVALID_REQUEST,
            )
        return nodes.ids.rows(ids)

    def _warm_up(self) -> None:
        make_current(self.device)
        torch.set_num_threads(self.config.threads or min(torch.get_num_threads(), usable_cores()))
        # Compiles the kernels that the event loop will run.
        self.table.read(self._rows(NODE, as_node_ids([self.graph.nodes[NODE].ids.id_of(0)])))
        tally = Tally()
        try:
            self.table.fill(lambda answers: self.plan.warm_up(answers, tally))
        except (ConfigError, Unsuitable):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise ConfigError(self._too_large("the graph", error)) from None
            raise ModelError(f"the model failed during warm-up: {summary(error)}") from error
        tally.seconds.clear()  # no caller waited for it
        self._metrics.record(tally)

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


def _unknown(ids: NodeIds, missing: Indices) -> RequestError:
    listed = missing[:MAX_UNKNOWN_POSITIONS].tolist()
    return RequestError(
        describe_unknown(pick(ids, listed), len(missing)),
        Reason.UNKNOWN_NODE,
        {
            UNKNOWN_COUNT_TRAILER: str(len(missing)),
            UNKNOWN_POSITIONS_TRAILER: ",".join(map(str, listed)),
        },
    )
