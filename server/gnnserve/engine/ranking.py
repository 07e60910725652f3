"""This module finds each source's best destinations, by scoring all candidates a tile at a time.

A *tile* is one part of the matrix of scores: a row for each of some candidates, and a column for
each of some sources. Every few milliseconds, the engine thread serves other calls and changes
between two tiles. Only each source's best k scores so far are kept, on the model's device.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import CPU
from gnnserve.engine.jobs import Read, SliceClock, Slices
from gnnserve.engine.leaders import Leaders
from gnnserve.engine.served_model import ServedModel
from gnnserve.graph.adjacency import among
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import alive
from gnnserve.graph.store import Direction
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.model.link import Link
from gnnserve.model.links import as_tensors, score_all
from gnnserve.sampling.blocks import split_by_cost

# These limits keep a tile to a few milliseconds of work on a CPU.
_TILE_PAIRS = 1 << 19
_TILE_DECODED_PAIRS = 1 << 13
_TILE_INPUT_BYTES = 48 << 20
_TILE_SOURCES = 256

# On a GPU, a tile may have this many times as many pairs.
_GPU_FACTOR = 32

# A ranking checks for stale outputs in spans of this many rows.
_SPAN_ROWS = 1 << 18


@dataclass(frozen=True)
class Ranking:
    """A `Ranking` asks for the best destinations. If `candidates` is None, all nodes compete.

    Attributes:
        excluded: No source gets any of these rows.
        attributes: Each of these has a row for each source.
    """

    link: Link
    sources: Indices
    k: int
    candidates: Indices | None
    exclude_existing: bool
    exclude_self: bool
    excluded: Indices
    attributes: dict[str, Array]


class Ranked(NamedTuple):
    """`Ranked` holds the rows and the scores of each source's best destinations.

    Both arrays are [sources, k], best first. An unused place has row -1 and a score of NaN.
    """

    rows: Indices
    scores: Array


async def rank(model: ServedModel, read: Read, ranking: Ranking) -> Ranked:
    """Return each source's best destinations. Raise RequestError if, say, the queue is full."""

    def work(timings: Timings) -> Slices[Ranked]:
        return (yield from Ranker(model, read.view, ranking, timings).slices())

    return await model.run(read, work, slice_size=1)


class Ranker:
    """A `Ranker` carries out one `Ranking`. All its methods run on the engine thread."""

    def __init__(
        self, model: ServedModel, view: GraphView, ranking: Ranking, timings: Timings
    ) -> None:
        self._model = model
        self._view = view
        self._ranking = ranking
        self._timings = timings
        self._link = ranking.link
        self._device = model.device
        self._clock = SliceClock()

    def slices(self) -> Slices[Ranked]:
        ranking = self._ranking
        source_type, _, target_type = self._link.edge_type
        if ranking.candidates is None:
            candidates = alive(self._view.structure.nodes[target_type])
        else:
            candidates = np.unique(ranking.candidates)
        if len(ranking.excluded):
            candidates = candidates[~among(candidates, ranking.excluded)]
        k = min(ranking.k, len(candidates))
        if not k or not len(ranking.sources):
            nothing = np.empty((len(ranking.sources), k), self._model.caches[source_type].dtype)
            return Ranked(nothing.astype(np.int64), nothing)

        distinct = np.unique(ranking.sources)
        as_asked = distinct.searchsorted(ranking.sources)
        source_outputs = []
        for _, z in self._outputs(source_type, distinct, _SPAN_ROWS):
            source_outputs.append(z.copy())
            yield from self._pause_if_due()
        z_src = torch.from_numpy(np.concatenate(source_outputs)[as_asked]).to(self._device)
        scores, places = yield from self._best_of(z_src, candidates, k)
        rows = np.where(scores == -math.inf, -1, candidates[places])
        return Ranked(rows, np.where(rows < 0, np.nan, scores))

    def _best_of(self, z_src: Tensor, candidates: Indices, k: int) -> Slices[tuple[Array, Indices]]:
        """Return each source's best k scores, and their positions among the candidates."""
        model = self._model.servable.bound.model
        num_sources = len(z_src)
        excluded = self._excluded_pairs(self._ranking.sources, candidates)
        leaders = Leaders(z_src, num_sources, k)
        height, width = self._tile_shape(num_sources)
        for left, z in self._outputs(self._link.edge_type.target, candidates, width):
            z_dst = torch.from_numpy(z).to(self._device)
            if num_sources > height:
                # `z_dst` may be the output cache's own memory, and several tiles will use it. It is
                # copied, because a write may change the cache between those tiles.
                z_dst = z_dst.clone()
            first, last = excluded[1].searchsorted([left, left + len(z_dst)])
            in_strip = excluded[:, first:last]
            for top in range(0, num_sources, height):
                rows = slice(top, top + height)
                attributes = as_tensors(self._ranking.attributes, rows, self._device)
                tile = score_all(model, self._link, z_src[rows], z_dst, attributes)
                if last > first:
                    in_tile = in_strip[:, (in_strip[0] >= top) & (in_strip[0] < top + height)]
                    tile = _without(tile, in_tile - np.array([[top], [left]]))
                leaders.offer(tile, rows, left)
                self._timings.lap("score")
                yield from self._pause_if_due()
        return leaders.sorted()

    def _pause_if_due(self) -> Slices[None]:
        # The host does not wait for a GPU, so the clock cannot time the work that is queued there.
        if self._clock.has_run_out() or self._device != CPU:
            yield
            self._clock = SliceClock()

    def _tile_shape(self, num_sources: int) -> tuple[int, int]:
        """Return how many sources and how many candidates a tile has."""
        height = min(num_sources, _TILE_SOURCES)
        num_pairs = _TILE_DECODED_PAIRS if self._link.form else _TILE_PAIRS
        row_bytes = max(self._model.caches[self._link.edge_type.target].row_bytes, 1)
        if self._device != CPU:
            num_pairs *= _GPU_FACTOR
        return height, max(min(num_pairs // height, _TILE_INPUT_BYTES // row_bytes), 1)

    def _outputs(self, node_type: str, rows: Indices, width: int) -> Iterator[tuple[int, Array]]:
        """Yield the outputs of the sorted `rows`, in groups of up to `width`.

        Each group comes with the position in `rows` at which it starts.

        A group may be the output cache's own memory and not a copy. It is then valid only until the
        ranking next yields the engine thread to other work.
        """
        executor = self._model.executor
        position = 0
        for run in self._runs(node_type, rows):
            computed = None
            if not executor.are_all_fresh(self._view, node_type, run):
                computed = executor.get(self._view, {node_type: run}, self._timings)[node_type]
            for start in range(0, len(run), width):
                if computed is None:
                    z = self._cached_or_computed(node_type, run[start : start + width])
                else:
                    z = computed[start : start + width]
                yield position + start, z
            position += len(run)

    def _cached_or_computed(self, node_type: str, rows: Indices) -> Array:
        """Return the outputs of rows that were fresh when the ranking last checked them.

        A write may have made some of the rows stale since then. Those rows are computed again.
        """
        executor = self._model.executor
        if executor.are_all_fresh(self._view, node_type, rows):
            return self._model.caches[node_type].peek(rows)
        return executor.get(self._view, {node_type: rows}, self._timings)[node_type]

    def _runs(self, node_type: str, rows: Indices) -> Iterator[Indices]:
        """Cut `rows` into pieces, so that the stale outputs of each piece fit in one batch."""
        executor = self._model.executor
        for start in range(0, len(rows), _SPAN_ROWS):
            span = rows[start : start + _SPAN_ROWS]
            if executor.are_all_fresh(self._view, node_type, span):
                yield span
            else:
                is_stale = ~executor.is_fresh(self._view, node_type, span)
                sizes = np.where(is_stale, executor.sizes(self._view, node_type, span), 0)
                yield from split_by_cost(span, sizes, 1)

    def _excluded_pairs(self, sources: Indices, candidates: Indices) -> Indices:
        """Return the pairs to leave out of the ranking, as an array of shape [2, pairs].

        Each pair is a position in `sources` and a position in `candidates`. The pairs are sorted by
        candidate.
        """
        edge_type = self._link.edge_type
        edges = self._view.structure.edges.get(edge_type)
        pairs = [np.empty((2, 0), np.int64)]  # Each pair is a source's position and a target's row.
        if self._ranking.exclude_existing and edges:
            positions, neighbours, _ = edges.adjacency(Direction.OUT).edges_of(sources)
            pairs.append(np.stack([positions, neighbours]))
        if self._ranking.exclude_self and edge_type.source == edge_type.target:
            pairs.append(np.stack([np.arange(len(sources)), sources]))
        positions, target_rows = np.concatenate(pairs, axis=1)
        places = candidates.searchsorted(target_rows).clip(max=len(candidates) - 1)
        excluded: Indices = np.stack([positions, places])[:, candidates[places] == target_rows]
        return excluded[:, excluded[1].argsort()]


def _without(tile: Tensor, pairs: Indices) -> Tensor:
    """Set the scores of `pairs` to minus infinity, so that those pairs are never chosen."""
    sources, candidates = torch.from_numpy(pairs).to(tile.device)
    tile = tile.contiguous()  # A decoder may have returned an expanded view.
    tile[candidates, sources] = -math.inf
    return tile
