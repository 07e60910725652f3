"""This module finds the script that defines a class or a function."""

import ast
import linecache
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gnnserve.errors import ModelError
from gnnserve.model.source import is_installed
from gnnserve.packing.source_capture import literals
from gnnserve.packing.source_capture.library import Library
from gnnserve.packing.source_capture.script import Script, Statement


class Location(NamedTuple):
    """A `Location` says where a name is defined. `script` is None for an installed package."""

    script: Script | None
    module: str
    name: str


def locate(library: Library, target: str | Callable[..., Any]) -> Location:
    """Locate a class, a function, or a reference such as "file.py:name".

    Raises:
        ModelError: The target is none of those, or its source cannot be found.
    """
    if not isinstance(target, str):
        return _locate_by_value(library, target)
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise ModelError(f"{target!r} must be 'file.py:name' or 'package.module:name'")
    is_file = place.endswith((".py", ".ipynb"))
    script = library.from_file(Path(place)) if is_file else library.find(place)
    return Location(script, script.name if script else place, name)


def find_lambda(function: Any) -> ast.Lambda | None:
    """Return the syntax tree of a lambda, or None if its source is not available."""
    code = function.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:
        return None
    on_its_line = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
    ]
    if len(on_its_line) == 1:
        return on_its_line[0]
    # Each instruction records the part of the source that it came from. `ast.walk` lists a lambda
    # before those inside it, so the last match is the innermost.
    spans = [span for span in code.co_positions() if None not in span]
    matches = [node for node in on_its_line if any(_covers(node.body, span) for span in spans)]
    return matches[-1] if matches else None


def _covers(node: Any, span: tuple[Any, ...]) -> bool:
    line, end_line, column, end_column = span
    starts_inside = (node.lineno, node.col_offset) <= (line, column)
    ends_inside = (end_line, end_column) <= (node.end_lineno, node.end_col_offset)
    return starts_inside and ends_inside and (line, column) < (end_line, end_column)


def _locate_by_value(library: Library, target: Any) -> Location:
    if not hasattr(target, "__qualname__"):
        raise ModelError(
            f"expected a class, a function or 'file.py:name', but got an instance of"
            f" {type(target).__name__}. Pass its class, with its arguments in args="
        )
    functions = literals.functions_of(target)
    module = sys.modules.get(target.__module__)
    namespace = functions[0].__globals__ if functions else getattr(module, "__dict__", {})
    path = Path(namespace.get("__file__") or "").resolve()
    if path.is_file() and is_installed(target.__module__, path):
        return Location(None, target.__module__, target.__qualname__)
    if "_ih" in namespace:  # IPython keeps its history in `_ih`.
        script = library.from_running_notebook(namespace)
    elif path.is_file():
        script = library.from_file(path, namespace)
    else:
        raise ModelError(
            f"Python kept no source for {target.__qualname__}: put it in a file or a notebook"
        )

    script.add_enclosing_scopes(target.__qualname__)
    name = target.__qualname__.rpartition(".<locals>.")[2]
    if name.endswith("<lambda>"):
        name = f"lambda_{len(script.statements)}"
        script.statements.append(_lambda_as_definition(target, name))
    if "." not in name:
        if not script.bindings(name):
            raise ModelError(
                f"{script} holds no source for {name}, which may have been made by exec or in"
                " another file: give it as 'file.py:name' or 'file.ipynb:name'"
            )
        script.values[name] = target
    return Location(script, script.name, name)


def _lambda_as_definition(function: Any, name: str) -> Statement:
    """Rewrite a lambda as a `def`. Raise ModelError if its source is not available."""
    node = find_lambda(function)
    if node is None:
        raise ModelError("cannot find this lambda's source: write it with def")
    text = f"def {name}({ast.unparse(node.args)}):\n    return {ast.unparse(node.body)}"
    return Statement(ast.parse(text).body[0], text.split("\n"))
