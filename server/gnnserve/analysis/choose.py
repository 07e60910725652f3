"""Picks the fastest plan that is exact and fits, or refuses a forced one that is not."""

import math
import shutil
from functools import partial

import numpy as np
import torch

from gnnserve.analysis.probe import Probe
from gnnserve.config import Config
from gnnserve.device import CPU
from gnnserve.errors import ConfigError, TooLargeError, Unsuitable
from gnnserve.graph.features import Features
from gnnserve.graph.overlay import Overlay
from gnnserve.model.optimisations import Optimisations, TrimmedModel
from gnnserve.model.runner import float_dtype
from gnnserve.model.servable import Servable
from gnnserve.model.trace import Trace
from gnnserve.plans.footprint import Footprint
from gnnserve.plans.layered_plan import LayeredPlan
from gnnserve.plans.placement import MemoryTier, Placement, place
from gnnserve.plans.plan import Forward, Plan
from gnnserve.plans.subgraph_plan import SubgraphPlan
from gnnserve.plans.whole_plan import WholePlan
from gnnserve.progress import phase
from gnnserve.resources import free_host_bytes
from gnnserve.sampling.loader import CachedLoader
from gnnserve.sampling.sampler import ReceptiveField, Sampler, Sampling
from gnnserve.sizes import format_size
from gnnserve.storage.saved_layers import SavedState

_ONE_PASS_HOPS = 3  # beyond which hardly any neighbourhood is small


def choose_plan(servable: Servable, config: Config, device: torch.device) -> Plan:
    """Probe the model and move it to `device`. Raises ConfigError or ModelError."""
    with phase("Probing the model"):
        return _Chooser(servable, config, device).choose()


class _Chooser:
    def __init__(self, servable: Servable, config: Config, device: torch.device) -> None:
        self._servable, self._config, self._device = servable, config, device
        self._model, self._graph = servable.bound.model, servable.bound.graph
        self._live = Overlay(self._graph)
        self._dtype = float_dtype(self._model.module)

    def choose(self) -> Plan:
        config, probe = self._config, None
        try:
            probe = Probe(self._model, self._graph, free_host_bytes() // 2, self._device != CPU)
            receptive_field = probe.find_receptive_field()
        except Unsuitable as obstacle:
            reason = f"layered and subgraph would be inexact, because {obstacle}"
            if config.plan not in ("auto", "whole") or config.fanout:
                forced = "--fanout" if config.fanout else f"--plan {config.plan}"
                raise ConfigError(f"{forced} is refused: {reason}. Use --plan whole") from None
            return self._whole(probe, None, reason)
        if config.plan == "whole":
            return self._whole(probe, receptive_field, "--plan whole was asked for")

        sampling = _sampling(config, receptive_field)
        trimmed = probe.find_optimisations(receptive_field, sampling)
        reason = f"an answer depends on {receptive_field}" + ", which --fanout samples" * bool(
            sampling
        )
        if config.plan != "subgraph" and not sampling:
            try:
                return self._layered(probe, trimmed)
            except Unsuitable as obstacle:
                if config.plan == "layered":
                    raise ConfigError(
                        f"--plan layered is refused, because {obstacle}. Use --plan subgraph"
                    ) from None
                reason += f"; layered will not do, because {obstacle}"

        placement = self._place(0)
        if placement.paged or placement.device_of(placement.features) != self._device:
            trimmed = trimmed.gathering()
        trimmed = probe.confirm(trimmed, receptive_field, sampling, self._device)
        forward = self._forward(trimmed, probe.footprint(trimmed, self._device), placement)
        sampler = Sampler(
            self._live, receptive_field, sampling, leaves=trimmed.optimisations.direct
        )
        return SubgraphPlan(forward, self._loader(sampler, placement), receptive_field, reason)

    def _layered(self, probe: Probe, trimmed: TrimmedModel) -> Plan:
        layerwise = probe.confirm_layerwise(probe.find_layer_outputs(trimmed), self._device)
        nodes = self._graph.nodes
        placement = self._place(
            sum(nodes[s.rows.node_type].count * s.row_bytes for s in layerwise.kept)
        )
        footprint = probe.footprint(trimmed.using(layerwise.trimmed.optimisations), self._device)
        sampler = Sampler(self._live, layerwise.trimmed.receptive_field)
        _require_room(placement, footprint, sampler)

        saved = None  # it reads the mapped features, so it comes before they are copied and let go
        if state_dir := self._config.state_dir:
            layer_outputs = [
                (type(s.call).__name__, s.depth, s.rows.node_type, s.rows.shape)
                for s in layerwise.kept
            ]
            saved = SavedState(state_dir, self._servable, [layer_outputs, self._config.tf32])
        forward = self._forward(layerwise.trimmed, footprint, placement)
        receptive_field, unstaged = trimmed.receptive_field, None
        if 1 < receptive_field.hops <= _ONE_PASS_HOPS:
            unstaged = probe.confirm(trimmed.gathering(), receptive_field, None, self._device)
        loader = self._loader(sampler, placement)
        return LayeredPlan(forward, layerwise, loader, receptive_field, saved, unstaged)

    def _whole(
        self, probe: Probe | None, receptive_field: ReceptiveField | None, reason: str
    ) -> Plan:
        if probe:
            trimmed = probe.confirm(probe.find_optimisations(None, None), None, None, self._device)
            footprint = probe.footprint(trimmed, self._device)
        else:
            trimmed = TrimmedModel(self._model, Trace([], []), ReceptiveField(0), Optimisations())
            footprint = Footprint()
        forward = self._forward(trimmed, footprint, self._place(0))
        golden_graph = self._servable.bound.golden_graph
        by_target = [
            store_key
            for store_key, edges in golden_graph.edges.items()
            if edges.is_sorted_by_target
        ]
        return WholePlan(forward, self._live, receptive_field, reason, by_target)

    def _place(self, state_bytes: int) -> Placement:
        self._model.to(self._device)  # The memory that its weights take is not free.
        answer_bytes = self._config.answer_cache * sum(
            self._graph.nodes[name].count * math.prod(each.shape[1:]) * self._dtype.itemsize
            for name, each in self._servable.bound.answers.items()
        )
        return place(self._graph, answer_bytes, state_bytes, self._config, self._device)

    def _forward(
        self, trimmed: TrimmedModel, footprint: Footprint, placement: Placement
    ) -> Forward:
        hold = partial(placement.hold, placement.features)
        features = Features(self._graph, self._device, hold)
        return Forward(
            trimmed, features, footprint, placement, self._dtype, list(self._servable.bound.answers)
        )

    def _loader(self, sampler: Sampler, placement: Placement) -> CachedLoader:
        capacity_bytes = self._config.cache_size if self._config.cached_loader else 0
        if placement.paged:  # The memory does more good as a cache of the mapped files.
            capacity_bytes = min(capacity_bytes, placement.budget_bytes // 16)
        return CachedLoader(sampler, capacity_bytes)


def _sampling(config: Config, receptive_field: ReceptiveField) -> Sampling | None:
    if config.fanout and len(config.fanout) != receptive_field.hops:
        given = ",".join(map(str, config.fanout))
        raise ConfigError(
            f"--fanout {given} needs one count a hop, and the model reaches {receptive_field}"
        )
    return Sampling(config.fanout, config.seed) if config.fanout else None


def _require_room(placement: Placement, footprint: Footprint, sampler: Sampler) -> None:
    """Raises Unsuitable unless the state can be kept, and the largest hubs can be computed."""
    state = placement.state
    if state.tier is MemoryTier.MAPPED and state.nbytes > shutil.disk_usage(placement.scratch).free:
        raise Unsuitable(
            f"its {format_size(state.nbytes)} of state fit neither in --memory"
            f" nor in {placement.scratch}"
        )
    hubs = {
        (name, int(costs(name, np.arange(nodes.count)).argmax()))
        for name, nodes in sampler.graph.nodes.items()
        for costs in (sampler.costs, sampler.degrees)
    }
    try:
        for name, hub in sorted(hubs):
            max_edges = placement.batch_bytes / footprint.edge_bytes
            subgraph = sampler.extract({name: np.array([hub])}, max_edges)
            footprint.require(subgraph.num_nodes, subgraph.num_edges, placement.batch_bytes)
    except TooLargeError as error:
        raise Unsuitable(f"one hop from the largest hub is over --batch-memory: {error}") from None
