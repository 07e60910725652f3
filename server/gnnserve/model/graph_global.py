"""This module serves a method that takes no arguments and reads its graph from a global.

Several of PyG's examples are written that way:

    def forward(self):
        return self.conv(data.x, data.edge_index)
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.nn import Module

from gnnserve.model.global_reads import graph_global


def taking_data(method: Callable[..., Any]) -> Callable[[Any], Any] | None:
    """Wrap a method that reads a global graph as a function that takes the graph as its argument.

    Return None for any other method. The wrapper runs the method's code with a copy of its globals,
    so that the script's own `data` is never touched.
    """
    bound_method: Any = method.forward if isinstance(method, Module) else method
    function = getattr(bound_method, "__func__", None)
    if not isinstance(function, FunctionType):
        return None
    graph_name = graph_global(function.__code__)
    if not graph_name:
        return None

    def call(data: Any) -> Any:
        scope = function.__globals__ | {graph_name: data}
        rebound = FunctionType(function.__code__, scope, closure=function.__closure__)
        return rebound(bound_method.__self__)

    return call
