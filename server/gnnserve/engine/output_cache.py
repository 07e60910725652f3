"""The answer table of one node type: each node's output, and whether it is fresh."""

import math
import threading
from typing import NamedTuple

import numpy as np

from gnnserve.graph.adjacency import among
from gnnserve.graph.columns import Column
from gnnserve.graph.kernels import Array, Indices, brief_kernel, compiled_for


class Lookup(NamedTuple):
    outputs: Array  # a copy. Stale rows are unset, and unknown ones are NaN
    stale: Indices  # positions
    missing: Indices  # the positions of unknown ids


class AnswerTable:
    """The engine thread writes and the event loop reads, each under one short lock.

    What a change does to it needs no lock, as nobody reads while the gate is shut.
    """

    def __init__(self, values: Column, num_nodes: int, *, enabled: bool) -> None:
        """`values` has a row for each node, unless answers are not to be kept."""
        self.enabled, self.shape, self.dtype = enabled, values.array.shape[1:], values.array.dtype
        self._values, self._width = values, math.prod(self.shape)
        self.row_bytes = self._width * self.dtype.itemsize
        self._fresh = Column.of_flags(max(num_nodes, len(values.array)))
        self.due = Column.of_flags(len(self._fresh.array))  # stale, and worth computing when idle
        self._lock = threading.Lock()

    @property
    def values(self) -> Array:
        return self._values.array

    @property
    def nbytes(self) -> int:
        return int(np.count_nonzero(self._fresh.array)) * self.row_bytes

    def read(self, rows: Indices) -> Lookup:
        """Row -1 stands for an unknown id."""
        flat = self._values.array.reshape(len(self._values.array), self._width)
        with self._lock:
            outputs, stale, missing = _read(flat, self._fresh.array, rows)
        return Lookup(outputs.reshape(len(rows), *self.shape), stale, missing)

    def is_fresh(self, rows: Indices) -> Array:
        return self._fresh.array[rows]

    def peek(self, rows: Indices) -> Array | None:
        """Distinct, sorted rows if all are fresh, and uncopied if they are a range.

        It takes no lock, so it is only for the thread that writes.
        """
        if not self.is_fresh(rows).all():
            return None
        in_a_row = rows[-1] - rows[0] == len(rows) - 1
        return self.values[rows[0] : rows[-1] + 1] if in_a_row else self.values.take(rows, axis=0)

    def filled(self, count: int) -> None:
        """Before any reader: a plan has written that many rows of `values`."""
        self._fresh.array[:count] = self.enabled

    def write(self, rows: Indices, values: Array) -> None:
        if self.enabled:
            with self._lock:
                self.values[rows] = values
                self._fresh.array[rows] = True
            self.due.array[rows] = False

    def mark_stale(self, rows: Indices, *, all_due: bool) -> None:
        """Unless `all_due`, only those that somebody has asked for are due."""
        fresh = self._fresh.array
        self.due.array[rows if all_due else rows[fresh[rows]]] = self.enabled
        fresh[rows] = False

    def forget(self, rows: Indices) -> None:
        self._fresh.array[rows] = self.due.array[rows] = False

    def columns(self) -> list[Column]:
        return [self._fresh, self.due, *[self._values] * self.enabled]


class AssumedTable(AnswerTable):
    """A table as a what-if sees it: with more rows stale, and never written to."""

    def __init__(self, table: AnswerTable, stale: Indices | None) -> None:
        """`stale` includes the rows that the table does not have. None means every row."""
        vars(self).update(vars(table), enabled=False)
        self._stale = stale

    def read(self, rows: Indices) -> Lookup:
        hidden = self._is_hidden(rows)
        outputs, stale, _ = super().read(np.where(hidden, -1, rows))
        hidden[stale] = True
        return Lookup(outputs, hidden.nonzero()[0], (rows < 0).nonzero()[0])

    def is_fresh(self, rows: Indices) -> Array:
        fresh: Array = self._fresh.array.take(rows, mode="clip") & ~self._is_hidden(rows)
        return fresh

    def _is_hidden(self, rows: Indices) -> Array:
        return rows >= 0 if self._stale is None else among(rows, self._stale)


def count_non_finite(outputs: Array) -> int:
    """Count the rows that hold a NaN or an infinity."""
    finite = np.isfinite(outputs)
    if np.count_nonzero(finite) == finite.size:  # This is the usual case, and the quickest test.
        return 0
    return int(np.count_nonzero(~finite.reshape(len(outputs), -1).all(axis=1)))


@compiled_for("f4[:, ::1], b1[::1], i8[::1]", "f8[:, ::1], b1[::1], i8[::1]")
@brief_kernel
def _read(values: Array, fresh: Array, rows: Indices) -> tuple[Array, Indices, Indices]:
    outputs = np.empty((len(rows), values.shape[1]), values.dtype)
    is_stale = np.zeros(len(rows), np.bool_)
    for at, row in enumerate(rows):
        if row < 0:
            outputs[at] = np.nan
        elif fresh[row]:
            for column in range(values.shape[1]):
                outputs[at, column] = values[row, column]
        else:
            is_stale[at] = True
    return outputs, np.flatnonzero(is_stale), np.flatnonzero(rows < 0)
