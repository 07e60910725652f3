"""Checks the probe's findings on the real graph, whose hubs no specimen can match."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from gnnserve.analysis.trial import Judge, Trial, extractor, rows_of
from gnnserve.errors import TooLargeError
from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.model.optimisations import of_targets
from gnnserve.plans.footprint import Footprint
from gnnserve.sampling.sampler import ReceptiveField, Sampler
from gnnserve.sampling.subgraph import Targets, whole

_HUB_RANKS = (0, 1, 3, 10, 100, 1_000, 10_000)  # by in-degree
_HUBS_CHECKED = 2
_RANDOM_TARGETS = 4


def real_trials(
    judge: Judge,
    graph: Graph,
    node_types: Collection[str],
    receptive_field: ReceptiveField,
    footprint: Footprint,
    limit_bytes: int,
) -> list[Trial]:
    """Trials for the largest hubs that fit in memory, and for a few random nodes.

    The reference is a plain pass over the most that fits: the whole graph, a subgraph one hop
    wider, or the same subgraph, which still tests the shortcuts.
    """
    features, limit_bytes = Features(graph), limit_bytes // (2 if judge.float64 else 1)
    fits = footprint.of(graph.num_nodes, graph.num_edges) <= limit_bytes
    everything = judge.plain(features, whole(graph)) if fits else None

    def trials(batches: list[Targets]) -> Iterator[Trial]:
        for targets in batches:
            subgraphs = []
            try:
                for hops in range(receptive_field.hops, receptive_field.hops + (1 if fits else 2)):
                    sampler = Sampler(graph, replace(receptive_field, hops=hops))
                    subgraph = sampler.extract(targets, limit_bytes / footprint.edge_bytes)
                    footprint.require(subgraph.num_nodes, subgraph.num_edges, limit_bytes)
                    subgraphs.append(subgraph)
            except TooLargeError:
                if not subgraphs:
                    continue
            if everything is None:
                outputs = of_targets(judge.plain(features, subgraphs[-1]), subgraphs[-1])
                reference = {name: each.clone() for name, each in outputs.items()}
            else:
                reference = rows_of(everything, targets)
            yield Trial(features, extractor(Sampler(graph, receptive_field), targets), reference)

    found: list[Trial] = []
    rng, neighbours, others = np.random.default_rng(0), Sampler(graph, ReceptiveField(1)), {}
    for name in node_types:
        rows = np.arange(graph.nodes[name].count)
        by_degree = np.argsort(-neighbours.costs(name, rows), kind="stable")
        hubs = [{name: by_degree[rank : rank + 1]} for rank in _HUB_RANKS if rank < len(rows)]
        found += islice(trials(hubs), max(_HUBS_CHECKED // len(node_types), 1))
        others[name] = np.unique(rng.choice(rows, _RANDOM_TARGETS))
    return [*found, *trials([others])]
