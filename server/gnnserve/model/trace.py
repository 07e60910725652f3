"""Watches one forward pass, to learn how its message-passing steps depend on each other."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import MessagePassing

from gnnserve.graph.store import EDGE
from gnnserve.model.runner import Feed, Model

Slot = int | str  # an argument's position or keyword


@dataclass
class Propagation:
    """One call of `propagate`."""

    layer: MessagePassing
    per_edge: list[str]  # the keywords that have a row for each edge
    hops_after: int = 0  # the longest chain of later propagations that its result feeds


@dataclass
class Step:
    """One call of a message-passing layer from outside any other."""

    layer: MessagePassing
    edges: Slot | None  # where it was handed the graph's own edges, untouched
    per_node: list[Slot]
    per_edge: list[Slot]
    propagations: list[Propagation] = field(default_factory=list)


@dataclass(frozen=True)
class Trace:
    steps: list[Step]
    propagations: list[Propagation]

    @property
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
    with ExitStack() as hooks, tracer:
        for layer in message_passing_layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(tracer.enter, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(tracer.leave))
            hooks.enter_context(layer.register_propagate_forward_hook(tracer.propagated))
        model.run(feed)
    calls = tracer.propagations
    for call, sources in reversed(list(zip(calls, tracer.sources, strict=True))):
        for source in sources:
            calls[source].hops_after = max(calls[source].hops_after, call.hops_after + 1)
    return Trace(tracer.steps, calls)


class _Tracer(TorchFunctionMode):
    """Marks every tensor with the propagations that went into it."""

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.propagations: list[Propagation] = []
        self.sources: list[set[int]] = []  # for each propagation, the earlier ones that it read
        self._feed = feed
        self._nesting = 0
        # By storage. The tensor is held so that no other is given its address.
        self._marks: dict[int, tuple[Tensor, set[int]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if marks := self._marks_on((args, kwargs)):
            self._mark(args[:1] if func is Tensor.__setitem__ else result, marks)
        return result

    def enter(self, layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._nesting += 1
        if self._nesting > 1:
            return
        subgraph = self._feed.batch.subgraph
        slots: dict[Slot, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        edges = next((slot for slot, value in slots.items() if value is self._feed.edges), None)
        slots.pop(edges, None)  # type: ignore[arg-type]
        per_edge = _with_rows(slots, subgraph.edges[EDGE].ends[-1])
        self.steps.append(Step(layer, edges, _with_rows(slots, subgraph.num_nodes), per_edge))

    def leave(self, layer: Module, args: Any, result: Any) -> None:
        self._nesting -= 1

    def propagated(self, layer: Module, inputs: tuple[Any, Any, dict[str, Any]], out: Any) -> None:
        edges, _, kwargs = inputs
        listed = isinstance(edges, Tensor) and edges.layout == torch.strided
        call = Propagation(layer, _with_rows(kwargs, edges.size(1)) if listed else [])
        self.sources.append(self._marks_on((inputs, out)))
        self._mark(out, {len(self.propagations)})
        self.propagations.append(call)
        if self._nesting:
            self.steps[-1].propagations.append(call)

    def _marks_on(self, value: Any) -> set[int]:
        found = (self._marks.get(storage_of(tensor)) for tensor in tensors_in(value))
        return {mark for entry in found if entry for mark in entry[1]}

    def _mark(self, value: Any, marks: set[int]) -> None:
        for tensor in tensors_in(value):
            self._marks[storage_of(tensor)] = tensor, marks | self._marks_on(tensor)


def _with_rows(values: dict[Any, Any], count: int) -> list[Any]:
    return [k for k, v in values.items() if isinstance(v, Tensor) and v.shape[:1] == (count,)]
