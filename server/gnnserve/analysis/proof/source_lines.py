"""This module finds the line of the model's source that is running, to name it in messages."""

import linecache
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from gnnserve.model.source import PACKAGE_PREFIX

# The frames of these packages only pass a call on, so they are never named as its caller.
_TRANSPARENT_PACKAGES = {"torch", "numpy", "gnnserve", "contextlib"}
# "PyG" in this module includes its compiled companions.
_PYG_PACKAGES = {"torch_geometric", "torch_sparse", "torch_scatter", "torch_cluster", "pyg_lib"}
# PyG generates a module with one of these endings for each class of layer, the user's too.
_GENERATED_MODULES = ("_propagate", "_edge_updater")
# These parts of PyG may sort or pad rows to process them together, and then put them back.
_PYG_LAYER_MODULES = (
    "torch_geometric.nn.conv",
    "torch_geometric.nn.aggr",
    "torch_geometric.nn.dense",
    "torch_geometric.utils._to_dense_batch",
    "torch_sparse",
)
_MAX_QUOTED_CHARACTERS = 100


@dataclass(frozen=True)
class Line:
    """A `Line` is a place in some Python code.

    Attributes:
        instruction: This is the offset of the running instruction in the code's bytecode.
        scope: These are the code's globals, through which `linecache` finds a bundle's source.
    """

    code: CodeType
    number: int
    instruction: int
    scope: dict[str, Any] = field(compare=False, repr=False)

    def file_text(self) -> str:
        """Return the text of the whole file, or "" if it cannot be found."""
        return "".join(linecache.getlines(self.code.co_filename, self.scope))

    def end_of_expression(self) -> tuple[int | None, int | None]:
        """Return the line and the column at which the running expression ends."""
        # The code has a position for each instruction, and an instruction takes two bytes.
        positions = islice(self.code.co_positions(), self.instruction // 2, None)
        _, end_line, _, end_column = next(positions)
        return end_line, end_column

    def __str__(self) -> str:
        name = PurePath(self.code.co_filename).name
        if name.startswith(PACKAGE_PREFIX):
            _, _, name = name.partition(".")
        text = linecache.getline(self.code.co_filename, self.number, self.scope).strip()
        if len(text) > _MAX_QUOTED_CHARACTERS:
            text = text[:_MAX_QUOTED_CHARACTERS] + "..."
        return f"{name}:{self.number} (`{text}`)" if text else f"{name}:{self.number}"


@dataclass(frozen=True)
class CallSite:
    """A `CallSite` says which code has called a tensor operation.

    Attributes:
        user_line: This is the innermost line of the user's own code. It is None if the whole model
            is PyG's.
        pyg_lines: These lines of PyG lie between the user's line and the operation, innermost
            first. There are none if the user's code has called torch directly.
        pyg_module: This names the innermost of PyG's modules that those lines belong to, as in
            "norms.0 (GraphNorm)". It is empty if the user's code has called a function of PyG.
        outer_lines: For a read of a number, these are all of the user's lines that are running.
    """

    user_line: Line | None
    pyg_lines: tuple[Line, ...] = ()
    pyg_module: str = ""
    outer_lines: tuple[Line, ...] = ()

    @property
    def caller(self) -> Line | None:
        return self.pyg_lines[0] if self.pyg_lines else self.user_line

    @property
    def is_users(self) -> bool:
        return not self.pyg_lines and self.user_line is not None

    @property
    def is_in_pyg_layer(self) -> bool:
        return any(_module_of(line).startswith(_PYG_LAYER_MODULES) for line in self.pyg_lines)

    @property
    def is_in_propagate(self) -> bool:
        return any(line.code.co_name == "propagate" for line in self.pyg_lines)

    @property
    def pyg_name(self) -> str:
        """Return the name of the part of PyG that made the call, or "" if the user's code did."""
        if not self.pyg_lines:
            return ""
        return self.pyg_module or self.pyg_lines[-1].code.co_qualname


def current_call_site(outermost: CodeType, module_names: Mapping[int, str]) -> CallSite:
    """Return the site of the running operation. Frames from `outermost` outwards are ignored.

    `module_names` maps the `id` of each of the model's modules to a name for it.
    """
    pyg_lines: list[Line] = []
    pyg_module = ""
    for frame, line in _running_lines(outermost):
        if not _is_pygs(line):
            return CallSite(line, tuple(pyg_lines), pyg_module)
        pyg_lines.append(line)
        if not pyg_module and frame.f_code.co_name == "forward":
            pyg_module = module_names.get(id(frame.f_locals.get("self")), "")
    return CallSite(None, tuple(pyg_lines), pyg_module)


def user_lines(outermost: CodeType) -> tuple[Line, ...]:
    """Return every line of the user's code that is running inside `outermost`."""
    return tuple(line for _, line in _running_lines(outermost) if not _is_pygs(line))


def _running_lines(outermost: CodeType) -> Iterator[tuple[FrameType, Line]]:
    """Yield the running lines of the user's code and of PyG, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not outermost:
        package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
        if package not in _TRANSPARENT_PACKAGES:
            yield frame, Line(frame.f_code, frame.f_lineno, frame.f_lasti, frame.f_globals)
        frame = frame.f_back


def _is_pygs(line: Line) -> bool:
    module = _module_of(line)
    return module.partition(".")[0] in _PYG_PACKAGES or module.endswith(_GENERATED_MODULES)


def _module_of(line: Line) -> str:
    return str(line.scope.get("__name__"))
