"""Writes the values of a script's globals as source code."""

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

_MAX_TENSOR_ELEMENTS = 16_384  # room for PNA's degree histogram, and not for a graph

# Calls that only make a value, and so may be repeated when the bundle is loaded.
_HARMLESS_CALLS = {
    *("dict", "list", "tuple", "set", "frozenset", "range", "int", "float", "len", "min", "max"),
    *("getLogger", "TypeVar", "namedtuple", "partial", "device", "is_available", "sqrt", "log"),
}


def spelled(chain: Chain) -> str:
    return "".join(step if step[0] in "[(" else f".{step}" for step in chain).removeprefix(".")


def is_harmless(node: ast.stmt) -> bool:
    """Whether a statement is an assignment that reads no file and trains no model."""
    return isinstance(node, ast.Assign | ast.AnnAssign) and all(
        ast.unparse(call.func).rpartition(".")[2] in _HARMLESS_CALLS
        for call in ast.walk(node)
        if isinstance(call, ast.Call)
    )


def functions_of(value: Any) -> list[FunctionType]:
    """A function itself, or the methods that were written in a class's body."""
    members = vars(value).values() if isinstance(value, type) else [value]
    found = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return [f for f in found if f.__globals__.get("__name__") == value.__module__]


def closure_of(value: Any) -> dict[str, Any]:
    return {
        name: cell.cell_contents
        for function in functions_of(value)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        )
    }


def literal(value: Any, name: str = "") -> str | None:
    """Source that rebuilds a plain value, or None if the value is not plain.

    It may name `torch` and `SimpleNamespace`. A device is always written as the CPU:
    `Model.to` points it at the device that serves.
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
        return fields and f"SimpleNamespace(**{fields})"
    if kind is dict:
        pairs = [(literal(key), literal(item, str(key))) for key, item in value.items()]
        if all(key and item for key, item in pairs):
            return "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}"
    if kind in (list, tuple, set, frozenset):
        items = [item for item in map(literal, value) if item]
        if len(items) == len(value):
            listed = f"[{', '.join(items if kind in (list, tuple) else sorted(items))}]"
            return listed if kind is list else f"{kind.__name__}({listed})"
    return None


def stand_in(value: Any, chains: set[Chain]) -> str | None:
    """Source for an object with just the plain values that `chains` read from `value`."""
    if () in chains:
        return None
    attributes, items, calls = [], [], []
    for step in sorted({chain[0] for chain in chains}):
        try:
            found = _take(value, step)
        except Exception:  # the code that takes this step may never run
            return None
        rest = {chain[1:] for chain in chains if chain[0] == step}
        is_data = isinstance(found, torch.Tensor) and step[0] != "("  # and not a fact about it
        plain = None if is_data else literal(found, step)
        if not (source := plain or stand_in(found, rest)):
            return None
        if step[0] == "[":
            items.append(f"{step[1:-1]}: {source}")
        elif step[0] == "(":
            calls.append(f"{step}: {source}")
        else:
            attributes.append(f"{step}={source}")
    if calls:
        return f"staticmethod(lambda *given: {{{', '.join(calls)}}}[given])"
    if items:
        return f"type('StandIn', (dict,), dict({', '.join(attributes)}))({{{', '.join(items)}}})"
    return f"SimpleNamespace({', '.join(attributes)})"


def _take(value: Any, step: str) -> Any:
    if step[0] == "(" and isinstance(value.__self__, BaseData | torch.Tensor):
        return value(*ast.literal_eval(step))
    if step[0] == "[" and isinstance(value, BaseData | tuple | list | dict):
        [key] = ast.literal_eval(step)
        if isinstance(value, HeteroData) and key not in (*value.node_types, *value.edge_types):
            raise KeyError(key)  # or it would make that type
        return value[key]
    return getattr(value, step)
