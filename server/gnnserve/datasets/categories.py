"""This module reads a column of labels, of node types or of edge types."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnserve.datasets.interner import Codes, Interner
from gnnserve.datasets.tables.cells import is_fraction, is_missing, is_numeric, mostly_numeric
from gnnserve.datasets.tables.doubts import loses_digits, warn_if_rounded
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.lists import check_not_pairs
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.table import Batch, Table, line_of
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array


class Categories:
    """`Categories` collects a column whose values repeat, and stores each distinct value once.

    Call `add` with each batch, and then call `numbered` or `labels`.
    """

    def __init__(self, table: Table, column: Column, *, required: bool) -> None:
        self.column = column
        self._table = table
        self._required = required
        self._interner = Interner()
        self._codes: list[Codes] = [np.empty(0, np.int32)]
        self._lines: list[Sequence[int]] = []

    def add(self, batch: Batch) -> None:
        """Collect the column's cells from one batch.

        Raises:
            DataError: A cell is not a single name or number, or is empty in a required column.
        """
        try:
            cells = batch.cells[self.column.position].cast(pa.string()).fill_null("")
        except pa.ArrowException:
            why = "it must hold one name or number a row"
            raise self._table.error(batch.lines[0], self.column, why) from None
        if self._required:
            empty_row = pc.index(cells, "").as_py()
            if empty_row >= 0:
                raise self._table.error(batch.lines[empty_row], self.column, "the type is empty")
        self._codes.append(self._interner.add(cells))
        self._lines.append(batch.lines)

    def numbered(self) -> tuple[Array, list[str]]:
        """Return a number for each row's category, and the sorted names of the categories.

        For example, the cells "dog", "cat", "dog" give the numbers [1, 0, 1] and the names ["cat",
        "dog"].

        A row whose cell is empty gets -1.
        """
        distinct = self._interner.texts().to_pylist()
        names = sorted(filter(None, distinct))
        if all(name.isascii() and name.isdigit() for name in names):
            names.sort(key=len)  # This stable second sort puts 2 before 10.
        numbers = {name: number for number, name in enumerate(names)}
        return self._by_row([numbers.get(name, -1) for name in distinct], np.int64), names

    def labels(self, reader: NumberReader) -> tuple[Array, list[str] | None]:
        """Return each row's label, and the names of the classes if the labels are text.

        If all the labels are whole numbers, they keep their values as int64, with -1 for a missing
        label. Other numeric labels become float32, with NaN for a missing label. Large ones,
        such as times, stay float64 if the option `dtype` asks for that. Text labels are
        replaced by class numbers, which the method `numbered` assigns.

        Raises:
            DataError: The labels are numbers, but one of them cannot be read.
        """
        texts = self._interner.texts().to_pylist()
        distinct = ["" if is_missing(text) else text for text in texts]
        if self.column.holds == "lists":
            why = "a label must be one name or number, and not a list"
            raise self._table.error(self._lines[0][0], self.column, why)
        are_measurements = mostly_numeric(distinct) and any(map(is_fraction, distinct))
        if not are_measurements and not all(map(is_numeric, filter(None, distinct))):
            return self.numbered()

        def refuse(code: int, why: str) -> DataError:
            first_row = int((np.concatenate(self._codes) == code).argmax())
            return self._table.error(line_of(self._lines, first_row), self.column, why)

        check_not_pairs(self._table, self.column)
        numbers = reader.read(pa.array(distinct), "float64", refuse)
        are_whole = (np.nan_to_num(numbers) % 1 == 0).all()
        if are_whole and not (abs(numbers) >= 2**53).any():
            return self._by_row(np.nan_to_num(numbers, nan=-1), np.int64), None
        if self._table.options.dtype == "float64" and loses_digits(numbers):
            return self._by_row(numbers, np.float64), None
        warn_if_rounded(numbers, f"{self._table.path}, column {self.column}", self._table.say)
        return self._by_row(numbers, np.float32), None

    def _by_row(self, by_code: Any, dtype: type) -> Array:
        """Return a value for each row, given a value for each distinct text in the column.

        `by_code` has one value for each distinct text, in the order in which the texts first
        appeared.
        """
        return np.array(by_code, dtype)[np.concatenate(self._codes)]
