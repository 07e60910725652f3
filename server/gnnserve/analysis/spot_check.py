"""This module checks the probe's findings on a few nodes of the real graph.

A real graph's hubs can have far more neighbours than any node of the small probe graphs.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from gnnserve.analysis.trial import Judge, Trial, rows_of, target_rows
from gnnserve.errors import TooLargeError
from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.plans.footprint import Footprint
from gnnserve.sampling.sampler import ReceptiveField, Sampler
from gnnserve.sampling.subgraph import Subgraph, Targets, whole

# Hubs are picked by their rank in in-degree, where rank 0 is the largest hub. These ranks are tried
# in turn, until enough hubs are found whose subgraphs fit in memory.
_HUB_RANKS = (0, 1, 3, 10, 100, 1_000, 10_000)
_RANDOM_TARGETS = 4


def real_trials(
    judge: Judge,
    graph: Graph,
    node_types: Collection[str],
    receptive_field: ReceptiveField,
    footprint: Footprint,
    limit_bytes: int,
    num_hubs: int,
) -> list[Trial]:
    """Return trials for the largest hubs that fit in memory, and for a few random nodes.

    A trial's expected outputs come from a run without optimisations. That run is on the whole graph
    if it fits in memory, or else on a subgraph that is one hop wider than the trial's. If neither
    fits, it is on the trial's own subgraph. Such a trial tests the optimisations, but cannot show
    that the receptive field is too small.
    """
    features = Features(graph)
    if judge.float64:
        # `footprint` estimates a run's memory in the model's own precision. A run in float64 can
        # take twice as much, so the limit is halved.
        limit_bytes //= 2
    whole_outputs = None
    hop_counts = [receptive_field.hops]
    if footprint.of(graph.num_nodes, graph.num_edges) <= limit_bytes:
        whole_outputs = judge.plain(features, whole(graph))
    else:
        hop_counts.append(receptive_field.hops + 1)

    def widest_subgraph(targets: Targets) -> Subgraph | None:
        """Return the targets' widest subgraph that fits in memory, or None if none fits."""
        widest = None
        for hops in hop_counts:
            sampler = Sampler(graph, replace(receptive_field, hops=hops))
            try:
                subgraph = sampler.extract(targets, limit_bytes / footprint.edge_bytes)
                footprint.require(subgraph.num_nodes, subgraph.num_edges, limit_bytes)
            except TooLargeError:
                break
            widest = subgraph
        return widest

    def trials(batches: list[Targets]) -> Iterator[Trial]:
        """Yield a trial for each batch of targets that fits in memory."""
        for targets in batches:
            subgraph = widest_subgraph(targets)
            if subgraph is None:
                continue
            if whole_outputs is None:
                reference = target_rows(judge.plain(features, subgraph), subgraph)
            else:
                reference = rows_of(whole_outputs, targets)
            yield Trial(features, Sampler(graph, receptive_field).extract(targets), reference)

    rng = np.random.default_rng(0)
    one_hop = Sampler(graph, ReceptiveField(1))
    hub_trials: list[Trial] = []
    random_targets = {}
    for name in node_types:
        rows = np.arange(graph.nodes[name].count)
        by_degree = np.argsort(-one_hop.costs(name, rows), kind="stable")
        hubs = [{name: by_degree[rank : rank + 1]} for rank in _HUB_RANKS if rank < len(rows)]
        hubs_per_type = max(num_hubs // len(node_types), 1)
        hub_trials += islice(trials(hubs), hubs_per_type)
        random_targets[name] = np.unique(rng.choice(rows, _RANDOM_TARGETS))
    return [*hub_trials, *trials([random_targets])]
