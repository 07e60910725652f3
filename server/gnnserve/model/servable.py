"""A model and its graph, ready to be served: what a bundle holds."""

import hashlib
import json
from collections.abc import Mapping, Sequence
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


def label_types(classes: Any, activation: Any, fit: Fit) -> dict[str, Labelling]:
    """For each node type that has an output. Either option may be a dict by type."""

    def by_type(option: str, value: Any, default: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping) or not fit.model.signature.typed:
            return dict.fromkeys(fit.answers, value)
        if unknown := [name for name in value if name not in fit.answers]:
            raise ModelError(f"{option} has {unknown}, but the model gives {list(fit.answers)}")
        return dict.fromkeys(fit.answers, default) | dict(value)

    names, kinds = by_type("classes", classes, None), by_type("activation", activation, "softmax")
    return {
        name: Labelling.checked(names[name], kinds[name], answers.shape[1:])
        for name, answers in fit.answers.items()
    }


@dataclass(frozen=True)
class Servable:
    fit: Fit
    labellings: dict[str, Labelling]  # by node type
    model_version: str


def model_version(model: Model, labellings: dict[str, Labelling], code: object) -> str:
    """A hash of all that decides a model's answers on a given graph. `code` must be JSON."""
    facts = [code, asdict(model.signature), {k: asdict(v) for k, v in labellings.items()}]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for key, weight in sorted(weights_of(model.module).items()):
        digest.update(key.encode())
        digest.update(
            weight.to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()[:16]
