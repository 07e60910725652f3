"""This module defines `gnnserve update`, which adds a table's nodes or edges to a served graph."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gnnserve.cli.connection import Connection, with_connection
from gnnserve.cli.flags import expand, flags_for
from gnnserve.datasets.graph_options import EdgeOptions, NodeOptions
from gnnserve.datasets.tables.options import TableOptions
from gnnserve.errors import ConfigError
from gnnserve.settings import settings_of
from gnnserve_client import Client

_NODE_FLAGS = ("id", "features", "node_attributes", "ignore", "feature_matrix", "repeated_ids")
_EDGE_FLAGS = ("source", "target", "weight", "edge_features", "edge_attributes", "edge_key")
_FLAGS = [
    *flags_for({name: settings_of(NodeOptions)[name] for name in _NODE_FLAGS}, "Nodes"),
    *flags_for({name: settings_of(EdgeOptions)[name] for name in _EDGE_FLAGS}, "Edges"),
    *flags_for(settings_of(TableOptions), "Both tables"),
]


def _option(help: str, metavar: str | None, panel: str) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


@with_connection
@expand("tables", dict, _FLAGS)
def update(
    connection: Connection,
    tables: dict[str, Any],
    nodes: Annotated[Path | None, _option("A table of nodes to add.", "FILE", "Nodes")] = None,
    node_type: Annotated[str | None, _option("Their type, if several.", "TYPE", "Nodes")] = None,
    existing: Annotated[
        str, _option("For a node that exists: fail, skip or replace.", "NAME", "Nodes")
    ] = "fail",
    edges: Annotated[Path | None, _option("A table of edges to add.", "FILE", "Edges")] = None,
    edge_type: Annotated[
        str | None,
        _option("Their type. The relation alone may be enough.", "SOURCE,RELATION,TARGET", "Edges"),
    ] = None,
    undirected: Annotated[
        bool | None, _option("Whether to add each edge's way back too.", None, "Edges")
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Apply rows even if they were applied in the last day.")
    ] = False,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each batch of rows.")] = 60,
) -> None:
    """Add a table of nodes, or of edges, to a running server's graph. It is read as by pack."""
    if not nodes and not edges:
        raise ConfigError("give --nodes FILE, --edges FILE, or both")
    if existing not in ("fail", "skip", "replace"):
        raise ConfigError(f"--existing is {existing!r}, but must be fail, skip or replace")

    # This import is deferred, because torch and pyarrow are slow to load.
    from gnnserve.cli.table_updates import read_edges, read_nodes, send

    given = {name: value for name, value in tables.items() if value is not None}
    with Client(**connection.client_options(writes=True), timeout=timeout) as client:
        description = client.describe()
        # Both tables are read before anything is sent, so a fault in either changes nothing.
        additions = []
        if nodes:
            additions.append(read_nodes(nodes, given, description, node_type, existing))
        if edges:
            additions.append(read_edges(edges, given, description, edge_type, undirected))
        for addition in additions:
            print(send(client, addition, description.limits, again=again))
