"""Watches one forward pass, to learn how its message-passing layers depend on each other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import MessagePassing

from gnnserve.graph.store import EdgeType
from gnnserve.model.aggregation import SparseAggregation, as_product
from gnnserve.model.hooks import Arguments, Given, Hooks, Slot
from gnnserve.model.runner import Feed, Model

T = TypeVar("T")


class Rows(NamedTuple):
    """A result with a row for each node."""

    node_type: str
    axis: int  # the one that runs over nodes
    shape: tuple[int, ...]  # of the others
    dtype: torch.dtype


class Leaf(NamedTuple, Generic[T]):
    """A tensor among a layer's arguments, and the type of node or edge that it is about."""

    slot: Slot
    key: Any  # within a pair or a dict, or None if it is the argument itself
    store_key: T

    def get(self, arguments: Arguments) -> Tensor:
        value: Tensor = arguments[self.slot]
        return value if self.key is None else value[self.key]

    def put(self, arguments: Arguments, value: Any) -> None:
        """A pair or a dict is copied, as it is the model's own."""
        if isinstance(old := arguments[self.slot], dict):
            value = old | {self.key: value}
        elif self.key is not None:
            value = type(old)(value if at == self.key else each for at, each in enumerate(old))
        arguments[self.slot] = value


@dataclass(eq=False)
class Propagation:
    """One call of `propagate`."""

    layer: MessagePassing
    listed: bool = False  # whether its edges are an `edge_index`, and not a sparse matrix
    per_edge: list[str] = field(default_factory=list)  # the keywords with a row for each edge
    product: SparseAggregation | None = None
    rows: Rows | None = None
    hops_before: int = 0  # the longest chain of earlier propagations that feeds it
    hops_after: int = 0  # the longest chain of later propagations that its result feeds


@dataclass(eq=False)
class LayerCall:
    """One call of a message-passing layer from outside any other."""

    layer: MessagePassing
    edges: list[Leaf[EdgeType]]  # the graph's own, untouched
    per_node: list[Leaf[str]]
    per_edge: list[Leaf[EdgeType]]
    propagations: list[Propagation]
    # Its result, under the key None, or each value of a dict. Empty unless all are rows or None.
    results: dict[Any, Rows | None]

    def parts(self, result: Any) -> dict[Any, Any]:
        return {None: result} if None in self.results else result

    def whole(self, parts: dict[Any, Any]) -> Any:
        return parts.get(None, parts)


@dataclass(frozen=True)
class Trace:
    layer_calls: list[LayerCall]
    propagations: list[Propagation]

    @cached_property
    def layers(self) -> set[MessagePassing]:
        return {layer_call.layer for layer_call in self.layer_calls} | {
            call.layer for call in self.propagations
        }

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
    """The feed's types must all have different counts, as they tell the arguments apart."""
    tracer = _Tracer(feed)
    with tracer.attached(message_passing_layers(model)), tracer:
        model.run(feed)
    calls = tracer.propagations
    for call, sources in reversed(list(zip(calls, tracer.sources, strict=True))):
        for source in sources:
            calls[source].hops_after = max(calls[source].hops_after, call.hops_after + 1)
    return Trace(tracer.layer_calls, calls)


class _Tracer(TorchFunctionMode, Hooks):
    """Marks every tensor with the propagations that went into it."""

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self.layer_calls: list[LayerCall] = []
        self.propagations: list[Propagation] = []
        self.sources: list[set[int]] = []  # for each propagation, the earlier ones that it read
        subgraph = feed.batch.subgraph
        self._node_types = {
            block.cum_sampled_nodes[-1]: name for name, block in subgraph.nodes.items()
        }
        self._edge_types = {
            block.cum_sampled_edges[-1]: name for name, block in subgraph.edges.items()
        }
        self._own_edges = {id(tensor): edge_type for edge_type, tensor in feed.edges.items()}
        self._operations: list[str] = []
        # By storage. The tensor is held so that no other is given its address.
        self._marks: dict[int, tuple[Tensor, set[int]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._operations.append(getattr(func, "__name__", ""))
        if marks := self._marks_on((args, kwargs)):
            self._mark(args[:1] if func is Tensor.__setitem__ else result, marks)
        return result

    def call_layer(
        self, layer: MessagePassing, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        layer_call = LayerCall(layer, [], [], [], [], {})
        for slot, argument in arguments.items():
            for key, value in _tensors_of(argument).items():
                if edge_type := self._own_edges.get(id(value)):
                    layer_call.edges.append(Leaf(slot, key, edge_type))
                elif value.dim() and len(value) in self._node_types:
                    layer_call.per_node.append(Leaf(slot, key, self._node_types[len(value)]))
                elif value.dim() and len(value) in self._edge_types:
                    layer_call.per_edge.append(Leaf(slot, key, self._edge_types[len(value)]))
        first = len(self.propagations)
        result = forward(arguments)
        layer_call.propagations = self.propagations[first:]
        parts = result if isinstance(result, dict) else {None: result}
        results = {key: self._rows(value, 0) for key, value in parts.items()}
        if all(results[key] or value is None for key, value in parts.items()):
            layer_call.results = results
        self.layer_calls.append(layer_call)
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
        node_type = self._node_types.get(count)
        return None if node_type is None else Rows(node_type, axis, tuple(shape), result.dtype)

    def _marks_on(self, value: Any) -> set[int]:
        found = (self._marks.get(storage_of(tensor)) for tensor in tensors_in(value))
        return {mark for entry in found if entry for mark in entry[1]}

    def _mark(self, value: Any, marks: set[int]) -> None:
        for tensor in tensors_in(value):
            self._marks[storage_of(tensor)] = tensor, marks | self._marks_on(tensor)


def _tensors_of(argument: Any) -> dict[Any, Tensor]:
    if type(argument) in (tuple, list):
        argument = dict(enumerate(argument))
    parts = argument if isinstance(argument, dict) else {None: argument}
    return {key: value for key, value in parts.items() if isinstance(value, Tensor)}


def _with_rows(values: dict[Any, Any], count: int) -> list[Any]:
    return [k for k, v in values.items() if isinstance(v, Tensor) and v.shape[:1] == (count,)]
