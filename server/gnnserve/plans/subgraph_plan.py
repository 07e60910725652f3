"""The `subgraph` plan: run the model on the targets' neighbourhood."""

import math
from collections.abc import Sequence

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import Edit
from gnnserve.metrics import Timings
from gnnserve.plans.plan import BATCH_EDGES, Answers, Forward, LocalPlan
from gnnserve.sampling.affected import affected_nodes
from gnnserve.sampling.loader import CachedLoader
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import Targets

_MIN_BATCH_NODES = 32  # of average cost: a deep model's targets share most of their edges


class SubgraphPlan(LocalPlan):
    name = "subgraph"
    eager = False

    def __init__(
        self, forward: Forward, loader: CachedLoader, receptive_field: ReceptiveField, reason: str
    ) -> None:
        super().__init__(forward, loader, receptive_field, reason)
        graph = loader.sampler.graph
        average = max(
            float(self.costs(name, np.arange(graph.nodes[name].count)).mean())
            for name in forward.node_types
        )
        self.batch_edges = max(BATCH_EDGES, _MIN_BATCH_NODES * average)
        if self.batch_edges >= graph.num_edges and not loader.sampler.sampling:
            self.batch_edges = math.inf  # no exact subgraph is larger than the graph

    def costs(self, node_type: str, rows: Indices) -> Array:
        return self._loader.sampler.costs(node_type, rows)

    def compute(self, targets: Targets, timings: Timings) -> Answers:
        loaded = self._loader.load(targets, self.forward.max_edges, timings)
        timings.lap("sample")
        return loaded.as_asked(self.forward(loaded.subgraph, timings))

    def warm_up(self, answers: Answers, timings: Timings) -> bool:
        self._exercise()
        return False

    def mark_stale(self, edits: Sequence[Edit]) -> Targets:
        return {
            name: each.n_id
            for name, each in affected_nodes(self.graph, self.receptive_field, edits).items()
        }
