"""This module tests whether a model gives the right outputs when it runs one hop at a time."""

import math

import numpy as np
import torch

from gnnserve.analysis.trial import Judge
from gnnserve.graph.columns import Column
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Indices
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import Outputs, worst_deviation
from gnnserve.model.layerwise import LayerwiseModel
from gnnserve.plans.layer_state import LayerState
from gnnserve.sampling.batch import gather
from gnnserve.sampling.sampler import Sampler
from gnnserve.sampling.subgraph import Targets

_BLOCKS = 3


def layerwise_error(
    judge: Judge, layerwise: LayerwiseModel, graph: Graph, reference: Outputs
) -> float:
    """Run the model on a small graph one depth at a time, and return its deviation.

    The deviation is from `reference`, which need not cover every node. If it has n rows for a node
    type, the first n nodes of that type are compared. A run that fails gives infinity.
    """
    device = next(iter(reference.values())).device
    features = Features(graph, device)
    sampler = Sampler(graph, layerwise.trimmed.receptive_field)
    rng = np.random.default_rng(0)
    orders = {name: rng.permutation(nodes.count) for name, nodes in graph.nodes.items()}
    subgraphs = [sampler.extract(block) for block in _blocks(orders)]
    tensors = _nan_tensors(judge, layerwise, graph, device)
    try:
        state = LayerState(layerwise, [Column(tensor) for tensor in tensors])
        # The depths are computed in order. Only the last depth gives the model's outputs, so only
        # the last value of `block_outputs` is used.
        for depth in range(1, layerwise.depth + 1):
            batches = (judge.cast(gather(features, subgraph)) for subgraph in subgraphs)
            block_outputs = [state.advance(batch, depth) for batch in batches]
        actual = {}
        for name, expected in reference.items():
            shuffled = torch.cat([outputs[name] for outputs in block_outputs])
            positions = orders[name].argsort()
            actual[name] = shuffled[positions[: len(expected)]]
    except Exception:
        return math.inf
    return worst_deviation(actual, reference)


def _blocks(orders: dict[str, Indices]) -> list[Targets]:
    """Split the rows of every node type into blocks of targets, keeping the order given.

    The first row of each type is a block by itself, like a request for one node. Such a block has
    the smallest subgraph, so it is the likeliest to show that a layer reads beyond one hop.
    """
    blocks = [{name: order[:1]} for name, order in orders.items()]
    splits = {name: np.array_split(order[1:], _BLOCKS) for name, order in orders.items()}
    for number in range(_BLOCKS):
        blocks.append({name: parts[number] for name, parts in splits.items()})
    return [block for block in blocks if any(len(rows) for rows in block.values())]


def _nan_tensors(
    judge: Judge, layerwise: LayerwiseModel, graph: Graph, device: torch.device
) -> list[torch.Tensor]:
    """Return a tensor to hold each kept layer output, filled with NaN.

    If a row is read before it has been computed, the NaN reaches the outputs and fails the trial.
    """
    tensors = []
    for layer_output in layerwise.kept:
        rows = layer_output.rows
        shape = (graph.nodes[rows.node_type].count, *rows.shape)
        tensors.append(torch.full(shape, torch.nan, dtype=judge.dtype(rows.dtype), device=device))
    return tensors
