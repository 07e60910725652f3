"""This module reads a folder whose files are the parts of one table, as Spark and Dask write it."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from gnnserve.datasets.tables.cells import holds_of
from gnnserve.datasets.tables.formats import refuse_table_logs
from gnnserve.datasets.tables.headings import Column, listed
from gnnserve.datasets.tables.options import TableOptions
from gnnserve.datasets.tables.table import Batch, Expected, Table
from gnnserve.errors import DataError

OpenPart = Callable[[Path, TableOptions, Expected], AbstractContextManager[Table]]


def parts_of(folder: Path) -> list[Path]:
    """Return the files below a folder in natural order, in which part 2 comes before part 10.

    Empty files are left out, and so are names that start with . or _, such as _SUCCESS.

    Raises:
        DataError: The folder has no such file, or is a table with a log, such as a Delta table.
    """
    refuse_table_logs(folder)
    parts = []
    for path in folder.rglob("*"):
        is_hidden = any(name.startswith((".", "_")) for name in path.relative_to(folder).parts)
        if not is_hidden and path.is_file() and path.stat().st_size:
            parts.append(path)
    if not parts:
        raise DataError(f"{folder} is a folder with no Parquet or CSV files")
    return sorted(parts, key=_natural_order)


def _natural_order(path: Path) -> list[str | int]:
    texts_and_numbers = re.split(r"([0-9]+)", str(path))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(texts_and_numbers)]


class TextParts(Table):
    """`TextParts` reads several text files as one table.

    The options `header` and `skip_lines` describe the first part, which may hold only the header.
    A later part may repeat the header, with its columns in any order, or may have no header.

    A batch's line numbers run on from part to part. `place` turns them back into a part's own.
    """

    def __init__(
        self,
        folder: Path,
        parts: list[Path],
        options: TableOptions,
        expected: Expected,
        open_part: OpenPart,
    ) -> None:
        super().__init__(folder, options)
        self._parts = parts
        self._open_part = open_part
        self._expected = expected
        self._lines_before: list[int] = []  # This has an entry for each part that has been opened.
        with self._open(parts[0]) as first:
            self._stored_columns = first.columns
            self.delimiter = first.delimiter
            self._form = first.form()
        self._sampled_part, self.columns = self._take_sample()
        keys = self._keys_of(self._sampled_part)
        self.folder_keys = list(keys)
        for key, value in keys.items():
            column = Column.from_heading(len(self.columns), key)
            self.columns.append(replace(column, holds=holds_of([value]), sample=[value]))

    def form(self) -> str:
        return f"{len(self._parts):,} parts, {self._form}"

    def first_rows(self, wanted: Sequence[Column]) -> Batch:
        with self._open(self._sampled_part) as part:
            return self._converted(part, part.first_rows(self._own_columns(part)), wanted)

    def batches(self, wanted: Sequence[Column], *, keep_blank: bool = False) -> Iterator[Batch]:
        last_line = 0
        for path in self._parts:
            before = last_line
            self._lines_before.append(before)
            with self._open(path) as part:
                own = self._own_columns(part)
                own_wanted = [own[each.position] for each in wanted if each.position < len(own)]
                for batch in part.batches(own_wanted, keep_blank=keep_blank):
                    lines = _shifted(batch.lines, before)
                    last_line = lines[-1]
                    yield self._converted(part, Batch(batch.cells, lines), wanted)

    def place(self, line: int, column: Column | None = None) -> str:
        number = bisect_left(self._lines_before, line) - 1
        place = f"{self._parts[number]}, line {line - self._lines_before[number]}"
        return f"{place}, column {column}" if column else place

    def _open(self, path: Path) -> AbstractContextManager[Table]:
        if path == self._parts[0]:
            return self._open_part(path, self.options, self._expected)
        header = False if self.options.header is False else None
        options = replace(self.options, delimiter=self.delimiter, header=header, skip_lines=None)
        headings = [column.heading for column in self._stored_columns]
        return self._open_part(path, options, replace(self._expected, headings=headings))

    def _take_sample(self) -> tuple[Path, list[Column]]:
        """Return the first part that has rows, and the table's columns with that part's cells."""
        for path in self._parts:
            with self._open(path) as part:
                own_columns = self._own_columns(part)
            if own_columns[0].sample:
                break
        columns = []
        for stored, own in zip(self._stored_columns, own_columns, strict=True):
            declared = Column.from_heading(stored.position, stored.heading).holds
            columns.append(replace(stored, holds=declared or own.holds, sample=own.sample))
        return path, columns

    def _keys_of(self, path: Path) -> dict[str, str]:
        """Return the values that a part's folders give it, unless the parts have those columns."""
        pairs = [name.partition("=") for name in path.relative_to(self.path).parent.parts]
        stored = {column.heading for column in self._stored_columns}
        return {key: unquote(value) for key, equals, value in pairs if equals and key not in stored}

    def _converted(self, part: Table, batch: Batch, wanted: Sequence[Column]) -> Batch:
        """Turn a part's batch into a batch of the whole table."""
        own = self._own_columns(part)
        cells = {}
        for column in wanted:
            if column.position < len(own):
                cells[column.position] = batch.cells[own[column.position].position]
            else:
                value = self._keys_of(part.path).get(column.heading, "")
                cells[column.position] = pa.repeat(value, len(batch.lines))
        return Batch(cells, batch.lines)

    def _own_columns(self, part: Table) -> list[Column]:
        """Return a part's columns in the order of the first part's.

        Raises:
            DataError: The part's columns are not those of the first part.
        """
        ours = [column.heading for column in self._stored_columns]
        theirs = [column.heading for column in part.columns]
        if theirs == ours or (len(theirs) == len(ours) and not any(theirs)):
            return part.columns
        if sorted(theirs) == sorted(set(ours)):
            return [part.columns[theirs.index(heading)] for heading in ours]
        raise DataError(
            f"the files in {self.path} are not parts of one table. {self._parts[0]} has the columns"
            f" {listed(self._stored_columns)}, and {part.path} has {listed(part.columns)}"
        )


def _shifted(lines: Sequence[int], offset: int) -> Sequence[int]:
    if isinstance(lines, range):  # A range takes no memory, and is kept for every batch.
        return range(lines.start + offset, lines.stop + offset)
    return [line + offset for line in lines]
