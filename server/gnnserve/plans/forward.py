"""This module runs the model once on a subgraph, within the memory that one pass may use."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import EdgeType
from gnnserve.metrics import Timings
from gnnserve.model.accuracy import Outputs
from gnnserve.model.divergence import Diverged
from gnnserve.model.optimisations import Optimisations, TrimmedModel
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
        dtype: This is the type of the outputs that callers get.
        node_types: These are the node types that the model gives outputs for.
        plain_footprint: This is the memory that a pass needs without any optimisation.
        sorted_by_target: The model may rely on the edges of these types being sorted by target.
        value_depths: This says which results depend on each graph-level value.
        program_guard: This function takes a view's graph-level values, and raises OtherProgram if
            what is known about the model does not hold for them.
    """

    trimmed: TrimmedModel
    footprint: Footprint
    placement: Placement
    dtype: torch.dtype
    node_types: list[str]
    plain_footprint: Footprint
    sorted_by_target: list[EdgeType]
    value_depths: ValueDepths = field(default_factory=dict)
    program_guard: Callable[[dict[str, Any]], None] | None = None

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

    def check_values(self, features: Features) -> None:
        """Raise OtherProgram if the graph-level values make the model run other operations."""
        if self.program_guard:
            self.program_guard(features.constants)

    def without_optimisations(self) -> "Forward":
        plain = self.trimmed.using(Optimisations())
        return replace(self, trimmed=plain, footprint=self.plain_footprint)

    def run(self, features: Features, subgraph: Subgraph, timings: Timings) -> HostOutputs:
        """Return the targets' outputs.

        Raises:
            TooLargeError: The pass would need too much memory, so the model was not run.
            UnexpectedLayer: The model has called a layer that may look beyond the subgraph.
        """
        try:
            return self._run(features, subgraph, timings)
        except Diverged:
            return self.without_optimisations()._run(features, subgraph, timings)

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
