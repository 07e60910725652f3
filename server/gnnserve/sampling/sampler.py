"""Extracts the neighbourhood of some target nodes, whole or sampled."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property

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
    """What a node's answer depends on: the nodes within `hops` along the `follows` edges.

    A model such as GCN also depends on those nodes' degrees. A subgraph then keeps all of their
    `degrees` edges, and each end that lies outside becomes one stand-in node, on a last level.
    """

    hops: int
    direction_followed: Direction = Direction.IN
    degrees: Direction = Direction.NONE

    def __str__(self) -> str:
        words = {Direction.IN: "in", Direction.OUT: "out", Direction.BOTH: "in- and out"}
        hops = f"{self.hops} hop{'' if self.hops == 1 else 's'} along {words[self.direction_followed]}-edges"
        return hops + (f", with true {words[self.degrees]}-degrees" if self.degrees else "")


@dataclass(frozen=True)
class Sampling:
    """Keep `fanout[h]` of a node's edges at hop h, or all of them for -1.

    Which ones is a pure function of the seed, the node's id, the edge type and the hop. Each
    target gets a subgraph of its own, as `NeighborLoader` would give it alone: the outermost
    nodes have no edges, and degrees are those of the sample.
    """

    fanout: tuple[int, ...]
    seed: int


@dataclass(frozen=True)
class Sampler:
    graph: AnyGraph
    receptive_field: ReceptiveField
    sampling: Sampling | None = None
    # Whether the last hop ends each edge in a node of its own. That saves finding the distinct
    # ones, for a model that will read their features in place.
    leaves: bool = False

    def extract(self, targets: Targets, max_edges: float = math.inf) -> Subgraph:
        """One subgraph for all targets. Raises TooLargeError before passing `max_edges`."""
        walk = _Walk(self, targets, max_edges)
        for level in range(self.receptive_field.hops):
            walk.expand(level)
        if self.receptive_field.degrees and not self.sampling:
            walk.complete_degrees()
        return walk.finish()

    def costs(self, node_type: str, rows: Indices) -> Array:
        """About how many edges each target's subgraph would have alone."""
        costs = self._costs[node_type]
        if not self.receptive_field.hops or self.graph.num_edges == self.graph.base.num_edges:
            return costs.take(rows, mode="clip")  # a new row's is as good a guess as any
        # The base's are only made up for what has been added next to each target.
        own = np.minimum(self.degrees(node_type, rows), self.fanout_at(0) or math.inf)
        return np.maximum(costs.take(rows, mode="clip"), own, dtype=costs.dtype)

    def degrees(self, node_type: str, rows: Indices) -> Indices:
        """How many edges the first hop from each row has, before any sampling."""
        degrees = np.zeros(len(rows), np.int64)
        for edge_type, direction, near, _ in traversals(
            tuple(self.graph.edges), self.receptive_field.direction_followed
        ):
            if near == node_type and self.receptive_field.hops:
                degrees += self.graph.edges[edge_type].adjacency(direction).locate(rows)[1]
        return degrees

    def fanout_at(self, level: int) -> int | None:
        fanout = self.sampling.fanout[level] if self.sampling else -1
        return fanout if fanout > 0 else None

    @cached_property
    def _costs(self) -> dict[str, Array]:
        """Counts the walks from each node of the base, one hop at a time from the far end."""
        graph, receptive_field = self.graph.base, self.receptive_field
        costs = {name: np.zeros(nodes.count, np.float32) for name, nodes in graph.nodes.items()}
        for level in reversed(
            range(receptive_field.hops + (bool(receptive_field.degrees) and not self.sampling))
        ):
            beyond, costs = costs, {name: np.zeros_like(cost) for name, cost in costs.items()}
            for edge_type, direction, near, far in traversals(
                tuple(graph.edges), receptive_field.direction_followed
            ):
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
