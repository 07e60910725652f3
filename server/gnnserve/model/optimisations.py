"""Hooks that make an unmodified model compute only what its targets need.

With r hops still to come, only the nodes of level r or lower matter, and they are a prefix of
the subgraph. Any of these shortcuts can be silently wrong for some layer, so the probe tries
each against a plain forward pass before it is used.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from gnnserve.graph.convert import ADJ_T
from gnnserve.graph.features import Features
from gnnserve.graph.store import Direction, EdgeType
from gnnserve.model import sparse
from gnnserve.model.accuracy import Outputs
from gnnserve.model.aggregation import set_aside, sides
from gnnserve.model.hooks import Arguments, Given, Hooks
from gnnserve.model.runner import Feed, Model
from gnnserve.model.trace import LayerCall, Propagation, Trace
from gnnserve.sampling.batch import Batch, gather
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import Subgraph

_MAX_UNFILTERED_EDGES = 1 << 18  # Past this, a wait is a small part of a propagation's time.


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
class Optimisations:
    inputs: Mapping[type, Inputs] = field(default_factory=dict)  # by the layer's class
    messages: Mapping[type, Messages] = field(default_factory=dict)
    # Whether a layer's output keeps only the rows still needed. If not, it is padded back to full
    # size, which residual connections require.
    shrink: bool = False
    # Whether the outermost nodes, which are most of a subgraph, are never gathered: the first
    # layer's product reads their features from the store.
    direct: bool = False
    # Whether a small propagation keeps the unneeded edges that a layer has mixed with the others.
    # On a GPU, the host would have to wait to learn how many there are.
    unfiltered: bool = False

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
        parts += ["the device is not waited for"] * self.unfiltered
        return "; ".join(parts) or "none"


class Diverged(Exception):
    """A run does not fit the trace, as when the model's control flow depends on the data."""


class TrimmedModel:
    """A model with shortcuts. Its hooks are in place only during a run."""

    def __init__(
        self,
        model: Model,
        trace: Trace,
        receptive_field: ReceptiveField,
        optimisations: Optimisations,
    ) -> None:
        self.model, self.trace, self.receptive_field, self.optimisations = (
            model,
            trace,
            receptive_field,
            optimisations,
        )

    def using(self, optimisations: Optimisations) -> "TrimmedModel":
        return TrimmedModel(self.model, self.trace, self.receptive_field, optimisations)

    def gathering(self) -> "TrimmedModel":
        """For features that no product can read in place, as when they are on another device."""
        return (
            self.using(replace(self.optimisations, direct=False))
            if self.optimisations.direct
            else self
        )

    def rows_to_gather(self, subgraph: Subgraph) -> int:
        level = -2 if self.optimisations.direct else -1
        return sum(block.cum_sampled_nodes[level] for block in subgraph.nodes.values())

    def gather(self, features: Features, subgraph: Subgraph) -> Batch:
        return gather(features, subgraph, outermost=not self.optimisations.direct)

    def run(self, batch: Batch) -> Outputs:
        """The outputs of the batch's targets. Raises Diverged, or whatever the model raises."""
        feed = self.model.feed(batch)
        with Pass(self, feed).attached(self.trace.layers if self.optimisations else ()):
            return of_targets(self.model.run(feed), batch.subgraph)


class Pass(Hooks):
    """One run, and how far through the trace it has come."""

    def __init__(self, owner: TrimmedModel, feed: Feed) -> None:
        self._optimisations, self._receptive_field, self._feed = (
            owner.optimisations,
            owner.receptive_field,
            feed,
        )
        self._shrink = owner.optimisations.shrink
        self._layout = owner.model.signature.sparse_layout
        self._layer_calls, self._propagations = (
            iter(owner.trace.layer_calls),
            iter(owner.trace.propagations),
        )
        # Hops that the trace did not see, such as a hand-written product, may come at any point.
        self._slack = max(owner.receptive_field.hops - owner.trace.depth, 0)
        self._handed: list[tuple[Tensor, EdgeType]] = []  # to the last layer, if sorted by target

    def call_layer(
        self, layer: MessagePassing, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        layer_call = next(self._layer_calls, None)
        if layer_call is None or layer_call.layer is not layer:
            raise Diverged
        return self.run_layer(layer_call, forward, arguments)

    def propagate(self, layer: MessagePassing, propagate: Callable[..., Any], given: Given) -> Any:
        return self.run_propagation(self.next_propagation(layer), propagate, given)

    def next_propagation(self, layer: MessagePassing) -> Propagation:
        call = next(self._propagations, None)
        if call is None or call.layer is not layer:
            raise Diverged
        return call

    def skip(self, layer_call: LayerCall) -> None:
        for call in layer_call.propagations:
            self.next_propagation(call.layer)

    def level(self, call: Propagation) -> int:
        """The last level of nodes that a propagation must get right."""
        return call.hops_after + self._slack

    def run_layer(
        self, layer_call: LayerCall, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        levels = [self.level(call) for call in layer_call.propagations]
        if not levels or not layer_call.per_node:
            return forward(arguments)
        level, mode = min(levels), self._optimisations.inputs.get(type(layer_call.layer))
        results = {key: rows for key, rows in layer_call.results.items() if rows}
        if (
            mode
            and results
            and not any(self._nodes_to(r.node_type, level) for r in results.values())
        ):
            self.skip(layer_call)  # it yields only types that are not needed
            like = layer_call.per_node[0].get(arguments)
            empty = {key: like.new_zeros(0, *rows.shape) for key, rows in results.items()}
            parts: dict[Any, Any] = dict.fromkeys(layer_call.results) | empty
        else:
            block = (
                self._block(layer_call, arguments, mode, levels)
                if mode and layer_call.edges
                else arguments
            )
            if not results:
                return forward(block)
            parts = dict(layer_call.parts(forward(block)))
        given = {
            leaf.store_key: leaf.get(arguments).size(0) for leaf in reversed(layer_call.per_node)
        }
        for key, rows in results.items():
            full = (
                given.get(rows.node_type)
                or self._feed.batch.subgraph.nodes[rows.node_type].cum_sampled_nodes[-1]
            )
            shrunk = self._nodes_to(rows.node_type, level)
            parts[key] = resized(parts[key], shrunk if self._shrink else full)
        return layer_call.whole(parts)

    def run_propagation(
        self, call: Propagation, propagate: Callable[..., Any], given: Given
    ) -> Any:
        (edge_index, size, kwargs), layer = given, call.layer
        mode = self._optimisations.messages.get(type(layer))
        if mode is None or not call.listed or not call.rows:
            return propagate(edge_index, size=size, **kwargs)
        product = None if mode is Messages.NEEDED else call.product
        needed = self._nodes_to(call.rows.node_type, self.level(call))
        spare_rows = 0
        if edge_type := next(
            (store_key for each, store_key in self._handed if each is edge_index), None
        ):
            # The needed edges are a prefix, so a GPU need not be waited for.
            if (count := self._edges_to(edge_type, self.level(call))) < edge_index.size(1):
                edge_index = edge_index[:, :count]
                kwargs |= {name: kwargs[name][:count] for name in call.per_edge}
        elif self._optimisations.unfiltered and edge_index.size(1) <= _MAX_UNFILTERED_EDGES:
            if product:
                edge_index, spare_rows = set_aside(edge_index, needed)
                edge_index, kwargs = _picked(
                    edge_index[1].argsort(stable=True), edge_index, kwargs, call
                )
        else:
            targets = edge_index[1 if layer.flow == "source_to_target" else 0]
            keep = (targets < needed).nonzero().squeeze(1)
            if product:
                keep = keep[targets[keep].argsort(stable=True)]
            edge_index, kwargs = _picked(keep, edge_index, kwargs, call)
        if product is None:
            return propagate(edge_index, size=size, **kwargs)

        (x, x_target), (sources, targets) = sides(kwargs[product.source]), edge_index.unbind()
        rows = needed if mode is Messages.NARROW else x_target.size(0)
        if rows < needed:
            raise Diverged
        if stored := self._feed.batch.stored(x):
            x, sources = stored.table, stored.rows.index_select(0, sources)
        weights = product.weight and kwargs[product.weight]
        if spare_rows:
            return resized(
                product(x, sources, targets, weights, needed + spare_rows)[:needed], rows
            )
        return product(x, sources, targets, weights, rows)

    def _block(
        self, layer_call: LayerCall, given: Arguments, mode: Inputs, levels: list[int]
    ) -> Arguments:
        """The new arguments of a layer whose propagations must get `levels` right."""
        block, level, self._handed = dict(given), max(levels), []
        stand_ins = int(mode is Inputs.DEGREES)  # the next row stands in for every node beyond
        counts = {}
        for leaf in layer_call.edges:
            edges = self._edge_block(leaf.store_key, mode, level)
            counts[leaf.store_key] = count = edges.size(1)
            if self._receptive_field.direction_followed is Direction.IN:
                self._handed.append((edges, leaf.store_key))
            if leaf.get(given).layout != torch.strided:
                last = min(levels) if mode is Inputs.PAIR else level + 1
                shape = (
                    self._nodes_to(leaf.store_key.target, last) + stand_ins,
                    self._nodes_to(leaf.store_key.source, level + 1) + stand_ins,
                )
                values = self._feed.batch.edges[leaf.store_key][ADJ_T][:count]
                edges = sparse.adj_t(edges, values, shape, self._layout)
            leaf.put(block, edges)
        for leaf in layer_call.per_edge:
            leaf.put(block, leaf.get(given)[: counts.get(leaf.store_key)])

        for at, nodes in enumerate(layer_call.per_node):
            x, paired = nodes.get(given), mode is Inputs.PAIR
            if paired and not isinstance(nodes.key, int | None):
                raise Diverged
            rows = self._nodes_to(
                nodes.store_key, min(levels) if paired and nodes.key == 1 else level + 1
            )
            if x.size(0) >= rows:
                x = resized(x, rows + stand_ins)
            elif not self._feed.batch.stored(x):  # if it is, a product will fetch what it lacks
                raise Diverged
            if paired and at == 0 and nodes.key is None:
                nodes.put(block, (x, resized(x, self._nodes_to(nodes.store_key, min(levels)))))
            else:
                nodes.put(block, x)
        return block

    def _edge_block(self, edge_type: EdgeType, mode: Inputs, level: int) -> Tensor:
        edges, receptive_field = self._feed.batch.edge_index[edge_type], self._receptive_field
        if mode is not Inputs.DEGREES:
            return edges[:, : self._edges_to(edge_type, level)]
        count = (
            self._edges_to(edge_type, level + 1)
            if receptive_field.degrees in receptive_field.direction_followed
            else None
        )
        ends = zip(edges[:, :count], (edge_type.source, edge_type.target), strict=True)
        return torch.stack([end.clamp(max=self._nodes_to(name, level + 1)) for end, name in ends])

    def _nodes_to(self, node_type: str, level: int) -> int:
        return self._feed.batch.subgraph.nodes[node_type].cum_sampled_nodes[: level + 1][-1]

    def _edges_to(self, edge_type: EdgeType, level: int) -> int:
        return self._feed.batch.subgraph.edges[edge_type].cum_sampled_edges[: level + 1][-1]


def _picked(
    edges: Tensor, edge_index: Tensor, kwargs: dict[str, Any], call: Propagation
) -> tuple[Tensor, dict[str, Any]]:
    """Return a propagation's arguments with only some of its edges, in the order given."""
    per_edge = {name: kwargs[name].index_select(0, edges) for name in call.per_edge}
    return edge_index.index_select(1, edges), kwargs | per_edge


def of_targets(outputs: Outputs, subgraph: Subgraph) -> Outputs:
    return {
        name: output[: subgraph.nodes[name].cum_sampled_nodes[0]]
        for name, output in outputs.items()
    }


def resized(tensor: Tensor, rows: int) -> Tensor:
    """Cut to `rows`, or padded with zeros."""
    spare = tensor.size(0) - rows
    if spare >= 0:
        return tensor[:rows] if spare else tensor
    return torch.cat([tensor, tensor.new_zeros(-spare, *tensor.shape[1:])])
