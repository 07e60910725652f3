"""This module defines a subgraph: the structure, without features, that a batch is computed on.

A node's *index* is its place in the subgraph, and its *row* is its place in the store.

Nodes are sorted by *level*: the targets are level 0, and level h is first reached at hop h. Edges
are sorted by the level of the node that they were found from. Each layer of a model needs fewer
levels than the layer before, and the last layer gives outputs only for the targets. The nodes and
edges that a later layer needs are therefore always a prefix of those that an earlier layer needs.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from gnnserve.graph.ids import RowIds
from gnnserve.graph.kernels import NOTHING, Indices
from gnnserve.graph.overlay import AnyGraph, alive
from gnnserve.graph.store import Edges, EdgeType, Graph, Nodes

# The targets are the nodes whose outputs are wanted, given as distinct rows for each node type.
Targets: TypeAlias = dict[str, Indices]


@dataclass(frozen=True, slots=True)
class NodeBlock:
    """A `NodeBlock` holds a subgraph's nodes of one type.

    Attributes:
        n_id: Entry i is the row in the store of the node whose index in the subgraph is i.
        cum_sampled_nodes: Entry h counts the nodes of level h or lower, which are those within h
            hops of the targets.
    """

    n_id: Indices
    cum_sampled_nodes: list[int]

    @property
    def targets(self) -> Indices:
        return self.n_id[: self.cum_sampled_nodes[0]]


@dataclass(frozen=True, slots=True)
class EdgeBlock:
    """An `EdgeBlock` holds a subgraph's edges of one type.

    Attributes:
        edge_index: This array of shape [2, edges] holds the indices of each edge's two ends.
        e_id: This array holds each edge's id in the store. It is empty if the edge type has no
            attributes to fetch.
        cum_sampled_edges: Entry h counts the edges that were found from nodes of level h or lower.
    """

    edge_index: Indices
    e_id: Indices
    cum_sampled_edges: list[int]


@dataclass(frozen=True)
class Subgraph:
    """A `Subgraph` has a `NodeBlock` or an `EdgeBlock`, perhaps empty, for each type in a graph.

    Attributes:
        has_stand_ins: If this is true, the last level stands in for all nodes outside the subgraph.
    """

    nodes: dict[str, NodeBlock]
    edges: dict[EdgeType, EdgeBlock]
    has_stand_ins: bool = False

    @property
    def num_nodes(self) -> int:
        return sum(block.cum_sampled_nodes[-1] for block in self.nodes.values())

    @cached_property
    def num_edges(self) -> int:
        return sum(block.cum_sampled_edges[-1] for block in self.edges.values())


def halves(targets: Targets) -> list[Targets]:
    """Split the targets into two halves, in order. A single target gives a single part."""
    room_in_first = sum(map(len, targets.values())) // 2
    first = {}
    second = {}
    for name, rows in targets.items():
        head = rows[:room_in_first]
        tail = rows[room_in_first:]
        room_in_first -= len(head)
        if len(head):
            first[name] = head
        if len(tail):
            second[name] = tail
    return [part for part in (first, second) if part]


def whole(
    graph: AnyGraph, *, by_target: Collection[EdgeType] = (), keeps_edge_ids: bool = False
) -> Subgraph:
    """Return the whole graph as a subgraph in which every node is a target.

    Edges keep the user's order, except that the edge types in `by_target` are sorted by target.
    """
    live_rows = {name: alive(nodes) for name, nodes in graph.nodes.items()}
    edge_blocks = {}
    for edge_type, edges in graph.edges.items():
        edge_index = edges.edge_index()
        edge_ids = alive(edges)
        if edge_type in by_target:
            edge_ids = edge_ids[edge_index[1, edge_ids].argsort(kind="stable")]
        if edge_type in by_target or len(edge_ids) < edges.count:
            edge_index = edge_index.take(edge_ids, axis=1)
        source, _, target = edge_type
        for endpoints, name in zip(edge_index, (source, target), strict=True):
            # Once nodes have been removed, a node's index is no longer the same as its row.
            rows = live_rows[name]
            if len(rows) < graph.nodes[name].count:
                index_of_row = np.zeros(graph.nodes[name].count, np.int64)
                index_of_row[rows] = np.arange(len(rows))
                endpoints[:] = index_of_row[endpoints]
        e_id = edge_ids if edges.attributes or keeps_edge_ids else NOTHING
        edge_blocks[edge_type] = EdgeBlock(edge_index, e_id, [len(edge_ids)])
    node_blocks = {name: NodeBlock(rows, [len(rows)]) for name, rows in live_rows.items()}
    return Subgraph(node_blocks, edge_blocks)


def as_graph(subgraph: Subgraph, graph: Graph) -> Graph:
    """Copy a subgraph of `graph` into a graph of its own, whose rows are the subgraph's indices."""
    nodes = {}
    for node_type, node_block in subgraph.nodes.items():
        stored = graph.nodes[node_type].attributes
        attributes = {name: array[node_block.n_id] for name, array in stored.items()}
        count = len(node_block.n_id)
        nodes[node_type] = Nodes(count, RowIds(count), attributes)
    edges = {}
    for edge_type, edge_block in subgraph.edges.items():
        stored = graph.edges[edge_type].attributes
        attributes = {name: array[edge_block.e_id] for name, array in stored.items()}
        shape = nodes[edge_type.source].count, nodes[edge_type.target].count
        edges[edge_type] = Edges.build(edge_block.edge_index, shape, attributes)
    return Graph(nodes, edges, graph.constants)
