"""The `whole` plan: run the model on the whole graph. It is exact for any model."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import Edit, Overlay, alive
from gnnserve.graph.store import EdgeType
from gnnserve.metrics import Timings
from gnnserve.plans.plan import Answers, Forward, Plan
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import Targets, whole


class WholePlan(Plan):
    name = "whole"
    divisible = False
    eager = True
    batch_edges = math.inf

    def __init__(
        self,
        forward: Forward,
        graph: Overlay,
        receptive_field: ReceptiveField | None,
        reason: str,
        by_target: Collection[EdgeType],
    ) -> None:
        """The edges of the types `by_target` were packed sorted, as a model may need them."""
        super().__init__(forward, graph, receptive_field, reason)
        self._by_target = by_target

    def costs(self, node_type: str, rows: Indices) -> Array:
        return np.zeros(len(rows))

    def compute(self, targets: Targets, timings: Timings) -> Answers:
        subgraph = whole(self.graph, by_target=self._by_target)
        timings.lap("sample")
        outputs = self.forward(subgraph, timings)
        return {
            name: outputs[name][subgraph.nodes[name].n_id.searchsorted(rows)]
            for name, rows in targets.items()
        }

    def warm_up(self, answers: Answers, timings: Timings) -> bool:
        outputs = self.forward(whole(self.graph, by_target=self._by_target), timings)
        for name, table in answers.items():
            table[...] = outputs[name]
        return True

    def mark_stale(self, edits: Sequence[Edit]) -> Targets:
        return {name: alive(nodes) for name, nodes in self.graph.nodes.items()}
