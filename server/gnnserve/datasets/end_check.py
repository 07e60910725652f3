"""This module checks against the cells that the default columns are the ends of the edges.

The ends of a graph's edges draw on one set of ids, so their columns share many values. The default
pair of columns is compared in this respect with every other pair that could hold ids. The check
refuses if another pair is clearly better, and warns if another pair does about as well.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import pyarrow as pa

from gnnserve.datasets.graph_options import EdgeOptions
from gnnserve.datasets.nodes import Nodes
from gnnserve.datasets.tables.cells import is_numeric
from gnnserve.datasets.tables.doubts import warn
from gnnserve.datasets.tables.formats import NEIGHBOUR_LISTS
from gnnserve.datasets.tables.headings import Column, are_alike, are_source_and_target
from gnnserve.datasets.tables.table import Batch, Table
from gnnserve.errors import DataError

_MAX_SPARE_COLUMNS = 10
_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4})([ T].*)?")


class Ends(NamedTuple):
    """`Ends` names the columns of the sources and the targets, and of a triple's relation."""

    source: Column
    target: Column
    relation: Column | None = None


@dataclass(eq=False)
class _Values:
    """`_Values` holds a column's cells in the first few thousand rows."""

    column: Column
    cells: list[str]
    distinct: set[str]
    may_be_ids: bool

    @property
    def never_repeats(self) -> bool:
        return len(self.distinct) == len(self.cells)

    @property
    def ascends(self) -> bool:
        """Return whether the cells are whole numbers that never fall, as times in a log are."""
        numbers = [(len(cell), cell) for cell in self.cells if cell.isdecimal()]
        return len(numbers) == len(self.cells) and numbers == sorted(numbers)


Pair = tuple[_Values, _Values]


def check_default(
    table: Table,
    default: Ends,
    certain: Sequence[Column],
    spare: Sequence[Column],
    nodes: tuple[Nodes, Nodes],
    options: EdgeOptions,
) -> Ends:
    """Return `default` unless the table holds triples, and warn if the cells leave doubt.

    `certain` holds an end that an option or a heading has settled, if there is one. `spare` holds
    the columns that have no use yet.

    Raises:
        DataError: The cells contradict the default.
    """
    rival_columns = [column for column in spare if column.holds != "lists"][:_MAX_SPARE_COLUMNS]
    columns = [default.source, default.target, *rival_columns]
    batch = table.first_rows(columns)
    if not batch.lines or not rival_columns:
        return default
    has_every_id = all(each.index.listed for each in nodes) and options.unknown_endpoints == "fail"
    values = [_values(batch, column, nodes if has_every_id else ()) for column in columns]
    ours = values[0], values[1]

    # Ends of two node types share no ids, so shared values prove nothing about them.
    is_one_type = nodes[0] is nodes[1]
    if is_one_type and not certain:
        if len(spare) == 1 and options.edge_type_column is None and _are_triples(*values):
            return Ends(default.source, spare[0], default.target)
        if _are_neighbour_lists(values):
            raise DataError(
                f"{table.path} has ids in every column. {NEIGHBOUR_LISTS}. If each row is one edge,"
                f" give {give_ends(table)}"
            )

    candidates = [each for each in values if each.may_be_ids]
    rivals = [
        pair
        for pair in combinations(candidates, 2)
        if pair != ours and {each.column for each in pair}.issuperset(certain)
    ]
    rivals.sort(key=_overlap, reverse=True)
    for rival in rivals:
        if _contradicts(rival, ours, is_one_type):
            raise DataError(f"{table.path} does not say which {_either(table, ours, rival)}")
    if rivals and (not is_one_type or _does_as_well(rivals[0], ours)):
        warn(
            f"{table.path} leaves doubt which {_either(table, ours, rivals[0])}, as they were read"
        )
    return default


def give_ends(table: Table, source: Column | None = None, target: Column | None = None) -> str:
    """Spell the two options that name the ends."""
    options = [
        table.say(role, column.selector if column else "COLUMN")
        for role, column in (("source", source), ("target", target))
    ]
    return " and ".join(options)


def _values(batch: Batch, column: Column, listed_nodes: Sequence[Nodes]) -> _Values:
    """Collect a column's cells, and judge whether they could be ids.

    `listed_nodes` is empty unless every id is known.
    """
    try:
        cells = batch.cells[column.position].cast(pa.string()).fill_null("").to_pylist()
    except pa.ArrowException:
        return _Values(column, [], set(), may_be_ids=False)
    filled = [cell for cell in cells if cell]
    if not filled:
        may_be_ids = False
    elif listed_nodes:
        may_be_ids = any(each.index.share_known(filled) > 0.5 for each in listed_nodes)
    else:
        may_be_ids = not column.has_fractions and not _DATE.fullmatch(filled[0])
    return _Values(column, cells, set(filled), may_be_ids)


def _overlap(pair: Pair) -> float:
    """Return the share of the pair's distinct values that both of its columns have."""
    first, second = pair
    return len(first.distinct & second.distinct) / max(len(first.distinct | second.distinct), 1)


def _share_words(first: _Values, second: _Values) -> bool:
    return not all(map(is_numeric, first.distinct & second.distinct))


def _share_ids(first: _Values, second: _Values) -> bool:
    """Return whether two columns share more values than chance explains.

    Columns of small numbers, such as items and ratings, share some by chance. They then also agree
    within some rows, whereas few edges are loops.
    """
    overlap = _overlap((first, second))
    if _share_words(first, second):
        return overlap >= 0.1
    loops = sum(ours == theirs for ours, theirs in zip(first.cells, second.cells, strict=True))
    shared = len(first.distinct & second.distinct)
    needed = 0.5 if len(first.cells) >= 20 else 0.65  # Chance explains more in a few rows.
    return overlap >= needed and shared >= 3 and loops <= len(first.cells) / 20


def _are_triples(head: _Values, relation: _Values, tail: _Values) -> bool:
    """Return whether a column of a few words stands between two columns that share ids."""
    has_letters = all(any(map(str.isalpha, cell)) for cell in relation.distinct)
    are_words = relation.column.holds == "text" and has_letters
    are_words = are_words and not relation.distinct & head.distinct
    are_few = len(relation.distinct) <= len(tail.distinct)
    return are_words and are_few and (_share_words(head, tail) or _share_ids(head, tail))


def _are_neighbour_lists(values: Sequence[_Values]) -> bool:
    """Return whether each node has one row, in which every other cell is another node."""
    node, *neighbours = values
    if not node.never_repeats or len(node.cells) < 5:
        return False
    if node.column.heading and len(neighbours) == 2:  # This is more often a target and a weight.
        return False
    return all(_share_ids(node, each) for each in neighbours)


def _does_as_well(rival: Pair, default: Pair) -> bool:
    first, _ = default
    # A column of row numbers shares some values with any column of small ids.
    may_be_a_key = first.never_repeats and not _share_ids(*default)
    return may_be_a_key or 2 * _overlap(rival) >= _overlap(default)


def _contradicts(rival: Pair, default: Pair, is_one_type: bool) -> bool:
    """Return whether the table speaks for `rival` as the ends, and against `default`."""
    if not all(each.may_be_ids for each in default):
        return _overlap(default) == 0
    first, second = default
    if rival[0] is second and are_alike(second.column, rival[1].column):
        return not (is_one_type and _share_ids(*default))
    are_paired = are_source_and_target(rival[0].column, rival[1].column)
    if not is_one_type or not (are_paired or _share_ids(*rival)):
        return False
    if _overlap(rival) < 2 * _overlap(default):
        return False

    # The default column that the rival leaves out must also behave as something other than ids.
    left_out = [each for each in default if each not in rival]
    if len(left_out) == 2:
        return first.never_repeats
    [added] = (each for each in rival if each not in default)
    is_category = len(left_out[0].distinct) < len(added.distinct)
    is_key_or_time = left_out == [first] and (first.never_repeats or first.ascends)
    return is_category or is_key_or_time


def _either(table: Table, default: Pair, rival: Pair) -> str:
    source, target = (each.column for each in rival)
    if are_source_and_target(target, source):
        source, target = target, source
    return (
        f"columns hold the ends. If they are {source} and {target}, which look like ids, give"
        f" {give_ends(table, source, target)}. Or give"
        f" {give_ends(table, default[0].column, default[1].column)}"
    )
