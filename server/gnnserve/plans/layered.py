"""The `layered` plan: keep each layer's output for every node, so that a stale row costs one hop
a layer, and not a whole neighbourhood."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from gnnserve.device import CPU, is_out_of_memory
from gnnserve.errors import TooLargeError
from gnnserve.graph.blocks import BlockCache, split_by_cost
from gnnserve.graph.columns import Column
from gnnserve.graph.features import Structure
from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.loader import CachedLoader
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.sampler import Reach, Sampler
from gnnserve.graph.spread import spread
from gnnserve.graph.store import Of
from gnnserve.graph.subgraph import Targets
from gnnserve.metrics import Tally
from gnnserve.model.shortcuts import Diverged, TrimmedModel
from gnnserve.model.stages import StagedModel
from gnnserve.plans.plan import BATCH_EDGES, Answers, Forward, LocalPlan
from gnnserve.plans.state import LayerState
from gnnserve.plans.trial import Unsuitable
from gnnserve.progress import phase
from gnnserve.sizes import GIB, MIB
from gnnserve.storage.state import SavedState
from gnnserve.variants import variant

# Blocks share neighbours, so fewer and larger ones do less work. These bound a block's memory.
_MAX_HOST_BLOCK_BYTES = 2 * GIB
_MIN_BLOCK_BYTES = 16 * MIB
# On a graph too large for much sharing, a block whose tensors the allocator can reuse is twice as
# fast as one that has to fault in new pages.
_REUSED_BLOCK_BYTES = 64 * MIB

_ONE_PASS_EDGES = 2048


class LayeredPlan(LocalPlan):
    name = "layered"
    eager = True
    batch_edges = BATCH_EDGES
    state: LayerState  # from warm-up on
    _unmarked = False  # for a what-if that may not need the state: it has not been shadowed yet

    def __init__(
        self,
        forward: Forward,
        staged: StagedModel,
        loader: CachedLoader,
        reach: Reach,
        saved: SavedState | None,
        unstaged: TrimmedModel | None,
    ) -> None:
        """`unstaged` is the model for whole neighbourhoods, if a small what-if should use it."""
        reason = f"each layer is kept for every node, and an answer depends on {reach}"
        super().__init__(forward, loader, reach, reason)
        self._staged, self._saved, self._unstaged = staged, saved, unstaged
        self.block_edges = self._block_edges()

    def costs(self, node_type: str, rows: Indices) -> Array:
        # Rows are costed by their own edges. The edges that complete degrees are mostly shared.
        return self._loader.sampler.degrees(node_type, rows) + 1

    def compute(self, targets: Targets, tally: Tally) -> Answers:
        if self._unmarked:
            if (answers := self._in_one_pass(targets, tally)) is not None:
                return answers
            self.state, self._unmarked = self.state.shadowed(), False
            self.mark_stale(self.graph.edits)
        loaded = self._loader.load(targets, self.forward.max_edges, tally)
        structure = self.forward.features.send(loaded.subgraph)
        return loaded.as_asked(self._advance(structure, self._staged.depth, tally))

    def mark_stale(self, edits: Sequence[Edit]) -> Targets:
        reached = spread(self.graph, self.reach, edits)
        for (depth, name), fresh in self.state.fresh.items():
            fresh.put(reached[name].rows[: reached[name].ends[depth]], False)
        return {name: block.rows for name, block in reached.items()}

    def refresh(self, tally: Tally) -> bool:
        for (depth, name), fresh in sorted(self.state.fresh.items()):  # so no slice has to recurse
            flags = fresh.tensor.numpy()[: self.graph.nodes[name].count]
            if len(rows := self.first_slice(name, flags, False)):
                self._refresh(name, rows, depth, tally)
                return True
        return False

    def columns(self) -> list[tuple[Of, Column]]:
        return [*super().columns(), *self.state.columns()]

    def assuming(self, draft: Overlay) -> Self:
        other = super().assuming(draft)
        other.state = self.state.shadowed()
        return other

    def briefly_assuming(self, draft: Overlay) -> Self:
        other = super().assuming(draft)
        other._unmarked = True
        return other

    def warm_up(self, answers: Answers, tally: Tally) -> bool:
        if not self._restore(answers):
            self.state = LayerState(self._staged, self._new_tables())
            try:
                self._compute_all(answers, tally)
            except Diverged:
                raise Unsuitable("the layers that the model calls depend on the data") from None
            if self._saved:
                kept = (
                    table.tensor[: self.graph.nodes[stage.rows.node_type].count].cpu().numpy()
                    for stage, table in self.state.tables.items()
                )
                self._saved.save(kept, answers)
        self._exercise()
        return True

    def _in_one_pass(self, targets: Targets, tally: Tally) -> Answers | None:
        """On a small neighbourhood, that is quicker than a pass for each layer."""
        if not self._unstaged:
            return None
        try:
            subgraph = Sampler(self.graph, self.reach).extract(targets, _ONE_PASS_EDGES)
            tally.lap("sample")
            answers = variant(self.forward, trimmed=self._unstaged)(subgraph, tally)
        except TooLargeError:
            return None
        return {name: answers[name] for name in targets}

    def _advance(self, structure: Structure, depth: int, tally: Tally) -> Answers:
        """Compute one depth for some targets, first refreshing whatever they read that is stale."""
        subgraph, forward = structure.subgraph, self.forward
        forward.footprint.require(subgraph.num_nodes, subgraph.num_edges, forward.memory_bytes)
        for lower in range(depth - 1, 0, -1):  # refreshing a row refreshes the depths below it too
            for name in self._staged.types_at(lower):
                nodes = subgraph.nodes[name]
                read = nodes.rows[: nodes.ends[self._staged.trimmed.reach.hops]]  # no stand-in
                if len(stale := read[~self.state.fresh[lower, name].take(read).numpy()]):
                    self._refresh(name, relabel(NOTHING, stale, True)[1], lower, tally)
        tally.lap("sample")
        batch = forward.features.gather(structure)
        tally.lap("gather")
        answers = forward.to_host(self.state.advance(batch, depth))
        tally.lap("forward")
        return answers

    def _refresh(self, node_type: str, rows: Indices, depth: int, tally: Tally) -> None:
        for _ in self._in_blocks(node_type, rows, depth, BlockCache(0), tally):
            pass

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
        counts = {name: nodes.count for name, nodes in self.graph.nodes.items()}
        with phase("Computing every layer", sum(counts[name] for _, name in passes)) as advance:
            for depth, name in passes:
                rows = np.arange(counts[name])
                for block, outputs in self._in_blocks(name, rows, depth, blocks, tally):
                    if depth == last:
                        answers[name][block] = outputs[name]
                    advance(len(block))

    def _new_tables(self) -> list[Column]:
        placement, nodes = self.forward.placement, self.graph.nodes
        return [
            placement.zeros(placement.state, (nodes[rows.node_type].count, *rows.shape), rows.dtype)
            for rows in (stage.rows for stage in self._staged.kept)
        ]

    def _restore(self, answers: Answers) -> bool:
        kept = self._saved.load(answers) if self._saved else None
        if kept is None:
            return False
        placement = self.forward.placement
        self.state = LayerState(self._staged, [placement.hold(placement.state, a) for a in kept])
        for fresh in self.state.fresh.values():
            fresh.tensor[:] = True
        return True

    def _block_edges(self) -> float:
        """The most edges for which a block fits, even if each brings in a node of its own."""
        placement, footprint = self.forward.placement, self.forward.footprint
        limit: float = placement.batch_bytes
        if placement.device == CPU:
            limit = min(
                limit, _MAX_HOST_BLOCK_BYTES, max(placement.budget_bytes / 2, _MIN_BLOCK_BYTES)
            )
        with_every_node = (limit - footprint.of(self.graph.num_nodes, 0)) / footprint.edge_bytes
        if with_every_node < limit / footprint.of(1, 1) and placement.device == CPU:
            with_every_node, limit = 0, min(limit, _REUSED_BLOCK_BYTES)
        return math.floor(max(with_every_node, limit / footprint.of(1, 1), 1))
