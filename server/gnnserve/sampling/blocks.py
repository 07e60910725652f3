"""This module cuts many rows into *blocks*, each of which is small enough to compute at once."""

import numpy as np

from gnnserve.graph.kernels import Array, Indices


def split_by_cost(rows: Indices, costs: Array, limit: float) -> list[Indices]:
    """Cut rows into runs whose `costs` add up to at most `limit`.

    `costs[i]` is the cost of `rows[i]`. A row that costs more than `limit` gets a run of its own.
    """
    cost_before = np.concatenate([[0], costs.cumsum(dtype=np.float64)])
    cuts = [0]
    while cuts[-1] < len(rows):
        begin = cuts[-1]
        end = int(cost_before.searchsorted(cost_before[begin] + limit, side="right")) - 1
        cuts.append(max(end, begin + 1))
    return np.split(rows, cuts[1:-1])
