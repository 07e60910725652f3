"""The ids that `gnnserve predict --ids-from` reads from a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gnnserve.cli.spreadsheets import unguarded
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.id_columns import are_integers, as_integers, id_column, interner
from gnnserve.datasets.tables.opening import open_table
from gnnserve.datasets.tables.options import TableOptions
from gnnserve.datasets.tables.table import Expected, line_of
from gnnserve.errors import DataError
from gnnserve_client import UnknownNodeError


class IdFile:
    """Every id, in the file's order and with its repeats."""

    def __init__(self, path: Path, column: str | None, options: TableOptions, id_kind: str) -> None:
        """Raises DataError."""
        self.ids: list[Any] = []
        self._lines: list[Sequence[int]] = []
        # A first row in doubt is taken for an id, as the server will say if it is none.
        expected = Expected(1, [column], lambda cell: id_kind == "text")
        with open_table(path, options, expected, lambda _: None) as table:
            self._table = table
            self._column = table.select_one("id", column) or id_column(table, "id")
            is_export = not table.typed and any(c.heading == "output_0" for c in table.columns)
            for batch in table.batches([self._column]):
                cells = interner(table, batch, self._column)
                self._lines.append(batch.lines)
                if id_kind == "text":
                    self.ids += (unguarded(cells) if is_export else cells).to_pylist()
                    continue
                integers = are_integers(cells := as_integers(cells))
                if not integers.all():
                    at = int(integers.argmin())
                    why = f"this graph has integer ids, and {quoted(cells[at].as_py())} is not one"
                    raise table.error(batch.lines[at], self._column, why)
                self.ids += cells.cast("int64").to_pylist()
        if not self.ids:
            raise DataError(f"{path} has no ids. It was read as {table.form()}")

    def __str__(self) -> str:
        return f"column {self._column} of {self._table.path} ({self._table.form()})"

    def explain(self, error: UnknownNodeError) -> DataError:
        row = self.ids.index(error.ids[0])
        say = self._table.say
        option = say("id", "COLUMN") if self._column.heading else say("header", True)
        advice = f". If that is no id at all, give {option}" * (row == 0)
        return self._table.error(line_of(self._lines, row), self._column, f"{error}{advice}")
