"""This module serves a model whose code reads its graph from a global.

Several of PyG's examples are written that way:

    def forward(self):
        return self.conv(data.x, data.edge_index)

A function that does so is called a *reader*. While the model runs, each reader is replaced by a
copy whose `data` is the current batch. The script's own `data` is never touched. A variable of an
enclosing function is treated as a global is.
"""

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeAlias

from torch.nn import Module

from gnnserve.model.global_reads import global_reads, graph_global
from gnnserve.model.source import is_installed

# This type maps each reader's name, such as "Net.forward", to the globals that hold its graph.
Readers: TypeAlias = dict[str, list[str]]


class GraphGlobals:
    """A `GraphGlobals` gives the current batch to the readers of one model.

    Attributes:
        was_read: This says whether a reader has been called with a batch.
    """

    def __init__(self, readers: Readers) -> None:
        self._readers = readers
        self._data: Any = None
        self._replacements: dict[FunctionType, Callable[..., Any]] = {}
        self.was_read = False

    def attach(self, module: Module) -> None:
        """Replace each method of the module and its layers that is a reader, or that calls one."""
        if not self._readers:
            return
        for layer in module.modules():
            for name, method in _methods_of(type(layer)).items():
                replacement = self.replacement(method)
                if replacement is not method:
                    vars(layer).setdefault(name, MethodType(replacement, layer))

    def replacement(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call in place of a function. For most, that is the function itself."""
        if not self._readers or not isinstance(function, FunctionType):
            return function
        if function not in self._replacements:
            names = {reader_name(each.__code__) for each in _with_helpers([function])}
            leads_to_a_reader = not names.isdisjoint(self._readers)
            self._replacements[function] = self._wrap(function) if leads_to_a_reader else function
        return self._replacements[function]

    @contextmanager
    def supplying(self, data: Any) -> Iterator[None]:
        """Give `data` to the readers within the context. Outside it, they run as written."""
        self._data = data
        try:
            yield
        finally:
            self._data = None

    def _wrap(self, function: FunctionType) -> Callable[..., Any]:
        graph_names = self._readers.get(reader_name(function.__code__), [])
        helpers = _helpers_of(function)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._data is None:
                return function(*args, **kwargs)
            if graph_names:
                self.was_read = True
            variables = {name: self.replacement(helper) for name, helper in helpers.items()}
            variables |= dict.fromkeys(graph_names, self._data)
            return _with_variables(function, variables)(*args, **kwargs)

        return call


def lone_reader(method: Callable[..., Any]) -> Readers:
    """Return the method as a reader if it takes only `self` and reads a graph. Else return {}."""
    bound_method = method.forward if isinstance(method, Module) else method
    function = getattr(bound_method, "__func__", None)
    if not isinstance(function, FunctionType):
        return {}
    code = inspect.unwrap(function).__code__
    name = graph_global(code)
    return {reader_name(code): [name]} if name else {}


def reader_name(code: CodeType) -> str:
    """Return a function's name as it is in captured source, which has no enclosing functions."""
    return code.co_qualname.rpartition("<locals>.")[2]


def users_functions(module: Module, function: Callable[..., Any] | None) -> list[FunctionType]:
    """List the user's own functions that a run of the module, or of `function`, may call."""
    classes = dict.fromkeys(type(layer) for layer in module.modules())
    roots = [method for cls in classes for method in _methods_of(cls).values()]
    if isinstance(function, FunctionType):
        roots.append(function)
    return list(filter(_is_users, _with_helpers(roots)))


def outer_variables(function: FunctionType) -> Mapping[str, Any]:
    """Return the variables that a function sees in enclosing functions and in its module."""
    return ChainMap(enclosed_variables(function), function.__globals__)


def enclosed_variables(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function takes from enclosing functions."""
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The enclosing function has not assigned the variable yet.
            enclosed[name] = cell.cell_contents
    return enclosed


def _methods_of(cls: type) -> dict[str, FunctionType]:
    """Return a class's plain methods by name, with inherited ones, and without special ones."""
    members = ChainMap(*(dict(vars(base)) for base in cls.__mro__))
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, FunctionType) and not name.startswith("__")
    }


def _is_users(function: FunctionType) -> bool:
    """Return whether a function is the user's own, or is a decorator's wrapper around one."""
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return not is_installed(function.__module__ or "", Path(code.co_filename))


def _helpers_of(function: FunctionType) -> dict[str, FunctionType]:
    """Return the functions that one of the user's functions names, by those names."""
    if not _is_users(function):
        return {}
    code = function.__code__
    variables = outer_variables(function)
    names = [chain[0] for chain in global_reads(code, code.co_freevars)]
    return {
        name: variables[name] for name in names if isinstance(variables.get(name), FunctionType)
    }


def _with_helpers(functions: list[FunctionType]) -> list[FunctionType]:
    """Return the functions, their helpers, the helpers of those, and so on."""
    found: dict[FunctionType, None] = {}
    waiting = list(functions)
    while waiting:
        function = waiting.pop()
        if function not in found:
            found[function] = None
            waiting += _helpers_of(function).values()
    return list(found)


def _with_variables(function: FunctionType, variables: dict[str, Any]) -> FunctionType:
    """Return a copy of a function that sees `variables` in place of its outer variables."""
    code = function.__code__
    closure = tuple(
        CellType(variables[name]) if name in variables else cell
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    )
    scope = function.__globals__ | variables
    copy = FunctionType(code, scope, argdefs=function.__defaults__, closure=closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
