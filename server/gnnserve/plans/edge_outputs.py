"""This module computes the outputs of a model that gives a row for each edge.

Nothing is kept for edges. The plain model runs on the neighbourhood of the edges that are asked
about, or on the whole graph if the plan has no receptive field.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnserve.graph.edge_search import ends_of
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import NOTHING, Indices, relabel
from gnnserve.graph.overlay import AnyGraph
from gnnserve.graph.store import EdgeType
from gnnserve.model.heads import Head
from gnnserve.model.runner import Model
from gnnserve.sampling.batch import gather
from gnnserve.sampling.sampler import ReceptiveField, Sampler
from gnnserve.sampling.subgraph import Subgraph


class EdgeField(NamedTuple):
    """An `EdgeField` is the part of the graph that an edge's output depends on.

    The receptive field of the edge's target always covers that. Most models read one hop less than
    that, from each of the edge's two ends.
    """

    field: ReceptiveField
    is_from_both_ends: bool

    def extract(
        self, graph: AnyGraph, edge_type: EdgeType, edge_ids: Indices, max_edges: float = math.inf
    ) -> Subgraph:
        """Return the subgraph for some ascending edge ids. This may raise TooLargeError."""
        sources, targets = ends_of(graph.edges[edge_type], edge_ids)
        ends = {edge_type.target: np.unique(targets)}
        if self.is_from_both_ends:
            ends[edge_type.source] = np.union1d(sources, ends.get(edge_type.source, NOTHING))
        return Sampler(graph, self.field, keeps_edge_ids=True).extract(ends, max_edges)


class EdgeRows(NamedTuple):
    """`EdgeRows` holds each head's output for every edge of a subgraph."""

    edge_ids: dict[EdgeType, Indices]
    outputs: dict[Head, Tensor]

    @classmethod
    def on(cls, model: Model, features: Features, subgraph: Subgraph) -> "EdgeRows":
        """Run the model on a subgraph that has its edges' ids."""
        outputs = model.run_heads(model.feed(gather(features, subgraph)))
        edge_ids = {edge_type: block.e_id for edge_type, block in subgraph.edges.items()}
        return cls(edge_ids, {head: rows for head, rows in outputs.items() if head.is_by_edge})

    def of(self, head: Head, edge_ids: Indices) -> Tensor:
        places, _ = relabel(self.edge_ids[head.store_key], edge_ids, False)
        rows = self.outputs[head]
        return rows[torch.from_numpy(places).to(rows.device)]
