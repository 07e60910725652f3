"""One model on its graph: the path of a request from rows to answers, and that of a change."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from gnnserve.config import Config
from gnnserve.engine.executor import Answerer, RowTooLargeError
from gnnserve.engine.output_cache import AnswerTable
from gnnserve.engine.worker import StaleRows, Task, Turns, Waiter, Worker, at_once
from gnnserve.errors import RequestError
from gnnserve.graph.changes import make_change
from gnnserve.graph.columns import Column
from gnnserve.graph.constraints import Constraints
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.naming import find_edge_type, find_node_type, invalid
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.store import StoreKey
from gnnserve.metrics import Metrics, Timings
from gnnserve.model.servable import Servable
from gnnserve.model.signature import Link
from gnnserve.plans.plan import Plan
from gnnserve.sizes import format_size
from gnnserve.variants import variant
from gnnserve_client.wire.changes import Kind, Step
from gnnserve_client.wire.ids import preview
from gnnserve_client.wire.reasons import Reason

T = TypeVar("T")

_FEW = 32  # targets
_LIGHT_IDS = 256
_DRAFT_SIZE = 1 / 16  # of a batch, to count a what-if's change in the queue


class Answer(NamedTuple):
    outputs: Array
    missing: Indices  # the positions of unknown ids
    graph_version: int
    pending: StaleRows | None  # if some rows are still being computed: pass it to `finish`


class Engine:
    """Callers use it on the event loop, inside the gate. It changes only while that is shut."""

    def __init__(
        self,
        servable: Servable,
        constraints: Constraints,
        plan: Plan,
        config: Config,
        metrics: Metrics,
        worker: Worker,
    ) -> None:
        self.servable, self.constraints, self.config, self.metrics = (
            servable,
            constraints,
            config,
            metrics,
        )
        self.plan, self.graph, self._worker = plan, plan.graph, worker
        placement, self.device = plan.forward.placement, plan.forward.placement.device
        self.tables: dict[str, AnswerTable] = {}  # for each node type that has outputs
        for name, answers in servable.bound.answers.items():
            count = self.graph.nodes[name].count
            shape = (count * config.answer_cache, *answers.shape[1:])
            values = placement.zeros(placement.answers, shape, plan.forward.dtype)
            self.tables[name] = AnswerTable(values, count, enabled=config.answer_cache)
        self.score_shapes: dict[Link, tuple[int, ...]] = {}  # of one pair, from warm-up on
        self.answerer = Answerer(plan, self.tables, metrics, config.max_queue_nodes)

    def find_node_type(self, name: str) -> str:
        """One that has outputs. Raises RequestError."""
        return find_node_type(name, self.tables, self.graph)

    def find_link(self, asked: Sequence[str]) -> Link:
        """Raises RequestError."""
        if not (links := {link.edge_type: link for link in self.score_shapes}):
            raise invalid(
                "this model scores no links: pack it with links='dot', 'cosine' or its decoder"
            )
        return links[find_edge_type(asked, links, "is scored")]

    def together(self) -> AbstractContextManager[Any]:
        """What is begun within this block can share a batch. The block must not wait."""
        return self._worker.queue_lock

    def begin(
        self,
        node_type: str,
        rows: Indices,
        deadline: float,
        timings: Timings,
        refuse_missing: Callable[[Indices], RequestError] | None = None,
    ) -> Answer:
        """Answer the fresh rows, with no thread hop, and queue the rest. Raises RequestError."""
        table = self.tables[node_type]
        outputs, stale, missing = table.read(rows)
        if len(missing) and refuse_missing:
            raise refuse_missing(missing)
        timings.lap("lookup")
        call = None
        if len(stale):
            call = StaleRows(self.answerer, node_type, rows[stale], outputs, stale)
            self._worker.submit(call, self.answerer.sizes(node_type, call.rows), deadline)
        if table.enabled:
            timings.count("answer", len(rows) - len(missing) - len(stale), len(stale))
        return Answer(outputs, missing, self.graph.version, call)

    async def finish(self, waiter: Waiter, timings: Timings) -> Any:
        """Wait for the engine thread. `tally` gets its times even if the wait is cut short."""
        try:
            return await waiter.done
        except RowTooLargeError as error:
            node = preview([self.graph.nodes[error.node_type].ids.id_of(error.row)])
            raise RequestError(
                self.too_large(f"the neighbourhood of {error.node_type} {node}", error),
                Reason.NEIGHBOURHOOD_TOO_LARGE,
            ) from None
        finally:
            timings.waited(
                (waiter.started_at or time.monotonic()) - waiter.queued_at, waiter.batches
            )

    async def run(
        self, work: Callable[[Timings], Turns[T]], size: float, deadline: float, timings: Timings
    ) -> T:
        """Run work on the engine thread. Each turn is `size` of a batch, and laps its own tally."""
        own = Timings()
        self._worker.submit(task := Task(work(own), own), np.array([size]), deadline)
        return cast(T, await self.finish(task, timings))

    async def assuming(
        self, steps: Sequence[Step], num_targets: float, deadline: float, timings: Timings
    ) -> "Engine":
        """An engine for one call, on which a change has been made. Raises RequestError."""
        few = num_targets <= _FEW
        if few and not self.constraints.transforms and _is_light(steps):  # so it is not worth a hop
            return self._drafted(steps, few)
        work = partial(self._drafted, steps, few)
        return await self.run(lambda _: at_once(work), _DRAFT_SIZE, deadline, timings)

    def reserve(self, draft: Overlay) -> None:
        """Allocate the room that `apply` will need for a draft's new nodes and edges.

        Calls may go on meanwhile. The caller must have the turn. Raises NoRoomError.
        """
        for count, column in self._growing_to(draft):
            column.reserve(count)

    def apply(self, draft: Overlay) -> None:
        """Make a draft's edits for good. It costs what they reach, and computes nothing."""
        graph, edits = self.graph, draft.edits
        for count, column in self._growing_to(draft):
            column.grow(count)
        for edit in edits:
            graph.apply(edit)
        graph.version = draft.version
        graph.settle()
        if not edits:
            return
        self.plan.follow(edits)
        stale = self.plan.mark_stale(edits)
        for name, table in self.tables.items():
            table.mark_stale(stale[name], all_due=self.plan.eager)
        for edit in edits:
            if edit.kind is Kind.REMOVE_NODES and edit.store_key in self.tables:
                self.tables[edit.store_key].forget(edit.rows)

    def rebase(self, folded: Overlay, dead: dict[StoreKey, Indices]) -> None:
        """Take the same graph on a new base, which lacks the `dead` rows."""
        assert folded.version == self.graph.version
        gaps = {
            store_key: (dead[store_key], each.count)
            for store_key, each in self.graph.stores.items()
        }
        self.graph.become(folded)
        self.servable = self.servable.on(folded.base)
        for store_key, column in self._columns:
            column.drop(*gaps[store_key])
        self.plan.rebase()

    def too_large(self, what: str, error: Exception) -> str:
        limit = format_size(self.plan.forward.memory_bytes)
        advice = ", or sample neighbours with --fanout" if self.plan.receptive_field else ""
        return f"{what} is too large for one pass: {error}. Raise --batch-memory ({limit}){advice}"

    @cached_property
    def _columns(self) -> list[tuple[StoreKey, Column]]:
        """Everything that has a row for each node or edge. It is complete after the warm-up."""
        answers = [(name, each) for name, table in self.tables.items() for each in table.columns()]
        return [*self.plan.columns(), *answers]

    def _growing_to(self, draft: Overlay) -> list[tuple[int, Column]]:
        """The columns of the types that a draft adds to, each with the rows that it will need."""
        now, then = self.graph.stores, draft.stores
        return [
            (then[store_key].count, it)
            for store_key, it in self._columns
            if then[store_key].count > now[store_key].count
        ]

    def _drafted(self, steps: Sequence[Step], few: bool) -> "Engine":
        make_change(draft := Overlay(self.graph), steps, self.constraints)
        answerer = self.answerer.assuming(draft, few=few)
        return variant(
            self, graph=draft, answerer=answerer, plan=answerer.plan, tables=answerer.tables
        )


def _is_light(steps: Sequence[Step]) -> bool:
    """A removal has edges to look through, and perhaps their index to build."""
    removes = any(step.kind in (Kind.REMOVE_NODES, Kind.REMOVE_EDGES) for step in steps)
    return not removes and sum(_FEW + len(step.ids[0]) for step in steps) <= _LIGHT_IDS
