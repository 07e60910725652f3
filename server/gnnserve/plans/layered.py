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
from gnnserve.graph.store import Direction
from gnnserve.graph.subgraph import Targets
from gnnserve.metrics import Tally
from gnnserve.model.shortcuts import Diverged
from gnnserve.model.stages import StagedModel
from gnnserve.plans.placement import Home
from gnnserve.plans.plan import BATCH_EDGES, Answers, Forward, Plan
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
        self.block_edges = self._block_edges()

    @property
    def cache_bytes(self) -> int:
        return self._loader.nbytes

    def costs(self, node_type: str, rows: Indices) -> Array:
        # Rows are costed by their own edges. The edges that complete degrees are mostly shared.
        return self._loader.sampler.without_degrees.costs(node_type, rows) + 1

    def compute(self, targets: Targets, tally: Tally) -> Answers:
        loaded = self._loader.load(targets, self.forward.max_edges, tally)
        structure = self.forward.features.send(loaded.subgraph)
        return loaded.as_asked(self._advance(structure, self._staged.depth, tally))

    def mark_stale(self, changed: Targets) -> Targets:
        """Mark the kept rows that depend on some nodes, and return the rows whose answers do.

        A node has changed if its features have, or if it is an end of an edge that has.
        """
        assert self.reach
        back = {Direction.IN: Direction.OUT, Direction.OUT: Direction.IN}.get(
            self.reach.follows, Direction.BOTH
        )
        # Changed ends are the only nodes whose degrees change, so that spreads no further.
        spread = Sampler(self._graph, Reach(self.reach.hops, back)).extract(changed).nodes
        for (depth, name), fresh in self.state.fresh.items():
            fresh[spread[name].rows[: spread[name].ends[depth]]] = False
        return {name: block.rows for name, block in spread.items()}

    def warm_up(self, answers: Answers, tally: Tally) -> bool:
        if not self._restore(answers):
            self.state = LayerState(self._staged, self._new_tables())
            try:
                self._compute_all(answers, tally)
            except Diverged:
                raise Unsuitable("the layers that the model calls depend on the data") from None
            if self._saved:
                kept = (table.cpu().numpy() for table in self.state.tables.values())
                self._saved.save(kept, answers)
        self._exercise(self._loader)
        return True

    def _advance(self, structure: Structure, depth: int, tally: Tally) -> Answers:
        """Compute one depth for some targets, first refreshing whatever they read that is stale."""
        subgraph, forward = structure.subgraph, self.forward
        forward.footprint.require(subgraph.num_nodes, subgraph.num_edges, forward.memory_bytes)
        for lower in range(depth - 1, 0, -1):  # refreshing a row refreshes the depths below it too
            for name in self._staged.types_at(lower):
                nodes = subgraph.nodes[name]
                read = nodes.rows[: nodes.ends[self._staged.trimmed.reach.hops]]  # no stand-in
                if len(stale := read[~self.state.fresh[lower, name][read]]):
                    for _ in self._in_blocks(name, np.unique(stale), lower, BlockCache(0), tally):
                        pass
        tally.lap("sample")
        batch = forward.features.gather(structure)
        tally.lap("gather")
        answers = forward.to_host(self.state.advance(batch, depth))
        tally.lap("forward")
        return answers

    def _in_blocks(
        self, node_type: str, rows: Indices, depth: int, blocks: BlockCache, tally: Tally
    ) -> Iterator[tuple[Indices, Answers]]:
        """Compute one depth a block at a time. A block that runs out of memory is halved."""
        sampler, forward = self._loader.sampler, self.forward
        pending = split_by_cost(rows, self.costs(node_type, rows), self.block_edges)[::-1]
        while pending:
            block = pending.pop()
            try:
                structure = blocks.load(
                    node_type,
                    block,
                    lambda it: forward.features.send(sampler.extract(it, forward.max_edges)),
                    tally,
                )
                yield block, self._advance(structure, depth, tally)
            except Exception as error:
                if not is_out_of_memory(error) or len(block) == 1:
                    raise
                blocks.discard(node_type, block)
                pending += np.array_split(block, 2)[::-1]

    def _compute_all(self, answers: Answers, tally: Tally) -> None:
        blocks, last = BlockCache(self._loader.capacity_bytes), self._staged.depth
        passes = [
            (depth, name) for depth in range(1, last) for name in self._staged.types_at(depth)
        ]
        passes += [(last, name) for name in answers]
        counts = {name: nodes.count for name, nodes in self._graph.nodes.items()}
        with step("Computing every layer", sum(counts[name] for _, name in passes)) as advance:
            for depth, name in passes:
                rows = np.arange(counts[name])
                for block, outputs in self._in_blocks(name, rows, depth, blocks, tally):
                    if depth == last:
                        answers[name][block] = outputs[name]
                    advance(len(block))

    def _new_tables(self) -> list[Tensor]:
        placement = self.forward.placement
        tables = []
        for rows in (stage.rows for stage in self._staged.kept):
            shape = (self._graph.nodes[rows.node_type].count, *rows.shape)
            if placement.state.home is Home.DEVICE:
                tables.append(torch.zeros(shape, dtype=rows.dtype, device=placement.device))
            else:
                dtype = numpy_dtype(rows.dtype)
                tables.append(torch.from_numpy(placement.allocate(placement.state, shape, dtype)))
        return tables

    def _restore(self, answers: Answers) -> bool:
        kept = self._saved.load(answers) if self._saved else None
        if kept is None:
            return False
        placement = self.forward.placement
        device, copy = placement.device_of(placement.state), placement.state.home is not Home.MAPPED
        tables = [torch.from_numpy(array).to(device, copy=copy) for array in kept]
        self.state = LayerState(self._staged, tables)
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
        with_every_node = (limit - footprint.of(self._graph.num_nodes, 0)) / footprint.edge_bytes
        return math.floor(max(with_every_node, limit / footprint.of(1, 1), 1))
