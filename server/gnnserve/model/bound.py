"""This module pairs a model with its graph, and with a small sample to check the model by."""

from dataclasses import dataclass, replace

from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import Outputs
from gnnserve.model.heads import Head
from gnnserve.model.runner import Model


@dataclass(frozen=True)
class BoundModel:
    """A `BoundModel` is a model whose inputs have been bound to the attributes of a graph.

    Attributes:
        golden_graph: This is a small synthetic graph to test the model on, called a probe graph. If
            the model runs only on its own graph, this is `graph` itself.
        answers: These are the model's outputs on `golden_graph`. That graph and these outputs make
            up the *golden sample*, which shows whether a rebuilt model still behaves the same.
    """

    model: Model
    graph: Graph
    golden_graph: Graph
    answers: Outputs

    @property
    def heads(self) -> tuple[Head, ...]:
        return self.model.signature.heads_for(self.answers)

    def with_graphs(self, graph: Graph, golden_graph: Graph) -> "BoundModel":
        """Replace both graphs. A graph that is its own golden sample stays so."""
        is_own_sample = self.golden_graph is self.graph
        return replace(self, graph=graph, golden_graph=graph if is_own_sample else golden_graph)
