"""Makes a warm engine for a model: at a server's start, and again for each reload."""

import logging
from dataclasses import replace

import torch

from gnnserve.analysis.accepted_changes import find_constraints
from gnnserve.analysis.choose import choose_plan
from gnnserve.config import Config
from gnnserve.device import allow_tf32, is_out_of_memory, make_current
from gnnserve.engine.engine import Engine
from gnnserve.engine.worker import Worker
from gnnserve.errors import ConfigError, ModelError, Unsuitable, summary
from gnnserve.graph.kernels import compile_kernels
from gnnserve.graph.store import Direction, Graph
from gnnserve.metrics import Metrics, Timings
from gnnserve.model.links import sample_scores
from gnnserve.model.servable import Servable
from gnnserve.progress import phase
from gnnserve.resources import usable_cores

log = logging.getLogger("gnnserve")


def warm_engine(
    servable: Servable,
    base: Graph,
    config: Config,
    device: torch.device,
    metrics: Metrics,
    worker: Worker,
) -> Engine:
    """`base` is the model's own graph, or a later version. Raises ConfigError or ModelError."""
    make_current(device)
    torch.set_num_threads(config.threads or min(torch.get_num_threads(), usable_cores()))
    constraints = find_constraints(servable)
    if base.nodes is servable.bound.graph.nodes:
        servable = servable.on(base)
    else:
        constraints.require_met_by(base, servable.bound.graph)
        servable = servable.following(base)

    def attempt(config: Config) -> Engine:
        allow_tf32(device, False)  # the probe must see exact arithmetic
        try:
            plan = choose_plan(servable, config, device)
        finally:
            allow_tf32(device, config.tf32)
        log.info("Plan %s on %s: %s", plan.name, device, plan.reason)
        log.info("Memory: %s", plan.forward.placement)
        engine = Engine(servable, constraints, plan, config, metrics, worker)
        with phase("Warming up"):
            _warm_up(engine)
        return engine

    try:
        return attempt(config)
    except Unsuitable as obstacle:  # what only a pass over every node could show
        if config.plan != "auto":
            raise ConfigError(f"--plan {config.plan} is refused, because {obstacle}") from None
        log.warning("Plan layered will not do after all, because %s", obstacle)
    return attempt(replace(config, plan="subgraph"))


def _warm_up(engine: Engine) -> None:
    nodes, timings = engine.graph.nodes, Timings()
    compile_kernels()
    if engine.config.writable:  # so that the first change costs no more than any other
        engine.graph.settle()
    kept = {k: each.values[: nodes[k].count] for k, each in engine.tables.items() if each.enabled}
    try:
        if engine.plan.warm_up(kept, timings):
            for name, table in engine.tables.items():
                table.filled(nodes[name].count)
        _warm_up_links(engine)
    except (ConfigError, Unsuitable):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise ConfigError(engine.too_large("the graph", error)) from None
        raise ModelError(f"the model failed during warm-up: {summary(error)}") from error
    timings.seconds.clear()  # no caller waited for it
    engine.metrics.record(timings)


def _warm_up_links(engine: Engine) -> None:
    model, answers = engine.servable.bound.model, engine.servable.bound.answers
    scores = sample_scores(model, {name: z.to(engine.device) for name, z in answers.items()})
    for link, sample in zip(model.signature.links, scores.values(), strict=True):
        engine.score_shapes[link] = tuple(sample.shape[1:])
        if edges := engine.graph.edges.get(link.edge_type):  # for ranking to leave out
            edges.adjacency(Direction.OUT)
