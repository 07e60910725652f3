"""This module decides how a model's outputs are read as classes.

It checks the names of the classes, and finds out whether the outputs are logits or probabilities.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gnnserve.errors import ModelError
from gnnserve.model.accuracy import TOLERANCE
from gnnserve.model.bound import BoundModel
from gnnserve.model.heads import Head
from gnnserve.model.trace import storage_of

log = logging.getLogger("gnnserve")

_NOISY_RUNS = 3
# The noise that is added to each weight in a noisy run has this standard deviation.
_NOISE_STD = 4


@dataclass(frozen=True)
class Labelling:
    """A `Labelling` tells clients how to turn one head's outputs into labels.

    Attributes:
        activation: This is "softmax" if a node has one class, or "sigmoid" if each class is a
            separate yes or no.
        probabilities: This is True if the model applies the activation itself, so that clients
            must not. It is None until that has been decided.
    """

    classes: tuple[str, ...]
    activation: str
    probabilities: bool | None


def label_heads(
    classes: Any, activation: Any, probabilities: Any, bound: BoundModel
) -> dict[Head, Labelling]:
    """Return each head's labelling from `pack`'s options, which may be dicts by output or by type.

    Raises:
        ModelError: An option is invalid, or does not match the model's outputs.
    """
    given = {
        head: _checked(
            option_for(head, bound, "classes", classes),
            option_for(head, bound, "activation", activation, "softmax"),
            option_for(head, bound, "probabilities", probabilities),
            head,
        )
        for head in bound.heads
    }
    return decided(given, bound)


def option_for(head: Head, bound: BoundModel, option: str, value: Any, default: Any = None) -> Any:
    """Return one head's part of an option of `pack`, or raise ModelError for an unknown key.

    The option may be a dict by the outputs' names or by type, or a dict by name of dicts by type.
    """
    signature = bound.model.signature
    names = list(signature.outputs)
    types = list(dict.fromkeys(each.store_key for each in bound.heads)) if signature.typed else []
    if isinstance(value, Mapping) and names and all(key in names for key in value):
        value = value.get(head.name, default)
    if not isinstance(value, Mapping) or not (names or types):
        return value
    if unknown := [key for key in value if key not in types]:
        unknown = [key for key in unknown if key not in names] or unknown
        raise ModelError(f"{option} has {unknown}, but the model gives {names + types}")
    return value.get(head.store_key, default)


def decided(labellings: dict[Head, Labelling], bound: BoundModel) -> dict[Head, Labelling]:
    """Return the labellings, with each `probabilities` that is None decided as True or False."""
    return {
        head: replace(labelling, probabilities=_are_probabilities(bound, head, labelling))
        for head, labelling in labellings.items()
    }


def _checked(classes: Any, activation: Any, probabilities: Any, head: Head) -> Labelling:
    """Check one head's options against its shape, or raise ModelError."""
    if activation not in ("softmax", "sigmoid"):
        raise ModelError(f"activation must be 'softmax' or 'sigmoid', not {activation!r}")
    if not isinstance(probabilities, bool | None):
        raise ModelError(f"probabilities must be True, False or None, not {probabilities!r}")
    if classes is None:
        return Labelling((), activation, probabilities)
    if isinstance(classes, str | dict | set):
        raise ModelError("classes must be a list of names, in the order of the output's columns")
    names = tuple(map(str, classes))
    columns = list(head.shape) or [1]
    yes_or_no = columns == [1] and len(names) == 2 and activation == "sigmoid"
    if columns != [len(names)] and not yes_or_no:
        row = f"an edge's {head}" if head.is_by_edge else f"a node's {head}"
        advice = ". Give classes as a dict by output" if head.name else ""
        raise ModelError(f"there are {len(names)} classes, but {row} has shape {columns}{advice}")
    return Labelling(names, activation, probabilities)


def _are_probabilities(bound: BoundModel, head: Head, labelling: Labelling) -> bool:
    """Return whether a head's outputs are probabilities, and warn if that is a guess.

    It is not enough that the outputs lie between 0 and 1, because logits may do so by chance. The
    outputs must also sum to 1 for each node, or stay between 0 and 1 when noise is added to the
    weights. The user's own `probabilities` setting overrides these tests.
    """
    if labelling.probabilities is not None:
        return labelling.probabilities
    answers = (
        _golden_rows(bound, head) if head.is_by_edge else head.of(bound.answers[head.node_type])
    )
    if answers.dim() > 2 or not answers.isfinite().any() or not _lie_in_unit_range(answers):
        return False
    outputs = str(head).replace("output", "outputs", 1)
    if _sum_to_one(answers) or _stay_in_unit_range(bound, head):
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


def _golden_rows(bound: BoundModel, head: Head) -> Tensor:
    model = bound.model
    return model.run_heads(model.feed_whole(bound.golden_graph))[head]


def _lie_in_unit_range(outputs: Tensor) -> bool:
    """Return whether every output that is not NaN lies between 0 and 1."""
    return not bool(((outputs < -TOLERANCE) | (outputs > 1 + TOLERANCE)).any())


def _sum_to_one(outputs: Tensor) -> bool:
    if outputs.dim() < 2 or outputs.size(1) < 2:
        return False
    return not bool(((outputs.sum(dim=1) - 1).abs() > TOLERANCE).any())


def _stay_in_unit_range(bound: BoundModel, head: Head) -> bool:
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
            if not _lie_in_unit_range(_golden_rows(bound, head)):
                return False
    return True
