"""Finds each source's best destinations, by scoring every candidate a tile at a time.

A tile is some sources against some candidates. It is one turn of a task, so other calls pass
between tiles. Only the best k of each source so far are kept, on the device.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import CPU
from gnnserve.engine.engine import Engine
from gnnserve.engine.worker import Turns
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import alive
from gnnserve.graph.store import Direction
from gnnserve.metrics import Timings
from gnnserve.model.links import score_all
from gnnserve.model.signature import Link
from gnnserve.sampling.blocks import split_by_cost

# A tile's bounds on a CPU, for a few milliseconds of work. A GPU takes this many times more.
_TILE_PAIRS = 1 << 19
_TILE_DECODED_PAIRS = 1 << 13
_TILE_INPUT_BYTES = 8 << 20
_TILE_SOURCES = 256
_GPU_FACTOR = 32

_SPAN_ROWS = 1 << 18  # that are looked over at once for stale outputs


@dataclass(frozen=True)
class Ranking:
    link: Link
    sources: Indices
    k: int
    candidates: Indices | None  # None for every node of the type
    exclude_existing: bool
    exclude_self: bool


class Ranked(NamedTuple):
    """[sources, k], best first. Past a source's last destination, rows are -1 and scores NaN."""

    rows: Indices
    scores: Array


async def rank(engine: Engine, ranking: Ranking, deadline: float, timings: Timings) -> Ranked:
    """Raises RequestError."""
    return await engine.run(lambda own: _Ranker(engine, ranking, own).turns(), 1, deadline, timings)


class _Ranker:
    """All but its construction runs on the engine thread."""

    def __init__(self, engine: Engine, ranking: Ranking, timings: Timings) -> None:
        self._engine, self._ranking, self._tally = engine, ranking, timings
        self._link, self._device = ranking.link, engine.device

    def turns(self) -> Turns[Ranked]:
        engine, asked = self._engine, self._ranking
        source_type, _, target_type = self._link.edge_type
        sources, inverse = np.unique(asked.sources, return_inverse=True)
        everyone = engine.graph.nodes[target_type]
        candidates = alive(everyone) if asked.candidates is None else np.unique(asked.candidates)
        shape = len(sources), min(asked.k, len(candidates))
        if not math.prod(shape):
            nothing = np.empty((len(inverse), shape[1]), engine.tables[source_type].dtype)
            return Ranked(nothing.astype(np.int64), nothing)

        parts = []
        for _, z in self._outputs(source_type, sources):
            parts.append(torch.from_numpy(z).to(self._device))
            yield
        z_src, barred = torch.cat(parts), self._barred(sources, candidates)
        best = z_src.new_full(shape, -math.inf)
        places = torch.zeros(shape, dtype=torch.int64, device=self._device)  # among the candidates
        height, width = self._tile_shape(len(sources))
        for first, z in self._outputs(target_type, candidates):
            for start in range(first, first + len(z), width):
                z_dst = torch.from_numpy(z[start - first : start - first + width]).to(self._device)
                within = barred[:, slice(*barred[1].searchsorted([start, start + len(z_dst)]))]
                for top in range(0, len(sources), height):
                    yield
                    rows = slice(top, top + height)
                    tile = score_all(engine.servable.bound.model, self._link, z_src[rows], z_dst)
                    mine = within[:, (within[0] >= top) & (within[0] < top + height)]
                    best[rows], places[rows] = _merged(
                        best[rows],
                        places[rows],
                        _without(tile, mine - np.array([[top], [start]])),
                        start,
                    )
                    self._tally.lap("score")

        scores = best.cpu().numpy()
        found = np.where(scores == -math.inf, -1, candidates[places.cpu().numpy()])
        return Ranked(found[inverse], np.where(found < 0, np.nan, scores)[inverse])

    def _tile_shape(self, num_sources: int) -> tuple[int, int]:
        factor, height = 1 if self._device == CPU else _GPU_FACTOR, min(num_sources, _TILE_SOURCES)
        pairs = _TILE_DECODED_PAIRS if self._link.form else _TILE_PAIRS
        row_bytes = max(self._engine.tables[self._link.edge_type.target].row_bytes, 1)
        return height, factor * max(min(pairs // height, _TILE_INPUT_BYTES // row_bytes), 1)

    def _outputs(self, node_type: str, rows: Indices) -> Iterator[tuple[int, Array]]:
        """Runs of sorted rows, each a batch's work at most: where it starts, and its outputs."""
        answerer, table, first = self._engine.answerer, self._engine.tables[node_type], 0
        for span in np.split(rows, range(_SPAN_ROWS, len(rows), _SPAN_ROWS)):
            fresh = table.is_fresh(span)
            sizes = None if fresh.all() else answerer.sizes(node_type, span) * ~fresh
            for run in [span] if sizes is None else split_by_cost(span, sizes, 1):
                z = table.peek(run)
                yield (
                    first,
                    answerer.get({node_type: run}, self._tally)[node_type] if z is None else z,
                )
                first += len(run)

    def _barred(self, sources: Indices, candidates: Indices) -> Indices:
        """The pairs to leave out, as positions among both, sorted by candidate: [2, pairs]."""
        asked, edge_type = self._ranking, self._link.edge_type
        pairs = [np.empty((2, 0), np.int64)]
        if asked.exclude_existing and (edges := self._engine.graph.edges.get(edge_type)):
            pairs.append(np.stack(edges.adjacency(Direction.OUT).edges_of(sources)[:2]))
        if asked.exclude_self and edge_type.source == edge_type.target:
            pairs.append(np.stack([np.arange(len(sources)), sources]))
        owners, ends = np.concatenate(pairs, axis=1)
        places = candidates.searchsorted(ends).clip(max=len(candidates) - 1)
        barred: Indices = np.stack([owners, places])[:, candidates[places] == ends]
        return barred[:, barred[1].argsort()]


def _without(tile: Tensor, pairs: Indices) -> Tensor:
    """Neither these pairs nor a NaN, which torch would rank first, can then be among the best."""
    tile = tile.nan_to_num(-math.inf, math.inf, -math.inf)
    sources, candidates = torch.from_numpy(pairs).to(tile.device)
    tile[sources, candidates] = -math.inf
    return tile


def _merged(best: Tensor, places: Tensor, tile: Tensor, start: int) -> tuple[Tensor, Tensor]:
    scores, columns = tile.topk(min(best.size(1), tile.size(1)), sorted=False)
    best, picked = torch.cat([best, scores], dim=1).topk(best.size(1))
    return best, torch.cat([places, columns + start], dim=1).gather(1, picked)
