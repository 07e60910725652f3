"""This module defines `gnnserve pack`, which makes a bundle from a model's and a graph's files."""

import ast
import inspect
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from gnnserve.cli.flags import expand, flags_for
from gnnserve.datasets.graph_options import EdgeOptions, NodeOptions
from gnnserve.datasets.sources import describe
from gnnserve.datasets.tables.options import TableOptions, Wording
from gnnserve.errors import ConfigError, GnnServeError
from gnnserve.settings import flag, settings_of, switch

_SHARED = settings_of(TableOptions)
_BOTH = "Both tables (for one alone, --nodes-FLAG or --edges-FLAG)"


def _table_flags() -> list[inspect.Parameter]:
    """Return the flags that say how to read the table of nodes and the table of edges.

    An option that both tables share, such as --header, also gets a flag for each table alone:
    --nodes-header and --edges-header. --help does not list these extra flags.
    """
    flags = []
    for options_class, panel in ((NodeOptions, "Nodes"), (EdgeOptions, "Edges")):
        settings = settings_of(options_class)
        specific = {name: declared for name, declared in settings.items() if name not in _SHARED}
        prefixed = {f"{panel.lower()}_{name}": declared for name, declared in _SHARED.items()}
        flags += flags_for(specific, panel)
        flags += flags_for(prefixed, None)
    return flags + flags_for(_SHARED, _BOTH)


def _model(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Model", show_default=False)


def _graph(help: str) -> Any:
    return typer.Option(help=help, metavar="FILE", rich_help_panel="Graph")


@expand("tables", dict, _table_flags())
def pack(
    out: Annotated[Path, typer.Argument(help="The bundle's folder.")],
    tables: dict[str, Any],
    build: Annotated[str, _model("What constructs it, such as model.py:Net.", "FILE:NAME")],
    weights: Annotated[Path, _model("A state dict, a checkpoint or safetensors.", "FILE")],
    args: Annotated[str | None, _model("Keyword arguments for --build.", "JSON")] = None,
    weights_key: Annotated[
        str | None, _model("Where the weights lie in a file that has several sets.", "KEY")
    ] = None,
    include: Annotated[
        list[Path] | None, _model("A source file or folder to keep whole. Repeatable.", "PATH")
    ] = None,
    method: Annotated[
        str, _model("What yields one row a node or an edge. Default: forward.", "NAME")
    ] = "forward",
    output: Annotated[
        str | None, _model("The index or key to take from its result.", "KEY")
    ] = None,
    outputs: Annotated[
        str | None, _model("A name for each index or key to take from its result.", "JSON")
    ] = None,
    inputs: Annotated[
        str | None, _model("The graph's attribute for each parameter.", "JSON")
    ] = None,
    expect: Annotated[
        Path | None, _model("Your own outputs as .npy, which the bundle must reproduce.", "FILE")
    ] = None,
    classes: Annotated[
        str | None, _model("Class names in column order, or JSON by node type.", "A,B")
    ] = None,
    activation: Annotated[
        str, _model("softmax, sigmoid, or JSON by node type.", "NAME")
    ] = "softmax",
    probabilities: Annotated[
        str | None,
        _model("Whether the model ends in its activation. Default: found out.", "true|false|JSON"),
    ] = None,
    links: Annotated[
        str | None, _model("dot, cosine, the model's decoder, or FILE:NAME.", "NAME")
    ] = None,
    link_output: Annotated[
        str | None, _model("Which of --outputs links are scored from. Default: the first.", "NAME")
    ] = None,
    link_attributes: Annotated[
        str | None, _model("Example rows for each further parameter of the decoder.", "JSON")
    ] = None,
    default_row: Annotated[
        str | None, _model("The embedding of a new node: mean, zeros, or a row's number.", "ROW")
    ] = None,
    transform: Annotated[
        str | None, _model("For the x of each change. The graph's is left as it is.", "FILE:NAME")
    ] = None,
    graph: Annotated[
        Path | None, _graph("A saved Data or HeteroData, a .npz, or a .toml that lists tables.")
    ] = None,
    nodes: Annotated[
        Path | None, _graph("A table of nodes. Default: those the edges name.")
    ] = None,
    edges: Annotated[Path | None, _graph("A table of edges.")] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            help="An attribute to store although the model does not read it. Repeatable.",
            metavar="NAME",
            rich_help_panel="Graph",
        ),
    ] = None,
    defaults: Annotated[
        str | None,
        typer.Option(
            help="The value of each attribute that a new node or edge may leave out.",
            metavar="JSON",
            rich_help_panel="Graph",
        ),
    ] = None,
) -> None:
    """Make a bundle from a checkpoint and a graph's files: tables, such as CSV, or a saved one."""
    sources = describe({"graph": graph, "nodes": nodes, "edges": edges, **tables}, Wording("flag"))
    options = {
        "args": args and _json("args", args),
        "inputs": inputs and _json("inputs", inputs),
        "classes": classes and _classes(classes),
        "activation": _json_or_text("activation", activation),
        "probabilities": _probabilities(probabilities),
        "transform": transform and _json_or_text("transform", transform),
        "output": output and _index_or_key(output),
        "outputs": outputs and _json("outputs", outputs),
        "link_output": link_output,
        "link_attributes": link_attributes and _json("link_attributes", link_attributes),
        "defaults": defaults and _json("defaults", defaults),
        "default_row": default_row and _default_row(default_row),
    }
    # The path of the weights is checked first, so that a wrong path is reported before the graph is
    # read, which can take a long time.
    if not weights.is_file():
        raise ConfigError(f"--weights must be a file: {weights}")

    from gnnserve.datasets.feature_files import read_npy
    from gnnserve.datasets.reading import read
    from gnnserve.packing.prepare import Options, pack_bundle

    reading = read(sources, show_progress=True)
    try:
        pack_bundle(
            out,
            weights,
            reading.data,
            Options(
                build=build,
                include=include or (),
                ids=reading.ids,
                method=method,
                expect=read_npy(expect).copy() if expect else None,
                links=links,
                weights_key=weights_key,
                keep=keep or (),
                **options,
            ),
        )
    except GnnServeError:
        # The summary of how the graph's files were read is printed with the error, because it often
        # shows the cause. For example, one column too many may have been read as a feature.
        print(reading.account, file=sys.stderr)
        raise
    print(reading.account)
    print(f"Packed {out}. Serve it with: gnnserve serve {out}")


def _json(name: str, text: str, kind: Any = dict) -> Any:
    """Parse a flag's text as JSON. Raise ConfigError unless the value is of type `kind`.

    A Python literal, such as {'hidden': 64}, is accepted too. Error messages about the model show
    values in Python's syntax, and the user may copy a value from such a message.
    """
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = parse(text)
            if isinstance(value, kind):
                return value
    raise ConfigError(f"""{flag(name)} must be JSON, such as '{{"name": ...}}', not {text!r}""")


def _probabilities(text: str | None) -> Any:
    if text is None:
        return None
    try:
        return switch(text)
    except ValueError:
        if text.lstrip().startswith("{"):
            return _json("probabilities", text)
    raise ConfigError(f"--probabilities is {text!r}, but must be true, false or JSON by node type")


def _json_or_text(name: str, text: str) -> Any:
    """Parse a flag's text as JSON if it starts with { or [. Return any other text unchanged."""
    if text.lstrip().startswith(("{", "[")):
        return _json(name, text, dict | list)
    return text


def _classes(text: str) -> Any:
    """Parse --classes, which is either JSON or names that are separated by commas."""
    value = _json_or_text("classes", text)
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    return value


def _default_row(text: str) -> Any:
    value = _json_or_text("default_row", text)
    return _index_or_key(value) if isinstance(value, str) else value


def _index_or_key(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text
