"""This module makes a safer plan, for a running server whose plan has turned out to be wrong.

A safer plan assumes less about the model. It runs the model itself, with no optimisation, and keeps
nothing but outputs.
"""

from gnnserve.graph.overlay import AnyGraph
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.plans.forward import HostOutputs
from gnnserve.plans.plan import Grounds, LocalPlan, Plan
from gnnserve.plans.subgraph_plan import SubgraphPlan
from gnnserve.plans.whole_plan import WholePlan
from gnnserve.sampling.sampler import ReceptiveField, Sampler
from gnnserve.sampling.subgraph import Targets


def safer_plan(plan: Plan, graph: AnyGraph, reason: str, *, is_field_right: bool) -> Plan:
    """Return the fastest plan that is safer than `plan`.

    `is_field_right` says whether the plan's receptive field may still be trusted. If it may not,
    the result is the whole plan. Should the graph be too large for that, reads then fail with an
    error, which is better than a wrong answer.
    """
    is_plain = not plan.is_compiled and not plan.forward.trimmed.optimisations
    is_plain_subgraph_plan = isinstance(plan, SubgraphPlan) and is_plain
    if not is_field_right or is_plain_subgraph_plan or not isinstance(plan, LocalPlan):
        return plain_whole_plan(plan, reason)
    field = plan.receptive_field
    forward = plan.forward.without_optimisations()
    grounds = Grounds("tested", reason, "the server has moved to a safer plan")
    return SubgraphPlan(forward, Sampler(graph.base, field), grounds)


def compute_plainly(
    plan: Plan, view: GraphView, targets: Targets, field: ReceptiveField, max_edges: float
) -> HostOutputs:
    """Run a plan's model on a subgraph that is extracted anew, with no optimisations."""
    plain = plan.forward.without_optimisations()
    subgraph = Sampler(view.structure, field).extract(targets, min(max_edges, plain.max_edges))
    outputs = plain.run(view, subgraph, Timings())
    return {name: outputs[name] for name in targets}


def plain_whole_plan(plan: Plan, reason: str) -> Plan:
    """Return a plan that runs the same model on the whole graph, with no optimisations."""
    return WholePlan(plan.forward.without_optimisations(), None, reason)
