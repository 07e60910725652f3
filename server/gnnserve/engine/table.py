"""The answer table of one node type: each node's output, and whether it is fresh."""

import math
import threading
from typing import NamedTuple

import numpy as np

from gnnserve.graph.kernels import Array, Indices, brief_kernel


class Lookup(NamedTuple):
    outputs: Array  # a copy. Stale rows are unset, and unknown ones are NaN
    stale: Indices  # positions
    unknown: Indices  # positions


class AnswerTable:
    """The engine thread writes and the event loop reads, each under one short lock."""

    def __init__(self, values: Array, num_nodes: int) -> None:
        """`values` has a row for each node, or no rows if answers are not to be kept."""
        self.enabled, self.shape, self.dtype = len(values) > 0, values.shape[1:], values.dtype
        self.values = values
        self._values = values.reshape(len(values), math.prod(self.shape))
        self._fresh = np.zeros(num_nodes, np.bool_)
        self._lock = threading.Lock()
        self.row_bytes = self._values.shape[1] * values.itemsize

    @property
    def nbytes(self) -> int:
        return int(np.count_nonzero(self._fresh)) * self.row_bytes

    def read(self, rows: Indices) -> Lookup:
        """Row -1 stands for an unknown id."""
        with self._lock:
            outputs, stale, unknown = _read(self._values, self._fresh, rows)
        return Lookup(outputs.reshape(len(rows), *self.shape), stale, unknown)

    def is_fresh(self, rows: Indices) -> Array:
        return self._fresh[rows]

    def peek(self, rows: Indices) -> Array | None:
        """Distinct, sorted rows if all are fresh, and uncopied if they are a range.

        It takes no lock, so it is only for the thread that writes.
        """
        if not self._fresh[rows].all():
            return None
        in_a_row = rows[-1] - rows[0] == len(rows) - 1
        return self.values[rows[0] : rows[-1] + 1] if in_a_row else self.values.take(rows, axis=0)

    def filled(self) -> None:
        """Before any reader: a plan has written every row of `values`."""
        self._fresh[:] = self.enabled

    def write(self, rows: Indices, values: Array) -> None:
        if self.enabled:
            with self._lock:
                self._values[rows] = values.reshape(len(rows), self._values.shape[1])
                self._fresh[rows] = True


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
