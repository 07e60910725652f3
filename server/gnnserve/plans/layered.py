"""The `layered` plan: keep each layer's output for every node, so that a stale row costs one hop
a layer, and not a whole neighbourhood."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import CPU, is_out_of_memory, numpy_dtype
from gnnserve.graph.blocks import BlockCache, split_by_cost
from gnnserve.graph.features import Structure
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.loader import CachedLoader
from gnnserve.graph.sampler import Reach, Sampler
from gnnserve.graph.store import NODE, Direction
from gnnserve.metrics import Tally
from gnnserve.model.shortcuts import Diverged
from gnnserve.model.stages import StagedModel
from gnnserve.plans.placement import Home
from gnnserve.plans.plan import BATCH_EDGES, Forward, Plan
from gnnserve.plans.state import LayerState
from gnnserve.plans.trial import Unsuitable
from gnnserve.progress import step
from gnnserve.sizes import GIB, MIB
from gnnserve.storage.state import SavedState

# Blocks share neighbours, so fewer and larger ones do less work. These bound a block's memory.
_MAX_HOST_BLOCK_BYTES = 2 * GIB
_MIN_BLOCK_BYTES = 16 * MIB


class LayeredPlan(Plan):
    name = "layered"
    divisible = True
    batch_edges = BATCH_EDGES
    state: LayerState  # from warm-up on

    def __init__(
        self,
        forward: Forward,
        staged: StagedModel,
        loader: CachedLoader,
        reach: Reach,
        saved: SavedState | None,
    ) -> None:
        super().__init__(
            forward, reach, f"each layer is kept for every node, and an answer depends on {reach}"
        )
        self._staged, self._loader, self._saved = staged, loader, saved
        self._graph = loader.sampler.graph
        self._num_nodes = self._graph.nodes[NODE].count
        self.block_edges = self._block_edges()

    @property
    def cache_bytes(self) -> int:
        return self._loader.nbytes

    def costs(self, rows: Indices) -> Array:
        # Rows are costed by their own edges. The edges that complete degrees are mostly shared.
        return self._loader.sampler.without_degrees.costs(NODE, rows) + 1

    def compute(self, rows: Indices, tally: Tally) -> Array:
        subgraph, order = self._loader.load(NODE, rows, self.forward.max_edges, tally)
        outputs = self._advance(self.forward.features.send(subgraph), self._staged.depth, tally)
        assert outputs is not None
        return outputs[order.argsort()]

    def mark_stale(self, changed: Indices) -> Indices:
        """Mark the kept rows that depend on some nodes, and return the rows whose answers do.

        A node has changed if its features have, or if it is an end of an edge that has.
        """
        assert self.reach
        back = {Direction.IN: Direction.OUT, Direction.OUT: Direction.IN}.get(
            self.reach.follows, Direction.BOTH
        )
        # Changed ends are the only nodes whose degrees change, so that spreads no further.
        spread = (
            Sampler(self._graph, Reach(self.reach.hops, back))
            .extract(NODE, np.unique(changed))
            .nodes[NODE]
        )
        for depth, fresh in self.state.fresh.items():
            fresh[spread.rows[: spread.ends[depth]]] = False
        return spread.rows

    def warm_up(self, answers: Array | None, tally: Tally) -> bool:
        if not self._restore(answers):
            self.state = LayerState(self._staged, self._new_tables(), self._num_nodes)
            try:
                self._compute_all(answers, tally)
            except Diverged:
                raise Unsuitable("the layers that the model calls depend on the data") from None
            if self._saved:
                kept = (table.cpu().numpy() for table in self.state.tables.values())
                self._saved.save(kept, answers)
        self._exercise(self._loader)
        return answers is not None

    def _advance(self, structure: Structure, depth: int, tally: Tally) -> Array | None:
        """Compute one depth for some targets, first refreshing whatever they read that is stale."""
        subgraph, forward = structure.subgraph, self.forward
        forward.footprint.require(subgraph.num_nodes, subgraph.num_edges, forward.memory_bytes)
        nodes = subgraph.nodes[NODE]
        read = nodes.rows[: nodes.ends[self._staged.trimmed.reach.hops]]  # without the stand-in
        for lower in range(depth - 1, 0, -1):  # refreshing a row refreshes the depths below it too
            if len(stale := read[~self.state.fresh[lower][read]]):
                for _ in self._in_blocks(np.unique(stale), lower, BlockCache(0), tally):
                    pass
        tally.lap("sample")
        batch = forward.features.gather(structure)
        tally.lap("gather")
        outputs = self.state.advance(batch, depth)
        answers = None if outputs is None else forward.to_host(outputs)
        tally.lap("forward")
        return answers

    def _in_blocks(
        self, rows: Indices, depth: int, blocks: BlockCache, tally: Tally
    ) -> Iterator[tuple[Indices, Array | None]]:
        """Compute one depth a block at a time. A block that runs out of memory is halved."""
        sampler, forward = self._loader.sampler, self.forward
        pending = split_by_cost(rows, self.costs(rows), self.block_edges)[::-1]
        while pending:
            block = pending.pop()
            try:
                structure = blocks.load(
                    block,
                    lambda it: forward.features.send(sampler.extract(NODE, it, forward.max_edges)),
                    tally,
                )
                yield block, self._advance(structure, depth, tally)
            except Exception as error:
                if not is_out_of_memory(error) or len(block) == 1:
                    raise
                blocks.discard(block)
                pending += np.array_split(block, 2)[::-1]

    def _compute_all(self, answers: Array | None, tally: Tally) -> None:
        rows, blocks = np.arange(self._num_nodes), BlockCache(self._loader.capacity_bytes)
        depths = range(1, self._staged.depth + (answers is not None))
        with step("Computing every layer", len(depths) * len(rows)) as advance:
            for depth in depths:
                for block, outputs in self._in_blocks(rows, depth, blocks, tally):
                    if answers is not None and outputs is not None:
                        answers[block] = outputs
                    advance(len(block))

    def _new_tables(self) -> list[Tensor]:
        placement = self.forward.placement
        tables = []
        for rows in (stage.rows for stage in self._staged.kept):
            shape = (self._num_nodes, *rows.shape)
            if placement.state.home is Home.DEVICE:
                tables.append(torch.zeros(shape, dtype=rows.dtype, device=placement.device))
            else:
                dtype = numpy_dtype(rows.dtype)
                tables.append(torch.from_numpy(placement.allocate(placement.state, shape, dtype)))
        return tables

    def _restore(self, answers: Array | None) -> bool:
        kept = self._saved.load(answers) if self._saved else None
        if kept is None:
            return False
        placement = self.forward.placement
        device, copy = placement.device_of(placement.state), placement.state.home is not Home.MAPPED
        tables = [torch.from_numpy(array).to(device, copy=copy) for array in kept]
        self.state = LayerState(self._staged, tables, self._num_nodes)
        for fresh in self.state.fresh.values():
            fresh[:] = True
        return True

    def _block_edges(self) -> float:
        """The most edges for which a block fits, even if each brings in a node of its own."""
        placement, footprint = self.forward.placement, self.forward.footprint
        limit: float = placement.batch_bytes
        if placement.device == CPU:
            limit = min(
                limit, _MAX_HOST_BLOCK_BYTES, max(placement.budget_bytes / 2, _MIN_BLOCK_BYTES)
            )
        with_every_node = (limit - footprint.of(self._num_nodes, 0)) / footprint.edge_bytes
        return math.floor(max(with_every_node, limit / footprint.of(1, 1), 1))
