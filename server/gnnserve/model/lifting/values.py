"""Which globals a piece of code reads, and how to write their values as source."""

import argparse
import ast
import dis
import inspect
import math
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

Chain = tuple[str, ...]  # a global and the attributes taken from it: ("args", "hidden")

_MAX_TENSOR_ELEMENTS = 16_384  # room for PNA's degree histogram, and not for a graph

# Calls that only make a value, and so may be repeated when the bundle is loaded.
_HARMLESS_CALLS = {
    *("dict", "list", "tuple", "set", "frozenset", "range", "int", "float", "len", "min", "max"),
    *("getLogger", "TypeVar", "namedtuple", "partial", "device", "is_available", "sqrt", "log"),
}


def global_reads(source: str | CodeType) -> Iterator[Chain]:
    """Bytecode tells a global `data` from a parameter of the same name, as a syntax tree cannot."""
    code = compile(source, "<lifted>", "exec") if isinstance(source, str) else source
    chain: list[str] = []
    stored = set()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if chain and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(name)
            continue
        if chain:
            yield tuple(chain)
        is_global = operation == "LOAD_GLOBAL" or (operation == "LOAD_NAME" and name not in stored)
        chain = [name] if is_global else []
        if operation == "STORE_NAME":
            stored.add(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_reads(constant)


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
    if isinstance(value, torch.device) or (
        "device" in name.lower() and re.fullmatch(r"cpu|mps|cuda(:\d+)?", str(value))
    ):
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
    """Source for an object with just the plain attributes that `chains` read from `value`."""
    if () in chains:
        return None
    fields = []
    for name in sorted({chain[0] for chain in chains}):
        field = getattr(value, name, ...)
        rest = {chain[1:] for chain in chains if chain[0] == name}
        plain = None if isinstance(field, torch.Tensor) else literal(field, name)
        if not (source := plain or stand_in(field, rest)):
            return None
        fields.append(f"{name}={source}")
    return f"SimpleNamespace({', '.join(fields)})"
