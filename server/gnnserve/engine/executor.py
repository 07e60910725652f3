"""Gets answers on the engine thread: from the tables where they are fresh, and else by the plan."""

from contextlib import suppress

import numpy as np

from gnnserve.device import is_out_of_memory
from gnnserve.engine.output_cache import AnswerTable, AssumedTable
from gnnserve.errors import TooLargeError
from gnnserve.graph.kernels import Array, Indices, brief_kernel, compiled_for, relabel
from gnnserve.graph.overlay import Overlay, alive
from gnnserve.metrics import Metrics, Timings
from gnnserve.plans.plan import Answers, Plan
from gnnserve.sampling.subgraph import Targets, halves
from gnnserve.variants import variant

_BATCH_NODES = 8192
_PASS_SIZE = 1 / 32  # of a batch: about what the smallest pass costs


class RowTooLargeError(TooLargeError):
    def __init__(self, targets: Targets, cause: BaseException) -> None:
        super().__init__(str(cause) if isinstance(cause, TooLargeError) else "memory ran out")
        self.node_type, rows = next(iter(targets.items()))
        self.row = int(rows[0])


class Answerer:
    def __init__(
        self, plan: Plan, tables: dict[str, AnswerTable], metrics: Metrics, max_queue_nodes: int
    ) -> None:
        self.plan, self.tables, self._metrics = plan, tables, metrics
        self._batch_edges = float(plan.batch_edges)
        self._least_size = 1 / (_BATCH_NODES if plan.divisible else max_queue_nodes)
        self._own_pass = 0.0  # the least that a call takes, if it shares its pass with no other

    def sizes(self, node_type: str, rows: Indices) -> Array:
        """The share of a batch that computing each row takes. Any thread may ask."""
        sizes = _shares(self.plan.costs(node_type, rows), self._batch_edges, self._least_size)
        if self._own_pass:
            sizes = np.maximum(sizes, self._own_pass / len(rows))
        return sizes

    def get(self, targets: Targets, timings: Timings) -> Answers:
        """Raises RowTooLargeError, or as the model does."""
        found = {name: self.tables[name].read(rows) for name, rows in targets.items()}
        stale = {name: targets[name][each.stale] for name, each in found.items() if len(each.stale)}
        if stale:
            for name, values in self._compute(stale, timings).items():
                found[name].outputs[found[name].stale] = values
            self._metrics.batch_nodes.observe(sum(map(len, stale.values())))
        return {name: each.outputs for name, each in found.items()}

    def refresh(self, timings: Timings) -> bool:
        """Compute a slice of what changes have left stale. Returns False if there was none."""
        if self.plan.refresh(timings):
            return True
        for name, table in self.tables.items():
            if len(rows := self.plan.first_slice(name, table.due.array, True)):
                table.forget(rows)  # so that a row which fails is not tried for ever
                with suppress(RowTooLargeError):  # as its own caller will be told
                    self._compute({name: rows}, timings)
                return True
        return False

    def assuming(self, draft: Overlay, *, few: bool) -> "Answerer":
        """One that answers for a draft of the graph, and writes to nothing that is shared.

        For a `few` targets, computing them all is quicker than finding which are affected.
        """
        plan = self.plan.briefly_assuming(draft) if few else self.plan.assuming(draft)
        stale = {} if few else plan.mark_stale(draft.edits)
        tables = {name: AssumedTable(each, stale.get(name)) for name, each in self.tables.items()}
        return variant(
            self, plan=plan, tables=tables, _own_pass=_PASS_SIZE if plan.divisible else 1
        )

    def _compute(self, targets: Targets, timings: Timings) -> Answers:
        """Compute rows and publish them, in halves if memory is short."""
        plan, computed = self.plan, targets
        if not plan.divisible:  # so the other rows come at no cost
            kept = (name for name, table in self.tables.items() if table.enabled)
            computed = targets | {name: alive(plan.graph.nodes[name]) for name in kept}
        try:
            answers = plan.compute(computed, timings)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(parts := halves(targets)) == 1 or not self.plan.divisible:
                raise RowTooLargeError(targets, error) from None
        else:
            for name, values in answers.items():
                self.tables[name].write(computed[name], values)
            if computed is targets:
                return answers
            return {k: answers[k][relabel(computed[k], v, False)[0]] for k, v in targets.items()}
        # Out here, the failed attempt's tensors have been freed with its traceback.
        done = [self._compute(part, timings) for part in parts]
        return {name: np.concatenate([a[name] for a in done if name in a]) for name in targets}


@compiled_for("i8[::1], f8, f8", "f4[::1], f8, f8", "f8[::1], f8, f8")
@brief_kernel
def _shares(costs: Array, batch_edges: float, least: float) -> Array:
    shares: Array = np.maximum(costs.astype(np.float64) / batch_edges, least)
    return shares
