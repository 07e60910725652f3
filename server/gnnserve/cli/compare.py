"""This module defines `gnnserve compare`, which shows how two served models' answers differ."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from gnnserve.cli.connection import Connection, OutputName, with_connection
from gnnserve.cli.values import as_text, finite
from gnnserve_client import Client, Comparison


@with_connection
def compare(
    connection: Connection,
    model: Annotated[str, typer.Argument(help="One model's name, such as default.")],
    other: Annotated[str, typer.Argument(help="The other model's name.")],
    node_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Compare only the nodes of this type.")
    ] = None,
    output: OutputName = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many nodes to show.")] = 10,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the answer.")] = 600,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Evaluate two models on every node, and show what would change between them."""
    with Client(**connection.client_options()) as client:
        comparison = client.compare(
            model, other, node_type, output=output, top=top, timeout=timeout
        )
    if as_json:
        print(json.dumps(_as_json(comparison)))
    else:
        _show(comparison, model, other)


def _show(comparison: Comparison, model: str, other: str) -> None:
    count = comparison.num_nodes
    print(f"Compared {count:,} nodes at graph version {comparison.graph_version:,}.")
    if (changed := comparison.labels_changed) is not None:
        print(f"Labels that change: {changed:,} ({changed / count:.1%}).")
    if comparison.max_difference is not None:
        print(f"The largest difference is {comparison.max_difference:.4g}.")
    if not comparison.moved:
        return
    has_types = any(move.node_type != "node" for move in comparison.moved)
    columns = {
        "type": [move.node_type for move in comparison.moved] if has_types else None,
        "id": comparison.ids,
        "difference": [f"{move.difference:.4g}" for move in comparison.moved],
    }
    headings = [heading for heading, cells in columns.items() if cells]
    rows = [list(row) for row in zip(*filter(None, columns.values()), strict=True)]
    if changed is not None:
        headings += [model, other]
        for row, move in zip(rows, comparison.moved, strict=True):
            row += [move.label, move.other_label]
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(as_text(str(cell)) for cell in row))
    Console().print("\nThese nodes moved most:", table)


def _as_json(comparison: Comparison) -> dict[str, Any]:
    largest = comparison.max_difference
    return {
        "num_nodes": comparison.num_nodes,
        "labels_changed": comparison.labels_changed,
        "max_difference": None if largest is None else finite(largest),
        "moved": [vars(it) | {"difference": finite(it.difference)} for it in comparison.moved],
        "graph_version": comparison.graph_version,
        "model_version": comparison.model_version,
        "other_model_version": comparison.other_model_version,
    }
