"""This module decides how a model's outputs are read as classes.

It checks the names of the classes, and finds out whether the outputs are logits or probabilities.
"""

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

_NOISY_RUNS = 3
# The noise that is added to each weight in a noisy run has this standard deviation.
_NOISE_STD = 4


@dataclass(frozen=True)
class Labelling:
    """A `Labelling` tells clients how to turn one node type's outputs into labels.

    Attributes:
        activation: This is "softmax" if a node has one class, or "sigmoid" if each class is a
            separate yes or no.
        probabilities: This is True if the model applies the activation itself, so that clients
            must not. It is None until that has been decided.
    """

    classes: tuple[str, ...]
    activation: str
    probabilities: bool | None


def label_types(
    classes: Any, activation: Any, probabilities: Any, bound: BoundModel
) -> dict[str, Labelling]:
    """Return each node type's labelling from `pack`'s options, which may be dicts by node type.

    Raises:
        ModelError: An option is invalid, or does not match the model's outputs.
    """

    def by_type(option: str, value: Any, default: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping) or not bound.model.signature.typed:
            return dict.fromkeys(bound.answers, value)
        unknown = [name for name in value if name not in bound.answers]
        if unknown:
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
    """Return the labellings, with each `probabilities` that is None decided as True or False."""
    return {
        name: replace(labelling, probabilities=_are_probabilities(bound, name, labelling))
        for name, labelling in labellings.items()
    }


def _checked(classes: Any, activation: Any, probabilities: Any, shape: Sequence[int]) -> Labelling:
    """Check one node type's options against the `shape` of a node's output, or raise ModelError."""
    if activation not in ("softmax", "sigmoid"):
        raise ModelError(f"activation must be 'softmax' or 'sigmoid', not {activation!r}")
    if not isinstance(probabilities, bool | None):
        raise ModelError(f"probabilities must be True, False or None, not {probabilities!r}")
    if classes is None:
        return Labelling((), activation, probabilities)
    if isinstance(classes, str | dict | set):
        raise ModelError("classes must be a list of names, in the order of the output's columns")
    names = tuple(map(str, classes))
    columns = list(shape) or [1]
    yes_or_no = columns == [1] and len(names) == 2 and activation == "sigmoid"
    if columns != [len(names)] and not yes_or_no:
        raise ModelError(f"there are {len(names)} classes, but a node's output has shape {columns}")
    return Labelling(names, activation, probabilities)


def _are_probabilities(bound: BoundModel, node_type: str, labelling: Labelling) -> bool:
    """Return whether a node type's outputs are probabilities, and warn if that is a guess.

    It is not enough that the outputs lie between 0 and 1, because logits may do so by chance. The
    outputs must also sum to 1 for each node, or stay between 0 and 1 when noise is added to the
    weights. The user's own `probabilities` setting overrides these tests.
    """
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
    """Return whether every output that is not NaN lies between 0 and 1."""
    return not bool(((outputs < -TOLERANCE) | (outputs > 1 + TOLERANCE)).any())


def _sum_to_one(outputs: Tensor) -> bool:
    if outputs.dim() < 2 or outputs.size(1) < 2:
        return False
    return not bool(((outputs.sum(dim=1) - 1).abs() > TOLERANCE).any())


def _stay_in_unit_range(bound: BoundModel, node_type: str) -> bool:
    """Return whether the outputs stay between 0 and 1 when strong noise is added to the weights."""
    generator = torch.Generator().manual_seed(0)
    weights = {
        storage_of(tensor)
        for tensor in bound.model.tensors().values()
        if isinstance(tensor, Parameter) and tensor.is_floating_point()
    }

    def with_noise(tensor: Tensor) -> Tensor:
        if storage_of(tensor) not in weights:
            return tensor
        noise = torch.randn(tensor.shape, generator=generator).to(tensor.dtype)
        return tensor + _NOISE_STD * noise

    for _ in range(_NOISY_RUNS):
        # A run that fails with noisy weights is no evidence either way, so it is ignored.
        with suppress(Exception), bound.model.altered(with_noise):
            if not _lie_in_unit_range(bound.model.run_on(bound.golden_graph)[node_type]):
                return False
    return True
