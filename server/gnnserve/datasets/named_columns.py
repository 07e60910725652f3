"""This module reads columns that keep their names, such as `time`, and a column of edge keys."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gnnserve.datasets.account import Account, columns
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column, plain_name
from gnnserve.datasets.tables.id_columns import are_integers, as_integers, id_texts
from gnnserve.datasets.tables.matrix import Matrix
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.options import Selector
from gnnserve.datasets.tables.table import Batch, Cells, Table, line_of
from gnnserve.errors import DataError
from gnnserve.graph.convert import EDGE_INDEX, EDGE_KEYS
from gnnserve.graph.kernels import Array


class NamedColumns:
    """`NamedColumns` collects columns that each become an attribute, named by its heading.

    The numbers are float64, which holds a Unix time exactly, unless the option `dtype` is set. A
    column of integers that float64 would round, such as times in nanoseconds, is int64.

    Attributes:
        names: Each column maps to the name of its attribute.
    """

    def __init__(
        self, table: Table, option: str, selectors: Iterable[Selector], reader: NumberReader
    ) -> None:
        selectors = list(selectors)
        self.columns = table.select(option, selectors)
        # A heading matches in any letter case. The attribute is then spelled as the user asked.
        asked = {plain_name(name): name for name in selectors if isinstance(name, str)}
        self.names = {column: asked.get(column.name, column.heading) for column in self.columns}
        for column in self.columns:
            if not column.heading or column.heading in (EDGE_INDEX, EDGE_KEYS, "num_nodes"):
                raise DataError(
                    f"{table.say(option)} names each attribute by its column's heading, and column"
                    f" {column} of {table.path} has none that will do"
                )
        dtype = table.options.dtype or "float64"
        self._matrices = {column: Matrix(table, reader, [column], dtype) for column in self.columns}
        # This holds the exact cells of each column that has had only integers so far.
        self._integers: dict[Column, list[Array]] = {column: [] for column in self.columns}

    def add(self, batch: Batch) -> None:
        for matrix in self._matrices.values():
            matrix.add(batch)
        for column, parts in list(self._integers.items()):
            try:
                integers = batch.cells[column.position].cast(pa.int64())
                parts.append(integers.to_numpy(zero_copy_only=True))  # This refuses a null.
            except pa.ArrowException:
                del self._integers[column]

    def take(self, rows: Array | None, account: Account, *, optional: bool) -> dict[str, Tensor]:
        """Return the attributes of some rows, which are chosen as for `Matrix.take`."""
        attributes = {}
        for column, matrix in self._matrices.items():
            values, origins = matrix.take(rows, optional=optional)
            if origins:
                rows_of_numbers = values if column.holds == "lists" else values[:, 0]
                if column in self._integers and np.abs(values).max(initial=0) >= 2**53:
                    rows_of_numbers = np.concatenate(self._integers[column])
                    rows_of_numbers = rows_of_numbers if rows is None else rows_of_numbers[rows]
                attributes[self.names[column]] = torch.from_numpy(rows_of_numbers)
                account.add(
                    self.names[column], f"{rows_of_numbers.dtype}, from {columns([column])}"
                )
        return attributes


class KeyColumn:
    """A `KeyColumn` collects the edges' keys. Call `add` with each batch, and then call `keys`."""

    def __init__(self, table: Table, column: Column, kind: str | None) -> None:
        self.column = column
        self._table = table
        self._kind = kind
        self._cells: list[Cells] = []
        self._lines: list[Sequence[int]] = []

    def add(self, batch: Batch) -> None:
        cells = id_texts(self._table, batch, self.column)
        if (empty_row := pc.index(cells, "").as_py()) >= 0:
            raise self._table.error(batch.lines[empty_row], self.column, "the key is empty")
        self._cells.append(cells)
        self._lines.append(batch.lines)

    def keys(self) -> Array:
        """Return every row's key. They are integers if each is spelled as one, and else text."""
        parts = [part.cast(pa.large_string()) for part in self._cells]
        cells = pa.chunked_array(parts, pa.large_string()).combine_chunks()
        is_text = self._kind == "text" or (not self._kind and self.column.is_text)
        if not is_text:
            numbers = as_integers(cells)
            is_integer = are_integers(numbers)
            if is_integer.all():
                return np.array(numbers.cast(pa.int64()))
            if self._kind:
                row = int(is_integer.argmin())
                why = f"the keys are integers, and {quoted(cells[row].as_py())} is not one"
                raise self._table.error(line_of(self._lines, row), self.column, why)
        return np.array(cells.to_pylist(), object)
