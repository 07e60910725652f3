"""This module makes a model ready to serve, at a server's start and again at each reload."""

import logging
from dataclasses import dataclass

import torch

from gnnserve.analysis.accepted_changes import find_constraints
from gnnserve.analysis.choose import COMPILED, choose_plan
from gnnserve.config import Config
from gnnserve.device import allow_tf32, is_out_of_memory, make_current, require_working
from gnnserve.engine.served_model import ServedModel
from gnnserve.engine.worker import Worker
from gnnserve.errors import (
    ConfigError,
    DeviceFailedError,
    ModelError,
    ModelRaised,
    Unsuitable,
    summary,
)
from gnnserve.graph.columns import AnyColumn, Column, Shadow
from gnnserve.graph.constraints import Constraints
from gnnserve.graph.edge_search import build_indexes
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Array, compile_kernels
from gnnserve.graph.store import Direction, Graph
from gnnserve.graph.view import GraphView
from gnnserve.live.live_graph import LiveGraph
from gnnserve.metrics import Metrics, Timings
from gnnserve.model.divergence import Diverged, UnexpectedLayer
from gnnserve.model.links import sample_scores
from gnnserve.model.servable import Servable
from gnnserve.plans.placement import MemoryBudget, MemoryTier
from gnnserve.plans.plan import Plan
from gnnserve.progress import phase

log = logging.getLogger("gnnserve")


@dataclass(frozen=True)
class SharedFeatures:
    """`SharedFeatures` tells a reload which features the graph in service holds already.

    Attributes:
        base: This is the base graph that is in service. Each of its attribute arrays is already
            loaded into a column.
        tier: This says whether those columns are on the device, in host memory or in mapped files.
    """

    base: Graph
    tier: MemoryTier

    def includes(self, array: Array) -> bool:
        return any(array is own for own in self.base.attribute_arrays)


@dataclass(frozen=True)
class Warmer:
    """A `Warmer` warms up each model that a server loads, with the same settings and budget."""

    config: Config
    budget: MemoryBudget
    metrics: Metrics
    worker: Worker

    def warm(
        self, servable: Servable, base: Graph, shared: SharedFeatures | None = None
    ) -> tuple[ServedModel, LiveGraph]:
        """Return a warm model, and a graph at `base` that the model subscribes to.

        `base` is the model's own graph, or a later version of it.

        Raises:
            ConfigError: The settings cannot be honoured for this model.
            ModelError: The model cannot serve this graph.
        """
        config = self.config
        make_current(self.budget.device)
        torch.set_num_threads(self.worker.max_threads)
        constraints = find_constraints(servable, allow_nan=config.allow_nan)
        packed_graph: Graph | None = servable.bound.graph
        if base.nodes is servable.bound.graph.nodes:
            packed_graph = None
            servable = servable.on(base)
        else:
            constraints.require_met_by(base, servable.bound.graph)
            servable = servable.on_later_graph(base)
        if shared and not any(map(shared.includes, servable.bound.graph.attribute_arrays)):
            shared = None

        # A plan may prove unsuitable only during warm-up, when it first runs on every node. A safer
        # one is then chosen. The whole plan is never unsuitable, so the loop ends.
        ruled_out: dict[str, str] = {}
        while True:
            plan = self._choose(servable, shared, packed_graph, ruled_out)
            try:
                return self._warm_with(plan, servable, constraints, shared)
            except Unsuitable as obstacle:
                what = "The compiled model" if plan.is_compiled else f"Plan {plan.name}"
                log.warning("%s will not do after all, because %s", what, obstacle)
                ruled_out[COMPILED if plan.is_compiled else plan.name] = str(obstacle)
                if isinstance(obstacle.__cause__, UnexpectedLayer):
                    ruled_out["subgraph"] = str(obstacle)

    def _choose(
        self,
        servable: Servable,
        shared: SharedFeatures | None,
        packed_graph: Graph | None,
        ruled_out: dict[str, str],
    ) -> Plan:
        config = self.config
        device = self.budget.device
        tier = shared.tier if shared else None
        allow_tf32(device, False)  # TF32's rounding would upset the probe's comparisons.
        try:
            return choose_plan(servable, config, device, self.budget, tier, packed_graph, ruled_out)
        finally:
            allow_tf32(device, config.tf32)

    def _warm_with(
        self,
        plan: Plan,
        servable: Servable,
        constraints: Constraints,
        shared: SharedFeatures | None,
    ) -> tuple[ServedModel, LiveGraph]:
        device = self.budget.device
        placement = plan.forward.placement
        log.info("Plan %s on %s: %s", plan.name, device, plan.reason)
        log.info("Exactness: %s", plan.exactness)
        if plan.is_compiled:
            log.info("The model is compiled")
        else:
            log.info("The model is not compiled, because %s", plan.why_not_compiled)
        log.info("Memory: %s", placement)

        def hold(array: Array) -> AnyColumn:
            if shared and shared.includes(array):
                # The server already holds this feature in a column, but writes keep changing that
                # column. So the new model warms up on a shadow, which reads the base's mapped file.
                # At the swap, `LiveGraph.take_over` replaces the shadow with the column in service.
                return Shadow(Column(torch.from_numpy(array)))
            return placement.hold_feature(array)

        base = servable.bound.graph
        graph = LiveGraph(base, Features(base, device, hold))
        model = ServedModel(servable, constraints, plan, self.config, self.metrics, self.worker)
        with phase("Warming up"):
            _warm_up(model, graph.view)
        graph.subscribe(model)
        return model, graph


def _warm_up(model: ServedModel, view: GraphView) -> None:
    compile_kernels()
    if model.config.writable:
        # Changes need an index of the edges. Building it now keeps the first change from being
        # slower than the others.
        view.structure.index_edges()
        build_indexes(view.structure)
    timings = Timings()
    try:
        _fill_caches(model, view, timings)
        _warm_up_links(model, view)
    except (ConfigError, DeviceFailedError):
        raise
    except Diverged as error:
        raise Unsuitable("the layers that the model calls depend on the data") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise ConfigError(model.too_large("the graph", error)) from None
        require_working(model.device)
        if model.plan.divisible:
            raise ModelRaised(error, "during warm-up") from None
        raise ModelError(f"the model failed during warm-up: {summary(error)}") from error
    # No caller waited for warm-up, so its times are left out of the metrics. Only its counts of
    # cache hits and misses are recorded.
    timings.seconds.clear()
    model.metrics.record(timings)


def _fill_caches(model: ServedModel, view: GraphView, timings: Timings) -> None:
    counts = {name: view.structure.nodes[name].count for name in model.caches}
    outputs = {
        name: cache.values[: counts[name]] for name, cache in model.caches.items() if cache.enabled
    }
    unfilled = model.plan.warm_up(view, outputs, timings)
    if unfilled is None:
        return
    for name, cache in model.caches.items():
        cache.mark_filled(counts[name])
    for name, rows in unfilled.items():
        model.caches[name].mark_stale(rows, all_due=True)


def _warm_up_links(model: ServedModel, view: GraphView) -> None:
    bound = model.servable.bound
    golden_outputs = {name: z.to(model.device) for name, z in bound.answers.items()}
    scores = sample_scores(bound.model, golden_outputs)
    for link, sample in zip(bound.model.signature.links, scores.values(), strict=True):
        model.score_shapes[link] = tuple(sample.shape[1:])
        if edges := view.structure.edges.get(link.edge_type):
            edges.adjacency(Direction.OUT)  # A ranking needs this to leave out existing edges.
