"""From the user's model and data to something that can be served, in memory or as a bundle."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn import Module

from gnnserve.errors import ModelError
from gnnserve.graph.convert import AnyData, edge_stores, node_counts
from gnnserve.graph.store import Graph
from gnnserve.model.labelling import label_types
from gnnserve.model.preprocessing import (
    Transform,
    find_reverses,
    require_row_wise,
    transforms_by_type,
)
from gnnserve.model.recipe import Recipe
from gnnserve.model.servable import Code, Servable, model_version
from gnnserve.model.source import Source
from gnnserve.packing.binding import Calling, bind_model
from gnnserve.packing.copying import private_copy
from gnnserve.packing.source_capture import SourceCapturer
from gnnserve.packing.verification import check_expected
from gnnserve.packing.weights import read_weights
from gnnserve.progress import phase
from gnnserve.storage.bundle import BUNDLE, read_bundle, write_bundle
from gnnserve.storage.folder import Folder
from gnnserve.storage.packed import Packed

StrPath: TypeAlias = str | os.PathLike[str]
Named: TypeAlias = str | Callable[..., Any]


@dataclass(frozen=True)
class Options:
    """What `pack` and `serve` both take. `pack` documents them."""

    build: Named | None = None
    args: Mapping[str, Any] | None = None
    include: Sequence[StrPath] | StrPath = ()
    ids: Any = None
    method: Named = "forward"
    output: int | str | None = None
    inputs: Mapping[str, str | None] | None = None
    expect: Any = None
    classes: Sequence[str] | Mapping[str, Sequence[str]] | None = None
    activation: str | Mapping[str, str] = "softmax"
    links: str | Mapping[tuple[str, str, str], str] | None = None
    transform: Named | Mapping[str, Named] | None = None
    reverse: Mapping[tuple[str, str, str], tuple[str, str, str]] | None = None
    weights_key: str | None = None
    probabilities: bool | Mapping[str, bool] | None = None


def pack_bundle(path: Path, model: Module | StrPath, data: AnyData, options: Options) -> None:
    if options.build is None:
        raise ModelError("pack needs build=: the model's class, or a function that makes it")
    captured = _capture(options, build=True, method=True)
    servable = _prepare(model, data, options, captured)
    packed = Packed.of(servable, _code(options, captured, servable.bound.graph))
    with Folder.write(path, BUNDLE) as folder:
        with phase("Writing the bundle"):
            write_bundle(folder, packed)
        written = read_bundle(folder)  # as a server will, which proves it before it is published
        check_expected(written.restore(written.construct()), options.expect)


def prepare(model: Module | StrPath, data: AnyData, options: Options) -> Servable:
    """For serving in this process. Only code that is not here already is lifted."""
    from_checkpoint = isinstance(model, str | os.PathLike)
    if from_checkpoint and options.build is None:
        raise ModelError(
            "a checkpoint needs build=: the model's class, or a function that makes it"
        )
    code = _capture(options, build=from_checkpoint, method=isinstance(options.method, str))
    servable = _prepare(model, data, options, code)
    check_expected(servable, options.expect)
    return servable


@dataclass(frozen=True)
class _Captured:
    source: Source
    recipe: Recipe | None
    method: str


def _capturer(options: Options) -> SourceCapturer:
    include = options.include
    return SourceCapturer(
        list(map(Path, [include] if isinstance(include, str | os.PathLike) else include))
    )


def _capture(options: Options, *, build: bool, method: bool) -> _Captured:
    capturer = _capturer(options)
    builder = capturer.add(options.build) if build and options.build else None
    named = options.method
    if not isinstance(named, str) and not method:
        named = f"{named.__module__}:{getattr(named, '__qualname__', 'function')}"
    elif not isinstance(named, str) or ":" in named:
        named = capturer.add(named)
    source = capturer.source()
    return _Captured(
        source, Recipe(source, builder, _json(options.args)) if builder else None, named
    )


def _capture_transform(options: Options, transform: Named) -> Transform:
    """Without `include` if it can be, as the model's files would count as part of it."""

    def by(capturer: SourceCapturer) -> Transform:
        reference = capturer.add(transform)
        (captured := Transform(capturer.source(), reference)).resolve()
        return captured

    if isinstance(transform, Transform):  # from load_transform
        return transform
    try:
        return by(SourceCapturer())
    except ModelError:
        if not options.include:
            raise
    return by(_capturer(options))


def _code(options: Options, captured: _Captured | None, graph: Graph) -> Code:
    if options.build is None:
        raise ModelError("gnnserve.serve was given no build=, so no bundle can rebuild its model")
    captured = captured or _capture(options, build=True, method=True)
    assert captured.recipe
    transforms = transforms_by_type(options.transform, graph).items()
    return Code(
        captured.recipe, captured.method, {k: _capture_transform(options, v) for k, v in transforms}
    )


def _json(args: Mapping[str, Any] | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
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
    return dict(json.loads(json.dumps(dict(args or {}), default=plain)))


def _prepare(model: Module | StrPath, data: AnyData, options: Options, code: _Captured) -> Servable:
    node_types = node_counts(data)
    function = options.method if callable(options.method) else None
    if function is None and ":" in code.method:
        function = code.source.resolve(code.method)
    calling = Calling(code.method, function, options.output, options.inputs or {}, options.links)
    if isinstance(model, str | os.PathLike):
        assert code.recipe
        bound = bind_model(
            code.recipe.construct(node_types, edge_stores(data)),
            data,
            options.ids,
            calling,
            read_weights(Path(model), options.weights_key),
        )
    else:
        bound = bind_model(private_copy(model), data, options.ids, calling)
    labellings = label_types(options.classes, options.activation, options.probabilities, bound)
    made_by = [code.recipe.build, code.recipe.args] if code.recipe else repr(bound.model.module)
    version = model_version(bound.model, labellings, [code.source.digest, made_by])
    graph, transforms = bound.graph, transforms_by_type(options.transform, bound.graph)
    for name, each in transforms.items():
        if not callable(each):
            transforms[name] = _capture_transform(options, each).resolve()
        require_row_wise(transforms[name], graph.nodes[name].attributes["x"])
    reverses, lift = find_reverses(options.reverse, graph), partial(_code, options, None, graph)
    return Servable(bound, labellings, version, transforms, reverses, lift)
