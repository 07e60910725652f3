"""This module holds a sorted index that is cheap to add to, as a log-structured merge tree is."""

from typing import NamedTuple

import numpy as np

from gnnserve.graph.kernels import NOTHING, Array, Indices

# Runs are not merged beyond this length, so that no single addition takes long.
_MAX_MERGED_ENTRIES = 1 << 18


class _Run(NamedTuple):
    values: Array
    payloads: Array


class SortedRuns:
    """`SortedRuns` holds entries, each of which has a value to search by and a payload.

    The entries lie in a few *runs*, which are each sorted by value. New entries form a new run, and
    runs of similar length are merged. An object never changes, so any thread may use it.
    """

    def __init__(self, runs: tuple[_Run, ...] = (), num_borrowed: int = 0) -> None:
        self._runs = runs
        self._num_borrowed = num_borrowed

    def borrowed(self) -> "SortedRuns":
        """Return the same entries, in runs that later additions are never merged into.

        A draft starts from the index of the graph beneath it. It is soon thrown away, so a large
        merge that it made would be wasted.
        """
        return SortedRuns(self._runs, len(self._runs))

    def plus(self, values: Array, payloads: Array) -> "SortedRuns":
        """Return an index that also has these entries."""
        if not len(values):
            return self
        runs = list(self._runs)
        parts = [_Run(values, payloads)]
        count = len(values)
        while len(runs) > self._num_borrowed:
            length = len(runs[-1].values)
            if length > 2 * count or length + count > _MAX_MERGED_ENTRIES:
                break
            parts.insert(0, runs.pop())
            count += length
        if len(parts) > 1:
            values, payloads = map(np.concatenate, zip(*parts, strict=True))
        order = values.argsort(kind="stable")
        return SortedRuns((*runs, _Run(values[order], payloads[order])), self._num_borrowed)

    def find(self, wanted: Array) -> tuple[Indices, Array]:
        """Find the entries that have any of the `wanted` values.

        Return each entry's position in `wanted`, and its payload. Of the entries for one position,
        the oldest comes first.
        """
        order = wanted.argsort()  # A binary search is several times faster for sorted values.
        wanted = wanted[order]
        positions = []
        payloads = []
        for run in self._runs:
            begins = run.values.searchsorted(wanted)
            hits = (run.values.take(begins, mode="clip") == wanted).nonzero()[0]
            if len(hits):
                begins = begins[hits]
                counts = run.values.searchsorted(wanted[hits], side="right") - begins
                steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
                positions.append(order[hits].repeat(counts))
                payloads.append(run.payloads[begins.repeat(counts) + steps])
        if not positions:
            return NOTHING, NOTHING
        return np.concatenate(positions), np.concatenate(payloads)

    def below(self, threshold: np.generic) -> Array:
        """Return the payloads of the entries whose values are below a threshold."""
        found = [run.payloads[: run.values.searchsorted(threshold)] for run in self._runs]
        return np.concatenate([NOTHING, *found])

    def without_those_below(self, threshold: np.generic) -> "SortedRuns":
        """Return an index that lacks the entries whose values are below a threshold."""
        runs = []
        num_borrowed = 0
        for number, (values, payloads) in enumerate(self._runs):
            start = values.searchsorted(threshold)
            if start < len(values):
                runs.append(_Run(values[start:], payloads[start:]))
                num_borrowed += number < self._num_borrowed
        return SortedRuns(tuple(runs), num_borrowed)
