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
from gnnserve.graph.columns import Column, Shadow
from gnnserve.graph.edge_search import build_indexes
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import compile_kernels
from gnnserve.graph.selection import Selection
from gnnserve.graph.store import Direction, Graph
from gnnserve.graph.view import GraphView
from gnnserve.live.live_graph import LiveGraph
from gnnserve.metrics import Metrics, Timings
from gnnserve.model.divergence import Diverged, UnexpectedLayer
from gnnserve.model.links import sample_scores
from gnnserve.model.servable import Servable
from gnnserve.plans.placement import MemoryBudget, Neighbours
from gnnserve.plans.plan import Plan
from gnnserve.progress import phase

log = logging.getLogger("gnnserve")


@dataclass(frozen=True)
class Warmer:
    """A `Warmer` warms up each model that a server loads, with the same settings and budget."""

    config: Config
    budget: MemoryBudget
    metrics: Metrics

    def warm(
        self,
        servable: Servable,
        worker: Worker,
        neighbours: Neighbours,
        features: Features | None = None,
    ) -> tuple[ServedModel, LiveGraph]:
        """Return a warm model, and a graph at `neighbours.graph` that the model subscribes to.

        That base is the model's own graph, or a later version of it. `features` holds its values,
        if the server has them already.

        Raises:
            ConfigError: The settings cannot be honoured for this model.
            ModelError: The model cannot serve this graph.
        """
        base = neighbours.graph
        assert base
        make_current(self.budget.device)
        torch.set_num_threads(worker.max_threads)
        self.budget.neighbours = neighbours
        constraints = find_constraints(servable, allow_nan=self.config.allow_nan)
        selection = servable.select()
        packed_graph = servable.bound.graph
        is_packed = all(it.ids is packed_graph.nodes[name].ids for name, it in base.nodes.items())
        if not is_packed:
            constraints.require_met_by(base, packed_graph)
        servable = servable.on_later_graph(base)

        # A plan may prove unsuitable only during warm-up, when it first runs on every node. A safer
        # one is then chosen. The whole plan is never unsuitable, so the loop ends.
        ruled_out: dict[str, str] = {}
        while True:
            plan = self._choose(servable, selection, None if is_packed else packed_graph, ruled_out)
            _log_choice(servable.name, plan, is_alone=not self.config.models)
            hold = plan.forward.placement.hold_feature
            graph = LiveGraph(base, features or Features(base, self.budget.device, hold))
            model = ServedModel(
                servable, selection, constraints, plan, self.config, self.metrics, worker
            )
            try:
                with phase("Warming up"):
                    _warm_up(model, graph.view)
                graph.subscribe(model)
                self.budget.neighbours = Neighbours()  # This lets the base be freed in its time.
                return model, graph
            except Unsuitable as obstacle:
                what = "The compiled model" if plan.is_compiled else f"Plan {plan.name}"
                log.warning("%s will not do after all, because %s", what, obstacle)
                ruled_out[COMPILED if plan.is_compiled else plan.name] = str(obstacle)
                if isinstance(obstacle.__cause__, UnexpectedLayer):
                    ruled_out["subgraph"] = str(obstacle)
            del model, graph  # The next plan needs their memory.

    def _choose(
        self,
        servable: Servable,
        selection: Selection,
        packed_graph: Graph | None,
        ruled_out: dict[str, str],
    ) -> Plan:
        config = self.config
        device = self.budget.device
        allow_tf32(device, False)  # TF32's rounding would upset the probe's comparisons.
        try:
            return choose_plan(
                servable, config, device, self.budget, selection, packed_graph, ruled_out
            )
        finally:
            allow_tf32(device, config.tf32)


def shadows_of(base: Graph, device: torch.device) -> Features:
    """Return features that read the base's own files, for a model that warms up at a reload.

    The server already holds these features in columns, but writes keep changing those columns.
    """
    return Features(base, device, lambda array: Shadow(Column(torch.from_numpy(array))))


def _log_choice(name: str, plan: Plan, *, is_alone: bool) -> None:
    if not is_alone:
        log.info("Model %s:", name)
    log.info("Plan %s on %s: %s", plan.name, plan.forward.device, plan.reason)
    log.info("Exactness: %s", plan.exactness)
    if plan.is_compiled:
        log.info("The model is compiled")
    else:
        log.info("The model is not compiled, because %s", plan.why_not_compiled)
    log.info("Memory: %s", plan.forward.placement)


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
