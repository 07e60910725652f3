"""This module warns of a reading that may be wrong, although the file does not prove it wrong."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from gnnserve.datasets.tables.options import Wording

# float32 holds every whole number up to this value exactly, but rounds some larger ones.
FLOAT32_WHOLE_NUMBERS = 2**24

_collected: ContextVar[list[str]] = ContextVar("doubts")


def warn(message: str) -> None:
    """Issue a warning, and keep it for the summary if `collecting` is active."""
    collected = _collected.get([])
    if message not in collected:
        collected.append(message)
        warnings.warn(message, stacklevel=2)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Yield a list that receives the message of each warning within the block."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def loses_digits(values: Any) -> bool:
    """Return whether float32 rounds a large integer or a time in `values`."""
    return len(_rounded(values)) > 0


def warn_if_rounded(values: Any, place: object, say: Wording) -> None:
    """Warn if float32 rounds a large integer or a time in `values`."""
    if len(rounded := _rounded(values)):
        warn(
            f"{place}: float32 rounds {rounded[0]:.15g} to {np.float32(rounded[0]):.0f}. To keep"
            f" such numbers, give {say('dtype', 'float64')}"
        )


def _rounded(values: Any) -> Any:
    """Return the large integers and times that float32 would round.

    Smaller numbers lose only a part of their fraction, as anyone who uses float32 expects. Numbers
    past the range of int64 are measurements, and neither counts nor times.
    """
    is_large = (values > FLOAT32_WHOLE_NUMBERS) | (values < -FLOAT32_WHOLE_NUMBERS)
    large = values[is_large].astype(np.float64)
    large = large[abs(large) < 2.0**63]
    return large[large.astype(np.float32) != large]
