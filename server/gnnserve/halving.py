"""This module reruns a failed batch in halves, until each part succeeds or cannot be split."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from gnnserve.device import require_working

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def halve(items: Any) -> list[Any]:
    """Cut a list or an array into two halves. With only one item, return it as a single part."""
    middle = len(items) // 2
    return [items[:middle], items[middle:]] if middle else [items]


def is_any_error(error: Exception) -> bool:
    return True


def run_in_halves(
    work: Callable[[Batch], Result],
    batch: Batch,
    device: torch.device,
    split: Callable[[Batch], Sequence[Batch]] = halve,
    is_retried: Callable[[Exception], bool] = is_any_error,
) -> Iterator[tuple[Batch, Result | Exception]]:
    """Run `work` on a batch, and whenever it fails, split what failed and run each half.

    Yield each final part in order, with its result or with the error that it ended in. A failed
    part is split only if `is_retried` returns True for its error.

    Raises:
        DeviceFailedError: A failure has ruined the device, so no smaller part could succeed.
    """
    pending = [batch]
    while pending:
        part = pending.pop()
        try:
            result = work(part)
        except Exception as error:
            require_working(device)
            traceback.clear_frames(error.__traceback__)  # This frees the failed attempt's tensors.
            halves = split(part)
            if len(halves) > 1 and is_retried(error):
                pending += reversed(halves)
            else:
                yield part, error
        else:
            yield part, result
