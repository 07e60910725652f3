"""This module treats the id spaces of Neo4j's headings, such as `:END_ID(Dish)`, as node types."""

from collections.abc import Sequence

from gnnserve.datasets.graph_options import EdgeOptions
from gnnserve.datasets.nodes import Nodes
from gnnserve.datasets.tables.doubts import warn
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.id_columns import with_role
from gnnserve.datasets.tables.table import Table
from gnnserve.errors import DataError


def distinct_id_spaces(table: Table, options: EdgeOptions) -> tuple[str, str] | None:
    """Return the id spaces of a table's sources and targets, if it names two different ones."""
    spaces = []
    for role, selector in (("source", options.source), ("target", options.target)):
        found = table.select(role, [selector]) if selector else with_role(table.columns, role)
        spaces.append(found[0].id_space if len(found) == 1 else "")
    source, target = spaces
    return (source, target) if source and target and source != target else None


def check_id_spaces(table: Table, columns: Sequence[Column], ends: Sequence[Nodes]) -> None:
    """Check that the ids of each end are looked up among the nodes of their own id space.

    Raises:
        DataError: An end is in another id space than the nodes that it is looked up among.
    """
    advice = (
        "Each id space is a node type. List the node types and their tables in a TOML file, and"
        f" give that as {table.say('graph')}"
    )
    for column, nodes in zip(columns, ends, strict=True):
        if not nodes.index.listed:
            nodes.id_space = nodes.id_space or column.id_space
        if nodes.id_space and column.id_space not in ("", nodes.id_space):
            raise DataError(
                f"{table.path}, column {column}: these ids would be looked up among those of"
                f" {nodes.id_space!r}. {advice}"
            )
    source_nodes, target_nodes = ends
    is_one_type = source_nodes is target_nodes and not source_nodes.options.node_type_column
    spaces = [column.id_space for column in columns]
    if is_one_type and all(spaces) and spaces[0] != spaces[1]:
        warn(f"{table.path}: {spaces[0]!r} and {spaces[1]!r} were read as one type. {advice}")
