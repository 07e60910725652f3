"""This module runs the model once on a subgraph, within the memory that one pass may use."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Array
from gnnserve.graph.selection import ModelInputs
from gnnserve.graph.store import EdgeType
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.model.accuracy import Outputs
from gnnserve.model.divergence import Diverged, refusing_unused_layers
from gnnserve.model.optimisations import Optimisations, TrimmedModel
from gnnserve.plans.edge_outputs import EdgeField, EdgeRows
from gnnserve.plans.footprint import Footprint
from gnnserve.plans.placement import Placement
from gnnserve.sampling.affected import ValueDepths
from gnnserve.sampling.batch import gather
from gnnserve.sampling.subgraph import Subgraph

HostOutputs: TypeAlias = dict[str, Array]  # These are outputs in NumPy arrays, by node type.


@dataclass(frozen=True)
class Forward:
    """A `Forward` runs the model on its device, and knows how much memory a pass needs.

    Attributes:
        inputs: This picks the model's own features from a view.
        dtype: This is the type of the outputs that callers get.
        node_types: These are the node types that the model gives outputs for.
        plain_footprint: This is the memory that a pass needs without any optimisation.
        sorted_by_target: The model may rely on the edges of these types being sorted by target.
        value_depths: This says which results depend on each graph-level value.
        program_guard: This function takes a view's graph-level values, and raises OtherProgram if
            what is known about the model does not hold for them.
        edge_field: A local plan computes the outputs of edges on this field.
    """

    trimmed: TrimmedModel
    footprint: Footprint
    placement: Placement
    inputs: ModelInputs
    dtype: torch.dtype
    node_types: list[str]
    plain_footprint: Footprint
    sorted_by_target: list[EdgeType]
    value_depths: ValueDepths = field(default_factory=dict)
    program_guard: Callable[[dict[str, Any]], None] | None = None
    edge_field: EdgeField | None = None

    @property
    def device(self) -> torch.device:
        return self.placement.device

    @property
    def memory_bytes(self) -> int:
        """Return the most memory that one pass may use."""
        return self.placement.batch_bytes

    @property
    def max_edges(self) -> float:
        return self.memory_bytes / self.footprint.edge_bytes

    def check_values(self, view: GraphView) -> None:
        """Raise OtherProgram if the graph-level values make the model run other operations."""
        if self.program_guard:
            self.program_guard(self.inputs.features_of(view).constants)

    def without_optimisations(self) -> "Forward":
        plain = self.trimmed.using(Optimisations())
        return replace(self, trimmed=plain, footprint=self.plain_footprint)

    def run(self, view: GraphView, subgraph: Subgraph, timings: Timings) -> HostOutputs:
        """Return the targets' outputs.

        Raises:
            TooLargeError: The pass would need too much memory, so the model was not run.
            UnexpectedLayer: The model has called a layer that may look beyond the subgraph.
        """
        features = self.inputs.features_of(view)
        try:
            return self._run(features, subgraph, timings)
        except Diverged:
            return self.without_optimisations()._run(features, subgraph, timings)

    def run_on_edges(self, view: GraphView, subgraph: Subgraph, timings: Timings) -> EdgeRows:
        """Return the outputs of a subgraph's edges. Raise TooLargeError as `run` does."""
        self.plain_footprint.require(subgraph.num_nodes, subgraph.num_edges, self.memory_bytes)
        with refusing_unused_layers(self.trimmed.trace):
            rows = EdgeRows.on(self.trimmed.model, self.inputs.features_of(view), subgraph)
        timings.lap("forward")
        return rows

    def to_host(self, outputs: Outputs) -> HostOutputs:
        return {
            name: output.to("cpu", self.dtype, copy=True).numpy()
            for name, output in outputs.items()
        }

    def _run(self, features: Features, subgraph: Subgraph, timings: Timings) -> HostOutputs:
        self.footprint.require(subgraph.num_nodes, subgraph.num_edges, self.memory_bytes)
        batch = gather(features, subgraph)
        timings.lap("gather")
        outputs = self.to_host(self.trimmed.run(batch))
        timings.lap("forward")
        return outputs
