"""This module finds the ways in which a model is exact when it runs one hop at a time."""

from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from gnnserve.analysis.proof.program import CallId
from gnnserve.analysis.proof.verdict import Proof
from gnnserve.analysis.search import with_fallback
from gnnserve.analysis.trial import AllOutputs, Judge, deviation_from, target_rows
from gnnserve.errors import ModelRaised, Unsuitable
from gnnserve.graph.columns import Column
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Indices
from gnnserve.graph.store import Graph
from gnnserve.model.divergence import Diverged
from gnnserve.model.layerwise import LayerwiseModel, find_layer_outputs
from gnnserve.model.optimisations import Optimisations, TrimmedModel
from gnnserve.model.trace import LayerCall, Propagation, Trace
from gnnserve.plans.hooked_layers import advance, kept_outputs
from gnnserve.plans.layer_state import LayerState
from gnnserve.sampling.batch import gather
from gnnserve.sampling.sampler import Sampler
from gnnserve.sampling.subgraph import Targets

_BLOCKS = 2

# A case is a graph, the outputs that are expected on it, and the largest deviation to allow.
Case: TypeAlias = tuple[Graph, AllOutputs, float]


def find_layerwise_models(
    judge: Judge, proof: Proof, trimmed: TrimmedModel, cases: list[Case]
) -> list[LayerwiseModel]:
    """Return ways to run a model one hop at a time, from the fastest one that is exact.

    Raises:
        Unsuitable: The proof or the cases rule out every way.
    """
    too_many_hops = "some of its hops are not made by a MessagePassing layer"
    if proof.hop_outside_propagate:
        too_many_hops += f": {proof.hop_outside_propagate}"
    if trimmed.receptive_field.hops > trimmed.trace.depth:
        raise Unsuitable(too_many_hops)

    obstacle = Unsuitable("a result of one of its propagations has no row for each node")
    for prefer_layers in (True, False):
        layer_outputs = find_layer_outputs(trimmed.trace, prefer_layers=prefer_layers)
        if layer_outputs is None:
            continue
        depths = {call_id_of(output.call, trimmed.trace): output.depth for output in layer_outputs}
        if proof.rules_out_keeping(depths, trimmed.receptive_field):
            obstacle = Unsuitable(too_many_hops)
            continue
        ways = [
            LayerwiseModel(trimmed.using(optimisations), layer_outputs)
            for optimisations in (*with_fallback(trimmed.optimisations), Optimisations())
        ]
        try:
            return from_first_exact(judge, ways, cases)
        except Unsuitable as failure:
            obstacle = failure
    raise obstacle


def call_id_of(call: LayerCall | Propagation, trace: Trace) -> CallId:
    if isinstance(call, LayerCall):
        return CallId(is_layer=True, number=trace.layer_calls.index(call))
    return CallId(is_layer=False, number=trace.propagations.index(call))


def from_first_exact(
    judge: Judge, ways: list[LayerwiseModel], cases: list[Case]
) -> list[LayerwiseModel]:
    """Return `ways` from the first one that is exact in every case.

    Raises:
        Unsuitable: None is exact. The message says what went wrong with the last, and plainest.
    """
    for position, layerwise in enumerate(ways):
        try:
            if all(
                _deviation(judge, layerwise, graph, reference) <= tolerance
                for graph, reference, tolerance in cases
            ):
                return ways[position:]
            obstacle = Unsuitable("its answers from kept layers differ from the whole graph's")
        except Diverged:
            obstacle = Unsuitable("the layers that the model calls depend on the data")
        except Exception as error:
            obstacle = ModelRaised(error, "when its layers are run one at a time")
    raise obstacle


def _deviation(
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
    state = LayerState(kept_outputs(layerwise), [Column(tensor) for tensor in tensors])
    for depth in range(1, layerwise.depth):
        for subgraph in subgraphs:
            advance(layerwise, state, judge.cast(gather(features, subgraph)), depth)

    # A run for the last depth goes through every layer, and gives the model's outputs.
    block_outputs = []
    for subgraph in subgraphs:
        batch = judge.cast(gather(features, subgraph))
        run = partial(advance, layerwise, state, batch, layerwise.depth)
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
    for _, stage, row_shape, dtype in kept_outputs(layerwise):
        shape = (graph.nodes[stage.node_type].count, *row_shape)
        tensors.append(torch.full(shape, torch.nan, dtype=judge.dtype(dtype), device=device))
    return tensors
