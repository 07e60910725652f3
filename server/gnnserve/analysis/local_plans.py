"""This module makes the `layered` plan or the `subgraph` plan, for a model that is local.

It compiles the model if it can. Otherwise the plan runs the model itself, with the optimisations
that the probe finds exact.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from gnnserve.analysis.layerwise_trial import call_id_of
from gnnserve.analysis.probe import Probe
from gnnserve.compiler.rewrites import Keeps
from gnnserve.compiler.stages import CompiledModel
from gnnserve.errors import TooLargeError, Unsuitable
from gnnserve.model.optimisations import TrimmedModel
from gnnserve.plans.compiled_plans import CompiledLayeredPlan, CompiledSubgraphPlan, kept_values
from gnnserve.plans.footprint import Footprint
from gnnserve.plans.forward import Forward
from gnnserve.plans.hooked_layers import HookedLayeredPlan, kept_outputs
from gnnserve.plans.outfitting import Outfitter
from gnnserve.plans.placement import Placement
from gnnserve.plans.plan import Grounds, Plan
from gnnserve.plans.subgraph_plan import SubgraphPlan
from gnnserve.sampling.sampler import Sampler


class LocalPlanMaker:
    """A `LocalPlanMaker` makes either plan, or raises Unsuitable if that plan will not do."""

    def __init__(
        self, probe: Probe, sampler: Sampler, outfitter: Outfitter, why_not_compiled: str | None
    ) -> None:
        """`sampler` has the model's receptive field. A `why_not_compiled` rules compiling out."""
        self._probe = probe
        self._sampler = sampler
        self._field = sampler.receptive_field
        self._outfitter = outfitter
        self._edge_field = probe.find_edge_field(self._field)
        self._why_not_compiled = why_not_compiled
        if not outfitter.config.compile:
            self._why_not_compiled = "--no-compile was given"

    def layered(self, reason: str) -> Plan:
        compiled = self._compile(Keeps.EVERY_NODE)
        if not compiled:
            return self._hooked_layered(reason)
        forward = self._compiled_forward(compiled, self._outfitter.place(kept_values(compiled)))
        _require_room_for_compiled_hubs(compiled, self._sampler, forward.memory_bytes)
        saved = self._outfitter.saved_layers([stage.steps.listing for stage in compiled.kept])
        return CompiledLayeredPlan(forward, compiled, self._sampler, self._grounds(reason), saved)

    def subgraph(self, reason: str) -> Plan:
        outfitter = self._outfitter
        probe = self._probe
        config = outfitter.config
        # A sampled neighbour's values depend on the target that it was reached from, so they are of
        # no use to another call.
        has_loader = config.cached_loader and config.cache_size > 0 and not self._sampler.sampling
        if compiled := self._compile(Keeps.SOME_NODES if has_loader else Keeps.NOTHING):
            placement = outfitter.place()
            forward = self._compiled_forward(compiled, placement)
            cache_bytes = outfitter.cache_bytes(placement) if has_loader else 0
            grounds = self._grounds(reason)
            return CompiledSubgraphPlan(forward, compiled, self._sampler, grounds, cache_bytes)
        sampling = self._sampler.sampling
        trimmed = probe.confirm(self._optimised, self._field, sampling, outfitter.device)
        footprint = probe.meter.measure(trimmed, outfitter.device)
        forward = outfitter.forward(trimmed, footprint, probe.meter.plain, outfitter.place())
        return SubgraphPlan(self._with_values(forward, []), self._sampler, self._grounds(reason))

    def _compile(self, keeps: Keeps) -> CompiledModel[str] | None:
        """Return the compiled model, or else note why there is none."""
        if self._why_not_compiled:
            return None
        try:
            device = self._outfitter.device
            return self._probe.compile(self._field, device, keeps)
        except Unsuitable as obstacle:
            self._why_not_compiled = str(obstacle)
            return None

    def _compiled_forward(self, compiled: CompiledModel[str], placement: Placement) -> Forward:
        """Return a `Forward` of the plain model for audits, with the compiled model's footprint."""
        stages = [*compiled.kept, *compiled.outputs.values()]
        footprint = Footprint(
            node_bytes=max(stage.steps.node_bytes for stage in stages),
            edge_bytes=max(stage.steps.edge_bytes for stage in stages),
        )
        plain = self._probe.plain(self._field)
        forward = self._outfitter.forward(plain, footprint, self._probe.meter.plain, placement)
        kept = [(stage.node_type, stage.depth, stage.graph_values) for stage in compiled.kept]
        return self._with_values(forward, kept)

    def _with_values(
        self, forward: Forward, kept: Iterable[tuple[str, int, Iterable[str]]]
    ) -> Forward:
        """Tell a `Forward` what depends on each graph-level value, and what an edge depends on.

        `kept` holds the node type, the depth and the graph-level values of each kept result.
        """
        uses = self._probe.value_uses
        outputs = [(name, self._field.hops, names) for name, names in uses.by_output.items()]
        depths = uses.depths([*kept, *outputs])
        guard = self._probe.program_guard()
        return replace(
            forward, value_depths=depths, program_guard=guard, edge_field=self._edge_field
        )

    @cached_property
    def _optimised(self) -> TrimmedModel:
        return self._probe.find_optimisations(self._field, self._sampler.sampling)

    def _hooked_layered(self, reason: str) -> Plan:
        outfitter = self._outfitter
        probe = self._probe
        ways = probe.find_layerwise_models(self._optimised)
        layerwise = probe.confirm_layerwise(ways, outfitter.device)
        placement = outfitter.place(kept_outputs(layerwise))
        trimmed = self._optimised.using(layerwise.trimmed.optimisations)
        footprint = probe.meter.measure(trimmed, outfitter.device)
        one_hop = Sampler(self._sampler.graph, layerwise.trimmed.receptive_field)
        _require_room_for_hubs(one_hop, footprint, placement.batch_bytes)

        # The layout holds the class names `LayerCall` and `Propagation`, so renaming either class
        # would keep saved outputs from being found. It is in the order in which they are saved.
        layout = [
            (type(kept.call).__name__, kept.depth, kept.rows.node_type, kept.rows.shape)
            for kept in sorted(layerwise.kept, key=lambda kept: kept.depth)
        ]
        forward = outfitter.forward(layerwise.trimmed, footprint, probe.meter.plain, placement)
        by_call = probe.value_uses.by_call
        trace = trimmed.trace
        forward = self._with_values(
            forward,
            [
                (kept.rows.node_type, kept.depth, by_call[call_id_of(kept.call, trace)])
                for kept in layerwise.kept
            ],
        )
        saved = outfitter.saved_layers(layout)
        return HookedLayeredPlan(forward, layerwise, self._sampler, self._grounds(reason), saved)

    def _grounds(self, reason: str) -> Grounds:
        if self._sampler.sampling:
            return Grounds("sampled", reason, self._why_not_compiled)
        if why := self._probe.why_unproven(self._field):
            reason += f"; this is only tested, because {why}"
            return Grounds("tested", reason, self._why_not_compiled)
        return Grounds("proven", reason, self._why_not_compiled)


def _require_room_for_hubs(one_hop: Sampler, footprint: Footprint, batch_bytes: int) -> None:
    """Raise Unsuitable unless the one-hop subgraph of each type's largest hub fits in a batch."""
    hubs = set()
    for name, nodes in one_hop.graph.nodes.items():
        rows = np.arange(nodes.count)
        hubs.add((name, int(one_hop.costs(name, rows).argmax())))
        hubs.add((name, int(one_hop.degrees(name, rows).argmax())))
    try:
        for name, hub in sorted(hubs):
            subgraph = one_hop.extract({name: np.array([hub])}, batch_bytes / footprint.edge_bytes)
            footprint.require(subgraph.num_nodes, subgraph.num_edges, batch_bytes)
    except TooLargeError as error:
        raise _hub_too_large(error) from None


def _require_room_for_compiled_hubs(
    compiled: CompiledModel[str], sampler: Sampler, batch_bytes: int
) -> None:
    """Raise Unsuitable unless each stage fits in a batch, for the node with the most edges."""
    for stage in (*compiled.kept, *compiled.outputs.values()):
        rows = np.arange(sampler.graph.nodes[stage.node_type].count)
        num_edges = int(stage.degrees(sampler.graph, rows).max())
        try:
            Footprint(stage.steps.node_bytes, stage.steps.edge_bytes).require(
                1, num_edges, batch_bytes
            )
        except TooLargeError as error:
            raise _hub_too_large(error) from None


def _hub_too_large(error: TooLargeError) -> Unsuitable:
    return Unsuitable(f"one hop from the largest hub is over --batch-memory: {error}")
