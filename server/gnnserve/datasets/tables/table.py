"""What the readers of ids and numbers know of a table, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column, select
from gnnserve.datasets.tables.options import Selector, TableOptions
from gnnserve.errors import DataError

Cells: TypeAlias = Any  # a pyarrow array


@dataclass(frozen=True)
class Batch:
    cells: dict[int, Cells]  # by `Column.at`
    lines: Sequence[int]  # the line on which each row starts, or in Parquet its row, from 1


@dataclass(frozen=True)
class Expected:
    """What the caller knows of a table, which helps to tell a header from a row."""

    ids: int  # how many of its columns hold ids
    names: Sequence[Selector | None] = ()  # the columns that options ask for
    is_id: Callable[[str], bool] = lambda cell: False  # as far as is known
    knows_every_id: bool = False


class Table(ABC):
    """It is read once, from the top."""

    unit = "line"
    typed = False  # whether its columns have types of their own
    delimiter: str | None = None
    columns: list[Column]

    def __init__(self, path: Path, options: TableOptions) -> None:
        self.path, self.options, self.say = path, options, options.say

    @abstractmethod
    def batches(self, wanted: Sequence[Column], *, keep_blank: bool = False) -> Iterator[Batch]:
        """A row of empty cells is passed over, unless `keep_blank`. Raises DataError."""

    @abstractmethod
    def form(self) -> str:
        """How it was read, for the user."""

    def select(self, option: str, selectors: Iterable[Selector]) -> list[Column]:
        found = []
        for selector in selectors:
            try:
                found += select(self.columns, selector)
            except LookupError as why:
                raise DataError(
                    f"{self.say(option)} asks for column {quoted(selector)} of {self.path},"
                    f" but {why}. It was read as {self.form()}"
                ) from None
        return found

    def select_one(self, option: str, selector: Selector | None) -> Column | None:
        found = self.select(option, [] if selector is None else [selector])
        if len(found) > 1:
            raise DataError(f"{self.say(option)} must be one column, not {len(found)}")
        return next(iter(found), None)

    def plain_columns(self) -> list[Column]:
        """Without a spare delimiter's, or the index that pandas and R write before two others."""
        found = [each for each in self.columns if each.name or each.holds != "nothing"]
        is_index = len(found) > 2 and not found[0].name and found[1].heading
        return found[1:] if is_index else found

    def place(self, line: int, column: Column | None = None) -> str:
        return f"{self.path}, {self.unit} {line}" + (f", column {column}" if column else "")

    def error(self, line: int, column: Column | None, message: str) -> DataError:
        return DataError(f"{self.place(line, column)}: {message}")


def line_of(lines_by_batch: Iterable[Sequence[int]], row: int) -> int:
    """The line of a row that is counted through the whole table."""
    for lines in lines_by_batch:
        if row < len(lines):
            break
        row -= len(lines)
    return lines[row]
