"""This module reads a text table, such as a CSV file, in blocks that are parsed in parallel.

A block is a run of whole lines. If every line in a block is one ordinary row, pyarrow parses the
block. Any other block, such as one with a comment or a blank line, is parsed in Python by the
slower function `records`.
"""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.layout import find_layout, name_of
from gnnserve.datasets.tables.options import NO_DELIMITER, WHITESPACE, TableOptions
from gnnserve.datasets.tables.records import MAY_BE_COMMENT, Record, records
from gnnserve.datasets.tables.table import Batch, Cells, Expected, Table
from gnnserve.datasets.tables.text_blocks import Block, Blocks
from gnnserve.errors import DataError
from gnnserve.resources import usable_cores
from gnnserve.sizes import KIB, MIB

BLOCK_SIZE = MIB
# Parsing a block has a fixed cost for each column, however few rows the block has. A table with
# many columns therefore gets larger blocks: this size times the number of columns, up to
# `_MAX_BLOCK_SIZE`.
BLOCK_SIZE_A_COLUMN = 8 * KIB
_MAX_BLOCK_SIZE = 32 * MIB
_MAX_THREADS = 4

# These are all the ASCII characters that `str.strip` removes, apart from line endings.
_SPACES = " \t\x0b\x0c\x1c\x1d\x1e\x1f"


class TextTable(Table):
    """A `TextTable` reads delimited text, such as a CSV file.

    It works out the delimiter, the header and the columns from the file's first lines.
    """

    delimiter: str

    def __init__(
        self, path: Path, options: TableOptions, expected: Expected, file: io.BufferedReader
    ) -> None:
        super().__init__(path, options)
        self._blocks = Blocks(path, options, file)
        self._comment_lines: list[int] = []
        head = self._read_head()
        self._layout = find_layout(self, head, expected)
        self.columns = self._layout.columns
        self.delimiter = self._layout.delimiter
        self._head = head.since(self._layout.first_line)
        # The header's text is kept so that a second copy of the header among the rows can be
        # reported as an error. Such a copy appears when two files have been joined.
        self._header_line = ""
        header = self._layout.header
        if header and len(header.cells) > 1 and not header.is_comment:
            self._header_line = head.since(header.line).text.partition("\n")[0] + "\n"

    def form(self) -> str:
        layout = self._layout
        name = name_of(self.delimiter)
        parts = [
            "one column" if self.delimiter == NO_DELIMITER else f"{name}-separated",
            self._blocks.encoding,
            f"header on line {layout.header.line}" if layout.header else "no header",
        ]
        skipped = {"title": layout.title_rows, "comment": len(self._comment_lines)}
        for kind, count in skipped.items():
            if count > 0:
                noun = "lines" if count > 1 else "line"
                parts.append(f"{count:,} {kind} {noun} passed over")
        return ", ".join(parts)

    def batches(self, wanted: Sequence[Column], *, keep_blank: bool = False) -> Iterator[Batch]:
        positions = list(dict.fromkeys(column.position for column in wanted)) or [0]
        size = min(max(BLOCK_SIZE, BLOCK_SIZE_A_COLUMN * len(self.columns)), _MAX_BLOCK_SIZE)
        threads = min(usable_cores(), _MAX_THREADS)
        parsing: deque[Future[Batch]] = deque()
        block: Block | None = self._head
        with ThreadPoolExecutor(threads, "gnnserve-table") as pool:
            while block or parsing:
                while block and len(parsing) <= threads:
                    parsing.append(pool.submit(self._parse, block, positions, keep_blank))
                    block = self._blocks.read(size)
                batch = parsing.popleft().result()
                if batch.lines:
                    yield batch

    def _read_head(self) -> Block:
        """Read the block of lines from which the delimiter and the header will be worked out.

        The block starts below any lines that the option `skip_lines` skips. It has at least three
        lines, unless the file ends first.
        """
        first = (self.options.skip_lines or 0) + 1
        head = Block("", first, 0)
        while head.line_count < 3 and (block := self._blocks.read(BLOCK_SIZE)):
            block = block.since(first)
            head = Block(head.text + block.text, first, head.line_count + block.line_count)
        return head

    def _parse(self, block: Block, positions: list[int], keep_blank: bool) -> Batch:
        return self._parse_plain(block, positions) or self._parse_any(block, positions, keep_blank)

    def _parse_plain(self, block: Block, positions: list[int]) -> Batch | None:
        """Parse a block quickly with pyarrow, which is safe only if each line is one complete row.

        Return None if the block may hold anything else, such as a comment or a blank line. The
        caller then parses the block in Python.
        """
        text = _squeezed(block.text) if self.delimiter == WHITESPACE else block.text
        if not text or self._has_odd_lines(text):
            return None
        names = [str(position) for position in range(len(self.columns))]
        wanted_names = [names[position] for position in positions]
        utf8 = text.encode()
        try:
            parsed = pa.csv.read_csv(
                pa.py_buffer(utf8),
                pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(utf8) + 1),
                pa.csv.ParseOptions(
                    delimiter=self.delimiter, quote_char='"' if self.options.quotes else False
                ),
                pa.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(wanted_names, pa.string()),
                    include_columns=wanted_names,
                ),
            )
        except pa.ArrowInvalid:
            return None
        cells: list[Cells] = [column.combine_chunks() for column in parsed.columns]
        spaces = _SPACES.replace(self.delimiter, "")
        if not text.isascii() or any(space in text for space in spaces):
            cells = [pc.utf8_trim_whitespace(column) for column in cells]
        if len(parsed) != block.line_count:
            return None
        # If a cell in the first wanted column is empty, its whole row may be blank. Only
        # `_parse_any` can skip blank rows, so the block is left to that method.
        if not pc.min(pc.binary_length(cells[0])).as_py():
            return None
        lines = range(block.first_line, block.first_line + block.line_count)
        return Batch(dict(zip(positions, cells, strict=True)), lines)

    def _has_odd_lines(self, text: str) -> bool:
        """Return whether text may hold a comment, a repeated header or an irregular quote."""
        has_mark = self.options.comments is not False and ("#" in text or "%" in text)
        if has_mark and MAY_BE_COMMENT.search(text):
            return True
        if self._header_line and self._header_line in text:
            return True
        if not self.options.quotes or '"' not in text:
            return False
        # When a quote is misplaced, pyarrow may silently merge several lines into one cell, or drop
        # the quote from its cell. pyarrow is therefore used only if every cell either has no quote,
        # or is wholly enclosed in quotes on a single line.
        delimiter = f"\\x{ord(self.delimiter):02x}"
        cell = rf'(?:"(?:[^"\n]|"")*"|[^"\n{delimiter}]*)'
        regular_lines = rf"\A(?:{cell}(?:{delimiter}{cell})*\n)*\z"
        whole = pa.array([text.encode()], pa.large_binary())
        return not pc.match_substring_regex(whole, regular_lines)[0].as_py()

    def _parse_any(self, block: Block, positions: list[int], keep_blank: bool) -> Batch:
        """Parse a block row by row, and raise DataError at the first row that is malformed."""
        width = len(self.columns)
        rows = []
        lines = []
        for row in records(block, self.delimiter, self.options):
            if row.is_comment or (row.may_be_comment and self._is_really_a_comment(row)):
                self._comment_lines.append(row.line)
            elif keep_blank or any(row.cells) or row.has_bad_quote:
                self._check(row)
                rows.append(row.cells + [""] * (width - len(row.cells)))
                lines.append(row.line)
        cells = {}
        for position in positions:
            cells[position] = pa.array([row[position] for row in rows], pa.string())
        return Batch(cells, lines)

    def _is_really_a_comment(self, row: Record) -> bool:
        """Decide whether a line such as `#text` is a comment, or a row whose id starts with #.

        The line is a comment if its number of cells differs from the table's, and the result is
        then True.

        Raises:
            DataError: The line has as many cells as a row, so it could be a comment or a row.
        """
        if len(row.cells) != len(self.columns):
            return True
        raise self.error(
            row.line,
            None,
            f"{quoted(row.cells[0])} could start a comment or a row. Give"
            f" {self.say('comments', True)} or {self.say('comments', False)}",
        )

    def _check(self, row: Record) -> None:
        """Raise DataError if a row has a bad quote, repeats the header or has the wrong width."""
        if row.has_bad_quote:
            raise self.error(
                row.line,
                None,
                "a quote is not closed, or text follows it within its cell. If quotes are part"
                f" of the text, give {self.say('quotes', False)}",
            )
        header = self._layout.header
        if self._header_line and header and row.cells == header.cells:
            raise self.error(
                row.line,
                None,
                "it repeats the header, as when files are joined. If it is a row, give"
                f" {self.say('skip_lines', header.line)} and"
                f" {self.say('header', False)}",
            )
        if len(row.cells) < self._layout.min_cells or any(row.cells[len(self.columns) :]):
            raise self._ragged(row)

    def _ragged(self, row: Record) -> DataError:
        """Return the error for a row that has too few cells or too many."""
        count = len(row.cells)
        noun = "cells" if count > 1 else "cell"
        shown = quoted(self.delimiter.join(row.cells))
        advice = f"If that is wrong, give {self.say('delimiter', 'CHAR')}"
        if not self._layout.header and row.line < 100:
            advice += f", or if it lies above the table, {self.say('skip_lines', row.line)}"
        return self.error(
            row.line,
            None,
            f"{shown} has {count} {noun}, but the table has {len(self.columns)}."
            f" It was read as {self.form()}. {advice}",
        )


def _squeezed(text: str) -> str:
    """Return whitespace-separated text with exactly one space between its cells.

    The result is "" if the text has a quote, or a dict of attributes as NetworkX writes one. A
    space within quotes or within a dict does not separate cells, so such text must be parsed by the
    slower function `records`.
    """
    if '"' in text or "{'" in text:
        return ""
    text = text.replace("\t", " ")
    while "  " in text:
        text = text.replace("  ", " ")
    return text.replace(" \n", "\n").replace("\n ", "\n").lstrip(" ")
