"""This module reads the ids for `gnnserve predict --ids-from` from a user's table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gnnserve.cli.spreadsheets import unguarded
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.id_columns import are_integers, as_integers, id_column, id_texts
from gnnserve.datasets.tables.opening import open_table
from gnnserve.datasets.tables.options import TableOptions
from gnnserve.datasets.tables.table import Expected, line_of
from gnnserve.errors import DataError
from gnnserve_client import UnknownNodeError


class IdFile:
    """An `IdFile` holds every id in a table's column, in the file's order and with any repeats."""

    def __init__(self, path: Path, column: str | None, options: TableOptions, id_kind: str) -> None:
        """Read the ids from the file.

        Raise DataError if the file is unreadable, if it has no ids, or if the graph has integer ids
        and a cell is not an integer.
        """
        self.ids: list[Any] = []
        self._lines: list[Sequence[int]] = []
        # If the graph's ids are text, the first row could be either a header or an id. When in
        # doubt, it is read as an id. If it was really a header, the server reports it as an unknown
        # id, so the mistake does not go unnoticed.
        expected = Expected(1, [column], lambda cell: id_kind == "text")
        with open_table(path, options, expected, lambda _: None) as table:
            self._table = table
            self._column = table.select_one("id", column) or id_column(table, "id")
            # In a CSV that `gnnserve predict --output` wrote, an id that looks like a spreadsheet
            # formula has an apostrophe before it, which must be removed. Such a file is recognised
            # by its column `output_0`.
            is_export = not table.typed and any(c.heading == "output_0" for c in table.columns)
            for batch in table.batches([self._column]):
                cells = id_texts(table, batch, self._column)
                self._lines.append(batch.lines)
                if id_kind != "text":
                    self.ids += self._integer_ids(cells, batch.lines)
                elif is_export:
                    self.ids += unguarded(cells).to_pylist()
                else:
                    self.ids += cells.to_pylist()
        if not self.ids:
            raise DataError(f"{path} has no ids. It was read as {table.form()}")

    def __str__(self) -> str:
        return f"column {self._column} of {self._table.path} ({self._table.form()})"

    def explain(self, error: UnknownNodeError) -> DataError:
        """Return an error that points to the line of the first id that the server does not know."""
        position = self.ids.index(error.ids[0])
        message = str(error)
        if position == 0:
            # When the very first id is unknown, that cell may really be a heading, or the ids may
            # have been read from the wrong column.
            say = self._table.say
            option = say("id", "COLUMN") if self._column.heading else say("header", True)
            message += f". If that is no id at all, give {option}"
        return self._table.error(line_of(self._lines, position), self._column, message)

    def _integer_ids(self, cells: Any, lines: Sequence[int]) -> list[int]:
        """Convert text cells to integers. Raise DataError at the first cell that is not one."""
        cells = as_integers(cells)
        is_integer = are_integers(cells)
        if not is_integer.all():
            first = int(is_integer.argmin())
            why = f"this graph has integer ids, and {quoted(cells[first].as_py())} is not one"
            raise self._table.error(lines[first], self._column, why)
        ids: list[int] = cells.cast("int64").to_pylist()
        return ids
