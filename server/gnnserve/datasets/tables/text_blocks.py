"""This module decodes a file's bytes into blocks of text, each of which ends with a whole row."""

import codecs
import io
import re
from pathlib import Path
from typing import NamedTuple

from gnnserve.datasets.tables.options import TableOptions
from gnnserve.errors import DataError
from gnnserve.sizes import MIB, format_size

MAX_LINE = 64 * MIB

# If a block of text ends inside a quoted cell, about this many more characters are read in search
# of the closing quote. If none is found, the opening quote is assumed to be a stray one.
_MAX_OPEN_QUOTE = MIB

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NAMES = {"cp1252": "Windows-1252"}

# Python's "surrogateescape" error handler turns each byte that it cannot decode into a character
# from U+DC80 to U+DCFF. This pattern finds those characters.
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED_NON_ASCII = re.compile("[^\0-\x7f\udc80-\udcff]")

# This pattern finds four bytes in a row that could not be decoded. Western European text rarely has
# four non-ASCII letters in a row, but text in other alphabets, such as Cyrillic, often does. A
# match therefore suggests that the file is not in Windows-1252.
_NOT_WESTERN = re.compile("[\udc80-\udcff]{4}")


class Block(NamedTuple):
    """A `Block` holds consecutive whole lines of a file, each of which ends in a newline."""

    text: str
    first_line: int
    line_count: int

    def since(self, line: int) -> "Block":
        """Return the part of this block that starts at a given line of the file."""
        skipped = min(max(line - self.first_line, 0), self.line_count)
        text = self.text.split("\n", skipped)[-1]
        return Block(text, self.first_line + skipped, self.line_count - skipped)


class Blocks:
    """`Blocks` reads a text file one block at a time.

    The encoding comes from the options or from the file's first bytes. If neither gives one, the
    file is read as UTF-8, or as Windows-1252 if none of its non-ASCII text is valid UTF-8.
    """

    def __init__(self, path: Path, options: TableOptions, file: io.BufferedReader) -> None:
        self._path = path
        self._options = options
        self._line = 1
        stated = options.encoding or _encoding_from_first_bytes(file.peek())
        self._encoding = stated or "utf-8"
        self._may_be_western = not stated
        self._text = io.TextIOWrapper(file, self._encoding, "surrogateescape")

    @property
    def encoding(self) -> str:
        """Return the encoding's name as messages show it."""
        return _NAMES.get(self._encoding, self._encoding.upper())

    def read(self, size: int) -> Block | None:
        """Return the next block, of about `size` characters, or None at the end of the file.

        Raises:
            DataError: The text is not in the expected encoding, or a line is too long.
        """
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
            # Remove a byte-order mark from the start of every line, and not only the first. Where
            # files have been concatenated, each of them may have brought its own mark.
            text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
            text = self._decoded(text)
        if not text.endswith("\n"):
            text += "\n"
        block = Block(text, self._line, text.count("\n"))
        self._line += block.line_count
        return block

    def _rest_of_line(self, before: str) -> str:
        """Read to the end of the current line.

        `before` is the text of the block so far. It is used only to work out the line's number for
        the error that is raised if the line is too long.
        """
        rest = self._text.readline(MAX_LINE)
        if len(rest) == MAX_LINE:
            line = self._line + before.count("\n")
            raise DataError(f"{self._path}, line {line}: it is over {format_size(MAX_LINE)} long")
        return rest

    def _rest_of_cell(self) -> str:
        """Read up to and including the line that closes an open quote."""
        lines = []
        size = 0
        while size < _MAX_OPEN_QUOTE and (line := self._rest_of_line("")):
            lines.append(line)
            size += len(line)
            if line.count('"') % 2:
                break
        return "".join(lines)

    def _decoded(self, text: str) -> str:
        """Check the decoding of a block that has non-ASCII text, and return the corrected text.

        A file whose encoding is unknown is first decoded as UTF-8. If none of its non-ASCII text
        has been valid UTF-8, and the text looks Western European, it is decoded again as
        Windows-1252.

        Raises:
            DataError: Some bytes cannot be decoded.
        """
        if self._encoding == "utf-8" and self._may_be_western and _DECODED_NON_ASCII.search(text):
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


def _encoding_from_first_bytes(head: bytes) -> str | None:
    """Return the encoding that a file's first bytes reveal, or None if they reveal none.

    A byte-order mark gives the encoding directly. Without one, many zero bytes indicate UTF-16, in
    which one of the two bytes of each ASCII character is zero.
    """
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if 4 * head.count(0) > len(head):
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return None
