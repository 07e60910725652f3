"""This module compares the answers of the plan that will serve with the `expect` of `pack`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from gnnserve.analysis.choose import choose_plan
from gnnserve.config import Config
from gnnserve.device import CPU, is_out_of_memory
from gnnserve.errors import ModelError
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.store import NODE
from gnnserve.graph.view import GraphView
from gnnserve.halving import run_in_halves
from gnnserve.metrics import Timings
from gnnserve.model.accuracy import TOLERANCE, deviation, worst_row
from gnnserve.model.divergence import Diverged, UnexpectedLayer
from gnnserve.model.heads import Head
from gnnserve.model.labelling import option_for
from gnnserve.model.servable import Servable
from gnnserve.plans.forward import HostOutputs
from gnnserve.plans.plan import Plan
from gnnserve.plans.safer import plain_whole_plan, safer_plan
from gnnserve.progress import phase

_MAX_BATCH_NODES = 64
_MIN_BATCHES = 16
# On a large graph, only this many batches are computed for each node type, if the other nodes'
# outputs can be had in a quicker way.
_SAMPLED_BATCHES = 128


def check_expected(servable: Servable, expect: Any, config: Config | None = None) -> None:
    """Check that the plan which will serve a model gives the outputs that the user expects.

    `expect` is a tensor, a dict of tensors by output or by type, or None to check nothing. `config`
    holds the server's settings, if they are known. The check always runs on the CPU.

    Raises:
        ModelError: `expect` has a node type or a shape that the model does not give, or its values
            differ from the plan's.
    """
    if expect is None:
        return
    expected = _expected_tensors(servable, expect)
    # Sampled answers cannot equal `expect`, so the exact plan is checked in their place.
    config = replace(config or Config(), state_dir=None, database=None, fanout=None)
    plan = choose_plan(servable, config, CPU)
    graph = servable.bound.graph
    view = GraphView(Overlay(graph), Features(graph))

    with phase("Comparing with expect"):
        while True:
            try:
                difference = _first_difference(servable, plan, view, expected)
                break
            except Diverged as error:  # A server would move to a safer plan here too.
                is_field_right = not isinstance(error, UnexpectedLayer)
                plan = safer_plan(plan, graph, "", is_field_right=is_field_right)
        if not difference:
            return
        if plan.divisible and _is_whole_plan_right(servable, plan, view, expected):
            raise ModelError(
                f"the answers of plan {plan.name} {difference}, although the model gives expect on"
                " the whole graph. Serve it with plan='whole' or --plan whole, and pack it without"
                f" expect. The plan was chosen because {plan.reason}"
            )
    raise ModelError(
        f"the model's answers {difference}. Was expect computed in eval mode, on this data after"
        f" its transforms, from these inputs: {', '.join(servable.bound.model.signature.inputs)}?"
    )


def _is_whole_plan_right(
    servable: Servable, plan: Plan, view: GraphView, expected: dict[Head, torch.Tensor]
) -> bool:
    try:
        return not _first_difference(servable, plain_whole_plan(plan, ""), view, expected)
    except Exception as error:
        if is_out_of_memory(error):
            return False
        raise


def _first_difference(
    servable: Servable, plan: Plan, view: GraphView, expected: dict[Head, torch.Tensor]
) -> str | None:
    """Return words such as "differ from expect by 0.3, most at node 7", or None if all agree."""
    graph = servable.bound.graph
    for head, outputs in _head_outputs(servable, plan, view, list(expected)):
        actual = torch.from_numpy(outputs)
        difference = deviation(actual, expected[head])
        if difference > TOLERANCE:
            row = worst_row(actual, expected[head])
            worst = f"edge {row}"
            if not head.is_by_edge:
                worst = f"{head.node_type} {graph.nodes[head.node_type].ids.id_of(row)!r}"
            within = f" in {head}" if head.name else ""
            return f"differ from expect by {difference:.2g}, most at {worst}{within}"
    return None


def _expected_tensors(servable: Servable, expect: Any) -> dict[Head, torch.Tensor]:
    """Return `expect` as CPU tensors by head. Raise ModelError for a wrong key or shape."""
    bound = servable.bound
    names = list(bound.model.signature.outputs)
    if names and isinstance(expect, tuple | list) and len(expect) == len(names):
        raise ModelError(f"expect must be a dict by the outputs' names, which are {names}")
    if isinstance(expect, Mapping) and not (names or bound.model.signature.typed):
        expect = expect.get(NODE, expect) if len(expect) == 1 else expect
    tensors = {}
    for head in bound.heads:
        values = option_for(head, bound, "expect", expect)
        if isinstance(values, Mapping):
            raise ModelError(f"expect has {list(values)}, but the model gives one tensor")
        if values is None:
            continue
        tensors[head] = torch.as_tensor(values).detach().cpu()
        shape = [bound.graph.stores[head.store_key].count, *head.shape]
        if list(tensors[head].shape) != shape:
            which = str(head).removeprefix("output") if not head.name else f" as {head}"
            raise ModelError(
                f"expect has shape {list(tensors[head].shape)}, but the model gives {shape}{which}"
            )
    return tensors


def _head_outputs(
    servable: Servable, plan: Plan, view: GraphView, heads: list[Head]
) -> Iterator[tuple[Head, Array]]:
    """Yield some heads' outputs for all their nodes or edges, as a plan computes them."""
    of_nodes = [head for head in heads if not head.is_by_edge]
    shapes = {
        name: (view.structure.nodes[name].count, *servable.bound.answers[name].shape[1:])
        for name in (head.node_type for head in of_nodes)
    }
    for name, rows in _outputs_of(plan, view, shapes):
        yield from ((head, head.of(rows)) for head in of_nodes if head.node_type == name)
    for head in heads:
        if head.is_by_edge and (count := view.structure.edges[head.store_key].count):
            blocks = np.array_split(np.arange(count), min(count, _SAMPLED_BATCHES))
            yield (
                head,
                np.concatenate([plan.compute_edges(view, head, it, Timings()) for it in blocks]),
            )


def _outputs_of(
    plan: Plan, view: GraphView, shapes: dict[str, tuple[int, ...]]
) -> Iterator[tuple[str, Array]]:
    """Yield each node type's outputs twice.

    They first come from warm-up, or else from a pass over the whole graph if that fits. They come
    again once the plan has recomputed some of them in batches.
    """
    outputs: HostOutputs = {
        name: torch.empty(shape, dtype=plan.forward.dtype).numpy() for name, shape in shapes.items()
    }
    is_filled = plan.warm_up(view, outputs, Timings()) is not None
    if not is_filled:
        is_filled = _fill_in_one_pass(plan, view, outputs)
    if is_filled:
        yield from outputs.items()
    if not plan.divisible:
        return

    rng = np.random.default_rng(0)
    for name, values in outputs.items():
        batches = small_batches(rng.permutation(len(values)))
        for batch in batches[:_SAMPLED_BATCHES] if is_filled else batches:
            for part, outcome in run_in_halves(partial(_compute, plan, view, name), batch, CPU):
                if not isinstance(outcome, Exception):
                    values[part] = outcome
                elif not is_filled or not is_out_of_memory(outcome):
                    raise outcome
        yield name, values


def small_batches(rows: Indices) -> list[Indices]:
    """Split rows into batches such as callers send.

    One batch of every node would be the whole graph, and could not show that a subgraph is too
    small.
    """
    num_batches = max(len(rows) // _MAX_BATCH_NODES + 1, _MIN_BATCHES)
    return np.array_split(rows, min(num_batches, len(rows)))


def _compute(plan: Plan, view: GraphView, node_type: str, rows: Indices) -> Array:
    return plan.compute(view, {node_type: rows}, Timings())[node_type]


def _fill_in_one_pass(plan: Plan, view: GraphView, outputs: HostOutputs) -> bool:
    """Fill in every node's output by a pass over the whole graph. Return False if it is too big."""
    try:
        plain_whole_plan(plan, "").warm_up(view, outputs, Timings())
    except Exception as error:
        if is_out_of_memory(error):
            return False
        raise
    return True
