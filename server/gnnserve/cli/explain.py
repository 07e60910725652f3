"""This module defines `gnnserve explain`, which asks a running server why it gave an answer."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from gnnserve.cli.connection import (
    Connection,
    EdgeType,
    Model,
    NodeType,
    OutputName,
    with_connection,
)
from gnnserve.cli.served_types import find_link_type, find_node_type
from gnnserve.cli.values import PairAttributes, as_text, finite, rows_for, typed_ids
from gnnserve_client import Client, Explanation


@with_connection
def explain(
    connection: Connection,
    id: Annotated[str, typer.Argument(help="The id of the node, or of a link's source.")],
    node_type: NodeType = None,
    target: Annotated[
        str | None, typer.Option(metavar="ID", help="Explain the link to this node.")
    ] = None,
    edge_type: EdgeType = None,
    model: Model = None,
    output_name: OutputName = None,
    attributes: PairAttributes = None,
    column: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The output. Default: the largest.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many of each to show.")] = 10,
    undirected: Annotated[
        bool, typer.Option("--undirected", help="Remove each edge's way back with it.")
    ] = False,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the answer.")] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the edges and features that matter most to an answer, and the answer without each."""
    if edge_type and target is None:
        raise typer.BadParameter("--edge-type is for a link, so it needs --target")
    if attributes and target is None:
        raise typer.BadParameter("--attributes is for a link, so it needs --target")
    if (node_type or output_name) and target is not None:
        raise typer.BadParameter("a link takes --edge-type, and not --node-type or --output-name")
    with Client(**connection.client_options(writes=True), timeout=timeout) as client:
        description = client.describe(model=model)
        node_types = description.node_types
        options: dict[str, Any] = {
            "column": column,
            "top": top,
            "undirected": undirected,
            "model": model,
        }
        if target is None:
            nodes = find_node_type(client, description, node_type, output_name)
            [node_id] = typed_ids([id], nodes.id_kind)
            explanation = client.explain(node_id, node_type, output=output_name, **options)
            subject = f"{id}: the output {_name_of_column(explanation.column, nodes)}"
        else:
            link_type = find_link_type(client, description, edge_type)
            [source_id] = typed_ids([id], node_types[link_type[0]].id_kind)
            [target_id] = typed_ids([target], node_types[link_type[2]].id_kind)
            options["attributes"] = rows_for(attributes, 1)
            explanation = client.explain_link(source_id, target_id, link_type, **options)
            subject = f"{id} to {target}: the score"
    if as_json:
        print(json.dumps(_as_json(explanation)))
    else:
        _show(subject, explanation, has_types=len(node_types) > 1)


def _name_of_column(column: int, nodes: Any) -> str:
    classes = nodes.output.classes
    if not classes:
        return f"in column {column}"
    # A single yes-or-no output may have two names, and is the score of the second.
    return f"for {classes[column] if nodes.output.shape == (len(classes),) else classes[-1]}"


def _show(subject: str, explanation: Explanation, *, has_types: bool) -> None:
    output = explanation.output
    version = explanation.graph_version
    Console().print(as_text(f"{subject} is {output:.4g}, at graph version {version:,}"))

    def effect(without: float) -> list[str]:
        return [f"{without:.4g}", f"{without - output:+.4g}"]

    rows = []
    for edge in explanation.edges:
        relation = edge.edge_type[1]
        shown_relation = relation if has_types or relation != "to" else None
        rows.append([edge.source, shown_relation, edge.target, edge.key, *effect(edge.without)])
    headings = "source", "relation", "target", "key", "without", "change"
    _show_table("edges", headings, rows, explanation.tried_every_edge)

    rows = []
    for feature in explanation.features:
        name = feature.name or f"{feature.attribute}[{feature.column}]"
        node = [feature.node_type if has_types else None, feature.id]
        values = [f"{feature.value:.4g}", f"{feature.mean:.4g}"]
        rows.append([*node, name, *values, *effect(feature.without)])
    _show_table(
        "feature values",
        ("type", "node", "feature", "value", "mean", "at the mean", "change"),
        rows,
        explanation.tried_every_feature,
    )


def _show_table(noun: str, headings: Sequence[str], rows: list[list[Any]], is_all: bool) -> None:
    """Print a table, without the columns in which every cell is None."""
    console = Console()
    if not rows:
        console.print(f"\nNo {noun} were tried.")
        return
    console.print(f"\nThe strongest of {'all' if is_all else 'the likeliest'} {noun}:")
    used = [place for place in range(len(headings)) if any(row[place] is not None for row in rows)]
    table = Table(box=None, pad_edge=False)
    for place in used:
        table.add_column(headings[place], overflow="fold")
    for row in rows:
        table.add_row(*(as_text("" if row[place] is None else str(row[place])) for place in used))
    console.print(table)


def _as_json(explanation: Explanation) -> dict[str, Any]:
    def fields(effect: Any) -> dict[str, Any]:
        found = vars(effect).items()
        return {name: finite(value) if isinstance(value, float) else value for name, value in found}

    edges = []
    for edge in explanation.edges:
        attributes = {name: finite(row.tolist()) for name, row in edge.attributes.items()}
        edges.append(fields(edge) | {"attributes": attributes})
    return {
        "column": explanation.column,
        "output": finite(explanation.output),
        "edges": edges,
        "features": list(map(fields, explanation.features)),
        "tried_every_edge": explanation.tried_every_edge,
        "tried_every_feature": explanation.tried_every_feature,
        "graph_version": explanation.graph_version,
        "model_version": explanation.model_version,
    }
