"""Tells a text table's header from a title above it and from the rows below it."""

from itertools import takewhile

from gnnserve.datasets.tables.cells import is_missing, is_numeric, mostly_numeric, quoted
from gnnserve.datasets.tables.delimiters import lower_half
from gnnserve.datasets.tables.headings import Column, plain_name
from gnnserve.datasets.tables.records import Record
from gnnserve.datasets.tables.table import Expected, Table

_MAX_TITLE_ROWS = 30


class HeaderSearch:
    """A header shows itself by familiar names, by text above numbers, or by holding no known id.

    Only the lines above a header are ever taken for a title. Where nothing shows, it asks.
    """

    def __init__(self, table: Table, rows: list[Record], width: int, expected: Expected) -> None:
        self._table, self._rows, self._width, self._expected = table, rows, width, expected
        self._asked = {plain_name(name) for name in expected.names if isinstance(name, str)}
        low = [row for row in lower_half([row.cells for row in rows]) if len(row) == width]
        self._numeric = [at for at in range(width) if mostly_numeric([row[at] for row in low])]
        self._has_other_than_integers = any(
            not any(row[at].isdecimal() for row in low) for at in range(width) if low[0][at]
        )
        self._least_filled = min(map(_filled, low))
        self._used = max(max(at + 1 for at, cell in enumerate(row) if cell) for row in low)

    def find(self) -> Record | None:
        """Raises DataError if the first row could be either."""
        options = self._table.options
        if options.header is False:
            return None
        top = self._rows[: _MAX_TITLE_ROWS if options.skip_lines is None else 1]
        above = list(takewhile(lambda row: not self._looks_like_data(row), top))
        lead = top[: len(above) + 1]
        named = max(lead, key=self._familiar)
        if self.is_named(named):
            return named if options.header or self._names_outweigh_numbers(named) else None
        if not (first := top[0]).cells[0] and _counts_from_0(first.cells[1:]):
            return first  # a pandas index, and columns that are numbered
        for row in reversed(above):
            if self._is_text_above_numbers(row) and (options.header or not self._holds_an_id(row)):
                return row
        if options.header:
            return lead[-1]
        self._refuse_a_late_header(lead[-1], top[len(lead) :])
        return lead[-1] if self._is_a_header_after_all(lead[-1]) else None

    def is_named(self, row: Record) -> bool:
        needed = 1 if self._numeric else min(self._expected.ids, self._width)
        return self._familiar(row) >= needed

    def _fits(self, row: Record) -> bool:
        """Either the header or the rows may end in a spare delimiter."""
        return len(row.cells) >= self._used and not any(row.cells[self._width :])

    def _numbers(self, row: Record) -> list[str]:
        cells = (row.cells[at] for at in self._numeric if at < len(row.cells))
        return list(filter(is_numeric, cells))

    def _looks_like_data(self, row: Record) -> bool:
        full = self._fits(row) and _filled(row.cells) >= self._least_filled
        return full and bool(self._numbers(row) or not self._numeric)

    def _familiar(self, row: Record) -> int:
        if not self._fits(row):
            return 0
        columns = (Column.headed(0, cell.lstrip("#")) for cell in row.cells if not is_numeric(cell))
        return sum(
            each.is_familiar
            or bool(each.name and {each.name, plain_name(each.heading)} & self._asked)
            for each in columns
        )

    def _is_text_above_numbers(self, row: Record) -> bool:
        if not self._fits(row):
            return False
        cells = [row.cells[at] for at in self._numeric]
        return not all(map(is_missing, cells)) and not self._numbers(row)

    def _holds_an_id(self, row: Record) -> bool:
        count = self._expected.ids
        words = [cell for cell in row.cells if cell and not is_numeric(cell)] or row.cells[:count]
        if any(self._expected.is_id(each) for cell in words for each in {cell, cell.lower()}):
            return True
        below = {cell for each in self._rows if each.line > row.line for cell in each.cells[:count]}
        return count > 1 and any(cell in below for cell in filter(None, words))

    def _names_outweigh_numbers(self, row: Record) -> bool:
        """As in id,0,1,2."""
        numbers = self._numbers(row)
        if not numbers or len(numbers) < len(self._numeric) or _counts_up(numbers):
            return True
        return not self._holds_an_id(row) and self._ask(row)

    def _is_a_header_after_all(self, row: Record) -> bool:
        if self._holds_an_id(row):
            return False
        if self._numeric:
            return self._may_be_numbered(row) and self._ask(row)
        return self._expected.knows_every_id or self._ask(row)

    def _may_be_numbered(self, row: Record) -> bool:
        """As pandas heads columns that have no names. But 0,1 is more often the first edge."""
        numbers = [cell for cell in row.cells if is_numeric(cell)]
        if len(numbers) == _filled(row.cells):
            return _counts_from_0(numbers) and (len(numbers) > 3 or self._has_other_than_integers)
        last = list(filter(None, row.cells))[-len(numbers) :] == numbers
        return last and (_counts_from_0(numbers) or (_counts_up(numbers) and len(numbers) > 2))

    def _refuse_a_late_header(self, first: Record, rows: list[Record]) -> None:
        doubtful = len(self._numbers(first)) < len(self._numeric) and not self._holds_an_id(first)
        for at, row in enumerate(rows):
            named = self._familiar(row) >= self._expected.ids == 2
            if (named or (doubtful and not at)) and not self._numbers(row):
                say = self._table.say
                raise self._table.error(
                    row.line,
                    None,
                    "this looks like the header, and what is above it like rows. Give"
                    f" {say('skip_lines', row.line - 1)} if it is, or {say('header', False)}",
                )

    def _ask(self, row: Record) -> bool:
        say, shown = self._table.say, ", ".join(map(quoted, row.cells[:4]))
        raise self._table.error(
            row.line,
            None,
            f"{shown} could be a header or a row. Give {say('header', True)} or"
            f" {say('header', False)}",
        )


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _counts_from_0(numbers: list[str]) -> bool:
    return numbers[:1] == ["0"] and _counts_up(numbers)


def _counts_up(numbers: list[str]) -> bool:
    if not numbers or not all(
        each.isascii() and each.isdigit() and len(each) < 9 for each in numbers
    ):
        return False
    return list(map(int, numbers)) == list(range(int(numbers[0]), int(numbers[0]) + len(numbers)))
