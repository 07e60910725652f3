"""This module refuses a table of edges that holds a matrix, or lists of neighbours."""

import re
from collections.abc import Sequence

from gnnserve.datasets.end_check import give_ends
from gnnserve.datasets.tables.formats import NEIGHBOUR_LISTS
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.table import Table
from gnnserve.errors import DataError

# A smaller table of edges may be square and symmetric by chance.
_MIN_CONVINCING_SIZE = 5


def refuse_other_shapes(table: Table, columns: Sequence[Column]) -> None:
    """Raise DataError if the first rows of `columns` look like a matrix of a graph."""
    labelled = columns[1:]  # A matrix may have the nodes' names in its first column.
    has_names = any(column.name and not column.name.isdecimal() for column in columns)
    if _is_adjacency_matrix(columns) or _is_adjacency_matrix(labelled):
        shape = (
            "an adjacency matrix. Save its numbers with scipy.sparse.save_npz(path,"
            " scipy.sparse.coo_array(matrix)), and give that file"
        )
    elif len(columns[0].sample) == 2 and len(columns) >= 4 and not has_names:
        shape = "an edge_index, with an edge in each column. Transpose it before you save it"
    else:
        return
    raise DataError(
        f"{table.path} looks like {shape}. If each row is an edge, give"
        f" {give_ends(table, columns[0], columns[1])}"
    )


def refuse_lists_of_targets(table: Table, source: Column, target: Column) -> None:
    """Raise DataError if a row looks like `1,"[2, 3]"` or `1: 2`, and so lists neighbours."""
    sources = set(source.sample)
    split_cells = [re.split(r"['\"]?[,;] *['\"]?", cell.strip("[]'\"")) for cell in target.sample]
    items = [item for cell in split_cells if len(cell) > 1 for item in cell]
    are_numbers = all(map(str.isdecimal, [*sources, *items]))
    are_ids = are_numbers or 2 * sum(item in sources for item in items) > len(items)
    has_lists = are_ids and len(items) > len(target.sample) / 2
    has_colons = sources and all(re.fullmatch(r"\w+:", cell) for cell in sources)
    if has_lists or has_colons:
        raise DataError(
            f"{table.path}, column {target}: these cells look like lists of ids. {NEIGHBOUR_LISTS}."
            f" If each cell is one id, give {give_ends(table, source, target)}"
        )


def _is_adjacency_matrix(columns: Sequence[Column]) -> bool:
    if len(columns) < 3 or any(column.holds in ("text", "lists") for column in columns):
        return False
    rows = list(zip(*(column.sample for column in columns), strict=False))
    # Read as edges, most rows of a sparse matrix would be a loop from node 0 to node 0.
    loops = sum(_is_zero(row[0]) and _is_zero(row[1]) for row in rows)
    if min(len(columns), len(rows)) > 3 and 2 * loops > len(rows):
        return True

    # The sample of a large matrix has only its first rows, so the square at the top left is judged.
    size = len(rows)
    if size != len(columns) and not 2 * _MIN_CONVINCING_SIZE <= size < len(columns):
        return False
    square = [row[:size] for row in rows]
    has_no_loops = all(_is_zero(square[index][index]) for index in range(size))
    is_binary = all(_is_zero(cell) or cell in ("1", "1.0") for row in square for cell in row)
    is_symmetric = square == list(zip(*square, strict=True))
    is_weighted = size == len(columns) and all(column.has_fractions for column in columns[:2])
    is_convincing = size >= _MIN_CONVINCING_SIZE and (is_symmetric or is_weighted)
    return has_no_loops or is_binary or is_convincing


def _is_zero(cell: str) -> bool:
    """Return whether a cell is empty, or a spelling of zero such as 0.0 or 0.000e+00."""
    return not cell.strip("0.,e+")
