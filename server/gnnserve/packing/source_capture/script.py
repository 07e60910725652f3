"""One of the user's files or notebooks, parsed and never run."""

import ast
import contextlib
import json
import re
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gnnserve.errors import ModelError, summary

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    lines: list[str]  # of the file or cell that holds it

    @property
    def span(self) -> range:
        first = min(node.lineno for node in [self.node, *getattr(self.node, "decorator_list", [])])
        return range(first, (self.node.end_lineno or first) + 1)

    @property
    def text(self) -> str:
        """Its source, moved to the left margin. Comments stay, as PyG reads types from them."""
        if not isinstance(self.node, Definition):
            return ast.unparse(self.node)
        margin = self.lines[self.node.lineno - 1][: self.node.col_offset]
        return "\n".join(self.lines[line - 1].removeprefix(margin) for line in self.span)


class Script:
    """A module's statements and, if it is running in this process, its globals."""

    def __init__(
        self, name: str, path: Path | None, cells: list[str], values: Mapping[str, Any] | None
    ) -> None:
        self.name = name  # as it is imported
        self.path = path
        self.text = "\n".join(cells)
        self.values = dict(values or {})
        self.statements: list[Statement] = []
        for cell in cells:
            try:
                body = ast.parse(cell).body
            except (SyntaxError, ValueError) as error:
                if path and path.suffix == ".py":
                    raise ModelError(f"{path} is not valid Python: {error}") from None
                continue  # a notebook cell that never ran
            self.statements += [Statement(node, cell.split("\n")) for node in _flatten(body)]

    def __str__(self) -> str:
        return self.path.name if self.path else "the notebook"

    @property
    def is_package(self) -> bool:
        return bool(self.path and (self.path.name == "__init__.py" or self.path.is_dir()))

    def bindings(self, name: str) -> list[Statement]:
        """Every statement that gives `name` a value, in order."""
        return [each for each in self.statements if name in _bound_names(each.node)]

    def enter(self, qualname: str) -> None:
        """Bring into view the functions that enclose a nested definition."""
        for name in qualname.split(".<locals>.")[:-1]:
            for outer in self.bindings(name)[-1:]:
                inner = _flatten(getattr(outer.node, "body", []))
                self.statements += [Statement(node, outer.lines) for node in inner]


def read_cells(path: Path) -> list[str]:
    """A file's source as one cell, or a notebook's code cells without their magics."""
    try:
        if path.is_dir():  # a package with no __init__.py
            return []
        if path.suffix != ".ipynb":
            with tokenize.open(path) as file:
                return [file.read()]
        cells = json.loads(path.read_bytes())["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (OSError, SyntaxError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"cannot read {path}: {summary(error)}") from None
    return [_without_magics(source.replace("\r\n", "\n")) for source in sources]


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _without_magics(cell: str) -> str:
    with contextlib.suppress(SyntaxError):
        ast.parse(cell)
        return cell
    return re.sub(r"(?m)^([ \t]*)[%!].*", r"\1pass", cell)


def _flatten(nodes: list[Any]) -> Iterator[ast.stmt]:
    """The statements of one scope, from inside its `if`, `try`, `with` and loops too."""
    for node in nodes:
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, Definition | ast.expr):
            yield from _flatten(list(ast.iter_child_nodes(node)))


def _bound_names(node: ast.stmt) -> set[str]:
    if isinstance(node, Definition):
        return {node.name}
    if isinstance(node, Import):
        return set(map(bound_name, node.names))
    heads = [c for c in ast.iter_child_nodes(node) if isinstance(c, ast.expr | ast.withitem)]
    return {
        name.id
        for head in heads
        for name in ast.walk(head)
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
    }
