"""This module holds a model's source files in memory, and imports them.

The files are imported as a package whose name includes a hash of their contents.

PyG caches the `propagate` code that it generates by module and class name. Without the hash, two
models that both call their file `model.py` would run each other's generated code. The hashed name
also keeps the files apart from whatever else is on `sys.path`, above all the training script.
"""

import builtins
import hashlib
import importlib
import json
import sys
import sysconfig
from dataclasses import dataclass, field
from functools import cached_property, reduce
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from gnnserve.errors import ModelError, summary
from gnnserve.model.redirection import Redirection

PACKAGE_PREFIX = "gnnserve_model_"

_ALWAYS_INSTALLED = {"torch", "torch_geometric", *sys.builtin_module_names}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def is_installed(module: str, path: Path) -> bool:
    """Return whether the module at `path` belongs to Python or to an installed package."""
    return (
        module.partition(".")[0] in _ALWAYS_INSTALLED
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.is_relative_to(_STANDARD_LIBRARY)
    )


@dataclass(frozen=True)
class Source:
    """A `Source` is a set of Python files that are held in memory and can be imported.

    Attributes:
        files: This dict maps each path, such as "net/layers.py", to the text of that file.
        copy: Sources with different `copy` numbers are imported separately, and so have separate
            globals. A reload needs that if the new model has the same source as the one in service.
            The new model is tested on the CPU, which changes a global such as `device`, and the
            model in service must not see that change.
    """

    files: dict[str, str] = field(default_factory=dict)
    copy: int = 0

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.files, sort_keys=True).encode()).hexdigest()

    def resolve(self, reference: str) -> Any:
        """Import and return "module:name", from these files or else from an installed package.

        Raises:
            ModelError: The import fails, or the module has no such name.
        """
        module, _, name = reference.partition(":")
        package = PACKAGE_PREFIX + self.digest[:16] + "_" * self.copy
        importer = _Importer(package, self.files)
        if importer not in sys.meta_path:
            sys.meta_path.insert(0, importer)
        try:
            imported = importlib.import_module(importer.redirect(module))
            return reduce(getattr, name.split("."), imported)
        except Exception as error:
            raise ModelError(f"cannot import {reference}: {summary(error)}") from error


@dataclass(frozen=True)
class _Importer:
    """An `_Importer` finds and loads the modules of one package, whose files are held in memory."""

    package: str
    files: dict[str, str]

    def redirect(self, module: str) -> str:
        """Return a module's name within this package, or its plain name if it is not held here."""
        top_level = module.partition(".")[0]
        if self._lookup(f"{self.package}.{top_level}") is None:
            return module
        return f"{self.package}.{module}"

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.package:
            return None
        found = self._lookup(name)
        if found is None:
            return None
        _, is_package = found
        # PyG's `Sequential` takes the name of the file that created it, removes ".py", and imports
        # the result. The `origin` is therefore the module's full name plus ".py", so that PyG's
        # import finds this same module.
        spec = ModuleSpec(name, self, origin=f"{name}.py", is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        code = compile(self.get_source(module.__name__), f"{module.__name__}.py", "exec")
        # The file may make a constant on a GPU that this machine lacks. `Redirection` makes such a
        # constant on the CPU instead.
        with Redirection():
            exec(code, vars(module))

    def get_source(self, name: str) -> str:
        """Return a module's text, for tracebacks and for PyG, which reads a layer's source."""
        found = self._lookup(name)
        if found is None:
            return ""
        text, _ = found
        return text

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """Act as `__import__` in the model's files, and search `self.files` before `sys.path`."""
        is_relative = level != 0
        target = name if is_relative else self.redirect(name)
        if target == name:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(target, globals, locals, fromlist)
        if fromlist:
            return module
        # The statement `import a.b` must bind the module `a`, and not the hashed package above it.
        return sys.modules[self.redirect(name.partition(".")[0])]

    def _lookup(self, name: str) -> tuple[str, bool] | None:
        """Return a module's text and whether it is a package, or None if it is not held here."""
        stem = "".join(f"{part}/" for part in name.split(".")[1:])
        if any(path.startswith(stem) for path in self.files):
            return self.files.get(f"{stem}__init__.py", ""), True
        text = self.files.get(f"{stem[:-1]}.py")
        return None if text is None else (text, False)
