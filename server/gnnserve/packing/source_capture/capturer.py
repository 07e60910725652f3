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
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeAlias

from gnnserve.errors import ModelError
from gnnserve.model.global_reads import Chain, global_reads, graph_global
from gnnserve.model.source import Source
from gnnserve.packing.source_capture import literals
from gnnserve.packing.source_capture.bindings import (
    deciding_code,
    definition_in_use,
    gave_value,
    is_filled_later,
)
from gnnserve.packing.source_capture.excerpt import Excerpt, Insertion, import_line
from gnnserve.packing.source_capture.library import Library
from gnnserve.packing.source_capture.locating import locate
from gnnserve.packing.source_capture.references import References
from gnnserve.packing.source_capture.script import (
    Definition,
    Import,
    Script,
    Statement,
    bound_name,
    read_cells,
)
from gnnserve.packing.source_capture.uncapturable import UncapturableGlobalError

# A function of this type returns the globals from which a script's function reads the graph.
GraphNames: TypeAlias = Callable[[CodeType, Script], list[str]]


class SourceCapturer:
    """A `SourceCapturer` collects the source that some classes and functions need.

    Call `add` for each class or function. Then call `source` to get the files that go into the
    bundle.
    """

    def __init__(self, include: Sequence[Path] = (), graph_names: GraphNames | None = None) -> None:
        """Make a capturer that keeps the files and folders in `include` whole.

        The globals that `graph_names` returns are not captured, because the server supplies them.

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
        self._graph_names = graph_names
        self._builder: str | None = None

    def add(self, target: str | Callable[..., Any], *, is_builder: bool = False) -> str:
        """Capture a class or a function, and return its "module:name" for `Source.resolve`.

        Raises:
            ModelError: Its source cannot be found, or it reads a global that cannot be captured.
        """
        script, module, name = locate(self._library, target)
        if is_builder:
            self._builder = name
        if script:
            self._entry_scripts.add(script)
            try:
                is_defined = self._capture_read(script, tuple(name.split(".")))
            except UncapturableGlobalError as error:
                raise ModelError(f"{name} cannot be packed: {error}") from None
            if not is_defined:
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

    def _capture_read(self, script: Script, chain: Chain) -> bool:
        """Keep the code that one read of a global, such as `args.hidden`, needs from `script`.

        Return whether the script has that global.

        Raises:
            UncapturableGlobalError: The global's value cannot be rebuilt without running the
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
            raise UncapturableGlobalError(script, chain, bindings)
        self._excerpts[script].reads.discard(chain)
        return False

    def _keep_global(self, script: Script, chain: Chain, bindings: list[Statement]) -> bool:
        """Add a global to the code that the bundle keeps. Return False if there is no way to do so.

        These ways are tried in order: writing the value as a literal, copying its `def` or `class`,
        writing a stand-in object with only the parts that are read, copying its import, and those
        of `_keep_variable`. A literal or a stand-in is made from the global's value, so those two
        ways work only if this process has run the script.
        """
        excerpt = self._excerpts[script]
        name = chain[0]
        has_value = name in script.values
        value = script.values.get(name)
        if has_value and (literal := literals.literal(value, name)):
            excerpt.constants[name] = literal
            return True
        if has_value:
            bindings = self._bindings_in_use(script, name, bindings)
        elif self._attempt(partial(self._keep_deciding_code, script, name)):
            return True
        definitions = [binding for binding in bindings if isinstance(binding.node, Definition)]
        imports = [binding.node for binding in bindings if isinstance(binding.node, Import)]

        if definitions:
            script.values.update(literals.closure_of(value))
            self._keep_statement(script, definition_in_use(script, definitions, value))
        elif has_value and (stand_in := _stand_in(excerpt, name, value)):
            excerpt.constants[name] = stand_in
        elif imports:
            # A name may be imported more than once. In a file, keep the first import, because later
            # ones are usually fallbacks, as under `except ImportError`. In a running notebook, keep
            # the last import, because it replaced the earlier ones.
            self._keep_import(script, imports[0] if script.path else imports[-1], chain)
        else:
            return self._keep_variable(script, name, bindings)
        return True

    def _bindings_in_use(
        self, script: Script, name: str, bindings: list[Statement]
    ) -> list[Statement]:
        """Leave out the bindings that a global's value shows to have been skipped or replaced."""
        if len(bindings) < 2 or all(isinstance(binding.node, Definition) for binding in bindings):
            return bindings
        if in_use := [binding for binding in bindings if gave_value(script, binding, name)]:
            return in_use
        can_be_written = References(script, self._library).literal(script.values[name])
        return [] if can_be_written else bindings

    def _keep_variable(self, script: Script, name: str, bindings: list[Statement]) -> bool:
        """Keep a global by copying its one harmless assignment, or else by writing its value."""
        is_harmless = len(bindings) == 1 and literals.is_harmless(bindings[0].node)
        if name not in script.values:
            return is_harmless and self._keep_statement(script, bindings[0])
        if not is_harmless or not self._attempt(partial(self._keep_statement, script, bindings[0])):
            return self._keep_value(script, name, is_assigned=False)
        if is_filled_later(script, bindings[0], name):
            # The model may not need the later items, so it is no error if they cannot be captured.
            self._attempt(partial(self._keep_value, script, name, is_assigned=True))
        return True

    def _keep_value(self, script: Script, name: str, *, is_assigned: bool) -> bool:
        """Write the value of a global that holds classes or functions. Return False if that fails.

        `is_assigned` says whether the bundle also has the global's original assignment.
        """
        value = script.values[name]
        references = References(script, self._library)
        source = references.literal(value)
        if not source:
            references = References(script, self._library)
            source = _stand_in(self._excerpts[script], name, value, references.expression)
        if not source:
            return False
        text = "\n".join([*sorted(references.imports), f"{name} = {source}"])
        earlier = [*script.bindings(name)[:1], *references.definitions]
        insertion = Insertion(max(map(script.statements.index, earlier), default=-1), text)
        if is_assigned and references.decorating_modules:
            insertion = Insertion(len(script.statements), _registering(references))
        self._excerpts[script].insertions[name] = [insertion]
        self._keep_needs_of(script, text)
        return True

    def _keep_deciding_code(self, script: Script, name: str) -> bool:
        """Keep the steps or branches that set a global, in a script that has not been run."""
        insertions = deciding_code(script, name)
        for insertion in insertions:
            self._keep_needs_of(script, insertion.text)
        if insertions:
            self._excerpts[script].insertions[name] = insertions
        return bool(insertions)

    def _attempt(self, keep: Callable[[], bool]) -> bool:
        """Return the result of `keep()`. If it fails, undo what it has kept, and return False."""
        before = {script: excerpt.copy() for script, excerpt in self._excerpts.items()}
        try:
            return keep()
        except (ModelError, UncapturableGlobalError):
            self._excerpts = defaultdict(Excerpt, before)
            return False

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
            origin = self._library.find(script.imported_module(statement.node))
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
        return self._excerpts[script]

    def _is_kept_whole(self, script: Script) -> bool:
        """Return whether the bundle keeps all of a script, because the user put it in `include`.

        The running `__main__` script is never kept whole.
        """
        if not script.path or (script.values and script.running_name == "__main__"):
            return False
        if script.path in self._include:
            return True
        # A script that defines a class or a function given to `add` may also train the model when
        # it is imported. So it is kept whole only if `include` names the file itself, and not just
        # its folder.
        if script in self._entry_scripts:
            return False
        return any(folder in self._include for folder in script.path.parents)

    def _keep_statement(self, script: Script, statement: Statement) -> bool:
        """Keep a statement, and everything that it reads or imports. Return True."""
        excerpt = self._excerpts[script]
        if statement in excerpt.statements:
            return True
        excerpt.statements.add(statement)
        try:
            self._keep_needs_of(script, statement.text)
        except UncapturableGlobalError as error:
            if isinstance(statement.node, Definition):
                raise error.for_reader(statement.node.name, self._builder) from None
            raise  # The class or the function that needs this assignment is named instead.
        return True

    def _keep_needs_of(self, script: Script, text: str) -> None:
        """Keep everything that some source reads or imports, apart from the graph."""

        def supplied(code: CodeType) -> list[str]:
            names = [name] if (name := graph_global(code)) else []
            if self._graph_names and code.co_qualname != self._builder:
                names += self._graph_names(code, script)
            return names

        for chain in global_reads(text, supplied=supplied):
            self._capture_read(script, chain)
        self._follow_imports_in(script, text)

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
                for dotted_path in sorted({"", *dotted_paths}):
                    steps = tuple(filter(None, dotted_path.split(".")))
                    self._follow_import(script, node, alias, steps)

    def _follow_import(self, script: Script, node: Import, alias: ast.alias, steps: Chain) -> None:
        """If an import names one of the user's own modules, keep what is read from that module.

        `steps` are the attributes that the code reads from the imported name.
        """
        if isinstance(node, ast.ImportFrom):
            module = script.imported_module(node)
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


def _stand_in(
    excerpt: Excerpt, name: str, value: Any, refer: literals.Refer | None = None
) -> str | None:
    """Return source for a small object to replace the global `name`, or None if none can.

    The object has only the parts of `value` that the captured code has been seen to read so far.
    For example, `dataset` may become `SimpleNamespace(num_classes=7)`.
    """
    if isinstance(value, type | ModuleType):
        return None  # Classes and modules are imported instead.
    chains = {chain[1:] for chain in excerpt.reads if chain[0] == name}
    return literals.stand_in(value, chains, refer)


def _registering(references: References) -> str:
    """Return source that imports the modules whose decorators add their classes to a registry.

    Those modules import the registry's own module, so one of them may be only partly imported. No
    name is therefore taken from them, and an import that fails for that reason is passed over.
    """
    return "\n".join(
        f"try:\n    __import__({module!r})\nexcept ImportError:\n    pass"
        for module in sorted(references.decorating_modules)
    )
