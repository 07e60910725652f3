"""This module defines the interface through which text and Parquet tables are both read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column, select
from gnnserve.datasets.tables.options import Selector, TableOptions
from gnnserve.errors import DataError

# `Cells` stands for a pyarrow array. It is an alias of `Any`, because pyarrow has no type
# annotations.
Cells: TypeAlias = Any


@dataclass(frozen=True)
class Batch:
    """A `Batch` holds some consecutive rows of a table, column by column.

    Attributes:
        cells: This maps the `Column.position` of each requested column to its cells.
        lines: This gives the line on which each row starts, or in Parquet the row's number. Both
            are counted from 1.
    """

    cells: dict[int, Cells]
    lines: Sequence[int]


@dataclass(frozen=True)
class Expected:
    """`Expected` holds what a caller knows about a table before the table is read.

    These facts help to decide whether the first row is a header. For example, a row that holds a
    known node's id is probably data.

    Attributes:
        id_columns: This is the number of columns that hold ids: 1 for nodes, and 2 for edges.
        names: These are the columns that the user's options ask for.
        is_id: This function returns whether a cell is known to be a node's id.
        knows_every_id: This is true if all the nodes' ids are already known. A cell for which
            `is_id` returns False is then certainly not an id.
        headings: If the file continues a table, these are that table's headings.
    """

    id_columns: int
    names: Sequence[Selector | None] = ()
    is_id: Callable[[str], bool] = lambda cell: False
    knows_every_id: bool = False
    headings: Sequence[str] | None = None


class Table(ABC):
    """A `Table` is a user's file of rows and columns, which is read once from top to bottom.

    Attributes:
        unit: This is the word with which messages give a place in the file: "line" or "row".
        typed: This is true if the file stores a type for each column, as Parquet does.
        say: This function writes an option for a message as the user would type it, for example as
            `--fill 0` on the command line or as `fill=0` in Python.
        folder_keys: These name the last columns, which come from folders such as `year=2024`.
    """

    unit = "line"
    typed = False
    delimiter: str | None = None
    folder_keys: Sequence[str] = ()
    columns: list[Column]

    def __init__(self, path: Path, options: TableOptions) -> None:
        self.path = path
        self.options = options
        self.say = options.say

    @abstractmethod
    def batches(self, wanted: Sequence[Column], *, keep_blank: bool = False) -> Iterator[Batch]:
        """Yield the `wanted` columns a batch at a time.

        A text table skips a row whose cells are all empty, unless `keep_blank` is true.

        Raises:
            DataError: A row is malformed.
        """

    @abstractmethod
    def first_rows(self, wanted: Sequence[Column]) -> Batch:
        """Return the first few thousand rows. Call this before `batches`, which yields them too."""

    @abstractmethod
    def form(self) -> str:
        """Describe for the user how the file was read, such as its delimiter and its encoding."""

    def select(self, option: str, selectors: Iterable[Selector]) -> list[Column]:
        """Return the columns that an option selects, or raise DataError if one cannot be found."""
        found = []
        for selector in selectors:
            try:
                found += select(self.columns, selector)
            except LookupError as why:
                message = (
                    f"{self.say(option)} asks for column {quoted(selector)} of {self.path},"
                    f" but {why}. It was read as {self.form()}"
                )
                if not self.typed:
                    message += f". If that is wrong, give {self.say('delimiter', 'CHAR')}"
                raise DataError(message) from None
        return found

    def select_one(self, option: str, selector: Selector | None) -> Column | None:
        """Return the column that an option selects, or None if the option is not set.

        Raises:
            DataError: The option selects no column, or several.
        """
        if selector is None:
            return None
        found = self.select(option, [selector])
        if len(found) > 1:
            raise DataError(f"{self.say(option)} must be one column, not {len(found)}")
        return next(iter(found), None)

    def plain_columns(self) -> list[Column]:
        """Return the columns that hold the user's data.

        Two kinds of column are left out. The first is an empty column with no name, which comes
        from a spare delimiter such as a comma at the end of each line. The second is an unnamed
        first column, which is the row index that pandas and R write. That column is left out only
        if two or more columns follow it.
        """
        found = [column for column in self.columns if column.name or column.holds != "nothing"]
        starts_with_index = len(found) > 2 and not found[0].name and found[1].heading
        return found[1:] if starts_with_index else found

    def place(self, line: int, column: Column | None = None) -> str:
        """Name a place in the file for a message, such as "nodes.csv, line 3, column 'age'"."""
        place = f"{self.path}, {self.unit} {line}"
        if column:
            place += f", column {column}"
        return place

    def error(self, line: int, column: Column | None, message: str) -> DataError:
        """Return an error whose message begins with a place in the file."""
        return DataError(f"{self.place(line, column)}: {message}")


def line_of(lines_by_batch: Iterable[Sequence[int]], row: int) -> int:
    """Return the line of the file on which a row of data starts.

    `row` counts from 0 across all the batches. `lines_by_batch` holds each batch's `Batch.lines`.
    """
    for lines in lines_by_batch:
        if row < len(lines):
            break
        row -= len(lines)
    return lines[row]
