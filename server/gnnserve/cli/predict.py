"""This module defines `gnnserve predict`, which asks a running server about some nodes."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from gnnserve.cli.connection import Connection, Model, NodeType, OutputName, with_connection
from gnnserve.cli.flags import expand, flags_for
from gnnserve.cli.served_types import find_node_type
from gnnserve.cli.values import as_text, finite, typed_ids
from gnnserve.datasets.tables.options import TableOptions, Wording
from gnnserve.errors import ConfigError
from gnnserve.logs import log
from gnnserve.progress import phase
from gnnserve.settings import flag, parse_setting, settings_of
from gnnserve_client import Client, Prediction, UnknownNodeError

_OUTPUTS_SHOWN = 6
_PAGE_IDS = 65_536
_LAYOUT = {
    name: settings_of(TableOptions)[name]
    for name in ("delimiter", "header", "skip_lines", "encoding", "comments", "quotes")
}


def _table_options(**flags: Any) -> TableOptions:
    """Parse the flags that say how the table of --ids-from is laid out."""
    parsed = {}
    for name, value in flags.items():
        if value is not None:
            parsed[name] = parse_setting(_LAYOUT[name], flag(name), value)
    return TableOptions(Wording("flag"), **parsed)


@with_connection
@expand("layout", _table_options, flags_for(_LAYOUT, "The table of ids"))
def predict(
    connection: Connection,
    layout: TableOptions,
    ids: Annotated[
        list[str] | None, typer.Argument(help="The nodes' ids.", metavar="[ID]...")
    ] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Ask about every node. Needs --output.")
    ] = False,
    ids_from: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the ids from a table, as pack would.")
    ] = None,
    column: Annotated[
        str | None,
        typer.Option(
            "--id",
            metavar="COLUMN",
            help="The ids. Default: as its heading says, or the first.",
            rich_help_panel="The table of ids",
        ),
    ] = None,
    node_type: NodeType = None,
    model: Model = None,
    output_name: OutputName = None,
    output: Annotated[Path | None, typer.Option(help="Write to a .parquet or .csv file.")] = None,
    timeout: Annotated[
        float, typer.Option(help="Seconds to wait for the answer, or for each page of --all.")
    ] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every output.")] = False,
) -> None:
    """Ask a running server about some nodes."""
    if [bool(ids), bool(ids_from), every].count(True) != 1:
        raise ConfigError("give either some ids, --ids-from FILE or --all")
    if every and not output:
        raise ConfigError("--all needs --output FILE")
    if output and as_json:
        raise ConfigError("--output cannot go with --json")
    with Client(**connection.client_options(), timeout=timeout) as client:
        nodes = find_node_type(client, client.describe(model=model), node_type, output_name)
        which: dict[str, Any] = {"node_type": node_type, "model": model, "output": output_name}
        with_labels = bool(nodes.output and nodes.output.classes)

        asked = typed_ids(ids or [], nodes.id_kind)
        id_file = None
        if ids_from:
            # This import is deferred, because pyarrow is slow to load.
            from gnnserve.cli.id_files import IdFile

            id_file = IdFile(ids_from, column, layout, nodes.id_kind)
            asked = id_file.ids
            log.info("Read %s ids from %s", f"{len(asked):,}", id_file)

        try:
            if output:
                pages = _pages(client, asked, which) if asked else client.predict_all(**which)
                _export(pages, len(asked) or nodes.num_nodes, output, with_labels)
            elif as_json:
                print(json.dumps(_as_json(client.predict(asked, **which), with_labels)))
            else:
                show(client.predict(asked, **which), with_labels)
        except UnknownNodeError as error:
            if id_file and error.ids:
                raise id_file.explain(error) from None
            raise error from None


def _pages(client: Client, ids: list[Any], which: dict[str, Any]) -> Iterator[Prediction]:
    for start in range(0, len(ids), _PAGE_IDS):
        yield client.predict(ids[start : start + _PAGE_IDS], **which)


def _export(pages: Iterable[Prediction], count: int, path: Path, with_labels: bool) -> None:
    # This import is deferred, because pyarrow is slow to load.
    from gnnserve.cli.export import export

    with phase("Exporting", count) as advance:
        written = export(pages, path, with_labels, advance)
    print(written)


def show(prediction: Prediction, with_labels: bool) -> None:
    """Print a table of each node's id and first outputs, with its label if `with_labels`."""
    headings = ["id", "label", "probability", "outputs"] if with_labels else ["id", "outputs"]
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    best = prediction.top_k(1) if with_labels else []
    for position, node in enumerate(prediction.ids):
        cells = [str(node)]
        if with_labels:
            cells += _label_cells(prediction.labels[position], best[position])
        cells.append(_outputs_cell(prediction.outputs[position].ravel()))
        table.add_row(*map(as_text, cells))
    Console().print(table)


def _label_cells(label: Any, best: list[tuple[Any, float]]) -> tuple[str, str]:
    """Return a node's label, and the probability of its most likely class, as text.

    A node whose outputs are not finite has no label, and both texts are then empty.
    """
    if label is None:
        return "", ""
    [(_, probability)] = best
    if isinstance(label, list):
        label = ", ".join(label)
    return label, f"{probability:.3f}"


def _outputs_cell(outputs: Any) -> str:
    text = " ".join(f"{value:7.3f}" for value in outputs[:_OUTPUTS_SHOWN])
    if len(outputs) > _OUTPUTS_SHOWN:
        text += " ..."
    return text


def _as_json(prediction: Prediction, with_labels: bool) -> dict[str, Any]:
    document = {"ids": prediction.ids, "outputs": finite(prediction.outputs.tolist())}
    if with_labels:
        document["labels"] = prediction.labels
    document["graph_version"] = prediction.graph_version
    document["model_version"] = prediction.model_version
    document["timing"] = vars(prediction.timing)
    return document
