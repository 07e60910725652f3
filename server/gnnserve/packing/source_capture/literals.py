"""This module writes the values of a script's globals as source code.

The model's version is a hash that covers the source written here. So changing even the layout of
that source, such as its spacing, changes the version of the models that are packed afterwards.
"""

import argparse
import ast
import inspect
import math
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData

from gnnserve.model.global_reads import Chain
from gnnserve.model.graph_global import enclosed_variables
from gnnserve.model.moving import names_a_device

# A function of this type returns source for a value that is not plain, such as a class, or None.
Refer: TypeAlias = Callable[[Any], str | None]

# A global tensor is written into the source only if it has at most this many elements. That is
# enough for a small tensor such as PNA's degree histogram, but not for a graph's data.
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


def is_harmless(node: ast.AST) -> bool:
    """Return whether code is an assignment or an expression that looks safe to run in a bundle.

    It may call only the functions named in `_HARMLESS_CALLS`, which read no file and train nothing.
    """
    if isinstance(node, ast.stmt) and not isinstance(node, ast.Assign | ast.AnnAssign):
        return False
    if isinstance(node, ast.Lambda):
        return is_harmless(node.args)  # Making a lambda does not run its body.
    if isinstance(node, ast.Call):
        function_name = ast.unparse(node.func).rpartition(".")[2]
        if function_name not in _HARMLESS_CALLS:
            return False
    return all(map(is_harmless, ast.iter_child_nodes(node)))


def functions_of(value: Any) -> list[FunctionType]:
    """Return the methods that are written in a class's body. For a function, return `[value]`."""
    members = vars(value).values() if isinstance(value, type) else [value]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return [
        function
        for function in functions
        # IPython's `%run` deletes a script's `__name__` once the script has ended.
        if isinstance(function, FunctionType)
        and function.__globals__.get("__name__", "__main__") == value.__module__
    ]


def closure_of(value: Any) -> dict[str, Any]:
    """Return the variables that a function, or a class's methods, take from enclosing functions."""
    variables = {}
    for function in functions_of(value):
        variables.update(enclosed_variables(function))
    return variables


def literal(value: Any, name: str = "", refer: Refer | None = None) -> str | None:
    """Return source that rebuilds a plain value, or None if the value is not plain.

    Plain values are scalars, text, small tensors, and containers or namespaces of plain values. The
    source may use the names `torch` and `SimpleNamespace`.

    A device is always written as the CPU. When the model is served, `Model.to` replaces that value
    with the serving device.

    `name` is the name of the variable that holds `value`. It is used to judge whether text such as
    "cuda:0" means a device. If `refer` is given, it writes each value that is not plain.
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
        fields = literal(vars(value), refer=refer)
        return f"SimpleNamespace(**{fields})" if fields else None
    if kind is dict:
        return _dict_literal(value, refer)
    if kind in (list, tuple, set, frozenset):
        return _collection_literal(value, refer)
    return refer(value) if refer else None


def _dict_literal(value: dict[Any, Any], refer: Refer | None) -> str | None:
    pairs = [
        (literal(key, refer=refer), literal(item, str(key), refer)) for key, item in value.items()
    ]
    if not all(key and item for key, item in pairs):
        return None
    return "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}"


def _collection_literal(value: Any, refer: Refer | None) -> str | None:
    items = [source for item in value if (source := literal(item, refer=refer))]
    if len(items) != len(value):
        return None
    kind = type(value)
    if kind in (set, frozenset):
        items.sort()  # A set's order can vary between runs, but the captured text must not.
    as_list = f"[{', '.join(items)}]"
    return as_list if kind is list else f"{kind.__name__}({as_list})"


def stand_in(value: Any, chains: set[Chain], refer: Refer | None = None) -> str | None:
    """Return source for a stand-in: an object with only the plain values that `chains` read.

    For example, if the model reads only `dataset.num_classes`, the stand-in for `dataset` may be
    `SimpleNamespace(num_classes=7)`. Each chain lists the attributes, subscripts and calls that one
    read applies to `value`. Here, the only chain is ("num_classes",).

    Return None if a read fails, or if it ends at a value that `literal` cannot write as source.
    """
    if () in chains:
        return None  # The code uses the object itself, and not only its parts.
    attributes = []
    items = []
    calls = []
    for step in sorted({chain[0] for chain in chains}):
        later_steps = {chain[1:] for chain in chains if chain[0] == step}
        source = _source_for_step(value, step, later_steps, refer)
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
        # `value` is a method. Its stand-in is a function that looks its arguments up in a dict,
        # which holds the real method's result for each call that the code makes.
        return f"staticmethod(lambda *given: {{{', '.join(calls)}}}[given])"
    if items:
        # The code uses subscripts, as in `data["user"]`, and may read attributes too. An instance
        # of a subclass of dict supports both.
        return f"type('StandIn', (dict,), dict({', '.join(attributes)}))({{{', '.join(items)}}})"
    return f"SimpleNamespace({', '.join(attributes)})"


def _source_for_step(
    value: Any, step: str, later_steps: set[Chain], refer: Refer | None
) -> str | None:
    """Return source for what one step, such as an attribute look-up, reads from `value`.

    The source is a literal if possible. Otherwise it is a stand-in object that supports the reads
    in `later_steps`. Return None if neither can be written.
    """
    try:
        found = _take_step(value, step)
    except Exception:
        # The read that failed may be in code that never runs, so it is not reported here.
        return None
    # A tensor such as `data.x` is part of the graph, and is never copied into the source. The
    # result of a call such as `data.y.max()` is only a fact about the graph, so it may be copied.
    is_graph_data = isinstance(found, torch.Tensor) and not _is_call(step)
    if not is_graph_data and (source := literal(found, step, refer)):
        return source
    return stand_in(found, later_steps, refer)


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
