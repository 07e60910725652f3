"""This module works out which of a script's statements decide the value of a global.

A *binding* is a statement that gives a name a value. A name may have several, for example one in
each branch of an `if`. If this process has run the script, the name's value shows which binding was
in effect. If not, the bundle must make the same choice again when it is loaded.
"""

import ast
import copy
import linecache
import sys
from typing import Any

from gnnserve.packing.source_capture import literals
from gnnserve.packing.source_capture.excerpt import Insertion
from gnnserve.packing.source_capture.script import (
    Definition,
    Import,
    Script,
    Statement,
    bound_name,
    bound_names,
    flatten,
)


def gave_value(script: Script, binding: Statement, name: str) -> bool:
    """Return whether a binding is a definition or an import that gives a global's present value."""
    node = binding.node
    value = script.values[name]
    if isinstance(node, Definition):
        is_own = getattr(value, "__module__", None) == script.running_name
        return is_own and getattr(value, "__name__", None) == name
    if not isinstance(node, Import):
        return False
    alias = next(alias for alias in node.names if bound_name(alias) == name)
    if isinstance(node, ast.Import):
        return sys.modules.get(alias.name if alias.asname else name) is value
    module = sys.modules.get(script.imported_module(node))
    return getattr(module, alias.name, None) is value


def definition_in_use(script: Script, definitions: list[Statement], value: Any) -> Statement:
    """Choose among several `def` or `class` statements that define the same name.

    Return the statement whose lines hold the code of `value`. If that cannot be told, return the
    last statement.
    """
    codes = [function.__code__ for function in literals.functions_of(value)]
    for definition in reversed(definitions):
        for code in codes:
            if code.co_firstlineno not in definition.span:
                continue
            # A notebook's line numbers restart in each cell, so the cell must be the right one too.
            cell = "".join(linecache.getlines(code.co_filename))
            if script.path or cell.strip() == "\n".join(definition.lines).strip():
                return definition
    return definitions[-1]


def is_filled_later(script: Script, assignment: Statement, name: str) -> bool:
    """Return whether a global is a dict or a list that may have changed since its assignment."""
    value = script.values[name]
    if not isinstance(value, dict | list):
        return False
    written = getattr(assignment.node, "value", None)
    items = getattr(written, "values", None) or getattr(written, "elts", ())
    if len(items) != len(value):
        return True
    return any(_sets_item(statement.node, name) for statement in script.statements)


def deciding_code(script: Script, name: str) -> list[Insertion]:
    """Return the code that gives a global its value in several steps or branches.

    Each `if` and `try` is cut down to the statements that set the global. The result is empty if
    the global is set in one step, or if some of that code is not safe to run.
    """
    setters = [statement for statement in script.statements if _sets(statement.node, name)]
    are_plain_imports = all(
        isinstance(setter.node, Import) and setter in script.outermost for setter in setters
    )
    if len(setters) < 2 or are_plain_imports:
        return []
    insertions = []
    for statement in script.outermost:
        try:
            for node in _pruned([statement.node], name):
                insertions.append(Insertion(script.statements.index(statement), ast.unparse(node)))
        except _UnsafeError:
            return []
    return insertions


class _UnsafeError(Exception):
    """A statement that sets the global could do harm, or do something else, in a bundle."""


def _pruned(body: list[ast.stmt], name: str, *, keep_imports: bool = False) -> list[ast.stmt]:
    """Return the parts of a block that set a global. Raise _UnsafeError if they cannot be run."""
    kept: list[ast.stmt] = []
    for node in body:
        sets_global = any(_sets(inner, name) for inner in flatten([node]))
        if isinstance(node, Import):
            if sets_global or keep_imports:
                kept.append(node)
        elif not sets_global:
            continue
        elif isinstance(node, ast.If):
            kept.append(_pruned_if(node, name))
        elif isinstance(node, ast.Try):
            kept.append(_pruned_try(node, name))
        elif literals.is_harmless(node):
            kept.append(node)
        else:
            raise _UnsafeError
    return kept


def _pruned_if(node: ast.If, name: str) -> ast.If:
    # A main guard is never true in a bundle.
    if not literals.is_harmless(node.test) or "__name__" in ast.unparse(node.test):
        raise _UnsafeError
    return ast.If(node.test, _pruned(node.body, name) or [ast.Pass()], _pruned(node.orelse, name))


def _pruned_try(node: ast.Try, name: str) -> ast.Try:
    """Cut down a `try`. Its imports are kept, because they decide which branch is taken."""
    body = _pruned(node.body, name, keep_imports=True)
    can_fail_otherwise = any(
        not isinstance(statement, Import) and not literals.is_harmless(statement)
        for statement in node.body
    )
    if can_fail_otherwise or not node.handlers:
        raise _UnsafeError
    handlers = [copy.copy(handler) for handler in node.handlers]
    for handler in handlers:
        handler.body = _pruned(handler.body, name, keep_imports=True) or [ast.Pass()]
    orelse = _pruned(node.orelse, name)
    return ast.Try(body or [ast.Pass()], handlers, orelse, _pruned(node.finalbody, name))


def _sets(node: ast.stmt, name: str) -> bool:
    return name in bound_names(node) or _sets_item(node, name)


def _sets_item(node: ast.stmt, name: str) -> bool:
    """Return whether a statement assigns to an item of a global, as `MODELS["gcn"] = GCN` does."""
    targets = node.targets if isinstance(node, ast.Assign) else []
    return any(isinstance(it, ast.Subscript) and ast.unparse(it.value) == name for it in targets)
