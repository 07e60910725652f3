"""The cached loader's part in a warm-up: blocks of targets that every layer passes over."""

from collections.abc import Callable

import numpy as np

from gnnserve.graph.kernels import Array, Indices
from gnnserve.metrics import Timings
from gnnserve.sampling.batch import SentSubgraph
from gnnserve.sampling.subgraph import Targets


def split_by_cost(rows: Indices, costs: Array, limit: float) -> list[Indices]:
    """Cut rows into runs that each cost at most `limit`, or are a single row."""
    spent, cuts = np.concatenate([[0], costs.cumsum(dtype=np.float64)]), [0]
    while cuts[-1] < len(rows):
        last = int(spent.searchsorted(spent[cuts[-1]] + limit, side="right")) - 1
        cuts.append(max(last, cuts[-1] + 1))
    return np.split(rows, cuts[1:-1])


class BlockCache:
    """Keeps the structure of runs of rows, on the device, while there is room.

    It never evicts. Each layer reads the blocks in the same order, so evicting the oldest would
    always evict the one that is needed next.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._enabled, self._room_bytes = capacity_bytes > 0, capacity_bytes
        self._entries: dict[tuple[str, int, int], SentSubgraph] = {}

    def load(
        self,
        node_type: str,
        rows: Indices,
        extract: Callable[[Targets], SentSubgraph],
        timings: Timings,
    ) -> SentSubgraph:
        structure = self._entries.get(key := _key(node_type, rows))
        if self._enabled:
            timings.count("subgraph", *((len(rows), 0) if structure else (0, len(rows))))
        if structure is None:
            structure = extract({node_type: rows})
            if structure.subgraph.nbytes <= self._room_bytes:
                self._entries[key] = structure
                self._room_bytes -= structure.subgraph.nbytes
        return structure

    def discard(self, node_type: str, rows: Indices) -> None:
        if structure := self._entries.pop(_key(node_type, rows), None):
            self._room_bytes += structure.subgraph.nbytes


def _key(node_type: str, rows: Indices) -> tuple[str, int, int]:
    return node_type, int(rows[0]), len(rows)
