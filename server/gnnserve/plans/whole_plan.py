"""The `whole` plan runs the model on the whole graph. It is exact for any model."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import AnyGraph, Edit, alive
from gnnserve.graph.store import EdgeType
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.plans.forward import Forward, HostOutputs
from gnnserve.plans.plan import Plan
from gnnserve.sampling.affected import Affected
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import NodeBlock, Targets, whole


class WholePlan(Plan):
    name = "whole"
    divisible = False
    eager = True
    batch_edges = math.inf

    def __init__(
        self,
        forward: Forward,
        receptive_field: ReceptiveField | None,
        reason: str,
        sorted_by_target: Collection[EdgeType],
    ) -> None:
        """Keep the edges of the types `sorted_by_target` sorted, as the model may rely on that."""
        super().__init__(forward, receptive_field, reason)
        self._sorted_by_target = sorted_by_target

    def costs(self, graph: AnyGraph, node_type: str, rows: Indices) -> Array:
        return np.zeros(len(rows))

    def compute(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        subgraph = whole(view.structure, by_target=self._sorted_by_target)
        timings.lap("sample")
        outputs = self.forward.run(view.features, subgraph, timings)
        return {
            name: outputs[name][subgraph.nodes[name].n_id.searchsorted(rows)]
            for name, rows in targets.items()
        }

    def warm_up(self, view: GraphView, outputs: HostOutputs, timings: Timings) -> Targets:
        subgraph = whole(view.structure, by_target=self._sorted_by_target)
        computed = self.forward.run(view.features, subgraph, timings)
        for name, values in outputs.items():
            values[...] = computed[name]
        return {}

    def affected_by(self, graph: AnyGraph, edits: Sequence[Edit]) -> Affected:
        everyone = {name: alive(nodes) for name, nodes in graph.nodes.items()}
        return {name: NodeBlock(rows, [len(rows)]) for name, rows in everyone.items()}
