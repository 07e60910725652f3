"""This is the `layered` plan for a model that is not compiled.

It keeps each layer's output. To compute one depth, it runs the model itself on a one-hop subgraph,
with hooks that put the kept rows in place of the other layers.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from gnnserve.device import CPU, is_out_of_memory
from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.model.accuracy import Outputs
from gnnserve.model.layerwise import LayerOutput, LayerwiseModel
from gnnserve.plans.forward import Forward, HostOutputs
from gnnserve.plans.layer_state import Kept, LayerState
from gnnserve.plans.layered_plan import LayeredPlan
from gnnserve.plans.plan import Grounds
from gnnserve.sampling.batch import Batch, gather
from gnnserve.sampling.blocks import split_by_cost
from gnnserve.sampling.sampler import Sampler
from gnnserve.sampling.subgraph import Targets
from gnnserve.sizes import GIB, MIB
from gnnserve.storage.saved_layers import SavedLayers

# A neighbour that several blocks share is processed once for each of them, so fewer and larger
# blocks do less work. These limits bound the memory of one block.
_MAX_HOST_BLOCK_BYTES = 2 * GIB
_MIN_BLOCK_BYTES = 16 * MIB
# On a very large graph, the rows of a block share few neighbours, so large blocks gain little.
# Blocks are then limited to this size, at which the allocator can reuse their memory. That is twice
# as fast as getting new pages from the operating system for each block.
_REUSED_BLOCK_BYTES = 64 * MIB


class _Depth(NamedTuple):
    """A `_Depth` is the stage that holds the layer outputs of one depth and one node type."""

    depth: int
    node_type: str


def kept_outputs(layerwise: LayerwiseModel) -> list[Kept]:
    """List the layer outputs that the plan keeps, lowest depth first."""
    return [
        Kept(
            output,
            _Depth(output.depth, output.rows.node_type),
            output.rows.shape,
            output.rows.dtype,
        )
        for output in sorted(layerwise.kept, key=lambda output: output.depth)
    ]


def advance(layerwise: LayerwiseModel, state: LayerState, batch: Batch, depth: int) -> Outputs:
    """Compute the layer outputs at `depth` for a batch's targets, and store them in `state`.

    At the last depth, this returns the model's outputs for the targets.

    The lower depths must be fresh for all of the batch's nodes.
    """
    blocks = batch.subgraph.nodes

    def read(layer_output: LayerOutput) -> Tensor:
        node_type = layer_output.rows.node_type
        index = batch.rows[node_type]
        if layer_output.depth < depth:
            return state.values[layer_output].take(blocks[node_type].n_id, index)
        # The model's code calls this layer before it has called all the layers at `depth`. This
        # layer's own depth is `depth` or more, so the layers at `depth` cannot depend on its
        # output. Zeros can therefore stand in for that output.
        dtype = next(iter(state.values.values())).tensor.dtype
        shape = (len(index), *layer_output.rows.shape)
        return torch.zeros(shape, dtype=dtype, device=index.device)

    results, outputs = layerwise.run(batch, depth, read)
    for layer_output, values in results.items():
        node_type = layer_output.rows.node_type
        targets = blocks[node_type].targets
        state.values[layer_output].put(targets, values, batch.rows[node_type][: len(targets)])
    for node_type in layerwise.types_at(depth):
        state.fresh[_Depth(depth, node_type)].put(blocks[node_type].targets, True)
    return outputs


class HookedLayeredPlan(LayeredPlan):
    def __init__(
        self,
        forward: Forward,
        layerwise: LayerwiseModel,
        sampler: Sampler,
        grounds: Grounds,
        saved: SavedLayers | None,
    ) -> None:
        super().__init__(forward, sampler, grounds, kept_outputs(layerwise), saved)
        self._layerwise = layerwise
        self.block_edges = _block_edges(forward, sampler.graph.num_nodes)

    def compute(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        outputs = self._advance(view, targets, self._layerwise.depth, timings)
        return {name: outputs[name] for name in targets}

    def _output_stage(self, node_type: str) -> _Depth:
        return _Depth(self._layerwise.depth, node_type)

    def _blocks(self, view: GraphView, stage: _Depth, rows: Indices) -> Iterable[Indices]:
        costs = self.costs(view.structure, stage.node_type, rows)
        return split_by_cost(rows, costs, self.block_edges)

    def _compute_block(
        self, view: GraphView, stage: _Depth, timings: Timings, rows: Indices
    ) -> Array | None:
        depth, node_type = stage
        return self._advance(view, {node_type: rows}, depth, timings).get(node_type)

    def _advance(
        self, view: GraphView, targets: Targets, depth: int, timings: Timings
    ) -> HostOutputs:
        """Compute one depth for some targets, after any stale rows that they need from below."""
        forward = self.forward
        subgraph = self._sampler(view.structure).extract(targets, forward.max_edges)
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
                self._make_fresh(view, _Depth(lower, name), rows, timings)
        timings.lap("sample")
        batch = gather(self.forward.inputs.features_of(view), subgraph)
        timings.lap("gather")
        outputs = forward.to_host(advance(self._layerwise, self._state_of(view), batch, depth))
        timings.lap("forward")
        return outputs

    def _make_fresh(self, view: GraphView, stage: _Depth, rows: Indices, timings: Timings) -> None:
        stale = rows[~self._is_fresh(view, stage, rows)]
        if not len(stale):
            return
        _, distinct = relabel(NOTHING, stale, True)
        for _, outcome in self._in_blocks(view, stage, distinct, timings, is_out_of_memory):
            if isinstance(outcome, Exception):
                raise outcome

    def _state_of(self, view: GraphView) -> LayerState:
        """Return the state to write to. A frozen view and a what-if each have their own."""
        if view.is_current:
            return self.state
        if self.state not in view.scratch:
            view.scratch[self.state] = self.state.scratch_for(view.structure)
        return cast(LayerState, view.scratch[self.state])

    def _is_fresh(self, view: GraphView, stage: _Depth, rows: Indices) -> Array:
        # Nodes that a what-if adds have no flags in the shared state, so clipping reads another
        # row's flag for them. That does no harm, because `differs` then marks them as stale.
        is_fresh: Array = self.state.fresh[stage].array.take(rows, mode="clip")
        if not view.is_current:
            is_fresh &= ~self.differs(view, stage.node_type, rows, stage.depth)
            is_fresh |= self._state_of(view).fresh[stage].array[rows]
        return is_fresh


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
