"""The executor takes fresh outputs from the output cache, and has the plan compute the others."""

import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from gnnserve.device import is_out_of_memory, require_working
from gnnserve.engine.output_cache import Lookup, OutputCache
from gnnserve.errors import TooLargeError
from gnnserve.graph.kernels import Array, Indices, brief_kernel, compiled_for, relabel
from gnnserve.graph.overlay import alive
from gnnserve.graph.view import GraphView
from gnnserve.halving import is_any_error, run_in_halves
from gnnserve.metrics import Metrics, Timings
from gnnserve.model.divergence import Diverged, OtherProgram, UnexpectedLayer
from gnnserve.plans.forward import HostOutputs
from gnnserve.plans.plan import BATCH_EDGES, LocalPlan, Plan
from gnnserve.plans.safer import compute_plainly, safer_plan
from gnnserve.sampling.subgraph import Targets, halves

log = logging.getLogger("gnnserve")

T = TypeVar("T")

_MAX_BATCH_NODES = 8192

# A pass of the model has a fixed cost, however few targets it has. That cost is about this share of
# the time that a full batch takes.
_SMALLEST_PASS = 1 / 32


class RowTooLargeError(TooLargeError):
    """Memory has run out for a single target, so no smaller batch can help."""

    def __init__(self, targets: Targets, cause: BaseException) -> None:
        super().__init__(str(cause) if isinstance(cause, TooLargeError) else "memory ran out")
        self.node_type, rows = next(iter(targets.items()))
        self.row = int(rows[0])


class Executor:
    """An `Executor` gets one model's outputs, from its output caches or from its plan.

    Only the engine thread may call `get`, `refresh`, `on_safe_plan` and `move_to`.

    Attributes:
        on_new_plan: This is called on the engine thread once a safer plan has taken over.
    """

    def __init__(
        self, plan: Plan, caches: dict[str, OutputCache], metrics: Metrics, max_queue_nodes: int
    ) -> None:
        self.plan = plan
        self._caches = caches
        self._metrics = metrics
        self._max_queue_nodes = max_queue_nodes
        self.on_new_plan: Callable[[], None] = lambda: None

    def look_up(self, view: GraphView, node_type: str, rows: Indices) -> Lookup:
        """Copy the cached outputs that are valid for a view. Row -1 stands for an unknown id."""
        if view.is_current:
            return self._caches[node_type].read(rows)
        return self._caches[node_type].read(rows, self._may_differ(view, node_type, rows))

    def is_fresh(self, view: GraphView, node_type: str, rows: Indices) -> Array:
        """Return whether each row has a cached output that is valid for a view."""
        is_fresh = self._caches[node_type].is_fresh(rows)
        if not view.is_current:
            is_fresh &= ~self._may_differ(view, node_type, rows)
        return is_fresh

    def are_all_fresh(self, view: GraphView, node_type: str, rows: Indices) -> bool:
        """Return whether all of some distinct and sorted rows are fresh."""
        if view.is_current:
            return self._caches[node_type].are_all_fresh(rows)
        return bool(self.is_fresh(view, node_type, rows).all())

    def sizes(self, view: GraphView, node_type: str, rows: Indices) -> Array:
        """Estimate the work of computing each row, as a share of one batch.

        For example, a row of size 0.1 fills a tenth of a batch.
        """
        # A what-if is a read that assumes a change. Its cost is estimated on the graph without that
        # change, because the changed edges are not indexed yet. Indexing them here would hold up
        # the event loop if they belong to a hub.
        graph = (view.parent or view).structure
        plan = self.plan
        least_size = 1 / (_MAX_BATCH_NODES if plan.divisible else self._max_queue_nodes)
        sizes = _shares(plan.costs(graph, node_type, rows), float(plan.batch_edges), least_size)
        # A what-if cannot share a pass of the model with other calls, so it bears the whole fixed
        # cost of a pass. Its rows' sizes are raised until they add up to at least that cost. The
        # cost is `_SMALLEST_PASS` of a batch, or a full batch if the plan runs on the whole graph.
        if view.parent:
            own_pass = _SMALLEST_PASS if plan.divisible else 1
            sizes = np.maximum(sizes, own_pass / len(rows))
        return sizes

    def get(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        """Return the targets' outputs.

        This raises RowTooLargeError if one target does not fit in memory. The model's own errors
        pass through.
        """
        lookups = {name: self.look_up(view, name, rows) for name, rows in targets.items()}
        stale = {
            name: targets[name][lookup.stale]
            for name, lookup in lookups.items()
            if len(lookup.stale)
        }
        if stale:
            for name, values in self._compute_in_parts(view, stale, timings).items():
                lookups[name].outputs[lookups[name].stale] = values
            self._metrics.batch_nodes.observe(sum(map(len, stale.values())))
        return {name: lookup.outputs for name, lookup in lookups.items()}

    def refresh(self, view: GraphView, timings: Timings) -> bool:
        """Recompute a few of the rows that changes have made stale. Return False if there are none.

        If the model fails on a row, this raises the model's error, and later calls pass over that
        row. A caller may therefore go on until it gets False.
        """
        has_found_some = False
        try:
            self.plan.forward.check_values(view)
            has_found_some = self.plan.refresh(view, timings)
        except Diverged as error:
            self.move_to(_plan_after(error, self.plan, view))
        # Outputs get a slice even if the plan has stale rows left, as it may never be without any.
        for name, cache in self._caches.items():
            rows = self.plan.next_slice(view, name, name, cache.is_due.array, True)
            if len(rows):
                self._refresh_rows(view, {name: rows}, timings)
                has_found_some = True
        return has_found_some

    def on_safe_plan(self, view: GraphView, compute: Callable[[Plan], T]) -> T:
        """Run the plan, or a safer one if the model makes calls that the plan cannot follow."""
        plan = self.plan
        while True:
            try:
                plan.forward.check_values(view)
                return compute(plan)
            except Diverged as error:
                plan = _plan_after(error, plan, view)
                # A what-if's change is never stored, so it must not slow other callers down.
                if not view.parent:
                    self.move_to(plan)

    def move_to(self, plan: Plan) -> None:
        """Replace the plan with a safer one, and distrust every output that has been cached."""
        log.error("The server moves to plan %s, because %s", plan.name, plan.reason)
        for cache in self._caches.values():
            cache.mark_all_stale()
        self.plan = plan
        self.on_new_plan()

    def _refresh_rows(self, view: GraphView, targets: Targets, timings: Timings) -> None:
        for part, outcome in self._in_halves(view, targets, timings, is_any_error):
            if not isinstance(outcome, Exception):
                continue
            failed = part if self.plan.divisible else self._every_cached_row(view)
            for name, rows in failed.items():
                self._caches[name].forget(rows)
            # Running out of memory is reported only to a caller who asks for that row.
            if not is_out_of_memory(outcome):
                raise outcome

    def _in_halves(
        self,
        view: GraphView,
        targets: Targets,
        timings: Timings,
        is_retried: Callable[[Exception], bool],
    ) -> Iterator[tuple[Targets, HostOutputs | Exception]]:
        """Compute some targets, and yield each part with its outputs or its error.

        A part that fails is split in two and tried again, if `is_retried` accepts the error. That
        is done only under a divisible plan, in which fewer targets need less memory.
        """
        return run_in_halves(
            lambda part: self._compute(view, part, timings),
            targets,
            self.plan.forward.device,
            halves,
            lambda error: self.plan.divisible and is_retried(error),
        )

    def _compute_in_parts(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        """Compute some targets, in smaller parts if memory runs out."""
        done = []
        for part, outcome in self._in_halves(view, targets, timings, is_out_of_memory):
            if not isinstance(outcome, Exception):
                done.append(outcome)
            elif is_out_of_memory(outcome):
                raise RowTooLargeError(part, outcome)
            else:
                raise outcome
        if len(done) == 1:
            return done[0]
        return {
            name: np.concatenate([outputs[name] for outputs in done if name in outputs])
            for name in targets
        }

    def _compute(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        """Run the plan once, and put its outputs in the cache."""
        if self.plan.divisible or not view.is_current:
            outputs = self._compute_or_fall_back(view, targets, timings)
            self._publish(view, targets, outputs)
            return outputs
        # This plan runs on the whole graph, so it computes every node's output in any case. All the
        # outputs are therefore cached, and not only those of the targets.
        computed = targets | self._every_cached_row(view)
        outputs = self.plan.compute(view, computed, timings)
        self._publish(view, computed, outputs)
        return {
            name: outputs[name][relabel(computed[name], rows, False)[0]]
            for name, rows in targets.items()
        }

    def _compute_or_fall_back(
        self, view: GraphView, targets: Targets, timings: Timings
    ) -> HostOutputs:
        def compute(plan: Plan) -> HostOutputs:
            try:
                return plan.compute(view, targets, timings)
            except Diverged:
                raise
            except Exception as error:
                if outputs := _second_try(plan, view, targets, error):
                    return outputs
                raise

        return self.on_safe_plan(view, compute)

    def _publish(self, view: GraphView, targets: Targets, outputs: HostOutputs) -> None:
        """Cache those outputs that are valid for the current view.

        Outputs from an older version are cached only if no later change has affected them. A
        what-if's outputs are never cached, because its change is not stored.
        """
        if view.parent:
            return
        for name, rows in targets.items():
            values = outputs[name]
            if not view.is_current:
                still_holds = ~self.plan.differs(view, name, rows)
                rows = rows[still_holds]
                values = values[still_holds]
            self._caches[name].write(rows, values)

    def _every_cached_row(self, view: GraphView) -> Targets:
        nodes = view.structure.nodes
        return {name: alive(nodes[name]) for name, cache in self._caches.items() if cache.enabled}

    def _may_differ(self, view: GraphView, node_type: str, rows: Indices) -> Array:
        """Return a mask of the rows whose cached outputs may be wrong for a view."""
        if self.plan.knows_differences_of(view):
            return self.plan.differs(view, node_type, rows)
        return np.ones(len(rows), np.bool_)


def _second_try(
    plan: Plan, view: GraphView, targets: Targets, error: Exception
) -> HostOutputs | None:
    """Return the outputs of the plain model, for a batch on which the optimised model has failed.

    The error may have come from a row that the optimisations left unset, and that the model then
    checked. Return None if there can be no second try, or if that fails too.
    """
    if not isinstance(plan, LocalPlan) or plan.exactness == "sampled" or is_out_of_memory(error):
        return None
    require_working(plan.forward.device)
    try:
        return compute_plainly(plan, view, targets, plan.receptive_field, BATCH_EDGES)
    except Exception:
        return None


def _plan_after(error: Diverged, plan: Plan, view: GraphView) -> Plan:
    """Return the plan to use once a run has diverged from the trace under `plan`."""
    reason = "the layers that the model calls depend on the data"
    if isinstance(error, OtherProgram):
        reason = f"the operations that the model runs depend on the graph-level value {error}"
    is_field_right = not isinstance(error, UnexpectedLayer | OtherProgram)
    return safer_plan(plan, view.structure, reason, is_field_right=is_field_right)


@compiled_for("i8[::1], f8, f8", "f4[::1], f8, f8", "f8[::1], f8, f8")
@brief_kernel
def _shares(costs: Array, batch_edges: float, least: float) -> Array:
    shares: Array = np.maximum(costs.astype(np.float64) / batch_edges, least)
    return shares
