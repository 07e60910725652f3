"""This module folds an overlay's edits into a new base graph, for a checkpoint or a snapshot."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from torch import Tensor

from gnnserve.graph.columns import AnyColumn
from gnnserve.graph.edge_keys import EdgeKeys
from gnnserve.graph.edge_search import keys_of
from gnnserve.graph.features import Features, ShadowedFeatures
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import ChangedEdges, Edit, Overlay, alive
from gnnserve.graph.store import Edges, Graph, Nodes, StoreKey
from gnnserve.sampling.subgraph import whole
from gnnserve.storage.logs.redaction import redact
from gnnserve.storage.state_store import StateStore


@dataclass(frozen=True)
class EditedGraph:
    """An `EditedGraph` is a base graph, and a list of the edits that were made on top of it.

    Neither changes afterwards, so any thread may call `fold` to merge them.
    """

    base: Graph
    edits: list[Edit]
    version: int
    has_erasure: bool

    @classmethod
    def of(cls, structure: Overlay) -> Self:
        """Record the structure in service as it is now. No write may be running."""
        return cls(structure.base, list(structure.edits), structure.version, structure.has_erasure)

    def save(self, store: StateStore) -> tuple[Graph, dict[StoreKey, Indices]]:
        """Fold the graph into the state folder's checkpoint, and return it as `fold` does."""
        # The checkpoint comes last. Until it is written, a restart replays the erasure, and so
        # finishes whatever a crash has left undone.
        if self.has_erasure:
            store.delete_layer_state()
            if not store.log.shared:
                redact(store.log)
        base, dead = self.fold()
        return store.write_checkpoint(base), dead

    def fold(self) -> tuple[Graph, dict[StoreKey, Indices]]:
        """Merge the edits into a new graph, whose nodes and edges keep their order.

        Also return the rows that were left out because their nodes or edges had been removed.

        The new graph's attributes are not real arrays, and can only be indexed or written to a
        file. Their values are gathered as they are read.
        """
        base = self.base
        structure = Overlay(base)
        for edit in self.edits:
            structure.apply(edit)
        features = ShadowedFeatures(Features(base), self.edits)

        def attributes(store_key: StoreKey, rows: Indices) -> dict[str, Array]:
            columns = features.columns[store_key]
            return {name: cast(Array, _LazyRows(column, rows)) for name, column in columns.items()}

        everything = whole(structure)
        nodes = {}
        for name, block in everything.nodes.items():
            num_old = block.n_id.searchsorted(base.nodes[name].count)
            new_ids = structure.nodes[name].ids.of(block.n_id[num_old:])
            ids = base.nodes[name].ids.edited(block.n_id[:num_old], new_ids)
            nodes[name] = Nodes(len(block.n_id), ids, attributes(name, block.n_id))
        edges = {}
        for edge_type, found in everything.edges.items():
            shape = nodes[edge_type.source].count, nodes[edge_type.target].count
            built = Edges.build(found.edge_index, shape, attributes(edge_type, found.e_id))
            edges[edge_type] = replace(built, keys=_renumbered_keys(structure.edges[edge_type]))
        dead = {store_key: store.dead for store_key, store in structure.stores.items()}
        constants = {
            name: value.numpy() if isinstance(value, Tensor) else value
            for name, value in features.constants.items()
        }
        return Graph(nodes, edges, constants, self.version, structure.defaults), dead


def _renumbered_keys(edges: ChangedEdges) -> EdgeKeys | None:
    """Return the keys of the edges that are left, under the ids that those get in the new base."""
    if not edges.key_kind:
        return None
    edge_ids = alive(edges)
    keys = keys_of(edges, edge_ids)
    assert keys
    return replace(keys, edge_ids=edge_ids.searchsorted(keys.edge_ids))


class _LazyRows:
    """`_LazyRows` looks like the array `column[rows]`, but gathers only the rows that are read."""

    def __init__(self, column: AnyColumn, rows: Indices) -> None:
        self._column = column
        self._rows = rows
        empty = self[:0]
        self.dtype = empty.dtype
        self.shape = (len(rows), *empty.shape[1:])
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, chunk: slice | Indices) -> Any:
        return self._column.take(self._rows[chunk]).numpy()
