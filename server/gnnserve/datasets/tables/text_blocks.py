"""This module decodes a file's bytes into blocks of text, each of which ends with a whole row."""

import io
import math
import re
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.doubts import warn
from gnnserve.datasets.tables.options import TableOptions
from gnnserve.errors import DataError
from gnnserve.sizes import MIB, format_size

MAX_LINE = 64 * MIB

# If a block of text ends inside a quoted cell, about this many more characters are read in search
# of the closing quote. If none is found, the opening quote is assumed to be a stray one.
_MAX_OPEN_QUOTE = MIB

_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_NARROW_ENCODINGS = ["utf_8", "cp1252"]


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

    def joined(self, below: "Block") -> "Block":
        return Block(self.text + below.text, self.first_line, self.line_count + below.line_count)


class Blocks:
    """`Blocks` reads a text file one block at a time.

    Unless the options name an encoding, charset-normalizer chooses it. UTF-8 and Windows-1252 agree
    on ASCII, so the choice between those two waits for the first block that has other text.
    """

    def __init__(self, path: Path, options: TableOptions, file: io.BufferedReader) -> None:
        self._path = path
        self._options = options
        self._line = 1
        encoding = options.encoding or _encoding_of(file.peek())
        # Latin-1 gives one character for each byte, so `_decoded` can get the bytes back from it.
        self._is_undecoded = not options.encoding and encoding not in _WIDE_ENCODINGS
        self._encoding = None if self._is_undecoded else encoding
        self._text = io.TextIOWrapper(file, self._encoding or "latin-1")

    @property
    def encoding(self) -> str:
        """Return the encoding's name as messages show it."""
        name = (self._encoding or "utf_8").upper().replace("_", "-")
        return name.replace("CP1252", "Windows-1252")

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
        if self._is_undecoded and not text.isascii():
            text = self._decoded(text.encode("latin-1"))
        if not text.isascii():
            # Where files have been joined, each of them may have brought a byte-order mark.
            text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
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

    def _decoded(self, data: bytes) -> str:
        """Decode a block that is not all ASCII, and warn if the file is not Unicode."""
        is_first = self._encoding is None
        self._encoding = self._encoding or _encoding_of(data)
        try:
            text = data.decode(self._encoding)
        except UnicodeDecodeError as error:
            line = self._line + data.count(b"\n", 0, error.start)
            raise self._misencoded(
                f"{self._path}, line {line}: it is not {self.encoding}"
            ) from None
        if is_first and self._encoding == "cp1252":
            sample = [word for word in re.findall(r"[^\s,;|]+", text) if not word.isascii()][:3]
            warn(
                f"{self._path} is not Unicode, and was read as Windows-1252. If"
                f" {', '.join(map(quoted, sample))} is misspelled, give"
                f" {self._options.say('encoding', 'NAME')}, such as cp1250 or cp1251"
            )
        return text

    def _misencoded(self, message: str) -> DataError:
        option = self._options.say("encoding", "NAME")
        return DataError(f"{message}. Save it as UTF-8, or give {option}, such as cp1251")


def _encoding_of(data: bytes) -> str:
    """Return the encoding of some text, or UTF-8 or UTF-16 if no encoding fits."""
    # Almost any bytes are valid UTF-16, so it needs a byte-order mark or some zero bytes.
    candidates = _WIDE_ENCODINGS if data[:64].count(0) > 1 else [*_NARROW_ENCODINGS, "utf_16"]
    # A table is not prose, so no candidate is rejected for looking like noise.
    matches = from_bytes(data, cp_isolation=candidates, threshold=math.inf)
    fitting = [name for match in matches for name in match.could_be_from_charset]
    return candidates[0] if candidates[0] in fitting or not fitting else fitting[0]
