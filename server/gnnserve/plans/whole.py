"""The `whole` plan: run the model on the whole graph. It is exact for any model."""

import math

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.sampler import Reach
from gnnserve.graph.store import Graph
from gnnserve.graph.subgraph import Targets, whole
from gnnserve.metrics import Tally
from gnnserve.plans.plan import Answers, Forward, Plan


class WholePlan(Plan):
    name = "whole"
    divisible = False
    batch_edges = math.inf

    def __init__(self, forward: Forward, graph: Graph, reach: Reach | None, reason: str) -> None:
        super().__init__(forward, reach, reason)
        self._graph = graph

    def costs(self, node_type: str, rows: Indices) -> Array:
        return np.zeros(len(rows))

    def compute(self, targets: Targets, tally: Tally) -> Answers:
        subgraph = whole(self._graph)
        tally.lap("sample")
        outputs = self.forward(subgraph, tally)
        return {name: outputs[name][rows] for name, rows in targets.items()}

    def warm_up(self, answers: Answers, tally: Tally) -> bool:
        outputs = self.forward(whole(self._graph), tally)
        for name, table in answers.items():
            table[...] = outputs[name]
        return True
