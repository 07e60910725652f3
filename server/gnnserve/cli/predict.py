"""`gnnserve predict`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from gnnserve.cli.connection import Connection, NodeType, with_connection
from gnnserve.cli.flags import expand, flags_for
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
    given = {name: value for name, value in flags.items() if value is not None}
    parsed = {name: parse_setting(_LAYOUT[name], flag(name), v) for name, v in given.items()}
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
        client.predict([], node_type)  # which explains a type that is wrong, or is needed
        types = client.describe().node_types
        nodes = types[node_type] if node_type else next(t for t in types.values() if t.output)
        with_labels = bool(nodes.output and nodes.output.classes)
        asked, file = typed_ids(ids or [], nodes.id_kind), None
        if ids_from:
            from gnnserve.cli.id_files import IdFile  # pyarrow is slow to import

            asked = (file := IdFile(ids_from, column, layout, nodes.id_kind)).ids
            log.info("Read %s ids from %s", f"{len(asked):,}", file)
        try:
            if output:
                pages = _pages(client, asked, node_type) if asked else client.predict_all(node_type)
                _export(pages, len(asked) or nodes.num_nodes, output, with_labels)
            elif as_json:
                print(json.dumps(_as_json(client.predict(asked, node_type), with_labels)))
            else:
                show(client.predict(asked, node_type), with_labels)
        except UnknownNodeError as error:
            raise (file.explain(error) if file and error.ids else error) from None


def _pages(client: Client, ids: list[Any], node_type: str | None) -> Iterator[Prediction]:
    for start in range(0, len(ids), _PAGE_IDS):
        yield client.predict(ids[start : start + _PAGE_IDS], node_type)


def _export(pages: Iterable[Prediction], count: int, path: Path, with_labels: bool) -> None:
    from gnnserve.cli.export import export  # pyarrow is slow to import

    with phase("Exporting", count) as advance:
        written = export(pages, path, with_labels, advance)
    print(written)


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
            cells[1:1] = _label_cells(prediction.labels[at], best[at])
        table.add_row(*map(as_text, cells))
    Console().print(table)


def _label_cells(label: Any, best: list[tuple[Any, float]]) -> tuple[str, str]:
    """A node whose outputs are not finite has neither a label nor a probability."""
    if label is None:
        return "", ""
    [(_, probability)] = best
    return ", ".join(label) if isinstance(label, list) else label, f"{probability:.3f}"


def _as_json(prediction: Prediction, with_labels: bool) -> dict[str, Any]:
    return {
        "ids": prediction.ids,
        "outputs": finite(prediction.outputs.tolist()),
        **({"labels": prediction.labels} if with_labels else {}),
        "graph_version": prediction.graph_version,
        "model_version": prediction.model_version,
        "timing": vars(prediction.timing),
    }
