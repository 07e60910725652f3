"""This module binds a model to its graph, by running the model.

The runs show which attributes the model reads, which of its tensors are embedding tables, and
whether it works on a probe graph: a small stand-in for the real graph.
"""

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
    CUSTOM_METHOD_ADVICE,
    EDGE_INDEX,
    AnyData,
    fields_of,
    to_graph,
    with_table_rows,
)
from gnnserve.graph.precision import cast_floats, float_types, with_float_types
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model.accuracy import TOLERANCE, worst_deviation
from gnnserve.model.bound import BoundModel
from gnnserve.model.embedding_tables import is_permutation_equivariant, table_choices
from gnnserve.model.recipe import load_weights, match_precision
from gnnserve.model.runner import Model, WrongTypeError, float_dtype
from gnnserve.model.signature import NUM_NODES, Signature, bind, find_method, parameters_of
from gnnserve.packing.decoders import find_links
from gnnserve.packing.fields_read import record_reads, unstorable_fields
from gnnserve.sampling.probe_graph import make_probe_graph

_MAX_CAST_TRIALS = 64

# A model that calls one of these methods of its `Data` gets every field without naming any.
_READS_EVERY_FIELD = {"to_dict", "items", "values", "to_namedtuple"}


@dataclass(frozen=True)
class CallOptions:
    """These are the options of `pack` that say how to call the model.

    Attributes:
        method: This is a dotted path on the model, or the "module:name" of `function`.
        function: If the user gave a function as the method, it is called as function(model, data).
    """

    method: str
    function: Callable[..., Any] | None
    output: int | str | None
    inputs: Mapping[str, str | None]
    links: Any


def bind_model(
    module: Module,
    data: AnyData,
    ids: Any,
    options: CallOptions,
    weights: Mapping[str, Tensor] | None = None,
) -> BoundModel:
    """Bind `module` to the attributes of `data`, and load `weights` into it if they are given.

    The module is changed in place, so the caller must not use it afterwards.

    Raises:
        ModelError: The model fails on `data`, gives random answers, or has an ambiguous input.
        DataError: `data` or `ids` cannot be served.
    """
    signature = replace(bind(module, data, options.method, options.inputs), output=options.output)
    if _has_coo_adj_t(data):
        signature = replace(signature, sparse_layout="coo")
    model = Model(module, signature, options.function)
    with torch.random.fork_rng(devices=[]):
        match_precision(module, weights or {})
        if signature.form == "data":
            model.signature = _keep_fields_read(model, data)
        bound = _first_run(model, data, ids)
        links = find_links(model, bound.graph, bound.answers, options.links)
        model.signature = replace(model.signature, links=links)
        if weights is not None:
            # The weights could not be loaded earlier, because the first run builds the lazy layers.
            load_weights(module, weights)
            bound = replace(bound, answers=model.run_on(bound.golden_graph))
        _require_deterministic(bound)
        _refuse_ambiguous_edge_attributes(bound, data, options)
    return bound


def _has_coo_adj_t(data: AnyData) -> bool:
    matrices = (value for _, name, value in fields_of(data) if name == ADJ_T)
    return any(getattr(matrix, "layout", None) == torch.sparse_coo for matrix in matrices)


def _require_deterministic(bound: BoundModel) -> None:
    """Raise ModelError if a second run on the golden graph gives different answers."""
    second_answers = bound.model.run_on(bound.golden_graph)
    if worst_deviation(second_answers, bound.answers) > TOLERANCE / 10:
        raise ModelError(
            "the model gives different answers to the same input, even in eval mode. The usual"
            " cause is F.dropout without training=self.training"
        )


def _first_run(model: Model, data: AnyData, ids: Any) -> BoundModel:
    """Run the model on a probe graph or, if that fails, on the whole graph.

    The probe graph is tried first so that packing needs no pass over a huge graph.

    An attribute is cast to the model's float type only if the model cannot run otherwise. A cast
    can change the answers: for example, float32 rounds a Unix time to the nearest 128 seconds.
    """
    without_tables = replace(model.signature, tables={})
    graph = to_graph(data, ids, without_tables.attributes)
    dtype = numpy_dtype(float_dtype(model.module))
    casts = _casts_to_try(graph, dtype)
    for names in casts:
        if bound := _run_on_probe_graph(model, without_tables, cast_floats(graph, dtype, names)):
            return bound
    for names in casts[:-1]:
        with suppress(ModelError):
            return _run_on_whole_graph(model, without_tables, cast_floats(graph, dtype, names))
    return _run_on_whole_graph(model, without_tables, cast_floats(graph, dtype))


def _casts_to_try(graph: Graph, dtype: Any) -> list[Collection[str]]:
    """List sets of attributes to cast to `dtype`, from none to all that have another float type."""
    types = float_types(graph)
    names = sorted({name for (_, name), current in types.items() if current != dtype})
    smaller_sets = chain.from_iterable(combinations(names, size) for size in range(len(names)))
    return [*islice(smaller_sets, _MAX_CAST_TRIALS), names]


def _run_on_probe_graph(model: Model, signature: Signature, graph: Graph) -> BoundModel | None:
    """Run the model on a probe graph, and find which of its tensors are embedding tables.

    The right choice of tables is the one under which shuffling the nodes only shuffles the answers.
    If no choice passes that test, take the first that runs. If none runs, return None.
    """
    choices = table_choices(model.module, graph)
    first_to_run: tuple[BoundModel, Signature] | None = None
    for tables in choices:
        model.signature = replace(signature, tables=tables)
        graph_with_rows = with_table_rows(graph, tables.values())
        golden_graph = make_probe_graph(graph_with_rows).graph
        try:
            bound = BoundModel(model, graph_with_rows, golden_graph, model.run_on(golden_graph))
            if first_to_run is None:
                first_to_run = bound, model.signature
            if len(choices) == 1 or is_permutation_equivariant(model, golden_graph):
                return bound
        except WrongTypeError:
            # The whole graph would hide this error if two node types had the same number of nodes.
            if not tables and first_to_run is None:
                raise
        except Exception:
            # If no choice runs, the whole graph will show whether the probe graph was at fault.
            continue
    if first_to_run is None:
        return None
    bound, model.signature = first_to_run
    return bound


def _run_on_whole_graph(model: Model, signature: Signature, graph: Graph) -> BoundModel:
    """Run the model on the real graph, which then also serves as its golden graph.

    Raises:
        ModelError: The model fails. The message lists the inputs that it was given.
    """
    model.signature = signature
    try:
        return BoundModel(model, graph, graph, model.run_on(graph))
    except GnnServeError:
        raise
    except Exception as error:
        given = ", ".join(signature.inputs) or "nothing"
        featureless = [name for name, nodes in graph.nodes.items() if not nodes.attributes]
        if featureless and "x" in signature.attributes:
            given += f" (and no x for {', '.join(map(repr, featureless))})"
        message = f"the model failed on its own graph, given {given}: {summary(error)}"
        if signature.form != "data":
            message += f". {CUSTOM_METHOD_ADVICE}"
        raise ModelError(message) from error


def _keep_fields_read(model: Model, data: AnyData) -> Signature:
    """Return the signature of a model that takes a `Data`, cut to the fields that the model reads.

    That usually drops labels and masks, which then need not be stored.
    """
    offered = model.signature
    original_on_data = model.on_data
    read = {NUM_NODES}

    # A graph has one structure. If the data has both edge_index and adj_t, the model is first
    # tried without adj_t, and gets adj_t only if it asks for it.
    structures = [name for name in (EDGE_INDEX, ADJ_T) if name in offered.inputs]
    unstorable = unstorable_fields(data)
    model.on_data = lambda given: record_reads(given, read)
    try:
        for structure in structures:
            left_out = unstorable if structure == ADJ_T else unstorable | {ADJ_T}
            inputs = {
                field: attribute
                for field, attribute in offered.inputs.items()
                if attribute not in left_out
            }
            model.signature = replace(offered, inputs=inputs)
            try:
                _first_run(model, data, None)
                break
            except ModelError:
                if not read & left_out:
                    raise
    finally:
        model.on_data = original_on_data
    if read & _READS_EVERY_FIELD:
        return model.signature
    kept = read | {structure}
    inputs = {field: attribute for field, attribute in offered.inputs.items() if field in kept}
    return replace(offered, inputs=inputs)


def _refuse_ambiguous_edge_attributes(
    bound: BoundModel, data: AnyData, options: CallOptions
) -> None:
    """Raise ModelError if the model may have been trained with an edge attribute that it lacks now.

    For example, `forward` has an optional `edge_weight`, `data.edge_attr` is unused, and passing
    one as the other changes the answers. Only the user knows which of the two calls is right.
    """
    signature = bound.model.signature
    if signature.form != "keywords":
        return
    method = find_method(bound.model.module, signature.method)
    unbound = [
        name
        for name in parameters_of(method)
        if name not in signature.inputs and (name.startswith("edge_") or "weight" in name)
    ]
    attributes = _edge_attributes(data, signature.typed)
    if not unbound or not attributes:
        return

    for attribute in attributes:
        if attribute in options.inputs.values():
            continue
        without = {name: given for name, given in signature.inputs.items() if given != attribute}
        if _changes_answers(bound, data, without, attribute):
            continue  # The model already uses this attribute.
        for name in unbound:
            if _changes_answers(bound, data, signature.inputs | {name: attribute}, attribute):
                raise ModelError(
                    f"{signature.method} takes an optional {name}, and data.{attribute} is unused."
                    f' If the model was trained with it, pass inputs={{"{name}": "{attribute}"}}.'
                    f' If not, pass inputs={{"{name}": None}}'
                )


def _edge_attributes(data: AnyData, typed: bool) -> list[str]:
    """List the names of the attributes that have a row for each edge, other than the structure."""
    excluded = {EDGE_INDEX, ADJ_T}
    if typed:
        # The edge stores of a HeteroData may also hold link labels, which are not edge attributes.
        excluded |= unstorable_fields(data)
    names = (name for owner, name, _ in fields_of(data) if isinstance(owner, EdgeType))
    return [name for name in dict.fromkeys(names) if name not in excluded]


def _changes_answers(
    bound: BoundModel, data: AnyData, inputs: dict[str, str | None], extra_attribute: str
) -> bool:
    """Return whether the model fails, or answers differently, when it is given `inputs` instead.

    Both runs use a graph that also holds `extra_attribute`, so that `inputs` can refer to it.
    """
    model = bound.model
    signature = model.signature
    try:
        graph = to_graph(data, None, [*signature.attributes, extra_attribute])
        # Bound attributes keep their float types, and the extra one gets the model's.
        model_types = dict.fromkeys(float_types(graph), numpy_dtype(float_dtype(model.module)))
        graph = with_float_types(graph, {**model_types, **float_types(bound.graph)})
        graph = with_table_rows(graph, signature.tables.values())
        if bound.golden_graph is not bound.graph:
            graph = make_probe_graph(graph).graph
        before = model.run_on(graph)
        model.signature = replace(signature, inputs=inputs)
        return worst_deviation(model.run_on(graph), before) > 0
    except Exception:
        return True
    finally:
        model.signature = signature
