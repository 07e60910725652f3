"""This module gathers columns of numbers, and columns of lists of numbers, into a matrix."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gnnserve.datasets.tables.doubts import FLOAT32_WHOLE_NUMBERS, loses_digits, warn_if_rounded
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.lists import check_not_pairs, split_lists
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.parquet import is_list
from gnnserve.datasets.tables.table import Batch, Table, line_of
from gnnserve.errors import DataError

Array = NDArray[Any]


class Matrix:
    """A `Matrix` collects some of a table's columns as numbers.

    Call `add` with each batch, and then call `take` with the rows that are wanted. An empty cell is
    held as a NaN until then. `take` replaces the NaN with the `fill` option's number, or raises an
    error if that option is not set. An empty cell in a row that is never taken causes no error.
    """

    def __init__(
        self, table: Table, reader: NumberReader, columns: Sequence[Column], dtype: str
    ) -> None:
        self.columns = list(columns)
        self._table = table
        self._reader = reader
        self._dtype = dtype
        # An empty cell is marked with a NaN, which only floats can hold. Even integers are
        # therefore kept as floats until `take` converts them.
        self._kept_as = np.float32 if dtype == "float32" else np.float64
        self._groups = list(_groups(columns))
        # This list says how many columns of the matrix each group of the table's columns fills. For
        # example, a column whose cells are lists of 3 numbers has the width 3. The width of a
        # column of lists is 0 until its first non-empty list has been read.
        self._widths = [0 if _holds_lists(group) else len(group) for group in self._groups]
        # Each batch has an entry here, which holds one array for each group of columns.
        self._parts: list[list[Array]] = []
        self._lines: list[Sequence[int]] = []
        self._whole: Array | None = None
        self._rounded_columns: set[Column] = set()
        for column in columns:
            if column.holds == "numbers":
                check_not_pairs(table, column)

    def add(self, batch: Batch) -> None:
        """Read a batch's numbers, and raise DataError if a cell cannot be read."""
        parts = []
        for group_index, group in enumerate(self._groups):
            if _holds_lists(group):
                parts.append(self._read_lists(batch, group_index))
            else:
                parts.append(self._read_scalars(batch, group))
            if self._dtype == "float32":
                self._check_rounding(parts[-1], group)
        self._parts.append([part.astype(self._kept_as) for part in parts])
        self._lines.append(batch.lines)

    def take(self, rows: Array | None, *, optional: bool) -> tuple[Array, list[Column]]:
        """Return some rows of the matrix, and the table's column that each column comes from.

        `rows` selects the rows, and None selects all of them. If `optional` is true, a column that
        is empty in all the selected rows is left out.

        Raises:
            DataError: A cell is empty, and the options give no number to fill it with.
        """
        values = self._joined() if rows is None else self._joined()[rows]
        origins = self._origins()
        if values.size and np.isnan(values.min()):
            empty = np.isnan(values)
            if optional:
                has_values = ~empty.all(axis=0)
                if not has_values.all():
                    values = values[:, has_values]
                    empty = empty[:, has_values]
                    origins = [origins[index] for index in np.flatnonzero(has_values)]
            fill = self._table.options.fill
            if fill is None and empty.any():
                row, index = np.unravel_index(empty.argmax(), empty.shape)
                table_row = int(row if rows is None else rows[row])
                raise self._missing_number(table_row, origins[index])
            values[empty] = fill
            self._reader.filled += int(empty.sum())
        return np.ascontiguousarray(values, self._dtype), origins

    def ends_with_sums(self) -> bool:
        """Return whether the last row sums three or more rows above it, and is not all zeros."""
        values = self._joined()
        if len(values) < 4 or not values[-1].any():
            return False
        return bool(np.allclose(values[:-1].sum(axis=0, dtype=np.float64), values[-1], rtol=1e-4))

    def _check_rounding(self, values: Array, group: list[Column]) -> None:
        """Warn once of each column in which float32 rounds a large integer or a time."""
        has_large = (np.abs(values) > FLOAT32_WHOLE_NUMBERS).any(axis=0)
        for index in np.flatnonzero(has_large):
            column = group[0 if _holds_lists(group) else index]
            if column not in self._rounded_columns and loses_digits(values[:, index]):
                self._rounded_columns.add(column)
                place = f"{self._table.path}, column {column}"
                warn_if_rounded(values[:, index], place, self._table.say)

    def _origins(self) -> list[Column]:
        """Return the table's column that each column of the matrix comes from."""
        origins = []
        for group, width in zip(self._groups, self._widths, strict=True):
            if _holds_lists(group):
                origins += group * max(width, 1)
            else:
                origins += group
        return origins

    def _joined(self) -> Array:
        """Return all the batches as one array, freeing each batch as soon as it is copied."""
        if self._whole is None:
            offsets = np.cumsum([0, *(max(width, 1) for width in self._widths)])
            self._whole = np.empty((sum(map(len, self._lines)), offsets[-1]), self._kept_as)
            start = 0
            for lines in self._lines:
                end = start + len(lines)
                for group_index, part in enumerate(self._parts.pop(0)):
                    self._whole[start:end, offsets[group_index] : offsets[group_index + 1]] = part
                start = end
        return self._whole

    def _read_scalars(self, batch: Batch, group: list[Column]) -> Array:
        """Read a group of columns that have one number in each cell.

        A table may have thousands of columns, and parsing each one separately would be slow.
        Neighbouring columns of the same Arrow type are therefore joined and parsed in one call.
        """
        count = len(batch.lines)
        parts = []
        for _, same_type in groupby(group, lambda column: batch.cells[column.position].type):
            columns = list(same_type)

            def refuse(index: int, why: str, columns: list[Column] = columns) -> DataError:
                column_index, row = divmod(index, count)
                return self._table.error(batch.lines[row], columns[column_index], why)

            cells = pa.concat_arrays([batch.cells[column.position] for column in columns])
            parts.append(self._reader.read(cells, self._dtype, refuse).reshape(-1, count))
        return np.concatenate(parts).T

    def _read_lists(self, batch: Batch, group_index: int) -> Array:
        """Read a column in which each cell is a list of numbers, and return a row for each cell.

        All the lists must have the same length, except that an empty list gives a row of NaNs.
        """
        [column] = self._groups[group_index]
        cells = batch.cells[column.position]
        lists = cells if is_list(cells.type) else split_lists(cells.cast(pa.string()))
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        present = np.flatnonzero(lengths)
        if not len(present):
            return np.full((len(lists), 1), np.nan)

        if not self._widths[group_index]:
            self._widths[group_index] = int(lengths[present[0]])
        width = self._widths[group_index]
        ragged_rows = present[lengths[present] != width]
        if len(ragged_rows):
            row = ragged_rows[0]
            why = f"this list has {lengths[row]} numbers, and those before it have {width}"
            raise self._table.error(batch.lines[row], column, why)

        def refuse(index: int, why: str) -> DataError:
            return self._table.error(batch.lines[present[index // width]], column, why)

        values = np.full((len(lists), width), np.nan)
        values[present] = self._reader.read(lists.flatten(), self._dtype, refuse).reshape(-1, width)
        return values

    def _missing_number(self, row: int, column: Column) -> DataError:
        return self._table.error(
            line_of(self._lines, row),
            column,
            f"a number is missing. Give {self._table.say('fill', 'NUMBER')} to stand in for"
            " empty cells, or leave the column out",
        )


def _groups(columns: Sequence[Column]) -> Iterator[list[Column]]:
    """Divide columns into the groups that are read together.

    A column whose cells are lists forms a group by itself. Consecutive columns of single numbers
    form one group.
    """
    for are_lists, run in groupby(columns, lambda column: column.holds == "lists"):
        if are_lists:
            yield from ([column] for column in run)
        else:
            yield list(run)


def _holds_lists(group: list[Column]) -> bool:
    return group[0].holds == "lists"
