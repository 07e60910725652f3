"""The output cache of one node type holds each node's output, with a flag for its freshness."""

import math
import threading
from typing import NamedTuple

import numpy as np

from gnnserve.graph.columns import Column
from gnnserve.graph.kernels import Array, Indices, brief_kernel, compiled_for


class Lookup(NamedTuple):
    """A `Lookup` is the result of asking the output cache for some rows.

    Attributes:
        outputs: This holds a copy of the fresh rows. A stale row is unset, and an unknown id's row
            is NaN.
        stale: These are the positions of the rows that have to be computed.
        missing: These are the positions of the unknown ids.
    """

    outputs: Array
    stale: Indices
    missing: Indices


class OutputCache:
    """The engine thread writes to an `OutputCache`, and the event loop reads from it.

    Both threads hold the same lock, briefly, while they copy outputs in or out. Marking a row as
    stale needs no lock, because that changes only a flag and not the output.

    Attributes:
        is_due: This says whether each row is stale and worth computing in the background.
    """

    def __init__(self, values: Column, num_nodes: int, *, enabled: bool) -> None:
        """Make a cache in which every row is stale.

        `values` is the storage for the outputs. It has a row for each node, or no rows if the cache
        is not `enabled`.
        """
        self.enabled = enabled
        self.shape = values.array.shape[1:]
        self.dtype = values.array.dtype
        self._values = values
        self._width = math.prod(self.shape)
        self.row_bytes = self._width * self.dtype.itemsize
        self._fresh = Column.of_flags(max(num_nodes, len(values.array)))
        self.is_due = Column.of_flags(len(self._fresh.array))
        self._lock = threading.Lock()

    @property
    def values(self) -> Array:
        return self._values.array

    @property
    def nbytes(self) -> int:
        return int(np.count_nonzero(self._fresh.array)) * self.row_bytes

    def read(self, rows: Indices, ignored: Array | None = None) -> Lookup:
        """Copy the fresh rows. Row -1 stands for an unknown id.

        `ignored` is a mask over `rows`. The rows that it selects are reported as stale without
        being read, so they may lie past the end of the cache, as a what-if's new nodes do.
        """
        if ignored is not None:
            ignored = ignored & (rows >= 0)
            outputs, stale, _ = self.read(np.where(ignored, -1, rows))
            ignored[stale] = True
            return Lookup(outputs, ignored.nonzero()[0], (rows < 0).nonzero()[0])
        values = self._values.array
        flat = values.reshape(len(values), self._width)
        with self._lock:
            outputs, stale, missing = _read(flat, self._fresh.array, rows)
        return Lookup(outputs.reshape(len(rows), *self.shape), stale, missing)

    def is_fresh(self, rows: Indices) -> Array:
        """Return whether each row is fresh. The answer for a row past the end means nothing."""
        return self._fresh.array.take(rows, mode="clip")

    def are_all_fresh(self, rows: Indices) -> bool:
        """Return whether all of `rows` are fresh. They must be distinct and sorted."""
        return bool(_sorted_rows_of(self._fresh.array, rows).all())

    def peek(self, rows: Indices) -> Array:
        """Return the outputs of `rows`, which must be fresh, distinct and sorted.

        If the rows are consecutive, the result is the cache's own memory and not a copy.

        This takes no lock, so only the engine thread may call it. That thread must be done with
        the result before it starts other work.
        """
        return _sorted_rows_of(self.values, rows)

    def mark_filled(self, count: int) -> None:
        """Take note that warm-up has written the first `count` rows of `values`."""
        self._fresh.array[:count] = self.enabled

    def write(self, rows: Indices, values: Array) -> None:
        if self.enabled:
            with self._lock:
                self.values[rows] = values
                self._fresh.array[rows] = True
            self.is_due.array[rows] = False

    def mark_stale(self, rows: Indices, *, all_due: bool) -> None:
        """Mark rows as stale.

        With `all_due`, background refresh will recompute all of these rows. Otherwise, only the
        rows that were fresh until now are added to its work.
        """
        fresh = self._fresh.array
        due_rows = rows if all_due else rows[fresh[rows]]
        self.is_due.array[due_rows] = self.enabled
        fresh[rows] = False

    def mark_all_stale(self) -> None:
        self.mark_stale(self._fresh.array.nonzero()[0], all_due=True)

    def forget(self, rows: Indices) -> None:
        """Mark rows as stale, and leave them out of background refresh."""
        self._fresh.array[rows] = False
        self.is_due.array[rows] = False

    def columns(self) -> list[Column]:
        """List the columns that have a row for each node."""
        flags = [self._fresh, self.is_due]
        return [*flags, self._values] if self.enabled else flags


def count_non_finite(outputs: Array) -> int:
    """Count the rows that hold a NaN or an infinity."""
    finite = np.isfinite(outputs)
    if np.count_nonzero(finite) == finite.size:  # This is the usual case, and the quickest test.
        return 0
    return int(np.count_nonzero(~finite.reshape(len(outputs), -1).all(axis=1)))


def _sorted_rows_of(array: Array, rows: Indices) -> Array:
    if rows[-1] - rows[0] == len(rows) - 1:
        return array[rows[0] : rows[-1] + 1]
    return array.take(rows, axis=0)


@compiled_for("f4[:, ::1], b1[::1], i8[::1]", "f8[:, ::1], b1[::1], i8[::1]")
@brief_kernel
def _read(values: Array, fresh: Array, rows: Indices) -> tuple[Array, Indices, Indices]:
    outputs = np.empty((len(rows), values.shape[1]), values.dtype)
    is_stale = np.zeros(len(rows), np.bool_)
    for position, row in enumerate(rows):
        if row < 0:
            outputs[position] = np.nan
        elif fresh[row]:
            for column in range(values.shape[1]):
                outputs[position, column] = values[row, column]
        else:
            is_stale[position] = True
    return outputs, np.flatnonzero(is_stale), np.flatnonzero(rows < 0)
