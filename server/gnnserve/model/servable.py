"""This module defines `Servable`, which is what a bundle holds once it is loaded."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from gnnserve.graph.history import NO_HISTORY, History
from gnnserve.graph.non_finite import NonFinite
from gnnserve.graph.selection import Selection
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model.bound import BoundModel
from gnnserve.model.heads import Head
from gnnserve.model.labelling import Labelling
from gnnserve.model.preprocessing import Transform
from gnnserve.model.recipe import Recipe
from gnnserve.model.runner import Model
from gnnserve_client.wire import DEFAULT_MODEL


@dataclass(frozen=True)
class Code:
    """A `Code` object holds the user's code that a bundle runs: the model and its transforms.

    Attributes:
        method: This names the method to call, in the same way as `Signature.method`.
        decoders: This holds the blueprint of each link decoder that is not part of the model.
    """

    recipe: Recipe
    method: str
    transforms: dict[str, Transform]
    decoders: dict[str, Any]


@dataclass(frozen=True)
class Servable:
    """A `Servable` is a model and its graph, ready to be served.

    Attributes:
        labellings: Each head has a labelling.
        transforms: A node type may have a function that preprocesses its incoming `x` rows.
        reverses: An edge type may have a reverse, which holds its edges in the other direction.
        non_finite: The graph had these NaNs and infinities when it was packed, so a change may
            bring more of them.
        code: This function returns the source code. For a model that was not loaded from a bundle,
            it captures the source when it is called, and raises ModelError if that fails.
        path: This is the path of the bundle, if the model was loaded from one.
        history: If that bundle is a snapshot, this holds its offsets and its request ids.
        feature_names: A node type may have a name for each column of its `x`.
        shared_graph: A snapshot's graph may also have the attributes of other models. This is that
            graph, and `bound.graph` is the model's own selection from it.
        name: The model is served under this name.
    """

    bound: BoundModel
    labellings: dict[Head, Labelling]
    model_version: str
    transforms: dict[str, Callable[..., Any]]
    reverses: dict[EdgeType, EdgeType]
    non_finite: frozenset[NonFinite]
    code: Callable[[], Code]
    path: Path | None = None
    history: History = NO_HISTORY
    feature_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    shared_graph: Graph | None = None
    name: str = DEFAULT_MODEL

    @property
    def packed_graph(self) -> Graph:
        """Return the graph that goes in the model's bundle."""
        return self.shared_graph or self.bound.graph

    def captured_transforms(self) -> dict[str, Transform]:
        """Return the source of the transforms. Raise ModelError if it cannot be captured."""
        return self.code().transforms if self.transforms else {}

    def select(self) -> Selection:
        """Return the model's selection. The model must still be on the graph that it came with."""
        bound = self.bound
        return Selection(bound.golden_graph, bound.graph, bound.model.signature.default_rows)

    def on(self, graph: Graph) -> "Servable":
        """Return the same model with another graph, without adapting that graph in any way."""
        return replace(self, bound=replace(self.bound, graph=graph), shared_graph=None)

    def on_later_graph(self, graph: Graph) -> "Servable":
        """Return the same model on its own selection from a later version of its graph.

        Raises:
            ModelError: The graph has a node that the model's embedding tables have no row for.
        """
        selection = self.select()
        return self.on(selection.of_graph(selection.with_table_rows(graph)))


def model_version(model: Model, labellings: dict[Head, Labelling], code: object) -> str:
    """Return a hash of a model's code, signature, labellings and weights, to use as its version.

    `code` describes the model's source, and must be serialisable as JSON.
    """
    labels = {
        head.node_type if head.start is None else str(head): asdict(labelling)
        for head, labelling in labellings.items()
    }
    for fields in labels.values():
        # Release 0.1.0 hashes no `probabilities` field. The field is left out unless it is true, so
        # that a model that outputs logits has the same version here as in that release.
        if not fields["probabilities"]:
            del fields["probabilities"]
    facts = [code, model.signature.to_json(), labels]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for key, weight in sorted(model.weights().items()):
        flat = weight.to_dense().cpu().contiguous().reshape(-1)
        digest.update(key.encode())
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
