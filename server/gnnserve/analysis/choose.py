"""This module picks a plan that is exact and fits in memory.

It prefers `layered`, which is usually the fastest, and then `subgraph`, and then `whole`.

If the user has forced a plan that is not exact or does not fit, that plan is refused.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch

from gnnserve.analysis.local_plans import LocalPlanMaker
from gnnserve.analysis.probe import Probe, start_probe
from gnnserve.config import Config
from gnnserve.device import CPU, require_working
from gnnserve.errors import ConfigError, GnnServeError, ModelRaised, Unsuitable
from gnnserve.graph.selection import Selection
from gnnserve.graph.store import Graph
from gnnserve.model.embedding_tables import why_tied_to_graph
from gnnserve.model.optimisations import Optimisations, TrimmedModel
from gnnserve.model.servable import Servable
from gnnserve.model.trace import Trace
from gnnserve.plans.footprint import Footprint
from gnnserve.plans.outfitting import Outfitter
from gnnserve.plans.placement import MemoryBudget
from gnnserve.plans.plan import Plan
from gnnserve.plans.whole_plan import WholePlan
from gnnserve.progress import phase
from gnnserve.resources import free_host_bytes
from gnnserve.sampling.sampler import ReceptiveField, Sampler, Sampling

COMPILED = "compiled"


def choose_plan(
    servable: Servable,
    config: Config,
    device: torch.device,
    budget: MemoryBudget | None = None,
    selection: Selection | None = None,
    packed_graph: Graph | None = None,
    ruled_out: Mapping[str, str] | None = None,
) -> Plan:
    """Analyse the model, move it to `device`, and return its plan.

    Args:
        budget: This is the server's memory budget. By default, free memory is measured now.
        selection: This is needed if `servable` is no longer on the graph that it came with.
        packed_graph: This is the bundle's own graph, if `servable` is bound to a later version of
            it. If the model fails on the later version's features, it is probed on this graph
            instead.
        ruled_out: This maps the name of each plan that has failed during warm-up to the reason.
            The key `COMPILED` rules out compiling the model.

    Raises:
        ConfigError: The plan that the settings ask for would not be exact, or does not fit.
        ModelError: The model does not run on the device.
    """
    budget = budget or MemoryBudget(config, device)
    chooser = _Chooser(Outfitter(servable, config, budget, selection or servable.select()))
    with phase("Probing the model"):
        return chooser.choose(packed_graph, ruled_out or {})


class _Chooser:
    def __init__(self, outfitter: Outfitter) -> None:
        servable = outfitter.servable
        self._outfitter = outfitter
        self._servable = servable
        self._config = outfitter.config
        self._device = outfitter.device
        self._model = servable.bound.model
        self._graph = servable.bound.graph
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
        assert self._probe
        sampler = Sampler(self._graph, receptive_field, _sampling(config, receptive_field))
        # Kept layers and compiled stages give the outputs of nodes, and not those of edges.
        if all(head.is_by_edge for head in self._servable.bound.heads):
            why = "the model gives only a row for each edge"
            ruled_out = {**ruled_out, "layered": why, COMPILED: why}
        maker = LocalPlanMaker(self._probe, sampler, self._outfitter, ruled_out.get(COMPILED))
        reason = f"an answer depends on {receptive_field}"
        if sampler.sampling:
            return maker.subgraph(f"{reason}, which --fanout samples")
        if config.plan != "subgraph":
            try:
                if "layered" in ruled_out:
                    raise Unsuitable(ruled_out["layered"])
                return maker.layered(f"each layer is kept for every node, and {reason}")
            except Unsuitable as obstacle:
                if config.plan == "layered":
                    raise ConfigError(
                        f"--plan layered is refused, because {obstacle}. Use --plan subgraph"
                    ) from None
                reason += f"; layered will not do, because {obstacle}"
        return maker.subgraph(reason)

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

    def _whole(self, receptive_field: ReceptiveField | None, reason: str) -> Plan:
        trimmed = TrimmedModel(self._model, Trace([], []), ReceptiveField(0), Optimisations())
        footprint = Footprint()
        if probe := self._probe:
            footprint = probe.meter.plain
            with suppress(ModelRaised), self._trying_the_model():
                found = probe.find_optimisations(None, None)
                trimmed = probe.confirm(found, None, None, self._device)
                footprint = probe.meter.measure(trimmed, self._device)
        plain_footprint = probe.meter.plain if probe else footprint
        placement = self._outfitter.place()
        forward = self._outfitter.forward(trimmed, footprint, plain_footprint, placement)
        return WholePlan(forward, receptive_field, reason)


def _sampling(config: Config, receptive_field: ReceptiveField) -> Sampling | None:
    if not config.fanout:
        return None
    if len(config.fanout) != receptive_field.hops:
        given = ",".join(map(str, config.fanout))
        raise ConfigError(
            f"--fanout {given} needs one count a hop, and the model reaches {receptive_field}"
        )
    return Sampling(config.fanout, config.seed)
