"""This module finds a model's receptive field: the part of the graph that an answer depends on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnserve.analysis.indices import uses_degree_as_index
from gnnserve.analysis.proof.verdict import Proof
from gnnserve.analysis.trial import AllOutputs, Judge, Trial, final_outputs, rows_of
from gnnserve.errors import ModelRaised, Unsuitable
from gnnserve.graph.features import Features
from gnnserve.graph.store import Direction
from gnnserve.model.accuracy import Outputs
from gnnserve.model.optimisations import Optimisations, TrimmedModel
from gnnserve.sampling.batch import gather
from gnnserve.sampling.probe_graph import ProbeGraph
from gnnserve.sampling.sampler import ReceptiveField, Sampler
from gnnserve.sampling.subgraph import whole


def allowed_fields(
    proof: Proof, min_hops: int, also_followed: Direction = Direction.NONE
) -> list[ReceptiveField]:
    """Return the receptive fields that cover everything the model reads, cheapest first.

    Some models, such as GCN, read the degrees of a subgraph's outermost nodes. Keeping those true
    degrees costs far less than sampling one more hop, so it comes first.
    """
    dependence = proof.dependence
    hops = max(dependence.hops, min_hops)
    followed = (dependence.followed | also_followed) or Direction.IN
    # A compiled extension may end the whole process if it is given a node type that has no rows.
    has_every_type = proof.program.calls_extension
    fields = [
        ReceptiveField(hops + extra, direction, degrees, has_every_type)
        for direction in (followed, Direction.BOTH)
        for extra in (0, 1)
        for degrees in (Direction.NONE, direction, Direction.BOTH)
    ]
    if uses_degree_as_index(proof.program):
        # With degrees in both directions, a subgraph's stand-in node can have a far higher degree
        # than any real node. That degree would lie past the end of the model's table.
        fields = [field for field in fields if field.degrees is not Direction.BOTH]
    return [field for field in dict.fromkeys(fields) if dependence.lies_within(field)]


def find_receptive_field(
    judge: Judge, proof: Proof, probe_graphs: list[ProbeGraph], references: list[AllOutputs]
) -> tuple[ReceptiveField, float]:
    """Return the cheapest receptive field that is exact, and the tolerance that it met.

    The field is never smaller than the proof requires. As an independent check, the number of hops
    is also measured, by putting a NaN in one node and seeing how far it spreads. Adding hops until
    the outputs are close enough could find too few. A far node's effect can be below any tolerance
    on a small probe graph, and still matter on the real graph.

    `references` holds the outputs of a plain pass over each probe graph.

    Raises:
        Unsuitable: The model is not local, or no receptive field is seen to be exact.
    """
    finals = [final_outputs(reference) for reference in references]
    downstream, upstream = _measure_nan_travel(judge, probe_graphs[0], finals[0])
    if any(map(_is_mostly_not_finite, finals)):
        raise Unsuitable("its outputs on the probe's graph are mostly NaN, which proves nothing")
    followed = Direction.NONE
    if downstream:
        followed |= Direction.IN
    if upstream:
        followed |= Direction.OUT
    fields = allowed_fields(proof, max(judge.trace.depth, downstream, upstream), followed)

    def deviations(field: ReceptiveField) -> Iterator[float]:
        plain = TrimmedModel(judge.model, judge.trace, field, Optimisations())
        for trial in exact_trials(probe_graphs, references, field):
            try:
                yield judge.deviation(plain, trial)
            except Exception as error:
                subgraph = trial.subgraph
                size = f"{subgraph.num_nodes} nodes and {subgraph.num_edges} edges"
                raise ModelRaised(error, f"on a subgraph of {size}") from None

    failures = []
    for tolerance in judge.tolerances:
        for field in fields:
            try:
                if all(deviation <= tolerance for deviation in deviations(field)):
                    return field, tolerance
            except ModelRaised as failure:
                failures.append(failure)
    if failures:
        raise failures[0]
    raise Unsuitable(
        f"its answers on {fields[-1].hops}-hop subgraphs differ from the whole graph's, as when a"
        " model reads the graph's size, a statistic of it, or a node's position"
    )


def exact_trials(
    probe_graphs: list[ProbeGraph], references: list[AllOutputs], field: ReceptiveField
) -> Iterator[Trial]:
    """Yield trials of the probe graphs' subgraphs, which expect the whole graphs' outputs."""
    for probe_graph, reference in zip(probe_graphs, references, strict=True):
        features = Features(probe_graph.graph)
        sampler = Sampler(probe_graph.graph, field)
        for targets in probe_graph.batches(final_outputs(reference)):
            yield Trial(features, sampler.extract(targets), rows_of(reference, targets))


def _is_mostly_not_finite(outputs: Outputs) -> bool:
    return any(output.isfinite().float().mean() < 0.5 for output in outputs.values())


def _measure_nan_travel(
    judge: Judge, probe_graph: ProbeGraph, reference: Outputs
) -> tuple[int, int]:
    """Put NaN in the middle node of the probe graph's one-way path, and see which outputs get it.

    Return how many hops the NaN travelled along the path's edges, and how many against them.

    Raises:
        Unsuitable: The NaN reached an end of the path, or a node that no edges join to the path.
    """
    model = judge.model
    graph = probe_graph.graph
    radius = len(probe_graph.path) // 2
    # Row i of every node type is checked for NaN together, so the outputs must be cut to one
    # length. The types have different numbers of nodes, so only the first rows, which every type
    # has, are used.
    num_common_rows = int(probe_graph.apart[-1]) + 1

    def rows_with_nan(outputs: Outputs) -> Any:
        return np.any([_has_nan(output)[:num_common_rows] for output in outputs.values()], axis=0)

    # Some outputs may be NaN even before we put a NaN in the input. Those rows cannot show how far
    # our NaN spreads, so they are left out.
    already_nan = rows_with_nan(reference)
    unconnected = probe_graph.apart[~already_nan[probe_graph.apart]]

    batch = judge.cast(gather(Features(graph), whole(graph)))
    middle = int(probe_graph.path[radius])
    for attributes in batch.nodes.values():
        for values in attributes.values():
            if values.is_floating_point():
                values[middle] = torch.nan

    try:
        reached = rows_with_nan(model.run(model.feed(batch))) & ~already_nan
    except Exception:
        # The model fails on a NaN input, so nothing can be measured. With 0 hops in each direction,
        # the caller goes by the proof, and by the model's longest chain of `propagate` calls.
        return 0, 0

    if reached[unconnected].any():
        raise Unsuitable("the model mixes rows that no edge joins")
    offsets = np.flatnonzero(reached[probe_graph.path]) - radius
    if np.abs(offsets).max(initial=0) == radius:
        raise Unsuitable(f"a node affects answers {radius} or more hops away")
    return int(offsets.max(initial=0)), int(-offsets.min(initial=0))


def _has_nan(values: Tensor) -> Any:
    """Return a NumPy array that says whether each row has a NaN."""
    return values.to_dense().isnan().reshape(len(values), -1).any(dim=1).numpy()
