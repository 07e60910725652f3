"""These are the `layered` and `subgraph` plans for a compiled model.

Both run the same stages, and differ only in what they keep between calls. `layered` keeps every
stage's values for every node. `subgraph` keeps what fits in the cached loader.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch

from gnnserve.compiler.blocks import as_tensor
from gnnserve.compiler.evaluation import Cache, Evaluation, Limits, Values
from gnnserve.compiler.sampled import SampledEvaluation
from gnnserve.compiler.stages import CompiledModel, Source, Stage
from gnnserve.device import CPU
from gnnserve.graph.adjacency import among
from gnnserve.graph.columns import AnyColumn
from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.overlay import Edit
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.plans.cached_loader import CachedLoader
from gnnserve.plans.forward import Forward, HostOutputs
from gnnserve.plans.layer_state import Kept, LayerState
from gnnserve.plans.layered_plan import LayeredPlan
from gnnserve.plans.plan import Grounds, LocalPlan
from gnnserve.plans.subgraph_plan import SubgraphPlan
from gnnserve.sampling.affected import Affected, affected_nodes
from gnnserve.sampling.sampler import Sampler
from gnnserve.sampling.subgraph import Targets
from gnnserve.sizes import GIB, MIB
from gnnserve.storage.saved_layers import SavedLayers

# On a CPU, a block is small enough for the allocator to reuse its memory. A GPU needs large blocks
# to keep all of its cores busy.
_HOST_BLOCK_BYTES = 32 * MIB
_DEVICE_BLOCK_BYTES = 1 * GIB


def limits_for(forward: Forward) -> Limits:
    usual_bytes = _HOST_BLOCK_BYTES if forward.device == CPU else _DEVICE_BLOCK_BYTES
    return Limits(min(usual_bytes, forward.memory_bytes / 2), forward.memory_bytes)


def kept_values(compiled: CompiledModel[str]) -> list[Kept]:
    return [
        Kept(value, stage, value.form.row_shape, value.form.dtype)
        for stage in compiled.kept
        for value in stage.values
    ]


class CompiledLayeredPlan(LayeredPlan):
    def __init__(
        self,
        forward: Forward,
        compiled: CompiledModel[str],
        sampler: Sampler,
        grounds: Grounds,
        saved: SavedLayers | None,
    ) -> None:
        super().__init__(forward, sampler, grounds, kept_values(compiled), saved)
        self.compiled = compiled
        self._limits = limits_for(forward)

    def compute(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        if view.is_current:
            evaluation: Evaluation = _InState(self, view, self._limits)
        else:
            cache = _FreshRows(self.state, view.features.device)
            evaluation = _on_other_view(self, view, self.compiled, cache, self._limits)
        return _outputs(self.forward, self.compiled, evaluation, targets, timings)

    def _output_stage(self, node_type: str) -> Stage:
        return self.compiled.outputs[node_type]

    def _blocks(self, view: GraphView, stage: Stage, rows: Indices) -> Iterable[Indices]:
        return _InState(self, view, self._limits).blocks(stage, rows)

    def _compute_block(
        self, view: GraphView, stage: Stage, timings: Timings, rows: Indices
    ) -> Array | None:
        evaluation = _InState(self, view, self._limits)
        if stage in self.state.fresh:
            evaluation.keep(stage, rows, timings)
            return None
        [output] = evaluation.run(stage, rows, timings)
        return output.to("cpu", self.forward.dtype).numpy()


class CompiledSubgraphPlan(SubgraphPlan):
    def __init__(
        self,
        forward: Forward,
        compiled: CompiledModel[str],
        sampler: Sampler,
        grounds: Grounds,
        cache_bytes: int,
    ) -> None:
        super().__init__(forward, sampler, grounds)
        self.compiled = compiled
        self._limits = limits_for(forward)
        self._loader = CachedLoader(compiled.kept, sampler.graph, cache_bytes, forward.device)

    @property
    def cache_bytes(self) -> int:
        return self._loader.nbytes

    def compute(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        features_of = self.forward.inputs.features_of
        evaluation: Evaluation
        if self._base_sampler.sampling:
            subgraph = self._sampler(view.structure).extract(targets, self.forward.max_edges)
            evaluation = SampledEvaluation(
                view.structure, features_of(view), subgraph, self._limits
            )
            targets = {name: np.arange(len(rows)) for name, rows in targets.items()}
        elif view.is_current:
            evaluation = Evaluation(view.structure, features_of(view), self._limits, self._loader)
        else:
            evaluation = _on_other_view(self, view, self.compiled, self._loader, self._limits)
        return _outputs(self.forward, self.compiled, evaluation, targets, timings)

    def warm_up(self, view: GraphView, outputs: HostOutputs, timings: Timings) -> None:
        super().warm_up(view, outputs, timings)
        self._loader.clear()

    def on_edits(self, view: GraphView, edits: Sequence[Edit], affected: Affected) -> None:
        self._loader.mark_stale(affected)

    def on_rebase(self, view: GraphView) -> None:
        super().on_rebase(view)
        self._loader.clear()  # Nodes may have other rows in the new base.


def _outputs(
    forward: Forward,
    compiled: CompiledModel[str],
    evaluation: Evaluation,
    targets: Targets,
    timings: Timings,
) -> HostOutputs:
    outputs = {}
    for name, rows in targets.items():
        [output] = evaluation.compute(compiled.outputs[name], rows, timings)
        outputs[name] = output.to("cpu", forward.dtype).numpy()
    timings.lap("forward")
    return outputs


class _InState(Evaluation):
    """This evaluation is for the current view. It reads and writes the layered plan's own state."""

    def __init__(self, plan: LayeredPlan, view: GraphView, limits: Limits) -> None:
        super().__init__(view.structure, plan.forward.inputs.features_of(view), limits)
        self._state = plan.state

    def keep(self, stage: Stage, rows: Indices, timings: Timings) -> None:
        """Compute a stage for one block of rows, and store its values."""
        values = self.run(stage, rows, timings)
        for column, of_rows in zip(_columns(self._state, stage), values, strict=True):
            column.put(rows, of_rows)
        self._state.fresh[stage].array[rows] = True

    def _fetch(self, stage: Stage, rows: Indices, timings: Timings) -> tuple[Values, Indices]:
        is_fresh = self._state.fresh[stage].array[rows]
        if not is_fresh.all():
            _, stale = relabel(NOTHING, rows[~is_fresh], True)
            for block in self.blocks(stage, stale):
                self.keep(stage, block, timings)
        return self._locate(_columns(self._state, stage), rows)

    def _is_copied(self, source: Source) -> bool:
        if isinstance(source, Stage):
            return not all(map(self._is_readable_in_place, _columns(self._state, source)))
        return super()._is_copied(source)


def _columns(state: LayerState, stage: Stage) -> list[AnyColumn]:
    return [state.values[value] for value in stage.values]


class _FreshRows:
    """This cache is the layered plan's state, for a view that may not write to it."""

    def __init__(self, state: LayerState, device: torch.device) -> None:
        self._state = state
        self._device = device

    def has(self, stage: Stage, rows: Indices, timings: Timings) -> Array:
        return self._state.fresh[stage].array[rows]

    def take(self, stage: Stage, rows: Indices) -> Values:
        index = as_tensor(rows, self._device)
        return [column.take(rows, index) for column in _columns(self._state, stage)]

    def offer(self, stage: Stage, rows: Indices, values: Values, costs: Array) -> None:
        pass


class _UnaffectedRows:
    """This cache has those rows of the current view's cache that hold for another view too."""

    def __init__(self, cache: Cache, may_differ: Callable[[Stage, Indices], Array]) -> None:
        self._cache = cache
        self._may_differ = may_differ

    def has(self, stage: Stage, rows: Indices, timings: Timings) -> Array:
        is_cached = ~self._may_differ(stage, rows)
        is_cached[is_cached] = self._cache.has(stage, rows[is_cached], timings)
        return is_cached

    def take(self, stage: Stage, rows: Indices) -> Values:
        return self._cache.take(stage, rows)

    def offer(self, stage: Stage, rows: Indices, values: Values, costs: Array) -> None:
        pass


def _on_other_view(
    plan: LocalPlan, view: GraphView, compiled: CompiledModel[str], cache: Cache, limits: Limits
) -> Evaluation:
    """Return an evaluation for a what-if or a frozen view, which uses what it can of a cache."""
    deepest = max((stage.depth for stage in compiled.kept), default=0)
    may_differ = partial(_may_differ, plan, view, deepest)
    features = plan.forward.inputs.features_of(view)
    return Evaluation(view.structure, features, limits, _UnaffectedRows(cache, may_differ))


def _may_differ(
    plan: LocalPlan, view: GraphView, deepest: int, stage: Stage, rows: Indices
) -> Array:
    """Return a mask of the rows whose values in the current view may be wrong for another view."""
    if plan.knows_differences_of(view):
        return plan.differs(view, stage.node_type, rows, stage.depth)
    # This is a what-if with few targets, whose outputs are all computed anyway. So the walk from
    # its change can stop at the deepest kept stage, and leave out the last hop, which is the
    # widest.
    if (plan, deepest) not in view.scratch:
        field = replace(plan.receptive_field, hops=deepest)
        view.scratch[plan, deepest] = affected_nodes(
            view.structure, field, view.assumed_edits, plan.forward.value_depths
        )
    affected = cast(Affected, view.scratch[plan, deepest])[stage.node_type]
    differs = among(rows, affected.n_id[: affected.cum_sampled_nodes[stage.depth]])
    if view.parent and not view.parent.is_current:
        differs |= plan.differs(view.parent, stage.node_type, rows, stage.depth)
    return differs
