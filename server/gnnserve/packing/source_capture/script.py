"""This module parses the user's files and notebooks, without running them."""

import ast
import contextlib
import importlib.util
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
    """A `Statement` is one parsed statement of a script.

    `lines` holds all the lines of the file or the notebook cell that the statement is in, and not
    just the statement's own.
    """

    node: ast.stmt
    lines: list[str]

    @property
    def span(self) -> range:
        """Return the statement's line numbers, including those of its decorators."""
        decorators = getattr(self.node, "decorator_list", [])
        first = min(node.lineno for node in [self.node, *decorators])
        last = self.node.end_lineno or first
        return range(first, last + 1)

    @property
    def text(self) -> str:
        """Return the statement's source, moved to the left margin.

        A class or a function keeps its comments, because PyG reads the types of a layer's arguments
        from comments such as `# propagate_type:`.
        """
        if not isinstance(self.node, Definition):
            return ast.unparse(self.node)
        margin = self.lines[self.node.lineno - 1][: self.node.col_offset]
        return "\n".join(self.lines[line - 1].removeprefix(margin) for line in self.span)


class Script:
    """A `Script` is one of the user's modules or notebooks, parsed into statements.

    Attributes:
        name: The script is imported under this module name.
        path: This is the script's file or folder. It is None for a notebook that is running.
        values: These are the script's globals, if this process has run the script.
        statements: This list holds every statement at module scope, in order.
        outermost: These are the statements that are not inside another, such as an `if`.
    """

    def __init__(
        self, name: str, path: Path | None, cells: list[str], values: Mapping[str, Any] | None
    ) -> None:
        self.name = name
        self.path = path
        self.text = "\n".join(cells)
        self.values = dict(values or {})
        self.statements: list[Statement] = []
        self.outermost: list[Statement] = []
        self._scopes_added: set[Statement] = set()
        for cell in cells:
            try:
                body = ast.parse(cell).body
            except (SyntaxError, ValueError) as error:
                if path and path.suffix == ".py":
                    raise ModelError(f"{path} is not valid Python: {error}") from None
                continue  # A notebook cell that does not parse is assumed to define nothing.
            lines = cell.split("\n")
            statements = [Statement(node, lines) for node in flatten(body)]
            self.statements += statements
            self.outermost += [statement for statement in statements if statement.node in body]

    def __str__(self) -> str:
        return self.path.name if self.path else "the notebook"

    @property
    def is_package(self) -> bool:
        return bool(self.path and (self.path.name == "__init__.py" or self.path.is_dir()))

    @property
    def running_name(self) -> str:
        """Return the `__module__` of the classes and functions that running the script defined."""
        # IPython's `%run` deletes a script's `__name__` once the script has ended.
        return str(self.values.get("__name__", "__main__"))

    def imported_module(self, node: ast.ImportFrom) -> str:
        """Return the absolute name of the module in a `from ... import` statement."""
        package = self.name if self.is_package else self.name.rpartition(".")[0]
        relative_name = "." * node.level + (node.module or "")
        try:
            return importlib.util.resolve_name(relative_name, package)
        except ImportError as error:
            raise ModelError(f"{self}, line {node.lineno}: {error}") from None

    def bindings(self, name: str) -> list[Statement]:
        """List every statement that gives `name` a value, in order."""
        return [statement for statement in self.statements if name in bound_names(statement.node)]

    def add_enclosing_scopes(self, qualname: str) -> None:
        """Treat the bodies of the functions around a nested definition as part of module scope.

        For example, "main.<locals>.Net" adds the statements of `main`, so that `Net` can be found.
        """
        for name in qualname.split(".<locals>.")[:-1]:
            bindings = self.bindings(name)
            if bindings and bindings[-1] not in self._scopes_added:
                outer = bindings[-1]
                self._scopes_added.add(outer)
                inner = flatten(getattr(outer.node, "body", []))
                self.statements += [Statement(node, outer.lines) for node in inner]


def read_cells(path: Path) -> list[str]:
    """Return the source of a file or a notebook as a list of cells.

    A Python file is a single cell. A notebook gives its code cells, without their IPython magics.

    Raises:
        ModelError: The file cannot be read, or is not a valid notebook.
    """
    try:
        if path.is_dir():  # A package that has no __init__.py has no source.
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
    """Return the name that an import binds: `a` for `import a.b`, and `c` for `import a.b as c`."""
    return alias.asname or alias.name.partition(".")[0]


def _without_magics(cell: str) -> str:
    """Replace each line that starts with % or ! by `pass`, unless the cell is valid Python."""
    with contextlib.suppress(SyntaxError):
        ast.parse(cell)
        return cell
    return re.sub(r"(?m)^([ \t]*)[%!].*", r"\1pass", cell)


def flatten(nodes: list[Any]) -> Iterator[ast.stmt]:
    """Yield the statements of one scope, including those inside `if`, `try`, `with` and loops."""
    for node in nodes:
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, Definition | ast.expr):
            yield from flatten(list(ast.iter_child_nodes(node)))


def bound_names(node: ast.stmt) -> set[str]:
    """Return the names that a statement binds, not counting the statements nested in its body."""
    if isinstance(node, Definition):
        return {node.name}
    if isinstance(node, Import):
        return set(map(bound_name, node.names))
    names = set()
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr | ast.withitem):
            continue
        for part in ast.walk(child):
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                names.add(part.id)
    return names
