"""This module makes a *probe graph*, which is a small, awkward graph to test a model on.

A probe graph has a real graph's schema, and is filled with rows of the real features. It contains
a long one-way path, a hub of incoming edges and a hub of outgoing ones, two-way edges, repeated
edges, self-loops and isolated nodes. Its features favour rare categories, such as a rare value of
`edge_type`.

Every node type has its rows in the same order. First come the nodes of the path, then a leaf for
each node of the path, then a *tangle* of randomly joined nodes, and last the isolated nodes. Every
edge type gets its own set of awkward edges between those rows. No two types have the same number of
rows, so a tensor's length shows which type the tensor belongs to.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from gnnserve.graph.ids import RowIds
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import Edges, Graph, Nodes, StoreKey
from gnnserve.sampling.subgraph import Targets

_TANGLE_NODES = 83
_TANGLE_EDGES = 150
_HUB_EDGES = 37
_RING_NODES = 167
# Random noise of up to this size may be added to float features. It is below 1, so that a whole
# number that is stored as a float, such as a category, keeps its integer part.
_NOISE = 0.5
_MAX_CATEGORIES = 64


@dataclass(frozen=True)
class ProbeGraph:
    """A `ProbeGraph` holds a probe graph, and says which of its rows play which part.

    Attributes:
        graph: This is the graph itself.
        path: These rows form a one-way path, in order. Each half of the path has as many hops as
            the `radius` that `make_probe_graph` was given.
        apart: These rows are not connected to the path by any chain of edges.
    """

    graph: Graph
    path: Indices
    apart: Indices

    def batches(self, node_types: Collection[str]) -> list[Targets]:
        """Return batches of targets to test: each awkward node alone, and then random groups."""
        names = list(node_types)
        counts = {name: self.graph.nodes[name].count for name in names}
        middle = len(self.path) // 2
        batches: list[Targets] = []

        # Four awkward nodes are each tested alone: two nodes of the path, and the two hubs. Each is
        # tested for just one node type, and the types are used in rotation.
        awkward = [self.path[middle + 1], self.path[-1], *self.apart[:2]]
        for number, row in enumerate(awkward):
            batches.append({names[number % len(names)]: np.array([row])})
        # Every node type is tested at the middle of the path, and at the type's last two rows,
        # which are isolated nodes.
        for name, count in counts.items():
            for row in (middle, count - 2, count - 1):
                batches.append({name: np.array([row])})

        rng = np.random.default_rng(0)
        for group, size in ((names[:1], 2), (names[-1:], 5), (names, 11), (names, 40)):
            batches.append({name: rng.choice(counts[name], size, replace=False) for name in group})
        return batches


def make_probe_graph(
    real: Graph, radius: int = 24, seed: int = 0, *, extreme: bool = False
) -> ProbeGraph:
    """Make a probe graph that can reveal a receptive field of up to `radius` hops.

    With `extreme`, noise is added to every float, in case the real rows are too alike to tell
    apart. The last two nodes of each type, which are isolated, then get the real rows that hold the
    smallest and the largest value, or a NaN if there is one.
    """
    rng = np.random.default_rng(seed)
    path = np.arange(2 * radius + 1)
    tangle = np.arange(_TANGLE_NODES) + 2 * len(path)
    # The first node type has two isolated nodes after the tangle. Each later type has one more than
    # the type before it, so that no two node types have the same count.
    fewest_nodes = int(tangle[-1]) + 3

    nodes = {}
    for count, (name, real_nodes) in enumerate(real.nodes.items(), start=fewest_nodes):
        attributes = _draw_attributes(real_nodes.attributes, count, rng, extreme)
        nodes[name] = Nodes(count, RowIds(count), attributes)
    edges = {}
    for extra, (edge_type, real_edges) in enumerate(real.edges.items(), start=len(nodes) - 1):
        edge_index = _awkward_edges(path, tangle, _TANGLE_EDGES + extra, rng)
        if real_edges.is_sorted_by_target:
            edge_index = edge_index[:, np.argsort(edge_index[1], kind="stable")]
        shape = nodes[edge_type.source].count, nodes[edge_type.target].count
        attributes = _draw_attributes(real_edges.attributes, edge_index.shape[1], rng, extreme)
        edges[edge_type] = Edges.build(edge_index, shape, attributes)
    apart = np.arange(tangle[0], fewest_nodes)
    return ProbeGraph(Graph(nodes, edges, real.constants), path, apart)


def make_ring_graph(real: Graph) -> Graph:
    """Make a graph with a real graph's schema and features, which is as harmless as a graph can be.

    Every node has an in-edge and an out-edge of each type that can touch it, and none has many. If
    a model fails even here, the cause is not a hub or an isolated node.
    """
    rng = np.random.default_rng(0)
    nodes = {}
    for count, (name, real_nodes) in enumerate(real.nodes.items(), start=_RING_NODES):
        nodes[name] = Nodes(
            count, RowIds(count), _draw_attributes(real_nodes.attributes, count, rng)
        )
    edges = {}
    for edge_type, real_edges in real.edges.items():
        shape = nodes[edge_type.source].count, nodes[edge_type.target].count
        steps = np.arange(max(shape))
        edge_index = np.stack([(steps + 1) % shape[0], np.sort(steps % shape[1])])
        attributes = _draw_attributes(real_edges.attributes, len(steps), rng)
        edges[edge_type] = Edges.build(edge_index, shape, attributes)
    return Graph(nodes, edges, real.constants)


def refilled(sample: Graph, real: Graph, seed: int, num_distinct: int | None = None) -> Graph:
    """Return a graph with the structure of `sample`, no ids, and other rows of a real graph.

    With `num_distinct`, the rows of each type come from only that many real nodes or edges.
    """
    rng = np.random.default_rng(seed)

    def attributes(store_key: StoreKey) -> dict[str, Array]:
        store = real.stores[store_key]
        arrays = store.attributes
        if num_distinct and store.count:
            rows = rng.choice(store.count, num_distinct)
            arrays = {name: array[rows] for name, array in arrays.items()}
        return _draw_attributes(arrays, sample.stores[store_key].count, rng)

    nodes = {
        name: Nodes(store.count, RowIds(store.count), attributes(name))
        for name, store in sample.nodes.items()
    }
    edges = {
        edge_type: Edges(store.incoming, store.num_sources, attributes(edge_type))
        for edge_type, store in sample.edges.items()
    }
    return Graph(nodes, edges, real.constants)


def _awkward_edges(
    path: Indices, tangle: Indices, num_random: int, rng: np.random.Generator
) -> Indices:
    """Return the shuffled `edge_index` of one edge type of a probe graph.

    Besides the path, the hubs and the other awkward cases, it has `num_random` random edges between
    the nodes in `tangle`.
    """
    path_edges = np.stack([path[:-1], path[1:]])
    # Each node of the path has an edge to or from a leaf, so that degrees vary all along the path.
    leaves = path + len(path)
    inward = rng.random(len(path)) < 0.5
    leaf_edges = np.where(inward, np.stack([leaves, path]), np.stack([path, leaves]))

    random_edges = rng.choice(tangle, (2, num_random))
    reversed_edges = random_edges[::-1, :20]
    repeated_edges = random_edges[:, 15:30]
    self_loops = np.tile(np.concatenate([path[::5], tangle[::7]]), (2, 1))
    in_hub, out_hub = tangle[:2]
    into_hub = np.stack([rng.choice(tangle, _HUB_EDGES), np.full(_HUB_EDGES, in_hub)])
    out_of_hub = np.stack([np.full(_HUB_EDGES, out_hub), rng.choice(tangle, _HUB_EDGES)])

    parts = [
        path_edges,
        leaf_edges,
        random_edges,
        reversed_edges,
        repeated_edges,
        self_loops,
        into_hub,
        out_of_hub,
    ]
    return rng.permutation(np.concatenate(parts, axis=1), axis=1)


def _draw_attributes(
    real: dict[str, Array], count: int, rng: np.random.Generator, extreme: bool = False
) -> dict[str, Array]:
    """Choose `count` row numbers, and copy those rows from each of the real graph's arrays.

    If the real arrays have no rows, return arrays of ones instead.
    """
    available = min(map(len, real.values()), default=0)
    if available:
        rows = _draw_rows(list(real.values()), available, count, rng, extreme)
        drawn = {name: array[rows] for name, array in real.items()}
    else:
        drawn = {
            name: np.ones((count, *array.shape[1:]), array.dtype) for name, array in real.items()
        }
    for array in drawn.values():
        if extreme and array.dtype.kind == "f":
            array += _NOISE * rng.random(array.shape)
    return drawn


def _draw_rows(
    arrays: list[Array], available: int, count: int, rng: np.random.Generator, extreme: bool
) -> Indices:
    """Choose `count` of the `available` real rows, favouring those with rare categories."""
    rows = rng.choice(available, count, replace=available < count)
    examples = [row for array in arrays for row in _category_examples(array)]
    if examples:
        # About half of the rows are replaced by picks from `examples`, which has one row for each
        # category, such as each value of `edge_type`. A rare category is then as likely to be
        # picked as a common one.
        rows = np.where(rng.random(count) < 0.5, rng.choice(examples, count), rows)
    floats = [array for array in arrays if array.dtype.kind == "f" and array.size]
    if extreme and floats:
        # The last two rows become the real rows that hold the smallest and the largest value of the
        # float attribute with the most columns.
        widest = max(floats, key=lambda array: array.size)
        rows[-2:] = np.array([widest.argmin(), widest.argmax()]) // widest[0].size
    return rows


def _category_examples(array: Array) -> list[int]:
    """Return the first row with each value of a categorical array, or no rows for another array.

    An array is categorical if each row is one integer or boolean, and the range from its smallest
    value to its largest has at most `_MAX_CATEGORIES` values.
    """
    if array.dtype.kind not in "biu" or array.size != len(array):
        return []
    array = array[:]  # This gathers the rows of an array that is read on demand.
    values = range(int(array.min()), int(array.max()) + 1)
    if len(values) > _MAX_CATEGORIES:
        return []
    rows = []
    for value in values:
        row = int((array == value).argmax())
        if array[row] == value:
            rows.append(row)
    return rows
