"""This module finds a table's column of ids, and reads the ids as they are spelled."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column, listed
from gnnserve.datasets.tables.table import Batch, Cells, Table
from gnnserve.errors import DataError

# This pattern matches only an integer's *plain* spelling, which has no plus sign and no leading
# zeros. For example, it matches 7, but neither +7 nor 007.
_INTEGER = r"^(?:0|-?[1-9][0-9]{0,18})$"
_INTEGER_WITH_POINT = r"^(0|-?[1-9][0-9]{0,14})\.0+$"
_SCIENTIFIC = r"^-?[0-9](\.[0-9]+)?[eE]\+[0-9]{2}$"


def id_column(table: Table, option: str, taken: Collection[Column] = ()) -> Column:
    """Return the column whose heading says that it holds ids, or otherwise the first column.

    Columns of lists, and the columns in `taken`, are not considered.

    Raises:
        DataError: The choice is unclear. The message tells the user to give `option`.
    """
    free = [column for column in table.columns if column not in taken and column.holds != "lists"]
    candidates = with_role(free, "id") or _candidates_without_role(free)
    if len(candidates) != 1:
        raise DataError(
            f"which column of {table.path} holds the ids is unclear:"
            f" {listed(candidates or table.columns)}. Give {table.say(option, 'COLUMN')}"
        )
    return candidates[0]


def _candidates_without_role(columns: list[Column]) -> list[Column]:
    """Return the columns that may hold the ids, when no heading clearly says which one does.

    The first column is always a candidate. Unless its name ends in "id", so is any later column
    with a name such as "user_id".
    """
    if not columns or columns[0].name.endswith("id"):
        return columns[:1]
    first, *others = columns
    candidates = [first]
    candidates += [column for column in others if column.name.endswith(("_id", " id"))]

    # If the first column is an index that pandas wrote, the ids may be in the second.
    is_unnamed = not first.name and any(column.heading for column in columns)
    if is_unnamed and first.holds == "numbers" and others:
        second = others[0]
        if second not in candidates and _may_be_ids(second):
            candidates.append(second)
    return candidates


def _may_be_ids(column: Column) -> bool:
    are_distinct = len(set(column.sample)) == len(column.sample)
    return are_distinct and not column.has_fractions and not column.name.isdecimal()


def with_role(columns: Collection[Column], role: str) -> list[Column]:
    """Return the columns whose headings suggest `role`, which is "id", "source" or "target".

    If some headings state the role in a graph database's syntax, such as `~id`, only those columns
    are returned.
    """
    named = [column for column in columns if column.role == role]
    return [column for column in named if column.declared] or named


def id_texts(table: Table, batch: Batch, column: Column) -> Cells:
    """Return a batch's cells in a column of ids as text, with "" in place of a null.

    Raises:
        DataError: The column holds something other than integers or text.
    """
    cells = batch.cells[column.position]
    if pa.types.is_floating(cells.type):
        cells = _floats_as_integers(table, batch, column)
    try:
        cells = cells.cast(pa.string())
    except pa.ArrowException:
        why = f"it holds {cells.type}, not integers or text"
        raise table.error(batch.lines[0], column, why) from None
    return cells.fill_null("") if cells.null_count else cells


def _floats_as_integers(table: Table, batch: Batch, column: Column) -> Cells:
    """Convert a column of floats to int64, with a null for each NaN.

    Raises:
        DataError: A float is not whole, or is so large that it may have been rounded.
    """
    values = batch.cells[column.position].to_numpy(zero_copy_only=False)
    largest_exact = 2 / np.finfo(values.dtype).eps
    exact = (values == np.floor(values)) & (abs(values) <= largest_exact)
    bad_rows = np.flatnonzero(~exact & ~np.isnan(values))
    if len(bad_rows):
        row = bad_rows[0]
        why = f"the id {quoted(float(values[row]))} is a float, and not an exact integer"
        raise table.error(batch.lines[row], column, why)
    return pa.array(np.where(exact, values, 0).astype(np.int64), mask=~exact)


def as_integers(cells: Cells) -> Cells:
    """Rewrite whole numbers that pandas, NumPy or R wrote as floats, so 7.0 and 7e+00 become 7.

    A number of more than 15 digits is left as it is, and so is every other cell.
    """
    scientific = pc.match_substring_regex(cells, _SCIENTIFIC)
    if pc.any(scientific).as_py():
        # The cast needs a number in every cell, so each cell that is not in scientific notation is
        # cast as 0.5. Only whole values are rewritten below, so those cells stay as they are.
        values = pc.if_else(scientific, cells, "0.5").cast(pa.float64()).to_numpy()
        whole = (values % 1 == 0) & (abs(values) < 1e15)
        integers = pa.array(np.where(whole, values, 0).astype(np.int64))
        cells = pc.if_else(whole, integers.cast(cells.type), cells)
    return pc.replace_substring_regex(cells, _INTEGER_WITH_POINT, r"\1")


def are_integers(cells: Cells) -> np.ndarray:
    """Return for each cell whether it is a signed 64-bit integer, spelled like 7, not +7 or 007."""
    plain = np.array(pc.match_substring_regex(cells, _INTEGER))
    may_overflow = np.flatnonzero(plain & (pc.binary_length(cells).to_numpy() > 18))
    long_cells = cells.take(may_overflow).to_pylist()
    plain[may_overflow] = [-(2**63) <= int(cell) < 2**63 for cell in long_cells]
    return plain
