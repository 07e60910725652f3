"""This module keeps each source's best scores so far, as a ranking's tiles come in."""

import math

import torch
from torch import Tensor

from gnnserve.graph.kernels import Array, Indices, brief_kernel, compiled_for

# On a CPU, a tile is searched in runs of this many scores. Most runs have none that is good enough.
_RUN = 64


class Leaders:
    """`Leaders` holds the best k scores of each source, with their places among the candidates.

    A score of NaN or of minus infinity never leads.
    """

    def __init__(self, like: Tensor, num_sources: int, k: int) -> None:
        self._scores = like.new_full((num_sources, k), -math.inf)
        self._places = torch.zeros((num_sources, k), dtype=torch.int64, device=like.device)

    def offer(self, tile: Tensor, sources: slice, left: int) -> None:
        """Take a tile's scores for some sources. `left` is the place of its first candidate."""
        best = self._scores[sources]
        places = self._places[sources]
        if tile.is_cpu:
            _push(tile.contiguous().numpy(), left, best.numpy(), places.numpy())
            return
        k = best.size(1)
        tile = tile.nan_to_num(-math.inf, math.inf, -math.inf)  # torch would rank a NaN first.
        scores, columns = tile.topk(min(k, tile.size(1)), sorted=False)
        merged, picked = torch.cat([best, scores], dim=1).topk(k)
        self._places[sources] = torch.cat([places, columns + left], dim=1).gather(1, picked)
        self._scores[sources] = merged

    def sorted(self) -> tuple[Array, Indices]:
        """Return the scores and the places, with each source's best first."""
        scores, order = self._scores.sort(descending=True)
        return scores.cpu().numpy(), self._places.gather(1, order).cpu().numpy()


@compiled_for("f4[:, ::1], i8, f4[:, ::1], i8[:, ::1]", "f8[:, ::1], i8, f8[:, ::1], i8[:, ::1]")
@brief_kernel
def _push(tile: Array, left: int, best: Array, places: Indices) -> None:
    """Put a tile's scores into heaps. Each row of `best` is one, with its worst score first."""
    for source in range(len(tile)):
        heap = best[source]
        for start in range(0, tile.shape[1], _RUN):
            run = tile[source, start : start + _RUN]
            worst = heap[0]
            num_better = 0
            for column in range(len(run)):  # This loop has no branch, so it is vectorised.
                num_better += run[column] > worst
            if num_better:
                for column in range(len(run)):
                    if run[column] > heap[0]:
                        _replace_worst(heap, places[source], run[column], left + start + column)


@brief_kernel
def _replace_worst(heap: Array, places: Indices, score: float, place: int) -> None:
    spot = 0
    while 2 * spot + 1 < len(heap):
        child = 2 * spot + 1
        if child + 1 < len(heap) and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= score:
            break
        heap[spot] = heap[child]
        places[spot] = places[child]
        spot = child
    heap[spot] = score
    places[spot] = place
