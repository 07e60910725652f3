"""What a single cell looks like. A table's first rows are judged by these."""

import re
import reprlib

NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*|,[0-9]+)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
GROUPING = "' \u00a0\u202f"  # what may part thousands, besides a point or a comma

# Also what a person meant as a number, so that it is refused by name and not taken for text.
_NUMERIC = re.compile(
    rf"{NUMBER}|true|false|\[\s*[-+.\d][^\]]*\]"
    rf"|[-+(\u2212]?[$€£]?\d[\d.,\uff0e{GROUPING}]*[-)%€]?",
    re.IGNORECASE,
)
_MISSING = re.compile(r"|n/?a|nan|null|none|[-+]?inf(inity)?|[-?]|\\n|#.*[!?]|#n/a", re.IGNORECASE)

_short = reprlib.Repr()
_short.maxstring = 60


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER, cell))


def is_fraction(cell: str) -> bool:
    return is_number(cell) and not float(cell.replace(",", ".")).is_integer()


def is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell))


def is_missing(cell: str) -> bool:
    """Whether a column of numbers might hold it for want of one. No id is ever missing."""
    return bool(_MISSING.fullmatch(cell))


def mostly_numeric(cells: list[str]) -> bool:
    present = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_numeric, present)) >= len(present) > 0


def quoted(cell: object) -> str:
    """For a message: short, and with no control characters."""
    return _short.repr(cell)
