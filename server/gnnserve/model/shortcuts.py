"""Hooks that make an unmodified model compute only what its targets need.

With r hops still to come, only the nodes of level r or lower matter, and they are a prefix of
the subgraph. Any of these shortcuts can be silently wrong for some layer, so the probe tries
each against a plain forward pass before it is used.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from gnnserve.graph.convert import ADJ_T
from gnnserve.graph.features import Batch, Features
from gnnserve.graph.sampler import Reach
from gnnserve.graph.store import EDGE, NODE, Direction
from gnnserve.graph.subgraph import Subgraph
from gnnserve.model import sparse
from gnnserve.model.hooks import Arguments, Given, Hooks
from gnnserve.model.products import sides
from gnnserve.model.runner import Feed, Model
from gnnserve.model.trace import Propagation, Step, Trace


class Inputs(Enum):
    """What a layer is handed, cheapest first."""

    PAIR = "bipartite blocks"  # (source rows, target rows), and the edges between them
    PREFIX = "trimmed inputs"  # the rows that it reads, and the edges into the rows that it yields
    DEGREES = "trimmed inputs with degrees"  # also the edges that make up those rows' degrees


class Messages(Enum):
    """What its `propagate` does, cheapest first. Each leaves out the edges into unneeded rows."""

    NARROW = "sparse products for needed rows"
    SPARSE = "sparse products"
    NEEDED = "only needed messages"


@dataclass(frozen=True)
class Shortcuts:
    inputs: Mapping[type, Inputs] = field(default_factory=dict)  # by the layer's class
    messages: Mapping[type, Messages] = field(default_factory=dict)
    # Whether a layer's output keeps only the rows still needed. If not, it is padded back to full
    # size, which residual connections require.
    shrink: bool = False
    # Whether the outermost nodes, which are most of a subgraph, are never gathered: the first
    # layer's product reads their features from the store.
    direct: bool = False

    def __bool__(self) -> bool:
        return bool(self.inputs or self.messages or self.shrink)

    def __str__(self) -> str:
        tables: list[Mapping[type, Enum]] = [self.inputs, self.messages]
        parts = [
            f"{kind.__name__}: {', '.join(table[kind].value for table in tables if kind in table)}"
            for kind in {**self.inputs, **self.messages}
        ]
        parts += ["outputs shrink"] * self.shrink
        parts += ["outermost features are read in place"] * self.direct
        return "; ".join(parts) or "none"


class Diverged(Exception):
    """A run does not fit the trace, as when the model's control flow depends on the data."""


class TrimmedModel:
    """A model with shortcuts. Its hooks are in place only during a run."""

    def __init__(self, model: Model, trace: Trace, reach: Reach, shortcuts: Shortcuts) -> None:
        self.model, self.trace, self.reach, self.shortcuts = model, trace, reach, shortcuts

    def using(self, shortcuts: Shortcuts) -> "TrimmedModel":
        return TrimmedModel(self.model, self.trace, self.reach, shortcuts)

    def rows_to_gather(self, subgraph: Subgraph) -> int:
        return subgraph.nodes[NODE].ends[-2 if self.shortcuts.direct else -1]

    def gather(self, features: Features, subgraph: Subgraph) -> Batch:
        return features.gather(subgraph, outermost=not self.shortcuts.direct)

    def run(self, batch: Batch) -> Tensor:
        """The outputs of the batch's targets. Raises Diverged, or whatever the model raises."""
        feed = self.model.feed(batch)
        with Pass(self, feed).attached(self.trace.layers if self.shortcuts else ()):
            return self.model.run(feed)[: batch.subgraph.nodes[NODE].ends[0]]


class Pass(Hooks):
    """One run, and how far through the trace it has come."""

    def __init__(self, owner: TrimmedModel, feed: Feed) -> None:
        self._shortcuts, self._reach, self._feed = owner.shortcuts, owner.reach, feed
        self._layout = owner.model.signature.sparse_layout
        self._steps, self._propagations = iter(owner.trace.steps), iter(owner.trace.propagations)
        # Hops that the trace did not see, such as a hand-written product, may come at any point.
        self._slack = max(owner.reach.hops - owner.trace.depth, 0)
        self._handed: Any = None  # the last step's edges, if they are sorted by target

    def step(
        self, layer: MessagePassing, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        step = next(self._steps, None)
        if step is None or step.layer is not layer:
            raise Diverged
        return self.run_step(step, forward, arguments)

    def propagate(self, layer: MessagePassing, propagate: Callable[..., Any], given: Given) -> Any:
        return self.run_propagation(self.next_propagation(layer), propagate, given)

    def next_propagation(self, layer: MessagePassing) -> Propagation:
        call = next(self._propagations, None)
        if call is None or call.layer is not layer:
            raise Diverged
        return call

    def level(self, call: Propagation) -> int:
        """The last level of nodes that a propagation must get right."""
        return call.hops_after + self._slack

    def run_step(
        self, step: Step, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        levels = [self.level(call) for call in step.propagations]
        if not levels or not step.per_node:
            return forward(arguments)
        rows_in, rows_out = arguments[step.per_node[0]].size(0), self._nodes_to(min(levels))
        mode = self._shortcuts.inputs.get(type(step.layer))
        if mode and step.edges is not None:
            arguments = arguments | self._block(step, arguments, mode, max(levels), rows_out)
        result = forward(arguments)
        if not isinstance(result, Tensor):
            return result
        return resized(result, rows_out if self._shortcuts.shrink else rows_in)

    def run_propagation(
        self, call: Propagation, propagate: Callable[..., Any], given: Given
    ) -> Any:
        (edge_index, size, kwargs), layer = given, call.layer
        mode = self._shortcuts.messages.get(type(layer))
        if mode is None or not call.listed:
            return propagate(edge_index, size=size, **kwargs)
        product = None if mode is Messages.NEEDED else call.product
        needed = self._nodes_to(self.level(call))
        if edge_index is self._handed:  # the needed edges are a prefix: a GPU need not wait
            if (count := self._edges_to(self.level(call))) < edge_index.size(1):
                edge_index = edge_index[:, :count]
                kwargs |= {name: kwargs[name][:count] for name in call.per_edge}
        else:
            targets = edge_index[1 if layer.flow == "source_to_target" else 0]
            keep = (targets < needed).nonzero().squeeze(1)
            if product:
                keep = keep[targets[keep].argsort(stable=True)]
            edge_index = edge_index.index_select(1, keep)
            kwargs |= {name: kwargs[name].index_select(0, keep) for name in call.per_edge}
        if product is None:
            return propagate(edge_index, size=size, **kwargs)

        (x, x_target), (sources, targets) = sides(kwargs[product.source]), edge_index.unbind()
        rows = needed if mode is Messages.NARROW else x_target.size(0)
        if rows < needed:
            raise Diverged
        if stored := self._feed.batch.stored(x):
            x, sources = stored.table, stored.rows.index_select(0, sources)
        return product(x, sources, targets, product.weight and kwargs[product.weight], rows)

    def _block(
        self, step: Step, arguments: Arguments, mode: Inputs, level: int, rows_out: int
    ) -> Arguments:
        """The new arguments of a step whose first propagation must get `level` right."""
        batch, reach = self._feed.batch, self._reach
        edges, rows = batch.edge_index[EDGE], self._nodes_to(level + 1)
        if mode is Inputs.DEGREES:  # the next row stands in for every node beyond
            count = self._edges_to(level + 1) if reach.degrees in reach.follows else edges.size(1)
            edges, rows = edges[:, :count].clamp(max=rows), rows + 1
        else:
            edges = edges[:, : (count := self._edges_to(level))]
        if reach.follows is Direction.IN:
            self._handed = edges
        if self._feed.edges.layout != torch.strided:
            shape = (rows_out if mode is Inputs.PAIR else rows, rows)
            edges = sparse.adj_t(edges, batch.edges[EDGE][ADJ_T][:count], shape, self._layout)

        assert step.edges is not None
        block: Arguments = {slot: arguments[slot][:count] for slot in step.per_edge} | {
            step.edges: edges
        }
        for slot in step.per_node:
            x = arguments[slot]
            if batch.stored(x):  # a product will fetch the rows that it lacks
                block[slot] = x
            elif x.size(0) < self._nodes_to(level + 1):
                raise Diverged
            else:
                block[slot] = resized(x, rows)
        if mode is Inputs.PAIR:
            x = block[step.per_node[0]]
            block[step.per_node[0]] = x, resized(x, rows_out)
        return block

    def _nodes_to(self, level: int) -> int:
        return self._feed.batch.subgraph.nodes[NODE].ends[: level + 1][-1]

    def _edges_to(self, level: int) -> int:
        return self._feed.batch.subgraph.edges[EDGE].ends[: level + 1][-1]


def resized(tensor: Tensor, rows: int) -> Tensor:
    """Cut to `rows`, or padded with zeros."""
    spare = tensor.size(0) - rows
    if spare >= 0:
        return tensor[:rows] if spare else tensor
    return torch.cat([tensor, tensor.new_zeros(-spare, *tensor.shape[1:])])
