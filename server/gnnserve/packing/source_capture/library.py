"""Finds the user's own modules, as opposed to installed ones, without importing anything."""

import re
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gnnserve.errors import ModelError
from gnnserve.packing.source_capture.script import Script, read_cells

_ALWAYS_INSTALLED = {"torch", "torch_geometric", *sys.builtin_module_names}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def is_installed(module: str, path: Path) -> bool:
    return (
        module.partition(".")[0] in _ALWAYS_INSTALLED
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.is_relative_to(_STANDARD_LIBRARY)
    )


class Library:
    """The scripts met so far, by module name."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = list(folders)  # searched before sys.path
        self._scripts: dict[str, Script] = {}

    def at(self, path: Path, values: Mapping[str, Any] | None = None) -> Script:
        """The script in a file, named as its package would import it."""
        path = path.resolve()
        if not path.is_file():
            raise ModelError(f"there is no file {path}")
        values = values or _running(path)
        package = (values.get("__package__") or "").split(".")
        root = path.parent
        while (root / "__init__.py").is_file() or package[-1:] == [root.name]:
            root, package = root.parent, package[:-1]
        self._folders[:0] = [path.parent, root]
        parts = path.relative_to(root).with_suffix("").parts
        name = ".".join(re.sub(r"\W|^(?=\d)", "_", part) for part in parts if part != "__init__")
        return self._load(name, path, values)

    def notebook(self, values: Mapping[str, Any]) -> Script:
        """The cells that a live IPython session has run."""
        return self._scripts.setdefault("notebook", Script("notebook", None, values["_ih"], values))

    def find(self, module: str) -> Script | None:
        """The user's module of this name. None if it is installed, or is nowhere."""
        if module in self._scripts:
            return self._scripts[module]
        top = module.partition(".")[0]
        spec = PathFinder.find_spec(top, [*map(str, self._folders), *sys.path])
        if spec is None or spec.origin is None:  # perhaps only a folder that shares the name
            spec = getattr(sys.modules.get(top), "__spec__", spec)
        places = [*(spec.submodule_search_locations or [spec.origin or "-"])] if spec else []
        for place in places:
            base = Path(place).resolve()
            if not base.exists() or is_installed(module, base):
                continue
            stem = base.parent.joinpath(*module.split("."))
            for path in (stem / "__init__.py", stem.with_suffix(".py"), stem):
                if path.exists():
                    return self._load(module, path, _running(path))
        return None

    def _load(self, name: str, path: Path, values: Mapping[str, Any]) -> Script:
        if name not in self._scripts:
            self._scripts[name] = Script(name, path, read_cells(path), values)
        if (other := self._scripts[name].path) != path:
            raise ModelError(f"{other} and {path} would both be the module {name}: rename one")
        return self._scripts[name]


def _running(path: Path) -> Mapping[str, Any]:
    """The globals of the module that this process has run from `path`, if any."""
    for module in list(sys.modules.values()):
        values: Mapping[str, Any] = getattr(module, "__dict__", {})
        file = values.get("__file__")
        if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
            return values
    return {}
