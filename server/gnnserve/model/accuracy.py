"""This module defines how close two sets of outputs must be to count as equal."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

# A model's outputs are one tensor for each node type, with a row for each node.
Outputs: TypeAlias = dict[str, Tensor]

# A served float32 output counts as exact if its `deviation` from the output of a forward pass over
# the whole graph is at most this.
TOLERANCE = 1e-4


def deviation(actual: Tensor, reference: Tensor) -> float:
    """Return the largest absolute difference, divided by max(1, largest |reference|).

    A NaN matches only a NaN, and an infinity matches only an infinity of the same sign. If either
    has no match, or if the shapes differ, the deviation is infinite.
    """
    if actual.shape != reference.shape:
        return math.inf
    if not reference.numel():
        return 0.0
    largest = float((actual.cpu().double() - reference.cpu()).abs().max())
    if math.isfinite(largest):  # This is the usual case, in which every value is finite.
        return largest / max(float(reference.double().abs().max()), 1)
    return float(distances(actual, reference).max()) / scale_of(reference)


def distances(actual: Tensor, reference: Tensor) -> Tensor:
    """Return each value's distance from its reference. A NaN is near only to another NaN."""
    actual = actual.cpu().double()
    reference = reference.cpu().double()
    same = (actual == reference) | (actual.isnan() & reference.isnan())
    difference = (actual - reference).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    return difference.masked_fill(same, 0)


def scale_of(reference: Tensor) -> float:
    """Return the largest finite |reference|, or 1 if that is smaller."""
    return max(float(reference.cpu().double().abs().nan_to_num(nan=0, posinf=0).max()), 1)


def worst_row(actual: Tensor, reference: Tensor) -> int:
    return int(distances(actual, reference).reshape(len(actual), -1).amax(dim=1).argmax())


def worst_deviation(actual: Mapping[Any, Tensor], reference: Mapping[Any, Tensor]) -> float:
    """Return the largest `deviation` between the tensors that two dicts hold under the same key.

    Each pair of tensors is measured separately, so large values under one key cannot hide an error
    under another.
    """
    if actual.keys() != reference.keys():
        return math.inf
    return max((deviation(actual[key], reference[key]) for key in reference), default=0.0)
