"""A model together with its graph, and a small sample to check it by."""

from dataclasses import dataclass

from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import Outputs
from gnnserve.model.runner import Model


@dataclass(frozen=True)
class BoundModel:
    """A model whose inputs have been bound to the attributes of a graph.

    Attributes:
        golden_graph: A probe graph, or `graph` itself if the model runs on no other.
        answers: The model's outputs on `golden_graph`. Together they are the *golden sample*.
    """

    model: Model
    graph: Graph
    golden_graph: Graph
    answers: Outputs
