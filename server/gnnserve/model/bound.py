"""This module pairs a model with its graph, and with a small sample to check the model by."""

from dataclasses import dataclass

from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import Outputs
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
