"""This module runs the user's model on a batch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.nn.parameter import is_lazy
from torch_geometric.data import Data, HeteroData

from gnnserve.device import CPU
from gnnserve.errors import ModelError
from gnnserve.graph.convert import ADJ_T, EDGE_INDEX, TABLE_ROW, AnyData
from gnnserve.graph.features import Features
from gnnserve.graph.store import EDGE, NODE, EdgeType, Graph
from gnnserve.model import sparse
from gnnserve.model.accuracy import Outputs
from gnnserve.model.caches import Caches
from gnnserve.model.graph_global import GraphGlobals, lone_reader
from gnnserve.model.heads import UNKNOWN_TYPE, Head, by_head, find_heads, join, select
from gnnserve.model.loader_fields import NUM_NODES, TOTAL_NODES, edge_inputs, node_inputs
from gnnserve.model.moving import move
from gnnserve.model.recipe import weights_of
from gnnserve.model.redirection import Redirection, names_a_gpu
from gnnserve.model.signature import DATA, Inputs, Signature, find_method
from gnnserve.sampling.batch import Batch, gather
from gnnserve.sampling.subgraph import whole

# This type holds a batch's attributes by node type or edge type, and then by name. For example,
# `stores["user"]["x"]` is the users' features.
_Stores = dict[Any, dict[str, Any]]

# This type holds a run's outputs by name, and then by type.
_Selected = dict[str, dict[Any, Tensor]]

# The weights of separate link decoders have this prefix among a bundle's weights.
DECODERS = "_decoders"


@dataclass(frozen=True)
class Feed:
    """A `Feed` holds the inputs for one call of the model.

    Attributes:
        values: This dict holds the value of each name in `Signature.sources`.
        edges: This dict holds each edge type's `edge_index` or `adj_t`. They are the same objects
            that the model gets, so the tracer can recognise them among a layer's arguments.
    """

    batch: Batch
    values: dict[str, Any]
    edges: dict[EdgeType, Tensor]


class Model:
    """A `Model` calls a user's module in the way that its signature says.

    No other code may use the module, because this class puts it in eval mode and moves it between
    devices, and its layers are hooked during a run. Only one thread at a time may run it.

    Attributes:
        on_data: If the model takes a `Data`, it gets `on_data(data)` instead. By default that is
            the same object. Packing replaces the function, to record which fields the model reads.
        graph_globals: This gives the `Data` to the functions that read their graph from a global.
        decoders: These link decoders are not part of the module. They are keyed by `Link.decoder`.
        decoder_modules: This holds those of them that are modules.
    """

    def __init__(
        self, module: Module, signature: Signature, function: Callable[..., Any] | None = None
    ) -> None:
        """Wrap a module. If `function` is given, `function(module, data)` runs the model."""
        self.module = module.eval()
        self.signature = signature
        implied = {}
        if signature.form == "data" and not function:
            implied = lone_reader(find_method(module, signature.method))
        self._takes_only_self = bool(implied)
        self.graph_globals = GraphGlobals(implied | signature.readers)
        self.graph_globals.attach(module)
        self._call: Callable[..., Any]
        if function:
            self._call = partial(self.graph_globals.replacement(function), module)
        else:
            self._call = find_method(module, signature.method)
        self.on_data: Callable[[AnyData], AnyData] = lambda data: data
        self._function = function
        self.decoders: dict[str, Callable[..., Any]] = {}
        self.decoder_modules = ModuleList()
        # For each pair of a method and a device, this dict says whether the method refers to some
        # other device, and so must run under a `Redirection`. The entry is filled in by the
        # method's first run on the device.
        self._needs_redirection: dict[tuple[str, torch.device], bool] = {}
        self._has_gradients = False
        _silence_graph_modules(module)
        self._caches = Caches(module)
        self.to(CPU)

    def add_decoder(self, name: str, decoder: Callable[..., Any]) -> None:
        """Take a link decoder that is a function, or a module that no other code will use."""
        self.decoders[name] = decoder
        if isinstance(decoder, Module):
            self.decoder_modules.append(decoder.eval())
            move(decoder, self.device)

    def weights(self) -> dict[str, Tensor]:
        """Return the state dict of the module, together with those of the separate decoders."""
        of_decoders = weights_of(self.decoder_modules)
        return weights_of(self.module) | {f"{DECODERS}.{k}": it for k, it in of_decoders.items()}

    def tensors(self) -> dict[str, Tensor]:
        """Return the parameters, buffers and plain tensor attributes, by their dotted paths."""
        tensors = {}
        for path, layer in chain(
            self.module.named_modules(), self.decoder_modules.named_modules(prefix=DECODERS)
        ):
            fields = vars(layer) | layer._parameters | layer._buffers
            for name, value in fields.items():
                if isinstance(value, Tensor) and not is_lazy(value):
                    tensors[f"{path}.{name}".lstrip(".")] = value
        return tensors

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors().values())

    def to(self, device: torch.device) -> None:
        """Move the module, and every tensor that it holds, to a device."""
        move(self.module, device, [self._function])
        move(self.decoder_modules, device, self.decoders.values())
        self.device = device

    def altered(self, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
        """Return a context in which each of the model's tensors holds `change(tensor)`."""
        return _swapped([(tensor, change(tensor.data)) for tensor in self.tensors().values()])

    def in_float64(self) -> AbstractContextManager[None]:
        """Return a context in which the model's float32 tensors are float64."""

        def widened(tensor: Tensor) -> Tensor:
            return tensor.double() if tensor.dtype == torch.float32 else tensor

        return self.altered(widened)

    def feed(self, batch: Batch) -> Feed:
        """Return the model's inputs for a batch."""
        signature = self.signature
        sources = signature.sources
        stores, edges = _stores_of(batch, sources, signature.sparse_layout)
        if signature.typed:
            available = _by_attribute(stores, sources) | batch.constants
            available[TOTAL_NODES] = batch.subgraph.num_nodes
        else:
            available = batch.constants | stores[NODE] | stores[EDGE]
        return Feed(batch, {name: available[name] for name in sources}, edges)

    def run(self, feed: Feed) -> Outputs:
        """Run the model, and return its outputs, which should have a row for each node.

        The model is the user's code, so this method may raise any exception.
        """
        with self._running(feed) as selected:
            return self._detached(self._joined(selected, feed))

    @contextmanager
    def differentiating(self, feed: Feed) -> Iterator[Outputs]:
        """Run the model with gradients on, and yield its outputs. Take gradients in the context."""
        self._has_gradients = True
        try:
            with self._running(feed) as selected:
                yield self._joined(selected, feed)
        finally:
            self._has_gradients = False

    @contextmanager
    def evaluating(self, method: str) -> Iterator[None]:
        """Provide the context that every call of one of the module's methods must be made in.

        Gradients are off, except within `differentiating`. Torch calls that name another GPU go to
        the model's device. Whatever the module has cached during the call is cleared on exit.
        """
        key = (method, self.device)
        needed = self._needs_redirection.get(key)
        redirection = Redirection(self.device)
        # Redirection slows every torch operation down. It is therefore left out if the method's
        # first run on this device showed that nothing needs redirecting.
        context = nullcontext() if needed is False else redirection
        try:
            with torch.set_grad_enabled(self._has_gradients), context:
                yield
            if needed is None:
                self._needs_redirection[key] = redirection.was_needed or names_a_gpu(self.module)
        finally:
            self._caches.clear()

    def run_heads(self, feed: Feed) -> dict[Head, Tensor]:
        """Run the model, and return each head's own rows, which may be by node or by edge."""
        if not self.signature.heads:
            outputs = self.run(feed)
            return dict(zip(self.signature.heads_for(outputs), outputs.values(), strict=True))
        with self._running(feed) as selected:
            found = by_head(selected, self.signature.heads)
            return {head: output.detach().to(self.device) for head, output in found.items()}

    def feed_whole(self, graph: Graph, device: torch.device = CPU) -> Feed:
        return self.feed(gather(Features(graph, device), whole(graph)))

    def run_on(
        self, graph: Graph, device: torch.device = CPU, *, is_first: bool = False
    ) -> Outputs:
        """Return the outputs of a plain forward pass over a whole graph.

        A model may return a tensor without saying which nodes or edges it is for. The first pass
        finds that from the number of rows, and records it in the signature.

        Raises:
            ModelError: An output does not have exactly one row for each node or edge of its type.
        """
        feed = self.feed_whole(graph, device)
        with self._running(feed) as selected:
            if is_first:
                self._record_heads(selected, graph)
            outputs = self._detached(self._joined(selected, feed))
        find_heads({"": outputs}, graph, self.signature.method)
        # A float64 attribute can make a float32 model return float64, so each float output is cast
        # back to the dtype of the model's weights.
        dtype = float_dtype(self.module)
        return {k: it.to(dtype) if it.is_floating_point() else it for k, it in outputs.items()}

    def _record_heads(self, selected: _Selected, graph: Graph) -> None:
        signature = self.signature
        heads = find_heads(selected, graph, signature.method)
        if signature.outputs or any(head.is_by_edge for head in heads):
            self.signature = replace(signature, heads=heads)
        elif UNKNOWN_TYPE in selected[""]:
            self.signature = replace(signature, output_type=heads[0].node_type)

    @contextmanager
    def _running(self, feed: Feed) -> Iterator[_Selected]:
        signature = self.signature
        tensors = self.tensors() if signature.tables else {}
        selectors = signature.outputs or {"": signature.output}
        types: list[Any] = [*feed.batch.nodes, *feed.batch.edges] if signature.typed else []
        with self.evaluating(signature.method), self._tables_cut_to(feed.batch, tensors):
            result = self._call_with(feed)
            yield {name: select(result, selector, types) for name, selector in selectors.items()}

    def _joined(self, selected: _Selected, feed: Feed) -> Outputs:
        signature = self.signature
        if signature.heads:
            return join(by_head(selected, signature.heads), feed.batch)
        return {key or signature.output_type: output for key, output in selected[""].items()}

    def _detached(self, outputs: Outputs) -> Outputs:
        # An output may be an embedding table itself, which gets its full contents back when the run
        # ends. Detaching the output before that gives a tensor that keeps only the batch's rows.
        return {name: output.detach().to(self.device) for name, output in outputs.items()}

    def _tables_cut_to(
        self, batch: Batch, tensors: dict[str, Tensor]
    ) -> AbstractContextManager[None]:
        """Return a context in which the embedding tables have only the rows of a batch's nodes."""
        pairs = []
        for path, node_type in self.signature.tables.items():
            table = tensors[path]
            pairs.append((table, table[batch.nodes[node_type][TABLE_ROW]]))
        return _swapped(pairs)

    def _call_with(self, feed: Feed) -> Any:
        signature = self.signature
        if not signature.data_fields:
            return self._call_method(feed.values)
        data = self.on_data(_data_of(feed, signature))
        with self.graph_globals.supplying(data):
            return self._call_method(feed.values | {DATA: data})

    def _call_method(self, values: dict[str, Any]) -> Any:
        signature = self.signature
        if signature.form == "data":
            return self._call() if self._takes_only_self else self._call(values[DATA])
        arguments = _look_up(signature.inputs, values)
        if signature.form == "positions":
            return self._call(*arguments.values())
        return self._call(**arguments)


def float_dtype(module: Module) -> torch.dtype:
    """Return the dtype of the model's weights, which is also the dtype of its answers.

    Raises:
        ModelError: The model has half-precision weights.
    """
    found = {tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()}
    if found - {torch.float32, torch.float64}:
        raise ModelError("the model has half-precision weights: serve model.float() instead")
    return torch.float64 if found == {torch.float64} else torch.float32


def _silence_graph_modules(module: Module) -> None:
    """Stop each `GraphModule` in a model, such as `to_hetero` makes, from printing its errors.

    The probe causes many errors on purpose. Each `GraphModule` has a class of its own, so replacing
    the class's `__call__` affects no other model.
    """
    for layer in module.modules():
        if isinstance(layer, torch.fx.GraphModule):
            type(layer).__call__ = Module.__call__  # type: ignore[method-assign]


@contextmanager
def _swapped(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Give the first tensor of each pair the contents of the second, within the context."""
    originals = [(tensor, tensor.data) for tensor, _ in pairs]
    try:
        for tensor, contents in pairs:
            tensor.data = contents
        yield
    finally:
        for tensor, original in originals:
            tensor.data = original


def _stores_of(
    batch: Batch, sources: list[str], sparse_layout: str
) -> tuple[_Stores, dict[EdgeType, Tensor]]:
    """Return the attributes of each node type and edge type, and the edges that the model gets.

    The attributes include `num_nodes`, `edge_index`, the computed inputs among `sources` and, if
    the graph stores one, `adj_t`.
    """
    counts = {name: block.cum_sampled_nodes[-1] for name, block in batch.subgraph.nodes.items()}
    stores: _Stores = {
        name: attributes | node_inputs(sources, counts[name], batch.rows[name].device)
        for name, attributes in batch.nodes.items()
    }
    edges = dict(batch.edge_index)
    for edge_type, attributes in batch.edges.items():
        store = attributes | edge_inputs(sources, edges[edge_type])
        store[EDGE_INDEX] = edges[edge_type]
        if ADJ_T in attributes:
            shape = counts[edge_type.target], counts[edge_type.source]
            store[ADJ_T] = sparse.adj_t(edges[edge_type], attributes[ADJ_T], shape, sparse_layout)
            edges[edge_type] = store[ADJ_T]
        stores[tuple(edge_type)] = store
    return stores, edges


def _by_attribute(stores: _Stores, sources: list[str]) -> dict[str, Any]:
    """Return a dict by type, such as PyG's `x_dict`, for each attribute that the model takes."""
    return {
        name: {key: store[name] for key, store in stores.items() if name in store}
        for name in sources
    }


def _look_up(inputs: Inputs, values: dict[str, Any]) -> dict[str, Any]:
    """Return the value for each parameter or field in `inputs`."""
    return {name: values[source] if source else None for name, source in inputs.items()}


def _data_of(feed: Feed, signature: Signature) -> AnyData:
    fields = _look_up(signature.data_fields, feed.values)
    if not signature.typed:
        return Data(**fields)
    data = HeteroData()
    # A `HeteroData` lists its node types in the order in which they first get an attribute. Every
    # node type has `num_nodes`, so setting that first keeps the types in the graph's order.
    for name in sorted(fields, key=lambda name: name != NUM_NODES):
        value = fields[name]
        if value is None or signature.data_fields[name] in feed.batch.constants:
            setattr(data, name, value)
        else:
            for store_key, attribute in value.items():
                data[store_key][name] = attribute
    return data
