"""The public functions."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch.nn import Module
from torch_geometric.data import Data, HeteroData

from gnnserve.config import Config
from gnnserve.datasets.sources import describe
from gnnserve.datasets.tables.options import Wording
from gnnserve.frontend.server import Server
from gnnserve.graph.store import NODE
from gnnserve.logs import show_logs
from gnnserve.packing.exporting import to_data
from gnnserve.packing.prepare import Named, Options, StrPath, pack_bundle, prepare
from gnnserve.storage.bundle import open_bundle

__all__ = ["Server", "load_graph", "load_transform", "pack", "read_graph", "serve"]


def pack(
    path: StrPath,
    *,
    model: Module | StrPath,
    data: Data | HeteroData,
    build: Named,
    args: Mapping[str, Any] | None = None,
    include: Sequence[StrPath] = (),
    ids: Any = None,
    method: Named = "forward",
    output: int | str | None = None,
    inputs: Mapping[str, str | None] | None = None,
    expect: Any = None,
    classes: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    activation: str | Mapping[str, str] = "softmax",
    probabilities: bool | Mapping[str, bool] | None = None,
    links: str | Mapping[tuple[str, str, str], str] | None = None,
    transform: Named | Mapping[str, Named] | None = None,
    reverse: Mapping[tuple[str, str, str], tuple[str, str, str]] | None = None,
    weights_key: str | None = None,
) -> Path:
    """Write a model and its graph as a bundle for `gnnserve serve`, and return its path.

    The bundle appears, or replaces an older one, only once the model rebuilt from it has given
    the trained model's answers. `model` and `data` are left as they were.

    Args:
        path: The bundle's folder.
        model: The trained module, or the path of its checkpoint.
        data: The graph as the model saw it, after any transforms.
        build: What constructs the model: a class, a function, "file.py:name" or
            "package.module:name". Only the definitions that it needs are taken from a script or
            a notebook, which is never run. If it has a `metadata` parameter, it gets the graph's.
        args: JSON keyword arguments for `build`.
        include: Source files or folders to keep whole. They are run when the bundle is loaded.
        ids: The nodes' ids, all integers or all text, in row order. Default: row numbers.
        method: What yields one row a node: a dotted path on the model, or a function named as
            `build` is, which is called as fn(model, data).
        output: The index or key to take from its result.
        inputs: The attribute of `data` for a parameter, or None to pass None. Default: by name.
        expect: Your own evaluation output for every node, which the bundle must reproduce.
        classes: Class names in column order, for the SDK's `.labels` and `.top_k`.
        activation: "softmax" or "sigmoid", for the same. `.outputs` is always raw.
        probabilities: Whether the model ends in that activation itself, so that the SDK must not
            apply it again. Default: `pack` finds out, and warns if it does.
        links: How to score pairs from their outputs: "dot", "cosine", or a dotted path on the model
            that takes (z_src, z_dst), (z, index), (z_dict, index) or (z_src, z_dst, index). A dict
            by edge type limits scoring to those types.
        transform: A row-wise function from one tensor to another, named as `build` is. It is
            applied to each `x` of a change, so that callers send raw rows, and never to `data`.
        reverse: An edge type's reverse, for `undirected=True`. `rev_*` types need not be given.
        weights_key: Where the weights lie in a checkpoint that has several sets, as a dotted path.

    For a `HeteroData`, `ids`, `expect`, `classes`, `activation`, `probabilities` and `transform`
    may each be a dict by node type.

    Raises:
        ModelError: The model cannot be rebuilt, or does not give the same answers.
        DataError: `data` or `ids` cannot be served.
        BundleError: `path` cannot be written, or holds something other than a bundle.
    """
    given = locals()
    options = Options(**{each.name: given[each.name] for each in fields(Options)})
    pack_bundle(Path(path), model, data, options)
    return Path(path)


def read_graph(
    graph: StrPath | None = None,
    *,
    nodes: StrPath | None = None,
    edges: StrPath | None = None,
    quiet: bool = False,
    **options: Any,
) -> tuple[Data | HeteroData, Any]:
    """Read a graph from files, just as `gnnserve pack` does, to train on or to pack.

    Args:
        graph: A saved `Data` or `HeteroData`, a .npz file, or a .toml file that lists tables.
        nodes: A table, as Parquet or text. Without one, the nodes are those that the edges name.
        edges: A table.
        quiet: Show neither progress nor, on standard error, what was understood.
        **options: Any flag that `gnnserve pack --help` lists for nodes, edges or tables, as a
            keyword, such as `features=["age", "f_*"]`, `undirected=True` or `edges_header=False`.

    Returns:
        The data, and the ids in row order: a list, or a dict of them by node type.

    Raises:
        DataError: A file cannot be read, or not in just one way. It names the line and the column.
        ConfigError: An option is unknown or not valid.
    """
    from gnnserve.datasets.reading import read  # pyarrow is slow to import

    given = {"graph": graph, "nodes": nodes, "edges": edges, **options}
    reading = read(describe(given, Wording("keyword")), show_progress=not quiet)
    if not quiet:
        print(reading.account, file=sys.stderr)
    return reading.data, reading.ids


def load_graph(path: StrPath) -> tuple[Data | HeteroData, Any]:
    """Read the graph of a bundle, such as a snapshot, to train on. None of its code is run.

    Returns:
        The data, with the attributes that the model reads, and the ids in row order: a list, or a
        dict of them by node type. A bundle that is packed with both, unchanged, belongs to the
        same update log.

    Raises:
        BundleError: `path` is not a bundle, or is damaged.
    """
    packed = open_bundle(Path(path))
    return to_data(packed.graph, packed.signature, packed.golden_graph)


def load_transform(path: StrPath) -> Any:
    """Read a bundle's transform, constants and all, to give to `pack` again.

    Returns:
        A function, or for a `HeteroData` a dict of them by node type. None if there is none.

    Raises:
        BundleError: `path` is not a bundle, or is damaged.
    """
    packed = open_bundle(Path(path))
    transforms = packed.code.transforms
    return (transforms or None) if packed.signature.typed else transforms.get(NODE)


def serve(model: Module | StrPath, data: Data | HeteroData, **options: Any) -> Server:
    """Serve a copy of a model from this process, with no bundle. It returns once it is ready.

    Args:
        model: The trained module, or the path of its checkpoint, which needs `build`.
        data: The graph. Its arrays are shared, so leave them unchanged until the server stops.
        **options: Any option of `pack`, and any flag of `gnnserve serve` as a keyword, such as
            `port=0` or `answer_cache=False`. The environment is not read, so tokens are
            `read_token` and `write_token`.

    Raises:
        ConfigError: An option is unknown or not valid, a port is taken, or the plan is inexact.
        ModelError, DataError: As for `pack`.
        StateError: `state_dir` or `database` holds the changes of another graph, or is unusable.
    """
    packing = {
        each.name: options.pop(each.name) for each in fields(Options) if each.name in options
    }
    config = Config.parse(options)
    if options.get("log_format") or options.get("log_level"):  # or else logging is the caller's
        show_logs(config.log_format, config.log_level, everyones=False)
    return Server(lambda: prepare(model, data, Options(**packing)), config)
