"""This module opens a table. It detects the format from the file's first bytes, not its name."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from gnnserve.datasets.tables.options import TableOptions
from gnnserve.datasets.tables.parquet import ParquetTable
from gnnserve.datasets.tables.table import Expected, Table
from gnnserve.datasets.tables.text import TextTable
from gnnserve.errors import DataError

_CODECS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a zip archive, as a workbook, a .npz and a .pt file are",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x93NUMPY": "a NumPy array",
    b"\xfd7zXZ": "compressed with xz",
    b"ARROW1": "an Arrow file",
    b"SQLite format": "a database",
    b"%%MatrixMarket": "a Matrix Market file",
    b"<?xml": "XML",
    b'{"': "JSON",
    b"[{": "JSON",
}


@contextmanager
def open_table(
    path: Path, options: TableOptions, expected: Expected, advance: Callable[[int], None]
) -> Iterator[Table]:
    """Open a Parquet file, a folder of Parquet files, or a text file that may be compressed.

    After each read, `advance` is called with the number of bytes read, to drive a progress bar.

    Raises:
        DataError: The table cannot be opened, or cannot be read within the `with` block.
    """
    try:
        with ExitStack() as stack:
            file = None if path.is_dir() else stack.enter_context(_CountingReader(path, advance))
            if file is None or file.peek().startswith(b"PAR1\x15"):
                yield ParquetTable(path, options, advance)
            else:
                yield TextTable(path, options, expected, _decompressed(path, file))
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise DataError(f"cannot read {path}: {cause}") from None


class _CountingReader(io.BufferedReader):
    """This reader reports the size of every read to `advance`."""

    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path))
        self._advance = advance

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._advance(len(data))
        return data

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        self._advance(len(data))
        return data


def _decompressed(path: Path, file: Any) -> io.BufferedReader:
    """Return a reader of the file's uncompressed bytes.

    Raises:
        DataError: The contents are in a known format that is not a text table, such as JSON.
    """
    for magic, codec in _CODECS.items():
        if file.peek().startswith(magic):
            file = io.BufferedReader(pa.CompressedInputStream(file, codec))
    for magic, kind in _UNSUPPORTED_FORMATS.items():
        if file.peek().startswith(magic):
            raise DataError(f"{path} is {kind}. A table must be Parquet, or text such as CSV")
    return file  # type: ignore[no-any-return]
