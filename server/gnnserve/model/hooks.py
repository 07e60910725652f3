"""This module intercepts the calls of a model's message-passing layers during one run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch_geometric.nn import MessagePassing

# A slot is the position or the keyword of an argument of a layer's `forward`.
Slot = int | str
Arguments = dict[Slot, Any]
# A call of `propagate` has these arguments: `edge_index`, `size`, and the other keywords.
PropagateArguments = tuple[Any, Any, dict[str, Any]]


class Hooks(ABC):
    """A `Hooks` object stands between a model and its message-passing layers.

    Each hook is handed the layer's original `forward` or `propagate`. The hook may call that
    method, with the same arguments or with others, or may return a result without calling it.
    """

    _inside_layer = False

    @abstractmethod
    def call_layer(
        self, layer: MessagePassing, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        """Handle a call of a layer's `forward`. A layer called inside another is not hooked."""

    @abstractmethod
    def propagate(
        self, layer: MessagePassing, propagate: Callable[..., Any], arguments: PropagateArguments
    ) -> Any:
        """Handle a call of a layer's `propagate`."""

    @contextmanager
    def attached(self, layers: Collection[MessagePassing]) -> Iterator[None]:
        """Send the layers' `forward` and `propagate` calls to these hooks, within the context."""
        originals = [(vars(layer), dict(vars(layer))) for layer in layers]
        # Each layer gets instance attributes named `forward` and `propagate`, which Python finds
        # before the class's methods. That costs far less than registering a torch hook. Unlike a
        # torch hook, it also lets us skip the original method.
        for layer in layers:
            vars(layer).update(
                forward=partial(self._forward, layer, layer.forward),
                propagate=partial(self._propagate, layer, layer.propagate),
            )
        try:
            yield
        finally:
            # Restoring each layer's attributes removes the hooks. It also undoes any attribute that
            # the layer set during the run, such as a cached `edge_index`.
            for fields, original in originals:
                fields.clear()
                fields.update(original)

    def _forward(
        self, layer: MessagePassing, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._inside_layer:
            return forward(*args, **kwargs)

        def call(arguments: Arguments) -> Any:
            positional = [arguments[position] for position in range(len(args))]
            keywords = {name: arguments[name] for name in kwargs}
            return forward(*positional, **keywords)

        by_slot: Arguments = dict([*enumerate(args), *kwargs.items()])
        self._inside_layer = True
        try:
            return self.call_layer(layer, call, by_slot)
        finally:
            self._inside_layer = False

    def _propagate(
        self,
        layer: MessagePassing,
        propagate: Callable[..., Any],
        /,
        edge_index: Any,
        size: Any = None,
        **kwargs: Any,
    ) -> Any:
        return self.propagate(layer, propagate, (edge_index, size, kwargs))
