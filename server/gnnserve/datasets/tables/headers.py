"""This module finds a text table's header, which may have a title above it or be absent."""

from itertools import takewhile

from gnnserve.datasets.tables.cells import is_missing, is_numeric, mostly_numeric, quoted
from gnnserve.datasets.tables.delimiters import lower_half
from gnnserve.datasets.tables.doubts import warn
from gnnserve.datasets.tables.headings import Column, plain_name
from gnnserve.datasets.tables.parsing import Record
from gnnserve.datasets.tables.table import Expected, Table
from gnnserve.errors import DataError

_MAX_TITLE_ROWS = 30


class HeaderSearch:
    """A `HeaderSearch` looks for the header among the first rows of a text table.

    Three kinds of evidence mark a row as the header. The row may have familiar column names, such
    as "id" or "source". It may have text in columns that otherwise hold numbers. Or it may hold no
    known node id, although every row of data must hold one.

    Any lines above the header are skipped as a title. If there is no header, no line is skipped as
    a title. When the evidence is unclear, the search raises an error that asks the user to choose.
    """

    def __init__(self, table: Table, rows: list[Record], width: int, expected: Expected) -> None:
        self._table = table
        self._rows = rows
        self._width = width
        self._expected = expected
        self._requested_names = {
            plain_name(name) for name in expected.names if isinstance(name, str)
        }

        # The second half of the sampled rows is unlikely to hold a title or a header, so it shows
        # what a row of data looks like.
        data = [row.cells for row in lower_half(rows) if len(row.cells) == width]
        self._numeric_positions = [
            position
            for position in range(width)
            if mostly_numeric([cells[position] for cells in data])
        ]
        self._has_column_without_integers = any(
            not any(cells[position].isdecimal() for cells in data)
            for position in range(width)
            if data[0][position]
        )
        self._fewest_filled = min(map(_count_filled, data))
        self._used_width = max(map(_width_without_empty_tail, data))

    def find(self) -> Record | None:
        """Return the header, or None if the table has none.

        Raises:
            DataError: A row could be either the header or data.
        """
        options = self._table.options
        if options.header is False:
            return None
        top = self._rows[: _MAX_TITLE_ROWS if options.skip_lines is None else 1]
        for row in top:
            if sorted(row.cells) == sorted(self._expected.headings or ()):
                return row
        above_data = list(takewhile(lambda row: not self._looks_like_data(row), top))
        # The first row that looks like data is a candidate too, as headings can be numbers.
        candidates = top[: len(above_data) + 1]

        most_familiar = max(candidates, key=self._count_familiar)
        if self.has_familiar_names(most_familiar):
            if options.header or self._names_outweigh_numbers(most_familiar):
                return most_familiar
            return None

        # A first row such as `,0,1,2` is a header that pandas wrote. pandas gives its index an
        # empty heading, and numbers the columns that have no names.
        first = top[0]
        if not first.cells[0] and _counts_from_0(first.cells[1:]):
            return first

        for row in reversed(above_data):
            if self._is_text_above_numbers(row) and (options.header or not self._holds_an_id(row)):
                return row

        last = candidates[-1]
        if options.header:
            return last
        if self._expected.headings is not None:
            return None
        self._refuse_a_late_header(last, top[len(candidates) :])
        if self._is_a_header_after_all(last):
            return last
        if len(first.cells) > 1 and _counts_from_0(first.cells):
            warn(f"{self._table.place(first.line)} was read as a row, but {self._either(first)}")
        return None

    def has_familiar_names(self, row: Record) -> bool:
        """Return whether a row has enough common column names, such as "id", to be the header."""
        needed = 1 if self._numeric_positions else min(self._expected.id_columns, self._width)
        return self._count_familiar(row) >= needed

    def _has_table_width(self, row: Record) -> bool:
        """Return whether a row has as many cells as the data rows, ignoring empty final cells."""
        return len(row.cells) >= self._used_width and not any(row.cells[self._width :])

    def _numbers(self, row: Record) -> list[str]:
        """Return the numbers that a row has in the table's numeric columns."""
        cells = (
            row.cells[position] for position in self._numeric_positions if position < len(row.cells)
        )
        return list(filter(is_numeric, cells))

    def _looks_like_data(self, row: Record) -> bool:
        is_full = self._has_table_width(row) and _count_filled(row.cells) >= self._fewest_filled
        return is_full and bool(self._numbers(row) or not self._numeric_positions)

    def _count_familiar(self, row: Record) -> int:
        """Count a row's cells that are common headings, such as "id", or that an option names.

        For example, with `--label topic`, a cell "topic" counts.
        """
        if not self._has_table_width(row):
            return 0
        words = [cell.lstrip("#") for cell in row.cells if not is_numeric(cell)]
        columns = [Column.from_heading(0, word) for word in words]
        return sum(column.is_familiar or self._is_requested(column) for column in columns)

    def _is_requested(self, column: Column) -> bool:
        spellings = {column.name, plain_name(column.heading)}
        return bool(column.name and spellings & self._requested_names)

    def _is_text_above_numbers(self, row: Record) -> bool:
        if not self._has_table_width(row):
            return False
        cells = [row.cells[position] for position in self._numeric_positions]
        return not all(map(is_missing, cells)) and not self._numbers(row)

    def _holds_an_id(self, row: Record) -> bool:
        """Return whether a row seems to hold a node's id, which suggests that it is not the header.

        A cell counts as an id if it matches a node that is already known. In a table of edges, a
        cell also counts if it appears again in the first two columns of a later row.
        """
        id_columns = self._expected.id_columns
        words = [cell for cell in row.cells if cell and not is_numeric(cell)]
        possible_ids = words or row.cells[:id_columns]
        for cell in possible_ids:
            if any(self._expected.is_id(spelling) for spelling in {cell, cell.lower()}):
                return True
        if id_columns <= 1:
            return False
        rows_below = [other for other in self._rows if other.line > row.line]
        ids_below = {cell for other in rows_below for cell in other.cells[:id_columns]}
        return any(cell in ids_below for cell in possible_ids if cell)

    def _names_outweigh_numbers(self, row: Record) -> bool:
        """Decide whether a row that has headings such as "id", and maybe numbers, is the header.

        For example, `id,0,1,2` is a header, because its numbers count upwards as column numbers do.

        Raises:
            DataError: The row could be either the header or data.
        """
        numbers = self._numbers(row)
        if not numbers or len(numbers) < len(self._numeric_positions) or _counts_up(numbers):
            return True
        if self._holds_an_id(row):
            return False
        raise self._ambiguous(row)

    def _is_a_header_after_all(self, row: Record) -> bool:
        """Return whether a row that looks like data, and has no common headings, is the header.

        For example, the first row of a table of edges may be `fan,idol`. If every node's id is
        known and neither word is among them, the row must be the header.

        Raises:
            DataError: The row could be either the header or data.
        """
        if self._holds_an_id(row):
            return False
        if self._numeric_positions:
            if self._may_number_the_columns(row):
                raise self._ambiguous(row)
            return False
        if self._expected.knows_every_id:
            return True
        raise self._ambiguous(row)

    def _may_number_the_columns(self, row: Record) -> bool:
        """Return whether a row could be the headings 0, 1, 2 that pandas gives unnamed columns."""
        numbers = [cell for cell in row.cells if is_numeric(cell)]
        filled = [cell for cell in row.cells if cell]
        if len(numbers) == len(filled):
            # A row such as 0,1 is more often the first edge than a header. It is therefore
            # suspected of being a header only if it has more than three numbers, or if some column
            # of the data holds no integers.
            unlike_an_edge = len(numbers) > 3 or self._has_column_without_integers
            return _counts_from_0(numbers) and unlike_an_edge
        if filled[-len(numbers) :] != numbers:
            return False
        return _counts_from_0(numbers) or (_counts_up(numbers) and len(numbers) > 2)

    def _refuse_a_late_header(self, first: Record, rows_below: list[Record]) -> None:
        """Raise DataError if one of `rows_below` looks like the header.

        `first` is the first row that looks like data. If a header lies below it, `first` could be
        either data or a part of a title, so the user must say which.
        """
        lacks_numbers = len(self._numbers(first)) < len(self._numeric_positions)
        first_is_doubtful = lacks_numbers and not self._holds_an_id(first)
        for index, row in enumerate(rows_below):
            names_both_ends = self._expected.id_columns == 2 and self._count_familiar(row) >= 2
            follows_doubtful_row = first_is_doubtful and index == 0
            if (names_both_ends or follows_doubtful_row) and not self._numbers(row):
                say = self._table.say
                raise self._table.error(
                    row.line,
                    None,
                    "this looks like the header, and what is above it like rows. Give"
                    f" {say('skip_lines', row.line - 1)} if it is, or {say('header', False)}",
                )

    def _ambiguous(self, row: Record) -> DataError:
        """Return the error that asks the user whether a row is the header."""
        return self._table.error(row.line, None, self._either(row))

    def _either(self, row: Record) -> str:
        say = self._table.say
        shown = ", ".join(map(quoted, row.cells[:4]))
        return (
            f"{shown} could be a header or a row. Give {say('header', True)} or"
            f" {say('header', False)}"
        )


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _width_without_empty_tail(cells: list[str]) -> int:
    return max(position + 1 for position, cell in enumerate(cells) if cell)


def _counts_from_0(numbers: list[str]) -> bool:
    return numbers[:1] == ["0"] and _counts_up(numbers)


def _counts_up(numbers: list[str]) -> bool:
    """Return whether the cells are consecutive small integers, such as 3, 4, 5."""
    are_small_integers = all(
        number.isascii() and number.isdigit() and len(number) < 9 for number in numbers
    )
    if not numbers or not are_small_integers:
        return False
    first = int(numbers[0])
    return list(map(int, numbers)) == list(range(first, first + len(numbers)))
