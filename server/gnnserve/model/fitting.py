"""Fits a model to its graph, by running it: what it reads, and whether a small graph will do."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch_geometric.data import Data

from gnnserve.errors import GnnServeError, ModelError, summary
from gnnserve.graph.convert import ADJ_T, EDGE_INDEX, TABLE_ROW, level_of, to_graph
from gnnserve.graph.specimen import make_specimen
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import TOLERANCE, deviation
from gnnserve.model.recipe import load_weights, match_precision
from gnnserve.model.runner import Model, float_dtype
from gnnserve.model.signature import NUM_NODES, Signature, bind, find_method, parameters_of


@dataclass(frozen=True)
class Calling:
    """What the user said about calling the model: `pack`'s method, output and inputs."""

    method: str
    function: Callable[..., Any] | None
    output: int | str | None
    inputs: Mapping[str, str | None]


@dataclass(frozen=True)
class Fit:
    model: Model
    graph: Graph
    witness: Graph  # a specimen, or `graph` itself if the model runs on no other
    answers: Tensor  # the model's, on the witness


def fit(
    module: Module,
    data: Data,
    ids: Any,
    calling: Calling,
    weights: Mapping[str, Tensor] | None = None,
) -> Fit:
    """Take over `module`, and load `weights` into it if given. Raises ModelError or DataError."""
    signature = replace(bind(module, data, calling.method, calling.inputs), output=calling.output)
    if getattr(data.get(ADJ_T), "layout", None) == torch.sparse_coo:
        signature = replace(signature, sparse_layout="coo")
    model = Model(module, signature, calling.function)
    with torch.random.fork_rng(devices=[]):
        match_precision(module, weights or {})
        if signature.form == "data":
            model.signature = _keep_fields_read(model, data)
        fitted = _first_run(model, data, ids)
        if weights is not None:  # only now, when the lazy layers are built
            load_weights(module, weights)
            fitted = replace(fitted, answers=model.run_on(fitted.witness))
        if deviation(model.run_on(fitted.witness), fitted.answers) > TOLERANCE / 10:
            raise ModelError(
                "the model gives different answers to the same input, even in eval mode. The usual"
                " cause is F.dropout without training=self.training"
            )
        _refuse_to_guess(fitted, data, calling)
    return fitted


def _graph_for(model: Model, data: Data, ids: Any = None) -> Graph:
    return to_graph(data, ids, model.signature.attributes, float_dtype(model.module))


def _first_run(model: Model, data: Data, ids: Any) -> Fit:
    """Run on a specimen if the model can, so that packing needs no pass over a huge graph."""
    plain = replace(model.signature, tables=())
    state = [*model.module.named_parameters(), *model.module.named_buffers()]
    tables = tuple(k for k, t in state if not is_lazy(t) and t.shape[:1] == (data.num_nodes,))
    # A model that is given n_id looks its rows up itself.
    signatures = [replace(plain, tables=tables), plain][not tables :]
    for model.signature in signatures[:: -1 if "n_id" in plain.inputs else 1]:
        graph = _graph_for(model, data, ids)
        witness = make_specimen(graph).graph
        try:
            return Fit(model, graph, witness, model.run_on(witness))
        except Exception:
            continue  # the whole graph will show whether that was the specimen's fault
    model.signature = plain
    graph = _graph_for(model, data, ids)
    try:
        return Fit(model, graph, graph, model.run_on(graph))
    except GnnServeError:
        raise
    except Exception as error:
        given = ", ".join(plain.inputs) or "nothing"
        raise ModelError(
            f"the model failed on its own graph, given {given}: {summary(error)}"
        ) from error


def _keep_fields_read(model: Model, data: Data) -> Signature:
    """Drop the fields that the model never looks at, such as labels and masks."""
    offered, read = model.signature, {NUM_NODES}

    class Watched(Data):  # type: ignore[misc]
        def __getattr__(self, name: str) -> Any:
            read.add(name)
            return super().__getattr__(name)

        def __getitem__(self, name: str) -> Any:
            read.add(name)
            return super().__getitem__(name)

    def only(keep: Callable[[str, str | None], bool]) -> Signature:
        return replace(offered, inputs={k: to for k, to in offered.inputs.items() if keep(k, to)})

    # A graph has one structure. If the data holds both, adj_t is used only if it is asked for.
    structures = [name for name in (EDGE_INDEX, ADJ_T) if name in offered.inputs]
    unfit = set(_unstorable(data, offered))
    model.data_type = Watched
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
        model.data_type = Data
    if read & {"to_dict", "items", "values", "to_namedtuple"}:
        return model.signature
    return only(lambda name, _: name in read or name == structure)


def _unstorable(data: Data, signature: Signature) -> Iterator[str]:
    """The attributes that are an error only if the model reads them."""
    for name in signature.attributes:
        if name not in (EDGE_INDEX, ADJ_T, TABLE_ROW, "x"):
            value = data[name]
            if (
                not isinstance(value, int | float | str)
                and getattr(value, "layout", None) != torch.strided
            ):
                yield name


def _refuse_to_guess(fitted: Fit, data: Data, calling: Calling) -> None:
    """Ask, if the model may have been trained with an edge attribute that it is not being given."""
    model, signature = fitted.model, fitted.model.signature
    if signature.form != "keywords":
        return
    unbound = [
        name
        for name in parameters_of(find_method(model.module, signature.method))
        if name not in signature.inputs and (name.startswith("edge_") or "weight" in name)
    ]
    attributes = [name for name in data.keys() if level_of(data, name) == "edge"]  # noqa: SIM118
    if not unbound or not attributes:
        return

    def changes_answers(inputs: dict[str, str | None], added: str) -> bool:
        try:
            names = [*signature.attributes, added]
            graph = to_graph(data, None, names, float_dtype(model.module))
            graph = graph if fitted.witness is fitted.graph else make_specimen(graph).graph
            before = model.run_on(graph)
            model.signature = replace(signature, inputs=inputs)
            return deviation(model.run_on(graph), before) > 0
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
