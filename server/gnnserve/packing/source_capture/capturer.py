"""This module finds the code that is needed to build a model, and leaves out all other code.

Most training scripts have no `if __name__ == "__main__"` guard, so importing one would train the
model again. Instead, this module starts from the model's *builder*, which is its class or a
function that makes it, and follows every global name that the builder uses. Each of the user's
modules is cut down to the classes, functions, imports and plain values that are reached.

A `Chain` describes one read of a global. It holds the global's name, followed by each attribute,
subscript or call that is applied to it. For example, `args.hidden` is ("args", "hidden").
"""

import ast
import builtins
import importlib.util
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from gnnserve.errors import ModelError
from gnnserve.model.global_reads import Chain, global_reads
from gnnserve.model.source import Source
from gnnserve.packing.source_capture import literals
from gnnserve.packing.source_capture.excerpt import Excerpt, import_line
from gnnserve.packing.source_capture.library import Library, is_installed
from gnnserve.packing.source_capture.script import (
    Definition,
    Import,
    Script,
    Statement,
    bound_name,
    read_cells,
)


class SourceCapturer:
    """A `SourceCapturer` collects the source that some classes and functions need.

    Call `add` for each class or function. Then call `source` to get the files that go into the
    bundle.
    """

    def __init__(self, include: Sequence[Path] = ()) -> None:
        """Make a capturer that keeps the files and folders in `include` whole.

        Raises:
            ModelError: A path in `include` is neither a .py file nor a folder.
        """
        self._include = [path.resolve() for path in include]
        for path in self._include:
            if not (path.is_dir() or (path.is_file() and path.suffix == ".py")):
                raise ModelError(f"include takes .py files and folders, and {path} is neither")
        parents = [path.parent for path in self._include]
        folders = [path for path in self._include if path.is_dir()]
        self._library = Library([*parents, *folders])
        self._excerpts: defaultdict[Script, Excerpt] = defaultdict(Excerpt)
        # An entry script is one that defines a class or a function that was given to `add`.
        self._entry_scripts: set[Script] = set()

    def add(self, target: str | Callable[..., Any]) -> str:
        """Capture a class or a function, and return its "module:name" for `Source.resolve`.

        Raises:
            ModelError: Its source cannot be found, or it reads a global that cannot be captured.
        """
        if isinstance(target, str):
            script, module, name = self._locate_by_name(target)
        else:
            script, module, name = self._locate_by_value(target)
        if script:
            self._entry_scripts.add(script)
            if not self._capture_read(script, tuple(name.split("."))):
                raise ModelError(f"{script} does not define {name}")
        return f"{module}:{name}"

    def source(self) -> Source:
        """Return the files that hold everything that has been captured so far."""
        files = self._unimported_included_files()
        for script, excerpt in self._excerpts.items():
            stem = script.name.replace(".", "/")
            path_in_bundle = f"{stem}/__init__.py" if script.is_package else f"{stem}.py"
            files[path_in_bundle] = excerpt.render(script)
        return Source(files)

    def _unimported_included_files(self) -> dict[str, str]:
        """Return the text of each file in `include` that no captured code imports, by its path.

        The bundle keeps these files too, because the model may import them dynamically.
        """
        files = {}
        for root in self._include:
            paths = [root] if root.is_file() else sorted(root.rglob("*.py"))
            for path in paths:
                parts = path.relative_to(root.parent).with_suffix("").parts
                is_captured = any(script.path == path for script in self._excerpts)
                if not is_captured and all(part.isidentifier() for part in parts):
                    files["/".join(parts) + ".py"] = "".join(read_cells(path))
        return files

    def _locate_by_name(self, target: str) -> tuple[Script | None, str, str]:
        """Return the script, the module and the name for a reference such as "file.py:name".

        The script is None if the module is not one of the user's own.
        """
        place, _, name = target.rpartition(":")
        if not place or not name:
            raise ModelError(f"{target!r} must be 'file.py:name' or 'package.module:name'")
        is_file = place.endswith((".py", ".ipynb"))
        script = self._library.from_file(Path(place)) if is_file else self._library.find(place)
        module = script.name if script else place
        return script, module, name

    def _locate_by_value(self, target: Any) -> tuple[Script | None, str, str]:
        """Return the script, the module and the name of a class or a function in this process.

        The script is None if the target comes from an installed package.
        """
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
        if "_ih" in namespace:  # IPython keeps the cells that it has run in `_ih`.
            script = self._library.from_running_notebook(namespace)
        elif path.is_file():
            script = self._library.from_file(path, namespace)
        else:
            raise ModelError(
                f"Python kept no source for {target.__qualname__}: put it in a file or a notebook"
            )

        script.add_enclosing_scopes(target.__qualname__)
        name = target.__qualname__.rpartition(".<locals>.")[2]
        if name == "<lambda>":
            name = f"lambda_{len(script.statements)}"
            script.statements.append(_lambda_as_definition(target, name))
        if "." not in name:
            script.values[name] = target
        return script, script.name, name

    def _capture_read(self, script: Script, chain: Chain) -> bool:
        """Keep the code that one read of a global, such as `args.hidden`, needs from `script`.

        Return whether the script has that global.

        Raises:
            _UncapturableGlobalError: The global's value cannot be rebuilt without running the
                script, as with a dataset that the script loads.
        """
        excerpt = self._excerpt_of(script)
        if not chain or excerpt.whole or chain in excerpt.reads:
            return True
        excerpt.reads.add(chain)
        name = chain[0]
        bindings = script.bindings(name)
        if name.startswith("__") and not bindings:
            # Python itself sets names such as `__name__`, so there is nothing to capture.
            return True
        if self._keep_global(script, chain, bindings):
            return True
        if not bindings:
            if script.is_package and (submodule := self._library.find(f"{script.name}.{name}")):
                return self._capture_read(submodule, chain[1:])
            if hasattr(builtins, name) or self._keep_star_imports(script, chain):
                return True
        if bindings or name in script.values:
            raise _UncapturableGlobalError(script, chain, bindings)
        excerpt.reads.discard(chain)
        return False

    def _keep_global(self, script: Script, chain: Chain, bindings: list[Statement]) -> bool:
        """Add a global to the code that the bundle keeps. Return False if there is no way to do so.

        These ways are tried in order: writing the value as a literal, copying its `def` or `class`,
        writing a stand-in object with only the parts that are read, copying its import, and copying
        an assignment that is safe to run again. A literal or a stand-in is made from the global's
        value, so those two ways work only if this process has run the script.
        """
        excerpt = self._excerpts[script]
        name = chain[0]
        has_value = name in script.values
        value = script.values.get(name)
        definitions = [binding for binding in bindings if isinstance(binding.node, Definition)]
        imports = [binding.node for binding in bindings if isinstance(binding.node, Import)]

        if has_value and (literal := literals.literal(value, name)):
            excerpt.constants[name] = literal
        elif definitions:
            script.values.update(literals.closure_of(value))
            self._keep_statement(script, _definition_in_use(script, definitions, value))
        elif has_value and (stand_in := _stand_in(excerpt, name, value)):
            excerpt.constants[name] = stand_in
        elif imports:
            # A name may be imported more than once. In a file, keep the first import, because later
            # ones are usually fallbacks, as under `except ImportError`. In a running notebook, keep
            # the last import, because it replaced the earlier ones.
            self._keep_import(script, imports[0] if script.path else imports[-1], chain)
        elif len(bindings) == 1 and literals.is_harmless(bindings[0].node):
            self._keep_statement(script, bindings[0])
        else:
            return False
        return True

    def _keep_import(self, script: Script, node: Import, chain: Chain) -> None:
        """Keep the import of the global `chain[0]`, without the other names in its statement."""
        for alias in node.names:
            if bound_name(alias) == chain[0]:
                self._excerpts[script].imports.add(import_line(node, alias))
                self._follow_import(script, node, alias, chain[1:])

    def _keep_star_imports(self, script: Script, chain: Chain) -> bool:
        """Keep each `import *` that may provide a global, and return whether there was one."""
        found = False
        for statement in script.bindings("*"):
            assert isinstance(statement.node, ast.ImportFrom)
            origin = self._library.find(_imported_module(script, statement.node))
            if origin is None or self._capture_read(origin, chain):
                # If the `import *` is from one of the user's own modules, import the global by name
                # instead. The bundle's cut-down copy of that module has no `__all__`, so `import *`
                # might no longer provide the same names.
                alias = ast.alias(chain[0] if origin else "*")
                self._excerpts[script].imports.add(import_line(statement.node, alias))
                found = True
        return found

    def _excerpt_of(self, script: Script) -> Excerpt:
        """Return a script's `Excerpt`, which records the parts of it that the bundle keeps.

        The first call for a script also decides whether to keep the whole script.
        """
        is_new = script not in self._excerpts
        excerpt = self._excerpts[script]
        if is_new and self._is_kept_whole(script):
            excerpt.whole = True
            self._follow_imports_in(script, script.text)
        return excerpt

    def _is_kept_whole(self, script: Script) -> bool:
        """Return whether the bundle keeps all of a script, because the user put it in `include`.

        The running `__main__` script is never kept whole.
        """
        if not script.path or script.values.get("__name__") == "__main__":
            return False
        if script.path in self._include:
            return True
        # A script that defines a class or a function given to `add` may also train the model when
        # it is imported. So it is kept whole only if `include` names the file itself, and not just
        # its folder.
        if script in self._entry_scripts:
            return False
        return any(folder in self._include for folder in script.path.parents)

    def _keep_statement(self, script: Script, statement: Statement) -> None:
        """Keep a statement, and everything that it reads or imports."""
        excerpt = self._excerpts[script]
        if statement in excerpt.statements:
            return
        excerpt.statements.add(statement)
        for chain in global_reads(statement.text):
            try:
                self._capture_read(script, chain)
            except _UncapturableGlobalError as error:
                raise ModelError(error.explain(statement)) from None
        self._follow_imports_in(script, statement.text)

    def _follow_imports_in(self, script: Script, text: str) -> None:
        """Keep the code that `text` uses from any of the user's own modules that it imports.

        For example, if `text` has `import layers` and later reads `layers.Block`, then `Block` is
        kept from layers.py.
        """
        imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, Import)]
        for node in imports:
            for alias in node.names:
                name = re.escape(bound_name(alias))
                dotted_paths = re.findall(rf"\b{name}\.([\w.]*\w)", text)
                for dotted_path in {"", *dotted_paths}:
                    steps = tuple(filter(None, dotted_path.split(".")))
                    self._follow_import(script, node, alias, steps)

    def _follow_import(self, script: Script, node: Import, alias: ast.alias, steps: Chain) -> None:
        """If an import names one of the user's own modules, keep what is read from that module.

        `steps` are the attributes that the code reads from the imported name.
        """
        if isinstance(node, ast.ImportFrom):
            module = _imported_module(script, node)
            steps = (alias.name, *steps)
        else:
            module = alias.name if alias.asname else bound_name(alias)
            if imported := self._library.find(alias.name):
                # `import a.b` needs the module `a.b` in the bundle, even if nothing reads from it.
                self._excerpt_of(imported)
        origin = self._library.find(module)
        if origin is None:
            return
        chains = global_reads(script.text) if alias.name == "*" else [steps]
        for chain in chains:
            self._capture_read(origin, chain)


class _UncapturableGlobalError(ModelError):
    """The model's code reads a global whose value cannot be rebuilt without running the script."""

    def __init__(self, script: Script, chain: Chain, bindings: list[Statement]) -> None:
        message = (
            f"`{literals.chain_as_source(chain)}` is not a plain value, and only running {script}"
            f" could make `{chain[0]}`"
        )
        if bindings:
            first_line = bindings[-1].text.splitlines()[0]
            message += f" (`{first_line[:80]}`)"
        super().__init__(message)
        self._name = chain[0]

    def explain(self, reader: Statement) -> str:
        """Return the full error message, with advice on how the user can change their code.

        `reader` is the statement that reads the global, which is usually a class or a function.
        """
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


def _definition_in_use(script: Script, definitions: list[Statement], value: Any) -> Statement:
    """Choose among several `def` or `class` statements that define the same name.

    Return the statement whose lines hold the code of `value`. If line numbers cannot tell which
    that is, return the last statement.
    """
    first_lines = {function.__code__.co_firstlineno for function in literals.functions_of(value)}
    if script.path:  # A notebook's line numbers restart in each cell, so they identify nothing.
        for definition in reversed(definitions):
            if first_lines & set(definition.span):
                return definition
    return definitions[-1]


def _stand_in(excerpt: Excerpt, name: str, value: Any) -> str | None:
    """Return source for a small object to replace the global `name`, or None if none can.

    The object has only the parts of `value` that the captured code has been seen to read so far.
    For example, `dataset` may become `SimpleNamespace(num_classes=7)`.
    """
    if isinstance(value, type | ModuleType):
        return None  # Classes and modules are imported instead.
    chains = {chain[1:] for chain in excerpt.reads if chain[0] == name}
    return literals.stand_in(value, chains)


def _imported_module(script: Script, node: ast.ImportFrom) -> str:
    """Return the absolute name of the module in a `from ... import` statement."""
    package = script.name if script.is_package else script.name.rpartition(".")[0]
    relative_name = "." * node.level + (node.module or "")
    try:
        return importlib.util.resolve_name(relative_name, package)
    except ImportError as error:
        raise ModelError(f"{script}, line {node.lineno}: {error}") from None


def _lambda_as_definition(function: Any, name: str) -> Statement:
    """Rewrite a lambda as a `def`. Raise ModelError unless it is the only lambda on its line."""
    code = function.__code__
    tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    lambdas = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
    ]
    if len(lambdas) != 1:
        raise ModelError("cannot find this lambda's source: write it with def")
    [node] = lambdas
    text = f"def {name}({ast.unparse(node.args)}):\n    return {ast.unparse(node.body)}"
    return Statement(ast.parse(text).body[0], text.split("\n"))
