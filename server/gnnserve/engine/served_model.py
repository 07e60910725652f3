"""A served model owns its plan and its output caches, and subscribes to the graph's edits."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from reprlib import repr as brief
from typing import Any, TypeVar, cast

import numpy as np

from gnnserve.config import Config
from gnnserve.engine.executor import Executor, RowTooLargeError
from gnnserve.engine.jobs import Read, Slices, StaleRows, Task, Waiter, in_timed_slices
from gnnserve.engine.output_cache import Lookup, OutputCache
from gnnserve.engine.watches import Watches
from gnnserve.engine.worker import Worker
from gnnserve.errors import RequestError
from gnnserve.graph.changes import make_change, make_steps
from gnnserve.graph.columns import Column
from gnnserve.graph.constraints import Constraints
from gnnserve.graph.editor import Editor
from gnnserve.graph.kernels import Indices
from gnnserve.graph.naming import choices, find_edge_type, find_node_type, invalid
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.selection import Selection
from gnnserve.graph.store import EdgeType, StoreKey
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Metrics, Timings
from gnnserve.model.heads import Head
from gnnserve.model.link import Link
from gnnserve.model.servable import Servable
from gnnserve.plans.plan import Plan
from gnnserve.sampling.affected import Affected
from gnnserve.sizes import format_size
from gnnserve_client.wire.changes import Kind, Step
from gnnserve_client.wire.ids import preview
from gnnserve_client.wire.reasons import Reason

T = TypeVar("T")
K = TypeVar("K", bound=StoreKey)

# For a what-if with up to this many targets, computing them all is quicker than finding out which
# of them the change affects.
_FEW_TARGETS = 32

# A what-if is a read that assumes a change. A small change is checked and built directly on the
# event loop. It counts as small if it has at most `_MAX_LIGHT_IDS` ids, where each step of the
# change counts as `_IDS_A_STEP` extra ids.
_MAX_LIGHT_IDS = 256
_IDS_A_STEP = 32
_LIGHT_KINDS = (Kind.ADD_NODES, Kind.SET_FEATURES, Kind.ADD_EDGES, Kind.SET_GRAPH)

# The engine thread builds a larger what-if's change in short slices. The scheduler counts each
# slice as this share of a batch.
_DRAFT_SLICE_SIZE = 1 / 16


class ServedModel:
    """The event loop reads through a `ServedModel`, and the live graph tells it of edits.

    Attributes:
        constraints: These say which changes to the graph this model can accept.
        what_if_constraints: These refuse the same, but prepare values as an update does.
        heads: These are the outputs of each node type and edge type that has any.
        caches: This holds an output cache for each node type that has outputs.
        score_shapes: This holds the shape of one pair's score, for each link. Warm-up fills this
            in.
        last_affected: The latest write affected these nodes. An audit looks at some of them.
    """

    def __init__(
        self,
        servable: Servable,
        selection: Selection,
        constraints: Constraints,
        plan: Plan,
        config: Config,
        metrics: Metrics,
        worker: Worker,
    ) -> None:
        self.servable = servable
        self.name = servable.name
        self.selection = selection
        self.constraints = constraints
        self.what_if_constraints = constraints
        self.heads: dict[StoreKey, list[Head]] = {}
        for head in servable.bound.heads:
            self.heads.setdefault(head.store_key, []).append(head)
        self.node_types = [key for key in self.heads if isinstance(key, str)]
        self.config = config
        self.metrics = metrics
        self.device = plan.forward.device
        self.caches = _empty_caches(servable, plan, config)
        self.score_shapes: dict[Link, tuple[int, ...]] = {}
        self.executor = Executor(plan, self.caches, metrics, config.max_queue_nodes)
        self.last_affected: Affected = {}
        self.watches = Watches()
        self._worker = worker

    @property
    def plan(self) -> Plan:
        return self.executor.plan

    @property
    def num_stale_nodes(self) -> int:
        return sum(int(np.count_nonzero(cache.is_due.array)) for cache in self.caches.values())

    @property
    def state_bytes(self) -> int:
        """Return the size of the weights and of all kept results. Any thread may read this."""
        arrays = sum(column.tensor.nbytes for _, column in self.columns())
        return self.plan.forward.placement.weight_bytes + self.plan.cache_bytes + arrays

    # The event loop calls the methods in this section, while it holds the version lock for reading.

    def find_head(self, view: GraphView, node_type: str, output: str) -> Head:
        """Return the output of nodes that a caller has named, or raise RequestError."""
        if not self.node_types:
            raise invalid(
                "this model gives a row for each edge, and not for each node: ask PredictEdges"
            )
        usable = self._having(output, self.node_types)
        if output and node_type in self.node_types:
            usable = [node_type]
        return self._named(find_node_type(node_type, usable, view.structure), output)

    def find_edge_head(self, asked: Sequence[str], output: str) -> Head:
        """Return the output of edges that a caller has named, or raise RequestError."""
        edge_types = [key for key in self.heads if isinstance(key, EdgeType)]
        if not edge_types:
            raise invalid("this model gives no row for each edge: ask Predict or ScoreLinks")
        usable = self._having(output, edge_types)
        return self._named(find_edge_type(asked, usable, "has outputs"), output)

    def _having(self, output: str, types: list[K]) -> list[K]:
        """Return the types that have an output. If none has, return them all."""
        having = [key for key in types if output and output in [it.name for it in self.heads[key]]]
        return having or types

    def _named(self, store_key: StoreKey, output: str) -> Head:
        heads = self.heads[store_key]
        for head in heads:
            if output in ("", head.name):
                return head
        names = [head.name for head in heads if head.name]
        advice = f"use {choices(names)}" if names else "the model was packed without outputs="
        for other in (it for own in self.heads.values() for it in own if it.name == output):
            if other.is_by_edge != heads[0].is_by_edge:
                noun, rpc = ("edge", "PredictEdges") if other.is_by_edge else ("node", "Predict")
                raise invalid(f"the output {brief(output)} has a row for each {noun}: ask {rpc}")
        raise invalid(f"there is no output {brief(output)}: {advice}")

    def find_link(self, asked: Sequence[str]) -> Link:
        """Return the link that a caller means. Raise RequestError unless the model scores it."""
        links = {link.edge_type: link for link in self.score_shapes}
        if not links:
            raise invalid(
                "this model scores no links: pack it with links='dot', 'cosine' or its decoder"
            )
        return links[find_edge_type(asked, links, "is scored")]

    def queue_stale(
        self, read: Read, node_type: str, rows: Indices, lookup: Lookup
    ) -> StaleRows | None:
        """Queue the rows that a look-up found stale, if there are any.

        Once `wait_for` returns, their outputs are in `lookup.outputs`.

        Raises:
            RequestError: The server is overloaded.
        """
        read.timings.lap("lookup")
        waiter = None
        if len(lookup.stale):
            stale_rows = rows[lookup.stale]
            waiter = StaleRows(
                self.executor, read.view, node_type, stale_rows, lookup.outputs, lookup.stale
            )
            sizes = self.executor.sizes(read.view, node_type, stale_rows)
            self._worker.submit(waiter, sizes, read.deadline)
        if self.caches[node_type].enabled and not read.view.parent:
            hits = len(rows) - len(lookup.missing) - len(lookup.stale)
            read.timings.count("answer", hits, len(lookup.stale))
        return waiter

    def in_one_batch(self) -> AbstractContextManager[Any]:
        """Return a context manager within which all queued work can share one batch.

        It holds the queue's lock, so the code inside the `with` block must not await.
        """
        return self._worker.queue_lock

    async def wait_for(self, read: Read, waiter: Waiter) -> Any:
        """Wait for queued work and return its result. Record its timings even if cancelled."""
        try:
            return await waiter.result()
        except RowTooLargeError as error:
            node_id = read.view.structure.nodes[error.node_type].ids.id_of(error.row)
            what = f"the neighbourhood of {error.node_type} {preview([node_id])}"
            message = self.too_large(what, error)
            raise RequestError(message, Reason.NEIGHBOURHOOD_TOO_LARGE) from None
        finally:
            queue_seconds = (waiter.started_at or time.monotonic()) - waiter.queued_at
            read.timings.record_wait(queue_seconds, waiter.batches)

    async def run(
        self,
        read: Read,
        work: Callable[[Timings], Slices[T]],
        slice_size: float,
        *,
        may_refuse: bool = True,
    ) -> T:
        """Run `work` on the engine thread, one slice at a time, and return its result.

        The scheduler counts each slice as the share `slice_size` of a batch. Unless `may_refuse`
        is False, an overloaded server raises RequestError.
        """
        timings = Timings()
        task = Task(work(timings), timings)
        self._worker.submit(task, np.array([slice_size]), read.deadline, may_refuse=may_refuse)
        return cast(T, await self.wait_for(read, task))

    async def what_if(self, read: Read, steps: Sequence[Step], num_targets: float) -> GraphView:
        """Return the read's view with a change on top. Raise RequestError if it is not valid."""
        draft = Overlay(read.view.structure)
        editor = Editor(draft, self.what_if_constraints, read.view)
        view = editor.view
        assert view
        has_few_targets = num_targets <= _FEW_TARGETS
        if has_few_targets and not editor.constraints.transforms and _is_light(steps):
            # Making so small a change here, on the event loop, is quicker than handing it to the
            # engine thread.
            make_change(editor, steps)
            return view

        def drafting(timings: Timings) -> Slices[GraphView]:
            yield from in_timed_slices(make_steps(editor, steps))
            if not has_few_targets:
                # This finds and records the nodes that the change affects. The outputs of all other
                # nodes can then come from the output cache.
                self.plan.differences_of(view)
            return view

        return await self.run(read, drafting, _DRAFT_SLICE_SIZE)

    def too_large(self, what: str, error: Exception) -> str:
        """Return the user's message for an out-of-memory error, with the flags that would help."""
        limit = format_size(self.plan.forward.memory_bytes)
        advice = ", or sample neighbours with --fanout" if self.plan.receptive_field else ""
        return f"{what} is too large for one pass: {error}. Raise --batch-memory ({limit}){advice}"

    # The live graph calls the methods in this section. `Subscriber` describes them.

    def columns(self) -> list[tuple[StoreKey, Column]]:
        columns = self.plan.columns()
        for name, cache in self.caches.items():
            columns += [(name, column) for column in cache.columns()]
        return columns

    def on_edits(
        self, view: GraphView, edits: Sequence[Edit], frozen_views: Sequence[GraphView]
    ) -> None:
        edits = list(filter(self.selection.is_touched_by, edits))
        if not edits:
            return
        affected = self.plan.affected_by(view.structure, edits)
        self.last_affected = affected
        for frozen in frozen_views:
            self.plan.differences_of(frozen).add(affected)
        self.plan.on_edits(view, edits, affected)
        for name, cache in self.caches.items():
            cache.mark_stale(affected[name].n_id, all_due=self.plan.eager)
        for edit in edits:
            if edit.kind is Kind.REMOVE_NODES and edit.store_key in self.caches:
                self.caches[edit.store_key].forget(edit.rows)
        for watch in self.watches.listed():
            watch.on_edits(view, edits, affected)

    def on_rebase(self, view: GraphView, dead: dict[StoreKey, Indices]) -> None:
        for watch in self.watches.listed():
            watch.on_rebase(view, dead)
        # Pointing the servable at the new base graph lets the old base graph be freed.
        self.servable = self.servable.on(view.structure.base)
        self.last_affected = {}
        self.plan.forward.inputs.on_rebase(dead)
        self.plan.on_rebase(view)


def _empty_caches(servable: Servable, plan: Plan, config: Config) -> dict[str, OutputCache]:
    placement = plan.forward.placement
    asked_about = {head.store_key for head in servable.bound.heads}
    caches = {}
    for name, sample in servable.bound.answers.items():
        num_nodes = servable.bound.graph.nodes[name].count
        enabled = config.answer_cache and name in asked_about
        num_rows = num_nodes if enabled else 0
        shape = (num_rows, *sample.shape[1:])
        values = placement.zeros(placement.outputs, shape, plan.forward.dtype)
        caches[name] = OutputCache(values, num_nodes, enabled=enabled)
    return caches


def _is_light(steps: Sequence[Step]) -> bool:
    """Return whether a change is sure to be quick to try out, even if it touches a hub.

    A removal never counts as light, because it has to look through a node's edges. Nor does a step
    with keys, because the index of keys may have to be built first.
    """
    if not all(step.kind in _LIGHT_KINDS and step.keys is None for step in steps):
        return False
    return sum(_IDS_A_STEP + step.size for step in steps) <= _MAX_LIGHT_IDS
