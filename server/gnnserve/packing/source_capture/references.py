"""This module writes expressions for the classes and functions that a script's globals hold.

For example, a script may have chosen `Layer = GCNConv` in an `if`, or may have filled a dict with
its models. The bundle does not repeat those steps. It assigns the value that they led to.
"""

import ast
import sys
from collections import OrderedDict
from functools import partial, reduce
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from gnnserve.model.source import is_installed
from gnnserve.packing.source_capture import literals
from gnnserve.packing.source_capture.library import Library
from gnnserve.packing.source_capture.locating import find_lambda
from gnnserve.packing.source_capture.script import Definition, Script, Statement

# A function that is written in C often names a private module, or none. These are its likely homes.
_PUBLIC_HOMES = ("torch", "torch.nn.functional", "torch.special", "torch.linalg", "numpy")


class References:
    """A `References` writes expressions to go in one script, and records what they need.

    Attributes:
        imports: These lines must run before the expressions.
        definitions: These statements of the script must run before the expressions.
        decorating_modules: The expressions name a decorated definition in each of these other
            modules of the user's.
    """

    def __init__(self, script: Script, library: Library) -> None:
        self._script = script
        self._library = library
        self.imports: set[str] = set()
        self.definitions: list[Statement] = []
        self.decorating_modules: set[str] = set()

    def literal(self, value: Any) -> str | None:
        """Return source for a value that may hold classes and functions, or None if it has none."""
        return literals.literal(value, refer=self.expression)

    def expression(self, value: Any) -> str | None:
        """Return source for a class, a function or an installed module. Otherwise return None."""
        if type(value) is partial:
            return self._call(partial, [value.func, *value.args], value.keywords)
        if type(value) is OrderedDict:
            return self._call(OrderedDict, [dict(value)], {})
        if _is_plain_activation(value):
            return f"{self.expression(type(value))}({value.extra_repr()})"
        if isinstance(value, ModuleType):
            return self._installed_module(value)
        if not callable(value) or not isinstance(getattr(value, "__name__", None), str):
            return None
        module = getattr(value, "__module__", None) or ""
        if module == self._script.running_name:
            return self._lambda(value) if value.__name__ == "<lambda>" else self._own(value)
        if module and module != "__main__" and (origin := self._library.find(module)):
            return self._from_users_module(value, origin)
        return self._from_installed_package(value, module)

    def _call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> str | None:
        positional = self.literal(args)
        named = self.literal(keywords)
        if not positional or not named:
            return None
        return f"{self.expression(function)}(*{positional}, **{named})"

    def _own(self, value: Any) -> str | None:
        """Return the name under which the script itself defines a class or a function."""
        script = self._script
        for name, other in script.values.items():
            # A decorator may have given the function another `__name__` than its `def` has.
            bindings = script.bindings(name) if other is value else []
            if bindings and all(isinstance(binding.node, Definition) for binding in bindings):
                self.definitions += bindings
                return name
        qualname = getattr(value, "__qualname__", value.__name__)
        script.add_enclosing_scopes(qualname)
        path: str = qualname.rpartition(".<locals>.")[2]
        name, _, attributes = path.partition(".")
        definitions = [it for it in script.bindings(name) if isinstance(it.node, Definition)]
        if not definitions:
            return None
        if not attributes:
            script.values.setdefault(name, value)
        if _at(script.values.get(name), attributes) is not value:
            return None
        self.definitions += definitions
        return path

    def _lambda(self, function: FunctionType) -> str | None:
        """Return a lambda's source, with the values that it took from its surroundings."""
        node = find_lambda(function)
        if node is None:
            return None
        defaults = [self.literal(default) for default in function.__defaults__ or ()]
        keyword_defaults = {
            name: self.literal(default) for name, default in (function.__kwdefaults__ or {}).items()
        }
        enclosed = {name: self.literal(it) for name, it in literals.closure_of(function).items()}
        if None in (*defaults, *keyword_defaults.values(), *enclosed.values()):
            return None
        node.args.defaults = [_parsed(default) for default in defaults]
        node.args.kw_defaults = [
            _parsed(keyword_defaults[parameter.arg]) if parameter.arg in keyword_defaults else None
            for parameter in node.args.kwonlyargs
        ]
        if not enclosed:
            return f"({ast.unparse(node)})"
        parameters = ", ".join(f"{name}={source}" for name, source in enclosed.items())
        return f"(lambda {parameters}: {ast.unparse(node)})()"

    def _from_users_module(self, value: Any, origin: Script) -> str | None:
        path = getattr(value, "__qualname__", value.__name__)
        if _at(sys.modules.get(value.__module__), path) is not value:
            return None
        bindings = origin.bindings(path)
        if any(getattr(binding.node, "decorator_list", None) for binding in bindings):
            self.decorating_modules.add(origin.name)
        return self._imported(origin.name, path)

    def _from_installed_package(self, value: Any, module: str) -> str | None:
        """Import a value from the outermost package that has it, such as `torch_geometric.nn`."""
        parts = module.split(".")
        packages = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
        name = value.__name__
        paths = (name, getattr(value, "__qualname__", name), f"Tensor.{name}")
        for home in (*_PUBLIC_HOMES, *packages):
            found = sys.modules.get(home)
            if found and _is_installed(found):
                for path in paths:
                    if path.partition(".")[0] in vars(found) and _at(found, path) is value:
                        return self._imported(home, path)
        return None

    def _installed_module(self, module: ModuleType) -> str | None:
        if not _is_installed(module):
            return None
        alias = _alias(module.__name__)
        self.imports.add(f"import {module.__name__} as {alias}")
        return alias

    def _imported(self, module: str, path: str) -> str:
        """Import the first name of a dotted path from a module, and return the path's source."""
        name = path.partition(".")[0]
        alias = _alias(f"{module}.{name}")
        self.imports.add(f"from {module} import {name} as {alias}")
        return alias + path.removeprefix(name)


def _alias(dotted_name: str) -> str:
    """Return a name to import something under, which the script is unlikely to have used."""
    return "_" + dotted_name.replace(".", "_")


def _at(holder: Any, path: str) -> Any:
    """Return what a dotted path leads to, or None. An empty path leads to the holder itself."""
    names = filter(None, path.split("."))
    return reduce(lambda found, name: getattr(found, name, None), names, holder)


def _parsed(source: str | None) -> ast.expr:
    assert source
    return ast.parse(source, mode="eval").body


def _is_installed(module: ModuleType) -> bool:
    return is_installed(module.__name__, Path(getattr(module, "__file__", None) or "").resolve())


def _is_plain_activation(value: Any) -> bool:
    """Return whether a value is a layer such as `ReLU()`, whose `repr` constructs an equal one."""
    is_activation = type(value).__module__ == nn.ReLU.__module__ or type(value) is nn.Identity
    return is_activation and not value.state_dict()
