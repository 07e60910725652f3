"""A text table. pyarrow parses the blocks that have one plain row a line, and `records` others."""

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
BLOCK_SIZE_A_COLUMN = 8 * KIB  # each column of each block has a fixed cost
_MAX_BLOCK_SIZE = 32 * MIB
_MAX_THREADS = 4
_SPACES = " \t\x0b\x0c\x1c\x1d\x1e\x1f"  # all that `str.strip` takes from ASCII, but line ends


class TextTable(Table):
    delimiter: str

    def __init__(
        self, path: Path, options: TableOptions, expected: Expected, file: io.BufferedReader
    ) -> None:
        super().__init__(path, options)
        self._blocks = Blocks(path, options, file)
        self._comments: list[int] = []  # their lines
        head = self._read_head()
        self._layout = find_layout(self, head, expected)
        self.columns, self.delimiter = self._layout.columns, self._layout.delimiter
        self._head = head.since(self._layout.first_line)
        self._header_line = ""  # which must not come again
        if (header := self._layout.header) and len(header.cells) > 1 and not header.is_comment:
            self._header_line = head.since(header.line).text.partition("\n")[0] + "\n"

    def form(self) -> str:
        layout, name = self._layout, name_of(self.delimiter)
        parts = [
            "one column" if self.delimiter == NO_DELIMITER else f"{name}-separated",
            self._blocks.encoding,
            f"header on line {layout.header.line}" if layout.header else "no header",
        ]
        for count, what in ((layout.title_rows, "title"), (len(self._comments), "comment")):
            parts += [f"{count:,} {what} line{'s' * (count > 1)} passed over"] * (count > 0)
        return ", ".join(parts)

    def batches(self, wanted: Sequence[Column], *, keep_blank: bool = False) -> Iterator[Batch]:
        places = list(dict.fromkeys(each.at for each in wanted)) or [0]
        size = min(max(BLOCK_SIZE, BLOCK_SIZE_A_COLUMN * len(self.columns)), _MAX_BLOCK_SIZE)
        threads = min(usable_cores(), _MAX_THREADS)
        parsing: deque[Future[Batch]] = deque()
        block: Block | None = self._head
        with ThreadPoolExecutor(threads, "gnnserve-table") as pool:
            while block or parsing:
                while block and len(parsing) <= threads:
                    parsing.append(pool.submit(self._parse, block, places, keep_blank))
                    block = self._blocks.read(size)
                if (batch := parsing.popleft().result()).lines:
                    yield batch

    def _read_head(self) -> Block:
        """From the first line that is not skipped, with enough lines to judge by."""
        first = (self.options.skip_lines or 0) + 1
        head = Block("", first, 0)
        while head.lines < 3 and (block := self._blocks.read(BLOCK_SIZE)):
            block = block.since(first)
            head = Block(head.text + block.text, first, head.lines + block.lines)
        return head

    def _parse(self, block: Block, places: list[int], keep_blank: bool) -> Batch:
        return self._parse_plain(block, places) or self._parse_any(block, places, keep_blank)

    def _parse_plain(self, block: Block, places: list[int]) -> Batch | None:
        """None if any line is other than a full row."""
        text = _squeezed(block.text) if self.delimiter == WHITESPACE else block.text
        if not text or self._has_odd_lines(text):
            return None
        names = [str(at) for at in range(len(self.columns))]
        try:
            parsed = pa.csv.read_csv(
                pa.py_buffer(utf8 := text.encode()),
                pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(utf8) + 1),
                pa.csv.ParseOptions(
                    delimiter=self.delimiter, quote_char=self.options.quotes and '"'
                ),
                pa.csv.ConvertOptions(
                    check_utf8=False,
                    column_types={names[at]: pa.string() for at in places},
                    include_columns=[names[at] for at in places],
                ),
            )
        except pa.ArrowInvalid:
            return None
        cells: list[Cells] = [each.combine_chunks() for each in parsed.columns]
        if not text.isascii() or any(c in text for c in _SPACES if c != self.delimiter):
            cells = [pc.utf8_trim_whitespace(each) for each in cells]
        if len(parsed) != block.lines or not pc.min(pc.binary_length(cells[0])).as_py():
            return None
        lines = range(block.first_line, block.first_line + block.lines)
        return Batch(dict(zip(places, cells, strict=True)), lines)

    def _has_odd_lines(self, text: str) -> bool:
        has_mark = self.options.comments is not False and ("#" in text or "%" in text)
        if has_mark and MAY_BE_COMMENT.search(text):
            return True
        if self._header_line and self._header_line in text:
            return True
        if not self.options.quotes or '"' not in text:
            return False
        # pyarrow lets a stray quote swallow lines, or vanish from a cell.
        mark = f"\\x{ord(self.delimiter):02x}"
        cell = rf'(?:"(?:[^"\n]|"")*"|[^"\n{mark}]*)'
        whole = pa.array([text.encode()], pa.large_binary())
        return not pc.match_substring_regex(whole, rf"\A(?:{cell}(?:{mark}{cell})*\n)*\z")[
            0
        ].as_py()

    def _parse_any(self, block: Block, places: list[int], keep_blank: bool) -> Batch:
        width, rows, lines = len(self.columns), [], []
        for row in records(block, self.delimiter, self.options):
            if row.is_comment or (row.may_be_comment and self._is_remark(row)):
                self._comments.append(row.line)
            elif keep_blank or any(row.cells) or row.has_bad_quote:
                self._check(row)
                rows.append(row.cells + [""] * (width - len(row.cells)))
                lines.append(row.line)
        return Batch({at: pa.array([row[at] for row in rows], pa.string()) for at in places}, lines)

    def _is_remark(self, row: Record) -> bool:
        if len(row.cells) != len(self.columns):
            return True
        raise self.error(
            row.line,
            None,
            f"{quoted(row.cells[0])} could start a comment or a row. Give"
            f" {self.say('comments', True)} or {self.say('comments', False)}",
        )

    def _check(self, row: Record) -> None:
        if row.has_bad_quote:
            raise self.error(
                row.line,
                None,
                "a quote is not closed, or text follows it within its cell. If quotes are part"
                f" of the text, give {self.say('quotes', False)}",
            )
        if self._header_line and (header := self._layout.header) and row.cells == header.cells:
            raise self.error(
                row.line,
                None,
                "it repeats the header, as when files are joined. If it is a row, give"
                f" {self.say('skip_lines', header.line)} and"
                f" {self.say('header', False)}",
            )
        if len(row.cells) < self._layout.needed or any(row.cells[len(self.columns) :]):
            raise self._ragged(row)

    def _ragged(self, row: Record) -> DataError:
        count, shown = len(row.cells), quoted(self.delimiter.join(row.cells))
        advice = f"If that is wrong, give {self.say('delimiter', 'CHAR')}"
        if not self._layout.header and row.line < 100:
            advice += f", or if it lies above the table, {self.say('skip_lines', row.line)}"
        return self.error(
            row.line,
            None,
            f"{shown} has {count} cell{'s' * (count > 1)}, but the table has {len(self.columns)}."
            f" It was read as {self.form()}. {advice}",
        )


def _squeezed(text: str) -> str:
    """With one space between cells. Quotes and dicts may hold more, and are left to `records`."""
    if '"' in text or "{'" in text:
        return ""
    text = text.replace("\t", " ")
    while "  " in text:
        text = text.replace("  ", " ")
    return text.replace(" \n", "\n").replace("\n ", "\n").lstrip(" ")
