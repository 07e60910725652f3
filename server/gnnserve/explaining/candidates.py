"""This module chooses the edges and the feature values that an explanation tries."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gnnserve.engine.jobs import Slices
from gnnserve.errors import TooLargeError
from gnnserve.explaining.saliency import ByAttribute, Guesses, guess
from gnnserve.explaining.subject import Edge, Reset, Subject
from gnnserve.graph.edge_search import edges_at
from gnnserve.graph.kernels import Array
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.store import Direction, EdgeType
from gnnserve.graph.view import GraphView
from gnnserve.plans.plan import Plan
from gnnserve.sampling.batch import gather
from gnnserve.sampling.sampler import ReceptiveField, Sampler, Sampling
from gnnserve.sampling.subgraph import Subgraph
from gnnserve.sizes import MIB

T = TypeVar("T")

# If a neighbourhood has at most this many edges, or feature values, every one of them is tried.
SMALL = 256

# Otherwise this many are tried for each one that is to be reported, and at least the second number.
# The targets' own edges are all tried besides, unless there are over `SMALL` of those too.
_TRIES_A_RESULT = 3
_MIN_TRIES = 32

# Under the `whole` plan, each trial is a pass over the graph. With more edges than this,
# only as many are tried as are to be reported.
_CHEAP_PASS_EDGES = 1 << 14

# Other calls wait for a pass that takes gradients, so it may use only about this much memory. A
# larger neighbourhood is sampled, up to this many times.
_PASS_BYTES = 64 * MIB
_MAX_SAMPLES = 8

# Anything may matter to a model that has no receptive field. This field is then searched.
_ASSUMED_FIELD = ReceptiveField(3, Direction.BOTH, has_every_type=True)


@dataclass
class Candidates:
    """`Candidates` holds what is worth trying, with the likeliest first.

    Attributes:
        neighbourhood: This is all that the answer depends on, or None if that is too large.
        has_every_edge, has_every_feature: These say whether nothing that could matter is left out.
    """

    edges: list[Edge]
    resets: list[Reset]
    neighbourhood: Subgraph | None
    has_every_edge: bool
    has_every_feature: bool


class CandidateSearch:
    """A `CandidateSearch` finds the candidates for one explanation, on the engine thread."""

    def __init__(self, plan: Plan, view: GraphView, subject: Subject, top: int) -> None:
        self._plan = plan
        self._view = view
        self._subject = subject
        self._field = plan.receptive_field or _ASSUMED_FIELD
        footprint = plan.forward.plain_footprint
        pass_bytes = min(_PASS_BYTES, plan.forward.memory_bytes)
        self._max_edges = max(int(pass_bytes / footprint.of(1, 1)), SMALL)
        is_cheap = plan.divisible or view.structure.num_edges <= _CHEAP_PASS_EDGES
        self._few = max(_TRIES_A_RESULT * top, _MIN_TRIES) if is_cheap else top
        self._small = max(SMALL, self._few) if is_cheap else top

    def run(
        self, column: int, means: ByAttribute, removable: Collection[EdgeType]
    ) -> Slices[Candidates]:
        """Choose among the edges of the `removable` types, and the attributes in `means`."""
        model = self._plan.forward.trimmed.model
        edge_scores: dict[Edge, float] = {}
        reset_scores: dict[Reset, float] = {}
        num_edges = num_values = edge_limit = 0
        samplers = self._samplers()
        for sampler in samplers:
            yield
            subgraph = sampler.extract(self._subject.targets)
            batch = gather(self._plan.forward.inputs.features_of(self._view), subgraph)
            guesses = guess(model, self._subject, column, batch, self._field, means)
            by_type = {edge_type: guesses.edges[edge_type] for edge_type in removable}
            num_edges = sum(map(len, by_type.values()))
            edge_limit = self._limit_for(num_edges) + self._favour_own_edges(by_type, subgraph)
            for edge_type, position, score in _best(by_type, edge_limit):
                edge = _edge_at(self._view.structure, subgraph, edge_type, position)
                edge_scores[edge] = max(score, edge_scores.get(edge, 0))
            num_values = sum(int((each >= 0).sum()) for each in guesses.features.values())
            for reset, score in _best_resets(guesses, subgraph, means, self._limit_for(num_values)):
                reset_scores[reset] = max(score, reset_scores.get(reset, 0))

        is_complete = bool(self._plan.receptive_field) and not samplers[0].sampling
        return Candidates(
            _sorted_keys(edge_scores)[:edge_limit],
            _sorted_keys(reset_scores)[: self._limit_for(num_values)],
            subgraph if is_complete else None,
            is_complete and num_edges <= self._small and len(removable) == len(subgraph.edges),
            is_complete and num_values <= self._small,
        )

    def _limit_for(self, count: int) -> int:
        return self._small if count <= self._small else self._few

    def _favour_own_edges(self, scores: dict[EdgeType, Array], subgraph: Subgraph) -> int:
        """Rank the targets' own edges first if they are few, and return how many were raised.

        They usually matter most. And a gradient misses what they do to a mean or to attention.
        """
        counts = {edge_type: subgraph.edges[edge_type].cum_sampled_edges[0] for edge_type in scores}
        if sum(counts.values()) > self._small:
            return 0
        for edge_type, count in counts.items():
            scores[edge_type][:count] = np.inf
        return sum(counts.values())

    def _samplers(self) -> list[Sampler]:
        """Return a sampler of the whole neighbourhood if that fits in a pass, or else of samples.

        A sample keeps as many edges of the first hop as it can, because those matter most.
        """
        if self._fits(whole := self._sampler(None)):
            return [whole]
        targets = self._subject.targets
        degree = max(int(whole.degrees(name, rows).max()) for name, rows in targets.items())
        first = max(min(degree, self._max_edges), 1)
        later = max(self._max_edges // first, 1)

        def sampler(seed: int) -> Sampler:
            return self._sampler(Sampling((first, *[later] * self._field.hops), seed))

        while first * later > 1 and not self._fits(sampler(0)):
            if later > 1:
                later //= 2
            else:
                first //= 2
        count = 1 if degree <= first else min(math.ceil(2 * degree / first), _MAX_SAMPLES)
        return [sampler(seed) for seed in range(count)]

    def _sampler(self, sampling: Sampling | None) -> Sampler:
        return Sampler(self._view.structure, self._field, sampling, keeps_edge_ids=True)

    def _fits(self, sampler: Sampler) -> bool:
        with suppress(TooLargeError):
            sampler.extract(self._subject.targets, self._max_edges)
            return True
        return False


def _best(scores_by_key: dict[T, Array], limit: int) -> list[tuple[T, int, float]]:
    """Return the key, the flat position and the score of each array's best scores of 0 or more."""
    found = []
    for key, scores in scores_by_key.items():
        flat = scores.reshape(-1)
        best = np.argpartition(-flat, limit)[:limit] if len(flat) > limit else range(len(flat))
        found += [(key, int(place), float(flat[place])) for place in best if flat[place] >= 0]
    return found


def _best_resets(
    guesses: Guesses, subgraph: Subgraph, means: ByAttribute, limit: int
) -> list[tuple[Reset, float]]:
    resets = []
    for key, position, score in _best(guesses.features, limit):
        node_type, attribute = key
        assert isinstance(node_type, str)
        index, column = divmod(position, len(means[key]))
        row = int(subgraph.nodes[node_type].n_id[index])
        value = float(guesses.values[key][index, column])
        resets.append((Reset(node_type, row, attribute, column, value, means[key][column]), score))
    return resets


def _sorted_keys(scores: dict[T, float]) -> list[T]:
    return sorted(scores, key=scores.__getitem__, reverse=True)


def _edge_at(graph: Overlay, subgraph: Subgraph, edge_type: EdgeType, position: int) -> Edge:
    """Return one of a subgraph's edges, with the rows that it really joins."""
    block = subgraph.edges[edge_type]
    edge_id = int(block.e_id[position])
    source_index, target_index = block.edge_index[:, position]
    sources = subgraph.nodes[edge_type.source].n_id
    targets = subgraph.nodes[edge_type.target].n_id
    source = int(sources[source_index])
    target = int(targets[target_index])
    # A type's last node may be the stand-in, which takes the place of every end that lies outside
    # the subgraph. The real end is then found among the edges of the other end.
    if subgraph.has_stand_ins and source_index == len(sources) - 1:
        far_rows, edge_ids = edges_at(graph, edge_type, Direction.IN, target)
        source = int(far_rows[edge_ids == edge_id][0])
    elif subgraph.has_stand_ins and target_index == len(targets) - 1:
        far_rows, edge_ids = edges_at(graph, edge_type, Direction.OUT, source)
        target = int(far_rows[edge_ids == edge_id][0])
    return Edge(edge_type, edge_id, source, target)
