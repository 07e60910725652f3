"""The `layered` plan: keep each layer's output for every node, so that a stale row costs one hop
a layer, and not a whole neighbourhood."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from gnnserve.device import CPU, is_out_of_memory
from gnnserve.errors import TooLargeError, Unsuitable
from gnnserve.graph.columns import Column
from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.store import StoreKey
from gnnserve.metrics import Timings
from gnnserve.model.layerwise import LayerwiseModel
from gnnserve.model.optimisations import Diverged, TrimmedModel
from gnnserve.plans.layer_state import LayerState
from gnnserve.plans.plan import BATCH_EDGES, Answers, Forward, LocalPlan
from gnnserve.progress import phase
from gnnserve.sampling.affected import affected_nodes
from gnnserve.sampling.batch import SentSubgraph, gather, send
from gnnserve.sampling.blocks import BlockCache, split_by_cost
from gnnserve.sampling.loader import CachedLoader
from gnnserve.sampling.sampler import ReceptiveField, Sampler
from gnnserve.sampling.subgraph import Targets
from gnnserve.sizes import GIB, MIB
from gnnserve.storage.saved_layers import SavedState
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
        layerwise: LayerwiseModel,
        loader: CachedLoader,
        receptive_field: ReceptiveField,
        saved: SavedState | None,
        unstaged: TrimmedModel | None,
    ) -> None:
        """`unstaged` is the model for whole neighbourhoods, if a small what-if should use it."""
        reason = f"each layer is kept for every node, and an answer depends on {receptive_field}"
        super().__init__(forward, loader, receptive_field, reason)
        self._layerwise, self._saved, self._unstaged = layerwise, saved, unstaged
        self.block_edges = self._block_edges()

    def costs(self, node_type: str, rows: Indices) -> Array:
        # Rows are costed by their own edges. The edges that complete degrees are mostly shared.
        return self._loader.sampler.degrees(node_type, rows) + 1

    def compute(self, targets: Targets, timings: Timings) -> Answers:
        if self._unmarked:
            if (answers := self._in_one_pass(targets, timings)) is not None:
                return answers
            self.state, self._unmarked = self.state.shadowed(), False
            self.mark_stale(self.graph.edits)
        loaded = self._loader.load(targets, self.forward.max_edges, timings)
        structure = send(loaded.subgraph, self.forward.features.device)
        return loaded.as_asked(self._advance(structure, self._layerwise.depth, timings))

    def mark_stale(self, edits: Sequence[Edit]) -> Targets:
        reached = affected_nodes(self.graph, self.receptive_field, edits)
        for (depth, name), fresh in self.state.fresh.items():
            fresh.put(reached[name].n_id[: reached[name].cum_sampled_nodes[depth]], False)
        return {name: block.n_id for name, block in reached.items()}

    def refresh(self, timings: Timings) -> bool:
        for (depth, name), fresh in sorted(self.state.fresh.items()):  # so no slice has to recurse
            flags = fresh.tensor.numpy()[: self.graph.nodes[name].count]
            if len(rows := self.first_slice(name, flags, False)):
                self._refresh(name, rows, depth, timings)
                return True
        return False

    def columns(self) -> list[tuple[StoreKey, Column]]:
        return [*super().columns(), *self.state.columns()]

    def assuming(self, draft: Overlay) -> Self:
        other = super().assuming(draft)
        other.state = self.state.shadowed()
        return other

    def briefly_assuming(self, draft: Overlay) -> Self:
        other = super().assuming(draft)
        other._unmarked = True
        return other

    def warm_up(self, answers: Answers, timings: Timings) -> bool:
        if not self._restore(answers):
            self.state = LayerState(self._layerwise, self._new_tables())
            try:
                self._compute_all(answers, timings)
            except Diverged:
                raise Unsuitable("the layers that the model calls depend on the data") from None
            if self._saved:
                kept = (
                    table.tensor[: self.graph.nodes[layer_output.rows.node_type].count]
                    .cpu()
                    .numpy()
                    for layer_output, table in self.state.tables.items()
                )
                self._saved.save(kept, answers)
        self._exercise()
        return True

    def _in_one_pass(self, targets: Targets, timings: Timings) -> Answers | None:
        """On a small neighbourhood, that is quicker than a pass for each layer."""
        if not self._unstaged:
            return None
        try:
            subgraph = Sampler(self.graph, self.receptive_field).extract(targets, _ONE_PASS_EDGES)
            timings.lap("sample")
            answers = variant(self.forward, trimmed=self._unstaged)(subgraph, timings)
        except TooLargeError:
            return None
        return {name: answers[name] for name in targets}

    def _advance(self, structure: SentSubgraph, depth: int, timings: Timings) -> Answers:
        """Compute one depth for some targets, first refreshing whatever they read that is stale."""
        subgraph, forward = structure.subgraph, self.forward
        forward.footprint.require(subgraph.num_nodes, subgraph.num_edges, forward.memory_bytes)
        for lower in range(depth - 1, 0, -1):  # refreshing a row refreshes the depths below it too
            for name in self._layerwise.types_at(lower):
                nodes = subgraph.nodes[name]
                read = nodes.n_id[
                    : nodes.cum_sampled_nodes[self._layerwise.trimmed.receptive_field.hops]
                ]  # no stand-in
                if len(stale := read[~self.state.fresh[lower, name].take(read).numpy()]):
                    self._refresh(name, relabel(NOTHING, stale, True)[1], lower, timings)
        timings.lap("sample")
        batch = gather(forward.features, structure)
        timings.lap("gather")
        answers = forward.to_host(self.state.advance(batch, depth))
        timings.lap("forward")
        return answers

    def _refresh(self, node_type: str, rows: Indices, depth: int, timings: Timings) -> None:
        for _ in self._in_blocks(node_type, rows, depth, BlockCache(0), timings):
            pass

    def _in_blocks(
        self, node_type: str, rows: Indices, depth: int, blocks: BlockCache, timings: Timings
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
                    lambda it: send(
                        sampler.extract(it, forward.max_edges), forward.features.device
                    ),
                    timings,
                )
                yield block, self._advance(structure, depth, timings)
            except Exception as error:
                if not is_out_of_memory(error) or len(block) == 1:
                    raise
                blocks.discard(node_type, block)
                pending += np.array_split(block, 2)[::-1]

    def _compute_all(self, answers: Answers, timings: Timings) -> None:
        blocks, last = BlockCache(self._loader.capacity_bytes), self._layerwise.depth
        passes = [
            (depth, name) for depth in range(1, last) for name in self._layerwise.types_at(depth)
        ]
        passes += [(last, name) for name in answers]
        counts = {name: nodes.count for name, nodes in self.graph.nodes.items()}
        with phase("Computing every layer", sum(counts[name] for _, name in passes)) as advance:
            for depth, name in passes:
                rows = np.arange(counts[name])
                for block, outputs in self._in_blocks(name, rows, depth, blocks, timings):
                    if depth == last:
                        answers[name][block] = outputs[name]
                    advance(len(block))

    def _new_tables(self) -> list[Column]:
        placement, nodes = self.forward.placement, self.graph.nodes
        return [
            placement.zeros(placement.state, (nodes[rows.node_type].count, *rows.shape), rows.dtype)
            for rows in (layer_output.rows for layer_output in self._layerwise.kept)
        ]

    def _restore(self, answers: Answers) -> bool:
        kept = self._saved.load(answers) if self._saved else None
        if kept is None:
            return False
        placement = self.forward.placement
        self.state = LayerState(self._layerwise, [placement.hold(placement.state, a) for a in kept])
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
