"""What it means for two sets of outputs to be equal."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

Outputs: TypeAlias = dict[str, Tensor]  # by node type

TOLERANCE = 1e-4  # the promise, in float32


def deviation(actual: Tensor, reference: Tensor) -> float:
    """max |difference| over max(1, max |reference|). NaN and infinity equal only themselves."""
    if actual.shape != reference.shape:
        return math.inf
    if not reference.numel():
        return 0.0
    actual, reference = actual.cpu().double(), reference.cpu().double()
    same = (actual == reference) | (actual.isnan() & reference.isnan())
    difference = (actual - reference).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    return float(difference.max() / reference.abs().nan_to_num(0, 0).max().clamp(min=1))


def worst_deviation(actual: Mapping[Any, Tensor], reference: Mapping[Any, Tensor]) -> float:
    """Each key is judged on its own scale."""
    if actual.keys() != reference.keys():
        return math.inf
    return max((deviation(actual[key], reference[key]) for key in reference), default=0.0)
