"""This module defines `gnnserve links`, which asks a running server to score links."""

import json
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

from gnnserve.cli.connection import Connection, EdgeType, Model, with_connection
from gnnserve.cli.served_types import find_link_type
from gnnserve.cli.values import PairAttributes, as_text, finite, rows_for, typed_ids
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
    edge_type: EdgeType = None,
    model: Model = None,
    attributes: PairAttributes = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the answer.")] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score the links from one node to some others, or find its best ones."""
    if not targets and not top:
        raise ConfigError("give some targets, or --top K")
    with Client(**connection.client_options(), timeout=timeout) as client:
        description = client.describe(model=model)
        link_type = find_link_type(client, description, edge_type)
        source_type, _, target_type = link_type
        [source_id] = typed_ids([source], description.node_types[source_type].id_kind)
        target_ids = typed_ids(targets or [], description.node_types[target_type].id_kind)
        if top:
            best = client.top_links(
                [source_id],
                top,
                link_type,
                target_ids or None,
                attributes=rows_for(attributes, 1),
                model=model,
            )
            target_ids = best.ids[0]
            scores = best.scores[0][: len(target_ids)]
        else:
            pairs = [(source_id, target_id) for target_id in target_ids]
            scores = client.score_links(
                pairs, link_type, attributes=rows_for(attributes, len(pairs)), model=model
            ).scores
    if as_json:
        document = {"source": source_id, "targets": target_ids, "scores": finite(scores.tolist())}
        print(json.dumps(document))
    else:
        _show(target_ids, scores)


def _show(targets: list[Any], scores: Any) -> None:
    table = Table("target", "score", box=None, pad_edge=False)
    for target, score in zip(targets, scores, strict=True):
        table.add_row(as_text(str(target)), " ".join(f"{value:7.3f}" for value in np.ravel(score)))
    Console().print(table)
