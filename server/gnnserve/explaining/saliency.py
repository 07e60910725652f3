"""This module guesses how much each edge and each feature value of a subgraph matters.

A value's *saliency* is its gradient times its size, which estimates the effect of taking it away.
An edge has no gradient. So it gets a share of the saliency of the nodes that lie behind it, and
its own attributes' saliency. This needs no hook in any layer, and so it works for every model.

The guesses only decide what is tried. No guess is ever reported to a caller.
"""

import logging
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import require_working
from gnnserve.errors import summary
from gnnserve.explaining.subject import Subject
from gnnserve.graph.convert import ADJ_T
from gnnserve.graph.kernels import NO_EDGES, Array, Indices
from gnnserve.graph.store import Direction, EdgeType, StoreKey
from gnnserve.model.runner import Model
from gnnserve.sampling.batch import Batch
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import Subgraph

log = logging.getLogger("gnnserve")

# This holds an array for each float attribute, by the attribute's type and its name.
ByAttribute: TypeAlias = dict[tuple[StoreKey, str], Array]

# A random walk from the targets says how near an edge is. This is the weight of that nearness
# beside the saliency. It decides alone if the model has no gradient.
_NEARNESS_WEIGHT = 0.25


class Guesses(NamedTuple):
    """`Guesses` holds a score for each edge and feature value of a batch. Higher matters more.

    Attributes:
        features: Each array is [nodes, columns]. A value that cannot matter has a score of -1.
        values: These are the feature values themselves, in the same shape.
    """

    edges: dict[EdgeType, Array]
    features: ByAttribute
    values: ByAttribute


def guess(
    model: Model,
    subject: Subject,
    column: int,
    batch: Batch,
    field: ReceptiveField,
    means: ByAttribute,
) -> Guesses:
    """Score a batch's edges, and the values of the node attributes that `means` has."""
    inputs = _float_inputs(batch)
    values = {key: _as_rows(tensor) for key, tensor in inputs.items()}
    gradients = _gradients(model, subject, column, batch, inputs)
    walk = _Walk(batch.subgraph, field)

    node_saliency = np.zeros(walk.num_nodes)
    edge_saliency = np.zeros(walk.num_edges)
    features = {}
    for key, rows in values.items():
        store_key, _ = key
        gradient = gradients.get(key, np.zeros_like(rows))
        with np.errstate(all="ignore"):
            saliency = np.abs(_finite(gradient * rows).sum(axis=1))
            if key not in means:
                totals = node_saliency if isinstance(store_key, str) else edge_saliency
                totals[walk.spans[store_key]] += saliency
                continue
            # To a sum, a neighbour matters by its size. To a mean, it matters by how far it lies
            # from the others. The model may do either, so both count.
            distance = rows - means[key]
            effects = _finite(gradient * distance)
            span = walk.spans[store_key]
            node_saliency[span] += saliency + np.abs(effects.sum(axis=1))
            nearness = walk.node_nearness[span, None]
            scores = np.abs(effects) if key in gradients else nearness * _finite(np.abs(distance))
        scores[(distance == 0) | (nearness == 0)] = -1
        features[key] = scores

    edge_saliency += walk.share_out(node_saliency)
    scores = _shares(edge_saliency) + _NEARNESS_WEIGHT * _shares(walk.edge_nearness)
    edges = {edge_type: scores[walk.spans[edge_type]] for edge_type in batch.edges}
    return Guesses(edges, features, values)


class _Walk:
    """A `_Walk` follows a random walk from a subgraph's targets, with all types in one numbering.

    Attributes:
        spans: This says where each type's nodes or edges lie in that numbering.
        node_nearness, edge_nearness: These say how often the walk passes each node and each edge.
    """

    def __init__(self, subgraph: Subgraph, field: ReceptiveField) -> None:
        self.spans: dict[StoreKey, slice] = {}
        self.num_nodes = 0
        self.num_edges = 0
        levels = self._number_nodes(subgraph)
        sources, targets = self._number_edges(subgraph)
        # An edge's *near* end is the one that the walk leaves it from.
        is_outgoing = np.full(self.num_edges, field.direction_followed is Direction.OUT)
        if field.direction_followed is Direction.BOTH:
            is_outgoing = levels[sources] < levels[targets]
        self._near = np.where(is_outgoing, sources, targets)
        self._far = np.where(is_outgoing, targets, sources)
        self._hops = field.hops

        degrees = np.bincount(self._near, minlength=self.num_nodes)
        visits = (levels == 0).astype(np.float64)
        self.node_nearness = visits
        self.edge_nearness = np.zeros(self.num_edges)
        for _ in range(field.hops):
            crossings = visits[self._near] / degrees[self._near]
            visits = np.bincount(self._far, crossings, self.num_nodes)
            self.edge_nearness += crossings
            self.node_nearness = self.node_nearness + visits

    def share_out(self, node_saliency: Array) -> Array:
        """Give each edge its share of the saliency of every node that is reached through it."""
        shares = self.edge_nearness / np.maximum(self.node_nearness[self._far], 1e-30)
        flows = np.zeros(self.num_edges)
        for _ in range(self._hops):
            behind = node_saliency + np.bincount(self._near, flows, self.num_nodes)
            flows = shares * behind[self._far]
        return flows

    def _number_nodes(self, subgraph: Subgraph) -> Indices:
        """Give each node type its span, and return every node's level."""
        levels = []
        for name, block in subgraph.nodes.items():
            count = len(block.n_id)
            self.spans[name] = slice(self.num_nodes, self.num_nodes + count)
            self.num_nodes += count
            levels.append(np.searchsorted(block.cum_sampled_nodes, np.arange(count), "right"))
        return np.concatenate(levels)

    def _number_edges(self, subgraph: Subgraph) -> Indices:
        """Give each edge type its span, and return one `edge_index` of them all."""
        parts = [NO_EDGES]
        for edge_type, block in subgraph.edges.items():
            count = block.edge_index.shape[1]
            self.spans[edge_type] = slice(self.num_edges, self.num_edges + count)
            self.num_edges += count
            starts = [[self.spans[edge_type.source].start], [self.spans[edge_type.target].start]]
            parts.append(block.edge_index + starts)
        return np.concatenate(parts, axis=1)


def _float_inputs(batch: Batch) -> dict[tuple[StoreKey, str], Tensor]:
    """Return a batch's float attributes. `adj_t` is left out, as sparse gradients are rare."""
    stores: dict[StoreKey, dict[str, Tensor]] = dict([*batch.nodes.items(), *batch.edges.items()])
    return {
        (store_key, name): tensor
        for store_key, attributes in stores.items()
        for name, tensor in attributes.items()
        if tensor.is_floating_point() and name != ADJ_T
    }


def _gradients(
    model: Model,
    subject: Subject,
    column: int,
    batch: Batch,
    inputs: dict[tuple[StoreKey, str], Tensor],
) -> ByAttribute:
    """Return the answer's gradient for each input that has one."""
    if not inputs:
        return {}
    leaves = {key: tensor.detach().requires_grad_() for key, tensor in inputs.items()}

    def with_leaves(store_key: StoreKey, attributes: dict[str, Tensor]) -> dict[str, Tensor]:
        # The model gets copies, because it may write to its inputs.
        return {
            name: leaves.get((store_key, name), tensor).clone()
            for name, tensor in attributes.items()
        }

    try:
        nodes = {name: with_leaves(name, each) for name, each in batch.nodes.items()}
        edges = {name: with_leaves(name, each) for name, each in batch.edges.items()}
        feed = model.feed(replace(batch, nodes=nodes, edges=edges))
        with model.differentiating(feed) as outputs:
            answer = subject.answers(model, outputs)[0, column]
            gradients = torch.autograd.grad(answer, list(leaves.values()), allow_unused=True)
    except Exception as error:
        # For example, the model turns gradients off itself, or ends in an argmax.
        require_working(model.device)
        log.debug("An explanation goes without gradients: %s", summary(error))
        return {}
    by_key = zip(leaves, gradients, strict=True)
    return {key: _as_rows(gradient) for key, gradient in by_key if gradient is not None}


def _as_rows(tensor: Tensor) -> Array:
    return tensor.reshape(len(tensor), tensor.shape[1:].numel()).cpu().numpy()


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _shares(scores: Array) -> Array:
    shares: Array = scores / max(scores.sum(), 1e-30)
    return shares
