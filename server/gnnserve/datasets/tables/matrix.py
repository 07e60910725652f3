"""Gathers some columns of numbers, and of lists of them, into a matrix."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.parquet import is_list
from gnnserve.datasets.tables.table import Batch, Cells, Table, line_of
from gnnserve.errors import DataError

Array = NDArray[Any]


class Matrix:
    """`add` each batch, then `take`. Empty cells are judged only then, among the rows taken."""

    def __init__(
        self, table: Table, reader: NumberReader, columns: Sequence[Column], dtype: str
    ) -> None:
        self.columns, self._table, self._reader, self._dtype = list(columns), table, reader, dtype
        self._kept_as = np.float32 if dtype == "float32" else np.float64  # which has a NaN
        self._groups = list(_groups(columns))
        self._widths = [0 if each[0].holds == "lists" else len(each) for each in self._groups]
        self._parts: list[list[Array]] = []  # by batch, then by group
        self._lines: list[Sequence[int]] = []
        self._whole: Array | None = None

    def add(self, batch: Batch) -> None:
        parts = [
            self._lists(batch, at) if group[0].holds == "lists" else self._scalars(batch, group)
            for at, group in enumerate(self._groups)
        ]
        self._parts.append([part.astype(self._kept_as) for part in parts])
        self._lines.append(batch.lines)

    def take(self, rows: Array | None, *, optional: bool) -> tuple[Array, list[Column]]:
        """Those rows or all, and their columns: if `optional`, only those that hold anything.

        Raises:
            DataError: A cell is empty, and there is nothing to fill it with.
        """
        values = self._joined() if rows is None else self._joined()[rows]
        owners = [
            column
            for group, width in zip(self._groups, self._widths, strict=True)
            for column in (group * max(width, 1) if group[0].holds == "lists" else group)
        ]
        if values.size and np.isnan(values.min()):
            empty = np.isnan(values)
            if optional and not (kept := ~empty.all(axis=0)).all():
                values, empty = values[:, kept], empty[:, kept]
                owners = [owners[at] for at in np.flatnonzero(kept)]
            if (fill := self._table.options.fill) is None and empty.any():
                row, at = np.unravel_index(empty.argmax(), empty.shape)
                raise self._empty(int(row if rows is None else rows[row]), owners[at])
            values[empty] = fill
            self._reader.filled += int(empty.sum())
        return np.ascontiguousarray(values, self._dtype), list(dict.fromkeys(owners))

    def _joined(self) -> Array:
        if self._whole is None:
            edges = np.cumsum([0, *(max(width, 1) for width in self._widths)])
            self._whole = np.empty((sum(map(len, self._lines)), edges[-1]), self._kept_as)
            start = 0
            for lines in self._lines:
                for at, part in enumerate(self._parts.pop(0)):
                    self._whole[start : start + len(lines), edges[at] : edges[at + 1]] = part
                start += len(lines)
        return self._whole

    def _scalars(self, batch: Batch, group: list[Column]) -> Array:
        """Columns of one type are read as one, as a table may have thousands."""
        count, parts = len(batch.lines), []
        for _, alike in groupby(group, lambda column: batch.cells[column.at].type):
            columns = list(alike)

            def refuse(at: int, why: str, columns: list[Column] = columns) -> DataError:
                return self._table.error(batch.lines[at % count], columns[at // count], why)

            cells = pa.concat_arrays([batch.cells[column.at] for column in columns])
            parts.append(self._reader.read(cells, self._dtype, refuse).reshape(-1, count))
        return np.concatenate(parts).T

    def _lists(self, batch: Batch, group: int) -> Array:
        [column] = self._groups[group]
        cells = batch.cells[column.at]
        lists = cells if is_list(cells.type) else _split(cells)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        present = np.flatnonzero(lengths)
        if not len(present):
            return np.full((len(lists), 1), np.nan)
        width = self._widths[group] = self._widths[group] or int(lengths[present[0]])
        for row in present[lengths[present] != width][:1]:
            why = f"this list has {lengths[row]} numbers, and those before it have {width}"
            raise self._table.error(batch.lines[row], column, why)

        def refuse(at: int, why: str) -> DataError:
            return self._table.error(batch.lines[present[at // width]], column, why)

        values = np.full((len(lists), width), np.nan)
        values[present] = self._reader.read(lists.flatten(), self._dtype, refuse).reshape(-1, width)
        return values

    def _empty(self, row: int, column: Column) -> DataError:
        return self._table.error(
            line_of(self._lines, row),
            column,
            f"a number is missing. Give {self._table.say('fill', 'NUMBER')} to stand in for"
            " empty cells, or leave the column out",
        )


def _groups(columns: Sequence[Column]) -> Iterator[list[Column]]:
    """Each column of lists alone, and the others in runs."""
    for lists, run in groupby(columns, lambda column: column.holds == "lists"):
        alike = list(run)
        yield from ([column] for column in alike) if lists else [alike]


def _split(cells: Cells) -> Any:
    """1;2;3 as Neptune and Neo4j write a list, [1, 2, 3] as pandas does, or [1 2 3]."""
    bare = pc.utf8_trim(cells, "[] \n")
    return pc.split_pattern_regex(pc.if_else(pc.equal(bare, ""), None, bare), r"\s*[,;]\s*|\s+")
