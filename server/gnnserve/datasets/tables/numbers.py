"""Reads cells as numbers. NaN stands for a cell that is empty."""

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
Refuse = Callable[[int, str], DataError]  # takes a cell's place among the others, and the cause

_LARGEST = {"float32": float(np.finfo(np.float32).max), "int64": 2.0**53}
_MAY_BE_THOUSANDS = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_MARKS_JUDGED = 10_000


class NumberReader:
    """One for a table, which has one decimal mark."""

    def __init__(self, table: Table) -> None:
        self._table, self._options = table, table.options
        self._mark = table.options.decimal  # or None until a cell has shown it
        self.filled = 0

    def read(self, cells: Cells, dtype: str, refuse: Refuse) -> Floats:
        """Each is one that `dtype` can hold. Raises DataError."""
        if is_text := cells.type in (pa.string(), pa.large_string()):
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
        self, cells: Cells, values: Floats, places: Any, dtype: str, refuse: Refuse
    ) -> None:
        say, fill = self._table.say, self._options.fill
        for at, cell in zip(places.tolist(), cells.to_pylist(), strict=True):
            if np.isfinite(values[at]):
                raise refuse(
                    at, f"{dtype} cannot hold {quoted(cell)}. Give {say('dtype', 'float64')}"
                )
            if re.search(r"\d", str(cell)) and not is_missing(str(cell)):  # never filled
                advice = "Write it with digits, a sign and a decimal mark, or leave the column out"
                if not self._options.decimal and re.fullmatch(rf"[-+0-9.,{GROUPING}]+", str(cell)):
                    advice += f", or give {say('decimal', '.')} or {say('decimal', ',')}"
                raise refuse(at, f"{quoted(cell)} cannot be read as a number. {advice}")
            if fill is None:
                raise refuse(
                    at,
                    f"{quoted(cell)} is not a finite number. Give {say('fill', 'NUMBER')} to"
                    " stand in for such cells, or leave the column out",
                )
        values[places] = fill
        self.filled += len(places)

    def _parse(self, cells: Cells, refuse: Refuse) -> Any:
        """Null where it cannot."""
        if self._mark is None and self._table.delimiter == ";":
            self._find_mark(cells, refuse)
        if self._mark != ",":
            try:
                return cells.cast(pa.float64())
            except pa.ArrowInvalid:
                if self._mark is None:
                    self._find_mark(cells, refuse)
        mark, other = (",", ".") if self._mark == "," else (".", ",")
        if self._options.decimal:
            group = f"[{other}{GROUPING}]"
            grouped = _matches(cells, rf"[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+(\{mark}\d*)?")
            cells = pc.if_else(grouped, pc.replace_substring_regex(cells, group, ""), cells)
        plain = pc.if_else(_matches(cells, NUMBER), cells, None)
        plain = pc.if_else(pc.match_substring(plain, other), None, plain)
        numbers = pc.replace_substring(pc.utf8_ltrim(plain, "+"), ",", ".").cast(pa.float64())
        truths = pc.index_in(pc.ascii_lower(cells), pa.array(["false", "true"], cells.type))
        return pc.coalesce(numbers, truths.cast(pa.float64()))

    def _find_mark(self, cells: Cells, refuse: Refuse) -> None:
        """1,5 and 0.125 show it. 1,234 does not, and nor does 1.234 among semicolons."""
        marked = cells.filter(pc.match_substring_regex(cells, "[.,]"))[:_MARKS_JUDGED]
        numbers = list(filter(is_number, marked.to_pylist()))
        for cell in numbers:
            if not re.fullmatch(_MAY_BE_THOUSANDS, cell) or (
                "." in cell and self._table.delimiter != ";"
            ):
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
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")
