"""This module holds the part of a script that a bundle keeps, and writes it out as source.

The model's version is a hash that covers the source written here. So changing even the layout of
that source, such as its blank lines, changes the version of every model that is packed afterwards.
"""

import ast
import copy
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gnnserve.model.global_reads import Chain
from gnnserve.packing.source_capture.script import Import, Script, Statement, bound_name

# PyG evaluates type names that appear only in comments and strings, as in `# propagate_type: (x:
# Tensor)`. The search for the globals that code reads works on bytecode, and so misses those names.
# An import from one of these modules is therefore kept whenever the imported name appears anywhere
# in the kept text.
_TYPE_MODULES = ("typing", "torch", "torch_geometric")


class Insertion(NamedTuple):
    """An `Insertion` is source that goes after the script's statement at index `position`."""

    position: int
    text: str


@dataclass
class Excerpt:
    """An `Excerpt` is the part of one script that goes into the bundle.

    Attributes:
        whole: If this is true, the script is kept unchanged and the other fields are unused.
        reads: These reads of the script's globals have been handled already.
        imports: Each of these lines of source imports one name.
        constants: This dict maps a global's name to an expression that rebuilds its value.
        statements: These definitions and assignments are copied from the script.
        insertions: This dict maps a global's name to source that sets it, and that must run at a
            certain place among the statements. An example is a dict of the script's own classes.
    """

    whole: bool = False
    reads: set[Chain] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    constants: dict[str, str] = field(default_factory=dict)
    statements: set[Statement] = field(default_factory=set)
    insertions: dict[str, list[Insertion]] = field(default_factory=dict)

    def copy(self) -> "Excerpt":
        """Return an excerpt that stays as it is when this one is added to."""
        return Excerpt(
            self.whole,
            set(self.reads),
            set(self.imports),
            dict(self.constants),
            set(self.statements),
            dict(self.insertions),
        )

    def render(self, script: Script) -> str:
        """Return the module's text: imports, constants, and then statements in `script`'s order."""
        if self.whole:
            return script.text
        copied = [
            Insertion(position, statement.text)
            for position, statement in enumerate(script.statements)
            if statement in self.statements
        ]
        inserted = [part for parts in self.insertions.values() for part in parts]
        body = _joined(sorted([*copied, *inserted], key=lambda part: part.position))
        constants = "\n".join(f"{name} = {value}" for name, value in sorted(self.constants.items()))
        # Only one of the imports of such a name may work, and the capturer has already chosen it.
        rebound = {name for name, *_ in self.reads if len(script.bindings(name)) > 1}
        words = set(re.findall(r"\w+", _joined(copied))) - rebound
        imports = self.imports | _implicit_imports(script, words)
        written = constants + _joined(inserted)
        if "torch." in written:
            imports.add("import torch")
        if "SimpleNamespace" in written:
            imports.add("from types import SimpleNamespace")
        # Python requires `__future__` imports to come first.
        head = "\n".join(sorted(imports, key=lambda line: ("__future__" not in line, line)))
        return "\n\n\n".join(filter(None, [head, constants, body])) + "\n"


def import_line(node: Import, alias: ast.alias) -> str:
    """Return the source of an import statement, with `alias` as the only name that it imports."""
    single = copy.copy(node)
    single.names = [alias]
    return ast.unparse(single)


def _joined(parts: list[Insertion]) -> str:
    return "\n\n\n".join(part.text for part in parts)


def _implicit_imports(script: Script, words: set[str]) -> set[str]:
    """Return a script's `__future__` imports, and its imports of the types among `words`."""
    lines = set()
    for statement in script.statements:
        node = statement.node
        if not isinstance(node, ast.ImportFrom) or node.level or not node.module:
            continue
        package = node.module.partition(".")[0]
        for alias in node.names:
            if package == "__future__" or (package in _TYPE_MODULES and bound_name(alias) in words):
                lines.add(import_line(node, alias))
    return lines
