"""Folds edits into a new base. It reads only what never changes, so any thread may do it."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from gnnserve.graph.columns import AnyColumn
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.store import Edges, Graph, Nodes, StoreKey
from gnnserve.sampling.subgraph import whole


def fold(base: Graph, edits: Sequence[Edit], version: int) -> tuple[Graph, dict[StoreKey, Indices]]:
    """The edited graph, in the same order, and the dead rows of each type that it leaves out.

    Its attributes are only good for writing out: each is gathered a slice at a time, when asked.
    """
    changed, features = Overlay(base), Features(base).assuming(edits)
    for edit in edits:
        changed.apply(edit)

    def attributes(store_key: StoreKey, rows: Indices) -> dict[str, Array]:
        return {
            k: cast(Array, _Deferred(each, rows)) for k, each in features.columns[store_key].items()
        }

    everything, nodes, edges = whole(changed), {}, {}
    for name, block in everything.nodes.items():
        old, new = np.split(block.n_id, [block.n_id.searchsorted(base.nodes[name].count)])
        ids = base.nodes[name].ids.edited(old, changed.nodes[name].ids.of(new))
        nodes[name] = Nodes(len(block.n_id), ids, attributes(name, block.n_id))
    for store_key, found in everything.edges.items():
        shape = nodes[store_key.source].count, nodes[store_key.target].count
        edges[store_key] = Edges.build(found.edge_index, shape, attributes(store_key, found.e_id))
    dead = {store_key: store.dead for store_key, store in changed.stores.items()}
    return Graph(nodes, edges, base.constants, version), dead


class _Deferred:
    def __init__(self, column: AnyColumn, rows: Indices) -> None:
        self._column, self._rows = column, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, some: slice) -> Any:
        return self._column.take(self._rows[some]).numpy()
