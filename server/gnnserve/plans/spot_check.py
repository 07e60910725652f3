"""Checks the probe's findings on the real graph, whose hubs no specimen can match."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from gnnserve.errors import TooLargeError
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Indices
from gnnserve.graph.sampler import Reach, Sampler
from gnnserve.graph.store import EDGE, NODE, Graph
from gnnserve.graph.subgraph import whole
from gnnserve.plans.footprint import Footprint
from gnnserve.plans.trial import Judge, Trial, extractor

_HUB_RANKS = (0, 1, 3, 10, 100, 1_000, 10_000)  # by in-degree
_HUBS_CHECKED = 2
_RANDOM_TARGETS = 4


def real_trials(
    judge: Judge, graph: Graph, reach: Reach, footprint: Footprint, limit_bytes: int
) -> list[Trial]:
    """Trials for the largest hubs that fit in memory, and for a few random nodes.

    The reference is a plain pass over the most that fits: the whole graph, a subgraph one hop
    wider, or the same subgraph, which still tests the shortcuts.
    """
    features, limit_bytes = Features(graph), limit_bytes // (2 if judge.float64 else 1)
    fits = footprint.of(graph.num_nodes, graph.num_edges) <= limit_bytes
    everything = judge.plain(features, whole(graph)) if fits else None

    def trials(targets: list[Indices]) -> Iterator[Trial]:
        for rows in targets:
            subgraphs = []
            try:
                for hops in range(reach.hops, reach.hops + (1 if fits else 2)):
                    sampler = Sampler(graph, replace(reach, hops=hops))
                    subgraph = sampler.extract(NODE, rows, limit_bytes / footprint.edge_bytes)
                    footprint.require(subgraph.num_nodes, subgraph.num_edges, limit_bytes)
                    subgraphs.append(subgraph)
            except TooLargeError:
                if not subgraphs:
                    continue
            if everything is None:
                reference = judge.plain(features, subgraphs[-1])[: len(rows)].clone()
            else:
                reference = everything[rows]
            yield Trial(features, extractor(Sampler(graph, reach), rows), reference)

    by_degree = np.argsort(-np.diff(graph.edges[EDGE].incoming.starts), kind="stable")
    hubs = [by_degree[rank : rank + 1] for rank in _HUB_RANKS if rank < len(by_degree)]
    others = np.unique(np.random.default_rng(0).choice(by_degree, _RANDOM_TARGETS))
    return [*islice(trials(hubs), _HUBS_CHECKED), *trials([others])]
