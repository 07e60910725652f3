"""This module keeps PyG's `Sequential` from affecting the rest of the process.

When a `Sequential` is made or copied, PyG generates code for its `forward`. That code imports, by
name, the file that created the `Sequential`. PyG then sets the generated `forward` on the class as
well as on the instance. If the import fails, the instance gets no `forward` of its own. It then
runs the one on the class, which was generated for another model.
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
    """Restore `Sequential.forward` when the context ends, and keep PyG from running user files.

    PyG imports the file that made each `Sequential` in `module`, and that file may be a training
    script. Within the context, an empty module stands in for each such file that is not already
    imported, so the import runs nothing.
    """
    layers = module.modules() if module is not None else ()
    callers = {layer._caller_module for layer in layers if isinstance(layer, Sequential)}
    with ExitStack() as stack:
        stack.callback(setattr, Sequential, "forward", Sequential.forward)
        for caller in callers:
            if caller not in sys.modules:
                sys.modules[caller] = ModuleType(caller)
                stack.callback(sys.modules.pop, caller)
        yield


def give_own_forward(module: Module) -> None:
    """Generate a `forward` for each `Sequential` in the module that has none of its own.

    Such a `Sequential` would otherwise run the class's `forward`, which was made for another model.
    """
    with contained(module):
        layer: Any
        for layer in module.modules():
            if type(layer) is Sequential and "forward" not in vars(layer):
                layer._set_jittable_template()
