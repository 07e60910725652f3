"""This module watches one forward pass, to learn how its layers depend on each other.

The result is a *trace*: the model's calls of message-passing layers and of `propagate`, in order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import MessagePassing

from gnnserve.graph.store import EdgeType
from gnnserve.model.aggregation import SparseAggregation, as_sparse_aggregation
from gnnserve.model.hooks import Arguments, Hooks, PropagateArguments, Slot
from gnnserve.model.runner import Feed, Model

T = TypeVar("T")


class Rows(NamedTuple):
    """A `Rows` record describes a result that has a row for each node of one type.

    Attributes:
        axis: This axis of the result runs over the nodes.
        shape: These are the sizes of the other axes, which make up one node's row.
    """

    node_type: str
    axis: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class TensorArgument(NamedTuple, Generic[T]):
    """A `TensorArgument` says where one tensor lies among the arguments of a layer.

    Attributes:
        key: This is the tensor's place within a pair or a dict, or None if it is a whole argument.
        store_key: This is the node type or edge type that the tensor belongs to.
    """

    slot: Slot
    key: Any
    store_key: T

    def get(self, arguments: Arguments) -> Tensor:
        value: Tensor = arguments[self.slot]
        return value if self.key is None else value[self.key]

    def put(self, arguments: Arguments, value: Any) -> None:
        """Put `value` in this tensor's place among `arguments`.

        If the tensor lies in a pair or a dict, that container is copied and not changed, because
        the model may use it again.
        """
        old = arguments[self.slot]
        if isinstance(old, dict):
            arguments[self.slot] = old | {self.key: value}
        elif self.key is not None:
            items = [value if position == self.key else item for position, item in enumerate(old)]
            arguments[self.slot] = type(old)(items)
        else:
            arguments[self.slot] = value


@dataclass(eq=False)
class Propagation:
    """A `Propagation` records one call of `propagate`.

    Attributes:
        has_edge_index: This is True if the edges were an `edge_index`, and not a sparse matrix.
            Only such a call is optimised.
        per_edge: These keywords of the call have a row for each edge.
        aggregation: This sparse aggregation may replace the call. It is None if none can.
        rows: This describes the result. It is None unless the result has a row for each node.
        hops_before: This is the length of the longest chain of propagations that feeds this one.
        hops_after: This is the length of the longest chain of propagations that this one feeds.
    """

    layer: MessagePassing
    has_edge_index: bool = False
    per_edge: list[str] = field(default_factory=list)
    aggregation: SparseAggregation | None = None
    rows: Rows | None = None
    hops_before: int = 0
    hops_after: int = 0


@dataclass(eq=False)
class LayerCall:
    """A `LayerCall` records one call of a message-passing layer from outside any other such layer.

    Attributes:
        edges: These arguments are the graph's own `edge_index` or `adj_t`, passed on unchanged.
        per_node: These arguments have a row for each node.
        per_edge: These arguments have a row for each edge.
        propagations: These calls of `propagate` were made during the layer's call.
        results: This describes what the layer returned. If that was a dict, it has the same keys,
            and otherwise it has the one key None. It is left empty if the layer returned a value
            that is neither None nor a tensor with a row for each node.
    """

    layer: MessagePassing
    edges: list[TensorArgument[EdgeType]] = field(default_factory=list)
    per_node: list[TensorArgument[str]] = field(default_factory=list)
    per_edge: list[TensorArgument[EdgeType]] = field(default_factory=list)
    propagations: list[Propagation] = field(default_factory=list)
    results: dict[Any, Rows | None] = field(default_factory=dict)

    def split_result(self, result: Any) -> dict[Any, Any]:
        """Return what the layer returned as a dict with the same keys as `results`."""
        return {None: result} if None in self.results else result

    def join_result(self, parts: dict[Any, Any]) -> Any:
        """Turn a dict from `split_result` back into the form that the layer returns."""
        return parts.get(None, parts)


@dataclass(frozen=True)
class Trace:
    """A `Trace` lists the layer calls and the propagations of one forward pass, in order.

    Attributes:
        unused_layers: The model has these layers too, but they did not propagate in that pass.
    """

    layer_calls: list[LayerCall]
    propagations: list[Propagation]
    unused_layers: Sequence[MessagePassing] = ()

    @cached_property
    def layers(self) -> set[MessagePassing]:
        called = {layer_call.layer for layer_call in self.layer_calls}
        propagating = {call.layer for call in self.propagations}
        return called | propagating

    @cached_property
    def depth(self) -> int:
        """Return the length of the longest chain of propagations.

        Parallel propagations, such as those of R-GCN's relations, count once.
        """
        return max((call.hops_after + 1 for call in self.propagations), default=0)


def message_passing_layers(model: Model) -> list[MessagePassing]:
    return [layer for layer in model.module.modules() if isinstance(layer, MessagePassing)]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield each tensor in a value, which may be nested in lists, tuples and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        for item in value.values():
            yield from tensors_in(item)


def storage_of(tensor: Tensor) -> int:
    """Return the address of a tensor's memory, which is the same for all views of the tensor.

    A sparse or empty tensor gives its `id()` instead. Once a tensor and its views are freed,
    another tensor may get the same number.
    """
    if tensor.layout == torch.strided and tensor.numel():
        return tensor.untyped_storage().data_ptr()
    return id(tensor)


def trace(model: Model, feed: Feed) -> Trace:
    """Run the model once, and return the trace of that run.

    The tracer tells which type a tensor belongs to by its length alone. So no two of the feed's
    types, whether node types or edge types, may have the same count.
    """
    tracer = _Tracer(feed)
    layers = message_passing_layers(model)
    with tracer.attached(layers), tracer:
        model.run(feed)
    calls = tracer.propagations
    for number in reversed(range(len(calls))):
        for earlier_number in tracer.dependencies[number]:
            earlier = calls[earlier_number]
            earlier.hops_after = max(earlier.hops_after, calls[number].hops_after + 1)
    used = Trace(tracer.layer_calls, calls).layers
    return Trace(tracer.layer_calls, calls, [layer for layer in layers if layer not in used])


class _Tracer(TorchFunctionMode, Hooks):
    """A `_Tracer` marks every tensor with the propagations that it was computed from.

    A *mark* is the number of a propagation, which is its position in `propagations`.

    Attributes:
        dependencies: For each propagation, this list holds the marks on its inputs.
    """

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self.layer_calls: list[LayerCall] = []
        self.propagations: list[Propagation] = []
        self.dependencies: list[set[int]] = []
        subgraph = feed.batch.subgraph
        self._node_type_by_count = {
            block.cum_sampled_nodes[-1]: name for name, block in subgraph.nodes.items()
        }
        self._edge_type_by_count = {
            block.cum_sampled_edges[-1]: name for name, block in subgraph.edges.items()
        }
        self._edge_type_by_id = {id(tensor): edge_type for edge_type, tensor in feed.edges.items()}
        self._operations: list[str] = []
        # This dict maps a tensor's `storage_of`, which is its address, to the tensor and its marks.
        # Holding the tensor keeps it from being freed, so no later tensor can reuse the address and
        # inherit the marks.
        self._marks: dict[int, tuple[Tensor, set[int]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._operations.append(getattr(func, "__name__", ""))
        if marks := self._marks_on((args, kwargs)):
            written = args[:1] if func is Tensor.__setitem__ else result
            self._mark(written, marks)
        return result

    def call_layer(
        self, layer: MessagePassing, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        layer_call = self._new_layer_call(layer, arguments)
        first = len(self.propagations)
        result = forward(arguments)
        layer_call.propagations = self.propagations[first:]
        parts = result if isinstance(result, dict) else {None: result}
        results = {key: self._rows(value, 0) for key, value in parts.items()}
        if all(results[key] or value is None for key, value in parts.items()):
            layer_call.results = results
        self.layer_calls.append(layer_call)
        return result

    def propagate(
        self, layer: MessagePassing, propagate: Callable[..., Any], arguments: PropagateArguments
    ) -> Any:
        edge_index, size, kwargs = arguments
        number = len(self.propagations)
        call = Propagation(layer)
        dependencies = self._marks_on((edge_index, kwargs))
        self.propagations.append(call)
        self.dependencies.append(dependencies)

        # This list gets the positions in `_operations` at which `message` starts and ends.
        message_span: list[int] = []

        def note_position(*_: Any) -> None:
            message_span.append(len(self._operations))

        with (
            layer.register_message_forward_pre_hook(note_position),
            layer.register_message_forward_hook(note_position),
        ):
            result = propagate(edge_index, size=size, **kwargs)
        self._mark(result, {number})
        call.rows = self._rows(result, layer.node_dim)
        call.hops_before = max(
            (self.propagations[earlier].hops_before + 1 for earlier in dependencies), default=0
        )
        if self._is_telling_edge_index(edge_index):
            call.has_edge_index = True
            call.per_edge = _keywords_of_length(kwargs, edge_index.size(1))
            if len(message_span) == 2:
                start, end = message_span
                operations = self._operations[start:end]
                call.aggregation = as_sparse_aggregation(layer, kwargs, call.per_edge, operations)
        return result

    def _is_telling_edge_index(self, edges: Any) -> bool:
        """Return whether a propagation's edges are an `edge_index` that it can be optimised by.

        If a mask has left no edges, or only the added self-loops, a trial can show nothing. The
        length of an argument would not even tell whether it is by edge or by node.
        """
        if not isinstance(edges, Tensor) or edges.layout != torch.strided:
            return False
        return edges.size(1) > 0 and edges.size(1) not in self._node_type_by_count

    def _new_layer_call(self, layer: MessagePassing, arguments: Arguments) -> LayerCall:
        """Return a record of a call, with its tensors sorted into edges, per-node and per-edge."""
        layer_call = LayerCall(layer)
        for slot, argument in arguments.items():
            for key, tensor in _tensors_of(argument).items():
                if edge_type := self._edge_type_by_id.get(id(tensor)):
                    layer_call.edges.append(TensorArgument(slot, key, edge_type))
                elif tensor.dim() and len(tensor) in self._node_type_by_count:
                    node_type = self._node_type_by_count[len(tensor)]
                    layer_call.per_node.append(TensorArgument(slot, key, node_type))
                elif tensor.dim() and len(tensor) in self._edge_type_by_count:
                    edge_type = self._edge_type_by_count[len(tensor)]
                    layer_call.per_edge.append(TensorArgument(slot, key, edge_type))
        return layer_call

    def _rows(self, result: Any, axis: int) -> Rows | None:
        """Describe a result that has a row for each node along `axis`, or else return None."""
        if not isinstance(result, Tensor) or not -result.dim() <= axis < result.dim():
            return None
        count, *shape = result.movedim(axis, 0).shape
        node_type = self._node_type_by_count.get(count)
        return None if node_type is None else Rows(node_type, axis, tuple(shape), result.dtype)

    def _marks_on(self, value: Any) -> set[int]:
        found: set[int] = set()
        for tensor in tensors_in(value):
            if entry := self._marks.get(storage_of(tensor)):
                _, marks = entry
                found |= marks
        return found

    def _mark(self, value: Any, marks: set[int]) -> None:
        for tensor in tensors_in(value):
            self._marks[storage_of(tensor)] = tensor, marks | self._marks_on(tensor)


def _tensors_of(argument: Any) -> dict[Any, Tensor]:
    """Return the tensors in one argument of a layer, each under its `TensorArgument.key`."""
    if type(argument) in (tuple, list):
        argument = dict(enumerate(argument))
    parts = argument if isinstance(argument, dict) else {None: argument}
    return {key: value for key, value in parts.items() if isinstance(value, Tensor)}


def _keywords_of_length(kwargs: dict[str, Any], length: int) -> list[str]:
    return [
        name
        for name, value in kwargs.items()
        if isinstance(value, Tensor) and value.shape[:1] == (length,)
    ]
