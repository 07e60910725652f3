"""The model's own source files, and importing them under a name that holds their hash.

PyG caches the `propagate` code that it generates by module and class name. Two models that both
call their file `model.py` would otherwise run each other's. The hashed name also keeps the files
apart from whatever else is on `sys.path`, the training script above all.
"""

import builtins
import hashlib
import importlib
import json
import sys
from dataclasses import dataclass, field
from functools import cached_property, reduce
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gnnserve.errors import ModelError, summary
from gnnserve.model.redirection import Redirection

PACKAGE_PREFIX = "gnnserve_model_"


@dataclass(frozen=True)
class Source:
    files: dict[str, str] = field(default_factory=dict)  # text by path, such as "net/layers.py"
    # Another copy has globals of its own. A model that is being reloaded moves a global `device`
    # to the CPU for its probe, while the model in service still reads it.
    copy: int = 0

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.files, sort_keys=True).encode()).hexdigest()

    def resolve(self, reference: str) -> Any:
        """Import "module:name", from these files or else from what is installed."""
        module, _, name = reference.partition(":")
        importer = _Importer(PACKAGE_PREFIX + self.digest[:16] + "_" * self.copy, self.files)
        if importer not in sys.meta_path:
            sys.meta_path.insert(0, importer)
        try:
            imported = importlib.import_module(importer.redirect(module))
            return reduce(getattr, name.split("."), imported)
        except Exception as error:
            raise ModelError(f"cannot import {reference}: {summary(error)}") from error


@dataclass(frozen=True)
class _Importer:
    """An import finder and loader for one package, whose modules are held in memory."""

    package: str
    files: dict[str, str]

    def redirect(self, module: str) -> str:
        own = self._lookup(f"{self.package}.{module.partition('.')[0]}") is not None
        return f"{self.package}.{module}" if own else module

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.package or not (found := self._lookup(name)):
            return None
        # PyG's Sequential imports the module that is named by its caller's file, less ".py".
        # With this file name, that is the very module that called it.
        spec = ModuleSpec(name, self, origin=f"{name}.py", is_package=found[1])  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        code = compile(self.get_source(module.__name__), f"{module.__name__}.py", "exec")
        with Redirection():  # A constant at the top of a file may be made on a GPU.
            exec(code, vars(module))

    def get_source(self, name: str) -> str:
        """For tracebacks, and for PyG, which reads a layer's source."""
        return (self._lookup(name) or ("", False))[0]

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level or (target := self.redirect(name)) == name:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(target, globals, locals, fromlist)
        return module if fromlist else sys.modules[self.redirect(name.partition(".")[0])]

    def _lookup(self, name: str) -> tuple[str, bool] | None:
        """A module's text, and whether it is a package."""
        stem = "".join(f"{part}/" for part in name.split(".")[1:])
        if any(path.startswith(stem) for path in self.files):
            return self.files.get(f"{stem}__init__.py", ""), True
        text = self.files.get(f"{stem[:-1]}.py")
        return None if text is None else (text, False)
