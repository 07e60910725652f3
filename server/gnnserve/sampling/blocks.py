"""This module is the part of the cached loader that serves a warm-up.

A warm-up computes each layer's output for every node in advance. It cuts the nodes into groups,
called *blocks*, and computes one block at a time. Every layer passes over the same blocks, so each
block's subgraph is worth keeping.
"""

from collections.abc import Callable

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve.metrics import Timings
from gnnserve.sampling.batch import SentSubgraph
from gnnserve.sampling.subgraph import Targets


def split_by_cost(rows: Indices, costs: Array, limit: float) -> list[Indices]:
    """Cut rows into runs whose `costs` add up to at most `limit`.

    `costs[i]` is the cost of `rows[i]`. A row that costs more than `limit` gets a run of its own.
    """
    cost_before = np.concatenate([[0], costs.cumsum(dtype=np.float64)])
    cuts = [0]
    while cuts[-1] < len(rows):
        begin = cuts[-1]
        end = int(cost_before.searchsorted(cost_before[begin] + limit, side="right")) - 1
        cuts.append(max(end, begin + 1))
    return np.split(rows, cuts[1:-1])


class BlockCache:
    """A `BlockCache` keeps each block's subgraph on the device, for as long as it has room.

    The cache never evicts a block to make room for another. Each layer reads the blocks in the same
    order, so a full cache that evicted its oldest block would lose each block before its next use.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._enabled = capacity_bytes > 0
        self._room_bytes = capacity_bytes
        self._entries: dict[tuple[str, int, int], SentSubgraph] = {}

    def load(
        self,
        node_type: str,
        rows: Indices,
        extract: Callable[[Targets], SentSubgraph],
        timings: Timings,
    ) -> SentSubgraph:
        """Return a block's subgraph from the cache, or extract it and keep it if there is room."""
        key = _key(node_type, rows)
        structure = self._entries.get(key)
        if self._enabled:
            hits = len(rows) if structure else 0
            timings.count("subgraph", hits=hits, misses=len(rows) - hits)
        if structure is None:
            structure = extract({node_type: rows})
            if structure.subgraph.nbytes <= self._room_bytes:
                self._entries[key] = structure
                self._room_bytes -= structure.subgraph.nbytes
        return structure

    def discard(self, node_type: str, rows: Indices) -> None:
        """Drop a block's subgraph if it is cached, which makes room for others."""
        if structure := self._entries.pop(_key(node_type, rows), None):
            self._room_bytes += structure.subgraph.nbytes


def _key(node_type: str, rows: Indices) -> tuple[str, int, int]:
    """Identify a block by its node type, its first row and its length."""
    return node_type, int(rows[0]), len(rows)
