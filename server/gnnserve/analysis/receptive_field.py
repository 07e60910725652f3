"""Finds how much of the graph a node's answer depends on."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from gnnserve.analysis.trial import Judge, Trial, extractor, rows_of
from gnnserve.errors import Unsuitable
from gnnserve.graph.features import Features
from gnnserve.graph.store import Direction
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
    """The cheapest reach that is exact, and the tolerance that it met. Raises Unsuitable.

    Hops are measured and not searched for, because a far node's effect can be below any tolerance
    on the specimen and still matter on the real graph.
    """
    downstream, upstream = _spread_nan(judge, probe_graphs[0])
    hops = max(trace.depth, downstream, upstream)
    direction_followed = Direction.OUT if upstream else Direction.IN
    if upstream and downstream:
        direction_followed = Direction.BOTH

    features = [Features(probe_graph.graph) for probe_graph in probe_graphs]
    references = [
        judge.plain(f, whole(s.graph)) for f, s in zip(features, probe_graphs, strict=True)
    ]
    if any(each.isfinite().float().mean() < 0.5 for some in references for each in some.values()):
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


def _candidates(hops: int, direction_followed: Direction) -> list[ReceptiveField]:
    """Cheapest first. True degrees cost far less than one more hop."""
    found = [
        ReceptiveField(hops + extra, direction, degrees)
        for direction in (direction_followed, Direction.BOTH)
        for extra in (0, 1)
        for degrees in (Direction.NONE, direction, Direction.BOTH)
    ]
    return list(dict.fromkeys(found))


def _spread_nan(judge: Judge, probe_graph: ProbeGraph) -> tuple[int, int]:
    """Poison the middle of the one-way path. Returns how far the NaN went, with and against it."""
    model, graph, radius = judge.model, probe_graph.graph, len(probe_graph.path) // 2
    features, everything = Features(graph), whole(graph)
    common = int(probe_graph.apart[-1]) + 1  # the rows that every type has

    def spoiled(outputs: Outputs) -> Any:
        return np.any([_has_nan(each)[:common] for each in outputs.values()], axis=0)

    clean = spoiled(judge.plain(features, everything))
    batch = judge.cast(gather(features, everything))
    middle, apart = int(probe_graph.path[radius]), probe_graph.apart[~clean[probe_graph.apart]]
    for values in (each for attributes in batch.nodes.values() for each in attributes.values()):
        if values.is_floating_point():
            values[middle] = torch.nan
    lengths = {(nodes.count,) for nodes in graph.nodes.values()}
    culprits: list[str] = []

    def watch(name: str, layer: Module, args: Any, kwargs: Any, result: Any) -> None:
        """Blame a module that is given clean rows for the other components, and spoils them."""
        given, made = (
            [_has_nan(t)[apart].any() for t in tensors_in(values) if t.shape[:1] in lengths]
            for values in ((args, kwargs), result)
        )
        if given and not any(given) and any(made):
            culprits.append(f"{name or 'forward'} ({type(layer).__name__})")

    try:
        with ExitStack() as hooks:
            for name, layer in model.module.named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(
                        layer.register_forward_hook(partial(watch, name), with_kwargs=True)
                    )
            poisoned = spoiled(model.run(model.feed(batch))) & ~clean
    except Exception:  # it refuses NaN, so the count of propagations must do
        return 0, 0

    if poisoned[apart].any():
        raise Unsuitable(
            f"{culprits[0] if culprits else 'the model'} mixes rows that no edge joins"
        )
    offsets = np.flatnonzero(poisoned[probe_graph.path]) - radius
    if np.abs(offsets).max(initial=0) == radius:
        raise Unsuitable(f"a node affects answers {radius} or more hops away")
    return int(offsets.max(initial=0)), int(-offsets.min(initial=0))


def _has_nan(values: Tensor) -> Any:
    """Whether each row has a NaN, as an array."""
    return values.to_dense().isnan().reshape(len(values), -1).any(dim=1).numpy()
