"""The `subgraph` plan: run the model on the targets' neighbourhood."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from gnnserve.errors import TooLargeError
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.loader import CachedLoader
from gnnserve.graph.store import NODE
from gnnserve.graph.subgraph import join
from gnnserve.metrics import Tally
from gnnserve.plans.plan import Forward, Plan

# Past this, a batch gains little from being larger and only keeps other calls waiting.
_BATCH_EDGES = 1 << 17
_MIN_BATCH_NODES = 32  # of average cost: a deep model's targets share most of their edges


class SubgraphPlan(Plan):
    name = "subgraph"
    divisible = True

    def __init__(self, forward: Forward, loader: CachedLoader, reason: str) -> None:
        super().__init__(forward, loader.sampler.reach, reason)
        self._loader = loader
        self._max_edges = forward.memory_bytes / forward.footprint.edge_bytes
        graph = loader.sampler.graph
        self._num_nodes = graph.nodes[NODE].count
        average = float(self.costs(np.arange(self._num_nodes)).mean())
        self.batch_edges = max(_BATCH_EDGES, _MIN_BATCH_NODES * average)
        if self.batch_edges >= graph.num_edges and not loader.sampler.sampling:
            self.batch_edges = math.inf  # no exact subgraph is larger than the graph

    @property
    def cache_bytes(self) -> int:
        return self._loader.nbytes

    def costs(self, rows: Indices) -> Array:
        return self._loader.sampler.costs(NODE, rows)

    def compute(self, rows: Indices, tally: Tally) -> Array:
        subgraph, order, hits = self._loader.load(NODE, rows, self._max_edges)
        tally.lap("sample")
        if self._loader.capacity_bytes:
            tally.lookups["subgraph"] = hits, len(rows) - hits
        outputs = self.forward(subgraph, tally)
        return outputs[order.argsort()]

    def warm_up(self, publish: Callable[[Indices, Array], None]) -> None:
        rows = np.unique(np.random.default_rng(0).integers(self._num_nodes, size=_MIN_BATCH_NODES))
        cheap = rows[self.costs(rows).argsort()][: len(rows) // 2 + 1]
        for count in (1, 2, len(cheap)):  # rows that come again pass through the cache
            with suppress(TooLargeError):  # that is an answer to one call, not a reason to stop
                self.compute(cheap[:count], Tally())
        join([self._loader.sampler.extract(NODE, rows[:0])] * 2)  # in case none was small enough
        self._loader.clear()
