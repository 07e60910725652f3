"""The probe's test of the layered plan: does one hop at a time give the reference's outputs?"""

import math

import numpy as np
import torch

from gnnserve.analysis.trial import Judge
from gnnserve.graph.columns import Column
from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import Outputs, worst_deviation
from gnnserve.model.layerwise import LayerwiseModel
from gnnserve.plans.layer_state import LayerState
from gnnserve.sampling.batch import gather
from gnnserve.sampling.sampler import Sampler

_BLOCKS = 3


def layerwise_error(
    judge: Judge, layerwise: LayerwiseModel, graph: Graph, reference: Outputs
) -> float:
    """How far the staged outputs of a small graph's first rows are from `reference`."""
    device = next(iter(reference.values())).device
    features, sampler = Features(graph, device), Sampler(graph, layerwise.trimmed.receptive_field)
    # Some blocks are a single node, as a request's is. Its neighbourhood is the most cut off.
    rng, counts = np.random.default_rng(0), {name: n.count for name, n in graph.nodes.items()}
    orders = {name: rng.permutation(count) for name, count in counts.items()}
    blocks = [{name: order[:1]} for name, order in orders.items() if len(order)]
    blocks += [
        {name: np.array_split(order[1:], _BLOCKS)[at] for name, order in orders.items()}
        for at in range(_BLOCKS)
    ]
    subgraphs = [sampler.extract(block) for block in blocks if any(map(len, block.values()))]
    tables = [
        torch.full(
            (counts[layer_output.rows.node_type], *layer_output.rows.shape),
            torch.nan,
            dtype=judge.dtype(layer_output.rows.dtype),
            device=device,
        )
        for layer_output in layerwise.kept
    ]
    try:
        state = LayerState(layerwise, list(map(Column, tables)))
        for depth in range(1, layerwise.depth + 1):
            outputs = [
                state.advance(judge.cast(gather(features, each)), depth) for each in subgraphs
            ]
        in_order = {
            name: torch.cat([each[name] for each in outputs])[orders[name].argsort()[: len(wanted)]]
            for name, wanted in reference.items()
        }
    except Exception:
        return math.inf
    return worst_deviation(in_order, reference)
