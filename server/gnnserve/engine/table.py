"""The answer table: each node's output, and whether it is fresh."""

import threading
from typing import Any

import numpy as np

from gnnserve.graph.kernels import Array, Indices


class AnswerTable:
    """The engine thread writes and the event loop reads, each under one short lock.

    The system gives the table a page only when a row on that page is first written.
    """

    def __init__(
        self, num_nodes: int, shape: tuple[int, ...], dtype: Any, *, enabled: bool
    ) -> None:
        self.enabled = enabled
        self._values = np.zeros((num_nodes if enabled else 1, *shape), dtype)
        self._fresh = np.zeros(len(self._values), np.bool_)
        self._lock = threading.Lock()

    @property
    def row_bytes(self) -> int:
        return self._values[:1].nbytes

    @property
    def nbytes(self) -> int:
        return int(np.count_nonzero(self._fresh)) * self.row_bytes

    def read(self, rows: Indices) -> tuple[Array, Indices]:
        """A copy of the rows, and the positions of the stale ones, which hold nothing of use."""
        if not self.enabled:
            rows = np.zeros_like(rows)  # a row that is never written
        with self._lock:
            values, fresh = self._values.take(rows, axis=0), self._fresh[rows]
        return values, (~fresh).nonzero()[0]

    def write(self, rows: Indices, values: Array) -> None:
        if self.enabled:
            with self._lock:
                self._values[rows] = values
                self._fresh[rows] = True
