"""Which two columns of a table of edges hold their ends."""

import re
from collections.abc import Sequence

from gnnserve.datasets.graph_options import EdgeOptions
from gnnserve.datasets.tables.headings import Column, listed, plain_name
from gnnserve.datasets.tables.id_columns import with_role
from gnnserve.datasets.tables.table import Table
from gnnserve.errors import DataError

ROLES = "source", "target"

_ATTRIBUTE = re.compile(
    r"w|.*(weight|rating|count|score|value|amount|dist(ance)?|length|cost|sign|stars)s?"
    r"|.*(time(stamp)?|date|year|since|label|type|kind|relation)|(f|feat(ure)?)_?\d+"
)


def end_columns(
    table: Table, options: EdgeOptions, others: Sequence[Column], node_types: Sequence[str]
) -> list[Column]:
    """As the options say, or the headings, or else the first two if no other could be an end."""
    chosen = {role: table.select_one(role, getattr(options, role)) for role in ROLES}
    free = [each for each in table.plain_columns() if each not in (*others, *chosen.values())]
    named = {
        role: with_role(free, role) or _named_for(free, node_type, node_types)
        for role, node_type in zip(ROLES, node_types, strict=True)
        if not chosen[role]
    }
    if not all(named.values()):  # a lone "source" far to the right is something else
        named = {role: [c for c in found if c in free[:2]] for role, found in named.items()}
    for role, found in named.items():
        if len(found) > 1:
            raise DataError(
                f"{table.path} has several columns that could be the {role}: {listed(found)}."
                f" Give {table.say(role, 'COLUMN')}"
            )
        chosen[role] = next(iter(found), None)

    wanted = list(chosen.values()).count(None)
    spare = [each for each in free if each not in chosen.values()]
    source, target = (column or (spare.pop(0) if spare else None) for column in chosen.values())
    if not source or not target or source == target:
        raise _unclear(table, "needs one column of sources and another of targets")
    if wanted and any(each.name and _may_be_an_end(each) for each in spare):
        raise _unclear(table, "does not say which columns hold the ends")
    if wanted == 2 and len(spare) > 1 and len(source.sample) == 2 and not source.heading:
        raise _unclear(table, "may hold an edge in each column, where a row is needed for each")
    return [source, target]


def _named_for(columns: Sequence[Column], node_type: str, both: Sequence[str]) -> list[Column]:
    names = {plain_name(node_type) + suffix for suffix in ("", "id", "_id", " id")}
    return [each for each in columns if each.name in names] if both[0] != both[1] else []


def _may_be_an_end(column: Column) -> bool:
    plain = column.holds != "lists" and not column.has_fractions and not column.name.isdecimal()
    return plain and not _ATTRIBUTE.fullmatch(column.name)


def _unclear(table: Table, fault: str) -> DataError:
    say = table.say
    return DataError(
        f"{table.path} {fault}. It was read as {table.form()}, with the columns"
        f" {listed(table.columns)}. Give {say('source', 'COLUMN')} and {say('target', 'COLUMN')},"
        f" or {say('delimiter', 'CHAR')}"
    )
