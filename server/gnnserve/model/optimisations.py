"""This module hooks an unmodified model so that it computes only what its target nodes need.

A node's *level* is its distance in hops from the targets, and a subgraph's nodes are sorted by
level. If the model still has r hops to make, only the nodes of level r or lower can affect the
targets. Their rows are called the *needed* rows, and are always the first rows of the subgraph. For
example, the last layer needs to compute only level 0, which is the targets themselves.

Any optimisation here can be silently wrong for some layer. So at start-up, the probe (see
`analysis/`) compares each with a plain forward pass before it is used.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from gnnserve.graph.convert import ADJ_T
from gnnserve.graph.store import Direction, EdgeType
from gnnserve.model import sparse
from gnnserve.model.accuracy import Outputs
from gnnserve.model.aggregation import SparseAggregation, set_aside, source_and_target
from gnnserve.model.divergence import Diverged, refusing_unused_layers
from gnnserve.model.hooks import Arguments, Hooks, PropagateArguments
from gnnserve.model.runner import Feed, Model
from gnnserve.model.trace import LayerCall, Propagation, Trace
from gnnserve.sampling.batch import Batch
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import Subgraph

# Dropping a propagation's unneeded edges makes the host wait for the GPU to count them, so the
# `unfiltered` option keeps those edges. If a propagation has more edges in all than this limit, the
# unneeded ones are dropped anyway, because the wait is then a small part of its time.
_MAX_UNFILTERED_EDGES = 1 << 18


class Inputs(Enum):
    """This enum lists the ways to trim the arguments of a layer, with the cheapest first."""

    # The layer gets a pair of source rows and target rows, and the edges between them.
    PAIR = "bipartite blocks"
    # The layer gets the rows that it reads, and the edges into the rows that it must compute.
    PREFIX = "trimmed inputs"
    # The layer gets the same as with `PREFIX`, and also the other edges of the nodes that it reads.
    # A layer such as GCNConv needs those edges to count the nodes' true degrees.
    DEGREES = "trimmed inputs with degrees"


class Messages(Enum):
    """This enum lists the ways to run a layer's `propagate`, with the cheapest first.

    Each way leaves out the edges into rows that are not needed.
    """

    # A sparse aggregation replaces `propagate`, and returns only the needed rows.
    NARROW = "sparse products for needed rows"
    # A sparse aggregation replaces `propagate`, and returns as many rows as `propagate` would.
    SPARSE = "sparse products"
    # The layer's own `propagate` runs on the edges that remain.
    NEEDED = "only needed messages"


@dataclass(frozen=True)
class Optimisations:
    """An `Optimisations` object says which optimisations a model runs with.

    Attributes:
        inputs: For each class of layer, this says how its arguments are trimmed.
        messages: For each class of layer, this says how its `propagate` is run.
        shrink: If this is True, a layer's output keeps only the rows that are still needed.
            Otherwise the output is padded back to full size, which residual connections require.
        unfiltered: This matters if a layer builds its own `edge_index`, for example by adding
            self-loops, so that the needed edges may no longer come first. If this is True, a small
            propagation then keeps the unneeded edges. Filtering them out on a GPU would make the
            host wait to learn how many edges remain.
    """

    inputs: Mapping[type, Inputs] = field(default_factory=dict)
    messages: Mapping[type, Messages] = field(default_factory=dict)
    shrink: bool = False
    unfiltered: bool = False

    def __bool__(self) -> bool:
        return bool(self.inputs or self.messages or self.shrink)

    def __str__(self) -> str:
        parts = []
        for layer_class in {**self.inputs, **self.messages}:
            modes = (self.inputs.get(layer_class), self.messages.get(layer_class))
            described = ", ".join(mode.value for mode in modes if mode)
            parts.append(f"{layer_class.__name__}: {described}")
        if self.shrink:
            parts.append("outputs shrink")
        if self.unfiltered:
            parts.append("the device is not waited for")
        return "; ".join(parts) or "none"


class TrimmedModel:
    """A `TrimmedModel` runs a model with optimisations, and hooks its layers only during a run."""

    def __init__(
        self,
        model: Model,
        trace: Trace,
        receptive_field: ReceptiveField,
        optimisations: Optimisations,
    ) -> None:
        self.model = model
        self.trace = trace
        self.receptive_field = receptive_field
        self.optimisations = optimisations

    def using(self, optimisations: Optimisations) -> "TrimmedModel":
        """Return the same model with other optimisations."""
        return TrimmedModel(self.model, self.trace, self.receptive_field, optimisations)

    def for_whole_graph(self) -> "TrimmedModel":
        """Return the same model, allowed to call any layer. No layer can look beyond the graph."""
        trace = replace(self.trace, unused_layers=())
        return TrimmedModel(self.model, trace, self.receptive_field, self.optimisations)

    def run(self, batch: Batch) -> Outputs:
        """Return the outputs of the batch's targets. The model's own exceptions pass through.

        Raises:
            Diverged: The run does not match the trace.
        """
        feed = self.model.feed(batch)
        hooked_layers = self.trace.layers if self.optimisations else ()
        with refusing_unused_layers(self.trace), OptimisedPass(self, feed).attached(hooked_layers):
            return of_targets(self.model.run(feed), batch.subgraph)


class OptimisedPass(Hooks):
    """An `OptimisedPass` applies the optimisations to one run of the model.

    It matches each call of a layer or of `propagate` with the next call in the trace, which is the
    record of an earlier run. The trace tells it how many hops are still to come.
    """

    def __init__(self, trimmed: TrimmedModel, feed: Feed) -> None:
        self._optimisations = trimmed.optimisations
        self._receptive_field = trimmed.receptive_field
        self._batch = feed.batch
        self._shrink = trimmed.optimisations.shrink
        self._sparse_layout = trimmed.model.signature.sparse_layout
        self._layer_calls = iter(trimmed.trace.layer_calls)
        self._propagations = iter(trimmed.trace.propagations)
        # The model may make hops outside `propagate`, for example by a hand-written product with
        # the adjacency matrix. The trace does not show where those hops come. So each propagation
        # assumes that they all come after it, and computes this many extra levels of nodes.
        self._untraced_hops = max(trimmed.receptive_field.hops - trimmed.trace.depth, 0)
        # These `edge_index` tensors were handed to the last trimmed layer, and are known to be
        # sorted by target.
        self._sorted_edges: list[tuple[Tensor, EdgeType]] = []

    def call_layer(
        self, layer: MessagePassing, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        layer_call = next(self._layer_calls, None)
        if layer_call is None or layer_call.layer is not layer:
            raise Diverged
        return self.run_layer(layer_call, forward, arguments)

    def propagate(
        self, layer: MessagePassing, propagate: Callable[..., Any], arguments: PropagateArguments
    ) -> Any:
        return self.run_propagation(self.next_propagation(layer), propagate, arguments)

    def next_propagation(self, layer: MessagePassing) -> Propagation:
        """Return the trace's next propagation, or raise Diverged if `layer` does not make it."""
        call = next(self._propagations, None)
        if call is None or call.layer is not layer:
            raise Diverged
        return call

    def skip(self, layer_call: LayerCall) -> None:
        """Move on in the trace, past the propagations of a layer that will not be run."""
        for call in layer_call.propagations:
            self.next_propagation(call.layer)

    def level(self, call: Propagation) -> int:
        """Return the distance from the targets, in hops, within which a propagation must be exact.

        This is the number of hops that the model may still make after the propagation.
        """
        return call.hops_after + self._untraced_hops

    def run_layer(
        self, layer_call: LayerCall, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        """Run a layer on trimmed arguments, and resize its results for the code that follows."""
        levels = [self.level(call) for call in layer_call.propagations]
        if not levels or not layer_call.per_node:
            return forward(arguments)
        level = min(levels)
        mode = self._optimisations.inputs.get(type(layer_call.layer))
        results = {key: rows for key, rows in layer_call.results.items() if rows}
        needed = {key: self._nodes_to(rows.node_type, level) for key, rows in results.items()}

        if mode and results and not any(needed.values()):
            # The layer returns only node types that have no needed row, so it is not run.
            self.skip(layer_call)
            template = layer_call.per_node[0].get(arguments)
            empty = {key: template.new_zeros(0, *rows.shape) for key, rows in results.items()}
            parts: dict[Any, Any] = dict.fromkeys(layer_call.results) | empty
        else:
            trimmed = arguments
            if mode and layer_call.edges:
                trimmed = dict(arguments)
                self._trim_edge_arguments(layer_call, arguments, trimmed, mode, levels)
                self._trim_node_arguments(layer_call, arguments, trimmed, mode, levels)
            if not results:
                return forward(trimmed)
            parts = dict(layer_call.split_result(forward(trimmed)))

        for key, rows in results.items():
            if self._shrink:
                num_rows = needed[key]
            else:
                num_rows = self._untrimmed_rows(layer_call, arguments, rows.node_type)
            parts[key] = resized(parts[key], num_rows)
        return layer_call.join_result(parts)

    def run_propagation(
        self, call: Propagation, propagate: Callable[..., Any], arguments: PropagateArguments
    ) -> Any:
        """Run a propagation without its unneeded edges, as a sparse aggregation if that is set."""
        edge_index, size, kwargs = arguments
        mode = self._optimisations.messages.get(type(call.layer))
        if mode is None or not call.has_edge_index or not call.rows:
            return propagate(edge_index, size=size, **kwargs)
        aggregation = None if mode is Messages.NEEDED else call.aggregation
        needed = self._nodes_to(call.rows.node_type, self.level(call))

        spare_rows = 0
        if edge_type := self._type_if_sorted(edge_index):
            # The edges are sorted by target, so the needed ones come first, and the sampler has
            # already counted them. They can be sliced off without waiting for a GPU to count.
            count = self._edges_to(edge_type, self.level(call))
            if count < edge_index.size(1):
                edge_index = edge_index[:, :count]
                kwargs |= {name: kwargs[name][:count] for name in call.per_edge}
        elif self._optimisations.unfiltered and edge_index.size(1) <= _MAX_UNFILTERED_EDGES:
            if aggregation:
                edge_index, spare_rows = set_aside(edge_index, needed)
                by_target = edge_index[1].argsort(stable=True)
                edge_index, kwargs = _select_edges(by_target, edge_index, kwargs, call)
        else:
            targets = edge_index[1] if call.layer.flow == "source_to_target" else edge_index[0]
            keep = (targets < needed).nonzero().squeeze(1)
            if aggregation:
                keep = keep[targets[keep].argsort(stable=True)]
            edge_index, kwargs = _select_edges(keep, edge_index, kwargs, call)

        if aggregation is None:
            return propagate(edge_index, size=size, **kwargs)
        return self._aggregate(aggregation, mode, edge_index, kwargs, needed, spare_rows)

    def _aggregate(
        self,
        aggregation: SparseAggregation,
        mode: Messages,
        edge_index: Tensor,
        kwargs: dict[str, Any],
        needed: int,
        spare_rows: int,
    ) -> Tensor:
        """Run a sparse aggregation over edges that are sorted by target.

        Each edge leads into one of the `needed` rows, or into one of the `spare_rows` after them.
        """
        x, x_target = source_and_target(kwargs[aggregation.source])
        sources, targets = edge_index.unbind()
        num_rows = needed if mode is Messages.NARROW else x_target.size(0)
        if num_rows < needed:
            raise Diverged
        weights = kwargs[aggregation.weight] if aggregation.weight else None
        if spare_rows:
            with_spares = aggregation(x, sources, targets, weights, needed + spare_rows)
            return resized(with_spares[:needed], num_rows)
        return aggregation(x, sources, targets, weights, num_rows)

    def _trim_edge_arguments(
        self,
        layer_call: LayerCall,
        given: Arguments,
        trimmed: Arguments,
        mode: Inputs,
        levels: list[int],
    ) -> None:
        """Put into `trimmed` the edges and edge attributes that a layer needs.

        `levels` has a number for each of the layer's propagations. That propagation must compute
        the nodes within that number of hops of the targets.
        """
        level = max(levels)
        target_level = min(levels) if mode is Inputs.PAIR else level + 1
        stand_ins = _stand_in_rows(mode)
        self._sorted_edges = []
        counts = {}
        for argument in layer_call.edges:
            edge_type = argument.store_key
            edges = self._trimmed_edge_index(edge_type, mode, level)
            counts[edge_type] = edges.size(1)
            if self._receptive_field.direction_followed is Direction.IN:
                self._sorted_edges.append((edges, edge_type))
            if argument.get(given).layout != torch.strided:
                num_targets = self._nodes_to(edge_type.target, target_level) + stand_ins
                num_sources = self._nodes_to(edge_type.source, level + 1) + stand_ins
                values = self._batch.edges[edge_type][ADJ_T][: counts[edge_type]]
                edges = sparse.adj_t(edges, values, (num_targets, num_sources), self._sparse_layout)
            argument.put(trimmed, edges)
        for argument in layer_call.per_edge:
            # If the layer was not given the edges of this attribute's type, `count` is None, and
            # the slice keeps the whole attribute.
            count = counts.get(argument.store_key)
            argument.put(trimmed, argument.get(given)[:count])

    def _trim_node_arguments(
        self,
        layer_call: LayerCall,
        given: Arguments,
        trimmed: Arguments,
        mode: Inputs,
        levels: list[int],
    ) -> None:
        """Put into `trimmed` the rows of each per-node argument that a layer needs.

        `levels` has a number for each of the layer's propagations. That propagation must compute
        the nodes within that number of hops of the targets.
        """
        source_level = max(levels) + 1
        target_level = min(levels)
        paired = mode is Inputs.PAIR
        for position, argument in enumerate(layer_call.per_node):
            x = argument.get(given)
            if paired and not isinstance(argument.key, int | None):
                raise Diverged  # A layer that takes a dict of node types cannot take a pair.
            is_target_side = paired and argument.key == 1
            level = target_level if is_target_side else source_level
            num_rows = self._nodes_to(argument.store_key, level)
            if x.size(0) < num_rows:
                raise Diverged
            x = resized(x, num_rows + _stand_in_rows(mode))
            if paired and position == 0 and argument.key is None:
                x_target = resized(x, self._nodes_to(argument.store_key, target_level))
                argument.put(trimmed, (x, x_target))
            else:
                argument.put(trimmed, x)

    def _trimmed_edge_index(self, edge_type: EdgeType, mode: Inputs, level: int) -> Tensor:
        """Return the edges of one type that a layer needs to compute the nodes up to `level`."""
        edges = self._batch.edge_index[edge_type]
        if mode is not Inputs.DEGREES:
            return edges[:, : self._edges_to(edge_type, level)]
        # The layer also needs the edges that count towards the degrees of the nodes that it reads.
        # If the sampler followed edges in the direction of those degrees, it found them one hop
        # further out, so the later edges can be cut off. Otherwise they may lie anywhere in the
        # list, so every edge is kept.
        if self._receptive_field.degrees in self._receptive_field.direction_followed:
            edges = edges[:, : self._edges_to(edge_type, level + 1)]
        # Some of these edges have an end at a node that the layer is not given. Each such end is
        # moved to the stand-in row, which is one extra row after the nodes that the layer reads.
        sources, targets = edges.unbind()
        sources = sources.clamp(max=self._nodes_to(edge_type.source, level + 1))
        targets = targets.clamp(max=self._nodes_to(edge_type.target, level + 1))
        return torch.stack([sources, targets])

    def _untrimmed_rows(self, layer_call: LayerCall, given: Arguments, node_type: str) -> int:
        """Return how many rows of a node type the layer would return if nothing were trimmed."""
        in_subgraph = self._batch.subgraph.nodes[node_type].cum_sampled_nodes[-1]
        for argument in layer_call.per_node:
            if argument.store_key == node_type:
                return argument.get(given).size(0) or in_subgraph
        return in_subgraph

    def _type_if_sorted(self, edge_index: Tensor) -> EdgeType | None:
        """Return the edge type of a tensor that is one of `_sorted_edges`, or else None."""
        for edges, edge_type in self._sorted_edges:
            if edges is edge_index:
                return edge_type
        return None

    def _nodes_to(self, node_type: str, level: int) -> int:
        """Return the number of the subgraph's nodes of a type that are of `level` or lower."""
        return self._batch.subgraph.nodes[node_type].cum_sampled_nodes[: level + 1][-1]

    def _edges_to(self, edge_type: EdgeType, level: int) -> int:
        """Return how many edges of a type the sampler followed from levels 0 to `level`."""
        return self._batch.subgraph.edges[edge_type].cum_sampled_edges[: level + 1][-1]


def _stand_in_rows(mode: Inputs) -> int:
    """Return how many stand-in rows to add after the rows that a layer reads.

    In `DEGREES` mode, some edges are kept only so that degrees come out right. The far end of such
    an edge is a node that the layer is not given, so one extra row stands in for all those nodes.
    """
    return 1 if mode is Inputs.DEGREES else 0


def _select_edges(
    positions: Tensor, edge_index: Tensor, kwargs: dict[str, Any], call: Propagation
) -> tuple[Tensor, dict[str, Any]]:
    """Return a propagation's arguments with only the edges at `positions`, in that order."""
    per_edge = {name: kwargs[name].index_select(0, positions) for name in call.per_edge}
    return edge_index.index_select(1, positions), kwargs | per_edge


def of_targets(outputs: Outputs, subgraph: Subgraph) -> Outputs:
    """Return only the target nodes' rows of the outputs for a subgraph."""
    return {
        name: output[: subgraph.nodes[name].cum_sampled_nodes[0]]
        for name, output in outputs.items()
    }


def resized(tensor: Tensor, num_rows: int) -> Tensor:
    """Return a tensor with exactly `num_rows` rows, by cutting it or by padding it with zeros."""
    missing = num_rows - tensor.size(0)
    if missing == 0:
        return tensor
    if missing < 0:
        return tensor[:num_rows]
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
