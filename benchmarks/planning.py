"""This module sets up a plan without a server, for the benchmarks that time only its warm-up."""

import torch

from gnnserve.analysis.choose import choose_plan
from gnnserve.config import Config
from gnnserve.graph.features import Features
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.view import GraphView
from gnnserve.model.servable import Servable
from gnnserve.plans.plan import Plan


def plan_and_view(
    servable: Servable, config: Config, device: torch.device
) -> tuple[Plan, GraphView]:
    """Probe the model, and place its graph's features as a server would."""
    plan = choose_plan(servable, config, device)
    graph = servable.bound.graph
    features = Features(graph, device, plan.forward.placement.hold_feature)
    return plan, GraphView(Overlay(graph), features)
