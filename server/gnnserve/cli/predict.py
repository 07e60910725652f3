"""`gnnserve predict`."""

import json
import math
import re
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gnnserve.config import ADDRESS_VARIABLE
from gnnserve_client import Client, InvalidRequestError, Prediction

_OUTPUTS_SHOWN = 6


def predict(
    ids: Annotated[list[str], typer.Argument(help="The nodes' ids.", metavar="ID...")],
    address: Annotated[
        str, typer.Option(envvar=ADDRESS_VARIABLE, help="The server.")
    ] = "127.0.0.1:50051",
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the answer.")] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every output.")] = False,
) -> None:
    """Ask a running server about some nodes."""
    with Client(address, timeout=timeout) as client:
        [nodes] = client.describe().node_types.values()
        prediction = client.predict(ids if nodes.id_kind == "text" else map(_integer, ids))
    if as_json:
        print(json.dumps(_as_json(prediction, bool(nodes.output.classes))))
    else:
        show(prediction, bool(nodes.output.classes))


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
        table.add_row(*(Text(cell if cell.isprintable() else repr(cell)) for cell in cells))
    Console().print(table)


def _integer(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,30}", text):
        raise InvalidRequestError(f"this graph has integer ids, and {text!r} is not one")
    return int(text)


def _as_json(prediction: Prediction, with_labels: bool) -> dict[str, Any]:
    def finite(value: Any) -> Any:  # JSON has no NaN
        if isinstance(value, list):
            return list(map(finite, value))
        return value if math.isfinite(value) else None

    return {
        "ids": prediction.ids,
        "outputs": finite(prediction.outputs.tolist()),
        **({"labels": prediction.labels} if with_labels else {}),
        "graph_version": prediction.graph_version,
        "model_version": prediction.model_version,
        "timing": vars(prediction.timing),
    }
