"""This module reads node features that are in a file of their own, outside the table of nodes.

The file is a .npy matrix, a sparse matrix, or a table that lists the entries of a sparse matrix.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from gnnserve.datasets.graph_options import NodeOptions
from gnnserve.datasets.index import NodeIndex
from gnnserve.datasets.interner import Codes
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.doubts import warn_if_rounded
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.id_columns import id_texts
from gnnserve.datasets.tables.matrix import Matrix
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.opening import open_bytes, open_table
from gnnserve.datasets.tables.sparse import read_sparse
from gnnserve.datasets.tables.table import Batch, Expected, Table, line_of
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array
from gnnserve.resources import free_host_bytes
from gnnserve.sizes import format_size


def read_npy(path: Path) -> Array:
    """Return the array in a .npy file, mapped into memory for reading only.

    Raises:
        DataError: The file cannot be read, or is not a complete array of numbers.
    """
    try:
        # A damaged file may declare a huge shape. Memory-mapping the file checks that shape against
        # the file's size, before any memory is allocated for the array.
        array = np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except Exception:
        raise DataError(f"{path} is not a whole .npy array of numbers, as np.save writes") from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"{path} holds {array.dtype}, not numbers")
    return np.asarray(array)


def read_matrix(path: Path, options: NodeOptions) -> Array:
    """Read a .npy file or a sparse matrix as a dense matrix with one row of features for each node.

    The integers of a .npy file become int64, as they may be categories. Everything else becomes
    float32, unless the options ask for another dtype.

    Raises:
        DataError: The file is not such a matrix, or a value is not finite in the chosen dtype.
    """
    with open_bytes(path) as file:
        sparse = read_sparse(path, file)
    if sparse:
        entries, _ = sparse
        _require_memory(path, entries.shape, "float64")
    given = entries.toarray() if sparse else read_npy(path)
    if given.ndim not in (1, 2):
        raise DataError(f"{path} must have a row for each node, not the shape {list(given.shape)}")
    if given.ndim == 1:
        given = given[:, None]
    are_integers = not sparse and given.dtype.kind in "iu" and (options.fill or 0.0).is_integer()
    dtype = options.dtype or ("int64" if are_integers else "float32")
    with np.errstate(all="ignore"):
        matrix = np.array(given, dtype, order="C")
    good = (matrix == given) if dtype == "int64" else np.isfinite(matrix)
    if options.fill is not None and not good.all():
        gaps = ~np.isfinite(given)
        matrix[gaps] = options.fill
        good = good | gaps
    if not good.all():
        row, column = np.unravel_index(good.argmin(), good.shape)
        value = given[row, column]
        option = ("dtype", "float64") if np.isfinite(value) else ("fill", "NUMBER")
        raise DataError(
            f"{path}, row {row}, column {column} (from 0): {value} is not a finite {dtype}."
            f" Give {options.say(*option)}"
        )
    if dtype == "float32" and given.dtype != np.float32:
        warn_if_rounded(given, path, options.say)
    return matrix


def _require_memory(path: Path, shape: tuple[int, int], dtype: str) -> None:
    """Raise DataError if a dense matrix would take over half of the free memory."""
    needed_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if needed_bytes > free_host_bytes() // 2:
        raise DataError(
            f"{path} makes features of shape {list(shape)}, which need"
            f" {format_size(needed_bytes)}: over half of the memory that is free"
        )


class Entries:
    """`Entries` reads sparse features from a table that has a row for each entry of the matrix.

    A row holds a node's id, a feature's number counted from 0, and optionally a value, which
    defaults to 1. Rows that name the same node and feature are summed.
    """

    def __init__(
        self, path: Path, options: NodeOptions, index: NodeIndex, advance: Callable[[int], None]
    ) -> None:
        expected = Expected(
            id_columns=1, is_id=index.__contains__, knows_every_id=bool(index.listed)
        )
        codes = []
        lines: list[Sequence[int]] = []
        with open_table(path, options, expected, advance) as table:
            self.table = table
            id_column, *number_columns = _entry_columns(table)
            matrix = Matrix(table, NumberReader(table), number_columns, "float64")
            for batch in table.batches([id_column, *number_columns]):
                codes.append(_node_codes(table, batch, id_column, index))
                matrix.add(batch)
                lines.append(batch.lines)
        if not lines:
            raise DataError(f"{path} has no rows. It was read as {table.form()}")

        numbers, _ = matrix.take(None, optional=False)
        features = numbers[:, 0]
        bad_rows = np.flatnonzero((features < 0) | (features >= 2**31) | (features % 1 != 0))
        if len(bad_rows):
            row = bad_rows[0]
            why = f"{features[row]:g} is not a feature's number, which counts from 0"
            raise table.error(line_of(lines, row), number_columns[0], why)
        self._codes = np.concatenate(codes)
        self._features = features.astype(np.int64)
        self._values = numbers[:, 1] if len(number_columns) == 2 else np.ones(len(features))

    def dense(self, node_count: int, row_of_code: Array | None, dtype: str) -> Array:
        """Return the entries as a dense matrix with a row for each node.

        The entries refer to nodes by their codes, which are the numbers that `NodeIndex` gave to
        the ids. `row_of_code[code]` is a node's row in the matrix. If `row_of_code` is None, each
        node's row equals its code.

        Raises:
            DataError: The matrix needs over half of the free memory, or `dtype` cannot hold a
                value.
        """
        feature_count = int(self._features.max(initial=-1)) + 1
        size = node_count, feature_count
        _require_memory(self.table.path, size, dtype)
        matrix = np.zeros(size, dtype)
        with np.errstate(all="ignore"):
            values = self._values.astype(dtype)
        if not np.allclose(values, self._values, rtol=1e-6, atol=1e-30):
            raise DataError(f"{self.table.path} has values that {dtype} cannot hold")
        if dtype == "float32":
            warn_if_rounded(self._values, self.table.path, self.table.say)
        rows = self._codes if row_of_code is None else row_of_code[self._codes]
        np.add.at(matrix, (rows, self._features), values)
        return matrix


def _entry_columns(table: Table) -> list[Column]:
    """Return the column of node ids, the column of feature numbers, and any column of values.

    Raises:
        DataError: The table does not have two or three columns of single values.
    """
    columns = sorted(table.plain_columns(), key=_entry_order)
    if len(columns) not in (2, 3) or any(column.holds == "lists" for column in columns):
        raise DataError(
            f"{table.path} must have an id, a feature's number and perhaps a value in each row."
            f" It was read as {table.form()}, with {len(columns)} columns"
        )
    return columns


def _entry_order(column: Column) -> float:
    """Return a key that sorts columns into the order id, feature number, value.

    A column whose heading does not say which of these it holds keeps its place in the table.
    """
    if column.role == "id":
        return -1
    if column.name in ("value", "count", "weight"):
        return -1 if column.role else math.inf
    if column.name.startswith("feature"):
        return 1.5
    return column.position


def _node_codes(table: Table, batch: Batch, column: Column, index: NodeIndex) -> Codes:
    """Return the code of each row's node, which is the number that `index` gives to its id.

    If no table of nodes or feature matrix lists the nodes, an id that is new is added to `index`.

    Raises:
        DataError: An id is empty, or is not among the listed nodes.
    """
    codes = index.find(table, batch, column) if index.listed else index.add(table, batch, column)
    unknown_rows = np.flatnonzero(codes < 0)
    if len(unknown_rows):
        row = unknown_rows[0]
        cell = id_texts(table, batch, column)[row].as_py()
        raise table.error(batch.lines[row], column, f"{quoted(cell)} is not a node")
    return codes
