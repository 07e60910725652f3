"""Which of the graph's attributes goes to which of the model's parameters."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

from torch.nn import Module
from torch_geometric.data import Data

from gnnserve.errors import ModelError
from gnnserve.graph.convert import ADJ_T, EDGE_INDEX, TABLE_ROW

NUM_NODES = "num_nodes"  # always that of the graph that the model is running on

_DATA_NAMES = {"data", "batch", "graph", "g", "batch_data", "batched_data", "graph_data"}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Signature:
    """How to call the model. A bundle stores it as it stands.

    Attributes:
        method: A dotted path on the model, or "module:function" for function(model, data).
        form: Whether the inputs are passed by keyword, by position, or as the fields of a `Data`.
        inputs: The graph attribute for each parameter or field. None passes None.
        output: The index or key to take from the result.
        sparse_layout: "csr" or "coo": how the model was given `adj_t`.
        tables: The model's tensors that have a row for each node and are used whole. On a
            subgraph, they are cut down to its rows.
    """

    method: str
    form: Literal["keywords", "positions", "data"]
    inputs: dict[str, str | None]
    output: int | str | None = None
    sparse_layout: str = "csr"
    tables: tuple[str, ...] = ()

    @property
    def attributes(self) -> list[str]:
        """What must be stored with the graph."""
        names = [*self.inputs.values(), TABLE_ROW if self.tables else None]
        return list(dict.fromkeys(name for name in names if name and name != NUM_NODES))


def find_method(module: Module, path: str) -> Callable[..., Any]:
    try:
        method: Callable[..., Any] = reduce(getattr, path.split("."), module)
    except AttributeError as error:
        raise ModelError(f"method is {path!r}, but {error}") from None
    if not callable(method):
        raise ModelError(f"method is {path!r}, which cannot be called")
    return module if path == "forward" else method


def parameters_of(method: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The named parameters. An autoencoder's `encode(*args)` has those of its encoder."""
    function = method.forward if isinstance(method, Module) else method
    found = inspect.signature(function).parameters
    named = {name: each for name, each in found.items() if each.kind not in _VARIADIC}
    encoder = getattr(getattr(function, "__self__", None), "encoder", None)
    return parameters_of(encoder) if found and not named and encoder else named


def bind(module: Module, data: Data, method: str, chosen: Mapping[str, str | None]) -> Signature:
    """Bind by name, except where `chosen` says otherwise. Raises ModelError.

    A model that takes a `Data` is offered every field, as only running it shows what it reads.
    """
    offered: dict[str, str | None] = {"n_id": TABLE_ROW, NUM_NODES: NUM_NODES}
    offered |= {name: name for name in data.keys()}  # noqa: SIM118 (a Data iterates over pairs)
    structure = ADJ_T if ADJ_T in data and EDGE_INDEX not in data else EDGE_INDEX
    parameters = {} if ":" in method else parameters_of(find_method(module, method))
    required = [name for name, each in parameters.items() if each.default is each.empty]
    first = next(iter(parameters), "")

    takes_data = ":" in method or (
        set(required) <= {first}
        and (chosen.get(first) == "data" or _is_data(parameters.get(first)))
    )
    picked = {name: to for name, to in chosen.items() if not (takes_data and name == first)}
    for name, attribute in picked.items():
        if attribute is not None and attribute not in {*offered, EDGE_INDEX}:
            raise ModelError(f"inputs binds {name} to {attribute!r}, but {_has(data)}")
        if parameters and not takes_data and name not in parameters:
            raise ModelError(f"inputs names {name!r}, but {method} takes {', '.join(parameters)}")
    picked = {name: to and offered.get(to, to) for name, to in picked.items()}
    if takes_data:
        return Signature(method, "data", {structure: structure} | offered | picked)
    if not parameters:  # forward(*args)
        return Signature(method, "positions", picked or {"x": "x", structure: structure})

    offered = {EDGE_INDEX: structure, ADJ_T: structure} | offered
    inputs = {name: offered[name] for name in parameters if name in offered} | picked
    if unbound := [name for name in required if name not in inputs]:
        example = ", ".join(f'"{name}": ...' for name in unbound)
        raise ModelError(
            f"{method} needs {', '.join(unbound)}, but {_has(data)}. Pass inputs={{{example}}}"
            " with an attribute's name, or None, for each"
        )
    return Signature(
        method, "keywords", {name: inputs[name] for name in parameters if name in inputs}
    )


def _is_data(parameter: inspect.Parameter | None) -> bool:
    if parameter is None:
        return False
    kind = getattr(parameter.annotation, "__name__", parameter.annotation)
    return parameter.name in _DATA_NAMES or kind in ("Data", "Batch")


def _has(data: Data) -> str:
    return f"data has only {', '.join(sorted(data.keys()))}"
