"""This module defines `Servable`, which is what a bundle holds once it is loaded."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gnnserve.errors import ModelError
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.history import NO_HISTORY, History
from gnnserve.graph.non_finite import NonFinite
from gnnserve.graph.precision import float_types, with_float_types
from gnnserve.graph.store import EdgeType, Graph, Nodes
from gnnserve.model.bound import BoundModel
from gnnserve.model.labelling import Labelling
from gnnserve.model.preprocessing import Transform
from gnnserve.model.recipe import Recipe, weights_of
from gnnserve.model.runner import Model
from gnnserve_client.wire.ids import preview


@dataclass(frozen=True)
class Code:
    """A `Code` object holds the user's code that a bundle runs: the model and its transforms.

    Attributes:
        method: This names the method to call, in the same way as `Signature.method`.
    """

    recipe: Recipe
    method: str
    transforms: dict[str, Transform]


@dataclass(frozen=True)
class Servable:
    """A `Servable` is a model and its graph, ready to be served.

    Attributes:
        labellings: Each node type that has outputs has a labelling.
        transforms: A node type may have a function that preprocesses its incoming `x` rows.
        reverses: An edge type may have a reverse, which holds its edges in the other direction.
        non_finite: The graph had these NaNs and infinities when it was packed, so a change may
            bring more of them.
        code: This function returns the source code. For a model that was not loaded from a bundle,
            it captures the source when it is called, and raises ModelError if that fails.
        path: This is the path of the bundle, if the model was loaded from one.
        history: If that bundle is a snapshot, this holds its offsets and its request ids.
        feature_names: A node type may have a name for each column of its `x`.
    """

    bound: BoundModel
    labellings: dict[str, Labelling]
    model_version: str
    transforms: dict[str, Callable[..., Any]]
    reverses: dict[EdgeType, EdgeType]
    non_finite: frozenset[NonFinite]
    code: Callable[[], Code]
    path: Path | None = None
    history: History = NO_HISTORY
    feature_names: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def on(self, graph: Graph) -> "Servable":
        """Return the same model with another graph, without adapting that graph in any way."""
        return replace(self, bound=replace(self.bound, graph=graph))

    def on_later_graph(self, graph: Graph) -> "Servable":
        """Return the same model on a later version of its graph.

        A node's row in the graph may have changed since packing, so each node is matched by its id
        to its row in the model's embedding tables. Float attributes get the dtypes that this model
        was packed with.

        Raises:
            ModelError: The graph has a node that the model's embedding tables have no row for.
        """
        graph = with_float_types(graph, float_types(self.bound.graph))
        nodes_by_type = {
            node_type: _with_table_rows(node_type, nodes, self.bound.graph.nodes[node_type])
            for node_type, nodes in graph.nodes.items()
        }
        return self.on(replace(graph, nodes=nodes_by_type))


def _with_table_rows(node_type: str, nodes: Nodes, packed: Nodes) -> Nodes:
    """Return `nodes`, with a `TABLE_ROW` attribute if the model has embedding tables for them.

    That attribute gives each node's row in the tables. It is copied from the node with the same id
    in `packed`, which holds the nodes that the model was packed with.
    """
    attributes = {name: array for name, array in nodes.attributes.items() if name != TABLE_ROW}
    if TABLE_ROW in packed.attributes:
        ids = nodes.ids.of(np.arange(nodes.count))
        packed_rows = packed.ids.rows(ids)
        if (packed_rows < 0).any():
            unknown_id = preview([nodes.ids.id_of(int(packed_rows.argmin()))])
            raise ModelError(f"the model's table has no row for {node_type} {unknown_id}")
        attributes[TABLE_ROW] = packed.attributes[TABLE_ROW][packed_rows]
    return replace(nodes, attributes=attributes)


def model_version(model: Model, labellings: dict[str, Labelling], code: object) -> str:
    """Return a hash of a model's code, signature, labellings and weights, to use as its version.

    `code` describes the model's source, and must be serialisable as JSON.
    """
    labels = {name: asdict(labelling) for name, labelling in labellings.items()}
    for fields in labels.values():
        # Release 0.1.0 hashes no `probabilities` field. The field is left out unless it is true, so
        # that a model that outputs logits has the same version here as in that release.
        if not fields["probabilities"]:
            del fields["probabilities"]
    facts = [code, model.signature.to_json(), labels]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for key, weight in sorted(weights_of(model.module).items()):
        flat = weight.to_dense().cpu().contiguous().reshape(-1)
        digest.update(key.encode())
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
