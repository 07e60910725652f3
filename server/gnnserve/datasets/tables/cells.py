"""This module classifies single cells, so that a table can be judged by its first rows."""

import re
import reprlib

NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*|,[0-9]+)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"

# Besides a point or a comma, these characters may separate the thousands of a number.
GROUPING = "' \u00a0\u202f"

# This pattern also matches what a person meant as a number, such as $1,200 or 15%. Such a cell is
# then refused with a message that quotes it, instead of making its column count as text.
_NUMERIC = re.compile(
    rf"{NUMBER}|true|false|\[\s*[-+.\d][^\]]*\]"
    rf"|[-+(\u2212]?[$€£]?\d[\d.,\uff0e{GROUPING}]*[-)%€]?",
    re.IGNORECASE,
)
_MISSING = re.compile(r"|n/?a|nan|null|none|[-+]?inf(inity)?|[-?]|\\n|#.*[!?]|#n/a", re.IGNORECASE)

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
    """Return whether some cells have a value, and at least half of those values are numeric."""
    present = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_numeric, present)) >= len(present) > 0


def quoted(cell: object) -> str:
    """Quote a value for a message, shortening it and escaping its control characters."""
    return _short.repr(cell)
