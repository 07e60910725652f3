"""This module keeps each source's best scores so far, as a ranking's tiles come in."""

import math

import numpy as np
import torch
from torch import Tensor

from gnnserve.graph.kernels import Array, Indices, brief_kernel, compiled_for

# On a CPU, a tile is searched in runs of about this many scores.
# Most runs have none that is good enough.
_RUN = 32


class Leaders:
    """`Leaders` holds the best k scores of each source, with their places among the candidates.

    A score of NaN or of minus infinity never leads.
    """

    def __init__(self, like: Tensor, num_sources: int, k: int) -> None:
        self._scores = like.new_full((num_sources, k), -math.inf)
        self._places = torch.zeros((num_sources, k), dtype=torch.int64, device=like.device)

    def offer(self, tile: Tensor, sources: slice, left: int) -> None:
        """Take a tile of [candidates, sources]. `left` is the place of its first candidate."""
        best = self._scores[sources]
        places = self._places[sources]
        if tile.is_cpu:
            _push(tile.contiguous().numpy(), left, best.numpy(), places.numpy())
            return
        k = best.size(1)
        tile = tile.T.nan_to_num(-math.inf, math.inf, -math.inf)  # torch would rank a NaN first.
        scores, columns = tile.topk(min(k, tile.size(1)), sorted=False)
        merged, picked = torch.cat([best, scores], dim=1).topk(k)
        self._places[sources] = torch.cat([places, columns + left], dim=1).gather(1, picked)
        self._scores[sources] = merged

    def sorted(self) -> tuple[Array, Indices]:
        """Return the scores and the places, with each source's best first."""
        scores = self._scores.cpu().numpy()
        best_first = np.arange(len(scores))[:, None], (-scores).argsort()
        return scores[best_first], self._places.cpu().numpy()[best_first]


@compiled_for("f4[:, ::1], i8, f4[:, ::1], i8[:, ::1]", "f8[:, ::1], i8, f8[:, ::1], i8[:, ::1]")
@brief_kernel
def _push(tile: Array, left: int, best: Array, places: Indices) -> None:
    """Put a tile's scores into heaps. Each row of `best` is one, with its worst score first."""
    num_sources = tile.shape[1]
    run_rows = max(_RUN // num_sources, 1)
    scores = tile.reshape(-1)
    # A run is a few whole rows of the tile. `bars` has the score to beat at each spot in a run.
    bars = np.empty((run_rows, num_sources), tile.dtype)
    bars[:] = best[:, 0]
    flat_bars = bars.reshape(-1)
    for top in range(0, len(tile), run_rows):
        run = scores[top * num_sources : (top + run_rows) * num_sources]
        num_better = 0
        for spot in range(len(run)):  # This loop has no branch, so it is vectorised.
            num_better += run[spot] > flat_bars[spot]
        if num_better:
            for spot in range(len(run)):
                if run[spot] > flat_bars[spot]:
                    row, source = divmod(spot, num_sources)
                    _replace_worst(best[source], places[source], run[spot], left + top + row)
                    bars[:, source] = best[source, 0]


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
