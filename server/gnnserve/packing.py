"""From the user's model and data to something that can be served, in memory or as a bundle."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn import Module

from gnnserve.config import Config
from gnnserve.device import CPU, is_out_of_memory
from gnnserve.errors import ModelError
from gnnserve.graph.convert import AnyData, edge_stores, node_counts
from gnnserve.metrics import Tally
from gnnserve.model.accuracy import TOLERANCE, deviation
from gnnserve.model.copying import private_copy
from gnnserve.model.fitting import Calling, fit
from gnnserve.model.lifting import Lifter
from gnnserve.model.recipe import Recipe
from gnnserve.model.servable import Servable, label_types, model_version
from gnnserve.model.source import Source
from gnnserve.plans.choose import choose_plan
from gnnserve.plans.plan import Answers
from gnnserve.progress import step
from gnnserve.storage.bundle import BUNDLE, read_bundle, write_bundle
from gnnserve.storage.checkpoint import read_checkpoint
from gnnserve.storage.folder import Folder

StrPath: TypeAlias = str | os.PathLike[str]
Code: TypeAlias = str | Callable[..., Any]

_EXPECT_BATCH_NODES = 256


@dataclass(frozen=True)
class Options:
    """What `pack` and `serve` both take. `pack` documents them."""

    build: Code | None = None
    args: Mapping[str, Any] | None = None
    include: Sequence[StrPath] | StrPath = ()
    ids: Any = None
    method: Code = "forward"
    output: int | str | None = None
    inputs: Mapping[str, str | None] | None = None
    expect: Any = None
    classes: Sequence[str] | Mapping[str, Sequence[str]] | None = None
    activation: str | Mapping[str, str] = "softmax"
    links: str | Mapping[tuple[str, str, str], str] | None = None


def pack_bundle(path: Path, model: Module | StrPath, data: AnyData, options: Options) -> None:
    if options.build is None:
        raise ModelError("pack needs build=: the model's class, or a function that makes it")
    code = _lift(options, build=True, method=True)
    assert code.recipe
    servable = _prepare(model, data, options, code)
    with Folder.write(path, BUNDLE) as folder:
        with step("Writing the bundle"):
            write_bundle(folder, servable, code.recipe)
        rebuilt = read_bundle(folder)  # as a server will, which proves it before it is published
        _check_expected(rebuilt, options.expect)


def prepare(model: Module | StrPath, data: AnyData, options: Options) -> Servable:
    """For serving in this process. Only code that is not here already is lifted."""
    from_checkpoint = isinstance(model, str | os.PathLike)
    if from_checkpoint and options.build is None:
        raise ModelError(
            "a checkpoint needs build=: the model's class, or a function that makes it"
        )
    code = _lift(options, build=from_checkpoint, method=isinstance(options.method, str))
    servable = _prepare(model, data, options, code)
    _check_expected(servable, options.expect)
    return servable


@dataclass(frozen=True)
class _Lifted:
    source: Source
    recipe: Recipe | None
    method: str


def _lift(options: Options, *, build: bool, method: bool) -> _Lifted:
    include = (
        [options.include] if isinstance(options.include, str | os.PathLike) else options.include
    )
    lifter = Lifter([Path(each) for each in include])
    builder = lifter.add(options.build) if build and options.build else None
    named = options.method
    if not isinstance(named, str) and not method:
        named = f"{named.__module__}:{getattr(named, '__qualname__', 'function')}"
    elif not isinstance(named, str) or ":" in named:
        named = lifter.add(named)
    source = lifter.source()
    return _Lifted(source, Recipe(source, builder, _json(options.args)) if builder else None, named)


def _json(args: Mapping[str, Any] | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        raise ModelError(
            f"args must be JSON values, and one is a {type(value).__name__}. Pass a list or a"
            " name instead, and convert it in a build function"
        )

    if not isinstance(args, Mapping | None):
        raise ModelError(f"args must be a dict of keyword arguments, not a {type(args).__name__}")
    return dict(json.loads(json.dumps(dict(args or {}), default=plain)))


def _prepare(model: Module | StrPath, data: AnyData, options: Options, code: _Lifted) -> Servable:
    node_types = node_counts(data)
    function = options.method if callable(options.method) else None
    if function is None and ":" in code.method:
        function = code.source.resolve(code.method)
    calling = Calling(code.method, function, options.output, options.inputs or {}, options.links)
    if isinstance(model, str | os.PathLike):
        assert code.recipe
        fitted = fit(
            code.recipe.construct(node_types, edge_stores(data)),
            data,
            options.ids,
            calling,
            read_checkpoint(Path(model)),
        )
    else:
        fitted = fit(private_copy(model), data, options.ids, calling)
    labellings = label_types(options.classes, options.activation, fitted)
    made_by = [code.recipe.build, code.recipe.args] if code.recipe else repr(fitted.model.module)
    version = model_version(fitted.model, labellings, [code.source.digest, made_by])
    return Servable(fitted, labellings, version)


def _check_expected(servable: Servable, expect: Any) -> None:
    """Compare every node's answer with the user's own."""
    if expect is None:
        return
    fitted, graph = servable.fit, servable.fit.graph
    if not isinstance(expect, Mapping):
        expect = dict.fromkeys(fitted.answers, expect)
    wanted = {
        k: torch.as_tensor(each).detach().cpu() for k, each in expect.items() if each is not None
    }
    for name, expected in wanted.items():
        if name not in fitted.answers:
            raise ModelError(f"expect has {name!r}, but the model gives {list(fitted.answers)}")
        shape = [graph.nodes[name].count, *fitted.answers[name].shape[1:]]
        if list(expected.shape) != shape:
            of = f" for {name!r}" * fitted.model.signature.typed
            raise ModelError(
                f"expect has shape {list(expected.shape)}, but the model gives {shape}{of}"
            )

    for name, answers in _every_answer(servable, list(wanted)).items():
        actual, expected = torch.from_numpy(answers), wanted[name]
        if (difference := deviation(actual, expected)) > TOLERANCE:
            worst = int((actual - expected).abs().reshape(len(actual), -1).amax(dim=1).argmax())
            raise ModelError(
                f"the model's answers differ from expect by {difference:.2g}, most at {name}"
                f" {graph.nodes[name].ids.id_of(worst)!r}. Was expect computed in eval mode, on"
                " this data after its transforms, from these inputs:"
                f" {', '.join(fitted.model.signature.inputs)}?"
            )


def _every_answer(servable: Servable, node_types: list[str]) -> Answers:
    """In one pass, or in batches if need be."""
    everyone = {name: np.arange(servable.fit.graph.nodes[name].count) for name in node_types}
    plan = choose_plan(servable, Config(plan="whole"), CPU)
    with step("Comparing with expect"):
        try:
            return plan.compute(everyone, Tally())
        except Exception as error:
            if not is_out_of_memory(error) or not plan.reach:
                raise
        plan = choose_plan(servable, Config(plan="subgraph", cached_loader=False), CPU)
        answers = {}
        for name, rows in everyone.items():
            batches = np.array_split(rows, len(rows) // _EXPECT_BATCH_NODES + 1)
            answers[name] = np.concatenate(
                [plan.compute({name: b}, Tally())[name] for b in batches]
            )
        return answers
