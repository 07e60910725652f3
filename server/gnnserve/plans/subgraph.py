"""The `subgraph` plan: run the model on the targets' neighbourhood."""

import math

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.loader import CachedLoader
from gnnserve.graph.subgraph import Targets
from gnnserve.metrics import Tally
from gnnserve.plans.plan import BATCH_EDGES, Answers, Forward, Plan

_MIN_BATCH_NODES = 32  # of average cost: a deep model's targets share most of their edges


class SubgraphPlan(Plan):
    name = "subgraph"
    divisible = True

    def __init__(self, forward: Forward, loader: CachedLoader, reason: str) -> None:
        super().__init__(forward, loader.sampler.reach, reason)
        self._loader = loader
        graph = loader.sampler.graph
        average = max(
            float(self.costs(name, np.arange(graph.nodes[name].count)).mean())
            for name in forward.node_types
        )
        self.batch_edges = max(BATCH_EDGES, _MIN_BATCH_NODES * average)
        if self.batch_edges >= graph.num_edges and not loader.sampler.sampling:
            self.batch_edges = math.inf  # no exact subgraph is larger than the graph

    @property
    def cache_bytes(self) -> int:
        return self._loader.nbytes

    def costs(self, node_type: str, rows: Indices) -> Array:
        return self._loader.sampler.costs(node_type, rows)

    def compute(self, targets: Targets, tally: Tally) -> Answers:
        loaded = self._loader.load(targets, self.forward.max_edges, tally)
        tally.lap("sample")
        return loaded.as_asked(self.forward(loaded.subgraph, tally))

    def warm_up(self, answers: Answers, tally: Tally) -> bool:
        self._exercise(self._loader)
        return False
