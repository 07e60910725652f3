"""This module reads a table's cells as numbers. An empty cell becomes a NaN."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gnnserve.datasets.tables.cells import GROUPING, NUMBER, is_missing, is_number, quoted
from gnnserve.datasets.tables.table import Cells, Table
from gnnserve.errors import DataError

Floats = NDArray[np.float64]

# A `Refuse` function makes the error for a bad cell, given the cell's index and the reason.
Refuse = Callable[[int, str], DataError]

_LARGEST = {"float32": float(np.finfo(np.float32).max), "int64": 2.0**53 - 1}
_MAY_BE_THOUSANDS = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_MARKS_JUDGED = 10_000


class NumberReader:
    """A `NumberReader` parses the numbers in one table.

    All the table's columns share one reader, so that they are all read with the same decimal mark,
    which is a point or a comma.

    Attributes:
        filled: This counts the cells that have been replaced by the `fill` option's number.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._options = table.options
        # This is the decimal mark, "." or ",". If the user has not given it, it is None until a
        # cell such as 1,5 shows which mark the table uses.
        self._mark = table.options.decimal
        self.filled = 0

    def read(self, cells: Cells, dtype: str, refuse: Refuse) -> Floats:
        """Return the cells as float64 values, with NaN for an empty cell.

        Each value must also fit `dtype`, to which the caller will convert it. For example, 1.5 does
        not fit "int64".

        Raises:
            DataError: A cell is not a number that fits `dtype`, and the `fill` option cannot stand
                in for it. The error is made by calling `refuse`.
        """
        is_text = cells.type in (pa.string(), pa.large_string())
        if is_text:
            numbers = self._parse(cells, refuse)
        else:
            try:
                numbers = cells.cast(pa.float64(), safe=False)
            except pa.ArrowException:
                raise refuse(0, f"it holds {cells.type}, not numbers") from None
        values: Floats = numbers.to_numpy(zero_copy_only=False, writable=True)
        good = np.abs(values) <= _LARGEST.get(dtype, np.finfo(np.float64).max)
        if dtype == "int64":
            good &= values == np.floor(values)
        if not good.all():
            empty = pc.fill_null(pc.equal(cells, ""), True) if is_text else np.isnan(values)
            bad = np.flatnonzero(~good & ~np.asarray(empty))
            self._fill_or_refuse(cells.take(bad), values, bad, dtype, refuse)
        return values

    def _fill_or_refuse(
        self, bad_cells: Cells, values: Floats, indices: Any, dtype: str, refuse: Refuse
    ) -> None:
        """Replace the values of cells that could not be read with the `fill` option's number.

        `bad_cells` are those cells, and `indices` are their positions in `values`.

        Raises:
            DataError: The `fill` option is not set, or a bad cell holds a real value that filling
                would discard, such as $1,200.
        """
        say = self._table.say
        fill = self._options.fill
        for index, cell in zip(indices.tolist(), bad_cells.to_pylist(), strict=True):
            if np.isfinite(values[index]):
                raise refuse(
                    index, f"{dtype} cannot hold {quoted(cell)}. Give {say('dtype', 'float64')}"
                )
            # A cell with digits in it was probably meant as a number, so it is never filled.
            if re.search(r"\d", str(cell)) and not is_missing(str(cell)):
                advice = self._advice_for(str(cell))
                raise refuse(index, f"{quoted(cell)} cannot be read as a number. {advice}")
            if fill is None:
                raise refuse(
                    index,
                    f"{quoted(cell)} is not a finite number. Give {say('fill', 'NUMBER')} to"
                    " stand in for such cells, or leave the column out",
                )
        values[indices] = fill
        self.filled += len(indices)

    def _advice_for(self, cell: str) -> str:
        """Say what to do about a cell that has digits, but is not a number."""
        say = self._table.say
        if cell.startswith("{"):
            return (
                "It is a dict of attributes, as NetworkX writes them. Write the numbers alone, as"
                " nx.write_edgelist(G, path, data=['weight']) does"
            )
        advice = "Write it with digits, a sign and a decimal mark, or leave the column out"
        if not self._options.decimal and re.fullmatch(rf"[-+0-9.,{GROUPING}]+", cell):
            advice += f", or give {say('decimal', '.')} or {say('decimal', ',')}"
        if re.search(r"\d[,; ]+[-+.\d]", cell):
            advice += f". If it is a list of numbers, give {say('lists', 'COLUMN')}"
        return advice

    def _parse(self, cells: Cells, refuse: Refuse) -> Any:
        """Parse text as a pyarrow array of float64, with a null for each cell that is no number."""
        if self._mark is None and self._table.delimiter == ";":
            self._find_mark(cells, refuse)
        if self._mark != ",":
            try:
                return cells.cast(pa.float64())
            except pa.ArrowInvalid:
                if self._mark is None:
                    self._find_mark(cells, refuse)
        return self._parse_with_patterns(cells)

    def _parse_with_patterns(self, cells: Cells) -> Any:
        """Parse what pyarrow's cast cannot: decimal commas, grouped thousands and booleans."""
        mark = "," if self._mark == "," else "."
        other_mark = "." if mark == "," else ","
        # A number with a thousands separator, such as 1,234.5, is accepted only if the user has
        # said which character is the decimal mark.
        if self._options.decimal:
            separator = f"[{other_mark}{GROUPING}]"
            grouped = _matches(cells, rf"[-+]?[1-9]\d{{0,2}}({separator}\d{{3}})+(\{mark}\d*)?")
            cells = pc.if_else(grouped, pc.replace_substring_regex(cells, separator, ""), cells)
        plain = pc.if_else(_matches(cells, NUMBER), cells, None)
        plain = pc.if_else(pc.match_substring(plain, other_mark), None, plain)
        numbers = pc.replace_substring(pc.utf8_ltrim(plain, "+"), ",", ".").cast(pa.float64())
        booleans = pc.index_in(pc.ascii_lower(cells), pa.array(["false", "true"], cells.type))
        return pc.coalesce(numbers, booleans.cast(pa.float64()))

    def _find_mark(self, cells: Cells, refuse: Refuse) -> None:
        """Learn the decimal mark from the first cell that reveals it, such as 1,5 or 0.125.

        A cell such as 1,234 reveals nothing, because its comma could separate thousands instead. In
        a table whose delimiter is a semicolon, the same is true of the point in 1.234, because such
        tables often write their decimals with commas.

        Raises:
            DataError: Some numbers have a point or a comma, but in every one of them it could be
                either a decimal mark or a thousands separator.
        """
        marked = cells.filter(pc.match_substring_regex(cells, "[.,]"))[:_MARKS_JUDGED]
        numbers = list(filter(is_number, marked.to_pylist()))
        for cell in numbers:
            has_decimal_point = "." in cell and self._table.delimiter != ";"
            if has_decimal_point or not re.fullmatch(_MAY_BE_THOUSANDS, cell):
                self._mark = "," if "," in cell else "."
                return
        if numbers:
            say = self._table.say
            raise refuse(
                pc.index(cells, numbers[0]).as_py(),
                f"{quoted(numbers[0])} could have a decimal mark or a thousands mark. Give"
                f" {say('decimal', '.')} or {say('decimal', ',')}, whichever marks decimals",
            )


def _matches(cells: Cells, pattern: str) -> Any:
    """Return for each cell whether the whole of it matches a pattern."""
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")
