"""This module reads cells that hold lists of numbers, and tells them from decimal commas."""

import re
from dataclasses import replace
from typing import Any

import pyarrow.compute as pc

from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.doubts import warn
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.table import Cells, Table
from gnnserve.errors import DataError

_ONE_OR_TWO = re.compile(r"-?(0|[1-9][0-9]*)(,(0|[1-9][0-9]*))?")


def mark_lists(table: Table) -> None:
    """Mark the columns that the option `lists` names as columns of lists."""
    for column in table.select("lists", table.options.lists or ()):
        table.columns[column.position] = replace(column, holds="lists")


def check_not_pairs(table: Table, column: Column) -> None:
    """Check a column of cells such as 1,5 before they are read as numbers with a decimal comma.

    Each such cell could also be a list of two integers. A file that is separated by semicolons
    leaves no doubt, because that is how files with decimal commas are written.

    Raises:
        DataError: The cells have only zeros and ones, as one-hot features do.
    """
    cells = set(filter(None, column.sample))
    is_settled = table.options.decimal or table.delimiter == ";"
    pairs = [cell for cell in cells if "," in cell]
    if is_settled or not pairs or not all(map(_ONE_OR_TWO.fullmatch, cells)):
        return
    as_lists = table.say("lists", column.selector)
    either = (
        f"{table.path}, column {column}: {quoted(max(pairs))} could be a number with a decimal"
        f" comma, or a list of two. Give {table.say('decimal', ',')} or {as_lists}"
    )
    if cells <= {"0,0", "0,1", "1,0", "1,1"} and len(cells) > 1 and cells != {"0,0", "1,0"}:
        raise DataError(either)
    warn(f"{either}. It was read as a number")


def split_lists(cells: Cells) -> Any:
    """Split text cells into lists of strings.

    Neptune and Neo4j write a list as 1;2;3, pandas as [1, 2, 3] or [1 2 3], and DGL as 1,2,3.
    """
    bare = pc.utf8_trim(cells, "[] \n")
    null_if_empty = pc.if_else(pc.equal(bare, ""), None, bare)
    return pc.split_pattern_regex(null_if_empty, r"\s*[,;]\s*|\s+")
