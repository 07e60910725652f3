"""Runs the user's module on a batch."""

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
from gnnserve.model.graph_global import taking_data
from gnnserve.model.moving import move
from gnnserve.model.redirection import Redirection, names_a_gpu
from gnnserve.model.signature import NUM_NODES, Signature, find_method
from gnnserve.sampling.batch import Batch, gather
from gnnserve.sampling.subgraph import whole


class WrongTypeError(ModelError):
    """An output belongs to another node type than it is said to."""


@dataclass(frozen=True)
class Feed:
    """One call's inputs, and the edges that were among them."""

    batch: Batch
    values: dict[str, Any]
    edges: dict[EdgeType, Tensor]  # edge_index or adj_t, as the model gets it


class Model:
    """A module that is ours alone: it is put in eval mode, moved and hooked.

    One thread at a time may run it.
    """

    def __init__(
        self, module: Module, signature: Signature, function: Callable[..., Any] | None = None
    ) -> None:
        self.module = module.eval()
        self.signature = signature
        method = partial(function, module) if function else find_method(module, signature.method)
        self._call: Callable[..., Any] = taking_data(method) or method
        self.on_data: Callable[[AnyData], AnyData] = lambda data: data  # before the model gets it

        for traced in module.modules():  # as to_hetero's are, each with a class of its own
            if isinstance(traced, torch.fx.GraphModule):
                # Its own call prints every error, and the probe causes many on purpose.
                type(traced).__call__ = Module.__call__  # type: ignore[method-assign]
        self._function = function
        # Whether a method names other devices than the one that it runs on. Its first run tells.
        self._needs_redirection: dict[tuple[str, torch.device], bool] = {}
        self._caches = Caches(module)
        self.to(CPU)

    def tensors(self) -> dict[str, Tensor]:
        """Parameters, buffers, and tensors that are plain attributes, by dotted path."""
        return {
            f"{path}.{name}".lstrip("."): value
            for path, layer in self.module.named_modules()
            for name, value in (vars(layer) | layer._parameters | layer._buffers).items()
            if isinstance(value, Tensor) and not is_lazy(value)
        }

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors().values())

    def to(self, device: torch.device) -> None:
        move(self.module, device, [self._function])
        self.device = device

    def altered(self, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
        """Within the block, each of the model's tensors has the contents that `change` gives it."""
        return _swapped([(tensor, change(tensor.data)) for tensor in self.tensors().values()])

    def in_float64(self) -> AbstractContextManager[None]:
        return self.altered(lambda each: each.double() if each.dtype == torch.float32 else each)

    def feed(self, batch: Batch) -> Feed:
        signature, edges = self.signature, dict(batch.edge_index)
        counts = {name: block.cum_sampled_nodes[-1] for name, block in batch.subgraph.nodes.items()}
        stores: dict[Any, dict[str, Any]] = {
            name: values | {NUM_NODES: counts[name]} for name, values in batch.nodes.items()
        }
        for edge_type, values in batch.edges.items():
            stores[tuple(edge_type)] = store = values | {EDGE_INDEX: edges[edge_type]}
            if ADJ_T in values:
                shape = counts[edge_type.target], counts[edge_type.source]
                store[ADJ_T] = edges[edge_type] = sparse.adj_t(
                    edges[edge_type], values[ADJ_T], shape, signature.sparse_layout
                )
        if signature.typed:
            known = {
                name: {key: store[name] for key, store in stores.items() if name in store}
                for name in signature.inputs.values()
                if name
            } | batch.constants
        else:
            known = batch.constants | stores[NODE] | stores[EDGE]
        return Feed(batch, {name: to and known[to] for name, to in signature.inputs.items()}, edges)

    def run(self, feed: Feed) -> Outputs:
        """The model's outputs, which should have a row for each node. It may raise anything."""
        signature, values, nodes = self.signature, feed.values, feed.batch.nodes
        tensors = self.tensors() if signature.tables else {}
        with (
            self.evaluating(signature.method),
            _swapped(
                [
                    (tensors[k], tensors[k][nodes[store_key][TABLE_ROW]])
                    for k, store_key in signature.tables.items()
                ]
            ),
        ):
            if signature.form == "data":
                data = _typed_data(feed, signature) if signature.typed else Data(**values)
                result = self._call(self.on_data(data))
            elif signature.form == "positions":
                result = self._call(*values.values())
            else:
                result = self._call(**values)
            # Detached in here, as one may be a table itself.
            outputs = _select(result, signature, nodes)
            return {name: each.detach().to(self.device) for name, each in outputs.items()}

    @contextmanager
    def evaluating(self, method: str) -> Iterator[None]:
        """Surround any call of one of the module's methods. The module remembers nothing of it."""
        needed = self._needs_redirection.get(key := (method, self.device))
        redirection = Redirection(self.device)  # It slows every operation down.
        try:
            with torch.no_grad(), nullcontext() if needed is False else redirection:
                yield
            if needed is None:
                self._needs_redirection[key] = redirection.was_needed or names_a_gpu(self.module)
        finally:
            self._caches.clear()

    def run_on(self, graph: Graph, device: torch.device = CPU) -> Outputs:
        """A plain pass over a whole graph. Raises ModelError unless it gives a row a node.

        The first one settles which node type a single tensor is for.
        """
        outputs = self.run(self.feed(gather(Features(graph, device), whole(graph))))
        for name, output in outputs.items():
            if output.is_floating_point():  # A float64 attribute can widen the model's output.
                outputs[name] = output.to(float_dtype(self.module))
        counts = {name: nodes.count for name, nodes in graph.nodes.items()}
        lengths: dict[Any, str] = {(count,): name for name, count in counts.items()}
        for name, output in list(outputs.items()):
            among = {name: counts[name]} if name else counts
            fitting = [each for each, count in among.items() if output.shape[:1] == (count,)]
            if name and not fitting and (other := lengths.get(output.shape[:1])):
                raise WrongTypeError(f"the output for {name!r} has a row for each {other!r} node")
            if len(fitting) != 1:
                nodes = " or ".join(
                    f"{n:,} {f'{each!r} ' * self.signature.typed}nodes" for each, n in among.items()
                )
                raise ModelError(
                    f"{self.signature.method} gave shape {list(output.shape)} for {nodes}, and must"
                    " give one row a node. Choose another with method= or output="
                )
            if not name:
                self.signature = replace(self.signature, output_type=fitting[0])
                return {fitting[0]: output}
        return outputs


def float_dtype(module: Module) -> torch.dtype:
    """The type of the model's weights, which is also that of its answers."""
    found = {tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()}
    if found - {torch.float32, torch.float64}:
        raise ModelError("the model has half-precision weights: serve model.float() instead")
    return torch.float64 if found == {torch.float64} else torch.float32


@contextmanager
def _swapped(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Give each tensor other contents for a while."""
    originals = [(tensor, tensor.data) for tensor, _ in pairs]
    try:
        for tensor, contents in pairs:
            tensor.data = contents
        yield
    finally:
        for tensor, original in originals:
            tensor.data = original


def _typed_data(feed: Feed, signature: Signature) -> HeteroData:
    data = HeteroData()
    for name, value in sorted(feed.values.items(), key=lambda item: item[0] != NUM_NODES):
        if value is None or signature.inputs[name] in feed.batch.constants:
            setattr(data, name, value)
        else:
            for key, each in value.items():  # num_nodes is first, and puts the types in order
                data[key][name] = each
    return data


def _select(result: Any, signature: Signature, node_types: Collection[str]) -> Outputs:
    output, picked = signature.output, result
    names_a_type = signature.typed and output in node_types
    if output is not None and not (names_a_type and isinstance(result, Tensor)):
        try:
            picked = None if isinstance(result, Tensor) else result[output]
        except (LookupError, TypeError):
            picked = None
    if isinstance(picked, Tensor):
        return {str(output) if names_a_type else signature.output_type: picked}
    by_type = picked if signature.typed and isinstance(picked, dict) else {}
    # A type that no edge enters comes out of some layers as None.
    outputs = {key: each for key, each in by_type.items() if isinstance(each, Tensor)}
    if outputs and all(key in node_types for key in outputs):
        return outputs
    if isinstance(result, dict | tuple | list):
        choices = list(result) if isinstance(result, dict) else list(range(len(result)))
        advice = f"pass output= with the one of {choices} that has a row for each node"
    else:
        advice = "leave output= out" if isinstance(result, Tensor) else "it must be a tensor"
    raise ModelError(f"the model returned a {type(result).__name__} (output={output!r}): {advice}")
