"""This module *binds* a model to its graph: it works out how to call the model on that graph.

It does so by running the model. The trial runs show which attributes the model reads, and which of
its tensors are embedding tables. They also show whether the model works on a *probe graph*, which
is a small stand-in for the real graph.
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

# A model may call one of these methods on its `Data`, and so read every field without naming any.
# In that case no field can be dropped as unused.
_READS_EVERY_FIELD = {"to_dict", "items", "values", "to_namedtuple"}


@dataclass(frozen=True)
class CallOptions:
    """These are the options of `pack` that say how to call the model.

    Attributes:
        method: This names what to call. It is either a dotted path on the model, such as
            "encoder.forward", or the "module:name" of the function in `function`.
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
            # A lazy layer has no parameters to load into until it has run once. So the weights are
            # loaded only now, after the first run, and the outputs are computed again.
            load_weights(module, weights)
            bound = replace(bound, answers=model.run_on(bound.golden_graph))
        _require_deterministic(bound)
        _refuse_ambiguous_edge_attributes(bound, data, options)
    return bound


def _has_coo_adj_t(data: AnyData) -> bool:
    matrices = (value for _, name, value in fields_of(data) if name == ADJ_T)
    return any(getattr(matrix, "layout", None) == torch.sparse_coo for matrix in matrices)


def _require_deterministic(bound: BoundModel) -> None:
    """Run the model again, and raise ModelError if its outputs differ from `bound.answers`."""
    second_answers = bound.model.run_on(bound.golden_graph)
    if worst_deviation(second_answers, bound.answers) > TOLERANCE / 10:
        raise ModelError(
            "the model gives different answers to the same input, even in eval mode. The usual"
            " cause is F.dropout without training=self.training"
        )


def _first_run(model: Model, data: AnyData, ids: Any) -> BoundModel:
    """Run the model on a probe graph or, if that fails, on the whole graph.

    The probe graph is tried first so that packing needs no pass over a huge graph.

    A float attribute may have another dtype than the model's weights. It is cast to the model's
    dtype only if the model cannot run otherwise, because a cast can change the answers. For
    example, float32 rounds a Unix time to the nearest 128 seconds.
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
    """List the sets of attributes to try casting to `dtype`, with the smallest sets first.

    The first set is empty. The last holds every float attribute whose dtype is not `dtype`.
    """
    types = float_types(graph)
    names = sorted({name for (_, name), current in types.items() if current != dtype})
    smaller_sets = chain.from_iterable(combinations(names, size) for size in range(len(names)))
    return [*islice(smaller_sets, _MAX_CAST_TRIALS), names]


def _run_on_probe_graph(model: Model, signature: Signature, graph: Graph) -> BoundModel | None:
    """Run the model on a probe graph, and find which of its tensors are embedding tables.

    Any tensor with a row for each node might be an embedding table, so each possible choice of
    tables is tried. With the right choice, shuffling the graph's nodes shuffles the outputs in the
    same way, and changes nothing else. If no choice passes that test, use the first choice with
    which the model runs at all. If the model never runs, return None.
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
            # An output that is meant for one node type has the number of rows of another type.
            # Report this now, and do not fall back on the real graph. If the two types had the same
            # number of nodes there, the mistake would go unnoticed.
            if not tables and first_to_run is None:
                raise
        except Exception:
            # Try the next choice. If every choice fails, the caller runs the model on the real
            # graph, which shows whether the fault lies with the model or with the probe graph.
            continue
    if first_to_run is None:
        return None
    bound, model.signature = first_to_run
    return bound


def _run_on_whole_graph(model: Model, signature: Signature, graph: Graph) -> BoundModel:
    """Run the model on the real graph, for a model that fails on a probe graph.

    The real graph then also becomes the *golden graph*: the graph whose outputs are kept, so that a
    rebuilt model can be checked against them.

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
    """For a model that takes a `Data`, return a signature with only the fields that it reads.

    The fields that are left out, which are usually labels and masks, need not be stored.
    """
    offered = model.signature
    original_on_data = model.on_data
    read = {NUM_NODES}

    # A stored graph holds its edges in only one form. If the data has both edge_index and adj_t,
    # the model is first tried without adj_t. It is given adj_t only if that run fails after the
    # model has looked for a field that was left out.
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
    """Raise ModelError if it is unclear whether the model should be given an edge attribute.

    For example, suppose that `forward` has an optional `edge_weight`, and that nothing uses
    `data.edge_attr`. The user may have passed `edge_attr` as `edge_weight` in training. If doing so
    changes the answers, only the user can say which way of calling the model is right.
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
    """List the names of the edge attributes in `data`, other than `edge_index` and `adj_t`."""
    excluded = {EDGE_INDEX, ADJ_T}
    if typed:
        # The edge stores of a HeteroData may also hold link labels, which are not edge attributes.
        excluded |= unstorable_fields(data)
    names = (name for owner, name, _ in fields_of(data) if isinstance(owner, EdgeType))
    return [name for name in dict.fromkeys(names) if name not in excluded]


def _changes_answers(
    bound: BoundModel, data: AnyData, inputs: dict[str, str | None], extra_attribute: str
) -> bool:
    """Return whether the model fails, or answers differently, if its inputs become `inputs`.

    The model is run twice: with its present inputs, and then with `inputs`. Both runs use a graph
    that also holds `extra_attribute`, so that `inputs` can refer to that attribute.
    """
    model = bound.model
    signature = model.signature
    try:
        graph = to_graph(data, None, [*signature.attributes, extra_attribute])
        # The attributes that the model already takes keep the dtypes that they have in `bound`. If
        # `extra_attribute` is a further float attribute, it is cast to the model's dtype.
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
