"""This module moves a model to a device, including the tensors that `Module.to` leaves behind.

`Module.to` moves only parameters and buffers. It misses, for example, a tensor in a plain attribute
or in a list, and an attribute such as `self.device = "cuda"`.
"""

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
# Every torch module has these attributes, such as `_parameters`. `Module.to` already moves the
# tensors in them, so `move_fields` skips them.
_TORCH_FIELDS = set(vars(Module()))


def names_a_device(name: object, value: object) -> bool:
    """Return whether a variable holds a device, as an object or as text such as "cuda:0"."""
    if isinstance(value, str):
        return "device" in str(name).lower() and bool(_DEVICE_NAME.fullmatch(value))
    return isinstance(value, torch.device)


def move(module: Module, device: torch.device, functions: Iterable[Any] = ()) -> None:
    """Move a model's weights, and every other tensor or device that it holds, in place.

    If the model, or one of the `functions` that run it, comes from a bundle, the globals of that
    bundle's code are moved too. The globals of a user's running script are not moved, because the
    script may still need them. If the model reads such a global and it is on another GPU,
    `Redirection` copies it to `device` during the run.
    """
    mover = _Mover(device)
    mover.moved(module)
    packages = _bundle_packages([*module.modules(), *functions])
    if packages:
        for name, python_module in list(sys.modules.items()):
            if name.partition(".")[0] in packages:
                mover.move_fields(python_module)


def _bundle_packages(objects: Iterable[Any]) -> set[str]:
    """Return the names of the packages of bundled code that define any of the objects."""
    packages = set()
    for defined in objects:
        module_name = getattr(defined, "__module__", None) or ""
        if module_name.startswith(PACKAGE_PREFIX):
            packages.add(module_name.partition(".")[0])
    return packages


class _Mover:
    """A `_Mover` walks nested containers and objects, and moves their contents to one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Visited objects are keyed by `id()`. Holding each object keeps its id from being reused.
        self._visited: dict[int, Any] = {}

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
            # A named tuple is built by its `_make`, and any other tuple by its class.
            make_tuple = getattr(type(value), "_make", type(value))
            return make_tuple(items)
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
                moved = self.moved(item, key)
                if moved is not item:
                    holder[key] = moved
        elif isinstance(holder, Module):
            for layer in holder.to(self._device).modules():
                self._visited[id(layer)] = layer
                self.move_fields(layer)
        else:
            self.move_fields(holder)


def _has_fields_to_move(value: Any) -> bool:
    """Return whether a value is a torch module, a namespace, or an object of a user's own class.

    Other objects come from libraries and are left alone, as the whole process may share them.
    """
    if isinstance(value, Module | Namespace | SimpleNamespace):
        return True
    is_users = type(value).__module__.startswith((PACKAGE_PREFIX, "__main__"))
    return is_users and hasattr(value, "__dict__")
