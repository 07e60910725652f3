"""This module keeps text in a CSV from running as a formula when a spreadsheet opens the file.

A cell that looks like a formula is *guarded* by putting an apostrophe before it, so `=1+1` becomes
`'=1+1`. A cell that already looks guarded, such as `'=1+1`, gets a second apostrophe. `unguarded`
can therefore always restore the original text by removing one apostrophe.
"""

from typing import Any

import pyarrow.compute as pc

_FORMULA = r"'*(?:[\t\r\n]|\s*[-=+@\x{ff0b}\x{ff0d}\x{ff1d}\x{ff20}])"


def guarded(cells: Any) -> Any:
    """Return Arrow strings with an apostrophe before each one that looks like a formula."""
    return pc.replace_substring_regex(cells, f"^({_FORMULA})", r"'\1", max_replacements=1)


def unguarded(cells: Any) -> Any:
    """Return Arrow strings without the apostrophes that `guarded` added."""
    return pc.replace_substring_regex(cells, f"^'({_FORMULA})", r"\1", max_replacements=1)
