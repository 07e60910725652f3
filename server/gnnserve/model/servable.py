"""A model and its graph, ready to be served: what a bundle holds."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gnnserve.errors import ModelError
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.precision import float_types, with_float_types
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model.bound import BoundModel
from gnnserve.model.labelling import Labelling
from gnnserve.model.preprocessing import Transform
from gnnserve.model.recipe import Recipe, weights_of
from gnnserve.model.runner import Model
from gnnserve_client.wire.ids import preview


@dataclass(frozen=True)
class Code:
    """The source of all that a bundle runs."""

    recipe: Recipe
    method: str  # as in the signature
    transforms: dict[str, Transform]


@dataclass(frozen=True)
class Servable:
    bound: BoundModel
    labellings: dict[str, Labelling]  # by node type
    model_version: str
    transforms: dict[str, Callable[..., Any]]  # by node type
    reverses: dict[EdgeType, EdgeType]
    code: Callable[[], Code]  # for a live model, it is lifted when asked. Raises ModelError
    path: Path | None = None  # of its bundle

    def on(self, graph: Graph) -> "Servable":
        return replace(self, bound=replace(self.bound, graph=graph))

    def following(self, graph: Graph) -> "Servable":
        """The same model on a later version of its graph. Raises ModelError.

        Each node keeps its row in the model's tables, wherever it now lies in the graph.
        Float attributes get the types that this model was packed with.
        """
        graph, nodes = with_float_types(graph, float_types(self.bound.graph)), {}
        for name, each in graph.nodes.items():
            attributes = {k: array for k, array in each.attributes.items() if k != TABLE_ROW}
            if TABLE_ROW in (own := self.bound.graph.nodes[name]).attributes:
                rows = own.ids.rows(each.ids.of(np.arange(each.count)))
                if (rows < 0).any():
                    stranger = preview([each.ids.id_of(int(rows.argmin()))])
                    raise ModelError(f"the model's table has no row for {name} {stranger}")
                attributes[TABLE_ROW] = own.attributes[TABLE_ROW][rows]
            nodes[name] = replace(each, attributes=attributes)
        return self.on(replace(graph, nodes=nodes))


def model_version(model: Model, labellings: dict[str, Labelling], code: object) -> str:
    """A hash of all that decides a model's answers on a given graph. `code` must be JSON."""
    labels = {name: asdict(each) for name, each in labellings.items()}
    for each in labels.values():
        if not each["probabilities"]:  # So a model of logits has the version that 0.1.0 gave it.
            del each["probabilities"]
    facts = [code, asdict(model.signature), labels]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for key, weight in sorted(weights_of(model.module).items()):
        digest.update(key.encode())
        digest.update(
            weight.to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()[:16]
