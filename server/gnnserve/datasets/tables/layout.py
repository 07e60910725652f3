"""Works out from a text table's first rows how it is laid out."""

import re
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from gnnserve.datasets.tables.cells import is_missing, is_numeric, mostly_numeric
from gnnserve.datasets.tables.delimiters import Split, find_delimiters
from gnnserve.datasets.tables.headers import HeaderSearch
from gnnserve.datasets.tables.headings import Column, Holds
from gnnserve.datasets.tables.options import DELIMITERS, WHITESPACE
from gnnserve.datasets.tables.records import Record, records
from gnnserve.datasets.tables.table import Expected, Table
from gnnserve.datasets.tables.text_blocks import Block
from gnnserve.errors import DataError

_SAMPLE_ROWS = 200
_SEP_LINE = re.compile(r'"?sep=([\t -~])"?[,;\t]*\n', re.IGNORECASE)  # which tells Excel
_NETWORKX = re.compile(r"(#.*\n)*[^\s,;|]+ [^\s,;|]+ \{('.*)?\}\n")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    columns: list[Column]
    header: Record | None
    title_rows: int
    first_line: int  # below the header
    needed: int  # the cells that a row must have: any further column is a spare delimiter's


def name_of(delimiter: str) -> str:
    return next((name for name, each in DELIMITERS.items() if each == delimiter), delimiter)


def find_layout(table: Table, head: Block, expected: Expected) -> Layout:
    """Raises DataError if there is no table, or more than one way to read it."""
    options, delimiter = table.options, table.options.delimiter
    if head.first_line == 1 and (told := _SEP_LINE.match(head.text)):
        delimiter, head = delimiter or told[1], head.since(2)

    def sample(delimiter: str) -> list[Record]:
        found = records(head, delimiter, options)
        rows = (each for each in found if any(each.cells) and not each.is_comment)
        return list(islice(rows, _SAMPLE_ROWS))

    if not delimiter and _NETWORKX.match(head.text):
        delimiter = WHITESPACE
    if not delimiter:
        delimiter, *others = find_delimiters(sample, expected)
        if others:
            choices = [table.say("delimiter", name_of(each)) for each in (delimiter, *others)]
            raise DataError(f"{table.path} has several delimiters. Give {' or '.join(choices)}")
    if not (rows := sample(delimiter)):
        raise DataError(f"{table.path} is empty")
    width = Split(rows).width
    rows = [row for row in rows if not row.may_be_comment or len(row.cells) == width]

    if _lacks_its_first_heading(rows, width, head):
        rows[0] = rows[0]._replace(cells=["", *rows[0].cells])

    search = HeaderSearch(table, rows, width, expected)
    header = search.find()
    body = [row for row in rows if not header or row.line > header.line]
    titles = len(rows) - len(body) - bool(header)
    if not header and options.header is None:
        header = _commented_header(head, delimiter, table, search, rows[0].line)
    columns = _columns(header, [row.cells for row in body if len(row.cells) == width], width)
    needed = max(each.at + 1 for each in columns if each.heading or each.holds != "nothing")
    first_line = head.first_line
    if header:  # whose quoted cells may span lines
        first_line = header.line + 1 + sum(cell.count("\n") for cell in header.cells)
    return Layout(delimiter, columns, header, titles, first_line, needed)


def _lacks_its_first_heading(rows: list[Record], width: int, head: Block) -> bool:
    """R's write.table quotes every heading, and gives the rows' names none."""
    quoted = all(head.since(row.line).text.startswith('"') for row in rows[:2])
    short = [len(row.cells) for row in rows[:2]] == [width - 1, width] and width > 2
    return short and quoted and bool(rows[1].cells[-1])


def _commented_header(
    head: Block, delimiter: str, table: Table, search: HeaderSearch, first_line: int
) -> Record | None:
    """As SNAP and `numpy.savetxt` write it."""
    found = records(head, delimiter, table.options)
    comments = [r for r in takewhile(lambda r: r.line < first_line, found) if r.is_comment]
    if comments and search.is_named(last := comments[-1]) and not any(map(is_numeric, last.cells)):
        return last
    return None


def _columns(header: Record | None, rows: list[list[str]], width: int) -> list[Column]:
    headings = [*(header.cells if header else ()), *[""] * width][:width]
    headings[0] = headings[0].lstrip("#") or headings[0]
    columns = (Column.headed(at, heading) for at, heading in enumerate(headings))
    samples = list(zip(*rows, strict=True)) or [()] * width
    return [
        replace(each, holds=each.holds or _holds(list(sample)), sample=sample)
        for each, sample in zip(columns, samples, strict=True)
    ]


def _holds(cells: list[str]) -> Holds:
    if all(map(is_missing, cells)):
        return "numbers" if any(cells) else "nothing"
    if not mostly_numeric(cells):
        return "text"
    return "lists" if any(cell.startswith("[") for cell in cells) else "numbers"
