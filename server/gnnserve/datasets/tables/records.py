"""This module splits text into rows in Python, which is slow but gives each row's line number."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from gnnserve.datasets.tables.options import WHITESPACE, TableOptions
from gnnserve.datasets.tables.text_blocks import MAX_LINE, Block

# A line such as `# text` is a comment, and so is `% text`, which the KONECT data sets use. A line
# such as `#text` may be a comment, or may be a row whose id starts with #.
MAY_BE_COMMENT = re.compile(r"^ *(#|% )", re.MULTILINE)
_COMMENT = re.compile(r" *(#[\s#]|% )")
_SPACING = re.compile(r'("[^"]*")|[ \t]+')

# This pattern finds the cells of a whitespace-separated line. NetworkX ends a line with a dict,
# such as {'weight': 3}, which the pattern takes as one cell although it contains spaces.
_SPACED_CELL = re.compile(r"\{'.*\}$|[^ \t\n]+")


class Record(NamedTuple):
    """A `Record` is one row of a text table, or one comment.

    Attributes:
        line: This is the number of the line on which the row starts, counted from 1.
        cells: These are the cells without the spaces around them. A comment's cells come from the
            text after its # or %.
        is_comment: This is true if the line is certainly a comment.
        may_be_comment: This is true if the line starts with # or with "% ". Such a line is not
            always a comment. For example, `#python,3` may be a row whose id is "#python".
        has_bad_quote: This is true if the row's quoting is malformed. Such a row is cut off at the
            end of its first line.
    """

    line: int
    cells: list[str]
    is_comment: bool = False
    may_be_comment: bool = False
    has_bad_quote: bool = False


def records(block: Block, delimiter: str, options: TableOptions) -> Iterator[Record]:
    """Yield the rows and comments of a block, leaving out empty lines."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = block.text.split("\n")[:-1]
    index = 0
    while index < len(lines):
        line = lines[index] + "\n"
        lines_used = 1
        has_bad_quote = False
        may_be_comment = options.comments is not False and bool(MAY_BE_COMMENT.match(line))
        is_comment = may_be_comment and bool(options.comments or _COMMENT.match(line))
        if is_comment:
            cells = _tidy(lines[index].lstrip(" #%"), delimiter).split(delimiter)
        elif options.quotes and '"' in line:
            cells, lines_used, has_bad_quote = _split_quoted(lines, index, delimiter)
        elif delimiter == WHITESPACE:
            cells = _SPACED_CELL.findall(line)
        else:
            cells = line.split(delimiter)
        cells = [cell.strip() for cell in cells]
        if is_comment or has_bad_quote or len(cells) > 1 or any(cells):
            yield Record(block.first_line + index, cells, is_comment, may_be_comment, has_bad_quote)
        index += lines_used


def _split_quoted(lines: list[str], start: int, delimiter: str) -> tuple[list[str], int, bool]:
    """Split the row that begins at `lines[start]` and contains a quote.

    Returns:
        The result is the row's cells, the number of lines it spans, and whether its quoting is
        malformed.
    """
    # A quoted cell may span lines, unless the delimiter is whitespace.
    end = start + 1 if delimiter == WHITESPACE else len(lines)
    tidy_lines = (_tidy(lines[index], delimiter) for index in range(start, end))
    reader = csv.reader(tidy_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        first_line = _tidy(lines[start], delimiter)
        lenient_reader = csv.reader([first_line], delimiter=delimiter, skipinitialspace=True)
        return next(lenient_reader), 1, True
    return cells, reader.line_num, False


def _tidy(line: str, delimiter: str) -> str:
    """Return a line with a newline at its end.

    If the delimiter is whitespace, each run of spaces and tabs outside quotes also becomes one
    space.
    """
    if delimiter == WHITESPACE:
        line = _SPACING.sub(lambda match: match[1] or " ", line.strip())
    return line + "\n"
