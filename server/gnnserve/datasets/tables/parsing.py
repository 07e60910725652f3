"""This module hands text to pyarrow's CSV parser, in one of two ways.

`parse_regular` is quick, and takes a block in which each line is one row of the table. `records`
takes any block, and says what each row is and on which line it starts.
"""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gnnserve.datasets.tables.options import NO_DELIMITER, WHITESPACE, TableOptions
from gnnserve.datasets.tables.table import Cells
from gnnserve.datasets.tables.text_blocks import Block

# A line such as `# text` is a comment, and so is `% text`, which the KONECT data sets use. A line
# such as `#text` may be a comment, or may be a row whose id starts with #.
MAY_BE_COMMENT = re.compile(r"^ *(#|% )", re.MULTILINE)
_COMMENT = re.compile(r" *(#(\s|#|$)|% )")

# These are all the ASCII characters that `str.strip` removes, apart from line endings.
_SPACES = " \t\x0b\x0c\x1c\x1d\x1e\x1f"

# `split` hides newlines and commas from pyarrow, as two bytes that UTF-8 never uses.
_HIDDEN_NEWLINE = b"\xff"
_HIDE = bytes.maketrans(b"\n,", b"\xff\xfe")
_SHOW = bytes.maketrans(b"\xff\xfe", b"\n,")


class Record(NamedTuple):
    """A `Record` is one row of a text table, or one comment.

    Attributes:
        line: This is the number of the line on which the row starts, counted from 1.
        cells: These are the cells without the spaces around them. A comment has one cell, which is
            the text after its # or %.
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


def parse_regular(
    block: Block, delimiter: str, options: TableOptions, width: int, positions: list[int]
) -> list[Cells] | None:
    """Return the columns at `positions`, or None unless each line is a row of `width` cells."""
    text = block.text
    has_mark = options.comments is not False and ("#" in text or "%" in text)
    if has_mark and MAY_BE_COMMENT.search(text):
        return None
    if options.quotes and '"' in text and _may_have_odd_quotes(text, delimiter):
        return None
    if delimiter == WHITESPACE:
        if "{'" in text:  # The spaces in a dict from NetworkX do not separate cells.
            return None
        text = _with_single_spaces(text)
    elif len(delimiter) > 1:
        text = text.replace(delimiter, NO_DELIMITER)
        delimiter = NO_DELIMITER
    try:
        parsed = _read_csv(text.encode(), delimiter, options.quotes, width, positions, pa.string())
    except pa.ArrowInvalid:
        return None
    cells = [column.combine_chunks() for column in parsed.columns]
    if not text.isascii() or any(space in text for space in _SPACES.replace(delimiter, "")):
        cells = [pc.utf8_trim_whitespace(column) for column in cells]
    # If a cell in the first of the columns is empty, its whole row may be blank.
    if len(parsed) != block.line_count or not pc.min(pc.binary_length(cells[0])).as_py():
        return None
    return cells


def records(block: Block, delimiter: str, options: TableOptions) -> Iterator[Record]:
    """Yield the rows and comments of a block, leaving out empty lines."""
    lines = block.text.split("\n")[:-1]
    index = 0
    while index < len(lines):
        for cells in split("\n".join(lines[index:]), delimiter, quotes=options.quotes):
            line = lines[index]
            number = block.first_line + index
            end = index + 1
            has_bad_quote = False
            if options.quotes and '"' in line:
                end += sum(cell.count("\n") for cell in cells)
                has_bad_quote = end > len(lines) or not _spells("\n".join(lines[index:end]), cells)

            may_be_comment = options.comments is not False and bool(MAY_BE_COMMENT.match(line))
            is_comment = may_be_comment and bool(options.comments or _COMMENT.match(line))
            has_swallowed_lines = (is_comment or has_bad_quote) and end > index + 1
            if is_comment:
                yield Record(number, [line.lstrip(" #%")], True, True)
            elif line.strip() or len(cells) > 1:
                if has_swallowed_lines:
                    [cells] = split(line, delimiter, quotes=False)
                yield Record(
                    number, _tidied(cells, delimiter), False, may_be_comment, has_bad_quote
                )
            if has_swallowed_lines:
                index += 1
                break  # The lines below the stray quote must be parsed again.
            index = end


def split(text: str, delimiter: str, *, quotes: bool) -> Iterator[list[str]]:
    """Yield the cells of each row in `text`, which has no newline at its end.

    pyarrow needs a delimiter of one character, and rows of one width. So it is given a table of one
    column, in which the cells and the gaps between them take turns. A gap is a delimiter or a
    newline, with any spaces after it. pyarrow leaves a gap that is within quotes in its cell.
    """
    hidden = (text.lstrip(" ") + "\n").encode().translate(_HIDE)
    if delimiter == WHITESPACE:
        pieces = re.split(rb"([ \t]*\xff[ \t]*|[ \t]+)", hidden.lstrip(b"\t "))
    else:
        pattern = re.escape(delimiter.encode().translate(_HIDE))
        pieces = re.split(rb"(%b *|\xff *)" % pattern, hidden)
    parsed = _read_csv(b"\n".join(pieces), ",", quotes, 1, [0], pa.binary()).column(0).to_pylist()
    row = []
    for cell, gap in zip_longest(parsed[::2], parsed[1::2], fillvalue=_HIDDEN_NEWLINE):
        row.append(cell.translate(_SHOW, delete=b"\n").decode())
        if _HIDDEN_NEWLINE in gap:
            yield row
            row = []


def _read_csv(
    data: bytes, delimiter: str, quotes: bool, width: int, positions: list[int], cell_type: Any
) -> Any:
    names = [str(position) for position in range(width)]
    wanted = [names[position] for position in positions]
    return pa.csv.read_csv(
        pa.py_buffer(data),
        pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        pa.csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if quotes else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
        ),
        pa.csv.ConvertOptions(
            check_utf8=False, column_types=dict.fromkeys(wanted, cell_type), include_columns=wanted
        ),
    )


def _may_have_odd_quotes(text: str, delimiter: str) -> bool:
    """Return whether text has a quote that pyarrow might misread without an error.

    An example is a quote in the middle of a cell, which it drops from `"Weird Al" Yankovic`.
    """
    if delimiter == WHITESPACE or len(delimiter) > 1 or text.count('"') % 2:
        return True
    edge = f"\\x{ord(delimiter):02x}\\n"
    odd_quote = f'[^"{edge}]"("")*[^"{edge}]|(^|[{edge}]) +"'
    whole = pa.array([text.encode()], pa.large_binary())
    return bool(pc.match_substring_regex(whole, odd_quote)[0].as_py())


def _spells(text: str, cells: list[str]) -> bool:
    """Return whether each cell can be found in a row's text, in order.

    This fails if the parser has joined a quoted cell to some text after its closing quote.
    """
    position = 0
    for cell in map(str.strip, cells):
        when_quoted = text.find(cell.replace('"', '""'), position)
        position = when_quoted if when_quoted >= 0 else text.find(cell, position)
        if position < 0:
            return False
    return True


def _tidied(cells: list[str], delimiter: str) -> list[str]:
    """Strip the cells, and join the pieces of a dict from NetworkX, such as `{'weight': 3}`."""
    if delimiter == WHITESPACE and cells[-1].endswith("}"):
        for index, cell in enumerate(cells):
            if cell.startswith("{'"):
                return [*cells[:index], " ".join(cells[index:])]
    return [cell.strip() for cell in cells]


def _with_single_spaces(text: str) -> str:
    """Return whitespace-separated text with exactly one space between its cells."""
    text = text.replace("\t", " ")
    while "  " in text:
        text = text.replace("  ", " ")
    return text.replace(" \n", "\n").replace("\n ", "\n").lstrip(" ")
