"""The `subgraph` plan runs the whole model on the targets' neighbourhood."""

import math

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import AnyGraph
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.plans.forward import Forward, HostOutputs
from gnnserve.plans.plan import BATCH_EDGES, Grounds, LocalPlan
from gnnserve.sampling.sampler import Sampler
from gnnserve.sampling.subgraph import Targets

# A batch's budget of edges is raised, if need be, to fit this many average targets. With a deep
# model, one target's subgraph could otherwise use up the budget. Such large subgraphs share most of
# their edges, so computing many targets together costs little more than computing one.
_MIN_BATCH_NODES = 32


class SubgraphPlan(LocalPlan):
    name = "subgraph"
    eager = False

    def __init__(self, forward: Forward, sampler: Sampler, grounds: Grounds) -> None:
        super().__init__(forward, sampler, sampler.receptive_field, grounds)
        base = sampler.graph
        average_cost = max(
            float(self.costs(base, name, np.arange(base.nodes[name].count)).mean())
            for name in forward.node_types
        )
        self.batch_edges = max(BATCH_EDGES, _MIN_BATCH_NODES * average_cost)
        if self.batch_edges >= base.num_edges and not sampler.sampling:
            # Without neighbour sampling, a subgraph never has more edges than the whole graph. The
            # whole graph fits in one batch here, so batches need no limit.
            self.batch_edges = math.inf

    def costs(self, graph: AnyGraph, node_type: str, rows: Indices) -> Array:
        return self._sampler(graph).costs(node_type, rows)

    def compute(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        subgraph = self._sampler(view.structure).extract(targets, self.forward.max_edges)
        timings.lap("sample")
        outputs = self.forward.run(view, subgraph, timings)
        return {name: outputs[name] for name in targets}

    def warm_up(self, view: GraphView, outputs: HostOutputs, timings: Timings) -> None:
        self._exercise(view)
