"""This module defines the public functions of the `gnnserve` package."""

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
from gnnserve.packing.prepare import CallableOrName, Options, StrPath, pack_bundle, prepare
from gnnserve.storage.bundle import open_bundle

__all__ = ["Server", "load_graph", "load_transform", "pack", "read_graph", "serve"]


def pack(
    path: StrPath,
    *,
    model: Module | StrPath,
    data: Data | HeteroData,
    build: CallableOrName,
    args: Mapping[str, Any] | None = None,
    include: Sequence[StrPath] = (),
    ids: Any = None,
    method: CallableOrName = "forward",
    output: int | str | None = None,
    inputs: Mapping[str, str | None] | None = None,
    expect: Any = None,
    classes: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    activation: str | Mapping[str, str] = "softmax",
    probabilities: bool | Mapping[str, bool] | None = None,
    links: CallableOrName | Mapping[tuple[str, str, str], CallableOrName] | None = None,
    transform: CallableOrName | Mapping[str, CallableOrName] | None = None,
    reverse: Mapping[tuple[str, str, str], tuple[str, str, str]] | None = None,
    weights_key: str | None = None,
    edge_keys: Any = None,
    keep: Sequence[str] = (),
    feature_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    outputs: Mapping[str, int | str] | None = None,
    link_output: str | None = None,
    link_attributes: Mapping[str, Any] | None = None,
    defaults: Mapping[Any, Any] | None = None,
    default_row: int | str | Mapping[str, int | str] | None = None,
) -> Path:
    """Write a model and its graph as a bundle for `gnnserve serve`, and return its path.

    The model is rebuilt from the new bundle, and must give the same answers as the trained model.
    Only then does the bundle appear at `path`, or replace an older bundle there. `model` and `data`
    are left as they were.

    Args:
        path: The bundle is written to this folder.
        model: Give the trained module, or the path of its checkpoint.
        data: Give the graph as the model saw it, after any transforms.
        build: This constructs the model. Give a class, a function, "file.py:name" or
            "package.module:name". A script or a notebook is never run: only the definitions that
            `build` needs are taken from it. If `build` has a `metadata` parameter, that receives
            the graph's node types and edge types.
        args: These keyword arguments are passed to `build`. They must be JSON values.
        include: These source files or folders are kept whole. They run when the bundle is loaded.
        ids: Give the nodes' ids in row order, all integers or all text. By default, a node's id is
            its row number.
        method: This names the method that runs the model, and gives one row for each node or edge.
            Give a dotted path on the model, such as "encode", or a function in any form that
            `build` takes. A function is called as fn(model, data).
        output: If `method` returns a tuple or a dict, this is the index or the key to take from it.
        inputs: This maps a parameter of `method` to an attribute of `data`, or to None to pass
            None. By default, a parameter gets the attribute that has the same name.
        expect: Give your own evaluation output for every node, and the plan that will serve
            must reproduce it.
        classes: The SDK's `.labels` and `.top_k` use these class names, which are in column order.
        activation: The SDK applies "softmax" or "sigmoid" for `.labels` and `.top_k`. Its
            `.outputs` are always raw.
        probabilities: Pass True if the model itself ends in `activation`, so that the SDK does not
            apply the activation again. By default `pack` finds out, and warns if the model's
            outputs are already probabilities.
        links: This says how to score a pair of nodes from their outputs. Give "dot", "cosine", or a
            decoder that takes (z_src, z_dst), (z, index), (z_dict, index) or (z_src, z_dst, index).
            The decoder may be a dotted path on the model, a separate module or a function. It may
            also take values of each pair. A dict by edge type limits scoring to those types.
        transform: This function lets callers send raw features to a running server, which applies
            it to the `x` of each change to the graph. It takes a tensor and returns a tensor, and
            must treat each row on its own. It is never applied to `data`. Give it in any form that
            `build` takes.
        reverse: This maps an edge type to its reverse, for changes that set `undirected=True`.
            Types that are named `rev_*` need not be given.
        weights_key: If a checkpoint has several sets of weights, this dotted path chooses one.
        edge_keys: Give an integer or a text for each edge, by which a change can name it, or None
            for an edge that has no key. For a `HeteroData`, give a dict by edge type. By default,
            the keys are those that `read_graph` or `load_graph` has left in `data.edge_keys`.
        keep: These attributes of `data` are stored even if the model does not read them, such as
            a time by which edges expire.
        feature_names: Give a name for each column of `x`, for explanations to show. By default, the
            names are those that `read_graph` or `load_graph` has left in `data.feature_names`.
        outputs: This names several outputs, in place of `output`. For example, {"embedding": 0,
            "genre": 1} takes both items of a returned tuple. The first is served by default.
        link_output: Links are scored from the output of this name. The default is the first.
        link_attributes: This maps a parameter of the decoder to an example of its values, with a
            row for each pair, or to the name of such an attribute of `data`. It is needed only if
            `pack` cannot tell what the parameter takes.
        defaults: This maps an attribute to the number or the row that a node or an edge gets if it
            is added without one. That includes those added since the snapshot that `data` is from.
        default_row: A node that the model's embedding tables have no row for gets this row. Give
            "mean", "zeros", or the number of a row that the tables have.

    For a `HeteroData`, `ids`, `expect`, `classes`, `activation`, `probabilities`, `transform`,
    `feature_names`, `defaults` and `default_row` may each be a dict by type. With `outputs`, each
    of `expect`, `classes`, `activation` and `probabilities` may be a dict by the outputs' names.

    Raises:
        ModelError: The model cannot be rebuilt, or does not give the same answers.
        DataError: `data` or `ids` cannot be served.
        BundleError: `path` cannot be written, or holds something other than a bundle.
    """
    arguments = locals()
    options = Options(**{field.name: arguments[field.name] for field in fields(Options)})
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
        graph: Give a saved `Data` or `HeteroData`, a .npz file, or a .toml file that lists tables.
        nodes: Give a table of nodes, as Parquet or text. Without this table, the graph has a node
            for each id that appears in the table of edges.
        edges: Give a table of edges, as Parquet or text, or a sparse matrix. A table may also be a
            folder of parts.
        quiet: Pass True to hide the progress, and the summary on standard error of how the files
            were understood.
        **options: Give any flag that `gnnserve pack --help` lists for nodes, edges or tables as a
            keyword, such as `features=["age", "f_*"]`, `undirected=True` or `edges_header=False`.

    Returns:
        The result is the data and the ids. The ids are a list in row order, or a dict of such lists
        by node type.

    Raises:
        DataError: A file cannot be read, or could be read in more than one way. The message names
            the line and the column.
        ConfigError: An option is unknown or not valid.
    """
    # This import is deferred because pyarrow is slow to import.
    from gnnserve.datasets.reading import read

    given = {"graph": graph, "nodes": nodes, "edges": edges, **options}
    reading = read(describe(given, Wording("keyword")), show_progress=not quiet)
    if not quiet:
        print(reading.account, file=sys.stderr)
    return reading.data, reading.ids


def load_graph(path: StrPath) -> tuple[Data | HeteroData, Any]:
    """Read the graph of a bundle, such as a snapshot, to train on. The bundle's code is not run.

    Returns:
        The result is the data, with the stored attributes and any `edge_keys`, and the ids. The ids
        are a list in row order, or a dict of such lists by node type. If you pack a new bundle with
        this data and these ids unchanged, and the same `keep`, it belongs to the same update log as
        the bundle at `path`.

    Raises:
        BundleError: `path` is not a bundle, or is damaged.
    """
    packed = open_bundle(Path(path))
    data, ids = to_data(packed.graph, packed.signature, packed.golden_graph)
    for node_type, names in packed.feature_names.items():
        store = data[node_type] if isinstance(data, HeteroData) else data
        store.feature_names = list(names)
    return data, ids


def load_transform(path: StrPath) -> Any:
    """Read a bundle's transform, with the constants that it uses, to give to `pack` again.

    Returns:
        The result is a function or, for a `HeteroData`, a dict of functions by node type. It is
        None if the bundle has no transform.

    Raises:
        BundleError: `path` is not a bundle, or is damaged.
    """
    packed = open_bundle(Path(path))
    transforms = packed.code.transforms
    if packed.signature.typed:
        return transforms or None
    return transforms.get(NODE)


def serve(model: Module | StrPath, data: Data | HeteroData, **options: Any) -> Server:
    """Serve a copy of a model from this process, with no bundle. Return the server once ready.

    Args:
        model: Give the trained module, or the path of its checkpoint. A checkpoint needs `build`.
        data: The server shares this graph's arrays, so leave them unchanged until it stops.
        **options: Give any option of `pack`, and any flag of `gnnserve serve` as a keyword, such as
            `port=0` or `answer_cache=False`. The environment is not read, so pass tokens as
            `read_token` and `write_token`. Give further models as `models={"v2": bundle}`.

    Raises:
        ConfigError: An option is unknown or not valid, a port is taken, or the plan is inexact.
        ModelError, DataError: The model or the data cannot be served, as described for `pack`.
        StateError: `state_dir` or `database` holds the changes of another graph, or is unusable.
    """
    pack_options = {}
    for field in fields(Options):
        if field.name in options:
            pack_options[field.name] = options.pop(field.name)
    config = Config.parse(options)
    # If neither `log_format` nor `log_level` is given, `show_logs` is not called, so the calling
    # program's own logging settings stay in force.
    if options.get("log_format") or options.get("log_level"):
        show_logs(config.log_format, config.log_level, all_loggers=False)
    return Server(lambda: prepare(model, data, Options(**pack_options), config), config)
