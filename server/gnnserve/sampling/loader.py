"""The cached loader wraps the sampler, and keeps the subgraphs of targets that keep coming back.

A cache entry is the subgraph of a single target, so any later batch with that target can use it. An
entry holds structure and no features, so it stays valid until an edge within it changes.

The entries describe the graph in service. For any other view, such as a what-if, the sampler
extracts the subgraph afresh. Only the engine thread loads subgraphs.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gnnserve.graph.columns import Column
from gnnserve.graph.kernels import NOTHING, Array, Indices
from gnnserve.graph.overlay import AnyGraph, Edit
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.sampling.affected import affected_nodes
from gnnserve.sampling.sampler import Sampler
from gnnserve.sampling.subgraph import Subgraph, Targets, join
from gnnserve_client.wire.changes import EDGE_KINDS

# A target's subgraph is cached only if the target is asked for twice within a window of recent
# targets. The window's length is this share of the number of nodes, and at least `_MIN_WINDOW`. For
# example, with a million nodes the window holds about 1,000 targets. If targets are drawn uniformly
# at random, only about one in 1,000 then repeats by chance, so little time is spent on caching
# subgraphs that will not be used again.
_WINDOW_SHARE = 1 / 1024
_MIN_WINDOW = 256

# To use cached subgraphs, the loader must join them to the subgraph of the batch's other targets,
# which copies all of them. For a batch of more than `_SMALL_WALK_EDGES` edges, that copy pays off
# only if the cached subgraphs hold at least this share of the batch's edges.
_MIN_SHARE_JOINED = 1 / 4
_SMALL_WALK_EDGES = 2048

# A neighbour that several targets share is repeated in each target's cached subgraph, whereas one
# walk from all the targets would find it once. Too many cached subgraphs would therefore make a
# batch larger. A batch takes at most as many cached edges as the graph has edges, with that limit
# kept between `_MIN_BATCH_EDGES` and `_MAX_BATCH_EDGES`. A target whose subgraph is estimated at
# over `_MAX_ENTRY_EDGES` edges would use much of the limit, so it is not cached.
_MAX_BATCH_EDGES = 1 << 17
_MIN_BATCH_EDGES = 1 << 14
_MAX_ENTRY_EDGES = 1 << 13

# The Python objects of one cache entry take about this many bytes, besides its arrays' data.
_ENTRY_OVERHEAD_BYTES = 1200


class Loaded(NamedTuple):
    """A `Loaded` holds a batch's subgraph, and says in which order that subgraph has the targets.

    The order may differ from the caller's, because targets whose subgraphs were cached come first.

    Attributes:
        order: For each of the subgraph's targets, this gives its position among the rows that were
            asked for.
    """

    subgraph: Subgraph
    order: dict[str, Indices]

    def as_asked(self, outputs: dict[str, Array]) -> dict[str, Array]:
        """Put the targets' outputs back in the order in which they were asked for."""
        return {name: outputs[name][order.argsort()] for name, order in self.order.items()}


class CachedLoader:
    def __init__(self, sampler: Sampler, capacity_bytes: int) -> None:
        """Start with an empty cache.

        `sampler` must be a sampler of the base, which is the immutable graph beneath any edits.
        """
        self.base_sampler = sampler
        self.capacity_bytes = capacity_bytes
        self.clear(sampler.graph.base)

    def sampler_for(self, view: GraphView) -> Sampler:
        # With `leaves`, the sampler does not merge repeated nodes at the last hop. That saves time
        # only if the model reads those nodes' features straight from the store, without a copy.
        # Only the current view, which is the graph in service, can be read in that way.
        leaves = self.base_sampler.leaves and view.is_current
        return self.base_sampler.on(view.structure, leaves=leaves)

    def load(self, view: GraphView, targets: Targets, max_edges: float, timings: Timings) -> Loaded:
        """Return one subgraph for all the targets, using cached subgraphs where that is quicker.

        Raise TooLargeError if the subgraph would need more than `max_edges` edges.
        """
        sampler = self.sampler_for(view)
        order = {name: np.arange(len(rows)) for name, rows in targets.items()}
        if not self.capacity_bytes or not view.is_current:
            return Loaded(sampler.extract(targets, max_edges), order)

        room = max_edges
        # Cached subgraphs repeat the neighbours that their targets share, so their total size is
        # limited. With sampling that limit is not needed, because a fresh walk would also give each
        # target its own copy of its neighbours.
        if not sampler.sampling:
            room = min(room, _MAX_BATCH_EDGES, max(sampler.graph.num_edges, _MIN_BATCH_EDGES))
        recalled: dict[str, dict[int, Subgraph]] = {}
        hits = recalled_edges = 0
        for name, rows in targets.items():
            recalled[name], found = self._recall(
                sampler, name, rows, room - recalled_edges, max_edges
            )
            hits += found
            recalled_edges += sum(entry.num_edges for entry in recalled[name].values())

        parts = [entry for entries in recalled.values() for entry in entries.values()]
        if parts and _is_worth_joining(sampler, targets, recalled_edges):
            others = {}
            for name, entries in recalled.items():
                positions = np.fromiter(entries, np.int64)
                rest = np.delete(order[name], positions)
                order[name] = np.concatenate([positions, rest])
                others[name] = targets[name][rest]
            if any(map(len, others.values())):
                parts.append(sampler.extract(others, max_edges - recalled_edges))
        else:
            parts = [sampler.extract(targets, max_edges)]
            hits = 0
        timings.count("subgraph", hits, sum(map(len, targets.values())) - hits)
        return Loaded(join(parts), order)

    def on_edits(self, view: GraphView, edits: Sequence[Edit]) -> None:
        """Drop the entries that some edits touch. `view` must already have the edits."""
        for name, is_cached in self._is_cached.items():
            is_cached.grow(view.structure.nodes[name].count)
        edge_edits = [edit for edit in edits if edit.kind in EDGE_KINDS]
        if not edge_edits or not self._entries:
            return
        affected = affected_nodes(view.structure, self.base_sampler.receptive_field, edge_edits)
        for name, block in affected.items():
            for row in block.n_id[self._is_cached[name].array[block.n_id]].tolist():
                self._drop(name, row)

    def on_rebase(self, view: GraphView) -> None:
        """Empty the cache and make a new sampler, because the graph has a new immutable base.

        Nodes may have other rows in the new base, and their subgraphs may have other sizes.
        """
        old = self.base_sampler
        sampler = Sampler(view.structure.base, old.receptive_field, old.sampling, old.leaves)
        # The first call of `costs` estimates the size of every node's subgraph. That call is made
        # here, so that no request has to wait for it.
        sampler.costs(next(iter(self._is_cached)), NOTHING)
        self.base_sampler = sampler
        self.clear(view.structure)

    def clear(self, graph: AnyGraph) -> None:
        self.nbytes = 0
        # The least recently used entry is first.
        self._entries: OrderedDict[tuple[str, int], Subgraph] = OrderedDict()
        counts = {name: nodes.count for name, nodes in graph.nodes.items()}
        self._is_cached = {name: Column.of_flags(count) for name, count in counts.items()}
        self._recent_targets = {
            name: np.full(max(int(count * _WINDOW_SHARE), _MIN_WINDOW), -1)
            for name, count in counts.items()
        }

    def _recall(
        self, sampler: Sampler, node_type: str, rows: Indices, room: float, max_edges: float
    ) -> tuple[dict[int, Subgraph], int]:
        """Return the cached subgraphs to use for some targets, and the number of cache hits.

        The subgraphs are keyed by their target's position in `rows`. A subgraph is passed over if
        it does not fit in what is left of `room`, which is a number of edges.

        If a target was also asked for recently and is not cached yet, its subgraph is extracted and
        cached here. That subgraph is returned too, but does not count as a hit.
        """
        recent = self._recent_targets[node_type]
        cells = rows % len(recent)
        is_repeated = recent[cells] == rows
        recent[cells] = rows

        recalled = {}
        hits = 0
        is_candidate = is_repeated | self._is_cached[node_type].array[rows]
        for position in is_candidate.nonzero()[0].tolist():
            key = (node_type, int(rows[position]))
            if entry := self._entries.get(key):
                if entry.num_edges > room:
                    continue
                self._entries.move_to_end(key)
                hits += 1
            elif is_repeated[position]:
                target = rows[position : position + 1]
                if sampler.costs(node_type, target)[0] > min(room, _MAX_ENTRY_EDGES):
                    continue
                entry = sampler.extract({node_type: target}, max_edges)
                self._keep(*key, entry)
            else:
                continue
            recalled[position] = entry
            room -= entry.num_edges
        return recalled, hits

    def _keep(self, node_type: str, row: int, entry: Subgraph) -> None:
        size = entry.nbytes + _ENTRY_OVERHEAD_BYTES
        if size > self.capacity_bytes:
            return
        while self.nbytes + size > self.capacity_bytes:
            self._drop(*next(iter(self._entries)))
        self._entries[node_type, row] = entry
        self._is_cached[node_type].array[row] = True
        self.nbytes += size

    def _drop(self, node_type: str, row: int) -> None:
        self.nbytes -= self._entries.pop((node_type, row)).nbytes + _ENTRY_OVERHEAD_BYTES
        self._is_cached[node_type].array[row] = False


def _is_worth_joining(sampler: Sampler, targets: Targets, recalled_edges: int) -> bool:
    walk_edges = sum(float(sampler.costs(name, rows).sum()) for name, rows in targets.items())
    return walk_edges <= _SMALL_WALK_EDGES or recalled_edges >= _MIN_SHARE_JOINED * walk_edges
