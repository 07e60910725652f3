"""`gnnserve links`."""

import json
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

from gnnserve.cli.connection import Connection, with_connection
from gnnserve.cli.values import as_text, finite, typed_ids
from gnnserve.errors import ConfigError
from gnnserve_client import Client


@with_connection
def links(
    connection: Connection,
    source: Annotated[str, typer.Argument(help="The source's id.")],
    targets: Annotated[
        list[str] | None, typer.Argument(help="The targets' ids.", metavar="[TARGET]...")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, metavar="K", help="Find the K best that it has no edge to yet."),
    ] = None,
    edge_type: Annotated[
        str | None,
        typer.Option(metavar="SOURCE,RELATION,TARGET", help="Or the relation, if that is enough."),
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the answer.")] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score the links from one node to some others, or find its best ones."""
    if not targets and not top:
        raise ConfigError("give some targets, or --top K")
    names = edge_type.split(",") if edge_type else []
    with Client(**connection.client_options(), timeout=timeout) as client:
        asked = names if len(names) > 1 else edge_type
        client.score_links([], asked)  # which explains a type that is wrong, or is needed
        description = client.describe()
        [full] = (
            each
            for each in description.link_types
            if tuple(names) in ((), each[1:2], each[::2], each)
        )
        [start], ends = (
            typed_ids(texts, description.node_types[name].id_kind)
            for texts, name in (([source], full[0]), (targets or [], full[2]))
        )
        if top:
            best = client.top_links([start], top, full, ends or None)
            ends, scores = best.ids[0], best.scores[0][: len(best.ids[0])]
        else:
            scores = client.score_links([(start, end) for end in ends], full).scores
    if as_json:
        print(json.dumps({"source": start, "targets": ends, "scores": finite(scores.tolist())}))
    else:
        _show(ends, scores)


def _show(targets: list[Any], scores: Any) -> None:
    table = Table("target", "score", box=None, pad_edge=False)
    for target, score in zip(targets, scores, strict=True):
        table.add_row(as_text(str(target)), " ".join(f"{value:7.3f}" for value in np.ravel(score)))
    Console().print(table)
