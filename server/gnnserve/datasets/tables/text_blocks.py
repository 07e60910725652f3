"""Turns a file's bytes into blocks of text that end where a row does."""

import codecs
import io
import re
from pathlib import Path
from typing import NamedTuple

from gnnserve.datasets.tables.options import TableOptions
from gnnserve.errors import DataError
from gnnserve.sizes import MIB, format_size

MAX_LINE = 64 * MIB
_MAX_OPEN_QUOTE = MIB  # past this, a lone quote is taken for a stray one

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NAMES = {"cp1252": "Windows-1252"}
_UNDECODED = re.compile("[\udc80-\udcff]")  # where "surrogateescape" keeps a byte
_DECODED = re.compile("[^\0-\x7f\udc80-\udcff]")
_NOT_WESTERN = re.compile("[\udc80-\udcff]{4}")


class Block(NamedTuple):
    text: str  # every line ends in \n
    first_line: int
    lines: int

    def since(self, line: int) -> "Block":
        """From that line on."""
        skipped = min(max(line - self.first_line, 0), self.lines)
        text = self.text.split("\n", skipped)[-1]
        return Block(text, self.first_line + skipped, self.lines - skipped)


class Blocks:
    """A file that names no encoding is UTF-8, or Windows-1252 if none of it is."""

    def __init__(self, path: Path, options: TableOptions, file: io.BufferedReader) -> None:
        self._path, self._options, self._line = path, options, 1
        stated = options.encoding or _marked(file.peek())
        self._encoding, self._may_be_western = stated or "utf-8", not stated
        self._text = io.TextIOWrapper(file, self._encoding, "surrogateescape")

    @property
    def encoding(self) -> str:
        return _NAMES.get(self._encoding, self._encoding.upper())

    def read(self, size: int) -> Block | None:
        """About `size` characters, or None at the end. Raises DataError."""
        try:
            text = self._text.read(size)
            text += self._rest_of_line(text)
            if self._options.quotes and '"' in text and text.count('"') % 2:
                text += self._rest_of_cell()
        except UnicodeError:
            raise self._misencoded(f"{self._path}: it is not {self.encoding}") from None
        if not text:
            return None
        if not text.isascii():
            text = self._decoded(text.removeprefix("\ufeff").replace("\n\ufeff", "\n"))
        text += "\n" * (not text.endswith("\n"))
        block = Block(text, self._line, text.count("\n"))
        self._line += block.lines
        return block

    def _rest_of_line(self, before: str) -> str:
        if len(rest := self._text.readline(MAX_LINE)) == MAX_LINE:
            line = self._line + before.count("\n")
            raise DataError(f"{self._path}, line {line}: it is over {format_size(MAX_LINE)} long")
        return rest

    def _rest_of_cell(self) -> str:
        """Up to the line that closes a quote."""
        lines, size = [], 0
        while size < _MAX_OPEN_QUOTE and (line := self._rest_of_line("")):
            lines.append(line)
            size += len(line)
            if line.count('"') % 2:
                break
        return "".join(lines)

    def _decoded(self, text: str) -> str:
        if self._encoding == "utf-8" and self._may_be_western and _DECODED.search(text):
            self._may_be_western = False
        if self._may_be_western and not _NOT_WESTERN.search(text):
            self._encoding = "cp1252"
            text = text.encode("utf-8", "surrogateescape").decode("cp1252", "surrogateescape")
        if bad := _UNDECODED.search(text):
            line = self._line + text.count("\n", 0, bad.start())
            raise self._misencoded(f"{self._path}, line {line}: it is not {self.encoding}")
        return text

    def _misencoded(self, message: str) -> DataError:
        option = self._options.say("encoding", "NAME")
        return DataError(f"{message}. Save it as UTF-8, or give {option}, such as cp1251")


def _marked(head: bytes) -> str | None:
    """By its byte-order mark, or by the zeros that ASCII has in UTF-16."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if 4 * head.count(0) > len(head):
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return None
