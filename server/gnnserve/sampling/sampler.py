"""This module extracts the neighbourhood of some target nodes, whole or sampled."""

import math
import zlib
from dataclasses import dataclass, field

import numpy as np

from gnnserve.errors import TooLargeError
from gnnserve.graph.kernels import (
    NO_EDGES,
    NOTHING,
    ROW_BITS,
    ROW_MASK,
    Array,
    Indices,
    pick_edges,
    relabel,
    sum_neighbours,
)
from gnnserve.graph.overlay import AnyGraph
from gnnserve.graph.store import Direction, EdgeType, traversals
from gnnserve.sampling.subgraph import EdgeBlock, NodeBlock, Subgraph, Targets


@dataclass(frozen=True)
class ReceptiveField:
    """A `ReceptiveField` says which part of the graph a node's output depends on.

    The output depends on the nodes within `hops` hops, along edges in `direction_followed`.

    A model such as GCN also depends on the degrees of those nodes, and `degrees` says in which
    direction it counts them. A subgraph then keeps all of those nodes' edges in that direction,
    including edges whose other end is outside the subgraph. One extra node of each type, the
    *stand-in*, takes the place of all such ends. The stand-ins form the subgraph's last level.

    With `has_every_type`, a node type that a subgraph would lack gets one node that has no edges.
    """

    hops: int
    direction_followed: Direction = Direction.IN
    degrees: Direction = Direction.NONE
    has_every_type: bool = False

    def __str__(self) -> str:
        words = {Direction.IN: "in", Direction.OUT: "out", Direction.BOTH: "in- and out"}
        unit = "hop" if self.hops == 1 else "hops"
        text = f"{self.hops} {unit} along {words[self.direction_followed]}-edges"
        if self.degrees:
            text += f", with true {words[self.degrees]}-degrees"
        return text


@dataclass(frozen=True)
class Sampling:
    """A `Sampling` limits how many of each node's edges a subgraph keeps.

    A node that is h hops from its target keeps `fanout[h]` edges, or all its edges if that is -1.

    Which edges are kept depends only on the seed, the node's id, the edge type and the hop. Each
    target gets a subgraph of its own, like the one that `NeighborLoader` would give for a batch of
    just that target. So the outermost nodes have no edges of their own, and a node's degree counts
    only the sampled edges.
    """

    fanout: tuple[int, ...]
    seed: int


@dataclass(frozen=True)
class Sampler:
    """A `Sampler` extracts subgraphs from one graph. Making a sampler copies none of the graph.

    Attributes:
        base_costs: For each node type, this holds the estimated number of edges in each node's
            subgraph. It covers the immutable graph beneath any edits, and is empty until the first
            call of `costs`.
        keeps_edge_ids: If this is true, even edges that have no attributes get an `e_id`.
    """

    graph: AnyGraph
    receptive_field: ReceptiveField
    sampling: Sampling | None = None
    base_costs: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)
    keeps_edge_ids: bool = False

    def on(self, graph: AnyGraph) -> "Sampler":
        """Return a sampler for `graph`, which must have the same immutable base as this sampler's.

        The two samplers share their estimates of subgraph sizes.
        """
        return Sampler(graph, self.receptive_field, self.sampling, self.base_costs)

    def extract(self, targets: Targets, max_edges: float = math.inf) -> Subgraph:
        """Return one subgraph for all the targets.

        Raise TooLargeError as soon as the walk would take more than `max_edges` edges.
        """
        walk = _Walk(self, targets, max_edges)
        for level in range(self.receptive_field.hops):
            walk.expand(level)
        if self.receptive_field.degrees and not self.sampling:
            walk.complete_degrees()
        if self.receptive_field.has_every_type:
            walk.add_missing_types()
        return walk.finish()

    def costs(self, node_type: str, rows: Indices) -> Array:
        """Estimate, for each row, the number of edges in the subgraph of that one target."""
        if not self.base_costs:
            self.base_costs.update(self._count_walks())
        # The estimates cover only the base, which is the graph without its recent edits. A node
        # that was added since lies past their end, so `mode="clip"` gives it the estimate of the
        # base's last row, which is as good a guess as any.
        costs = self.base_costs[node_type].take(rows, mode="clip")
        if not self.receptive_field.hops or self.graph.num_edges == self.graph.base.num_edges:
            return costs
        # The estimates miss the edges that have been added since the base was made. As a cheap
        # correction, a target's estimate is raised to at least its present number of first-hop
        # edges. New edges farther out are not counted.
        own_edges = np.minimum(self.degrees(node_type, rows), self.fanout_at(0) or math.inf)
        return np.maximum(costs, own_edges, dtype=costs.dtype)

    def degrees(self, node_type: str, rows: Indices) -> Indices:
        """Count the edges of the first hop from each row, before any sampling."""
        degrees = np.zeros(len(rows), np.int64)
        followed = self.receptive_field.direction_followed
        for edge_type, direction, near, _ in traversals(tuple(self.graph.edges), followed):
            if near == node_type and self.receptive_field.hops:
                degrees += self.graph.edges[edge_type].adjacency(direction).locate(rows)[1]
        return degrees

    def fanout_at(self, level: int) -> int | None:
        """Return how many edges a node of this level keeps, or None if it keeps them all."""
        fanout = self.sampling.fanout[level] if self.sampling else -1
        return fanout if fanout > 0 else None

    def _count_walks(self) -> dict[str, Array]:
        """Estimate how many edges each node's subgraph has, by counting the walks from the node.

        The count starts at the outermost hop and works inwards. At each hop, a node's count is the
        sum over its edges of one plus the neighbour's count. Edits on top of the base are ignored.
        """
        graph = self.graph.base
        followed = self.receptive_field.direction_followed
        num_levels = self.receptive_field.hops
        if self.receptive_field.degrees and not self.sampling:
            num_levels += 1
        costs = {name: np.zeros(nodes.count, np.float32) for name, nodes in graph.nodes.items()}
        for level in reversed(range(num_levels)):
            beyond = costs
            costs = {name: np.zeros_like(cost) for name, cost in beyond.items()}
            for edge_type, direction, near, far in traversals(tuple(graph.edges), followed):
                adjacency = graph.edges[edge_type].adjacency(direction)
                cost = sum_neighbours(adjacency.starts, adjacency.neighbours, beyond[far] + 1)
                if fanout := self.fanout_at(level):
                    cost *= fanout / np.maximum(np.diff(adjacency.starts), fanout)
                costs[near] = np.minimum(costs[near] + cost, np.float32(graph.num_edges))
        return costs


class _Walk:
    """A `_Walk` holds the state of one breadth-first walk outwards from some targets.

    The targets are level 0, and level h has the nodes that are first reached at hop h. The walk
    identifies a node by a number called its *key*, whose low bits are the node's row. With
    sampling, the high bits say which target the node was reached from, so that each target gets its
    own copy of its neighbours.
    """

    def __init__(self, sampler: Sampler, targets: Targets, max_edges: float) -> None:
        self._sampler = sampler
        self._graph = sampler.graph
        self._edges_left = max_edges
        self._has_stand_ins = False
        # Each node type has the keys found so far. A key's position is its index in the subgraph.
        self._keys = dict.fromkeys(self._graph.nodes, NOTHING)
        num_targets = 0
        for name, rows in targets.items():
            if sampler.sampling:
                target_numbers = np.arange(num_targets, num_targets + len(rows))
                num_targets += len(rows)
                self._keys[name] = rows | (target_numbers << ROW_BITS)
            else:
                self._keys[name] = rows
        # A node type's level h has the indices from `bounds[h]` up to `bounds[h + 1]`.
        self._bounds = {name: [0, len(keys)] for name, keys in self._keys.items()}
        # Each edge type has the edges found so far, as parts of its `edge_index` and its `e_id`.
        self._found: dict[EdgeType, list[tuple[Indices, Indices]]] = {
            edge_type: [(NO_EDGES, NOTHING)] for edge_type in self._graph.edges
        }
        self._cum_sampled_edges: dict[EdgeType, list[int]] = {
            edge_type: [] for edge_type in self._graph.edges
        }

    def expand(self, level: int, grow: bool = True) -> None:
        """Take the edges of one level's nodes. The new nodes that they reach are the next level.

        Without `grow`, no node is added. An edge to a node outside the subgraph then ends at the
        *stand-in*, which is the one extra node that `complete_degrees` adds for all such ends.
        """
        followed = self._sampler.receptive_field.direction_followed
        for traversal in traversals(tuple(self._graph.edges), followed):
            _, direction, near, far = traversal
            # A walk in both directions meets each edge twice, once from each end, but must record
            # it only once. The edge is recorded from the end that is fewer hops from the targets.
            # If both ends are on the same level, it is recorded as an incoming edge.
            #
            # Nodes are sorted by level, so the duplicate is dropped by skipping each edge whose
            # other end has an index below `min_far_index`.
            if followed is not Direction.BOTH:
                min_far_index = 0
            elif direction is Direction.IN:
                min_far_index = self._bounds[far][level]
            else:
                min_far_index = self._bounds[far][level + 1]
            begin = self._bounds[near][level]
            end = self._bounds[near][level + 1]
            self._take(traversal, level, begin, end, grow, min_far_index)
        if grow:
            self._end_level()

    def complete_degrees(self) -> None:
        """Add the missing edges that give each node the degree that it has in the whole graph.

        Each node type gets one *stand-in* node, which replaces every end outside the subgraph.
        """
        receptive_field = self._sampler.receptive_field
        last_level = receptive_field.hops
        self.expand(last_level, grow=False)
        not_followed = receptive_field.degrees & ~receptive_field.direction_followed
        for traversal in traversals(tuple(self._graph.edges), not_followed):
            _, _, near, far = traversal
            # The edges within the subgraph have all been taken, so only those that leave it remain.
            # Such an edge ends at the stand-in, whose index is the highest. Passing that index as
            # `min_far_index` therefore leaves every other edge out.
            end = len(self._keys[near])
            stand_in = len(self._keys[far])
            self._take(traversal, last_level, 0, end, grow=False, min_far_index=stand_in)
        # The stand-in node's features affect no output, but it still needs some row's features. It
        # repeats the first node of its type in the subgraph, which the model will see in any case.
        # Any other row might hold a value that the model fails on.
        for name, keys in self._keys.items():
            self._keys[name] = np.append(keys, keys[0] if len(keys) else 0)
        self._has_stand_ins = True
        self._end_level()

    def add_missing_types(self) -> None:
        """Add the first node of each type that has none yet to the last level, with no edges."""
        for name, keys in self._keys.items():
            if not len(keys):
                self._keys[name] = np.zeros(1, np.int64)
                self._bounds[name][-1] = 1

    def finish(self) -> Subgraph:
        """Return the subgraph that the walk has found."""
        nodes = {
            name: NodeBlock(keys & ROW_MASK, self._bounds[name][1:])
            for name, keys in self._keys.items()
        }
        edges = {}
        for edge_type, found in self._found.items():
            index_parts, e_id_parts = zip(*found, strict=True)
            edges[edge_type] = EdgeBlock(
                np.concatenate(index_parts, axis=1),
                np.concatenate(e_id_parts),
                self._cum_sampled_edges[edge_type] or [0],
            )
        return Subgraph(nodes, edges, self._has_stand_ins)

    def _take(
        self,
        traversal: tuple[EdgeType, Direction, str, str],
        level: int,
        begin: int,
        end: int,
        grow: bool,
        min_far_index: int,
    ) -> None:
        """Record the edges of some of the subgraph's nodes, for one edge type and one direction.

        The nodes are those whose indices in the subgraph are from `begin` up to `end`.

        An edge is left out if the node at its other end has an index below `min_far_index`.

        Raises:
            TooLargeError: The walk would pass its limit of edges.
        """
        if begin == end:
            return
        edge_type, direction, near, far = traversal
        edges = self._graph.edges[edge_type]
        adjacency = edges.adjacency(direction)
        keys = self._keys[near][begin:end]
        sampling = self._sampler.sampling
        fanout = self._sampler.fanout_at(level)
        first_slots, degrees = adjacency.locate(keys)
        counts = np.minimum(degrees, fanout) if fanout else degrees
        self._edges_left -= int(counts.sum())
        if self._edges_left < 0:
            raise TooLargeError(f"its walk passes the limit at hop {level + 1}")

        if sampling and fanout:
            identities = self._graph.nodes[near].ids.identities(keys & ROW_MASK)
            place = zlib.crc32("/".join([*edge_type, str(direction.value), str(level)]).encode())
            draw = identities, sampling.seed, place
        else:
            # When every edge is kept, `pick_edges` draws nothing, so any values will do.
            draw = keys, 0, 0
        owners, slots, far_keys = pick_edges(first_slots, degrees, keys, counts, *draw)
        adjacency.neighbours_at(slots, far_keys)
        far_indices, self._keys[far] = relabel(self._keys[far], far_keys, grow)
        near_indices = owners + begin
        if direction is Direction.IN:
            edge_index = np.array((far_indices, near_indices))
        else:
            edge_index = np.array((near_indices, far_indices))
        if min_far_index:
            keep = far_indices >= min_far_index
            edge_index = edge_index[:, keep]
            slots = slots[keep]
        needs_ids = edges.attributes or self._sampler.keeps_edge_ids
        e_id = adjacency.edge_ids_at(slots) if needs_ids else NOTHING
        self._found[edge_type].append((edge_index, e_id))

    def _end_level(self) -> None:
        """Close a level, by recording how many nodes and edges of each type have been found."""
        for name, keys in self._keys.items():
            self._bounds[name].append(len(keys))
        for edge_type, found in self._found.items():
            num_edges = sum(edge_index.shape[1] for edge_index, _ in found)
            self._cum_sampled_edges[edge_type].append(num_edges)
