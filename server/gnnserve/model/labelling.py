"""How a model's outputs are read as classes: their names, and whether they are probabilities."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gnnserve.errors import ModelError
from gnnserve.model.accuracy import TOLERANCE
from gnnserve.model.bound import BoundModel
from gnnserve.model.trace import storage_of

log = logging.getLogger("gnnserve")

_SHAKES = 3
_SHAKE_SIZE = 4  # The standard deviation of the noise that is added to each weight.


@dataclass(frozen=True)
class Labelling:
    """How clients turn one node type's outputs into labels.

    Attributes:
        activation: "softmax" if a node has one class, or "sigmoid" if each is a yes or no.
        probabilities: Whether the model has applied its activation itself, so that clients must
            not. None until that has been decided.
    """

    classes: tuple[str, ...]
    activation: str
    probabilities: bool | None


def label_types(
    classes: Any, activation: Any, probabilities: Any, bound: BoundModel
) -> dict[str, Labelling]:
    """Check `pack`'s options, each of which may be a dict by node type. Raises ModelError."""

    def by_type(option: str, value: Any, default: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping) or not bound.model.signature.typed:
            return dict.fromkeys(bound.answers, value)
        if unknown := [name for name in value if name not in bound.answers]:
            raise ModelError(f"{option} has {unknown}, but the model gives {list(bound.answers)}")
        return dict.fromkeys(bound.answers, default) | dict(value)

    classes = by_type("classes", classes, None)
    activation = by_type("activation", activation, "softmax")
    probabilities = by_type("probabilities", probabilities, None)
    given = {
        name: _checked(classes[name], activation[name], probabilities[name], answers.shape[1:])
        for name, answers in bound.answers.items()
    }
    return decided(given, bound)


def decided(labellings: dict[str, Labelling], bound: BoundModel) -> dict[str, Labelling]:
    """Find out which outputs are probabilities, wherever nobody has said."""
    return {
        name: replace(each, probabilities=_are_probabilities(bound, name, each))
        for name, each in labellings.items()
    }


def _checked(classes: Any, activation: Any, probabilities: Any, shape: Sequence[int]) -> Labelling:
    if activation not in ("softmax", "sigmoid"):
        raise ModelError(f"activation must be 'softmax' or 'sigmoid', not {activation!r}")
    if not isinstance(probabilities, bool | None):
        raise ModelError(f"probabilities must be True, False or None, not {probabilities!r}")
    if classes is None:
        return Labelling((), activation, probabilities)
    if isinstance(classes, str | dict | set):
        raise ModelError("classes must be a list of names, in the order of the output's columns")
    names, columns = tuple(map(str, classes)), list(shape) or [1]
    yes_or_no = columns == [1] and len(names) == 2 and activation == "sigmoid"
    if columns != [len(names)] and not yes_or_no:
        raise ModelError(f"there are {len(names)} classes, but a node's output has shape {columns}")
    return Labelling(names, activation, probabilities)


def _are_probabilities(bound: BoundModel, node_type: str, labelling: Labelling) -> bool:
    """Logits can lie between 0 and 1 by chance. Probabilities do so whatever the weights are."""
    if labelling.probabilities is not None:
        return labelling.probabilities
    answers = bound.answers[node_type]
    if answers.dim() > 2 or not answers.isfinite().any() or not _lie_in_unit_range(answers):
        return False
    outputs = f"outputs for {node_type!r}" if bound.model.signature.typed else "outputs"
    if _sum_to_one(answers) or _stay_in_unit_range(bound, node_type):
        log.warning(
            "The model's %s are already probabilities, so .labels and .top_k apply no %s to them."
            " Pack with probabilities=True to confirm that, or False if they are logits",
            outputs,
            labelling.activation,
        )
        return True
    if labelling.classes or labelling.activation == "sigmoid":
        log.warning(
            "The model's %s lie between 0 and 1, but nothing in it keeps them there, so they are"
            " read as logits. Pack with probabilities=False to confirm that, or True if not",
            outputs,
        )
    return False


def _lie_in_unit_range(outputs: Tensor) -> bool:
    """NaN is passed over."""
    return not bool(((outputs < -TOLERANCE) | (outputs > 1 + TOLERANCE)).any())


def _sum_to_one(outputs: Tensor) -> bool:
    if outputs.dim() < 2 or outputs.size(1) < 2:
        return False
    return not bool(((outputs.sum(dim=1) - 1).abs() > TOLERANCE).any())


def _stay_in_unit_range(bound: BoundModel, node_type: str) -> bool:
    """Run the model a few times, with loud noise added to its weights."""
    noise = torch.Generator().manual_seed(0)
    parameters = (each for each in bound.model.tensors().values() if isinstance(each, Parameter))
    weights = {storage_of(each) for each in parameters if each.is_floating_point()}

    def shaken(tensor: Tensor) -> Tensor:
        if storage_of(tensor) not in weights:
            return tensor
        return tensor + _SHAKE_SIZE * torch.randn(tensor.shape, generator=noise).to(tensor.dtype)

    for _ in range(_SHAKES):
        # A model that refuses such weights has shown nothing either way.
        with suppress(Exception), bound.model.altered(shaken):
            if not _lie_in_unit_range(bound.model.run_on(bound.golden_graph)[node_type]):
                return False
    return True
