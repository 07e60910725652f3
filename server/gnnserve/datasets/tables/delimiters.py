"""This module finds the delimiter of a text table by trying each one on the first rows."""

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
    """Return the second half of the sampled rows, which is unlikely to hold a title or a header."""
    return rows[len(rows) // 2 :]


class Split:
    """A `Split` holds a table's first rows as one candidate delimiter splits them.

    Attributes:
        rows: These are the rows that cannot be comments, or all rows if every one could be.
        width: This is the most common number of cells in the lower half of the rows. A tie goes
            to the number that is most common in all the rows.
        share: This is the fraction of the lower half that has `width` cells.
        full_rows: These are the cells of every row that has `width` cells.
        score: This is the number of full rows, less the number of rows with a malformed quote.
    """

    def __init__(self, sample: list[Record]) -> None:
        self.rows = [row for row in sample if not row.may_be_comment] or sample
        widths = [len(row.cells) for row in self.rows]
        lower_counts = Counter(lower_half(widths))
        all_counts = Counter(widths)
        self.width = max(
            lower_counts, key=lambda width: (lower_counts[width], all_counts[width], width)
        )
        self.share = lower_counts[self.width] / lower_counts.total()
        self.full_rows = [row.cells for row in self.rows if len(row.cells) == self.width]
        self.score = len(self.full_rows) - sum(row.has_bad_quote for row in self.rows)

    def numeric_columns(self) -> list[bool]:
        """Return for each column whether it is mostly numeric in the lower half of the rows."""
        columns = zip(*lower_half(self.full_rows), strict=True)
        return [mostly_numeric(list(cells)) for cells in columns]

    def has_commas_only_in_numbers(self) -> bool:
        return all(is_number(cell) for row in self.full_rows for cell in row if "," in cell)


def find_delimiters(sample: Callable[[str], list[Record]], expected: Expected) -> list[str]:
    """Return the delimiter that splits the most rows into the same number of cells.

    `sample` returns the first rows as a given delimiter splits them. Several delimiters are
    returned if they tie, except that a tab wins any tie. A table of one column has `NO_DELIMITER`.
    """
    candidates = _plausible_splits(sample)

    spaced = candidates.pop(WHITESPACE, None)
    if spaced and _may_be_spaced(spaced, candidates, expected):
        candidates = {WHITESPACE: spaced} | candidates

    commas = candidates.get(",")
    if commas and any(
        _commas_are_decimal_marks(rival, commas, spaced=delimiter == WHITESPACE)
        for delimiter, rival in candidates.items()
        if delimiter != ","
    ):
        del candidates[","]

    if not candidates:
        return [NO_DELIMITER]
    best_score = max(split.score for split in candidates.values())
    best = [delimiter for delimiter, split in candidates.items() if split.score == best_score]
    return ["\t"] if "\t" in best else best


def _plausible_splits(sample: Callable[[str], list[Record]]) -> dict[str, Split]:
    """Return the split of every delimiter that gives several columns fairly consistently."""
    splits = {}
    for delimiter in DELIMITERS.values():
        if rows := sample(delimiter):
            split = Split(rows)
            if split.width > 1 and split.share >= 0.5 and split.score > 0:
                splits[delimiter] = split
    return splits


def _commas_are_decimal_marks(rival: Split, commas: Split, *, spaced: bool) -> bool:
    """Return whether another delimiter's split shows that the commas do not separate cells.

    They must all be decimal marks in the `rival` split, apart from any in a title above the table.
    `spaced` says that the rival delimiter is whitespace.
    """
    if not rival.has_commas_only_in_numbers():
        return False
    has_header = not any(map(is_number, rival.full_rows[0]))
    # A line such as "Apollo 11,12" is more likely a name and a number that a comma separates.
    doubtful = spaced and rival.width == 2 and not all(rival.numeric_columns())
    return has_header or (rival.score >= commas.score and not doubtful)


def _may_be_spaced(spaced: Split, others: dict[str, Split], expected: Expected) -> bool:
    """Return whether whitespace could be the delimiter, given the `others` that are plausible.

    Spaces also occur within names and after other delimiters, so they need more evidence: a column
    of numbers, or a heading that names an id, a source or a target.
    """
    has_evidence = any(spaced.numeric_columns()) or any(
        Column.from_heading(0, cell).role for cell in spaced.full_rows[0]
    )
    if not others:
        return expected.id_columns > 1 or (spaced.share == 1 and has_evidence)
    rows = lower_half(spaced.full_rows)
    return has_evidence and not any(_ends_a_cell_of_every_row(other, rows) for other in others)


def _ends_a_cell_of_every_row(delimiter: str, rows: list[list[str]]) -> bool:
    """Return whether rows that were split at spaces look like "a, b", with a real delimiter."""
    return all(any(cell.endswith(delimiter) for cell in row) for row in rows)
