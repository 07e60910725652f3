"""This module writes the values of a script's globals as source code.

The text is hashed into the model's version, so any change to its layout changes that version.
"""

import argparse
import ast
import inspect
import math
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData

from gnnserve.model.global_reads import Chain
from gnnserve.model.moving import names_a_device

# This limit admits a small tensor such as PNA's degree histogram, but not a graph.
_MAX_TENSOR_ELEMENTS = 16_384

# These calls only make a value, so it is safe to repeat them when the bundle is loaded.
_HARMLESS_CALLS = {
    *("dict", "list", "tuple", "set", "frozenset", "range", "int", "float", "len", "min", "max"),
    *("getLogger", "TypeVar", "namedtuple", "partial", "device", "is_available", "sqrt", "log"),
}


def chain_as_source(chain: Chain) -> str:
    """Return a read of a global as the user would write it, such as `data['user'].x`."""
    steps = (step if _is_subscript(step) or _is_call(step) else f".{step}" for step in chain)
    return "".join(steps).removeprefix(".")


def is_harmless(node: ast.stmt) -> bool:
    """Return whether a statement is an assignment that reads no file and trains no model."""
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return False
    calls = (child for child in ast.walk(node) if isinstance(child, ast.Call))
    return all(ast.unparse(call.func).rpartition(".")[2] in _HARMLESS_CALLS for call in calls)


def functions_of(value: Any) -> list[FunctionType]:
    """List the methods that were written in a class's body or, given a function, that function."""
    members = vars(value).values() if isinstance(value, type) else [value]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return [
        function
        for function in functions
        if function.__globals__.get("__name__") == value.__module__
    ]


def closure_of(value: Any) -> dict[str, Any]:
    """Return the variables that a function, or a class's methods, take from enclosing functions."""
    variables = {}
    for function in functions_of(value):
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            variables[name] = cell.cell_contents
    return variables


def literal(value: Any, name: str = "") -> str | None:
    """Return source that rebuilds a plain value, or None if the value is not plain.

    Plain values are scalars, text, small tensors, and containers or namespaces of plain values. The
    source may use the names `torch` and `SimpleNamespace`.

    A device is always written as the CPU, and `Model.to` later points it at the serving device.
    `name` is the variable's name, which shows whether text such as "cuda:0" means a device.
    """
    if names_a_device(name, value):
        return "torch.device('cpu')"
    if isinstance(value, np.generic):
        value = value.item()
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or kind in (bool, int, float, str, bytes, range, torch.dtype):
        return repr(value)
    if kind is torch.Tensor and 0 < value.numel() <= _MAX_TENSOR_ELEMENTS and not value.is_sparse:
        return f"torch.tensor({literal(value.tolist())}, dtype={value.dtype})"
    if kind in (argparse.Namespace, SimpleNamespace):
        fields = literal(vars(value))
        return f"SimpleNamespace(**{fields})" if fields else None
    if kind is dict:
        return _dict_literal(value)
    if kind in (list, tuple, set, frozenset):
        return _collection_literal(value)
    return None


def _dict_literal(value: dict[Any, Any]) -> str | None:
    pairs = [(literal(key), literal(item, str(key))) for key, item in value.items()]
    if not all(key and item for key, item in pairs):
        return None
    return "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}"


def _collection_literal(value: Any) -> str | None:
    items = [item for item in map(literal, value) if item]
    if len(items) != len(value):
        return None
    kind = type(value)
    if kind in (set, frozenset):
        items.sort()  # A set's order can vary between runs, but the captured text must not.
    as_list = f"[{', '.join(items)}]"
    return as_list if kind is list else f"{kind.__name__}({as_list})"


def stand_in(value: Any, chains: set[Chain]) -> str | None:
    """Return source for a stand-in: an object with only the plain values that `chains` read.

    For example, if the model reads only `dataset.num_classes`, the stand-in for `dataset` may be
    `SimpleNamespace(num_classes=7)`. Each chain holds the steps of one read, starting from `value`.
    Return None if a read fails, or ends at something that is not plain.
    """
    if () in chains:
        return None  # The code uses the object itself, and not only its parts.
    attributes = []
    items = []
    calls = []
    for step in sorted({chain[0] for chain in chains}):
        later_steps = {chain[1:] for chain in chains if chain[0] == step}
        source = _source_for_step(value, step, later_steps)
        if not source:
            return None
        if _is_subscript(step):
            key = step[1:-1]
            items.append(f"{key}: {source}")
        elif _is_call(step):
            calls.append(f"{step}: {source}")
        else:
            attributes.append(f"{step}={source}")
    if calls:
        # The stand-in for a method looks its result up by the arguments.
        return f"staticmethod(lambda *given: {{{', '.join(calls)}}}[given])"
    if items:
        # A subclass of dict can have both items and attributes.
        return f"type('StandIn', (dict,), dict({', '.join(attributes)}))({{{', '.join(items)}}})"
    return f"SimpleNamespace({', '.join(attributes)})"


def _source_for_step(value: Any, step: str, later_steps: set[Chain]) -> str | None:
    """Return a literal or a stand-in for what one step reads from `value`, if there is either."""
    try:
        found = _take_step(value, step)
    except Exception:
        # The read that failed may be in code that never runs, so it is not reported here.
        return None
    # A tensor such as `data.x` is part of the graph, and is never copied into the source. The
    # result of a call such as `data.y.max()` is only a fact about the graph, so it may be copied.
    is_graph_data = isinstance(found, torch.Tensor) and not _is_call(step)
    if not is_graph_data and (source := literal(found, step)):
        return source
    return stand_in(found, later_steps)


def _take_step(value: Any, step: str) -> Any:
    """Evaluate one step of a chain on `value`: a call, a subscript or an attribute look-up."""
    if _is_call(step) and isinstance(value.__self__, BaseData | torch.Tensor):
        return value(*ast.literal_eval(step))
    if _is_subscript(step) and isinstance(value, BaseData | tuple | list | dict):
        [key] = ast.literal_eval(step)
        if isinstance(value, HeteroData) and key not in (*value.node_types, *value.edge_types):
            raise KeyError(key)  # Indexing would add the missing type to the user's data.
        return value[key]
    return getattr(value, step)


def _is_call(step: str) -> bool:
    return step.startswith("(")


def _is_subscript(step: str) -> bool:
    return step.startswith("[")
