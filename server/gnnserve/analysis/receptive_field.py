"""This module finds a model's receptive field: the part of the graph that an answer depends on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from gnnserve.analysis.trial import Judge, Trial, extractor, rows_of
from gnnserve.errors import Unsuitable
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Indices
from gnnserve.graph.store import Direction, Graph
from gnnserve.model.accuracy import Outputs
from gnnserve.model.optimisations import Optimisations, TrimmedModel
from gnnserve.model.trace import Trace, tensors_in
from gnnserve.sampling.batch import gather
from gnnserve.sampling.probe_graph import ProbeGraph
from gnnserve.sampling.sampler import ReceptiveField, Sampler
from gnnserve.sampling.subgraph import whole


def find_receptive_field(
    judge: Judge, trace: Trace, probe_graphs: list[ProbeGraph]
) -> tuple[ReceptiveField, float]:
    """Return the cheapest receptive field that is exact, and the tolerance that it met.

    The number of hops is measured by putting a NaN in one node and seeing how far it spreads.
    Adding hops until the outputs are close enough could find too few. A far node's effect can be
    below any tolerance on a small probe graph, and still matter on the real graph.

    Raises:
        Unsuitable: The model is not local, or no receptive field is seen to be exact.
    """
    downstream, upstream = _measure_nan_travel(judge, probe_graphs[0])
    hops = max(trace.depth, downstream, upstream)
    if upstream and downstream:
        direction_followed = Direction.BOTH
    elif upstream:
        direction_followed = Direction.OUT
    else:
        direction_followed = Direction.IN

    features = [Features(probe_graph.graph) for probe_graph in probe_graphs]
    references = [
        judge.plain(values, whole(probe_graph.graph))
        for values, probe_graph in zip(features, probe_graphs, strict=True)
    ]
    if any(_is_mostly_not_finite(reference) for reference in references):
        raise Unsuitable("its outputs on the probe's graph are mostly NaN, which proves nothing")

    def trials(receptive_field: ReceptiveField) -> Iterator[Trial]:
        for probe_graph, values, reference in zip(probe_graphs, features, references, strict=True):
            sampler = Sampler(probe_graph.graph, receptive_field)
            for targets in probe_graph.batches(reference):
                yield Trial(values, extractor(sampler, targets), rows_of(reference, targets))

    for tolerance in judge.tolerances:
        for receptive_field in _candidates(hops, direction_followed):
            plain = TrimmedModel(judge.model, trace, receptive_field, Optimisations())
            if judge.passes(plain, trials(receptive_field), tolerance):
                return receptive_field, tolerance
    raise Unsuitable(
        f"its answers on {hops + 1}-hop subgraphs differ from the whole graph's, as when a model"
        " reads the graph's size, a statistic of it, or a node's position"
    )


def _is_mostly_not_finite(outputs: Outputs) -> bool:
    return any(output.isfinite().float().mean() < 0.5 for output in outputs.values())


def _candidates(hops: int, direction_followed: Direction) -> list[ReceptiveField]:
    """Return the receptive fields to try, with the cheapest first.

    Some models, such as GCN, read the degrees of a subgraph's outermost nodes. Keeping those true
    degrees costs far less than sampling one more hop, so it is tried first.
    """
    found = [
        ReceptiveField(hops + extra, direction, degrees)
        for direction in (direction_followed, Direction.BOTH)
        for extra in (0, 1)
        for degrees in (Direction.NONE, direction, Direction.BOTH)
    ]
    return list(dict.fromkeys(found))


def _measure_nan_travel(judge: Judge, probe_graph: ProbeGraph) -> tuple[int, int]:
    """Put NaN in the middle node of the probe graph's one-way path, and see which outputs get it.

    Return how many hops the NaN travelled along the path's edges, and how many against them.

    Raises:
        Unsuitable: The NaN reached an end of the path, or a node that no edges join to the path.
    """
    model = judge.model
    graph = probe_graph.graph
    features = Features(graph)
    whole_graph = whole(graph)
    radius = len(probe_graph.path) // 2
    # Row i of every node type is checked for NaN together, so the outputs must be cut to one
    # length. The types have different numbers of nodes, so only the first rows, which every type
    # has, are used.
    num_common_rows = int(probe_graph.apart[-1]) + 1

    def rows_with_nan(outputs: Outputs) -> Any:
        return np.any([_has_nan(output)[:num_common_rows] for output in outputs.values()], axis=0)

    # Some outputs may be NaN even before we put a NaN in the input. Those rows cannot show how far
    # our NaN spreads, so they are left out.
    already_nan = rows_with_nan(judge.plain(features, whole_graph))
    unconnected = probe_graph.apart[~already_nan[probe_graph.apart]]

    batch = judge.cast(gather(features, whole_graph))
    middle = int(probe_graph.path[radius])
    for attributes in batch.nodes.values():
        for values in attributes.values():
            if values.is_floating_point():
                values[middle] = torch.nan

    try:
        with _finding_culprits(model.module, graph, unconnected) as culprits:
            reached = rows_with_nan(model.run(model.feed(batch))) & ~already_nan
    except Exception:
        # The model fails on a NaN input, so nothing can be measured. With 0 hops in each direction,
        # the caller falls back on the length of the model's longest chain of `propagate` calls.
        return 0, 0

    if reached[unconnected].any():
        culprit = culprits[0] if culprits else "the model"
        raise Unsuitable(f"{culprit} mixes rows that no edge joins")
    offsets = np.flatnonzero(reached[probe_graph.path]) - radius
    if np.abs(offsets).max(initial=0) == radius:
        raise Unsuitable(f"a node affects answers {radius} or more hops away")
    return int(offsets.max(initial=0)), int(-offsets.min(initial=0))


@contextmanager
def _finding_culprits(module: Module, graph: Graph, unconnected: Indices) -> Iterator[list[str]]:
    """Yield a list that collects the names of the modules that put NaN in the `unconnected` rows.

    Those rows have no path to the node that was given a NaN. So a module that spreads NaN to them
    mixes unconnected nodes, as a norm over the whole graph does. A module is blamed if those rows
    are free of NaN in its per-node inputs, but not in its result.
    """
    node_counts = {(nodes.count,) for nodes in graph.nodes.values()}
    culprits: list[str] = []

    def nan_flags(value: Any) -> list[bool]:
        per_node = [tensor for tensor in tensors_in(value) if tensor.shape[:1] in node_counts]
        return [_has_nan(tensor)[unconnected].any() for tensor in per_node]

    def watch(name: str, layer: Module, args: Any, kwargs: Any, result: Any) -> None:
        in_inputs = nan_flags((args, kwargs))
        in_result = nan_flags(result)
        if in_inputs and not any(in_inputs) and any(in_result):
            culprits.append(f"{name or 'forward'} ({type(layer).__name__})")

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hook = layer.register_forward_hook(partial(watch, name), with_kwargs=True)
                hooks.enter_context(hook)
        yield culprits


def _has_nan(values: Tensor) -> Any:
    """Return a NumPy array that says whether each row has a NaN."""
    return values.to_dense().isnan().reshape(len(values), -1).any(dim=1).numpy()
