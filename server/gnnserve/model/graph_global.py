"""Methods that take nothing, and read the graph from a global, as several of PyG's examples do.

def forward(self):
    return self.conv(data.x, data.edge_index)
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.nn import Module

from gnnserve.model.global_reads import graph_global


def taking_data(method: Callable[..., Any]) -> Callable[[Any], Any] | None:
    """Such a method as one that is given its graph, or None if it is of another kind.

    Its code runs with a copy of its globals, so that the script's own `data` is never touched.
    """
    bound: Any = method.forward if isinstance(method, Module) else method
    function = getattr(bound, "__func__", None)
    if not isinstance(function, FunctionType) or not (name := graph_global(function.__code__)):
        return None

    def call(data: Any) -> Any:
        scope = function.__globals__ | {name: data}
        return FunctionType(function.__code__, scope, closure=function.__closure__)(bound.__self__)

    return call
