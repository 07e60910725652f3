"""The `subgraph` plan: run the model on the targets' neighbourhood."""

import math

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.loader import CachedLoader
from gnnserve.graph.store import NODE
from gnnserve.metrics import Tally
from gnnserve.plans.plan import BATCH_EDGES, Forward, Plan

_MIN_BATCH_NODES = 32  # of average cost: a deep model's targets share most of their edges


class SubgraphPlan(Plan):
    name = "subgraph"
    divisible = True

    def __init__(self, forward: Forward, loader: CachedLoader, reason: str) -> None:
        super().__init__(forward, loader.sampler.reach, reason)
        self._loader = loader
        graph = loader.sampler.graph
        average = float(self.costs(np.arange(graph.num_nodes)).mean())
        self.batch_edges = max(BATCH_EDGES, _MIN_BATCH_NODES * average)
        if self.batch_edges >= graph.num_edges and not loader.sampler.sampling:
            self.batch_edges = math.inf  # no exact subgraph is larger than the graph

    @property
    def cache_bytes(self) -> int:
        return self._loader.nbytes

    def costs(self, rows: Indices) -> Array:
        return self._loader.sampler.costs(NODE, rows)

    def compute(self, rows: Indices, tally: Tally) -> Array:
        subgraph, order = self._loader.load(NODE, rows, self.forward.max_edges, tally)
        tally.lap("sample")
        outputs = self.forward(subgraph, tally)
        return outputs[order.argsort()]

    def warm_up(self, answers: Array | None, tally: Tally) -> bool:
        self._exercise(self._loader)
        return False
