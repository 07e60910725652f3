"""Fits a model to its graph, by running it: what it reads, and whether a small graph will do."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gnnserve.device import numpy_dtype
from gnnserve.errors import GnnServeError, ModelError, summary
from gnnserve.graph.convert import (
    ADJ_T,
    EDGE_INDEX,
    OWN_METHOD,
    AnyData,
    fields_of,
    to_graph,
    with_table_rows,
)
from gnnserve.graph.precision import cast_floats, float_types, with_float_types
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model.accuracy import TOLERANCE, worst_deviation
from gnnserve.model.bound import BoundModel
from gnnserve.model.embedding_tables import follows_its_nodes, table_choices
from gnnserve.model.recipe import load_weights, match_precision
from gnnserve.model.runner import Model, WrongTypeError, float_dtype
from gnnserve.model.signature import NUM_NODES, Signature, bind, find_method, parameters_of
from gnnserve.packing.decoders import find_links
from gnnserve.packing.fields_read import unstorable, watch
from gnnserve.sampling.probe_graph import make_probe_graph

_MAX_CAST_TRIALS = 64


@dataclass(frozen=True)
class Calling:
    """What the user said about calling the model: `pack`'s method, output, inputs and links."""

    method: str
    function: Callable[..., Any] | None
    output: int | str | None
    inputs: Mapping[str, str | None]
    links: Any


def bind_model(
    module: Module,
    data: AnyData,
    ids: Any,
    calling: Calling,
    weights: Mapping[str, Tensor] | None = None,
) -> BoundModel:
    """Take over `module`, and load `weights` into it if given. Raises ModelError or DataError."""
    signature = replace(bind(module, data, calling.method, calling.inputs), output=calling.output)
    matrices = (value for _, name, value in fields_of(data) if name == ADJ_T)
    if any(getattr(each, "layout", None) == torch.sparse_coo for each in matrices):
        signature = replace(signature, sparse_layout="coo")
    model = Model(module, signature, calling.function)
    with torch.random.fork_rng(devices=[]):
        match_precision(module, weights or {})
        if signature.form == "data":
            model.signature = _keep_fields_read(model, data)
        bound = _first_run(model, data, ids)
        links = find_links(model, bound.graph, bound.answers, calling.links)
        model.signature = replace(model.signature, links=links)
        if weights is not None:  # only now, when the lazy layers are built
            load_weights(module, weights)
            bound = replace(bound, answers=model.run_on(bound.golden_graph))
        if worst_deviation(model.run_on(bound.golden_graph), bound.answers) > TOLERANCE / 10:
            raise ModelError(
                "the model gives different answers to the same input, even in eval mode. The usual"
                " cause is F.dropout without training=self.training"
            )
        _refuse_to_guess(bound, data, calling)
    return bound


def _first_run(model: Model, data: AnyData, ids: Any) -> BoundModel:
    """Run on a specimen if the model can, so that packing needs no pass over a huge graph.

    Only the attributes that it cannot run with are cast to its float type. A cast can change the
    answers: for example, float32 rounds a Unix time to the nearest 128 seconds.
    """
    plain = replace(model.signature, tables={})
    graph = to_graph(data, ids, plain.attributes)
    dtype = numpy_dtype(float_dtype(model.module))
    casts = _casts_to_try(graph, dtype)
    for names in casts:
        if bound := _run_on_probe_graph(model, plain, cast_floats(graph, dtype, names)):
            return bound
    for names in casts[:-1]:
        with suppress(ModelError):
            return _run_on_whole_graph(model, plain, cast_floats(graph, dtype, names))
    return _run_on_whole_graph(model, plain, cast_floats(graph, dtype))


def _casts_to_try(graph: Graph, dtype: Any) -> list[Collection[str]]:
    """List sets of attributes to cast to `dtype`, from none to all that have another float type."""
    unlike = sorted({name for (_, name), own in float_types(graph).items() if own != dtype})
    smaller_sets = chain.from_iterable(combinations(unlike, size) for size in range(len(unlike)))
    return [*islice(smaller_sets, _MAX_CAST_TRIALS), unlike]


def _run_on_probe_graph(model: Model, plain: Signature, graph: Graph) -> BoundModel | None:
    """Find which of the model's tensors are tables. Returns None if no choice of them runs."""
    choices, fits = table_choices(model.module, graph), []
    for tables in choices:
        model.signature = replace(plain, tables=tables)
        fuller = with_table_rows(graph, tables.values())
        golden_graph = make_probe_graph(fuller).graph
        try:
            fits.append(
                (
                    BoundModel(model, fuller, golden_graph, model.run_on(golden_graph)),
                    model.signature,
                )
            )
            if len(choices) == 1 or follows_its_nodes(model, golden_graph):
                return fits[-1][0]
        except WrongTypeError:  # which the whole graph hides, if two types are of one size
            if not tables and not fits:
                raise
        except Exception:
            continue  # the whole graph will show whether that was the specimen's fault
    if fits:
        bound, model.signature = fits[0]
        return bound
    return None


def _run_on_whole_graph(model: Model, plain: Signature, graph: Graph) -> BoundModel:
    model.signature = plain
    try:
        return BoundModel(model, graph, graph, model.run_on(graph))
    except GnnServeError:
        raise
    except Exception as error:
        given = ", ".join(plain.inputs) or "nothing"
        bare = [name for name, nodes in graph.nodes.items() if not nodes.attributes]
        if bare and "x" in plain.attributes:
            given += f" (and no x for {', '.join(map(repr, bare))})"
        advice = f". {OWN_METHOD}" * (plain.form != "data")
        raise ModelError(
            f"the model failed on its own graph, given {given}: {summary(error)}{advice}"
        ) from error


def _keep_fields_read(model: Model, data: AnyData) -> Signature:
    """Drop the fields that the model never looks at, such as labels and masks."""
    offered, read, on_data = model.signature, {NUM_NODES}, model.on_data

    def only(keep: Callable[[str, str | None], bool]) -> Signature:
        return replace(offered, inputs={k: to for k, to in offered.inputs.items() if keep(k, to)})

    # A graph has one structure. If the data holds both, adj_t is used only if it is asked for.
    structures = [name for name in (EDGE_INDEX, ADJ_T) if name in offered.inputs]
    unfit = unstorable(data)
    model.on_data = lambda given: watch(given, read)
    try:
        for structure in structures:
            left_out = unfit | ({ADJ_T} - {structure})
            model.signature = only(lambda _, to: to not in left_out)  # noqa: B023
            try:
                _first_run(model, data, None)
                break
            except ModelError:
                if not read & left_out:
                    raise
    finally:
        model.on_data = on_data
    if read & {"to_dict", "items", "values", "to_namedtuple"}:
        return model.signature
    return only(lambda name, _: name in read or name == structure)


def _refuse_to_guess(bound: BoundModel, data: AnyData, calling: Calling) -> None:
    """Ask, if the model may have been trained with an edge attribute that it is not being given."""
    model, signature = bound.model, bound.model.signature
    if signature.form != "keywords":
        return
    unbound = [
        name
        for name in parameters_of(find_method(model.module, signature.method))
        if name not in signature.inputs and (name.startswith("edge_") or "weight" in name)
    ]
    labels = unstorable(data) if signature.typed else ()
    per_edge = (name for owner, name, _ in fields_of(data) if isinstance(owner, EdgeType))
    attributes = [
        name for name in dict.fromkeys(per_edge) if name not in (EDGE_INDEX, ADJ_T, *labels)
    ]
    if not unbound or not attributes:
        return

    def changes_answers(inputs: dict[str, str | None], added: str) -> bool:
        try:
            names = [*signature.attributes, added]
            graph = to_graph(data, None, names)
            types = dict.fromkeys(float_types(graph), numpy_dtype(float_dtype(model.module)))
            graph = with_float_types(graph, {**types, **float_types(bound.graph)})
            graph = with_table_rows(graph, signature.tables.values())
            graph = graph if bound.golden_graph is bound.graph else make_probe_graph(graph).graph
            before = model.run_on(graph)
            model.signature = replace(signature, inputs=inputs)
            return worst_deviation(model.run_on(graph), before) > 0
        except Exception:
            return True
        finally:
            model.signature = signature

    for attribute in attributes:
        without = {name: to for name, to in signature.inputs.items() if to != attribute}
        if attribute in calling.inputs.values() or changes_answers(without, attribute):
            continue  # it is used already
        for name in unbound:
            if changes_answers(signature.inputs | {name: attribute}, attribute):
                raise ModelError(
                    f"{signature.method} takes an optional {name}, and data.{attribute} is unused."
                    f' If the model was trained with it, pass inputs={{"{name}": "{attribute}"}}.'
                    f' If not, pass inputs={{"{name}": None}}'
                )
