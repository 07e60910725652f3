"""This module reads a text table, such as a CSV file, in blocks that are parsed in parallel."""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa

from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.formats import NEIGHBOUR_LISTS
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.layout import SAMPLE_ROWS, find_layout, name_of
from gnnserve.datasets.tables.options import NO_DELIMITER, TableOptions
from gnnserve.datasets.tables.parsing import MAY_BE_COMMENT, Record, parse_regular, records
from gnnserve.datasets.tables.table import Batch, Expected, Table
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


class TextTable(Table):
    """A `TextTable` reads delimited text, such as a CSV file.

    It works out the delimiter, the header and the columns from the file's first lines.
    """

    delimiter: str

    def __init__(
        self, path: Path, options: TableOptions, expected: Expected, file: io.BufferedReader
    ) -> None:
        super().__init__(path, options)
        self._expected = expected
        self._blocks = Blocks(path, options, file)
        self._comment_lines: set[int] = set()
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

    def first_rows(self, wanted: Sequence[Column]) -> Batch:
        if block := self._blocks.read(BLOCK_SIZE):
            self._head = self._head.joined(block)
        return self._parse(self._head, [column.position for column in wanted], keep_blank=False)

    def _read_head(self) -> Block:
        """Read the block of lines from which the delimiter and the header will be worked out.

        The block starts below any lines that the option `skip_lines` skips. It has enough rows for
        a sample, or at least three if they are very long.
        """
        first = (self.options.skip_lines or 0) + 1
        head = Block("", first, 0)
        rows = 0
        while rows < (SAMPLE_ROWS if len(head.text) < BLOCK_SIZE else 3):
            block = self._blocks.read(min(BLOCK_SIZE, 8 * KIB))
            if not block:
                break
            block = block.since(first)
            head = head.joined(block)
            lines = block.text.split("\n")
            rows += sum(1 for line in lines if line and not MAY_BE_COMMENT.match(line))
        return head

    def _parse(self, block: Block, positions: list[int], keep_blank: bool) -> Batch:
        repeats_header = self._header_line and self._header_line in block.text
        cells = parse_regular(block, self.delimiter, self.options, len(self.columns), positions)
        if cells is None or repeats_header:
            return self._parse_any(block, positions, keep_blank)
        lines = range(block.first_line, block.first_line + block.line_count)
        return Batch(dict(zip(positions, cells, strict=True)), lines)

    def _parse_any(self, block: Block, positions: list[int], keep_blank: bool) -> Batch:
        """Parse a block row by row, and raise DataError at the first row that is malformed."""
        width = len(self.columns)
        rows = []
        lines = []
        for row in records(block, self.delimiter, self.options):
            if row.is_comment or (row.may_be_comment and self._is_really_a_comment(row)):
                self._comment_lines.add(row.line)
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
        if not self._layout.header and self._expected.id_columns == 2:
            advice += f". {NEIGHBOUR_LISTS}"
        return self.error(
            row.line,
            None,
            f"{shown} has {count} {noun}, but the table has {len(self.columns)}."
            f" It was read as {self.form()}. {advice}",
        )
