"""This module makes the user's model and data ready to serve, either in memory or as a bundle."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn import Module

from gnnserve.config import Config
from gnnserve.errors import ModelError
from gnnserve.graph.convert import AnyData, edge_stores, node_counts
from gnnserve.graph.non_finite import find_non_finite
from gnnserve.graph.store import Graph
from gnnserve.model import blueprint
from gnnserve.model.bound import BoundModel
from gnnserve.model.graph_global import Readers, reader_name
from gnnserve.model.labelling import label_heads
from gnnserve.model.preprocessing import (
    Transform,
    find_reverses,
    require_row_wise,
    transforms_by_type,
)
from gnnserve.model.recipe import Recipe
from gnnserve.model.servable import Code, Servable, model_version
from gnnserve.model.source import Source
from gnnserve.packing.binding import CallOptions, bind_model
from gnnserve.packing.copying import private_copy
from gnnserve.packing.decoder_names import Decoders, name_decoders
from gnnserve.packing.decoders import LinkOptions
from gnnserve.packing.defaults import with_default_rows, with_defaults
from gnnserve.packing.edge_keys import with_edge_keys
from gnnserve.packing.feature_names import find_feature_names
from gnnserve.packing.graph_readers import SourceReaders
from gnnserve.packing.kept_attributes import with_kept_attributes
from gnnserve.packing.source_capture import GraphNames, SourceCapturer
from gnnserve.packing.source_capture.script import Script
from gnnserve.packing.verification import check_expected
from gnnserve.packing.weights import read_weights
from gnnserve.progress import phase
from gnnserve.storage.bundle import BUNDLE, read_bundle, write_bundle
from gnnserve.storage.folder import Folder
from gnnserve.storage.packed import Packed

StrPath: TypeAlias = str | os.PathLike[str]
# The user may give a class or a function either as itself or by its name, such as "file.py:name".
CallableOrName: TypeAlias = str | Callable[..., Any]


@dataclass(frozen=True)
class Options:
    """These are the options that `pack` and `serve` share. `pack` documents them."""

    build: CallableOrName | None = None
    args: Mapping[str, Any] | None = None
    include: Sequence[StrPath] | StrPath = ()
    ids: Any = None
    method: CallableOrName = "forward"
    output: int | str | None = None
    inputs: Mapping[str, str | None] | None = None
    expect: Any = None
    classes: Sequence[str] | Mapping[str, Sequence[str]] | None = None
    activation: str | Mapping[str, str] = "softmax"
    links: CallableOrName | Mapping[tuple[str, str, str], CallableOrName] | None = None
    transform: CallableOrName | Mapping[str, CallableOrName] | None = None
    reverse: Mapping[tuple[str, str, str], tuple[str, str, str]] | None = None
    weights_key: str | None = None
    probabilities: bool | Mapping[str, bool] | None = None
    edge_keys: Any = None
    keep: Sequence[str] | str = ()
    feature_names: Any = None
    outputs: Mapping[str, int | str] | None = None
    link_output: str | None = None
    link_attributes: Mapping[str, Any] | None = None
    defaults: Mapping[Any, Any] | None = None
    default_row: int | str | Mapping[str, int | str] | None = None


@dataclass(frozen=True)
class _Captured:
    """This holds the model's source code, as `SourceCapturer` extracted it from the user's files.

    Attributes:
        recipe: This says how to construct the model: which class or function to call, and with
            which arguments. It is None if the `build` option was not captured.
        method: This is a dotted path on the model, or the "module:name" of a function.
        decoders: This holds the blueprint of each separate link decoder that was captured.
    """

    source: Source
    recipe: Recipe | None
    method: str
    decoders: dict[str, Any]


def pack_bundle(path: Path, model: Module | StrPath, data: AnyData, options: Options) -> None:
    """Write a model and its graph as a bundle at `path`. `gnnserve.pack` documents the errors."""
    if options.build is None:
        raise ModelError("pack needs build=: the model's class, or a function that makes it")
    readers = SourceReaders(data)
    decoders = name_decoders(options.links, model)
    captured = _capture(
        options, decoders, readers.graph_names, with_builder=True, with_objects=True
    )
    with _explaining_failures_of(readers):
        servable = _make_servable(model, data, options, decoders, captured, readers.found)
        packed = Packed.of(servable, _bundle_code(options, decoders, captured, servable.bound))
        with Folder.write(path, BUNDLE) as folder:
            with phase("Writing the bundle"):
                write_bundle(folder, packed)
            # Load the bundle as a server will. `Folder.write` publishes the bundle only if this
            # block succeeds, so a bundle that cannot be loaded is never published.
            written = read_bundle(folder)
            rebuilt = written.restore(written.construct())
            check_expected(rebuilt, options.expect)


def prepare(
    model: Module | StrPath, data: AnyData, options: Options, config: Config | None = None
) -> Servable:
    """Make a model ready to be served from this process, with no bundle.

    A bundle needs the source of all the user's code, but this process already holds most of that
    code as live objects. So source is captured in only two cases: for `build` when `model` is the
    path of a checkpoint, and for a function that is given by name, such as "file.py:name".
    `gnnserve.pack` documents the errors.
    """
    from_checkpoint = isinstance(model, str | os.PathLike)
    if from_checkpoint and options.build is None:
        raise ModelError(
            "a checkpoint needs build=: the model's class, or a function that makes it"
        )
    readers = SourceReaders(data)
    decoders = name_decoders(options.links, model)
    captured = _capture(
        options, decoders, readers.graph_names, with_builder=from_checkpoint, with_objects=False
    )
    with _explaining_failures_of(readers):
        servable = _make_servable(model, data, options, decoders, captured, readers.found)
    check_expected(servable, options.expect, config)
    return servable


@contextmanager
def _explaining_failures_of(readers: SourceReaders) -> Iterator[None]:
    """Reword a ModelError whose cause is that the captured source lacks the script's graph."""
    try:
        yield
    except ModelError as error:
        if explanation := readers.explain(error):
            raise ModelError(explanation) from error
        raise


def _make_servable(
    model: Module | StrPath,
    data: AnyData,
    options: Options,
    decoders: Decoders,
    captured: _Captured,
    readers: Readers,
) -> Servable:
    bound = _bind(model, data, options, decoders, captured, readers)
    bound = with_kept_attributes(bound, data, options.keep)
    bound = with_default_rows(with_defaults(bound, data, options.defaults), options.default_row)
    reverses = find_reverses(options.reverse, bound.graph)
    graph = with_edge_keys(bound.graph, data, options.edge_keys, reverses)
    bound = bound.with_graphs(graph, bound.golden_graph)
    labellings = label_heads(options.classes, options.activation, options.probabilities, bound)
    recipe = captured.recipe
    architecture = [recipe.build, recipe.args] if recipe else repr(bound.model.module)
    code = [captured.source.digest, architecture, *captured.decoders.values()]
    version = model_version(bound.model, labellings, code)
    transforms = _resolve_transforms(options, bound.graph)
    capture_code = partial(_bundle_code, options, decoders, None, bound)
    non_finite = find_non_finite(bound.graph)
    servable = Servable(bound, labellings, version, transforms, reverses, non_finite, capture_code)
    return replace(servable, feature_names=find_feature_names(graph, data, options.feature_names))


def _bind(
    model: Module | StrPath,
    data: AnyData,
    options: Options,
    decoders: Decoders,
    captured: _Captured,
    readers: Readers,
) -> BoundModel:
    """Work out how to call the model on `data`, and return the two as a `BoundModel`.

    If `model` is a module, a copy of it is used. If `model` is the path of a checkpoint, a new
    module is built and given the checkpoint's weights.
    """
    node_types = node_counts(data)  # This call also checks that `data` is a graph with nodes.
    function = None
    if callable(options.method):
        function = options.method
    elif ":" in captured.method:
        function = captured.source.resolve(captured.method)
    separate = {
        name: blueprint.build(captured.decoders[name], captured.source.resolve)
        if isinstance(decoder, str)
        else decoder
        for name, decoder in decoders.separate.items()
    }
    call_options = CallOptions(
        method=captured.method,
        function=function,
        output=options.output,
        outputs=options.outputs,
        inputs=options.inputs or {},
        links=LinkOptions(decoders.links, separate, options.link_output, options.link_attributes),
        readers=readers,
        has_expect=options.expect is not None,
        has_default_row=options.default_row is not None,
    )
    if not isinstance(model, str | os.PathLike):
        return bind_model(private_copy(model), data, options.ids, call_options)
    assert captured.recipe
    module = captured.recipe.construct(node_types, edge_stores(data))
    weights = read_weights(Path(model), options.weights_key)
    return bind_model(module, data, options.ids, call_options, weights)


def _resolve_transforms(options: Options, graph: Graph) -> dict[str, Callable[..., Any]]:
    """Return each node type's transform as a function.

    Raise ModelError if a transform's result for one node is seen to depend on the features of other
    nodes.
    """
    transforms = transforms_by_type(options.transform, graph)
    for node_type, transform in transforms.items():
        if not callable(transform):
            transforms[node_type] = _capture_transform(options, transform).resolve()
        require_row_wise(transforms[node_type], graph.nodes[node_type].attributes["x"])
    return transforms


def _bundle_code(
    options: Options, decoders: Decoders, captured: _Captured | None, bound: BoundModel
) -> Code:
    """Return the code that a bundle needs: the model's builder, its method and the transforms.

    `captured` holds the source of the builder and the method. If it is None, they are captured now.

    Raises:
        ModelError: The options have no `build`, or some of the code cannot be captured.
    """
    if options.build is None:
        raise ModelError("gnnserve.serve was given no build=, so no bundle can rebuild its model")

    def graph_names(code: CodeType, script: Script) -> list[str]:
        return bound.model.signature.readers.get(reader_name(code), [])

    if captured is None:
        captured = _capture(options, decoders, graph_names, with_builder=True, with_objects=True)
    assert captured.recipe
    transforms = {
        node_type: _capture_transform(options, transform)
        for node_type, transform in transforms_by_type(options.transform, bound.graph).items()
    }
    return Code(captured.recipe, captured.method, transforms, captured.decoders)


def _capture(
    options: Options,
    decoders: Decoders,
    graph_names: GraphNames,
    *,
    with_builder: bool,
    with_objects: bool,
) -> _Captured:
    """Capture the source of the model's builder, of its method and of its separate decoders.

    The builder is captured only if `with_builder` is true. A method or a decoder that is given as
    an object is captured only if `with_objects` is true. One that is named as "file.py:name" is
    always captured.
    """
    capturer = SourceCapturer(_included_paths(options), graph_names)
    builder = None
    if with_builder and options.build:
        builder = capturer.add(options.build, is_builder=True)
    method = options.method
    if isinstance(method, str):
        if ":" in method:  # Any other text is a dotted path on the model, and needs no source.
            method = capturer.add(method)
    elif with_objects:
        method = capturer.add(method)
    else:
        method = f"{method.__module__}:{getattr(method, '__qualname__', 'function')}"
    blueprints = {}
    for name, decoder in decoders.separate.items():
        if isinstance(decoder, str):
            blueprints[name] = {"function": capturer.add(decoder)}
        elif with_objects:
            blueprints[name] = blueprint.draw(decoder, capturer.add)
    source = capturer.source()
    recipe = Recipe(source, builder, _args_as_json(options.args)) if builder else None
    return _Captured(source, recipe, method, blueprints)


def _capture_transform(options: Options, transform: CallableOrName) -> Transform:
    """Capture the source of a transform, and keep it separate from the source of the model.

    The files in `include` are added only if the transform cannot be captured without them. Those
    files usually hold the model's code too. Once they are part of the transform's source, any edit
    to the model looks like a change to the transform.
    """

    def capture_with(capturer: SourceCapturer) -> Transform:
        reference = capturer.add(transform)
        captured = Transform(capturer.source(), reference)
        captured.resolve()  # This raises ModelError if the captured source cannot be imported.
        return captured

    if isinstance(transform, Transform):  # `load_transform` returns one that is already captured.
        return transform
    try:
        return capture_with(SourceCapturer())
    except ModelError:
        if not options.include:
            raise
    return capture_with(SourceCapturer(_included_paths(options)))


def _included_paths(options: Options) -> list[Path]:
    include = options.include
    paths = [include] if isinstance(include, str | os.PathLike) else include
    return [Path(path) for path in paths]


def _args_as_json(args: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the builder's arguments as they will be after they are saved as JSON and read back.

    Raises:
        ModelError: `args` is not a dict, or holds a value that has no JSON form.
    """

    def to_json_value(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, torch.device):
            return str(value)
        raise ModelError(
            f"args must be JSON values, and one is a {type(value).__name__}. Pass a list or a"
            " name instead, and convert it in a build function"
        )

    if not isinstance(args, Mapping | None):
        raise ModelError(f"args must be a dict of keyword arguments, not a {type(args).__name__}")
    text = json.dumps(dict(args or {}), default=to_json_value)
    return dict(json.loads(text))
