"""This module speeds up access to a column whose mapped file is too large to stay in memory.

When a thread touches a page that is not in memory, it waits while the operating system reads that
page and hundreds of kilobytes around it. For scattered rows, nearly all of the extra data is never
used, and it pushes wanted pages out of memory. Before a `PagedColumn` touches any rows, it
therefore asks the operating system for just their pages, all at once.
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
    """A `PagedColumn` is a column on the host, most of whose rows are on the disk."""

    def take(self, rows: Indices, index: Tensor | None = None) -> Tensor:
        with _fetching(self.array, rows):
            return super().take(rows, index)

    def put(self, rows: Indices, values: Tensor | bool, index: Tensor | None = None) -> None:
        # A write prefetches too, because a page must be read before a part of it is written.
        with _fetching(self.array, rows):
            super().put(rows, values, index)


@contextmanager
def _fetching(array: Array, rows: Indices) -> Iterator[None]:
    """Ask the operating system to load the pages of some rows, before the `with` block uses them.

    The operating system may drop a fetched page again before the block uses it. Touching that page
    would then read many others around it, so read-ahead is turned off during the block. It is
    restored afterwards, because copying a whole array is slow without read-ahead.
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
    """Tell the operating system how the memory from `start` up to `end` will be used.

    The advice is only a hint, so a failure is ignored: access would just be slower.
    """
    start -= start % mmap.PAGESIZE
    _madvise(start, end - start, advice)
