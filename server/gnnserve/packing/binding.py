"""This module *binds* a model to its graph: it works out how to call the model on that graph.

It does so by running the model. The trial runs show which attributes the model reads, and which of
its tensors are embedding tables. They also show whether the model works on a *probe graph*, which
is a small stand-in for the real graph.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice, product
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
from gnnserve.graph.precision import cast_floats, float_types
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import TOLERANCE, worst_deviation
from gnnserve.model.bound import BoundModel
from gnnserve.model.embedding_tables import is_permutation_equivariant, table_choices
from gnnserve.model.graph_global import Readers
from gnnserve.model.heads import WrongTypeError
from gnnserve.model.loader_fields import COMPUTED, NUM_NODES
from gnnserve.model.randomness import FROZEN_DROPOUT_ADVICE, has_frozen_dropout
from gnnserve.model.recipe import load_weights, match_precision
from gnnserve.model.runner import Model, float_dtype
from gnnserve.model.signature import DATA, Signature, bind
from gnnserve.model.sparse import layout_of
from gnnserve.packing import optional_inputs
from gnnserve.packing.decoders import LinkOptions, bind_links
from gnnserve.packing.defaults import with_own_row_numbers
from gnnserve.packing.fields_read import record_reads, unstorable_fields
from gnnserve.packing.graph_readers import find_readers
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
        readers: The captured source shows that these functions read the graph from a global.
        has_expect: This says whether the outputs will be compared with the user's own.
    """

    method: str
    function: Callable[..., Any] | None
    output: int | str | None
    outputs: Any
    inputs: Mapping[str, str | None]
    links: LinkOptions
    readers: Readers
    has_expect: bool
    has_default_row: bool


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
    readers = find_readers(module, options.function, data, options.readers)
    signature = bind(module, data, options.method, options.inputs, readers)
    if options.has_default_row:
        signature = with_own_row_numbers(signature, data)
    layout = layout_of([value for _, name, value in fields_of(data) if name == ADJ_T])
    signature = replace(
        signature, output=options.output, outputs=_named_outputs(options), sparse_layout=layout
    )
    model = Model(module, signature, options.function)
    with torch.random.fork_rng(devices=[]):
        match_precision(module, weights or {})
        if signature.data_fields:
            model.signature = _keep_fields_read(model, data)
            if not model.graph_globals.was_read:
                model.signature = _without_readers(model.signature)
        bound = _first_run(model, data, ids)
        if not any(ADJ_T in edges.attributes for edges in bound.graph.edges.values()):
            model.signature = replace(
                model.signature, sparse_layout="coo" if layout == "coo" else "csr"
            )
        bind_links(bound, data, options.links)
        if weights is not None:
            # A lazy layer has no parameters to load into until it has run once. So the weights are
            # loaded only now that the model and its decoders have run, and the outputs are computed
            # again.
            load_weights(module, weights)
            bound = replace(bound, answers=model.run_on(bound.golden_graph))
        _require_deterministic(bound)
        optional_inputs.replace_default_batch_size(bound)
        optional_inputs.refuse_ambiguous_edge_attributes(bound, data, options.inputs)
        if not options.has_expect:
            optional_inputs.warn_of_guessed_inputs(bound, options.inputs)
    return bound


def _without_readers(signature: Signature) -> Signature:
    """Return the signature for a model whose forward pass calls no reader.

    For example, the only method that reads the global `data` may be one that computes the loss.
    """
    fields = signature.fields if DATA in signature.inputs.values() else {}
    return replace(signature, readers={}, fields=fields)


def _named_outputs(options: CallOptions) -> dict[str, Any]:
    """Return the `outputs` option as a dict, or raise ModelError if it is not valid."""
    outputs = options.outputs
    if outputs is None:
        return {}
    if options.output is not None:
        raise ModelError("give output= or outputs=, and not both")
    is_valid = isinstance(outputs, Mapping) and all(
        name and isinstance(name, str) and isinstance(selector, int | str | None)
        for name, selector in outputs.items()
    )
    if not (outputs and is_valid):
        raise ModelError(
            "outputs must map each name to an index or a key in what the model returns, such as"
            f' {{"embedding": 0, "genre": 1}}, not {outputs!r}'
        )
    return dict(outputs)


def _require_deterministic(bound: BoundModel) -> None:
    """Run the model again, and raise ModelError if its outputs differ from `bound.answers`."""
    second_answers = bound.model.run_on(bound.golden_graph)
    if worst_deviation(second_answers, bound.answers) > TOLERANCE / 10:
        cause = "The usual cause is F.dropout without training=self.training"
        if has_frozen_dropout(bound.model.module):
            cause = FROZEN_DROPOUT_ADVICE
        raise ModelError(
            f"the model gives different answers to the same input, even in eval mode. {cause}"
        )


def _first_run(model: Model, data: AnyData, ids: Any) -> BoundModel:
    """Run the model on a probe graph or, if that fails, on the whole graph.

    The probe graph is tried first so that packing needs no pass over a huge graph.

    A float attribute may have another dtype than the model's weights. It is cast to the model's
    dtype only if the model cannot run otherwise, because a cast can change the answers. For
    example, float32 rounds a Unix time to the nearest 128 seconds. In the same way, the model is
    given other inputs than its signature's only if it cannot run otherwise.
    """
    first = replace(model.signature, tables={})
    fallbacks = [replace(first, inputs=inputs) for inputs in optional_inputs.fallback_inputs(model)]
    graph = to_graph(data, ids, first.attributes)
    dtype = numpy_dtype(float_dtype(model.module))
    trials = list(product([first, *fallbacks], _casts_to_try(graph, dtype)))
    for signature, names in trials:
        if bound := _run_on_probe_graph(model, signature, cast_floats(graph, dtype, names)):
            return bound
    failure = None
    for signature, names in trials:
        try:
            return _run_on_whole_graph(model, signature, cast_floats(graph, dtype, names))
        except ModelError as error:
            if signature is first:
                failure = error
    assert failure
    raise failure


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
            answers = model.run_on(golden_graph, is_first=True)
            bound = BoundModel(model, graph_with_rows, golden_graph, answers)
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
        return BoundModel(model, graph, graph, model.run_on(graph, is_first=True))
    except GnnServeError:
        raise
    except Exception as error:
        given = ", ".join(_worth_naming(signature)) or "nothing"
        featureless = [name for name, nodes in graph.nodes.items() if not nodes.attributes]
        if featureless and "x" in signature.attributes:
            given += f" (and no x for {', '.join(map(repr, featureless))})"
        message = f"the model failed on its own graph, given {given}: {summary(error)}"
        if signature.form != "data":
            message += f". {CUSTOM_METHOD_ADVICE}"
        elif ":" not in signature.method:
            message += (
                f". {signature.method} was given a Data. If it takes a tensor instead, name that"
                " tensor's attribute in inputs="
            )
        raise ModelError(message) from error


def _worth_naming(signature: Signature) -> list[str]:
    """List a model's inputs for a message, without the computed fields that any `Data` is given."""
    if signature.form != "data":
        return list(signature.inputs)
    return [name for name, source in signature.inputs.items() if source not in COMPUTED]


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
    structures = [name for name in (EDGE_INDEX, ADJ_T) if name in offered.data_fields]
    unstorable = unstorable_fields(data)
    model.on_data = lambda given: record_reads(given, read)
    try:
        for structure in structures:
            left_out = unstorable if structure == ADJ_T else unstorable | {ADJ_T}
            tried = {
                field: attribute
                for field, attribute in offered.data_fields.items()
                if attribute not in left_out
            }
            model.signature = offered.with_data_fields(tried)
            try:
                _first_run(model, data, None)
                break
            except ModelError:
                if not read & left_out:
                    raise
    finally:
        model.on_data = original_on_data
    if read & _READS_EVERY_FIELD:
        kept = {field for field in tried if field in read or tried[field] not in COMPUTED}
    else:
        kept = read | {structure}
    fields = offered.data_fields
    return offered.with_data_fields({field: fields[field] for field in fields if field in kept})
