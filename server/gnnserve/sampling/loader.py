"""The cached subgraph loader: the sampler, with a memory for targets that keep coming back.

An entry is one target's own subgraph, so it serves any later batch. It holds structure and no
features, so only a change of edges within it drops it. Only the engine thread uses a loader.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gnnserve.graph.columns import Column
from gnnserve.graph.kernels import NOTHING, Array, Indices
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.metrics import Timings
from gnnserve.sampling.affected import affected_nodes
from gnnserve.sampling.sampler import Sampler
from gnnserve.sampling.subgraph import Subgraph, Targets, join
from gnnserve.variants import variant
from gnnserve_client.wire.changes import EDGE_KINDS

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
    order: dict[
        str, Indices
    ]  # for each of its targets, the position in the rows that were asked for

    def as_asked(self, outputs: dict[str, Array]) -> dict[str, Array]:
        return {name: outputs[name][order.argsort()] for name, order in self.order.items()}


class CachedLoader:
    def __init__(self, sampler: Sampler, capacity_bytes: int) -> None:
        self.sampler = sampler
        self.capacity_bytes = capacity_bytes
        self.clear()

    def clear(self) -> None:
        self.nbytes = 0
        self._entries: OrderedDict[tuple[str, int], Subgraph] = OrderedDict()  # oldest first
        counts = {name: nodes.count for name, nodes in self.sampler.graph.nodes.items()}
        self._held = {name: Column.of_flags(count) for name, count in counts.items()}
        self._recent = {
            name: np.full(max(int(count * _WINDOW_SHARE), _MIN_WINDOW), -1)
            for name, count in counts.items()
        }

    def follow(self, edits: Sequence[Edit]) -> None:
        """Drop the entries that some edits touch, once the graph has them."""
        graph, rewiring = self.sampler.graph, [edit for edit in edits if edit.kind in EDGE_KINDS]
        for name, held in self._held.items():
            held.grow(graph.nodes[name].count)
        if rewiring and self._entries:
            for name, touched in affected_nodes(
                graph, self.sampler.receptive_field, rewiring
            ).items():
                for row in touched.n_id[self._held[name].array[touched.n_id]].tolist():
                    self._drop(name, row)

    def rebase(self) -> None:
        """The graph has a new base, with other rows and other costs."""
        self.sampler = replace(self.sampler)
        self.sampler.costs(next(iter(self._held)), NOTHING)  # so that no caller waits for them
        self.clear()

    def assuming(self, graph: Overlay) -> "CachedLoader":
        """A loader for a draft, which keeps nothing and gathers every node."""
        sampler = variant(self.sampler, graph=graph, leaves=False)
        return variant(self, sampler=sampler, capacity_bytes=0)

    def load(self, targets: Targets, max_edges: float, timings: Timings) -> Loaded:
        """Raises TooLargeError as the sampler does."""
        sampler = self.sampler
        room = max_edges
        if not sampler.sampling:  # sampled subgraphs share no rows in any case
            room = min(room, _MAX_BATCH_EDGES, max(sampler.graph.num_edges, _MIN_BATCH_EDGES))
        kept: dict[str, dict[int, Subgraph]] = {}
        hits = kept_edges = 0
        for name, rows in targets.items() if self.capacity_bytes else ():
            kept[name], found = self._recall(name, rows, room - kept_edges, max_edges)
            hits += found
            kept_edges += sum(part.num_edges for part in kept[name].values())

        order = {name: np.arange(len(rows)) for name, rows in targets.items()}
        parts = [part for entries in kept.values() for part in entries.values()]
        if parts and self._worth_joining(targets, kept_edges):
            others = {}
            for name, entries in kept.items():
                positions = np.fromiter(entries, np.int64)
                rest = np.delete(order[name], positions)
                order[name], others[name] = np.concatenate([positions, rest]), targets[name][rest]
            if any(map(len, others.values())):
                parts.append(sampler.extract(others, max_edges - kept_edges))
        else:
            parts, hits = [sampler.extract(targets, max_edges)], 0
        if self.capacity_bytes:
            timings.count("subgraph", hits, sum(map(len, targets.values())) - hits)
        return Loaded(join(parts), order)

    def _worth_joining(self, targets: Targets, kept_edges: int) -> bool:
        walk_edges = sum(float(self.sampler.costs(*each).sum()) for each in targets.items())
        return walk_edges <= _SMALL_WALK_EDGES or kept_edges >= _MIN_SHARE_JOINED * walk_edges

    def _recall(
        self, node_type: str, rows: Indices, room: float, max_edges: float
    ) -> tuple[dict[int, Subgraph], int]:
        """The entries to use, by position, and how many of them were there before."""
        recent = self._recent[node_type]
        cells = rows % len(recent)
        repeated = recent[cells] == rows
        recent[cells] = rows

        kept, hits = {}, 0
        for position in (repeated | self._held[node_type].array[rows]).nonzero()[0].tolist():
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
                self._keep(key, entry := self.sampler.extract({node_type: target}, max_edges))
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
            self._drop(*next(iter(self._entries)))
        self._entries[key], self._held[key[0]].array[key[1]] = entry, True
        self.nbytes += size

    def _drop(self, node_type: str, row: int) -> None:
        self.nbytes -= self._entries.pop((node_type, row)).nbytes + _ENTRY_OVERHEAD_BYTES
        self._held[node_type].array[row] = False
