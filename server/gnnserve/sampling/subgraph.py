"""The structure that the model runs on for one batch. It holds no features.

An *index* is a node's place in the subgraph, as a *row* is its place in the store.
Nodes are sorted by *level*: the targets are level 0, and level h is first reached at hop h.
Edges are sorted by the level of the node that they were found from. So what a later layer needs
is always a prefix of what an earlier one needs.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from gnnserve.graph.ids import RowIds
from gnnserve.graph.kernels import NOTHING, Indices, interleave, move_edges
from gnnserve.graph.overlay import AnyGraph, alive
from gnnserve.graph.store import Edges, EdgeType, Graph, Nodes

Targets: TypeAlias = dict[str, Indices]  # distinct rows, by node type


@dataclass(frozen=True, slots=True)
class NodeBlock:
    n_id: Indices  # by index
    cum_sampled_nodes: list[int]  # ends[h]: how many nodes are of level h or lower

    @property
    def targets(self) -> Indices:
        return self.n_id[: self.cum_sampled_nodes[0]]


@dataclass(frozen=True, slots=True)
class EdgeBlock:
    edge_index: Indices  # [2, edges]: the indices of each edge's source and target
    e_id: Indices  # empty if the edge type has no attributes to fetch
    cum_sampled_edges: list[int]  # ends[h]: how many edges were found from level h or lower


@dataclass(frozen=True)
class Subgraph:
    nodes: dict[str, NodeBlock]
    edges: dict[EdgeType, EdgeBlock]  # every type of the graph, empty if need be

    @property
    def num_nodes(self) -> int:
        return sum(block.cum_sampled_nodes[-1] for block in self.nodes.values())

    @cached_property
    def num_edges(self) -> int:
        return sum(block.cum_sampled_edges[-1] for block in self.edges.values())

    @property
    def nbytes(self) -> int:
        return sum(block.n_id.nbytes for block in self.nodes.values()) + sum(
            block.edge_index.nbytes + block.e_id.nbytes for block in self.edges.values()
        )


def halves(targets: Targets) -> list[Targets]:
    """Two parts, or one if there is a single target. Each type's rows keep their order."""
    room = sum(map(len, targets.values())) // 2
    first, second = {}, {}
    for name, rows in targets.items():
        first[name], second[name] = rows[:room], rows[room:]
        room -= len(first[name])
    parts = ({name: rows for name, rows in part.items() if len(rows)} for part in (first, second))
    return [part for part in parts if part]


def whole(graph: AnyGraph, *, by_target: Collection[EdgeType] = ()) -> Subgraph:
    """The whole graph with every node a target, in the user's order or else sorted `by_target`."""
    rows = {name: alive(nodes) for name, nodes in graph.nodes.items()}
    blocks = {}
    for edge_type, edges in graph.edges.items():
        index, edge_ids = edges.edge_index(), alive(edges)
        if edge_type in by_target:
            edge_ids = edge_ids[index[1, edge_ids].argsort(kind="stable")]
        if edge_type in by_target or len(edge_ids) < edges.count:
            index = index.take(edge_ids, axis=1)
        for ends, name in zip(index, edge_type[::2], strict=True):
            if len(rows[name]) < graph.nodes[name].count:
                indices = np.zeros(graph.nodes[name].count, np.int64)
                indices[rows[name]] = np.arange(len(rows[name]))
                ends[:] = indices[ends]
        fetched = edge_ids if edges.attributes else NOTHING
        blocks[edge_type] = EdgeBlock(index, fetched, [len(edge_ids)])
    return Subgraph({name: NodeBlock(each, [len(each)]) for name, each in rows.items()}, blocks)


def as_graph(subgraph: Subgraph, graph: Graph) -> Graph:
    """A subgraph of `graph` as a graph of its own, whose rows are the subgraph's indices."""
    nodes = {}
    for name, block in subgraph.nodes.items():
        attributes = {k: array[block.n_id] for k, array in graph.nodes[name].attributes.items()}
        nodes[name] = Nodes(len(block.n_id), RowIds(len(block.n_id)), attributes)
    edges = {}
    for edge_type, found in subgraph.edges.items():
        attributes = {k: a[found.e_id] for k, a in graph.edges[edge_type].attributes.items()}
        shape = nodes[edge_type.source].count, nodes[edge_type.target].count
        edges[edge_type] = Edges.build(found.edge_index, shape, attributes)
    return Graph(nodes, edges, graph.constants)


def join(parts: Sequence[Subgraph]) -> Subgraph:
    """The disjoint union of subgraphs from one sampler, with the targets in the parts' order."""
    if len(parts) == 1:
        return parts[0]
    nodes, places, firsts = {}, {}, {}
    for name in parts[0].nodes:
        ends = np.array([part.nodes[name].cum_sampled_nodes for part in parts])
        places[name], firsts[name] = interleave(ends), np.cumsum(ends[:, -1]) - ends[:, -1]
        rows = np.empty_like(places[name])
        rows[places[name]] = np.concatenate([part.nodes[name].n_id for part in parts])
        nodes[name] = NodeBlock(rows, ends.sum(axis=0).tolist())

    edges = {}
    for edge_type in parts[0].edges:
        blocks = [part.edges[edge_type] for part in parts]
        ends = np.array([block.cum_sampled_edges for block in blocks])
        edge_places = interleave(ends)
        stacked = np.concatenate([block.edge_index for block in blocks], axis=1)
        index = np.empty_like(stacked)
        for end, name in enumerate((edge_type.source, edge_type.target)):
            move_edges(
                stacked[end],
                edge_places,
                ends[:, -1].copy(),
                places[name],
                firsts[name],
                index[end],
            )
        edge_ids = np.concatenate([block.e_id for block in blocks])
        if len(edge_ids):
            edge_ids[edge_places] = edge_ids.copy()
        edges[edge_type] = EdgeBlock(index, edge_ids, ends.sum(axis=0).tolist())
    return Subgraph(nodes, edges)
