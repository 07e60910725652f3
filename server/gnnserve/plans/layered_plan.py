"""The `layered` plan keeps each layer's output for every node.

Recomputing a stale output then needs only a node's direct neighbours at each layer, and not its
whole multi-hop neighbourhood. A layer's *depth* is the number of hops that its output depends on.
For example, the second layer of a GCN has depth 2. The last depth gives the model's outputs, which
go to the output cache and are not kept here.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from gnnserve.device import CPU, is_out_of_memory
from gnnserve.errors import TooLargeError, summary
from gnnserve.graph.columns import Column
from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.overlay import AnyGraph, Edit
from gnnserve.graph.store import StoreKey
from gnnserve.graph.view import GraphView
from gnnserve.halving import is_any_error, run_in_halves
from gnnserve.metrics import Timings
from gnnserve.model.divergence import Diverged
from gnnserve.model.layerwise import LayerwiseModel
from gnnserve.model.optimisations import TrimmedModel
from gnnserve.plans.forward import Forward, HostOutputs
from gnnserve.plans.layer_state import LayerState
from gnnserve.plans.plan import BATCH_EDGES, Grounds, LocalPlan, may_have_bad_rows
from gnnserve.progress import phase
from gnnserve.sampling.affected import Affected
from gnnserve.sampling.batch import SentSubgraph, gather, send
from gnnserve.sampling.blocks import BlockCache, split_by_cost
from gnnserve.sampling.loader import CachedLoader
from gnnserve.sampling.sampler import ReceptiveField, Sampler
from gnnserve.sampling.subgraph import Targets
from gnnserve.sizes import GIB, MIB
from gnnserve.storage.saved_layers import SavedLayers

log = logging.getLogger("gnnserve")

# A *block* is the rows that one pass computes. A neighbour that several blocks share is processed
# once for each of them, so fewer and larger blocks do less work. These limits bound the memory of
# one block.
_MAX_HOST_BLOCK_BYTES = 2 * GIB
_MIN_BLOCK_BYTES = 16 * MIB
# On a very large graph, the rows of a block share few neighbours, so large blocks gain little.
# Blocks are then limited to this size, at which the allocator can reuse their memory. That is twice
# as fast as getting new pages from the operating system for each block.
_REUSED_BLOCK_BYTES = 64 * MIB

# A what-if with up to this many edges in its targets' receptive field may be computed by running
# all the layers in one pass, and not one layer at a time.
_ONE_PASS_EDGES = 2048

# When the model fails on a block of rows, warm-up splits the block to find the rows at fault. It
# stops splitting once it has found this many such rows. After that, all the rows of a failing block
# are left stale.
_MAX_BAD_ROWS = 64


class LayeredPlan(LocalPlan):
    name = "layered"
    eager = True
    batch_edges = BATCH_EDGES
    state: LayerState  # Warm-up makes this state, which belongs to the current view.

    def __init__(
        self,
        forward: Forward,
        layerwise: LayerwiseModel,
        loader: CachedLoader,
        receptive_field: ReceptiveField,
        grounds: Grounds,
        saved: SavedLayers | None,
        all_layers: TrimmedModel | None,
    ) -> None:
        """Make the plan. `all_layers`, if given, computes a small what-if in a single pass."""
        super().__init__(forward, loader, receptive_field, grounds)
        self._layerwise = layerwise
        self._saved = saved
        self._one_pass = replace(forward, trimmed=all_layers) if all_layers else None
        # The model has failed on these rows, which are listed by depth and node type. Background
        # refresh skips each of them until an edit affects it again.
        self._failed_rows: dict[tuple[int, str], Indices] = {}
        self.block_edges = _block_edges(forward, loader.base_sampler.graph.num_nodes)

    def costs(self, graph: AnyGraph, node_type: str, rows: Indices) -> Array:
        # A row's cost counts only its own edges. For a model that reads degrees, such as GCN, a
        # subgraph also holds the edges of the row's neighbours. Those are not counted, because they
        # are mostly shared between the rows of a batch.
        return self._sampler(graph).degrees(node_type, rows) + 1

    def compute(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        if not self.knows_differences_of(view):
            outputs = self._in_one_pass(view, targets, timings)
            if outputs is not None:
                return outputs
        loaded = self._loader.load(view, targets, self.forward.max_edges, timings)
        sent = send(loaded.subgraph, self.forward.device)
        return loaded.as_asked(self._advance(view, sent, self._layerwise.depth, timings))

    def on_edits(self, view: GraphView, edits: Sequence[Edit], affected: Affected) -> None:
        super().on_edits(view, edits, affected)
        for (depth, name), fresh in self.state.fresh.items():
            block = affected[name]
            rows = block.n_id[: block.cum_sampled_nodes[depth]]
            fresh.put(rows, False)
            if (depth, name) in self._failed_rows:
                self._failed_rows[depth, name] = np.setdiff1d(self._failed_rows[depth, name], rows)

    def on_rebase(self, view: GraphView) -> None:
        super().on_rebase(view)
        self._failed_rows.clear()

    def columns(self) -> list[tuple[StoreKey, Column]]:
        return [*self.state.columns()]

    def refresh(self, view: GraphView, timings: Timings) -> bool:
        # Each depth is computed from the depths below it. Refreshing the lowest depth first means
        # that a slice finds its inputs fresh, and so stays short.
        for (depth, name), fresh in sorted(self.state.fresh.items()):
            is_done = fresh.array[: view.structure.nodes[name].count]
            failed = self._failed_rows.get((depth, name), NOTHING)
            if len(failed):
                is_done = is_done.copy()
                is_done[failed] = True
            rows = self.first_slice(view, name, is_done, False)
            if not len(rows):
                continue
            for block, outcome in self._in_blocks(view, name, rows, depth, timings, is_any_error):
                if isinstance(outcome, Exception):
                    self._failed_rows[depth, name] = np.append(failed, block)
                    raise outcome
            return True
        return False

    def warm_up(self, view: GraphView, outputs: HostOutputs, timings: Timings) -> Targets:
        unfilled: Targets = {}
        if not self._restore(outputs):
            self.state = LayerState(self._layerwise, self._new_columns(view.structure))
            unfilled = self._compute_every_node(view, outputs, timings)
            if not unfilled and self._is_state_fresh(view.structure):
                self._save(view.structure, outputs)
        self._exercise(view)
        return unfilled

    def _in_one_pass(
        self, view: GraphView, targets: Targets, timings: Timings
    ) -> HostOutputs | None:
        """Run all layers at once, or return None if the targets' neighbourhood is not small.

        For a small what-if, that is quicker than finding its stale rows and running each layer.
        """
        if not self._one_pass:
            return None
        try:
            sampler = Sampler(view.structure, self.receptive_field)
            subgraph = sampler.extract(targets, _ONE_PASS_EDGES)
            timings.lap("sample")
            outputs = self._one_pass.run(view.features, subgraph, timings)
        except TooLargeError:
            return None
        return {name: outputs[name] for name in targets}

    def _advance(
        self, view: GraphView, sent: SentSubgraph, depth: int, timings: Timings
    ) -> HostOutputs:
        """Compute one depth for a subgraph's targets.

        Any stale rows that the targets need from the lower depths are computed first.
        """
        subgraph = sent.subgraph
        forward = self.forward
        forward.footprint.require(subgraph.num_nodes, subgraph.num_edges, forward.memory_bytes)
        # A node's level is its distance in hops from the targets. Beyond `last_level`, there is
        # only a stand-in node, which exists to give the other nodes their true degrees. Its values
        # do not matter, so it need not be fresh.
        last_level = self._layerwise.trimmed.receptive_field.hops
        # The highest depth goes first. Computing a row there also computes the stale rows that it
        # reads from lower depths, which leaves less for the later turns of this loop.
        for lower in range(depth - 1, 0, -1):
            for name in self._layerwise.types_at(lower):
                block = subgraph.nodes[name]
                rows = block.n_id[: block.cum_sampled_nodes[last_level]]
                stale = rows[~self._is_fresh(view, name, rows, lower)]
                if len(stale):
                    _, distinct = relabel(NOTHING, stale, True)
                    self._compute_rows(view, name, distinct, lower, timings)
        timings.lap("sample")
        batch = gather(view.features, sent)
        timings.lap("gather")
        outputs = forward.to_host(self._state_of(view).advance(batch, depth))
        timings.lap("forward")
        return outputs

    def _state_of(self, view: GraphView) -> LayerState:
        """Return the state to write to. A frozen view and a what-if each have their own."""
        if view.is_current:
            return self.state
        if self.state not in view.scratch:
            view.scratch[self.state] = self.state.scratch_for(view.structure)
        return cast(LayerState, view.scratch[self.state])

    def _is_fresh(self, view: GraphView, node_type: str, rows: Indices, depth: int) -> Array:
        # Nodes that a what-if adds have no flags in the shared state, so clipping reads another
        # row's flag for them. That does no harm, because `differs` then marks them as stale.
        is_fresh: Array = self.state.fresh[depth, node_type].array.take(rows, mode="clip")
        if not view.is_current:
            is_fresh &= ~self.differs(view, node_type, rows, depth)
            is_fresh |= self._state_of(view).fresh[depth, node_type].array[rows]
        return is_fresh

    def _compute_rows(
        self, view: GraphView, node_type: str, rows: Indices, depth: int, timings: Timings
    ) -> None:
        for _, outcome in self._in_blocks(view, node_type, rows, depth, timings, is_out_of_memory):
            if isinstance(outcome, Exception):
                raise outcome

    def _in_blocks(
        self,
        view: GraphView,
        node_type: str,
        rows: Indices,
        depth: int,
        timings: Timings,
        is_retried: Callable[[Exception], bool],
        cache: BlockCache | None = None,
    ) -> Iterator[tuple[Indices, HostOutputs | Exception]]:
        """Compute one depth a block of rows at a time, and halve a block that fails."""
        sampler = self._sampler(view.structure)
        blocks = cache or BlockCache(0)

        def extract(targets: Targets) -> SentSubgraph:
            return send(sampler.extract(targets, self.forward.max_edges), self.forward.device)

        def compute(block: Indices) -> HostOutputs:
            try:
                sent = blocks.load(node_type, block, extract, timings)
                return self._advance(view, sent, depth, timings)
            except Exception:
                blocks.discard(node_type, block)
                raise

        costs = self.costs(view.structure, node_type, rows)
        for block in split_by_cost(rows, costs, self.block_edges):
            yield from run_in_halves(compute, block, self.forward.device, is_retried=is_retried)

    def _compute_every_node(
        self, view: GraphView, outputs: HostOutputs, timings: Timings
    ) -> Targets:
        """Compute each depth for every node. Return the rows whose outputs failed."""
        last = self._layerwise.depth
        passes = [(d, name) for d in range(1, last) for name in self._layerwise.types_at(d)]
        passes += [(last, name) for name in outputs]
        counts = {name: nodes.count for name, nodes in view.structure.nodes.items()}
        cache = BlockCache(self._loader.capacity_bytes)
        unfilled: Targets = {}
        num_failures = 0

        def is_bad_row(error: Exception) -> bool:
            return may_have_bad_rows(view) and not isinstance(error, Diverged)

        def is_retried(error: Exception) -> bool:
            return is_out_of_memory(error) or (is_bad_row(error) and num_failures < _MAX_BAD_ROWS)

        with phase("Computing every layer", sum(counts[name] for _, name in passes)) as advance:
            for depth, name in passes:
                rows = np.arange(counts[name])
                blocks = self._in_blocks(view, name, rows, depth, timings, is_retried, cache)
                for block, outcome in blocks:
                    advance(len(block))
                    if not isinstance(outcome, Exception):
                        if depth == last:
                            outputs[name][block] = outcome[name]
                        continue
                    if not is_bad_row(outcome):
                        raise outcome
                    if not num_failures:
                        log.warning("Warm-up leaves rows stale that fail: %s", summary(outcome))
                    num_failures += 1
                    if depth == last:
                        unfilled[name] = np.append(unfilled.get(name, NOTHING), block)
        return unfilled

    def _is_state_fresh(self, graph: AnyGraph) -> bool:
        flags = self.state.fresh.items()
        return all(fresh.array[: graph.nodes[name].count].all() for (_, name), fresh in flags)

    def _new_columns(self, graph: AnyGraph) -> list[Column]:
        placement = self.forward.placement
        columns = []
        for layer_output in self._layerwise.kept:
            rows = layer_output.rows
            shape = (graph.nodes[rows.node_type].count, *rows.shape)
            columns.append(placement.zeros(placement.state, shape, rows.dtype))
        return columns

    def _save(self, graph: AnyGraph, outputs: HostOutputs) -> None:
        if self._saved:
            arrays = (
                column.tensor[: graph.nodes[layer_output.rows.node_type].count].cpu().numpy()
                for layer_output, column in self.state.values.items()
            )
            self._saved.save(arrays, outputs)

    def _restore(self, outputs: HostOutputs) -> bool:
        """Load the state and `outputs` from the state folder. Return False if it has none."""
        arrays = self._saved.load(outputs) if self._saved else None
        if arrays is None:
            return False
        placement = self.forward.placement
        columns = [placement.hold(placement.state, array) for array in arrays]
        self.state = LayerState(self._layerwise, columns)
        for fresh in self.state.fresh.values():
            fresh.array[:] = True
        return True


def _block_edges(forward: Forward, num_nodes: int) -> float:
    """Return the most edges that one block of rows may have, so that its pass fits in memory.

    This assumes the worst case, in which each edge brings another node into the block's subgraph,
    until the subgraph has every node of the graph.
    """
    footprint = forward.footprint
    limit: float = forward.memory_bytes
    if forward.device == CPU:
        half_the_budget = max(forward.placement.budget_bytes / 2, _MIN_BLOCK_BYTES)
        limit = min(limit, _MAX_HOST_BLOCK_BYTES, half_the_budget)
    bytes_with_a_node = footprint.of(1, 1)
    edges_beside_every_node = (limit - footprint.of(num_nodes, 0)) / footprint.edge_bytes
    if edges_beside_every_node < limit / bytes_with_a_node and forward.device == CPU:
        edges_beside_every_node = 0
        limit = min(limit, _REUSED_BLOCK_BYTES)
    return math.floor(max(edges_beside_every_node, limit / bytes_with_a_node, 1))
