"""`gnnserve predict`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from gnnserve.cli.connection import Connection, NodeType, with_connection
from gnnserve.cli.values import as_text, finite, typed_ids
from gnnserve.errors import ConfigError
from gnnserve.progress import step
from gnnserve_client import Client, Prediction

_OUTPUTS_SHOWN = 6


@with_connection
def predict(
    connection: Connection,
    ids: Annotated[
        list[str] | None, typer.Argument(help="The nodes' ids.", metavar="[ID]...")
    ] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Ask about every node. Needs --output.")
    ] = False,
    node_type: NodeType = None,
    output: Annotated[Path | None, typer.Option(help="Write to a .parquet or .csv file.")] = None,
    timeout: Annotated[
        float, typer.Option(help="Seconds to wait for the answer, or for each page of --all.")
    ] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every output.")] = False,
) -> None:
    """Ask a running server about some nodes."""
    if every == bool(ids):
        raise ConfigError("give either some ids or --all")
    if every and not output:
        raise ConfigError("--all needs --output FILE")
    if output and as_json:
        raise ConfigError("--output cannot go with --json")
    with Client(**connection.client_options(), timeout=timeout) as client:
        client.predict([], node_type)  # which explains a type that is wrong, or is needed
        types = client.describe().node_types
        nodes = types[node_type] if node_type else next(t for t in types.values() if t.output)
        with_labels = bool(nodes.output and nodes.output.classes)
        if ids:
            prediction = client.predict(typed_ids(ids, nodes.id_kind), node_type)
        if output:
            from gnnserve.cli.export import export  # pyarrow is slow to import

            with step("Exporting", len(ids) if ids else nodes.num_nodes) as advance:
                written = export(
                    [prediction] if ids else client.predict_all(node_type),
                    output,
                    with_labels,
                    advance,
                )
            print(written)
        elif as_json:
            print(json.dumps(_as_json(prediction, with_labels)))
        else:
            show(prediction, with_labels)


def show(prediction: Prediction, with_labels: bool) -> None:
    headings = ["id", *["label", "probability"] * with_labels, "outputs"]
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    best = prediction.top_k(1) if with_labels else []
    for at, node in enumerate(prediction.ids):
        row = prediction.outputs[at].ravel()
        outputs = " ".join(f"{value:7.3f}" for value in row[:_OUTPUTS_SHOWN])
        cells = [str(node), outputs + " ..." * (len(row) > _OUTPUTS_SHOWN)]
        if with_labels:
            label = prediction.labels[at]
            cells[1:1] = (
                ", ".join(label) if isinstance(label, list) else label,
                f"{best[at][0][1]:.3f}",
            )
        table.add_row(*map(as_text, cells))
    Console().print(table)


def _as_json(prediction: Prediction, with_labels: bool) -> dict[str, Any]:
    return {
        "ids": prediction.ids,
        "outputs": finite(prediction.outputs.tolist()),
        **({"labels": prediction.labels} if with_labels else {}),
        "graph_version": prediction.graph_version,
        "model_version": prediction.model_version,
        "timing": vars(prediction.timing),
    }
