"""This module deals with a model's optional parameters, which training may or may not have used."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import replace

from gnnserve.device import numpy_dtype
from gnnserve.errors import ModelError
from gnnserve.graph.convert import (
    ADJ_T,
    EDGE_INDEX,
    TABLE_ROW,
    AnyData,
    fields_of,
    to_graph,
    with_table_rows,
)
from gnnserve.graph.precision import float_types, with_float_types
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model.accuracy import TOLERANCE, Outputs, worst_deviation
from gnnserve.model.bound import BoundModel
from gnnserve.model.loader_fields import (
    BATCH_SIZE,
    COMPUTED,
    LOADER_FIELDS,
    NUM_NODES,
    TOTAL_NODES,
)
from gnnserve.model.runner import Model, float_dtype
from gnnserve.model.signature import DATA, Inputs, find_method, parameters_of
from gnnserve.packing.fields_read import unstorable_fields
from gnnserve.sampling.probe_graph import make_probe_graph

# Nobody is surprised that a model is given these, even if its parameters for them are optional.
_ALWAYS_MEANT = {"x", EDGE_INDEX, ADJ_T, TABLE_ROW, DATA, *COMPUTED}


def fallback_inputs(model: Model) -> list[Inputs]:
    """List other inputs to try, for a model that fails with those of its signature.

    An optional parameter such as `batch_size` is at first left at its default, because it may mean
    something other than a loader's field. In PyG's own models, it is the number of graphs. A
    heterogeneous model's `batch_size` may be either a dict by node type or a single number.
    """
    signature = model.signature
    inputs = dict(signature.inputs)
    for name in _defaults(model):
        field_name = name.removesuffix("_dict") if signature.typed else name
        if field_name in LOADER_FIELDS:
            inputs.setdefault(name, LOADER_FIELDS[field_name])
    fallbacks = [inputs]
    if signature.typed and inputs.get(BATCH_SIZE) == NUM_NODES:
        fallbacks.append(inputs | {BATCH_SIZE: TOTAL_NODES})
    return [fallback for fallback in fallbacks if fallback != signature.inputs]


def replace_default_batch_size(bound: BoundModel) -> None:
    """Give the model the real `batch_size` in place of a default, if its answers stay the same.

    A default such as 1024 cuts no rows off a small probe graph, but would cut a larger batch.
    """
    model = bound.model
    if BATCH_SIZE in model.signature.inputs or _defaults(model).get(BATCH_SIZE) is None:
        return
    size = TOTAL_NODES if model.signature.typed else NUM_NODES
    inputs = model.signature.inputs | {BATCH_SIZE: size}
    answers = _answers_with(model, inputs, bound.golden_graph)
    if answers and worst_deviation(answers, bound.answers) <= TOLERANCE:
        model.signature = replace(model.signature, inputs=inputs)


def warn_of_guessed_inputs(bound: BoundModel, chosen: Mapping[str, str | None]) -> None:
    """Warn of each optional parameter that was bound by its name alone, and that changes answers.

    For example, `data` may have an `edge_weight` that the training script never passed to the
    model. `chosen` holds the inputs that the user has named.
    """
    model = bound.model
    inputs = model.signature.inputs
    for name in _defaults(model):
        attribute = inputs.get(name)
        if not attribute or attribute in _ALWAYS_MEANT or name in chosen:
            continue
        without = {other: given for other, given in inputs.items() if other != name}
        answers = _answers_with(model, without, bound.golden_graph)
        if answers and worst_deviation(answers, bound.answers) > TOLERANCE:
            warnings.warn(
                f"{model.signature.method} takes an optional {name}, and is given data.{attribute},"
                " which changes its answers. If the model was trained with it, pass"
                f' inputs={{"{name}": "{attribute}"}}. If not, pass inputs={{"{name}": None}}.'
                " Or pass expect= to have the answers checked",
                stacklevel=_callers_stack_level(),
            )


def refuse_ambiguous_edge_attributes(
    bound: BoundModel, data: AnyData, chosen: Mapping[str, str | None]
) -> None:
    """Raise ModelError if it is unclear whether the model should be given an edge attribute.

    For example, suppose that `forward` has an optional `edge_weight`, and that nothing uses
    `data.edge_attr`. The user may have passed `edge_attr` as `edge_weight` in training. If doing so
    changes the answers, only the user can say which way of calling the model is right.
    """
    signature = bound.model.signature
    unbound = [
        name
        for name in _defaults(bound.model)
        if name not in signature.inputs and (name.startswith("edge_") or "weight" in name)
    ]
    if not unbound:
        return

    for attribute in _edge_attributes(data, signature.typed):
        if attribute in chosen.values() or attribute in signature.data_fields.values():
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


def _defaults(model: Model) -> dict[str, object]:
    """Return the default of each optional parameter, if the model is called with keywords."""
    if model.signature.form != "keywords":
        return {}
    parameters = parameters_of(find_method(model.module, model.signature.method))
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }


def _edge_attributes(data: AnyData, typed: bool) -> list[str]:
    """List the names of the edge attributes in `data`, other than `edge_index` and `adj_t`."""
    excluded = {EDGE_INDEX, ADJ_T}
    if typed:
        # The edge stores of a HeteroData may also hold link labels, which are not edge attributes.
        excluded |= unstorable_fields(data)
    names = (name for owner, name, _ in fields_of(data) if isinstance(owner, EdgeType))
    return [name for name in dict.fromkeys(names) if name not in excluded]


def _changes_answers(
    bound: BoundModel, data: AnyData, inputs: Inputs, extra_attribute: str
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
    except Exception:
        return True
    after = _answers_with(model, inputs, graph)
    return after is None or worst_deviation(after, before) > 0


def _answers_with(model: Model, inputs: Inputs, graph: Graph) -> Outputs | None:
    """Return the model's outputs on a graph if it is given `inputs`, or None if it then fails."""
    signature = model.signature
    model.signature = replace(signature, inputs=inputs)
    try:
        return model.run_on(graph)
    except Exception:
        return None
    finally:
        model.signature = signature


def _callers_stack_level() -> int:
    """Return the `stacklevel` at which a warning points at the user's own call of gnnserve."""
    level = 0
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("gnnserve."):
        level += 1
        frame = frame.f_back
    return level
