"""Watches one forward pass, to learn how its message-passing steps depend on each other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import MessagePassing

from gnnserve.model.hooks import Arguments, Given, Hooks, Slot
from gnnserve.model.products import Product, as_product
from gnnserve.model.runner import Feed, Model


class Rows(NamedTuple):
    """A result with a row for each node."""

    axis: int  # the one that runs over nodes
    shape: tuple[int, ...]  # of the others
    dtype: torch.dtype


@dataclass(eq=False)
class Propagation:
    """One call of `propagate`."""

    layer: MessagePassing
    listed: bool = False  # whether its edges are an `edge_index`, and not a sparse matrix
    per_edge: list[str] = field(default_factory=list)  # the keywords with a row for each edge
    product: Product | None = None
    rows: Rows | None = None
    hops_before: int = 0  # the longest chain of earlier propagations that feeds it
    hops_after: int = 0  # the longest chain of later propagations that its result feeds


@dataclass(eq=False)
class Step:
    """One call of a message-passing layer from outside any other."""

    layer: MessagePassing
    edges: Slot | None  # where it was handed the graph's own edges, untouched
    per_node: list[Slot]
    per_edge: list[Slot]
    propagations: list[Propagation]
    rows: Rows | None


@dataclass(frozen=True)
class Trace:
    steps: list[Step]
    propagations: list[Propagation]

    @cached_property
    def layers(self) -> set[MessagePassing]:
        return {step.layer for step in self.steps} | {call.layer for call in self.propagations}

    @cached_property
    def depth(self) -> int:
        """The longest chain of propagations. Parallel ones, such as R-GCN's, count once."""
        return max((each.hops_after + 1 for each in self.propagations), default=0)


def message_passing_layers(model: Model) -> list[MessagePassing]:
    return [layer for layer in model.module.modules() if isinstance(layer, MessagePassing)]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def storage_of(tensor: Tensor) -> int:
    """The same number for a tensor and its views, while they live."""
    dense = tensor.layout == torch.strided and tensor.numel()
    return tensor.untyped_storage().data_ptr() if dense else id(tensor)


def trace(model: Model, feed: Feed) -> Trace:
    """The feed's counts of nodes and edges must differ, as they tell the arguments apart."""
    tracer = _Tracer(feed)
    with tracer.attached(message_passing_layers(model)), tracer:
        model.run(feed)
    calls = tracer.propagations
    for call, sources in reversed(list(zip(calls, tracer.sources, strict=True))):
        for source in sources:
            calls[source].hops_after = max(calls[source].hops_after, call.hops_after + 1)
    return Trace(tracer.steps, calls)


class _Tracer(TorchFunctionMode, Hooks):
    """Marks every tensor with the propagations that went into it."""

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.propagations: list[Propagation] = []
        self.sources: list[set[int]] = []  # for each propagation, the earlier ones that it read
        self._feed = feed
        self._operations: list[str] = []
        # By storage. The tensor is held so that no other is given its address.
        self._marks: dict[int, tuple[Tensor, set[int]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._operations.append(getattr(func, "__name__", ""))
        if marks := self._marks_on((args, kwargs)):
            self._mark(args[:1] if func is Tensor.__setitem__ else result, marks)
        return result

    def step(
        self, layer: MessagePassing, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        subgraph = self._feed.batch.subgraph
        edges = next((slot for slot, value in arguments.items() if value is self._feed.edges), None)
        others = {slot: value for slot, value in arguments.items() if slot != edges}
        per_node, per_edge = (
            _with_rows(others, n) for n in (subgraph.num_nodes, subgraph.num_edges)
        )
        first = len(self.propagations)
        result = forward(arguments)
        self.steps.append(
            Step(layer, edges, per_node, per_edge, self.propagations[first:], self._rows(result, 0))
        )
        return result

    def propagate(self, layer: MessagePassing, propagate: Callable[..., Any], given: Given) -> Any:
        edge_index, size, kwargs = given
        call = Propagation(layer)
        self.propagations.append(call)
        self.sources.append(self._marks_on((edge_index, kwargs)))
        number, span = len(self.sources) - 1, []

        def note_position(*_: Any) -> None:
            span.append(len(self._operations))

        with (
            layer.register_message_forward_pre_hook(note_position),
            layer.register_message_forward_hook(note_position),
        ):
            result = propagate(edge_index, size=size, **kwargs)
        self._mark(result, {number})
        call.rows = self._rows(result, layer.node_dim)
        call.hops_before = max(
            (self.propagations[n].hops_before + 1 for n in self.sources[number]), default=0
        )
        if isinstance(edge_index, Tensor) and edge_index.layout == torch.strided:
            call.listed = True
            call.per_edge = _with_rows(kwargs, edge_index.size(1))
            if len(span) == 2:
                call.product = as_product(
                    layer, kwargs, call.per_edge, set(self._operations[slice(*span)])
                )
        return result

    def _rows(self, result: Any, axis: int) -> Rows | None:
        if not isinstance(result, Tensor) or not -result.dim() <= axis < result.dim():
            return None
        count, *shape = result.movedim(axis, 0).shape
        return (
            Rows(axis, tuple(shape), result.dtype)
            if count == self._feed.batch.subgraph.num_nodes
            else None
        )

    def _marks_on(self, value: Any) -> set[int]:
        found = (self._marks.get(storage_of(tensor)) for tensor in tensors_in(value))
        return {mark for entry in found if entry for mark in entry[1]}

    def _mark(self, value: Any, marks: set[int]) -> None:
        for tensor in tensors_in(value):
            self._marks[storage_of(tensor)] = tensor, marks | self._marks_on(tensor)


def _with_rows(values: dict[Any, Any], count: int) -> list[Any]:
    return [k for k, v in values.items() if isinstance(v, Tensor) and v.shape[:1] == (count,)]
