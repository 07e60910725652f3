"""This module classifies the text of a single cell, for example as a number or a missing value.

The readers apply these tests to a table's first rows, to find out what its columns hold.
"""

import re
import reprlib
from typing import Literal, TypeAlias

Holds: TypeAlias = Literal["numbers", "lists", "text", "nothing"]

NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*|,[0-9]+)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"

# Besides a point or a comma, these characters may separate the thousands of a number.
GROUPING = "' \u00a0\u202f"

# This pattern matches plain numbers, booleans and lists of numbers. It also matches text that a
# person meant as a number, such as $1,200 or 15%. A column of such cells thus counts as numeric,
# and reading it raises an error that quotes the cell. Otherwise the column would count as text, and
# be left out of the features.
_NUMERIC = re.compile(
    rf"{NUMBER}|true|false|\[\s*[-+.\d][^\]]*\]"
    rf"|[-+(\u2212]?[$€£]?\d[\d.,\uff0e{GROUPING}]*[-)%€]?",
    re.IGNORECASE,
)
_MISSING = re.compile(r"|n/?a|nan|null|none|[-+]?inf(inity)?|[-?]|\\n|#.*[!?]|#n/a", re.IGNORECASE)

# A cell such as 0.5,0.25,1 is a list. Cells such as 1,5 and 1,234.5 and 1.234,5 match that pattern
# too, but each of them can also be one number. So can 1,20,000, as India groups its digits.
_ITEM = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_LIST = re.compile(rf"{_ITEM}(?:, *{_ITEM})*")
_THOUSANDS = r"[1-9]\d{0,2}(?:[.,]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}"
_ONE_NUMBER = re.compile(rf"{NUMBER}|[-+]?(?:{_THOUSANDS})(?:[.,]\d+)?")

_short = reprlib.Repr()
_short.maxstring = 60


def is_number(cell: str) -> bool:
    """Return whether the cell is a plain number, with a point or a comma as its decimal mark."""
    return bool(re.fullmatch(NUMBER, cell))


def is_fraction(cell: str) -> bool:
    """Return whether the cell is a plain number that is not whole."""
    return is_number(cell) and not float(cell.replace(",", ".")).is_integer()


def is_numeric(cell: str) -> bool:
    """Return whether the cell seems to be meant as a number, a boolean or a list of numbers."""
    return bool(_NUMERIC.fullmatch(cell))


def is_missing(cell: str) -> bool:
    """Return whether the cell is empty, or is a placeholder for a number, such as NA or null.

    In a column of ids, the same text can be a real id.
    """
    return bool(_MISSING.fullmatch(cell))


def mostly_numeric(cells: list[str]) -> bool:
    """Return whether at least half of the cells are numeric, not counting missing values.

    If every cell is missing, the result is False.
    """
    present = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_numeric, present)) >= len(present) > 0


def holds_of(cells: list[str]) -> Holds:
    """Judge what kind of values a column holds from a sample of its cells."""
    present = [cell for cell in cells if not is_missing(cell)]
    if not present:
        return "numbers" if any(cells) else "nothing"
    if all(map(_LIST.fullmatch, present)) and not all(map(_ONE_NUMBER.fullmatch, present)):
        return "lists"
    if not mostly_numeric(cells):
        return "text"
    return "lists" if any(cell.startswith("[") for cell in cells) else "numbers"


def quoted(cell: object) -> str:
    """Quote a value for a message, shortening it and escaping its control characters."""
    return _short.repr(cell)
