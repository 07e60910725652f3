"""Moves all that a model holds to a device. `Module.to` moves only parameters and buffers."""

import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data.data import BaseData

from gnnserve.model.source import PACKAGE_PREFIX

_DEVICE_NAME = re.compile(r"(cpu|mps|cuda)(:\d+)?")
_TORCH_FIELDS = set(vars(Module()))  # Every module has these, and `Module.to` sees to them.


def names_a_device(name: object, value: object) -> bool:
    """Whether a variable holds a device, as an object or as text such as "cuda:0"."""
    if isinstance(value, str):
        return "device" in str(name).lower() and bool(_DEVICE_NAME.fullmatch(value))
    return isinstance(value, torch.device)


def move(module: Module, device: torch.device, functions: Iterable[Any] = ()) -> None:
    """Move a model's weights, and every other tensor or device that it holds, in place.

    The globals of a bundle's code are moved too. `functions` are those that run the model. The
    globals of a script that is running are its user's, and are left for `Redirection`.
    """
    mover = _Mover(device)
    mover.moved(module)
    homes = {getattr(each, "__module__", None) or "" for each in (*module.modules(), *functions)}
    packages = {home.partition(".")[0] for home in homes if home.startswith(PACKAGE_PREFIX)}
    if packages:
        for name, source_file in list(sys.modules.items()):
            if name.partition(".")[0] in packages:
                mover.move_fields(source_file)


class _Mover:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._visited: dict[int, Any] = {}  # by id(). Holding each keeps its id from being reused.

    def moved(self, value: Any, name: object = "") -> Any:
        """Return the value on the device. A list, a dict or an object is changed in place."""
        if names_a_device(name, value):
            return str(self._device) if isinstance(value, str) else self._device
        if isinstance(value, Tensor | BaseData):
            return value.to(self._device)
        if isinstance(value, tuple):
            items = [self.moved(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(type(value), "_make", type(value))(items)  # A named tuple has `_make`.
        if isinstance(value, list | dict) or _has_fields_to_move(value):
            self._move_contents(value)
        return value

    def move_fields(self, holder: Any) -> None:
        fields = vars(holder)
        for name in fields.keys() - _TORCH_FIELDS:
            if not name.startswith("__"):
                fields[name] = self.moved(fields[name], name)

    def _move_contents(self, holder: Any) -> None:
        if id(holder) in self._visited:
            return
        self._visited[id(holder)] = holder
        if isinstance(holder, list | dict):
            entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
            for key, item in list(entries):
                if (moved := self.moved(item, key)) is not item:
                    holder[key] = moved
        elif isinstance(holder, Module):
            for layer in holder.to(self._device).modules():
                self._visited[id(layer)] = layer
                self.move_fields(layer)
        else:
            self.move_fields(holder)


def _has_fields_to_move(value: Any) -> bool:
    """A library's other objects are left alone, as they may be shared with the whole process."""
    if isinstance(value, Module | Namespace | SimpleNamespace):
        return True
    is_users = type(value).__module__.startswith((PACKAGE_PREFIX, "__main__"))
    return is_users and hasattr(value, "__dict__")
