"""This module opens a table. It detects the format from the file's first bytes, not its name."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa

from gnnserve.datasets.tables.formats import refuse_other_formats
from gnnserve.datasets.tables.lists import mark_lists
from gnnserve.datasets.tables.options import TableOptions
from gnnserve.datasets.tables.parquet import ParquetTable
from gnnserve.datasets.tables.parts import TextParts, parts_of
from gnnserve.datasets.tables.sparse import SparseTable, read_sparse, skips_the_size_line
from gnnserve.datasets.tables.table import Expected, Table
from gnnserve.datasets.tables.text import TextTable
from gnnserve.errors import DataError

_CODECS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
_PARQUET = b"PAR1\x15"


@contextmanager
def open_table(
    path: Path, options: TableOptions, expected: Expected, advance: Callable[[int], None]
) -> Iterator[Table]:
    """Open a table as Parquet, text or a sparse matrix, or as a folder of Parquet or text parts.

    After each read, `advance` is called with the number of bytes read, to drive a progress bar.

    Raises:
        DataError: The table cannot be opened, or cannot be read within the `with` block.
    """
    with _naming(path), ExitStack() as stack:
        table: Table
        if path.is_dir():
            table = _folder(path, options, expected, advance)
        else:
            file = stack.enter_context(open_bytes(path, advance))
            table = _file(path, options, expected, advance, file)
        mark_lists(table)
        yield table


@contextmanager
def open_bytes(
    path: Path, advance: Callable[[int], None] = lambda size: None
) -> Iterator[io.BufferedReader]:
    """Open a file for reading, and decompress it if it is compressed.

    Raises:
        DataError: The file cannot be opened, or cannot be read within the `with` block.
    """
    with _naming(path), _CountingReader(path, advance) as opened:
        file: io.BufferedReader = opened
        for magic, codec in _CODECS.items():
            if file.peek().startswith(magic):
                file = io.BufferedReader(pa.CompressedInputStream(file, codec))
        yield file


def _file(
    path: Path,
    options: TableOptions,
    expected: Expected,
    advance: Callable[[int], None],
    file: io.BufferedReader,
) -> Table:
    if file.peek().startswith(_PARQUET):
        return ParquetTable(path, [path], options, advance)
    is_text = skips_the_size_line(file.peek(), options.skip_lines)
    if not is_text and (sparse := read_sparse(path, file)):
        if expected.id_columns != 2:
            raise DataError(
                f"{path} is a sparse matrix. Give it as the edges or the feature matrix"
            )
        return SparseTable(path, options, *sparse)
    refuse_other_formats(path, file.peek())
    return TextTable(path, options, expected, file)


def _folder(
    path: Path, options: TableOptions, expected: Expected, advance: Callable[[int], None]
) -> Table:
    @contextmanager
    def open_part(part: Path, options: TableOptions, expected: Expected) -> Iterator[Table]:
        with open_bytes(part, advance) as file:
            if file.peek().startswith(_PARQUET):
                raise DataError(f"{path} mixes text files with Parquet files, such as {part}")
            refuse_other_formats(part, file.peek())
            yield TextTable(part, options, expected, file)

    parts = parts_of(path)
    with open_bytes(parts[0]) as file:
        is_parquet = file.peek().startswith(_PARQUET)
    if is_parquet:
        return ParquetTable(path, parts, options, advance)
    return TextParts(path, parts, options, expected, open_part)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Turn an error of the operating system or of pyarrow into a DataError that names `path`."""
    try:
        yield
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
