"""This module runs a compiled model on a sampled subgraph, as --fanout needs."""

from gnnserve.compiler.evaluation import Evaluation, Limits
from gnnserve.compiler.expressions import Attribute, Walk
from gnnserve.graph.adjacency import Adjacency, Compressed
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Indices
from gnnserve.graph.overlay import AnyGraph
from gnnserve.graph.store import Direction, EdgeType
from gnnserve.sampling.subgraph import Subgraph


class SampledEvaluation(Evaluation):
    """A `SampledEvaluation` walks a subgraph's edges, and reads their features from the store.

    Its "rows" are the indices of nodes in the subgraph.
    """

    def __init__(
        self, graph: AnyGraph, features: Features, subgraph: Subgraph, limits: Limits
    ) -> None:
        super().__init__(graph, features, limits)
        self._subgraph = subgraph
        self._adjacencies: dict[tuple[EdgeType, Direction], Compressed] = {}

    def _adjacency(self, walk: Walk) -> Adjacency:
        edge_type, direction, _ = walk
        if (edge_type, direction) not in self._adjacencies:
            sources, targets = self._subgraph.edges[edge_type].edge_index
            if direction is Direction.IN:
                near, far, near_type = targets, sources, edge_type.target
            else:
                near, far, near_type = sources, targets, edge_type.source
            num_near = len(self._subgraph.nodes[near_type].n_id)
            self._adjacencies[edge_type, direction] = Compressed.build(near, far, num_near)
        return self._adjacencies[edge_type, direction]

    def _stored_rows(self, attribute: Attribute, rows: Indices) -> Indices:
        store_key = attribute.form.store_key
        if isinstance(store_key, EdgeType):
            return self._subgraph.edges[store_key].e_id[rows]
        return self._subgraph.nodes[str(store_key)].n_id[rows]
