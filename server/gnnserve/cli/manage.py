"""This module defines `gnnserve describe`, `reload` and `snapshot`, for a running server."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from gnnserve.cli.connection import Address, Connection, Model, with_connection
from gnnserve.sizes import format_size
from gnnserve_client import Attribute, Client, Description, OutputSpec

Timeout = Annotated[
    float, typer.Option(min=0.001, help="Seconds to wait. The server finishes its work regardless.")
]


@with_connection
def describe(
    connection: Connection,
    server: Address = None,
    model: Model = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every field, as JSON.")] = False,
) -> None:
    """Show what a running server serves: its model, its graph, its plan and its limits."""
    with Client(**connection.client_options(server)) as client:
        description = client.describe(model=model)
    if as_json:
        print(json.dumps(_as_json(description), indent=2))
        return
    for heading, text in _lines(description):
        print(f"{heading:8}{text}")


@with_connection
def reload(
    connection: Connection, server: Address = None, model: Model = None, timeout: Timeout = 600
) -> None:
    """Have a server read a bundle, its tokens and its certificates again, while it serves on."""
    with Client(**connection.client_options(server, writes=True)) as client:
        print(f"Model {client.reload(model=model, timeout=timeout)} is serving")


@with_connection
def snapshot(
    connection: Connection, server: Address = None, model: Model = None, timeout: Timeout = 600
) -> None:
    """Have a server write its graph and a model as a bundle, and print that bundle's path there."""
    with Client(**connection.client_options(server, writes=True)) as client:
        print(client.snapshot(model=model, timeout=timeout))


def _as_json(description: Description) -> dict[str, Any]:
    """Return a description as a dict for JSON.

    JSON keys cannot be tuples, so the dicts of edge types and of link types become lists.
    """
    fields = asdict(description)
    for name in ("edge_types", "link_types"):
        fields[name] = [{"type": triple, **facts} for triple, facts in fields[name].items()]
    return fields


def _lines(description: Description) -> list[tuple[str, str]]:
    """Return the heading and the text of each line that `describe` prints."""
    changes = "takes changes" if description.writable else "is read-only"
    limits = description.limits
    lines = [
        ("server", f"gnnserve {description.server_version}"),
        ("model", description.model_version + _among(description)),
        ("plan", f"{description.plan} on {description.device}: {description.plan_reason}"),
        ("exact", description.exactness or "unknown"),
        ("compiled", "yes" if description.compiled else "no"),
        ("graph", f"version {description.graph_version}, which {changes}"),
    ]
    for name, nodes in description.node_types.items():
        facts = f"{nodes.num_nodes:,} with {nodes.id_kind} ids{_attributes(nodes.attributes)}"
        lines.append(("nodes", f"{name}: {facts}{_outputs(nodes.outputs)}"))
    for triple, edges in description.edge_types.items():
        keys = f" with {edges.key_kind} keys" if edges.key_kind else ""
        facts = f"{edges.num_edges:,}{keys}{_attributes(edges.attributes)}{_outputs(edges.outputs)}"
        lines.append(("edges", f"{', '.join(triple)}: {facts}"))
    if description.graph_attributes:
        lines.append(("values", _attributes(description.graph_attributes).removeprefix("; ")))
    for triple, links in description.link_types.items():
        lines.append(
            ("links", f"{', '.join(triple)}: {links.decoder}{_attributes(links.attributes)}")
        )
    facts = f"{limits.max_ids_per_call:,} ids and {format_size(limits.max_message_bytes)} an RPC"
    return [*lines, ("limits", facts)]


def _among(description: Description) -> str:
    others = [name for name in description.models if name != description.model]
    return f", as {description.model}, beside {', '.join(others)}" if others else ""


def _outputs(outputs: dict[str, OutputSpec]) -> str:
    shapes = ", ".join(f"{name} {list(spec.shape)}".strip() for name, spec in outputs.items())
    return f"; outputs {shapes}" if shapes else ""


def _attributes(attributes: dict[str, Attribute]) -> str:
    return "".join(
        f"; {name} {attribute.dtype}{list(attribute.shape)}"
        for name, attribute in attributes.items()
    )
