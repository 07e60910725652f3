"""This module reads a sparse matrix, from SciPy's .npz format or from Matrix Market."""

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.io
import scipy.sparse

from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.options import TableOptions
from gnnserve.datasets.tables.table import Batch, Table
from gnnserve.errors import DataError, summary

# The banner should have two % signs, but some published files have one. This pattern also takes in
# the comments below the banner, and so ends where the line with the matrix's size starts.
_MATRIX_MARKET = re.compile(rb"%%?MatrixMarket.*\n(\s*%.*\n)*")


def sparse_format(path: Path, first_bytes: bytes) -> str | None:
    """Return "Matrix Market" or "SciPy" if a file is in that format, and otherwise None."""
    if _MATRIX_MARKET.match(first_bytes):
        return "Matrix Market"
    if first_bytes.startswith(b"PK\x03\x04"):
        with suppress(zipfile.BadZipFile, NotImplementedError, ValueError):
            with zipfile.ZipFile(path) as archive:
                names = set(archive.namelist())
            return "SciPy" if {"format.npy", "shape.npy", "data.npy"} <= names else None
    return None


def skips_the_size_line(first_bytes: bytes, skip_lines: int | None) -> bool:
    """Return whether only the entries of a Matrix Market file are left, which form a text table."""
    preamble = _MATRIX_MARKET.match(first_bytes)
    return bool(preamble and (skip_lines or 0) > preamble[0].count(b"\n"))


def read_sparse(path: Path, file: io.BufferedReader) -> tuple[Any, str] | None:
    """Return the matrix in a file as a `coo_array` and its format's name, or None for other files.

    Raises:
        DataError: The file is in one of the two formats, but is damaged.
    """
    form = sparse_format(path, file.peek())
    if form is None:
        return None
    if file.peek().startswith(b"%M"):
        raise DataError(f"{path} is {form}, whose first line must start with %%. Add the second %")
    try:
        if form == "SciPy":
            matrix = scipy.sparse.load_npz(path)
            if hasattr(matrix, "check_format"):
                matrix.check_format()  # SciPy's kernels would otherwise trust damaged indices.
            if matrix.format == "bsr":
                # This format pads its blocks with zeros, which are not edges.
                matrix = matrix.tocoo()
                matrix.eliminate_zeros()
        else:
            matrix = scipy.io.mmread(io.BytesIO(file.read()))
        matrix = scipy.sparse.coo_array(matrix)
    except Exception as error:
        raise DataError(f"cannot read the sparse matrix in {path}: {summary(error)}") from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or max(matrix.shape) >= 2**31:
        raise DataError(f"{path} holds {matrix.dtype} of shape {list(matrix.shape)}, not a graph")
    return matrix, form


class SparseTable(Table):
    """A `SparseTable` presents an adjacency matrix as a table with a row for each stored entry.

    Its columns "source" and "target" hold row and column numbers from 0, and not ids.

    Attributes:
        first_id: This is the number that the file's format gives to its first row.
    """

    unit = "entry"
    typed = True

    def __init__(self, path: Path, options: TableOptions, matrix: Any, form: str) -> None:
        super().__init__(path, options)
        self.shape: tuple[int, int] = matrix.shape
        self.first_id = int(form == "Matrix Market")
        self.has_weights = bool((matrix.data != 1).any())
        self.columns = [
            Column(0, "source", "source", "source", holds="numbers"),
            Column(1, "target", "target", "target", holds="numbers"),
            Column(2, "weight", "weight", holds="numbers"),
        ]
        self._form = form
        self._arrays = matrix.row, matrix.col, matrix.data.astype(np.float64)

    def form(self) -> str:
        return f"a {self._form} matrix of shape {list(self.shape)}"

    def first_rows(self, wanted: Sequence[Column]) -> Batch:
        cells = {column.position: pa.array(self._arrays[column.position]) for column in wanted}
        return Batch(cells, range(1, len(self._arrays[0]) + 1))

    def batches(self, wanted: Sequence[Column], *, keep_blank: bool = False) -> Iterator[Batch]:
        if len(self._arrays[0]):
            yield self.first_rows(wanted)
