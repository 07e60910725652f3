"""A column of labels or of types."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnserve.datasets.interner import Codes, Interner
from gnnserve.datasets.tables.cells import is_fraction, is_missing, is_numeric, mostly_numeric
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.table import Batch, Table, line_of
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array


class Categories:
    """`add` each batch, and then ask."""

    def __init__(self, table: Table, column: Column, *, required: bool) -> None:
        self.column, self._table, self._required = column, table, required
        self._spellings = Interner()
        self._codes: list[Codes] = [np.empty(0, np.int32)]
        self._lines: list[Sequence[int]] = []

    def add(self, batch: Batch) -> None:
        try:
            cells = batch.cells[self.column.at].cast(pa.string()).fill_null("")
        except pa.ArrowException:
            why = "it must hold one name or number a row"
            raise self._table.error(batch.lines[0], self.column, why) from None
        if self._required and (at := pc.index(cells, "").as_py()) >= 0:
            raise self._table.error(batch.lines[at], self.column, "the type is empty")
        self._codes.append(self._spellings.add(cells))
        self._lines.append(batch.lines)

    def numbered(self) -> tuple[Array, list[str]]:
        """Each row's place among the sorted names, or -1 if it is empty, and the names."""
        found = self._spellings.texts().to_pylist()
        names = sorted(filter(None, found))
        if all(name.isascii() and name.isdigit() for name in names):
            names.sort(key=len)
        places = {name: at for at, name in enumerate(names)}
        return self._by_row([places.get(name, -1) for name in found], np.int64), names

    def labels(self, reader: NumberReader) -> tuple[Array, list[str] | None]:
        """Integers as they are, with -1 for a gap. Floats, with NaN. Or `numbered` classes."""
        found = ["" if is_missing(cell) else cell for cell in self._spellings.texts().to_pylist()]
        measured = mostly_numeric(found) and any(map(is_fraction, found))
        if not measured and not all(map(is_numeric, filter(None, found))):
            return self.numbered()

        def refuse(code: int, why: str) -> DataError:
            row = int((np.concatenate(self._codes) == code).argmax())
            return self._table.error(line_of(self._lines, row), self.column, why)

        numbers = reader.read(pa.array(found), "float64", refuse)
        if (np.nan_to_num(numbers) % 1 == 0).all() and not (abs(numbers) > 2**53).any():
            return self._by_row(np.nan_to_num(numbers, nan=-1), np.int64), None
        return self._by_row(numbers, np.float32), None

    def _by_row(self, by_code: Any, dtype: type) -> Array:
        return np.array(by_code, dtype)[np.concatenate(self._codes)]
