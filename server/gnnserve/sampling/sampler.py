"""Extracts the neighbourhood of some target nodes, whole or sampled."""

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

    That is the nodes within `hops` along the edges of `direction_followed`. A model such as GCN
    also depends on those nodes' degrees. A subgraph then keeps all of their edges in the `degrees`
    direction, and one stand-in node, on a last level, takes the place of every end outside.
    """

    hops: int
    direction_followed: Direction = Direction.IN
    degrees: Direction = Direction.NONE

    def __str__(self) -> str:
        words = {Direction.IN: "in", Direction.OUT: "out", Direction.BOTH: "in- and out"}
        unit = "hop" if self.hops == 1 else "hops"
        text = f"{self.hops} {unit} along {words[self.direction_followed]}-edges"
        if self.degrees:
            text += f", with true {words[self.degrees]}-degrees"
        return text


@dataclass(frozen=True)
class Sampling:
    """With `Sampling`, a walk keeps `fanout[h]` of a node's edges at hop h, or all of them for -1.

    The seed, the node's id, the edge type and the hop alone decide which edges those are. Each
    target gets a subgraph of its own, as `NeighborLoader` would give it alone: the outermost
    nodes have no edges, and degrees are those of the sample.
    """

    fanout: tuple[int, ...]
    seed: int


@dataclass(frozen=True)
class Sampler:
    """A `Sampler` walks one graph. Making one costs nothing.

    Attributes:
        leaves: Whether the last hop ends each edge in a node of its own. That saves finding the
            distinct nodes, for a model that will read their features in place.
        base_costs: The cost of each node of the graph's base, by node type, once it is known.
    """

    graph: AnyGraph
    receptive_field: ReceptiveField
    sampling: Sampling | None = None
    leaves: bool = False
    base_costs: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)

    def on(self, graph: AnyGraph, *, leaves: bool = False) -> "Sampler":
        """Return a sampler for an overlay of the same base. The two share their cost estimates."""
        return Sampler(graph, self.receptive_field, self.sampling, leaves, self.base_costs)

    def extract(self, targets: Targets, max_edges: float = math.inf) -> Subgraph:
        """Return one subgraph for all targets. Raises TooLargeError before passing `max_edges`."""
        walk = _Walk(self, targets, max_edges)
        for level in range(self.receptive_field.hops):
            walk.expand(level)
        if self.receptive_field.degrees and not self.sampling:
            walk.complete_degrees()
        return walk.finish()

    def costs(self, node_type: str, rows: Indices) -> Array:
        """Estimate how many edges each target's subgraph would have alone."""
        if not self.base_costs:
            self.base_costs.update(self._count_walks())
        # A row that the base lacks gets the last row's cost, which is as good a guess as any.
        costs = self.base_costs[node_type].take(rows, mode="clip")
        if not self.receptive_field.hops or self.graph.num_edges == self.graph.base.num_edges:
            return costs
        # Of the edges that have been added since the base, only a target's own are counted.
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
        """Count the walks from each node of the base, one hop at a time from the far end."""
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
    """A breadth-first walk in progress."""

    def __init__(self, sampler: Sampler, targets: Targets, max_edges: float) -> None:
        self._sampler, self._graph, self._room = sampler, sampler.graph, max_edges
        self._keys = dict.fromkeys(self._graph.nodes, NOTHING)
        numbered = 0
        for name, rows in targets.items():
            if sampler.sampling:
                numbered += len(rows)
                rows = rows | np.arange(numbered - len(rows), numbered) << ROW_BITS
            self._keys[name] = rows
        # Level h lies between bounds[h] and bounds[h + 1].
        self._bounds = {name: [0, len(keys)] for name, keys in self._keys.items()}
        self._found: dict[EdgeType, list[tuple[Indices, Indices]]] = {
            edge_type: [(NO_EDGES, NOTHING)] for edge_type in self._graph.edges
        }
        self._edge_ends: dict[EdgeType, list[int]] = {t: [] for t in self._graph.edges}

    def expand(self, level: int, grow: bool = True) -> None:
        """Take the edges of one level's nodes. The new nodes that they reach are the next level."""
        direction_followed = self._sampler.receptive_field.direction_followed
        for traversal in traversals(tuple(self._graph.edges), direction_followed):
            _, direction, near, far = traversal
            # Walking both ways meets an edge from each end. The end that is expanded first takes
            # it, and within a level its target does.
            taken = self._bounds[far][level + (direction is Direction.OUT)]
            span = self._bounds[near][level : level + 2]
            self._take(
                traversal, level, span, grow, taken if direction_followed is Direction.BOTH else 0
            )
        if grow:
            self._end_level()

    def complete_degrees(self) -> None:
        """Add every edge that the nodes found still lack, with a stand-in for ends outside."""
        receptive_field = self._sampler.receptive_field
        self.expand(receptive_field.hops, grow=False)
        for traversal in traversals(
            tuple(self._graph.edges), receptive_field.degrees & ~receptive_field.direction_followed
        ):
            *_, near, far = traversal
            self._take(
                traversal,
                receptive_field.hops,
                [0, len(self._keys[near])],
                False,
                len(self._keys[far]),
            )
        # A stand-in's features reach no answer, so any row will do.
        self._keys = {name: np.append(keys, 0) for name, keys in self._keys.items()}
        self._end_level()

    def finish(self) -> Subgraph:
        nodes = {
            name: NodeBlock(keys & ROW_MASK, self._bounds[name][1:])
            for name, keys in self._keys.items()
        }
        edges = {}
        for edge_type, found in self._found.items():
            index, edge_ids = (np.concatenate(part, axis=-1) for part in zip(*found, strict=True))
            edges[edge_type] = EdgeBlock(index, edge_ids, self._edge_ends[edge_type] or [0])
        return Subgraph(nodes, edges)

    def _take(
        self,
        traversal: tuple[EdgeType, Direction, str, str],
        level: int,
        span: list[int],
        grow: bool,
        lowest: int,
    ) -> None:
        """Record the edges from the indices in `span` to the indices from `lowest` up."""
        if span[0] == span[1]:
            return
        edge_type, direction, near, far = traversal
        edges, sampling = self._graph.edges[edge_type], self._sampler.sampling
        adjacency, keys = edges.adjacency(direction), self._keys[near][span[0] : span[1]]
        fanout = self._sampler.fanout_at(level) or 0
        begins, degrees = adjacency.locate(keys)
        counts = np.minimum(degrees, fanout) if fanout else degrees
        self._room -= int(counts.sum())
        if self._room < 0:
            raise TooLargeError(f"its walk passes the limit at hop {level + 1}")

        draw = keys, 0, 0  # unused
        if sampling and fanout:
            place = zlib.crc32("/".join([*edge_type, str(direction.value), str(level)]).encode())
            draw = self._graph.nodes[near].ids.identities(keys & ROW_MASK), sampling.seed, place
        owners, slots, far_keys = pick_edges(begins, degrees, keys, counts, *draw)
        adjacency.neighbours_at(slots, far_keys)
        known = self._keys[far]
        if self._sampler.leaves and level == self._sampler.receptive_field.hops - 1:
            far_ends = np.arange(len(known), len(known) + len(far_keys))
            self._keys[far] = np.concatenate([known, far_keys])
        else:
            far_ends, self._keys[far] = relabel(known, far_keys, grow)
        ends = (far_ends, owners + span[0])
        index = np.array(ends if direction is Direction.IN else ends[::-1])
        if lowest:
            index, slots = index[:, far_ends >= lowest], slots[far_ends >= lowest]
        edge_ids = adjacency.edge_ids_at(slots) if edges.attributes else NOTHING
        self._found[edge_type].append((index, edge_ids))

    def _end_level(self) -> None:
        for name, keys in self._keys.items():
            self._bounds[name].append(len(keys))
        for edge_type, found in self._found.items():
            self._edge_ends[edge_type].append(sum(index.shape[1] for index, _ in found))
