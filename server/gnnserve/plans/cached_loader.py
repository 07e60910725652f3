"""The cached loader saves loading the subgraphs that cost the most, within --cache-size.

It stores no edges. It keeps what a node's subgraph reduces to, which is the node's hidden values at
one stage of the compiled model. A walk that reaches the node then stops there. That pays most for
hubs, which have the most edges below them and lie in the most neighbourhoods.

A stage has a fixed number of slots, and a node's row decides which slot it may use. Nodes compete
for a slot by the work that they would save. The holder's *credit* rises by its cost at each hit,
and falls by a rival's cost each time that the rival has to be computed. A rival takes the slot when
the credit runs out. So a hub keeps its slot against cheap nodes, unless those are asked for far
more often.
"""

from collections.abc import Sequence

import numpy as np
import torch

from gnnserve.compiler.blocks import as_tensor
from gnnserve.compiler.evaluation import Values
from gnnserve.compiler.stages import Stage
from gnnserve.device import numpy_dtype
from gnnserve.graph.columns import Column, with_spare
from gnnserve.graph.kernels import Array, Indices, brief_kernel, compiled_for
from gnnserve.graph.overlay import AnyGraph
from gnnserve.metrics import Timings
from gnnserve.sampling.affected import Affected

# These are the columns of a stage's table of slots. The holder is stored as its row plus 1, so that
# a table of zeros is empty.
_HOLDER, _IS_FRESH, _COST, _CREDIT = range(4)
_SLOT_BYTES = 4 * 4

# A node's cost is its number of edges plus this, which stands for the work on the node's own row.
_ROW_COST = 16
_MAX_COST = 1 << 24

# A holder's credit is at most this many times its cost. A node that is no longer asked for thus
# loses its slot soon.
_MAX_HITS_CREDITED = 8


class CachedLoader:
    """A `CachedLoader` describes the current view. Only the engine thread may use it."""

    def __init__(
        self, stages: Sequence[Stage], graph: AnyGraph, capacity_bytes: int, device: torch.device
    ) -> None:
        """Share the capacity equally among the stages, but give none more slots than it has nodes.

        A stage that walks no edges is quick to compute again, so it gets no share.
        """
        self._device = device
        self._slots: dict[Stage, Array] = {}
        self._values: dict[Stage, list[Column]] = {}
        num_nodes = {name: with_spare(nodes.count) for name, nodes in graph.nodes.items()}
        waiting = [stage for stage in stages if stage.steps.walks]
        waiting.sort(key=lambda stage: num_nodes[stage.node_type] * stage.kept_bytes, reverse=True)
        while waiting:
            share_bytes = capacity_bytes // len(waiting)
            stage = waiting.pop()
            count = min(share_bytes // _entry_bytes(stage), num_nodes[stage.node_type])
            if count:
                self._allocate(stage, count)
                capacity_bytes -= count * _entry_bytes(stage)

    @property
    def nbytes(self) -> int:
        """Return the size of the entries that are in use. Any thread may read this."""
        return sum(
            int(np.count_nonzero(slots[:, _HOLDER])) * _entry_bytes(stage)
            for stage, slots in self._slots.items()
        )

    def has(self, stage: Stage, rows: Indices, timings: Timings) -> Array:
        if stage not in self._slots:
            return np.zeros(len(rows), np.bool_)
        is_hit = _look_up(self._slots[stage], rows)
        num_hits = int(np.count_nonzero(is_hit))
        timings.count("subgraph", num_hits, len(rows) - num_hits)
        return is_hit

    def take(self, stage: Stage, rows: Indices) -> Values:
        slots = rows % len(self._slots[stage])
        index = as_tensor(slots, self._device)
        return [column.take(slots, index) for column in self._values[stage]]

    def offer(self, stage: Stage, rows: Indices, values: Values, costs: Array) -> None:
        if stage not in self._slots:
            return
        slots = self._slots[stage]
        admitted = _compete(slots, rows, costs)
        if not len(admitted):
            return
        won = rows[admitted] % len(slots)
        index = as_tensor(admitted, self._device)
        for column, of_rows in zip(self._values[stage], values, strict=True):
            column.put(won, of_rows.index_select(0, index))
        # The flag is set last, so that a copy that fails leaves no entry that looks valid.
        slots[won, _IS_FRESH] = True

    def mark_stale(self, affected: Affected) -> None:
        """Distrust the entries that some edits affect. Their nodes keep their slots."""
        for stage, slots in self._slots.items():
            block = affected[stage.node_type]
            rows = block.n_id[: block.cum_sampled_nodes[stage.depth]]
            held = rows[slots[rows % len(slots), _HOLDER] == rows + 1]
            slots[held % len(slots), _IS_FRESH] = False

    def clear(self) -> None:
        for stage, slots in self._slots.items():
            self._slots[stage] = np.zeros(slots.shape, slots.dtype)

    def _allocate(self, stage: Stage, count: int) -> None:
        """Make a stage's slots on the host. They take memory only once they are written to."""
        self._slots[stage] = np.zeros((count, 4), np.int32)
        forms = (value.form for value in stage.values)
        arrays = (np.zeros((count, *form.row_shape), numpy_dtype(form.dtype)) for form in forms)
        self._values[stage] = [Column(torch.from_numpy(array)) for array in arrays]


def _entry_bytes(stage: Stage) -> int:
    return stage.kept_bytes + _SLOT_BYTES


@compiled_for("i4[:, ::1], i8[::1]")
@brief_kernel
def _look_up(slots: Array, rows: Indices) -> Array:
    """Return a mask of the rows that have a fresh entry, and raise those entries' credit."""
    is_hit = np.zeros(len(rows), np.bool_)
    for position, row in enumerate(rows):
        slot = slots[row % len(slots)]
        if slot[_HOLDER] == row + 1 and slot[_IS_FRESH]:
            is_hit[position] = True
            slot[_CREDIT] = min(slot[_CREDIT] + slot[_COST], _MAX_HITS_CREDITED * slot[_COST])
    return is_hit


@compiled_for("i4[:, ::1], i8[::1], i8[::1]")
@brief_kernel
def _compete(slots: Array, rows: Indices, degrees: Indices) -> Indices:
    """Let some computed rows compete for their slots. Return the positions of the winners."""
    for position, row in enumerate(rows):
        slot = slots[row % len(slots)]
        cost = min(degrees[position] + _ROW_COST, _MAX_COST)
        if slot[_HOLDER] != row + 1:
            slot[_CREDIT] -= cost
            if slot[_CREDIT] >= 0:
                continue
        slot[_HOLDER] = row + 1
        slot[_IS_FRESH] = False
        slot[_COST] = cost
        slot[_CREDIT] = max(slot[_CREDIT], cost)
    # A row that won may have lost its slot again to a later one, so the winners are found last.
    is_winner = np.zeros(len(rows), np.bool_)
    for position, row in enumerate(rows):
        is_winner[position] = slots[row % len(slots), _HOLDER] == row + 1
    return np.flatnonzero(is_winner)
