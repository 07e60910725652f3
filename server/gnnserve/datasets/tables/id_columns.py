"""Finds a table's ids, and reads them as they are spelled."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column, listed
from gnnserve.datasets.tables.table import Batch, Cells, Table
from gnnserve.errors import DataError

_INTEGER = r"^(?:0|-?[1-9][0-9]{0,18})$"  # the one spelling that each has
_POINTED = r"^(0|-?[1-9][0-9]{0,14})\.0+$"
_SCIENTIFIC = r"^-?[0-9](\.[0-9]+)?[eE]\+[0-9]{2}$"


def id_column(table: Table, option: str, taken: Collection[Column] = ()) -> Column:
    """The one whose heading says so, or else the first. Raises DataError if it is unclear."""
    free = [each for each in table.columns if each not in taken and each.holds != "lists"]
    named = with_role(free, "id")
    if not named and free and not free[0].name.endswith("id"):
        named = [free[0], *(each for each in free[1:] if each.name.endswith(("_id", " id")))]
        unnamed = not free[0].name and any(each.heading for each in free)  # as pandas' index is
        if unnamed and free[0].holds == "numbers":
            named += [each for each in free[1:2] if each not in named and _may_be_ids(each)]
    if len(found := named or free[:1]) != 1:
        raise DataError(
            f"which column of {table.path} holds the ids is unclear:"
            f" {listed(found or table.columns)}. Give {table.say(option, 'COLUMN')}"
        )
    return found[0]


def _may_be_ids(column: Column) -> bool:
    distinct = len(set(column.sample)) == len(column.sample)
    return distinct and not column.has_fractions and not column.name.isdecimal()


def with_role(columns: Collection[Column], role: str) -> list[Column]:
    named = [each for each in columns if each.role == role]
    return [each for each in named if each.declared] or named


def interner(table: Table, batch: Batch, column: Column) -> Cells:
    """The cells as text, with "" for a null. Raises DataError."""
    cells = batch.cells[column.at]
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy(zero_copy_only=False)
        exact = (values == np.floor(values)) & (abs(values) <= 2 / np.finfo(values.dtype).eps)
        for at in np.flatnonzero(~exact & ~np.isnan(values))[:1]:
            why = f"the id {quoted(float(values[at]))} is a float, and not an exact integer"
            raise table.error(batch.lines[at], column, why)
        cells = pa.array(np.where(exact, values, 0).astype(np.int64), mask=~exact)
    try:
        cells = cells.cast(pa.string())
    except pa.ArrowException:
        why = f"it holds {cells.type}, not integers or text"
        raise table.error(batch.lines[0], column, why) from None
    return cells.fill_null("") if cells.null_count else cells


def as_integers(cells: Cells) -> Cells:
    """Spell as 7 what pandas, NumPy and R write as 7.0 or 7e+00, up to 15 digits."""
    scientific = pc.match_substring_regex(cells, _SCIENTIFIC)
    if pc.any(scientific).as_py():
        values = pc.if_else(scientific, cells, "0.5").cast(pa.float64()).to_numpy()
        whole = (values % 1 == 0) & (abs(values) < 1e15)
        cells = pc.if_else(
            whole, pa.array((values * whole).astype(np.int64)).cast(cells.type), cells
        )
    return pc.replace_substring_regex(cells, _POINTED, r"\1")


def are_integers(cells: Cells) -> np.ndarray:
    """For each, whether it is the plain spelling of a signed 64-bit integer."""
    plain = np.array(pc.match_substring_regex(cells, _INTEGER))
    long = np.flatnonzero(plain & (pc.binary_length(cells).to_numpy() > 18))
    plain[long] = [-(2**63) <= int(each) < 2**63 for each in cells.take(long).to_pylist()]
    return plain
