"""This module reads a Parquet file, or a folder of Parquet files such as Spark writes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset

from gnnserve.datasets.tables.cells import mostly_numeric
from gnnserve.datasets.tables.headings import Column, Holds
from gnnserve.datasets.tables.options import TableOptions
from gnnserve.datasets.tables.table import Batch, Table
from gnnserve.errors import DataError

_BATCH_ROWS = 1 << 16
_SAMPLE_ROWS = 200


class ParquetTable(Table):
    """A `ParquetTable` reads a table in the Parquet format.

    If pandas saved an index with the table, the index becomes the first column. That is also where
    pandas puts it in a CSV file.
    """

    unit = "row"
    typed = True

    def __init__(self, path: Path, options: TableOptions, advance: Callable[[int], None]) -> None:
        super().__init__(path, options)
        self._advance = advance
        self._dataset = pa.dataset.dataset(path, format="parquet", partitioning="hive")
        schema = self._dataset.schema
        if not self._dataset.files or not schema.names:
            raise DataError(f"{path} holds no Parquet table")

        indexes = (schema.pandas_metadata or {}).get("index_columns", [])
        # pandas stores no column for a `RangeIndex`, only a dict with its name, start and step. The
        # dict of each named index is kept, so that `_cells` can compute the column.
        self._range_indexes = {
            str(index["name"]): index
            for index in indexes
            if isinstance(index, dict) and index["name"]
        }
        stored_indexes = [index for index in indexes if index in schema.names]
        self._names = list(dict.fromkeys([*self._range_indexes, *stored_indexes, *schema.names]))
        head = self._dataset.head(_SAMPLE_ROWS)
        self.columns = [
            _column(position, name, self._cells(head, name, 0))
            for position, name in enumerate(self._names)
        ]

    def form(self) -> str:
        return "Parquet"

    def batches(self, wanted: Sequence[Column], *, keep_blank: bool = False) -> Iterator[Batch]:
        names = {column.position: self._names[column.position] for column in wanted}
        total_bytes = sum(Path(file).stat().st_size for file in self._dataset.files)
        total_rows = self._dataset.count_rows()
        start = 0
        for batch in self._dataset.to_batches(
            columns=[name for name in names.values() if name not in self._range_indexes],
            batch_size=_BATCH_ROWS,
            batch_readahead=2,
            fragment_readahead=1,
        ):
            if not batch.num_rows:
                continue
            end = start + batch.num_rows
            cells = {position: self._cells(batch, name, start) for position, name in names.items()}
            yield Batch(cells, range(start + 1, end + 1))
            # Progress is counted in bytes, which are estimated from the share of the rows read.
            self._advance(total_bytes * end // total_rows - total_bytes * start // total_rows)
            start = end

    def _cells(self, rows: Any, name: str, first_row: int) -> Any:
        """Return the cells of the column `name` in `rows`, which is a pyarrow batch or table.

        `first_row` is the position in the whole table at which `rows` starts. It is needed to
        compute the values of a pandas `RangeIndex`, which the file does not store.
        """
        if index := self._range_indexes.get(name):
            row_numbers = first_row + np.arange(rows.num_rows)
            return pa.array(index["start"] + index["step"] * row_numbers)
        cells = rows[name]
        # Check here that any text is valid UTF-8, because pyarrow's Parquet reader does not.
        cells.validate(full=True)
        return cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells


def _column(position: int, name: str, first_cells: Any) -> Column:
    """Describe a column by its name, its Arrow type and its first cells."""
    column = Column.from_heading(position, name)
    holds = _holds(first_cells.type)
    is_text = first_cells.type in (pa.string(), pa.large_string())
    sample = []
    if is_text or holds == "numbers":
        sample = list(map(str, first_cells.drop_null().to_pylist()))
    if column.holds == "text":
        holds = "text"
    elif is_text and mostly_numeric(sample):
        holds = "numbers"
    return replace(column, holds=holds, is_text=is_text, sample=sample)


def is_list(arrow_type: Any) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(arrow_type) for test in tests)


def _holds(arrow_type: Any) -> Holds:
    types = pa.types
    if is_list(arrow_type):
        return "lists" if _holds(arrow_type.value_type) == "numbers" else "text"
    numeric_tests = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    if any(test(arrow_type) for test in numeric_tests):
        return "numbers"
    return "nothing" if types.is_null(arrow_type) else "text"
