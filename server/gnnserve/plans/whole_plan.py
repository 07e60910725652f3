"""The `whole` plan runs the model on the whole graph. It is exact for any model."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gnnserve.device import is_out_of_memory, require_working
from gnnserve.errors import summary
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import AnyGraph, Edit, alive
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.model.heads import Head
from gnnserve.plans.edge_outputs import EdgeRows
from gnnserve.plans.forward import Forward, HostOutputs
from gnnserve.plans.plan import Grounds, Plan, may_have_bad_rows
from gnnserve.sampling.affected import Affected, every_node
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import Targets, whole

log = logging.getLogger("gnnserve")


class WholePlan(Plan):
    name = "whole"
    divisible = False
    eager = True
    batch_edges = math.inf

    def __init__(
        self, forward: Forward, receptive_field: ReceptiveField | None, reason: str
    ) -> None:
        forward = replace(forward, trimmed=forward.trimmed.for_whole_graph(), program_guard=None)
        super().__init__(forward, receptive_field, Grounds("proven", reason, "the plan is whole"))
        # These are the outputs of the current view's edges, until an edit makes them stale.
        self._current_edge_rows: EdgeRows | None = None

    def costs(self, graph: AnyGraph, node_type: str, rows: Indices) -> Array:
        return np.zeros(len(rows))

    def compute(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        if view.is_current:
            rows, outputs = self._run(view, timings)
        else:
            # This view is a what-if or an older version, so its outputs cannot go in the output
            # cache. They are kept with the view, so that a read that asks for outputs several
            # times, such as a ranking, needs only one pass over the graph.
            key = self, "pass"
            if key not in view.scratch:
                view.scratch[key] = self._run(view, timings)
            rows, outputs = view.scratch[key]
        return {
            name: outputs[name][rows[name].searchsorted(wanted)] for name, wanted in targets.items()
        }

    def warm_up(self, view: GraphView, outputs: HostOutputs, timings: Timings) -> Targets:
        try:
            _, computed = self._run(view, timings)
        except Exception as error:
            require_working(self.forward.device)
            if is_out_of_memory(error) or not may_have_bad_rows(view):
                raise
            log.warning("The model fails on the graph, until a change mends it: %s", summary(error))
            return {name: alive(view.structure.nodes[name]) for name in outputs}
        for name, values in outputs.items():
            values[...] = computed[name]
        return {}

    def affected_by(self, graph: AnyGraph, edits: Sequence[Edit]) -> Affected:
        return every_node(graph)

    def on_edits(self, view: GraphView, edits: Sequence[Edit], affected: Affected) -> None:
        self._current_edge_rows = None

    def on_rebase(self, view: GraphView) -> None:
        self._current_edge_rows = None

    def _edge_rows(
        self, view: GraphView, head: Head, edge_ids: Indices, timings: Timings
    ) -> EdgeRows:
        if view.is_current and self._current_edge_rows:
            return self._current_edge_rows
        by_target = self.forward.sorted_by_target
        subgraph = whole(view.structure, by_target=by_target, keeps_edge_ids=True)
        timings.lap("sample")
        rows = self.forward.run_on_edges(view, subgraph, timings)
        if view.is_current:
            self._current_edge_rows = rows
        return rows

    def _run(self, view: GraphView, timings: Timings) -> tuple[Targets, HostOutputs]:
        """Return the rows of every node, and their outputs."""
        subgraph = whole(view.structure, by_target=self.forward.sorted_by_target)
        timings.lap("sample")
        rows = {name: block.n_id for name, block in subgraph.nodes.items()}
        return rows, self.forward.run(view, subgraph, timings)
