"""Follows a builder's names through the user's scripts, and writes out only what it reaches.

Most training scripts have no main guard, so importing one would train again. Each module is
instead cut down to the classes, functions, imports and plain values that the builder needs.
"""

import ast
import builtins
import copy
import importlib.util
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gnnserve.errors import ModelError
from gnnserve.model.global_reads import Chain, global_reads
from gnnserve.model.source import Source
from gnnserve.packing.source_capture import literals
from gnnserve.packing.source_capture.library import Library, is_installed
from gnnserve.packing.source_capture.script import (
    Definition,
    Import,
    Script,
    Statement,
    bound_name,
    read_cells,
)

# PyG evaluates types that stand only in comments and strings, where bytecode does not show them.
_TYPE_MODULES = ("typing", "torch", "torch_geometric")


@dataclass
class _Excerpt:
    """What is kept of one script."""

    whole: bool = False
    reads: set[Chain] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    constants: dict[str, str] = field(default_factory=dict)
    statements: set[Statement] = field(default_factory=set)


class SourceCapturer:
    def __init__(self, include: Sequence[Path] = ()) -> None:
        """Files in `include` are kept whole. Raises ModelError."""
        self._include = [path.resolve() for path in include]
        for path in self._include:
            if not (path.is_dir() or (path.is_file() and path.suffix == ".py")):
                raise ModelError(f"include takes .py files and folders, and {path} is neither")
        folders = [path for path in self._include if path.is_dir()]
        self._library = Library([*(path.parent for path in self._include), *folders])
        self._excerpts: defaultdict[Script, _Excerpt] = defaultdict(_Excerpt)
        self._entries: set[Script] = set()

    def add(self, target: str | Callable[..., Any]) -> str:
        """Lift a class or function. Returns "module:name" for `Source.resolve`."""
        script, module, name = (
            self._by_name(target) if isinstance(target, str) else self._by_value(target)
        )
        if script:
            self._entries.add(script)
            if not self._use(script, tuple(name.split("."))):
                raise ModelError(f"{script} does not define {name}")
        return f"{module}:{name}"

    def source(self) -> Source:
        files = {}
        for root in self._include:  # what nothing imports by name may be imported at run time
            for path in [root] if root.is_file() else sorted(root.rglob("*.py")):
                parts = path.relative_to(root.parent).with_suffix("").parts
                met = any(script.path == path for script in self._excerpts)
                if not met and all(part.isidentifier() for part in parts):
                    files["/".join(parts) + ".py"] = "".join(read_cells(path))
        for script, excerpt in self._excerpts.items():
            path_in_bundle = script.name.replace(".", "/") + "/__init__" * script.is_package + ".py"
            files[path_in_bundle] = script.text if excerpt.whole else _render(script, excerpt)
        return Source(files)

    def _by_name(self, target: str) -> tuple[Script | None, str, str]:
        place, _, name = target.rpartition(":")
        if not place or not name:
            raise ModelError(f"{target!r} must be 'file.py:name' or 'package.module:name'")
        is_file = place.endswith((".py", ".ipynb"))
        script = self._library.at(Path(place)) if is_file else self._library.find(place)
        return script, script.name if script else place, name

    def _by_value(self, target: Any) -> tuple[Script | None, str, str]:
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
            return None, target.__module__, target.__qualname__
        if "_ih" in namespace:
            script = self._library.notebook(namespace)
        elif path.is_file():
            script = self._library.at(path, namespace)
        else:
            raise ModelError(
                f"Python kept no source for {target.__qualname__}: put it in a file or a notebook"
            )

        script.enter(target.__qualname__)
        name = target.__qualname__.rpartition(".<locals>.")[2]
        if name == "<lambda>":
            name = f"lambda_{len(script.statements)}"
            script.statements.append(_as_definition(target, name))
        if "." not in name:
            script.values[name] = target
        return script, script.name, name

    def _use(self, script: Script, chain: Chain) -> bool:
        """Keep what `chain` needs from a script. Returns whether the script has that name."""
        excerpt = self._open(script)
        if not chain or excerpt.whole or chain in excerpt.reads:
            return True
        excerpt.reads.add(chain)
        name, bindings = chain[0], script.bindings(chain[0])
        running, value = name in script.values, script.values.get(name)
        definitions = [each for each in bindings if isinstance(each.node, Definition)]
        imports = [each.node for each in bindings if isinstance(each.node, Import)]

        if name.startswith("__") and not bindings:  # __name__ and the like
            pass
        elif running and (constant := literals.literal(value, name)):
            excerpt.constants[name] = constant
        elif definitions:
            script.values.update(literals.closure_of(value))
            lines = {function.__code__.co_firstlineno for function in literals.functions_of(value)}
            ran = [each for each in definitions if script.path and lines & set(each.span)]
            self._keep(script, (ran or definitions)[-1])
        elif running and (constant := self._stand_in(excerpt, name, value)):
            excerpt.constants[name] = constant
        elif imports:
            for node in imports[:1] if script.path else imports[-1:]:
                for alias in node.names:
                    if bound_name(alias) == name:
                        excerpt.imports.add(_import_line(node, alias))
                        self._follow(script, node, alias, chain[1:])
        elif len(bindings) == 1 and literals.is_harmless(bindings[0].node):
            self._keep(script, bindings[0])
        elif not bindings and (
            child := script.is_package and self._library.find(f"{script.name}.{name}")
        ):
            return self._use(child, chain[1:])
        elif not bindings and (hasattr(builtins, name) or self._use_star(script, chain)):
            pass
        elif bindings or running:
            raise _Obstacle(script, chain, bindings)
        else:
            excerpt.reads.discard(chain)
            return False
        return True

    def _stand_in(self, excerpt: _Excerpt, name: str, value: Any) -> str | None:
        if isinstance(value, type | type(sys)):  # classes and modules are imported
            return None
        return literals.stand_in(value, {chain[1:] for chain in excerpt.reads if chain[0] == name})

    def _use_star(self, script: Script, chain: Chain) -> bool:
        found = False
        for each in script.bindings("*"):
            assert isinstance(each.node, ast.ImportFrom)
            origin = self._library.find(_origin(script, each.node))
            if origin is None or self._use(origin, chain):
                # By name where we can, as the excerpt has lost its module's __all__.
                alias = ast.alias(chain[0] if origin else "*")
                self._excerpts[script].imports.add(_import_line(each.node, alias))
                found = True
        return found

    def _open(self, script: Script) -> _Excerpt:
        is_new, excerpt = script not in self._excerpts, self._excerpts[script]
        if is_new and script.path and script.values.get("__name__") != "__main__":
            # A folder may hold the training script, which is kept whole only if it is named.
            places = [script.path, *([] if script in self._entries else script.path.parents)]
            excerpt.whole = any(place in self._include for place in places)
            if excerpt.whole:
                self._follow_imports(script, script.text)
        return excerpt

    def _keep(self, script: Script, statement: Statement) -> None:
        excerpt = self._excerpts[script]
        if statement not in excerpt.statements:
            excerpt.statements.add(statement)
            for chain in global_reads(statement.text):
                try:
                    self._use(script, chain)
                except _Obstacle as obstacle:
                    raise ModelError(obstacle.explain(statement)) from None
            self._follow_imports(script, statement.text)

    def _follow_imports(self, script: Script, text: str) -> None:
        """Follow the import statements that stand inside `text`."""
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, Import):
                for alias in node.names:
                    name = re.escape(bound_name(alias))
                    for rest in {"", *re.findall(rf"\b{name}\.([\w.]*\w)", text)}:
                        self._follow(script, node, alias, tuple(filter(None, rest.split("."))))

    def _follow(self, script: Script, node: Import, alias: ast.alias, rest: Chain) -> None:
        """If an import names the user's own module, keep what is then read from it."""
        if isinstance(node, ast.ImportFrom):
            module, rest = _origin(script, node), (alias.name, *rest)
        else:
            module = alias.name if alias.asname else bound_name(alias)
            if imported := self._library.find(alias.name):
                self._open(imported)
        if origin := self._library.find(module):
            for chain in [rest] if alias.name != "*" else global_reads(script.text):
                self._use(origin, chain)


class _Obstacle(ModelError):
    """A global that only running the script could make."""

    def __init__(self, script: Script, chain: Chain, bindings: list[Statement]) -> None:
        made = f" (`{bindings[-1].text.splitlines()[0][:80]}`)" if bindings else ""
        super().__init__(
            f"`{literals.spelled(chain)}` is not a plain value, and only running {script} could make"
            f" `{chain[0]}`{made}"
        )
        self._name = chain[0]

    def explain(self, reader: Statement) -> str:
        name = getattr(reader.node, "name", "Net")
        return (
            f"{name} reads a global that cannot be packed: {self}.\n"
            f"Have {name} take what it needs from `{self._name}` as a parameter. A part of the"
            " graph goes to forward, by its name in data:\n\n"
            "    def forward(self, x, edge_index):  # or forward(self, data)\n\n"
            f"Anything else goes to {name} itself, and to pack as JSON:\n\n"
            f"    gnnserve.pack(path, model=model, data=data, build={name}, args={{...}})\n\n"
            "A `metadata` parameter is given the graph's node and edge types.\n"
            "Or move the model to a file that is safe to run, and name that file in include=."
        )


def _origin(script: Script, node: ast.ImportFrom) -> str:
    package = script.name if script.is_package else script.name.rpartition(".")[0]
    try:
        return importlib.util.resolve_name("." * node.level + (node.module or ""), package)
    except ImportError as error:
        raise ModelError(f"{script}, line {node.lineno}: {error}") from None


def _import_line(node: Import, alias: ast.alias) -> str:
    single = copy.copy(node)
    single.names = [alias]
    return ast.unparse(single)


def _as_definition(function: Any, name: str) -> Statement:
    code = function.__code__
    tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    found = [
        n for n in ast.walk(tree) if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno
    ]
    if len(found) != 1:
        raise ModelError("cannot find this lambda's source: write it with def")
    text = f"def {name}({ast.unparse(found[0].args)}):\n    return {ast.unparse(found[0].body)}"
    return Statement(ast.parse(text).body[0], text.split("\n"))


def _render(script: Script, excerpt: _Excerpt) -> str:
    body = "\n\n\n".join(each.text for each in script.statements if each in excerpt.statements)
    constants = "\n".join(f"{name} = {value}" for name, value in sorted(excerpt.constants.items()))
    imports, words = set(excerpt.imports), set(re.findall(r"\w+", body))
    for node in (each.node for each in script.statements):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module:
            top = node.module.partition(".")[0]
            imports |= {
                _import_line(node, alias)
                for alias in node.names
                if top == "__future__" or (top in _TYPE_MODULES and bound_name(alias) in words)
            }
    if "torch." in constants:
        imports.add("import torch")
    if "SimpleNamespace" in constants:
        imports.add("from types import SimpleNamespace")
    head = "\n".join(sorted(imports, key=lambda line: ("__future__" not in line, line)))
    return "\n\n\n".join(filter(None, [head, constants, body])) + "\n"
