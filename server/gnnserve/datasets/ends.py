"""This module decides which two columns of a table of edges hold the sources and the targets."""

from collections.abc import Sequence
from itertools import permutations

from gnnserve.datasets.end_check import Ends, check_default, give_ends
from gnnserve.datasets.graph_options import EdgeOptions
from gnnserve.datasets.nodes import Nodes
from gnnserve.datasets.other_shapes import refuse_lists_of_targets, refuse_other_shapes
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.doubts import warn
from gnnserve.datasets.tables.formats import NEIGHBOUR_LISTS
from gnnserve.datasets.tables.headings import Column, are_source_and_target, listed, plain_name
from gnnserve.datasets.tables.id_columns import with_role
from gnnserve.datasets.tables.table import Table
from gnnserve.errors import DataError

ROLES = "source", "target"


def find_ends(
    table: Table, options: EdgeOptions, others: Sequence[Column], nodes: tuple[Nodes, Nodes]
) -> Ends:
    """Return the column of sources and the column of targets.

    A column that the option `source` or `target` names is always used. Failing that, a column is
    chosen by its heading, such as "src" or "dst". Failing that too, the first unused column is
    taken, and that default is checked against the cells.

    `others` are the columns that already have another use, such as the weights.

    Raises:
        DataError: The choice is unclear, or the cells contradict the default.
    """
    chosen = {role: table.select_one(role, getattr(options, role)) for role in ROLES}
    taken = [*others, *chosen.values()]
    free = [column for column in table.plain_columns() if column not in taken]
    undecided = [role for role in ROLES if not chosen[role]]
    chosen |= _choose_by_heading(table, undecided, free, [each.name for each in nodes])
    if not any(chosen.values()):
        chosen |= _choose_paired_headings(free)

    certain = list(filter(None, chosen.values()))
    spare = [column for column in free if column not in certain]
    for role in ROLES:
        if not chosen[role] and spare:
            chosen[role] = spare.pop(0)

    source = chosen["source"]
    target = chosen["target"]
    if not source or not target or source == target:
        raise _too_few_columns(table)
    default = Ends(source, target)
    if options.target is None and target.sample and not nodes[1].index.share_known(target.sample):
        refuse_lists_of_targets(table, source, target)
    if len(certain) == 2:
        return default
    if not certain:
        refuse_other_shapes(table, free)
    for key in table.folder_keys:
        if any(column.heading == key for column in free):
            warn(
                f"{table.path} is split into folders by {quoted(key)}, which thus counts as a last"
                f" column. Confirm the ends with {give_ends(table, source, target)}, or name others"
            )
    return check_default(table, default, certain, spare, nodes, options) if spare else default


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


def _choose_paired_headings(free: Sequence[Column]) -> dict[str, Column]:
    """Choose a pair of headings such as "from_account" and "to_account", if the table has one.

    One of the two must be among the first two columns. A pair further to the right, such as
    "from_year" and "to_year", may describe the edges instead.
    """
    for leading in free[:2]:
        for other in free:
            for source, target in permutations([leading, other]):
                if are_source_and_target(source, target):
                    return {"source": source, "target": target}
    return {}


def _too_few_columns(table: Table) -> DataError:
    message = (
        f"{table.path} needs one column of sources and another of targets. It was read as"
        f" {table.form()}, with the columns {listed(table.columns)}. Give {give_ends(table)}, or"
        f" {table.say('delimiter', 'CHAR')}"
    )
    if len(table.columns) == 1 and not table.typed:
        message += f". {NEIGHBOUR_LISTS}"
    return DataError(message)
