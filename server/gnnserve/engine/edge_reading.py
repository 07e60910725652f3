"""This module gets the outputs of some edges, for a model that gives a row for each edge."""

from collections.abc import Iterator

import numpy as np

from gnnserve.device import is_out_of_memory
from gnnserve.engine.jobs import Read, Slices
from gnnserve.engine.served_model import ServedModel
from gnnserve.errors import RequestError
from gnnserve.graph.edge_search import ends_of
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.view import GraphView
from gnnserve.halving import run_in_halves
from gnnserve.metrics import Timings
from gnnserve.model.heads import Head
from gnnserve.sampling.blocks import split_by_cost
from gnnserve_client.wire.reasons import Reason

# The scheduler counts each slice as this share of a batch.
_SLICE_SIZE = 1 / 2


async def read_edges(model: ServedModel, read: Read, head: Head, edge_ids: Indices) -> Array:
    """Return the outputs of some ascending edge ids. Raise RequestError under overload."""

    def work(timings: Timings) -> Slices[Array]:
        def compute(block: Indices) -> Array:
            return model.executor.on_safe_plan(
                read.view, lambda plan: plan.compute_edges(read.view, head, block, timings)
            )

        parts: list[Array] = []
        for block in _blocks(model, read.view, head, edge_ids):
            if parts:
                yield
            is_retried = is_out_of_memory if model.plan.divisible else lambda error: False
            for _, outcome in run_in_halves(compute, block, model.device, is_retried=is_retried):
                if not isinstance(outcome, Exception):
                    parts.append(outcome)
                elif is_out_of_memory(outcome):
                    message = model.too_large("the neighbourhood of an edge", outcome)
                    raise RequestError(message, Reason.NEIGHBOURHOOD_TOO_LARGE)
                else:
                    raise outcome
        return np.concatenate(parts)

    return await model.run(read, work, _SLICE_SIZE)


def _blocks(
    model: ServedModel, view: GraphView, head: Head, edge_ids: Indices
) -> Iterator[Indices]:
    """Cut some edges into blocks of about one batch each."""
    _, targets = ends_of(view.structure.edges[head.store_key], edge_ids)
    plan = model.plan
    costs = plan.costs((view.parent or view).structure, head.node_type, targets)
    yield from split_by_cost(edge_ids, costs / plan.batch_edges, 1)
