"""This module finds the delimiter of a text table by trying each one on the first rows."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from gnnserve.datasets.tables.cells import is_number, mostly_numeric
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.options import DELIMITERS, NO_DELIMITER, WHITESPACE
from gnnserve.datasets.tables.parsing import Record
from gnnserve.datasets.tables.table import Expected

T = TypeVar("T")

_COLONS = "::"


def lower_half(rows: list[T]) -> list[T]:
    """Return the second half of the sampled rows, which is unlikely to hold a title or a header."""
    return rows[len(rows) // 2 :]


class Split:
    """A `Split` holds a table's first rows as one candidate delimiter splits them.

    Attributes:
        rows: These are the sampled rows that do not start as a comment does, for example with #. If
            every row starts that way, they are all kept.
        width: This is the table's likely number of columns. It is the most common number of cells
            in the second half of `rows`, where a title is unlikely. A tie goes to the number that
            is most common in all of `rows`.
        share: This is the fraction of the rows in that second half that have `width` cells.
        full_rows: These are the cells of every row that has `width` cells.
        score: This rates the delimiter, and higher is better. It is the number of lines that
            `full_rows` take up, minus the number of rows that have a malformed quote. Counting rows
            instead would favour a wrong delimiter, which cuts up the cells of several lines.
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
        full_lines = sum(1 + "".join(cells).count("\n") for cells in self.full_rows)
        self.score = full_lines - sum(row.has_bad_quote for row in self.rows)

    def numeric_columns(self) -> list[bool]:
        """Return for each column whether it is mostly numeric in the second half of the rows."""
        columns = zip(*lower_half(self.full_rows), strict=True)
        return [mostly_numeric(list(cells)) for cells in columns]

    def cuts_quotes(self) -> bool:
        """Return whether a cell has an unpaired quote, as half of a quoted cell does."""
        return any(cell.count('"') % 2 for row in self.full_rows for cell in row)

    def has_commas_only_in_numbers(self) -> bool:
        return all(is_number(cell) for row in self.full_rows for cell in row if "," in cell)


def find_delimiters(sample: Callable[[str], list[Record]], expected: Expected) -> list[str]:
    """Return the delimiter that splits the most rows into the same number of cells.

    `sample(delimiter)` returns the table's first rows, split at that delimiter. The result is a
    list, because several delimiters may tie. If a tab is among those that tie, only the tab is
    returned. For a table of one column, the result is `[NO_DELIMITER]`.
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

    best_score = max((split.score for split in candidates.values()), default=0)
    if _is_parted_by_colons(sample(_COLONS), best_score, expected):
        return [_COLONS]
    if not candidates:
        return [NO_DELIMITER]
    best = [delimiter for delimiter, split in candidates.items() if split.score == best_score]
    best = [delimiter for delimiter in best if not candidates[delimiter].cuts_quotes()] or best
    return ["\t"] if "\t" in best else best


def _is_parted_by_colons(rows: list[Record], rival_score: int, expected: Expected) -> bool:
    """Return whether `::` is the delimiter, as in the MovieLens files.

    Ids such as `Gene::7` have it too. So it must split the rows better than any other delimiter,
    and a table of nodes must then start with a column of numbers.
    """
    if not rows:
        return False
    split = Split(rows)
    is_best = split.width > 1 and split.share == 1 and split.score > rival_score
    return is_best and (split.numeric_columns()[0] or (expected.id_columns > 1 and not rival_score))


def _plausible_splits(sample: Callable[[str], list[Record]]) -> dict[str, Split]:
    """Try each delimiter on the first rows, and return a `Split` for each that is plausible.

    A plausible delimiter gives more than one column, and splits the rows evenly: in the second half
    of the sample, at least 50% of the rows must have the same number of cells.
    """
    splits = {}
    for delimiter in DELIMITERS.values():
        if rows := sample(delimiter):
            split = Split(rows)
            if split.width > 1 and split.share >= 0.5 and split.score > 0:
                splits[delimiter] = split
    return splits


def _commas_are_decimal_marks(rival: Split, commas: Split, *, spaced: bool) -> bool:
    """Return whether the table's commas are decimal marks, and so do not separate its cells.

    For example, the line `1,5;2,5` is two numbers with a semicolon between them. `commas` holds the
    first rows split at commas, and `rival` holds them split at another delimiter. Every comma in
    `rival` must lie within a number, apart from any in a title above the table. `spaced` is true if
    the other delimiter is whitespace.
    """
    if not rival.has_commas_only_in_numbers():
        return False
    has_header = not any(map(is_number, rival.full_rows[0]))
    # Split at whitespace, the line "Apollo 11,12" gives "Apollo" and the decimal number 11,12. It
    # is more likely to be the name "Apollo 11" and the number 12, with a comma between them.
    doubtful = spaced and rival.width == 2 and not all(rival.numeric_columns())
    return has_header or (rival.score >= commas.score and not doubtful)


def _may_be_spaced(spaced: Split, others: dict[str, Split], expected: Expected) -> bool:
    """Return whether whitespace could be the table's delimiter.

    `spaced` holds the first rows split at whitespace. `others` holds them split at each of the
    other plausible delimiters.

    Spaces also occur within names, as in "New York", and after other delimiters, as in "a, b".
    Whitespace therefore usually needs extra evidence: splitting at it must give a column of
    numbers, or a heading such as "id", "source" or "target".
    """
    has_evidence = any(spaced.numeric_columns()) or any(
        Column.from_heading(0, cell).role for cell in spaced.full_rows[0]
    )
    if not others:
        return expected.id_columns > 1 or (spaced.share == 1 and has_evidence)
    rows = lower_half(spaced.full_rows)
    return has_evidence and not any(_ends_a_cell_of_every_row(other, rows) for other in others)


def _ends_a_cell_of_every_row(delimiter: str, rows: list[list[str]]) -> bool:
    """Return whether each row, which was split at whitespace, has a cell that ends in `delimiter`.

    For example, "a, b" gives the cells "a," and "b", which shows that the real delimiter is a
    comma.
    """
    return all(any(cell.endswith(delimiter) for cell in row) for row in rows)
