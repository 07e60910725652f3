"""Splits text into rows one at a time, which is slow, and knows the line of each."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from gnnserve.datasets.tables.options import WHITESPACE, TableOptions
from gnnserve.datasets.tables.text_blocks import MAX_LINE, Block

# `# this` is a comment, and so is KONECT's `% this`. `#this` may be one, or an id.
MAY_BE_COMMENT = re.compile(r"^ *(#|% )", re.MULTILINE)
_COMMENT = re.compile(r" *(#[\s#]|% )")
_SPACING = re.compile(r'("[^"]*")|[ \t]+')
_SPACED_CELL = re.compile(r"\{'.*\}$|[^ \t\n]+")  # NetworkX ends a line with a dict


class Record(NamedTuple):
    line: int
    cells: list[str]  # without the spaces around them. A comment's are those after its mark
    is_comment: bool = False
    may_be_comment: bool = False
    has_bad_quote: bool = False  # and so it has been cut off at the end of its line


def records(block: Block, delimiter: str, options: TableOptions) -> Iterator[Record]:
    """Empty lines are left out."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    lines, at = block.text.split("\n")[:-1], 0

    def tidy(line: str) -> str:
        if delimiter == WHITESPACE:
            line = _SPACING.sub(lambda match: match[1] or " ", line.strip())
        return line + "\n"

    while at < len(lines):
        line, taken, bad = lines[at] + "\n", 1, False
        marked = options.comments is not False and bool(MAY_BE_COMMENT.match(line))
        if comment := marked and bool(options.comments or _COMMENT.match(line)):
            cells = tidy(lines[at].lstrip(" #%")).split(delimiter)
        elif options.quotes and '"' in line:
            end = at + 1 if delimiter == WHITESPACE else len(lines)  # of what the row may span
            rows = reader((tidy(lines[each]) for each in range(at, end)), strict=True)
            try:
                cells, taken = next(rows), rows.line_num
            except csv.Error:
                cells, bad = next(reader([tidy(lines[at])])), True
        else:
            cells = _SPACED_CELL.findall(line) if delimiter == WHITESPACE else line.split(delimiter)
        cells = [cell.strip() for cell in cells]
        if comment or bad or len(cells) > 1 or any(cells):
            yield Record(block.first_line + at, cells, comment, marked, bad)
        at += taken
