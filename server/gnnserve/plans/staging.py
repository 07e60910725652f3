"""The probe's test of the layered plan: does one hop at a time give the reference's outputs?"""

import math

import numpy as np
import torch
from torch import Tensor

from gnnserve.graph.features import Features
from gnnserve.graph.sampler import Sampler
from gnnserve.graph.store import NODE, Graph
from gnnserve.model.accuracy import deviation
from gnnserve.model.stages import StagedModel
from gnnserve.plans.state import LayerState
from gnnserve.plans.trial import Judge

_BLOCKS = 3


def staged_error(judge: Judge, staged: StagedModel, graph: Graph, reference: Tensor) -> float:
    """How far the staged outputs of a small graph's first rows are from `reference`."""
    device, count = reference.device, graph.num_nodes
    features, sampler = Features(graph, device), Sampler(graph, staged.trimmed.reach)
    # One block is a single node, as a request's is. Its neighbourhood is the most cut off.
    order = np.random.default_rng(0).permutation(count)
    blocks = [rows for rows in (order[:1], *np.array_split(order[1:], _BLOCKS)) if len(rows)]
    subgraphs = [sampler.extract(NODE, rows) for rows in blocks]
    tables = [
        torch.full(
            (count, *stage.rows.shape),
            torch.nan,
            dtype=judge.dtype(stage.rows.dtype),
            device=device,
        )
        for stage in staged.kept
    ]
    try:
        state = LayerState(staged, tables, count)
        for depth in range(1, staged.depth + 1):
            outputs = [
                state.advance(judge.cast(features.gather(each)), depth) for each in subgraphs
            ]
        in_order = torch.cat([each for each in outputs if each is not None])[order.argsort()]
    except Exception:
        return math.inf
    return deviation(in_order[: len(reference)], reference)
