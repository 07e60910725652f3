"""Runs the user's module on a batch."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch_geometric.data import Data

from gnnserve.device import CPU
from gnnserve.errors import ModelError
from gnnserve.graph.convert import ADJ_T, EDGE_INDEX, TABLE_ROW
from gnnserve.graph.features import Batch, Features
from gnnserve.graph.store import EDGE, NODE, Graph
from gnnserve.graph.subgraph import whole
from gnnserve.model import sparse
from gnnserve.model.caches import Caches
from gnnserve.model.recipe import load_weights, match_precision
from gnnserve.model.signature import NUM_NODES, Signature, find_method
from gnnserve.model.source import PACKAGE_PREFIX


@dataclass(frozen=True)
class Feed:
    """One call's inputs, and the edges that were among them."""

    batch: Batch
    values: dict[str, Any]
    edges: Tensor  # edge_index or adj_t, as the model gets it


class Model:
    """A module that is ours alone: it is put in eval mode, moved and hooked.

    One thread at a time may run it.
    """

    def __init__(
        self, module: Module, signature: Signature, function: Callable[..., Any] | None = None
    ) -> None:
        self.module = module.eval()
        self.signature = signature
        self._call = (
            partial(function, module) if function else find_method(module, signature.method)
        )
        self.data_type: type[Data] = Data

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
        self.module.to(device)
        for layer in self.module.modules():
            scopes = [vars(layer)]
            if type(layer).__module__.startswith(PACKAGE_PREFIX):  # a script's global `device`
                scopes.append(vars(sys.modules[type(layer).__module__]))
            for scope in scopes:
                for name, value in scope.items():
                    if isinstance(value, torch.device):
                        scope[name] = device
                    elif isinstance(value, Tensor):
                        scope[name] = value.to(device)

    def load(self, weights: Mapping[str, Tensor], graph: Graph) -> None:
        """Load trained weights strictly, on a model that can run on `graph`. Raises ModelError."""
        match_precision(self.module, weights)
        if any(map(is_lazy, self.module.parameters())):
            # Build the lazy layers first: building one resets whatever was loaded into it.
            with torch.random.fork_rng(devices=[]):
                self.run_on(graph)
        load_weights(self.module, weights)

    @contextmanager
    def in_float64(self) -> Iterator[None]:
        floats = [tensor for tensor in self.tensors().values() if tensor.dtype == torch.float32]
        with _swapped(floats, Tensor.double):
            yield

    def feed(self, batch: Batch) -> Feed:
        count, edges = batch.subgraph.num_nodes, batch.edge_index[EDGE]
        known = batch.constants | batch.nodes[NODE] | batch.edges[EDGE]
        known |= {EDGE_INDEX: edges, NUM_NODES: count}
        if ADJ_T in known:
            layout = self.signature.sparse_layout
            known[ADJ_T] = edges = sparse.adj_t(edges, known[ADJ_T], (count, count), layout)
        inputs = self.signature.inputs
        return Feed(batch, {name: to and known[to] for name, to in inputs.items()}, edges)

    def run(self, feed: Feed) -> Tensor:
        """The model's output, which should have a row for each node. It may raise anything."""
        signature, values = self.signature, feed.values
        tables = [self.tensors()[name] for name in signature.tables]
        try:
            with torch.no_grad(), _swapped(tables, lambda t: t[feed.batch.nodes[NODE][TABLE_ROW]]):
                if signature.form == "data":
                    result = self._call(self.data_type(**values))
                elif signature.form == "positions":
                    result = self._call(*values.values())
                else:
                    result = self._call(**values)
                # Detached in here, as it may be one of the tables itself.
                return _select(result, signature.output).detach()
        finally:
            self._caches.clear()

    def run_on(self, graph: Graph, device: torch.device = CPU) -> Tensor:
        """A plain pass over a whole graph. Raises ModelError unless it gives a row a node."""
        outputs = self.run(self.feed(Features(graph, device).gather(whole(graph))))
        if outputs.shape[:1] != (graph.num_nodes,):
            raise ModelError(
                f"{self.signature.method} gave shape {list(outputs.shape)} for {graph.num_nodes:,}"
                " nodes, and must give one row a node. Choose another with method= or output="
            )
        return outputs


def float_dtype(module: Module) -> torch.dtype:
    """The type that features are cast to, and that answers have."""
    found = {tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()}
    if found - {torch.float32, torch.float64}:
        raise ModelError("the model has half-precision weights: serve model.float() instead")
    return torch.float64 if found == {torch.float64} else torch.float32


@contextmanager
def _swapped(tensors: list[Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = change(original)
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


def _select(result: Any, output: int | str | None) -> Tensor:
    if isinstance(result, Tensor) and output is None:
        return result
    try:
        picked = None if isinstance(result, Tensor) else result[output]
    except (LookupError, TypeError):
        picked = None
    if isinstance(picked, Tensor):
        return picked
    if isinstance(result, dict | tuple | list):
        choices = list(result) if isinstance(result, dict) else list(range(len(result)))
        advice = f"pass output= with the one of {choices} that has a row for each node"
    else:
        advice = "leave output= out" if isinstance(result, Tensor) else "it must be a tensor"
    raise ModelError(f"the model returned a {type(result).__name__} (output={output!r}): {advice}")
