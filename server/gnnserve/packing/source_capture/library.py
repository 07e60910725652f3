"""This module finds the user's own modules, as opposed to installed ones, without importing any."""

import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gnnserve.errors import ModelError
from gnnserve.model.source import is_installed
from gnnserve.packing.source_capture.notebook import cells_run
from gnnserve.packing.source_capture.script import Script, read_cells


class Library:
    """A `Library` finds the user's scripts, and keeps one parsed `Script` for each module name."""

    def __init__(self, folders: Sequence[Path]) -> None:
        """Make a library that searches `folders` before it searches `sys.path`."""
        self._folders = list(folders)
        self._scripts: dict[str, Script] = {}

    def from_file(self, path: Path, values: Mapping[str, Any] | None = None) -> Script:
        """Return the script in a file, under the module name that it has in its package.

        `values` are the script's globals, if the caller has them.

        The script may import the modules beside it. So from now on, `find` looks first in the
        file's folder, and in the folder that holds the file's top-level package.

        Raises:
            ModelError: The file is missing or not valid, or another file has the same module name.
        """
        path = path.resolve()
        if not path.is_file():
            raise ModelError(f"there is no file {path}")
        values = values or _running_globals(path)
        root = _import_root(path, values.get("__package__") or "")
        self._folders = [path.parent, root, *self._folders]
        parts = path.relative_to(root).with_suffix("").parts
        name = ".".join(_as_identifier(part) for part in parts if part != "__init__")
        return self._load(name, path, values)

    def from_running_notebook(self, values: Mapping[str, Any]) -> Script:
        """Join the cells that IPython has run into a script. `values` are IPython's globals."""
        if "notebook" not in self._scripts:
            self._scripts["notebook"] = Script("notebook", None, cells_run(values), values)
        return self._scripts["notebook"]

    def find(self, module: str) -> Script | None:
        """Return the user's module of this name, or None if the module is installed or missing."""
        if module in self._scripts:
            return self._scripts[module]
        for location in self._locations(module.partition(".")[0]):
            base = Path(location).resolve()
            if not base.exists() or is_installed(module, base):
                continue
            stem = base.parent.joinpath(*module.split("."))
            for path in (stem / "__init__.py", stem.with_suffix(".py"), stem):
                if path.exists():
                    return self._load(module, path, _running_globals(path))
        return None

    def _locations(self, name: str) -> list[str]:
        """List the folders of a top-level package, or the one file of a top-level module."""
        spec = PathFinder.find_spec(name, [*map(str, self._folders), *sys.path])
        if spec is None or spec.origin is None:
            # A spec with no origin is just a folder without an `__init__.py`, which may have this
            # name by chance. If this process has already imported a module of this name, use that
            # module's spec instead.
            spec = getattr(sys.modules.get(name), "__spec__", spec)
        if spec is None:
            return []
        if spec.submodule_search_locations:
            return list(spec.submodule_search_locations)
        return [spec.origin] if spec.origin else []

    def _load(self, name: str, path: Path, values: Mapping[str, Any]) -> Script:
        if name not in self._scripts:
            self._scripts[name] = Script(name, path, read_cells(path), values)
        script = self._scripts[name]
        if script.path != path:
            raise ModelError(
                f"{script.path} and {path} would both be the module {name}: rename one"
            )
        return script


def _import_root(path: Path, package: str) -> Path:
    """Return the nearest folder above a file that is not a package.

    A folder is a package if it has an `__init__.py`, or if `package` names it. `package` is the
    file's `__package__`, and is the only sign of a package that has no `__init__.py`.
    """
    parts = package.split(".")
    root = path.parent
    while (root / "__init__.py").is_file() or parts[-1:] == [root.name]:
        root = root.parent
        parts = parts[:-1]
    return root


def _as_identifier(name: str) -> str:
    """Make a file's name importable. For example, "2-train" becomes "_2_train"."""
    return re.sub(r"\W|^(?=\d)", "_", name)


def _running_globals(path: Path) -> Mapping[str, Any]:
    """Return the globals of the module that this process has run from `path`, or an empty dict."""
    for module in list(sys.modules.values()):
        values: Mapping[str, Any] = getattr(module, "__dict__", {})
        file = values.get("__file__")
        if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
            return values
    return {}
