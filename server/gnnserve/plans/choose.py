"""Picks the plan for a model, or refuses a forced one that would be inexact."""

import torch

from gnnserve.config import Config
from gnnserve.device import free_bytes
from gnnserve.errors import ConfigError
from gnnserve.graph.features import Features, home_of
from gnnserve.graph.loader import CachedLoader
from gnnserve.graph.sampler import Reach, Sampler, Sampling
from gnnserve.graph.store import Graph
from gnnserve.model.runner import Model, float_dtype
from gnnserve.model.shortcuts import Shortcuts, TrimmedModel
from gnnserve.model.trace import Trace
from gnnserve.plans.footprint import Footprint
from gnnserve.plans.plan import Forward, Plan
from gnnserve.plans.probe import Probe
from gnnserve.plans.reach import NotLocal
from gnnserve.plans.subgraph import SubgraphPlan
from gnnserve.plans.whole import WholePlan
from gnnserve.progress import step
from gnnserve.resources import free_host_bytes


def choose_plan(model: Model, graph: Graph, config: Config, device: torch.device) -> Plan:
    """Probe the model and move it to `device`. Raises ConfigError or ModelError."""
    probe, reach, reason = None, None, "--plan whole was asked for"
    home = home_of(graph, device)
    with step("Probing the model"):
        try:
            probe = Probe(model, graph, free_host_bytes() // 2)
            reach = probe.find_reach()
        except NotLocal as obstacle:
            reason = f"subgraph would be inexact, because {obstacle}"
            if config.plan == "subgraph" or config.fanout:
                forced = "--fanout" if config.fanout else "--plan subgraph"
                raise ConfigError(f"{forced} is refused: {reason}. Use --plan whole") from None

        local = None if config.plan == "whole" else reach
        sampling = _sampling(config, local) if local else None
        if probe:
            trimmed, footprint = probe.tune(local, sampling, device, home)
        else:
            model.to(device)
            trimmed = TrimmedModel(model, Trace([], []), Reach(0), Shortcuts())
            footprint = Footprint()

    features = Features(graph, device, home)
    memory_bytes = config.batch_memory or free_bytes(device) // 2
    forward = Forward(trimmed, features, footprint, memory_bytes, float_dtype(model.module))
    if local is None:
        return WholePlan(forward, graph, reach, reason)
    sampler = Sampler(graph, local, sampling, leaves=trimmed.shortcuts.direct)
    loader = CachedLoader(sampler, config.cache_size * config.cached_loader)
    reason = f"the model is local: an answer depends on {local}"
    return SubgraphPlan(forward, loader, reason + ", which --fanout samples" * bool(sampling))


def _sampling(config: Config, reach: Reach) -> Sampling | None:
    if config.fanout and len(config.fanout) != reach.hops:
        given = ",".join(map(str, config.fanout))
        raise ConfigError(f"--fanout {given} needs one count a hop, and the model reaches {reach}")
    return Sampling(config.fanout, config.seed) if config.fanout else None
