"""Contains what making or copying PyG's `Sequential` does to the rest of the process.

It generates its `forward` from a template that imports the caller's file by name, and then sets
that `forward` on the class as well. One whose import fails runs the class's: another model's.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from torch.nn import Module
from torch_geometric.nn import Sequential


@contextmanager
def contained(module: Module | None = None) -> Iterator[None]:
    """Leave the class as it was, and import none of the files that made `module`."""
    layers = module.modules() if module is not None else ()
    with ExitStack() as stack:
        stack.callback(setattr, Sequential, "forward", Sequential.forward)
        for caller in {layer._caller_module for layer in layers if isinstance(layer, Sequential)}:
            if caller not in sys.modules:
                sys.modules[caller] = ModuleType(caller)
                stack.callback(sys.modules.pop, caller)
        yield


def give_own_forward(module: Module) -> None:
    with contained(module):
        layer: Any
        for layer in module.modules():
            if type(layer) is Sequential and "forward" not in vars(layer):
                layer._set_jittable_template()
