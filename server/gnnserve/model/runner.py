"""This module runs the user's model on a batch."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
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
from gnnserve.model.loader_fields import NUM_NODES, TOTAL_NODES, edge_inputs, node_inputs
from gnnserve.model.moving import move
from gnnserve.model.redirection import Redirection, names_a_gpu
from gnnserve.model.signature import DATA, Inputs, Signature, find_method
from gnnserve.sampling.batch import Batch, gather
from gnnserve.sampling.subgraph import whole

# This type holds a batch's attributes by node type or edge type, and then by name. For example,
# `stores["user"]["x"]` is the users' features.
_Stores = dict[Any, dict[str, Any]]


class WrongTypeError(ModelError):
    """An output that is said to be for one node type has a row for each node of another type."""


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
        # For each pair of a method and a device, this dict says whether the method refers to some
        # other device, and so must run under a `Redirection`. The entry is filled in by the
        # method's first run on the device.
        self._needs_redirection: dict[tuple[str, torch.device], bool] = {}
        self._has_gradients = False
        _silence_graph_modules(module)
        self._caches = Caches(module)
        self.to(CPU)

    def tensors(self) -> dict[str, Tensor]:
        """Return the parameters, buffers and plain tensor attributes, by their dotted paths."""
        tensors = {}
        for path, layer in self.module.named_modules():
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
        with self._running(feed) as outputs:
            # An output may be an embedding table itself, which gets its full contents back when
            # this context ends. Detaching the output here gives a tensor that keeps only the
            # batch's rows.
            return {name: output.detach().to(self.device) for name, output in outputs.items()}

    @contextmanager
    def differentiating(self, feed: Feed) -> Iterator[Outputs]:
        """Run the model with gradients on, and yield its outputs. Take gradients in the context."""
        self._has_gradients = True
        try:
            with self._running(feed) as outputs:
                yield outputs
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

    def run_on(self, graph: Graph, device: torch.device = CPU) -> Outputs:
        """Return the outputs of a plain forward pass over a whole graph.

        A heterogeneous model may return a single tensor without saying which node type it is for.
        The first pass then finds the type from the number of rows, and records it in the signature.

        Raises:
            ModelError: An output does not have exactly one row for each node of its type.
        """
        batch = gather(Features(graph, device), whole(graph))
        outputs = self.run(self.feed(batch))
        for name, output in outputs.items():
            # A float64 attribute can make a float32 model return float64, so each float output is
            # cast back to the dtype of the model's weights.
            if output.is_floating_point():
                outputs[name] = output.to(float_dtype(self.module))
        for name, output in outputs.items():
            node_type = self._node_type_of(output, name, graph)
            if not name:
                self.signature = replace(self.signature, output_type=node_type)
                return {node_type: output}
        return outputs

    @contextmanager
    def _running(self, feed: Feed) -> Iterator[Outputs]:
        signature = self.signature
        tensors = self.tensors() if signature.tables else {}
        with self.evaluating(signature.method), self._tables_cut_to(feed.batch, tensors):
            yield _select(self._call_with(feed), signature, feed.batch.nodes)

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

    def _node_type_of(self, output: Tensor, claimed: str, graph: Graph) -> str:
        """Return the node type whose node count equals an output's length, or raise ModelError.

        `claimed` is the type that the output is said to be for, or is empty if that is not known.
        """
        counts = {name: nodes.count for name, nodes in graph.nodes.items()}
        matching = [name for name, count in counts.items() if output.shape[:1] == (count,)]
        if claimed:
            if claimed in matching:
                return claimed
            if matching:
                raise WrongTypeError(
                    f"the output for {claimed!r} has a row for each {matching[-1]!r} node"
                )
            counts = {claimed: counts[claimed]}
        elif len(matching) == 1:
            return matching[0]

        if self.signature.typed:
            expected = [f"{count:,} {name!r} nodes" for name, count in counts.items()]
        else:
            expected = [f"{count:,} nodes" for count in counts.values()]
        raise ModelError(
            f"{self.signature.method} gave shape {list(output.shape)} for {' or '.join(expected)},"
            " and must give one row a node. Choose another with method= or output="
        )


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


def _select(result: Any, signature: Signature, node_types: Collection[str]) -> Outputs:
    """Return the outputs by node type from whatever the model returned.

    Raises:
        ModelError: `signature.output` picks neither a tensor nor a dict of tensors by node type.
    """
    output = signature.output
    names_a_type = signature.typed and output in node_types
    picked = _pick(result, output, names_a_type)
    if isinstance(picked, Tensor):
        node_type = str(output) if names_a_type else signature.output_type
        return {node_type: picked}
    if signature.typed and isinstance(picked, dict):
        # Some layers return None for a node type that no edge enters. Such a type is left out.
        outputs = {key: value for key, value in picked.items() if isinstance(value, Tensor)}
        if outputs and all(key in node_types for key in outputs):
            return outputs

    if isinstance(result, dict | tuple | list):
        choices = list(result) if isinstance(result, dict) else list(range(len(result)))
        advice = f"pass output= with the one of {choices} that has a row for each node"
    elif isinstance(result, Tensor):
        advice = "leave output= out"
    else:
        advice = "it must be a tensor"
    raise ModelError(f"the model returned a {type(result).__name__} (output={output!r}): {advice}")


def _pick(result: Any, output: Any, names_a_type: bool) -> Any:
    """Return the part of a model's result that `output` names, or None if it has no such part."""
    if output is None:
        return result
    if isinstance(result, Tensor):
        # A single tensor has no parts, but `output` may say which node type the tensor is for.
        return result if names_a_type else None
    try:
        return result[output]
    except (LookupError, TypeError):
        return None
