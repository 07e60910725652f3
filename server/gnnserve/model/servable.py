"""A model and its graph, ready to be served: what a bundle holds."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch

from gnnserve.errors import ModelError
from gnnserve.model.fitting import Fit
from gnnserve.model.recipe import weights_of
from gnnserve.model.runner import Model


@dataclass(frozen=True)
class Labelling:
    """How clients turn outputs into labels."""

    classes: tuple[str, ...]
    activation: str

    @classmethod
    def checked(cls, classes: Sequence[Any] | None, activation: str, shape: Sequence[int]) -> Self:
        """Raises ModelError if these cannot describe rows of `shape`."""
        if activation not in ("softmax", "sigmoid"):
            raise ModelError(f"activation must be 'softmax' or 'sigmoid', not {activation!r}")
        if classes is None:
            return cls((), activation)
        if isinstance(classes, str | dict | set):
            raise ModelError(
                "classes must be a list of names, in the order of the output's columns"
            )
        names, columns = tuple(map(str, classes)), list(shape) or [1]
        yes_or_no = columns == [1] and len(names) == 2 and activation == "sigmoid"
        if columns != [len(names)] and not yes_or_no:
            raise ModelError(
                f"there are {len(names)} classes, but a node's output has shape {columns}"
            )
        return cls(names, activation)


@dataclass(frozen=True)
class Servable:
    fit: Fit
    labelling: Labelling
    model_version: str


def model_version(model: Model, labelling: Labelling, code: object) -> str:
    """A hash of all that decides a model's answers on a given graph. `code` must be JSON."""
    facts = [code, asdict(model.signature), asdict(labelling)]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for key, weight in sorted(weights_of(model.module).items()):
        digest.update(key.encode())
        digest.update(
            weight.to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()[:16]
