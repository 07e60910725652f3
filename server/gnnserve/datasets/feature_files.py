"""Features that come apart from the nodes' table: a .npy matrix, or a table of entries."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gnnserve.datasets.graph_options import NodeOptions
from gnnserve.datasets.index import NodeIndex
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.id_columns import interner
from gnnserve.datasets.tables.matrix import Matrix
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.opening import open_table
from gnnserve.datasets.tables.table import Expected, line_of
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array
from gnnserve.resources import free_host_bytes
from gnnserve.sizes import format_size


def read_npy(path: Path) -> Array:
    """Numbers from a .npy file. Raises DataError."""
    try:
        array = np.lib.format.open_memmap(path, "r")  # which checks the size before it is taken
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except Exception:
        raise DataError(f"{path} is not a whole .npy array of numbers, as np.save writes") from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"{path} holds {array.dtype}, not numbers")
    return np.asarray(array)


def read_matrix(path: Path, options: NodeOptions) -> Array:
    """Integers stay integers, and floats become float32, unless the options say otherwise."""
    given = read_npy(path)
    if given.ndim not in (1, 2):
        raise DataError(f"{path} must have a row for each node, not the shape {list(given.shape)}")
    given = given[:, None] if given.ndim == 1 else given
    whole = given.dtype.kind in "iu" and (options.fill or 0.0).is_integer()
    dtype = options.dtype or ("int64" if whole else "float32")
    with np.errstate(all="ignore"):
        matrix = np.array(given, dtype, order="C")
    good = matrix == given if dtype == "int64" else np.isfinite(matrix)
    if options.fill is not None and not good.all():
        gaps = ~np.isfinite(given)
        matrix[gaps], good = options.fill, good | gaps
    if not good.all():
        row, column = np.unravel_index(good.argmin(), good.shape)
        value = given[row, column]
        option = ("dtype", "float64") if np.isfinite(value) else ("fill", "NUMBER")
        raise DataError(
            f"{path}, row {row}, column {column} (from 0): {value} is not a finite {dtype}."
            f" Give {options.say(*option)}"
        )
    return matrix


def _rank(column: Column) -> float:
    """Where a column of entries belongs: as its heading says, or else where it is."""
    if column.role == "id" or column.name in ("value", "count", "weight"):
        return -1 if column.role else math.inf
    return 1.5 if column.name.startswith("feature") else column.at


class Entries:
    """Rows of id, feature number from 0, and value (1 if there is none). Repeats add up."""

    def __init__(
        self, path: Path, options: NodeOptions, index: NodeIndex, advance: Callable[[int], None]
    ) -> None:
        expected = Expected(1, (), index.__contains__, bool(index.listed))
        with open_table(path, options, expected, advance) as table:
            self.table = table
            used = sorted(table.plain_columns(), key=_rank)
            if len(used) not in (2, 3) or any(each.holds == "lists" for each in used):
                raise DataError(
                    f"{path} must have an id, a feature's number and perhaps a value in each row."
                    f" It was read as {table.form()}, with {len(used)} columns"
                )
            matrix = Matrix(table, NumberReader(table), used[1:], "float64")
            codes, lines = [], []
            for batch in table.batches(used):
                codes.append((index.find if index.listed else index.add)(table, batch, used[0]))
                for at in np.flatnonzero(codes[-1] < 0)[:1]:
                    cell = quoted(interner(table, batch, used[0])[at].as_py())
                    raise table.error(batch.lines[at], used[0], f"{cell} is not a node")
                matrix.add(batch)
                lines.append(batch.lines)
        if not lines:
            raise DataError(f"{path} has no rows. It was read as {table.form()}")
        numbers, _ = matrix.take(None, optional=False)
        places = numbers[:, 0]
        for at in np.flatnonzero((places < 0) | (places >= 2**31) | (places % 1 != 0))[:1]:
            why = f"{places[at]:g} is not a feature's number, which counts from 0"
            raise table.error(line_of(lines, at), used[1], why)
        self._codes, self._places = np.concatenate(codes), places.astype(np.int64)
        self._values = numbers[:, 1] if len(used) == 3 else np.ones(len(places))

    def dense(self, count: int, rows: Array | None, dtype: str) -> Array:
        """`rows` has the row of each code, if that is not itself."""
        size = count, int(self._places.max(initial=-1)) + 1
        if (needed := size[0] * size[1] * np.dtype(dtype).itemsize) > free_host_bytes() // 2:
            raise DataError(
                f"{self.table.path} makes features of shape {list(size)}, which need"
                f" {format_size(needed)}: over half of the memory that is free"
            )
        with np.errstate(all="ignore"):
            matrix, values = np.zeros(size, dtype), self._values.astype(dtype)
        if not np.allclose(values, self._values, rtol=1e-6, atol=1e-30):
            raise DataError(f"{self.table.path} has values that {dtype} cannot hold")
        np.add.at(
            matrix, (self._codes if rows is None else rows[self._codes], self._places), values
        )
        return matrix
