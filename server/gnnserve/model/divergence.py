"""This module notices when a run does not make the calls that were traced at start-up."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch_geometric.nn import MessagePassing

from gnnserve.model.hooks import Arguments, Hooks, PropagateArguments
from gnnserve.model.trace import Trace


class Diverged(Exception):
    """A run calls its layers in another order, or has other shapes, than the traced run.

    That happens, for example, if the model's control flow depends on the data.
    """


class UnexpectedLayer(Diverged):
    """A run calls a layer that the traced run did not, so it may look beyond its subgraph."""


class OtherProgram(Diverged):
    """A graph-level value has changed which operations the model runs. The message names it."""


def refusing_unused_layers(trace: Trace) -> AbstractContextManager[None]:
    """Return a context in which a layer that the trace lacks raises `UnexpectedLayer`."""
    return _Guard().attached(trace.unused_layers) if trace.unused_layers else nullcontext()


class _Guard(Hooks):
    def call_layer(
        self, layer: MessagePassing, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        return forward(arguments)

    def propagate(
        self, layer: MessagePassing, propagate: Callable[..., Any], arguments: PropagateArguments
    ) -> Any:
        raise UnexpectedLayer
