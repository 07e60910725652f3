"""A Parquet file, or a folder of them as Spark writes."""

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
    unit = "row"
    typed = True

    def __init__(self, path: Path, options: TableOptions, advance: Callable[[int], None]) -> None:
        super().__init__(path, options)
        self._advance = advance
        self._parts = pa.dataset.dataset(path, format="parquet", partitioning="hive")
        if not self._parts.files or not self._parts.schema.names:
            raise DataError(f"{path} holds no Parquet table")
        # A pandas index comes first, as it does in a CSV. One that is a range is not stored.
        index = (self._parts.schema.pandas_metadata or {}).get("index_columns", [])
        self._ranges = {str(e["name"]): e for e in index if isinstance(e, dict) and e["name"]}
        stored = [name for name in index if name in self._parts.schema.names]
        self._names = list(dict.fromkeys([*self._ranges, *stored, *self._parts.schema.names]))
        head = self._parts.head(_SAMPLE_ROWS)
        self.columns = [
            _column(at, name, self._cells(head, name, 0)) for at, name in enumerate(self._names)
        ]

    def form(self) -> str:
        return "Parquet"

    def batches(self, wanted: Sequence[Column], *, keep_blank: bool = False) -> Iterator[Batch]:
        names = {each.at: self._names[each.at] for each in wanted}
        size = sum(Path(each).stat().st_size for each in self._parts.files)
        rows, done = self._parts.count_rows(), 0
        for batch in self._parts.to_batches(
            columns=[name for name in names.values() if name not in self._ranges],
            batch_size=_BATCH_ROWS,
            batch_readahead=2,
            fragment_readahead=1,
        ):
            if count := batch.num_rows:
                cells = {at: self._cells(batch, name, done) for at, name in names.items()}
                yield Batch(cells, range(done + 1, done + count + 1))
                self._advance(size * (done + count) // rows - size * done // rows)
                done += count

    def _cells(self, rows: Any, name: str, first: int) -> Any:
        if index := self._ranges.get(name):
            return pa.array(index["start"] + index["step"] * (first + np.arange(rows.num_rows)))
        (cells := rows[name]).validate(full=True)  # Parquet's reader takes text on trust
        return cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells


def _column(at: int, name: str, head: Any) -> Column:
    column, holds = Column.headed(at, name), _holds(head.type)
    is_text = head.type in (pa.string(), pa.large_string())
    sample = list(map(str, head.drop_null().to_pylist())) if is_text or holds == "numbers" else []
    if is_text and mostly_numeric(sample):
        holds = "numbers"
    holds = "text" if column.holds == "text" else holds
    return replace(column, holds=holds, is_text=is_text, sample=sample)


def is_list(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _holds(kind: Any) -> Holds:
    types = pa.types
    if is_list(kind):
        return "lists" if _holds(kind.value_type) == "numbers" else "text"
    numeric = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    if any(test(kind) for test in numeric):
        return "numbers"
    return "nothing" if types.is_null(kind) else "text"
