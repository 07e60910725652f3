"""The `layered` plan keeps what each layer has computed, for every node.

Recomputing a stale output then needs only a node's direct neighbours at each layer, and not its
whole multi-hop neighbourhood. The work is cut into *stages*. A stage's *depth* is the number of
hops that its values depend on. For example, the second layer of a GCN has depth 2. The last stage
gives the model's outputs, which go to the output cache and are not kept here.

This module keeps the state up to date. Its two subclasses compute the stages.
"""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gnnserve.device import is_out_of_memory
from gnnserve.errors import summary
from gnnserve.graph.columns import Column
from gnnserve.graph.kernels import NOTHING, Array, Indices
from gnnserve.graph.overlay import AnyGraph, Edit
from gnnserve.graph.store import StoreKey
from gnnserve.graph.view import GraphView
from gnnserve.halving import is_any_error, run_in_halves
from gnnserve.metrics import Timings
from gnnserve.model.divergence import Diverged
from gnnserve.plans.forward import Forward, HostOutputs
from gnnserve.plans.layer_state import AnyStage, Kept, LayerState
from gnnserve.plans.plan import BATCH_EDGES, Grounds, LocalPlan, may_have_bad_rows
from gnnserve.progress import phase
from gnnserve.sampling.affected import Affected
from gnnserve.sampling.sampler import Sampler
from gnnserve.sampling.subgraph import Targets
from gnnserve.storage.saved_layers import SavedLayers

log = logging.getLogger("gnnserve")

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
        sampler: Sampler,
        grounds: Grounds,
        kept: Sequence[Kept],
        saved: SavedLayers | None,
    ) -> None:
        """`sampler` has the model's receptive field. `kept` lists the earliest stages first."""
        field = sampler.receptive_field
        one_hop = Sampler(sampler.graph, replace(field, hops=min(field.hops, 1)))
        super().__init__(forward, one_hop, field, grounds)
        self._kept = kept
        self._saved = saved
        # The model has failed on these rows of each stage. Background refresh skips each of them
        # until an edit affects it again.
        self._failed_rows: dict[AnyStage, Indices] = {}

    @abstractmethod
    def _output_stage(self, node_type: str) -> AnyStage:
        """Return the stage that gives the model's outputs for a node type."""

    @abstractmethod
    def _blocks(self, view: GraphView, stage: Any, rows: Indices) -> Iterable[Indices]:
        """Cut a stage's rows into *blocks*, each of which is small enough to compute at once."""

    @abstractmethod
    def _compute_block(
        self, view: GraphView, stage: Any, timings: Timings, rows: Indices
    ) -> Array | None:
        """Compute a stage for one block. Return the model's outputs, or else keep the values.

        Any stale rows that the block needs from earlier stages are computed first.
        """

    def costs(self, graph: AnyGraph, node_type: str, rows: Indices) -> Array:
        # A row's cost counts only its own edges. Stale rows of earlier stages are not counted,
        # because they are mostly shared between the rows of a batch.
        return self._sampler(graph).degrees(node_type, rows) + 1

    def on_edits(self, view: GraphView, edits: Sequence[Edit], affected: Affected) -> None:
        for stage, fresh in self.state.fresh.items():
            block = affected[stage.node_type]
            rows = block.n_id[: block.cum_sampled_nodes[stage.depth]]
            fresh.array[rows] = False
            if stage in self._failed_rows:
                self._failed_rows[stage] = np.setdiff1d(self._failed_rows[stage], rows)

    def on_rebase(self, view: GraphView) -> None:
        super().on_rebase(view)
        self._failed_rows.clear()

    def columns(self) -> list[tuple[StoreKey, Column]]:
        return [*self.state.columns()]

    def refresh(self, view: GraphView, timings: Timings) -> bool:
        # Refreshing the earliest stage first means that a slice finds its inputs fresh, and so
        # stays short.
        for stage, fresh in self.state.fresh.items():
            is_done = fresh.array[: view.structure.nodes[stage.node_type].count]
            failed = self._failed_rows.get(stage, NOTHING)
            if len(failed):
                is_done = is_done.copy()
                is_done[failed] = True
            rows = self.next_slice(view, stage, stage.node_type, is_done, False)
            if not len(rows):
                continue
            for block, outcome in self._in_blocks(view, stage, rows, timings, is_any_error):
                if isinstance(outcome, Exception):
                    self._failed_rows[stage] = np.append(failed, block)
                    raise outcome
            return True
        return False

    def warm_up(self, view: GraphView, outputs: HostOutputs, timings: Timings) -> Targets:
        unfilled: Targets = {}
        if not self._restore(outputs):
            self.state = LayerState(self._kept, self._new_columns(view.structure))
            unfilled = self._compute_every_node(view, outputs, timings)
            if not unfilled and self._is_state_fresh(view.structure):
                self._save(view.structure, outputs)
        self._exercise(view)
        return unfilled

    def _in_blocks(
        self,
        view: GraphView,
        stage: AnyStage,
        rows: Indices,
        timings: Timings,
        is_retried: Callable[[Exception], bool],
    ) -> Iterator[tuple[Indices, Array | Exception | None]]:
        """Compute a stage one block of rows at a time, and halve a block that fails."""
        compute = partial(self._compute_block, view, stage, timings)
        for block in self._blocks(view, stage, rows):
            yield from run_in_halves(compute, block, self.forward.device, is_retried=is_retried)

    def _compute_every_node(
        self, view: GraphView, outputs: HostOutputs, timings: Timings
    ) -> Targets:
        """Compute each stage for every node. Return the rows whose outputs failed."""
        stages = [*self.state.fresh, *map(self._output_stage, outputs)]
        counts = [view.structure.nodes[stage.node_type].count for stage in stages]
        unfilled: Targets = {}
        num_failures = 0

        def is_bad_row(error: Exception) -> bool:
            return may_have_bad_rows(view) and not isinstance(error, Diverged)

        def is_retried(error: Exception) -> bool:
            return is_out_of_memory(error) or (is_bad_row(error) and num_failures < _MAX_BAD_ROWS)

        with phase("Computing every layer", sum(counts)) as advance:
            for stage, count in zip(stages, counts, strict=True):
                name = stage.node_type
                blocks = self._in_blocks(view, stage, np.arange(count), timings, is_retried)
                for block, outcome in blocks:
                    advance(len(block))
                    if not isinstance(outcome, Exception):
                        if outcome is not None:
                            outputs[name][block] = outcome
                        continue
                    if not is_bad_row(outcome):
                        raise outcome
                    if not num_failures:
                        log.warning("Warm-up leaves rows stale that fail: %s", summary(outcome))
                    num_failures += 1
                    if stage not in self.state.fresh:
                        unfilled[name] = np.append(unfilled.get(name, NOTHING), block)
        return unfilled

    def _is_state_fresh(self, graph: AnyGraph) -> bool:
        return all(
            fresh.array[: graph.nodes[stage.node_type].count].all()
            for stage, fresh in self.state.fresh.items()
        )

    def _new_columns(self, graph: AnyGraph) -> list[Column]:
        placement = self.forward.placement
        columns = []
        for kept in self._kept:
            shape = (graph.nodes[kept.stage.node_type].count, *kept.row_shape)
            columns.append(placement.zeros(placement.state, shape, kept.dtype))
        return columns

    def _save(self, graph: AnyGraph, outputs: HostOutputs) -> None:
        if self._saved:
            arrays = (
                self.state.values[key].tensor[: graph.nodes[stage.node_type].count].cpu().numpy()
                for key, stage, _, _ in self._kept
            )
            self._saved.save(arrays, outputs)

    def _restore(self, outputs: HostOutputs) -> bool:
        """Load the state and `outputs` from the state folder. Return False if it has none."""
        arrays = self._saved.load(outputs) if self._saved else None
        if arrays is None:
            return False
        placement = self.forward.placement
        columns = [placement.hold(placement.state, array) for array in arrays]
        self.state = LayerState(self._kept, columns)
        for fresh in self.state.fresh.values():
            fresh.array[:] = True
        return True
