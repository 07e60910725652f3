"""Finds what parts a text table's cells."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from gnnserve.datasets.tables.cells import is_number, mostly_numeric
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.options import DELIMITERS, NO_DELIMITER, WHITESPACE
from gnnserve.datasets.tables.records import Record
from gnnserve.datasets.tables.table import Expected

T = TypeVar("T")


def lower_half(rows: list[T]) -> list[T]:
    """Where there are no titles."""
    return rows[len(rows) // 2 :]


class Split:
    """A table's first rows, as one delimiter splits them.

    Attributes:
        width: That of most of the lower half, or among equals, of most rows.
        full: The rows of that width.
    """

    def __init__(self, sample: list[Record]) -> None:
        self.rows = [row for row in sample if not row.may_be_comment] or sample
        widths = [len(row.cells) for row in self.rows]
        low, every = Counter(lower_half(widths)), Counter(widths)
        self.width = max(low, key=lambda width: (low[width], every[width], width))
        self.share = low[self.width] / low.total()
        self.full = [row.cells for row in self.rows if len(row.cells) == self.width]
        self.score = len(self.full) - sum(row.has_bad_quote for row in self.rows)

    def numeric(self) -> list[bool]:
        return [mostly_numeric(list(cells)) for cells in zip(*lower_half(self.full), strict=True)]

    def has_decimal_commas_alone(self) -> bool:
        return all(is_number(cell) for row in self.full for cell in row if "," in cell)


def find_delimiters(sample: Callable[[str], list[Record]], expected: Expected) -> list[str]:
    """The one that splits most rows alike, or several that do so equally."""
    readings = {each: Split(rows) for each in DELIMITERS.values() if (rows := sample(each))}
    fits = {k: v for k, v in readings.items() if v.width > 1 and v.share >= 0.5 and v.score > 0}
    if (spaced := fits.pop(WHITESPACE, None)) and _may_be_spaced(spaced, fits, expected):
        fits = {WHITESPACE: spaced} | fits
    rivals = [each for each in fits if each != "," and "," in fits]
    if any(_explains(fits[each], fits[","], each == WHITESPACE) for each in rivals):
        del fits[","]
    most = max((each.score for each in fits.values()), default=0)
    best = [each for each in fits if fits[each].score == most]
    return ["\t"] if "\t" in best else best or [NO_DELIMITER]


def _explains(rival: Split, commas: Split, spaced: bool) -> bool:
    """Whether the commas are only decimal marks, and perhaps some in a title."""
    headed = not any(map(is_number, rival.full[0]))
    if not rival.has_decimal_commas_alone():
        return False
    doubtful = spaced and rival.width == 2 and not all(rival.numeric())  # as in Apollo 11,12
    return headed or (rival.score >= commas.score and not doubtful)


def _may_be_spaced(spaced: Split, others: dict[str, Split], expected: Expected) -> bool:
    """Spaces also stand within names and after other delimiters, so they need more to show."""
    shown = any(spaced.numeric()) or any(Column.headed(0, cell).role for cell in spaced.full[0])
    if not others:
        return expected.ids > 1 or (spaced.share == 1 and shown)
    low = lower_half(spaced.full)
    return shown and not any(
        all(any(cell.endswith(each) for cell in row) for row in low) for each in others
    )
