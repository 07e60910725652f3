"""A small, awkward graph with a real graph's schema, filled with its real feature rows.

A model that answers rightly here has met a long one-way path, hubs of both kinds, two-way
edges, repeated edges, self-loops, an isolated last node, and every category, however rare.

Every node type has the same layout of rows, and every edge type an awkward graph of its own over
that layout. No two types have the same count, so a tensor's length tells what its rows are.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from gnnserve.graph.ids import RowIds
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import Edges, Graph, Nodes
from gnnserve.sampling.subgraph import Targets

_TANGLE_NODES = 83
_TANGLE_EDGES = 150
_HUB_EDGES = 37
_NOISE = 0.5  # below 1, so that a whole number stored as a float keeps its integer part
_MAX_CATEGORIES = 64


@dataclass(frozen=True)
class ProbeGraph:
    graph: Graph
    path: Indices  # the rows of a one-way path, in order, whose two halves are `radius` long
    apart: Indices  # rows that no edges join to the path

    def batches(self, node_types: Collection[str]) -> list[Targets]:
        """Targets to ask for together: the awkward nodes alone, and then groups."""
        rng, names, middle = np.random.default_rng(0), list(node_types), len(self.path) // 2
        counts = {name: self.graph.nodes[name].count for name in names}
        awkward = [self.path[middle + 1], self.path[-1], *self.apart[:2]]
        singles = [(names[at % len(names)], row) for at, row in enumerate(awkward)]
        singles += [(name, row) for name, n in counts.items() for row in (middle, n - 2, n - 1)]
        groups = [(names[:1], 2), (names[-1:], 5), (names, 11), (names, 40)]
        return [{name: np.array([row])} for name, row in singles] + [
            {name: rng.choice(counts[name], size, replace=False) for name in some}
            for some, size in groups
        ]


def make_probe_graph(
    real: Graph, radius: int = 24, seed: int = 0, *, extreme: bool = False
) -> ProbeGraph:
    """Make a specimen that can show a reach of up to `radius` hops.

    An `extreme` one has noise on every float, in case the real rows are too alike to tell apart.
    Its isolated nodes have the rows with the graph's largest and smallest values, or with a NaN.
    """
    rng = np.random.default_rng(seed)
    path = np.arange(2 * radius + 1)
    tangle = np.arange(_TANGLE_NODES) + 2 * len(path)
    nodes = {}
    for count, (name, each) in enumerate(real.nodes.items(), int(tangle[-1]) + 3):
        nodes[name] = Nodes(count, RowIds(count), _draw(each.attributes, count, rng, extreme))
    edges = {}
    for extra, (edge_type, found) in enumerate(real.edges.items(), len(nodes) - 1):
        index = _awkward_edges(path, tangle, _TANGLE_EDGES + extra, rng)
        if found.is_sorted_by_target:
            index = index[:, np.argsort(index[1], kind="stable")]
        shape = nodes[edge_type.source].count, nodes[edge_type.target].count
        attributes = _draw(found.attributes, index.shape[1], rng, extreme)
        edges[edge_type] = Edges.build(index, shape, attributes)
    apart = np.arange(tangle[0], tangle[-1] + 3)
    return ProbeGraph(Graph(nodes, edges, real.constants), path, apart)


def _awkward_edges(
    path: Indices, tangle: Indices, num_knots: int, rng: np.random.Generator
) -> Indices:
    # Each node of the path gets a leaf, on either side, so that degrees differ all along it.
    leaves = path + len(path)
    inward = rng.random(len(path)) < 0.5
    legs = np.where(inward, np.stack([leaves, path]), np.stack([path, leaves]))
    sink, source = tangle[:2]
    knots = rng.choice(tangle, (2, num_knots))
    parts = [
        np.stack([path[:-1], path[1:]]),
        legs,
        knots,
        knots[::-1, :20],  # two-way
        knots[:, 15:30],  # repeated
        np.tile(np.concatenate([path[::5], tangle[::7]]), (2, 1)),  # self-loops
        np.stack([rng.choice(tangle, _HUB_EDGES), np.full(_HUB_EDGES, sink)]),
        np.stack([np.full(_HUB_EDGES, source), rng.choice(tangle, _HUB_EDGES)]),
    ]
    return rng.permutation(np.concatenate(parts, axis=1), axis=1)


def _draw(
    real: dict[str, Array], count: int, rng: np.random.Generator, extreme: bool
) -> dict[str, Array]:
    """The same rows of each array, or ones if there are no rows to draw."""
    if available := min(map(len, real.values()), default=0):
        rows = rng.choice(available, count, replace=available < count)
        # Half of the rows give each category, such as an edge type, an equal chance.
        if examples := [row for array in real.values() for row in _examples(array)]:
            rows = np.where(rng.random(count) < 0.5, rng.choice(examples, count), rows)
        floats = [array for array in real.values() if array.dtype.kind == "f" and array.size]
        if extreme and floats:
            widest = max(floats, key=lambda array: array.size)
            rows[-2:] = np.array([widest.argmin(), widest.argmax()]) // widest[0].size
        drawn = {name: array[rows] for name, array in real.items()}
    else:
        drawn = {name: np.ones((count, *a.shape[1:]), a.dtype) for name, a in real.items()}
    for array in drawn.values():
        if extreme and array.dtype.kind == "f":
            array += _NOISE * rng.random(array.shape)
    return drawn


def _examples(array: Array) -> list[int]:
    """A row for each value of an array of categories. Any other array has none."""
    if array.dtype.kind not in "biu" or array.size != len(array):
        return []
    values = range(int(array.min()), int(array.max()) + 1)
    if len(values) > _MAX_CATEGORIES:
        return []
    firsts = ((value, int((array == value).argmax())) for value in values)
    return [row for value, row in firsts if array[row] == value]
