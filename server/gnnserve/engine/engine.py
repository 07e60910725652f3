"""The path of a request, from ids to answers."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from gnnserve.config import Config
from gnnserve.device import allocated_bytes, is_out_of_memory
from gnnserve.engine.table import AnswerTable
from gnnserve.engine.worker import Call, RowTooLargeError, Worker
from gnnserve.errors import ConfigError, ModelError, RequestError, summary
from gnnserve.graph.ids import kind_of
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import NODE
from gnnserve.metrics import Metrics, Tally
from gnnserve.model.servable import Servable
from gnnserve.plans.choose import choose_plan
from gnnserve.progress import step
from gnnserve.resources import usable_cores
from gnnserve.sizes import format_size
from gnnserve_client.wire.ids import NodeIds, as_node_ids, describe_unknown, pick, preview
from gnnserve_client.wire.reasons import (
    MAX_UNKNOWN_POSITIONS,
    UNKNOWN_COUNT_TRAILER,
    UNKNOWN_POSITIONS_TRAILER,
    Reason,
)


class Answer(NamedTuple):
    outputs: Array
    missing: Indices  # the positions of unknown ids
    graph_version: int
    batches: list[Tally]  # those that computed its stale rows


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
        self.plan = choose_plan(servable.fit.model, graph, config, device)
        self.output_shape = tuple(servable.fit.answers.shape[1:])
        dtype = torch.empty(0, dtype=self.plan.forward.dtype).numpy().dtype
        self.table = AnswerTable(
            graph.num_nodes, self.output_shape, dtype, enabled=config.answer_cache
        )
        self._worker = Worker(self.plan, self.table, metrics, config.max_queue_nodes, on_fatal)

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

    async def predict(
        self, node_type: str, ids: NodeIds, allow_missing: bool, deadline: float, tally: Tally
    ) -> Answer:
        """Fresh rows are answered here, with no thread hop. Raises RequestError."""
        rows = self._rows(node_type, ids)
        outputs, stale, missing = self.table.read(rows)
        if len(missing) and not allow_missing:
            raise _unknown(ids, missing)
        if self.table.enabled:
            tally.lookups["answer"] = len(rows) - len(missing) - len(stale), len(stale)
        tally.lap("lookup")
        if not len(stale):
            return Answer(outputs, missing, self.graph.version, [])

        call = Call(outputs, stale, asyncio.get_running_loop().create_future())
        try:
            await self._worker.compute(call, rows[stale], deadline)
        except RowTooLargeError as error:
            node = preview([self.graph.nodes[NODE].ids.id_of(error.row)])
            raise RequestError(
                self._too_large(f"the neighbourhood of node {node}", error),
                Reason.NEIGHBOURHOOD_TOO_LARGE,
            ) from None
        tally.skip()
        tally.seconds["queue"] = call.queue_seconds
        return Answer(outputs, missing, self.graph.version, call.batches)

    def _rows(self, node_type: str, ids: NodeIds) -> Indices:
        nodes = self.graph.nodes.get(node_type or NODE)
        if nodes is None:
            known = preview(list(self.graph.nodes))
            message = f"node_type is {preview([node_type])}, but the graph has only {known}"
            raise RequestError(message, Reason.INVALID_REQUEST)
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
        torch.set_num_threads(self.config.threads or min(torch.get_num_threads(), usable_cores()))
        # Compiles the kernels that the event loop will run.
        self.table.read(self._rows(NODE, as_node_ids([self.graph.nodes[NODE].ids.id_of(0)])))
        try:
            self.plan.warm_up(self.table.write)
        except Exception as error:
            if is_out_of_memory(error):
                raise ConfigError(self._too_large("the graph", error)) from None
            raise ModelError(f"the model failed during warm-up: {summary(error)}") from error

    def _too_large(self, what: str, error: Exception) -> str:
        limit = format_size(self.plan.forward.memory_bytes)
        advice = ", or sample neighbours with --fanout" if self.plan.reach else ""
        return f"{what} is too large for one pass: {error}. Raise --batch-memory ({limit}){advice}"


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
