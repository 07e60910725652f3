"""This module reads a Parquet file, or a folder of Parquet files such as Spark writes."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset

from gnnserve.datasets.tables.cells import Holds, holds_of, mostly_numeric
from gnnserve.datasets.tables.headings import Column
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

    def __init__(
        self, path: Path, files: list[Path], options: TableOptions, advance: Callable[[int], None]
    ) -> None:
        super().__init__(path, options)
        self._advance = advance
        self._dataset, self.folder_keys = _open_dataset(path, files)
        schema = self._dataset.schema
        if not schema.names:
            raise DataError(f"{path} holds no Parquet table")
        self._total_rows = self._dataset.count_rows()
        self._range_names = list(_range_indexes(schema))
        stored_indexes = [index for index in _pandas_indexes(schema) if index in schema.names]
        self._names = list(dict.fromkeys([*self._range_names, *stored_indexes, *schema.names]))
        head = self._dataset.head(_SAMPLE_ROWS)
        self.columns = []
        for position, name in enumerate(self._names):
            is_range = name in self._range_names
            first_cells = pa.array(np.arange(len(head))) if is_range else _stored_cells(head, name)
            self.columns.append(_column(position, name, first_cells))

    def form(self) -> str:
        return "Parquet"

    def first_rows(self, wanted: Sequence[Column]) -> Batch:
        return next(self._batches(wanted), Batch({}, []))

    def batches(self, wanted: Sequence[Column], *, keep_blank: bool = False) -> Iterator[Batch]:
        total_bytes = sum(Path(file).stat().st_size for file in self._dataset.files)
        for batch in self._batches(wanted):
            yield batch
            # Progress is counted in bytes, which are estimated from the share of the rows read.
            self._advance(total_bytes * len(batch.lines) // self._total_rows)

    def _batches(self, wanted: Sequence[Column]) -> Iterator[Batch]:
        names = {column.position: self._names[column.position] for column in wanted}
        stored_names = [name for name in names.values() if name not in self._range_names]
        start = 0
        for part in self._dataset.get_fragments():
            part_start = start
            for rows in part.to_batches(
                self._dataset.schema, stored_names, batch_size=_BATCH_ROWS, batch_readahead=2
            ):
                if not rows.num_rows:
                    continue
                end = start + rows.num_rows
                cells = {}
                for position, name in names.items():
                    if name in self._range_names:
                        numbers = np.arange(start, end)
                        cells[position] = self._range_cells(part, name, part_start, numbers)
                    else:
                        cells[position] = _stored_cells(rows, name)
                yield Batch(cells, range(start + 1, end + 1))
                start = end

    def _range_cells(self, part: Any, name: str, part_start: int, row_numbers: Any) -> Any:
        """Compute the cells of a pandas `RangeIndex`, of which a file stores only the range.

        A part's range covers either the part's own rows, or those of the table that it was cut
        from. `row_numbers` and `part_start` count the rows of the whole table.

        Raises:
            DataError: The range does not say which of its values belong to the part's rows.
        """
        index = _range_indexes(part.physical_schema).get(name, range(0))
        is_regrouped = bool(pa.dataset.get_partition_keys(part.partition_expression))
        if len(index) == part.metadata.num_rows:
            row_numbers = row_numbers - part_start
        elif len(index) != self._total_rows or is_regrouped:
            raise DataError(
                f"{part.path} has {part.metadata.num_rows:,} rows, but a pandas index {name!r} of"
                f" {len(index):,}. Write the table again after reset_index()"
            )
        return pa.array(index.start + index.step * row_numbers)


def _open_dataset(path: Path, files: list[Path]) -> tuple[Any, list[str]]:
    """Open some files as one table, and return it with the keys of folders such as `year=2024`.

    Each column gets a type that holds the values of every file, such as float64 for integers in one
    file and floats in another.
    """
    open_files = partial(
        pa.dataset.dataset,
        list(map(str, files)),
        format="parquet",
        partition_base_dir=str(path if path.is_dir() else path.parent),
    )
    dataset = open_files(partitioning="hive")
    schemas = [_without_dictionaries(part.physical_schema) for part in dataset.get_fragments()]
    stored = pa.unify_schemas(schemas, promote_options="permissive")
    keys = [field for field in dataset.schema if field.name not in stored.names]
    for index, key in enumerate(keys):
        # pyarrow would read the folder `id=007` as the number 7.
        if any(re.search(rf"{re.escape(key.name)}=0\d", file) for file in dataset.files):
            keys[index] = key.with_type(pa.string())
    dataset = open_files(
        pa.schema([*stored, *keys], stored.metadata),
        partitioning=pa.dataset.partitioning(pa.schema(keys), flavor="hive"),
    )
    return dataset, [key.name for key in keys]


def _without_dictionaries(schema: Any) -> Any:
    fields = [
        field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
        for field in schema
    ]
    return pa.schema(fields, schema.metadata)


def _pandas_indexes(schema: Any) -> list[Any]:
    """Return the name of each index that pandas stored, or a dict if it is a `RangeIndex`."""
    return list((schema.pandas_metadata or {}).get("index_columns", []))


def _range_indexes(schema: Any) -> dict[str, range]:
    return {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in _pandas_indexes(schema)
        if isinstance(index, dict) and index["name"]
    }


def _stored_cells(rows: Any, name: str) -> Any:
    cells = rows[name]
    # Check here that any text is valid UTF-8, because pyarrow's Parquet reader does not.
    cells.validate(full=True)
    return cells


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
    elif is_text and holds_of(sample) == "lists":
        holds = "lists"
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
