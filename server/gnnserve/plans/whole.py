"""The `whole` plan: run the model on the whole graph. It is exact for any model."""

import math

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.sampler import Reach
from gnnserve.graph.store import Graph
from gnnserve.graph.subgraph import whole
from gnnserve.metrics import Tally
from gnnserve.plans.plan import Forward, Plan


class WholePlan(Plan):
    name = "whole"
    divisible = False
    batch_edges = math.inf

    def __init__(self, forward: Forward, graph: Graph, reach: Reach | None, reason: str) -> None:
        super().__init__(forward, reach, reason)
        self._graph = graph

    def costs(self, rows: Indices) -> Array:
        return np.zeros(len(rows))

    def compute(self, rows: Indices, tally: Tally) -> Array:
        subgraph = whole(self._graph)
        tally.lap("sample")
        return self.forward(subgraph, tally)[rows]

    def warm_up(self, answers: Array | None, tally: Tally) -> bool:
        outputs = self.forward(whole(self._graph), tally)
        if answers is not None:
            answers[...] = outputs
        return answers is not None
