"""The cached subgraph loader: the sampler, with a memory for targets that keep coming back.

An entry is one target's own subgraph, so it serves any later batch. It holds structure and no
features. Entries belong to one version of the graph. Only the engine thread uses a loader.
"""

import math
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from gnnserve.graph.kernels import Indices
from gnnserve.graph.sampler import Sampler
from gnnserve.graph.subgraph import Subgraph, join
from gnnserve.metrics import Tally

# A target is kept only when it comes twice within a window of recent targets. The window is this
# share of the nodes, which is then also the share of uniform traffic that pays for being kept.
_WINDOW_SHARE = 1 / 1024
_MIN_WINDOW = 256

# Joining entries to a large walk copies it, which pays only if they hold this share of its edges.
_MIN_SHARE_JOINED = 1 / 4
_SMALL_WALK_EDGES = 2048

# Entries share no rows, while one walk finds each shared neighbour once. So a batch takes only
# this many edges from entries, and a target whose subgraph is a large part of that is not kept.
_MAX_BATCH_EDGES = 1 << 17
_MIN_BATCH_EDGES = 1 << 14
_MAX_ENTRY_EDGES = 1 << 13

_ENTRY_OVERHEAD_BYTES = 1200  # the Python objects around an entry's arrays


class Loaded(NamedTuple):
    subgraph: Subgraph
    order: Indices  # for each of its targets, the position in the rows that were asked for


class CachedLoader:
    def __init__(self, sampler: Sampler, capacity_bytes: int) -> None:
        self.sampler = sampler
        self.capacity_bytes = capacity_bytes
        self.clear()

    def clear(self) -> None:
        self.nbytes = 0
        self._version = self.sampler.graph.version
        self._entries: OrderedDict[tuple[str, int], Subgraph] = OrderedDict()  # oldest first
        self._held = {
            name: np.zeros(n.count, np.bool_) for name, n in self.sampler.graph.nodes.items()
        }
        self._recent = np.full(
            max(int(self.sampler.graph.num_nodes * _WINDOW_SHARE), _MIN_WINDOW), -1
        )

    def load(self, node_type: str, rows: Indices, max_edges: float, tally: Tally) -> Loaded:
        """The subgraph of distinct target rows. Raises TooLargeError as the sampler does."""
        if self._version != self.sampler.graph.version:
            self.clear()
        kept, hits = self._recall(node_type, rows, max_edges) if self.capacity_bytes else ({}, 0)
        parts, positions = list(kept.values()), np.fromiter(kept, np.int64)
        kept_edges = sum(part.num_edges for part in parts)
        walk_edges = self.sampler.costs(node_type, rows).sum() if kept else math.inf
        if walk_edges > _SMALL_WALK_EDGES and kept_edges < _MIN_SHARE_JOINED * walk_edges:
            loaded = Loaded(self.sampler.extract(node_type, rows, max_edges), np.arange(len(rows)))
            hits = 0
        else:
            others = np.delete(np.arange(len(rows)), positions)
            if len(others):
                parts.append(self.sampler.extract(node_type, rows[others], max_edges - kept_edges))
            loaded = Loaded(join(parts), np.concatenate([positions, others]))
        if self.capacity_bytes:
            tally.count("subgraph", hits, len(rows) - hits)
        return loaded

    def _recall(
        self, node_type: str, rows: Indices, max_edges: float
    ) -> tuple[dict[int, Subgraph], int]:
        """The entries to use, by position, and how many of them were there before."""
        cells = rows % len(self._recent)
        repeated = self._recent[cells] == rows
        self._recent[cells] = rows
        room = max_edges
        if not self.sampler.sampling:  # sampled subgraphs share no rows in any case
            room = min(room, _MAX_BATCH_EDGES, max(self.sampler.graph.num_edges, _MIN_BATCH_EDGES))

        kept, hits = {}, 0
        for position in (repeated | self._held[node_type][rows]).nonzero()[0].tolist():
            key = (node_type, int(rows[position]))
            if entry := self._entries.get(key):
                if entry.num_edges > room:
                    continue
                self._entries.move_to_end(key)
                hits += 1
            elif repeated[position]:
                target = rows[position : position + 1]
                if self.sampler.costs(node_type, target)[0] > min(room, _MAX_ENTRY_EDGES):
                    continue
                self._keep(key, entry := self.sampler.extract(node_type, target, max_edges))
            else:
                continue
            kept[position] = entry
            room -= entry.num_edges
        return kept, hits

    def _keep(self, key: tuple[str, int], entry: Subgraph) -> None:
        size = entry.nbytes + _ENTRY_OVERHEAD_BYTES
        if size > self.capacity_bytes:
            return
        while self.nbytes + size > self.capacity_bytes:
            (node_type, row), oldest = self._entries.popitem(last=False)
            self._held[node_type][row] = False
            self.nbytes -= oldest.nbytes + _ENTRY_OVERHEAD_BYTES
        self._entries[key], self._held[key[0]][key[1]] = entry, True
        self.nbytes += size
