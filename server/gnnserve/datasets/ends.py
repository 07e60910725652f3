"""This module decides which two columns of a table of edges hold the sources and the targets."""

import re
from collections.abc import Sequence

from gnnserve.datasets.graph_options import EdgeOptions
from gnnserve.datasets.tables.headings import Column, listed, plain_name
from gnnserve.datasets.tables.id_columns import with_role
from gnnserve.datasets.tables.table import Table
from gnnserve.errors import DataError

ROLES = "source", "target"

# A column with one of these names is assumed to hold an attribute of the edges, such as a weight,
# and not their sources or targets.
_ATTRIBUTE = re.compile(
    r"w|.*(weight|rating|count|score|value|amount|dist(ance)?|length|cost|sign|stars)s?"
    r"|.*(time(stamp)?|date|year|since|label|type|kind|relation)|(f|feat(ure)?)_?\d+"
)


def end_columns(
    table: Table, options: EdgeOptions, others: Sequence[Column], node_types: Sequence[str]
) -> list[Column]:
    """Return the column of sources and the column of targets.

    A column that the option `source` or `target` names is always used. Failing that, a column is
    chosen by its heading, such as "src" or "dst". Failing that too, the first unused column is
    taken, provided that no other named column could hold the sources or the targets.

    `others` are the columns that already have another use, such as the weights.

    Raises:
        DataError: The choice is unclear.
    """
    chosen = {role: table.select_one(role, getattr(options, role)) for role in ROLES}
    taken = [*others, *chosen.values()]
    free = [column for column in table.plain_columns() if column not in taken]
    undecided = [role for role in ROLES if not chosen[role]]
    chosen |= _choose_by_heading(table, undecided, free, node_types)

    guessed = [role for role in ROLES if not chosen[role]]
    spare = [column for column in free if column not in chosen.values()]
    for role in guessed:
        if spare:
            chosen[role] = spare.pop(0)

    source = chosen["source"]
    target = chosen["target"]
    if not source or not target or source == target:
        raise _unclear(table, "needs one column of sources and another of targets")
    if guessed and any(column.name and _may_be_an_end(column) for column in spare):
        raise _unclear(table, "does not say which columns hold the ends")
    # A table with no header, only two rows and four or more unused columns is probably an
    # `edge_index` that was saved as [2, edges]. It is refused, because each edge needs a row.
    if len(guessed) == 2 and len(spare) > 1 and len(source.sample) == 2 and not source.heading:
        raise _unclear(table, "may hold an edge in each column, where a row is needed for each")
    return [source, target]


def _choose_by_heading(
    table: Table, roles: Sequence[str], free: Sequence[Column], node_types: Sequence[str]
) -> dict[str, Column]:
    """Choose columns by their headings, for example "src" for the role "source".

    `roles` lists "source", "target" or both. A role that no heading suits is left out of the
    result.

    Raises:
        DataError: Several headings suit one role.
    """
    candidates = {}
    for role, node_type in zip(ROLES, node_types, strict=True):
        if role in roles:
            candidates[role] = with_role(free, role) or _named_for(free, node_type, node_types)

    # If headings identify only the sources or only the targets, such a heading is trusted only in
    # the first two unused columns. For example, a column "source" further to the right, with no
    # "target" to match it, usually says where the data came from.
    if not all(candidates.values()):
        for role, found in candidates.items():
            candidates[role] = [column for column in found if column in free[:2]]

    for role, found in candidates.items():
        if len(found) > 1:
            raise DataError(
                f"{table.path} has several columns that could be the {role}: {listed(found)}."
                f" Give {table.say(role, 'COLUMN')}"
            )
    return {role: found[0] for role, found in candidates.items() if found}


def _named_for(columns: Sequence[Column], node_type: str, end_types: Sequence[str]) -> list[Column]:
    """Return the columns that are named after `node_type`, such as "user_id" for the type "user".

    If the sources and the targets have the same type, such a name does not say which end a column
    holds, so no column is returned.
    """
    source_type, target_type = end_types
    if source_type == target_type:
        return []
    names = {plain_name(node_type) + suffix for suffix in ("", "id", "_id", " id")}
    return [column for column in columns if column.name in names]


def _may_be_an_end(column: Column) -> bool:
    if column.holds == "lists" or column.has_fractions or column.name.isdecimal():
        return False
    return not _ATTRIBUTE.fullmatch(column.name)


def _unclear(table: Table, fault: str) -> DataError:
    say = table.say
    return DataError(
        f"{table.path} {fault}. It was read as {table.form()}, with the columns"
        f" {listed(table.columns)}. Give {say('source', 'COLUMN')} and {say('target', 'COLUMN')},"
        f" or {say('delimiter', 'CHAR')}"
    )
