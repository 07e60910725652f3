"""Columns in mapped files that are larger than the memory that could cache them.

When a page is missing, the kernel reads hundreds of kilobytes around it, and the thread waits. For
rows that are scattered, nearly all of that reading is wasted, and it pushes out pages that are
still wanted. So such a column first asks for just the pages that it needs, all at once.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from gnnserve.graph.columns import Column
from gnnserve.graph.kernels import Array, Indices

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class PagedColumn(Column):
    """A column on the host, most of whose rows are on the disk."""

    def take(self, rows: Indices, index: Tensor | None = None) -> Tensor:
        with _fetching(self.array, rows):
            return super().take(rows, index)

    def put(self, rows: Indices, values: Tensor | bool, index: Tensor | None = None) -> None:
        with _fetching(self.array, rows):  # A page must be read before a part of it is written.
            super().put(rows, values, index)


@contextmanager
def _fetching(array: Array, rows: Indices) -> Iterator[None]:
    """Ask for the pages of some rows before the block uses them.

    The kernel may drop such a page again before it is used. So during the block it is also told
    not to read around a missing page. Afterwards it does so again, which a whole copy needs.
    """
    start = array.ctypes.data
    _advise(start, start + array.nbytes, mmap.MADV_RANDOM)
    try:
        _prefetch(array, rows)
        yield
    finally:
        _advise(start, start + array.nbytes, mmap.MADV_NORMAL)


def _prefetch(array: Array, rows: Indices) -> None:
    """Start to read these rows of a C-contiguous array from its file, and do not wait for them."""
    if not len(rows):
        return
    row_bytes = array[:1].nbytes
    starts = array.ctypes.data + np.sort(rows) * row_bytes
    ends = starts + row_bytes

    # Rows that are less than a page apart are asked for as one run.
    gaps = np.flatnonzero(starts[1:] - ends[:-1] >= mmap.PAGESIZE)
    run_starts = starts[np.append(0, gaps + 1)]
    run_ends = ends[np.append(gaps, -1)]
    for start, end in zip(run_starts.tolist(), run_ends.tolist(), strict=True):
        _advise(start, end, mmap.MADV_WILLNEED)


def _advise(start: int, end: int, advice: int) -> None:
    """Tell the kernel how these addresses will be used. A failure costs only time."""
    start -= start % mmap.PAGESIZE
    _madvise(start, end - start, advice)
