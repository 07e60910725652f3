"""This module finds the part of the graph that an edge's output depends on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gnnserve.analysis.proof.kinds import RowTensor
from gnnserve.analysis.proof.verdict import Proof
from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import TOLERANCE, deviation
from gnnserve.model.heads import Head
from gnnserve.model.runner import Model
from gnnserve.plans.edge_outputs import EdgeField, EdgeRows
from gnnserve.sampling.sampler import ReceptiveField

_TRIED_EDGES = 24


def find_edge_field(model: Model, proof: Proof, field: ReceptiveField, graph: Graph) -> EdgeField:
    """Return the cheapest field that the proof allows, and that is exact on a probe graph.

    `field` is the receptive field of the model's joined rows. The model must be on the CPU.
    """
    heads = [head for head in model.signature.heads if head.is_by_edge]
    nearer = EdgeField(replace(field, hops=max(field.hops - 1, 1)), is_from_both_ends=True)
    if (
        heads
        and _is_proven(proof, len(heads), nearer.field)
        and _passes(model, heads, nearer, graph)
    ):
        return nearer
    return EdgeField(replace(field, hops=max(field.hops, 1)), is_from_both_ends=False)


def _is_proven(proof: Proof, num_heads: int, field: ReceptiveField) -> bool:
    """Return whether what each edge reads at its two ends lies within a field of each end."""
    if not proof.holds:
        return False
    kinds = {
        value: kind
        for operation, results in proof.results.items()
        for value, kind in zip(operation.results, results, strict=False)
    }
    # `heads.join` ends the program with one sum for each head that has a row for each edge.
    sums = [operation for operation in proof.program.operations if operation.name == "index_add"]
    edge_rows = [kinds.get(operation.arguments["source"]) for operation in sums[-num_heads:]]
    return all(
        isinstance(kind, RowTensor)
        and all((it.source | it.target).lies_within(field) for it in kind.segments)
        for kind in edge_rows
    )


def _passes(model: Model, heads: Sequence[Head], edge_field: EdgeField, graph: Graph) -> bool:
    features = Features(graph)
    reference = model.run_heads(model.feed_whole(graph))
    rng = np.random.default_rng(0)
    for head in heads:
        count = graph.edges[head.store_key].count
        for edge_ids in rng.integers(count, size=(_TRIED_EDGES, 1)):
            subgraph = edge_field.extract(graph, head.store_key, edge_ids)
            actual = EdgeRows.on(model, features, subgraph).of(head, edge_ids)
            if deviation(actual, reference[head][edge_ids]) > TOLERANCE / 5:
                return False
    return True
