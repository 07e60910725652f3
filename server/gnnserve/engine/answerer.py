"""Gets answers on the engine thread: from the tables where they are fresh, and else by the plan."""

import numpy as np

from gnnserve.device import is_out_of_memory
from gnnserve.engine.table import AnswerTable
from gnnserve.errors import TooLargeError
from gnnserve.graph.kernels import Array, Indices, brief_kernel
from gnnserve.graph.subgraph import Targets, halves
from gnnserve.metrics import Metrics, Tally
from gnnserve.plans.plan import Answers, Plan

_BATCH_NODES = 8192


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

    def sizes(self, node_type: str, rows: Indices) -> Array:
        """The share of a batch that computing each row takes. Any thread may ask."""
        return _shares(self.plan.costs(node_type, rows), self._batch_edges, self._least_size)

    def get(self, targets: Targets, tally: Tally) -> Answers:
        """Raises RowTooLargeError, or as the model does."""
        found = {name: self.tables[name].read(rows) for name, rows in targets.items()}
        stale = {name: targets[name][each.stale] for name, each in found.items() if len(each.stale)}
        if stale:
            for name, values in self._compute(stale, tally).items():
                found[name].outputs[found[name].stale] = values
            self._metrics.batch_nodes.observe(sum(map(len, stale.values())))
        return {name: each.outputs for name, each in found.items()}

    def _compute(self, targets: Targets, tally: Tally) -> Answers:
        """Compute rows and publish them, in halves if memory is short."""
        try:
            answers = self.plan.compute(targets, tally)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(parts := halves(targets)) == 1 or not self.plan.divisible:
                raise RowTooLargeError(targets, error) from None
        else:
            for name, values in answers.items():
                self.tables[name].write(targets[name], values)
            return answers
        # Out here, the failed attempt's tensors have been freed with its traceback.
        done = [self._compute(part, tally) for part in parts]
        return {name: np.concatenate([a[name] for a in done if name in a]) for name in targets}


@brief_kernel
def _shares(costs: Array, batch_edges: float, least: float) -> Array:
    shares: Array = np.maximum(costs.astype(np.float64) / batch_edges, least)
    return shares
