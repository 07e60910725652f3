"""This module tests whether a model gives the right outputs when it runs one hop at a time."""

from functools import partial

import numpy as np
import torch

from gnnserve.analysis.trial import AllOutputs, Judge, deviation_from, target_rows
from gnnserve.graph.columns import Column
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Indices
from gnnserve.graph.store import Graph
from gnnserve.model.layerwise import LayerwiseModel
from gnnserve.plans.layer_state import LayerState
from gnnserve.sampling.batch import gather
from gnnserve.sampling.sampler import Sampler
from gnnserve.sampling.subgraph import Targets

_BLOCKS = 2


def layerwise_deviation(
    judge: Judge, layerwise: LayerwiseModel, graph: Graph, reference: AllOutputs
) -> float:
    """Run the model on a small graph one depth at a time, and return its deviation.

    The deviation is from `reference`, which need not cover every node. If it has n rows for a node
    type, the first n nodes of that type are compared. The model's errors pass through.
    """
    device = next(iter(reference.values())).device
    features = Features(graph, device)
    sampler = Sampler(graph, layerwise.trimmed.receptive_field)
    rng = np.random.default_rng(0)
    orders = {name: _last_row_first(nodes.count, rng) for name, nodes in graph.nodes.items()}
    subgraphs = [sampler.extract(block) for block in _blocks(orders)]
    tensors = _nan_tensors(judge, layerwise, graph, device)
    state = LayerState(layerwise, [Column(tensor) for tensor in tensors])
    for depth in range(1, layerwise.depth):
        for subgraph in subgraphs:
            state.advance(judge.cast(gather(features, subgraph)), depth)

    # A run for the last depth goes through every layer, and gives the model's outputs.
    block_outputs = []
    for subgraph in subgraphs:
        run = partial(state.advance, judge.cast(gather(features, subgraph)), layerwise.depth)
        block_outputs.append(target_rows(judge.watch(run), subgraph))
    actual = {}
    for name, expected in reference.items():
        if all(name in outputs for outputs in block_outputs):
            shuffled = torch.cat([outputs[name] for outputs in block_outputs])
            positions = orders[name.node_type].argsort()
            actual[name] = shuffled[positions[: len(expected)]]
    return deviation_from(reference, actual)


def _last_row_first(count: int, rng: np.random.Generator) -> Indices:
    """Return the rows in random order, except that the last row comes first."""
    return np.append(np.arange(count)[-1:], rng.permutation(max(count - 1, 0)))


def _blocks(orders: dict[str, Indices]) -> list[Targets]:
    """Split the rows of every node type into blocks of targets, keeping the order given.

    The first rows form a block of their own. In a probe graph they are isolated nodes, so the model
    meets a subgraph with no edges. The second row of each type is a block by itself, like a request
    for one node. Such a block is the likeliest to show that a layer reads beyond one hop.
    """
    blocks = [{name: order[:1] for name, order in orders.items()}]
    blocks += [{name: order[1:2]} for name, order in orders.items()]
    splits = {name: np.array_split(order[2:], _BLOCKS) for name, order in orders.items()}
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
