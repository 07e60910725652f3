"""This module picks a plan that is exact and fits in memory.

It prefers `layered`, which is usually the fastest, and then `subgraph`, and then `whole`.

If the user has forced a plan that is not exact or does not fit, that plan is refused.
"""

import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
import torch

from gnnserve.analysis.probe import Probe, start_probe
from gnnserve.config import Config
from gnnserve.device import CPU, require_working
from gnnserve.errors import ConfigError, GnnServeError, ModelRaised, TooLargeError, Unsuitable
from gnnserve.graph.store import Graph
from gnnserve.model.embedding_tables import why_tied_to_graph
from gnnserve.model.optimisations import Optimisations, TrimmedModel
from gnnserve.model.runner import float_dtype
from gnnserve.model.servable import Servable
from gnnserve.model.trace import Trace
from gnnserve.plans.footprint import Footprint
from gnnserve.plans.forward import Forward
from gnnserve.plans.layered_plan import LayeredPlan
from gnnserve.plans.placement import MemoryBudget, MemoryTier, Placement
from gnnserve.plans.plan import Grounds, Plan
from gnnserve.plans.subgraph_plan import SubgraphPlan
from gnnserve.plans.whole_plan import WholePlan
from gnnserve.progress import phase
from gnnserve.resources import free_host_bytes
from gnnserve.sampling.loader import CachedLoader
from gnnserve.sampling.sampler import ReceptiveField, Sampler, Sampling
from gnnserve.sizes import format_size
from gnnserve.storage.saved_layers import SavedLayers

# The layered plan can answer a small what-if (a read that assumes an unsaved change) by running all
# layers in one pass. That pass is prepared only for models of at most this many hops. With more
# hops, hardly any neighbourhood is small enough for it.
_ONE_PASS_HOPS = 3


def choose_plan(
    servable: Servable,
    config: Config,
    device: torch.device,
    budget: MemoryBudget | None = None,
    feature_tier: MemoryTier | None = None,
    packed_graph: Graph | None = None,
    ruled_out: Mapping[str, str] | None = None,
) -> Plan:
    """Analyse the model, move it to `device`, and return its plan.

    Args:
        budget: This is the server's memory budget. By default, free memory is measured now.
        feature_tier: If the model will share its features with an earlier model, as in a reload,
            this says which kind of memory they are already in.
        packed_graph: This is the bundle's own graph, if `servable` is bound to a later version of
            it. If the model fails on the later version's features, it is probed on this graph
            instead.
        ruled_out: This maps the name of each plan that has failed during warm-up to the reason.

    Raises:
        ConfigError: The plan that the settings ask for would not be exact, or does not fit.
        ModelError: The model does not run on the device.
    """
    chooser = _Chooser(servable, config, budget or MemoryBudget(config, device), feature_tier)
    with phase("Probing the model"):
        return chooser.choose(packed_graph, ruled_out or {})


class _Chooser:
    def __init__(
        self,
        servable: Servable,
        config: Config,
        budget: MemoryBudget,
        feature_tier: MemoryTier | None,
    ) -> None:
        self._servable = servable
        self._config = config
        self._budget = budget
        self._feature_tier = feature_tier
        self._device = budget.device
        self._model = servable.bound.model
        self._graph = servable.bound.graph
        self._dtype = float_dtype(self._model.module)
        self._probe: Probe | None = None  # This stays None if the model runs on no probe graph.

    def choose(self, packed_graph: Graph | None, ruled_out: Mapping[str, str]) -> Plan:
        config = self._config
        try:
            receptive_field = self._find_receptive_field(packed_graph)
            if config.plan == "whole":
                return self._whole(receptive_field, "--plan whole was asked for")
            with self._trying_the_model():
                return self._local(receptive_field, ruled_out)
        except Unsuitable as obstacle:
            reason = f"layered and subgraph will not do, because {obstacle}"
        proof = self._probe.proof if self._probe else None
        if proof and proof.doubt and not proof.obstacle:
            reason += f"; {proof.doubt}"
        if config.plan not in ("auto", "whole") or config.fanout:
            forced = "--fanout" if config.fanout else f"--plan {config.plan}"
            raise ConfigError(f"{forced} is refused: {reason}. Use --plan whole")
        return self._whole(None, reason)

    def _local(self, receptive_field: ReceptiveField, ruled_out: Mapping[str, str]) -> Plan:
        """Return the layered plan or the subgraph plan. Raise Unsuitable if neither will do."""
        if "subgraph" in ruled_out:
            raise Unsuitable(ruled_out["subgraph"])
        config = self._config
        probe = self._probe
        assert probe
        sampling = _sampling(config, receptive_field)
        trimmed = probe.find_optimisations(receptive_field, sampling)
        reason = f"an answer depends on {receptive_field}"
        if sampling:
            grounds = Grounds("sampled", f"{reason}, which --fanout samples")
            return self._subgraph(probe, trimmed, sampling, grounds)
        if config.plan != "subgraph":
            try:
                if "layered" in ruled_out:
                    raise Unsuitable(ruled_out["layered"])
                layered_reason = f"each layer is kept for every node, and {reason}"
                return self._layered(probe, trimmed, _grounds(probe, trimmed, layered_reason))
            except Unsuitable as obstacle:
                if config.plan == "layered":
                    raise ConfigError(
                        f"--plan layered is refused, because {obstacle}. Use --plan subgraph"
                    ) from None
                reason += f"; layered will not do, because {obstacle}"
        return self._subgraph(probe, trimmed, None, _grounds(probe, trimmed, reason))

    def _find_receptive_field(self, packed_graph: Graph | None) -> ReceptiveField:
        """Return the model's receptive field, probed with the graph that will be served.

        If the model fails to run on that graph's data, probe with `packed_graph` instead, if given.
        """
        try:
            try:
                return self._probe_on(self._graph)
            except ModelRaised:
                if not packed_graph:
                    raise
            return self._probe_on(packed_graph)
        except Unsuitable as obstacle:
            # Such a model fails for many incidental reasons, so what ties it to its graph comes
            # first.
            if tie := why_tied_to_graph(self._model, self._servable.bound.golden_graph):
                raise Unsuitable(f"{tie} In particular, {obstacle}") from None
            raise

    def _probe_on(self, graph: Graph) -> ReceptiveField:
        self._probe = None
        self._probe = start_probe(self._model, graph, free_host_bytes() // 2, self._device != CPU)
        with self._trying_the_model():
            return self._probe.find_receptive_field()

    @contextmanager
    def _trying_the_model(self) -> Iterator[None]:
        """Turn any error of the user's code into `ModelRaised`, which leads to a safer plan."""
        try:
            yield
        except (GnnServeError, Unsuitable):
            raise
        except Exception as error:
            require_working(self._device)
            raise ModelRaised(error, "in a trial") from error

    def _layered(self, probe: Probe, trimmed: TrimmedModel, grounds: Grounds) -> Plan:
        layerwise = probe.confirm_layerwise(probe.find_layerwise_models(trimmed), self._device)
        state_bytes = sum(
            self._graph.nodes[kept.rows.node_type].count * kept.row_bytes for kept in layerwise.kept
        )
        placement = self._place(state_bytes)
        footprint = probe.meter.measure(
            trimmed.using(layerwise.trimmed.optimisations), self._device
        )
        sampler = Sampler(self._graph, layerwise.trimmed.receptive_field)
        _require_room(placement, footprint, sampler)

        saved = None
        if state_dir := self._config.state_dir:
            # Layer outputs that are saved on disk are found again by a hash that includes this
            # layout. The layout holds the class names `LayerCall` and `Propagation`, so renaming
            # either class would keep the saved outputs from being found.
            layout = [
                (type(kept.call).__name__, kept.depth, kept.rows.node_type, kept.rows.shape)
                for kept in layerwise.kept
            ]
            saved = SavedLayers(state_dir, self._servable, [layout, self._config.tf32])
        receptive_field = trimmed.receptive_field
        all_layers = None
        if 1 < receptive_field.hops <= _ONE_PASS_HOPS:
            all_layers = probe.confirm(
                trimmed.without_in_place_reads(), receptive_field, None, self._device
            )
        forward = self._forward(layerwise.trimmed, footprint, placement)
        loader = self._loader(sampler, placement)
        return LayeredPlan(forward, layerwise, loader, receptive_field, grounds, saved, all_layers)

    def _subgraph(
        self, probe: Probe, trimmed: TrimmedModel, sampling: Sampling | None, grounds: Grounds
    ) -> Plan:
        receptive_field = trimmed.receptive_field
        placement = self._place(0)
        if placement.paged or placement.device_of(placement.features) != self._device:
            trimmed = trimmed.without_in_place_reads()
        trimmed = probe.confirm(trimmed, receptive_field, sampling, self._device)
        forward = self._forward(trimmed, probe.meter.measure(trimmed, self._device), placement)
        sampler = Sampler(
            self._graph, receptive_field, sampling, trimmed.optimisations.read_in_place
        )
        return SubgraphPlan(forward, self._loader(sampler, placement), receptive_field, grounds)

    def _whole(self, receptive_field: ReceptiveField | None, reason: str) -> Plan:
        trimmed = TrimmedModel(self._model, Trace([], []), ReceptiveField(0), Optimisations())
        footprint = Footprint()
        if probe := self._probe:
            footprint = probe.meter.plain
            with suppress(ModelRaised), self._trying_the_model():
                found = probe.find_optimisations(None, None)
                trimmed = probe.confirm(found, None, None, self._device)
                footprint = probe.meter.measure(trimmed, self._device)
        forward = self._forward(trimmed, footprint, self._place(0))
        return WholePlan(forward, receptive_field, reason)

    def _place(self, state_bytes: int) -> Placement:
        self._model.to(self._device)
        output_bytes = 0
        if self._config.answer_cache:
            for name, sample in self._servable.bound.answers.items():
                row_bytes = math.prod(sample.shape[1:]) * self._dtype.itemsize
                output_bytes += self._graph.nodes[name].count * row_bytes
        return self._budget.place(
            self._graph, self._model.nbytes, output_bytes, state_bytes, self._feature_tier
        )

    def _forward(
        self, trimmed: TrimmedModel, footprint: Footprint, placement: Placement
    ) -> Forward:
        bound = self._servable.bound
        golden_edges = bound.golden_graph.edges
        return Forward(
            trimmed,
            footprint,
            placement,
            self._dtype,
            node_types=list(bound.answers),
            plain_footprint=self._probe.meter.plain if self._probe else footprint,
            sorted_by_target=[
                key for key, edges in golden_edges.items() if edges.is_sorted_by_target
            ],
        )

    def _loader(self, sampler: Sampler, placement: Placement) -> CachedLoader:
        capacity_bytes = self._config.cache_size if self._config.cached_loader else 0
        # If arrays are paged in from mapped files, the loader's cache gets at most a sixteenth of
        # the memory budget. The rest does more good in the operating system's cache of those files.
        if placement.paged:
            capacity_bytes = min(capacity_bytes, placement.budget_bytes // 16)
        return CachedLoader(sampler, capacity_bytes)


def _grounds(probe: Probe, trimmed: TrimmedModel, reason: str) -> Grounds:
    """Return the grounds for a plan that runs on exact subgraphs."""
    if why := probe.why_unproven(trimmed.receptive_field):
        return Grounds("tested", f"{reason}; this is only tested, because {why}")
    return Grounds("proven", reason)


def _sampling(config: Config, receptive_field: ReceptiveField) -> Sampling | None:
    if not config.fanout:
        return None
    if len(config.fanout) != receptive_field.hops:
        given = ",".join(map(str, config.fanout))
        raise ConfigError(
            f"--fanout {given} needs one count a hop, and the model reaches {receptive_field}"
        )
    return Sampling(config.fanout, config.seed)


def _require_room(placement: Placement, footprint: Footprint, sampler: Sampler) -> None:
    """Raise Unsuitable unless there is room for the layered plan.

    The kept layer outputs must fit in memory or on disk. The one-hop subgraph of each node type's
    largest hub must also fit in the memory for one batch.
    """
    state = placement.state
    if state.tier is MemoryTier.MAPPED and state.nbytes > shutil.disk_usage(placement.scratch).free:
        raise Unsuitable(
            f"its {format_size(state.nbytes)} of state fit neither in --memory"
            f" nor in {placement.scratch}"
        )
    hubs = set()
    for name, nodes in sampler.graph.nodes.items():
        rows = np.arange(nodes.count)
        hubs.add((name, int(sampler.costs(name, rows).argmax())))
        hubs.add((name, int(sampler.degrees(name, rows).argmax())))
    max_edges = placement.batch_bytes / footprint.edge_bytes
    try:
        for name, hub in sorted(hubs):
            subgraph = sampler.extract({name: np.array([hub])}, max_edges)
            footprint.require(subgraph.num_nodes, subgraph.num_edges, placement.batch_bytes)
    except TooLargeError as error:
        raise Unsuitable(f"one hop from the largest hub is over --batch-memory: {error}") from None
