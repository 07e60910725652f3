"""This module works out a text table's delimiter, header and columns from its first rows."""

import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile

from gnnserve.datasets.tables.cells import holds_of, is_numeric
from gnnserve.datasets.tables.delimiters import Split, find_delimiters
from gnnserve.datasets.tables.headers import HeaderSearch
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.options import DELIMITERS, WHITESPACE, TableOptions
from gnnserve.datasets.tables.parsing import Record, records, split
from gnnserve.datasets.tables.table import Expected, Table
from gnnserve.datasets.tables.text_blocks import Block
from gnnserve.errors import DataError

SAMPLE_ROWS = 200

# This pattern matches a first line such as `sep=;`, which tells Excel the file's delimiter.
_SEP_LINE = re.compile(r'"?sep=([\t -~])"?[,;\t]*\n', re.IGNORECASE)

# This pattern recognises an edge list from NetworkX, which writes an edge as two ids and a dict of
# attributes with spaces between them. An example is `1 2 {'weight': 3}`.
_NETWORKX = re.compile(r"(#.*\n)*[^\s,;|]+ [^\s,;|]+ \{('.*)?\}\n")


@dataclass(frozen=True)
class Layout:
    """A `Layout` says how the lines of a text table are to be read.

    Attributes:
        title_rows: This is the number of rows above the header, which are skipped.
        first_line: This is the number of the line at which reading starts, below any header.
        min_cells: This is the number of cells that every row must have. The table may have more
            columns than this, if its lines end in a delimiter. Those extra columns are empty, so a
            row may leave them out.
    """

    delimiter: str
    columns: list[Column]
    header: Record | None
    title_rows: int
    first_line: int
    min_cells: int


def name_of(delimiter: str) -> str:
    """Return a delimiter's name, such as "tab", or the character itself if it has no name."""
    for name, character in DELIMITERS.items():
        if character == delimiter:
            return name
    return delimiter


def find_layout(table: Table, head: Block, expected: Expected) -> Layout:
    """Work out a table's layout from `head`, which is its first block of lines.

    Raises:
        DataError: The file holds no table, or there is more than one way to read it.
    """
    options = table.options
    delimiter = options.delimiter
    if head.first_line == 1 and (sep_line := _SEP_LINE.match(head.text)):
        delimiter = delimiter or sep_line[1]
        head = head.since(2)
    delimiter = delimiter or _detect_delimiter(table, head, expected)

    rows = _sample(head, options, delimiter)
    if not rows:
        raise DataError(f"{table.path} is empty")
    width = Split(rows).width
    rows = [row for row in rows if not row.may_be_comment or len(row.cells) == width]
    if _lacks_its_first_heading(rows, width, head):
        rows[0] = rows[0]._replace(cells=["", *rows[0].cells])

    search = HeaderSearch(table, rows, width, expected)
    header = search.find()
    body = rows
    title_rows = 0
    if header:
        body = [row for row in rows if row.line > header.line]
        title_rows = len(rows) - len(body) - 1
    elif options.header is None:
        header = _commented_header(head, delimiter, table, search, rows[0].line)

    columns = _columns(header, [row.cells for row in body if len(row.cells) == width], width)
    min_cells = max(
        column.position + 1 for column in columns if column.heading or column.holds != "nothing"
    )
    first_line = head.first_line
    if header:
        # The data starts below the header's last line. A quoted heading may span several lines, so
        # the newlines within the headings are counted too.
        first_line = header.line + 1 + sum(cell.count("\n") for cell in header.cells)
    return Layout(delimiter, columns, header, title_rows, first_line, min_cells)


def _sample(head: Block, options: TableOptions, delimiter: str) -> list[Record]:
    """Split the first rows at a delimiter. Leave out blank rows, and lines known to be comments."""
    rows = records(head, delimiter, options)
    with_content = (row for row in rows if any(row.cells) and not row.is_comment)
    return list(islice(with_content, SAMPLE_ROWS))


def _detect_delimiter(table: Table, head: Block, expected: Expected) -> str:
    """Return the delimiter that suits the first rows best, or raise DataError if several tie."""
    if _NETWORKX.match(head.text):
        return WHITESPACE
    delimiters = find_delimiters(partial(_sample, head, table.options), expected)
    if len(delimiters) > 1:
        choices = [table.say("delimiter", name_of(delimiter)) for delimiter in delimiters]
        raise DataError(f"{table.path} has several delimiters. Give {' or '.join(choices)}")
    return delimiters[0]


def _lacks_its_first_heading(rows: list[Record], width: int, head: Block) -> bool:
    """Return whether the first row is a header as R's `write.table` writes it.

    R quotes every heading. It also starts each row of data with the row's name, but writes no
    heading above those names. Its header is therefore one cell shorter than the other rows.
    """
    start_with_quotes = all(head.since(row.line).text.startswith('"') for row in rows[:2])
    is_one_short = [len(row.cells) for row in rows[:2]] == [width - 1, width] and width > 2
    return is_one_short and start_with_quotes and bool(rows[1].cells[-1])


def _commented_header(
    head: Block, delimiter: str, table: Table, search: HeaderSearch, first_line: int
) -> Record | None:
    """Return the last comment above `first_line` if it names the columns, and otherwise None.

    The SNAP data sets and `numpy.savetxt` write their headers as comments.
    """
    rows = records(head, delimiter, table.options)
    rows_above = takewhile(lambda row: row.line < first_line, rows)
    comments = [row for row in rows_above if row.is_comment]
    if not comments:
        return None
    [cells] = split(comments[-1].cells[0], delimiter, quotes=False)
    last = comments[-1]._replace(cells=[cell.strip() for cell in cells])
    if search.has_familiar_names(last) and not any(map(is_numeric, last.cells)):
        return last
    return None


def _columns(header: Record | None, rows: list[list[str]], width: int) -> list[Column]:
    """Describe each column by its heading and by its cells in the sampled rows."""
    headings = header.cells[:width] if header else []
    headings += [""] * (width - len(headings))
    headings[0] = headings[0].lstrip("#") or headings[0]
    samples = list(zip(*rows, strict=True)) or [()] * width
    columns = []
    for position, (heading, sample) in enumerate(zip(headings, samples, strict=True)):
        column = Column.from_heading(position, heading)
        holds = column.holds or holds_of(list(sample))
        columns.append(replace(column, holds=holds, sample=sample))
    return columns
