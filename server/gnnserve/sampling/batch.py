"""Joins features to a subgraph's structure, on the model's device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import CPU
from gnnserve.graph.columns import CHUNK_BYTES
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Indices
from gnnserve.graph.store import EdgeType
from gnnserve.sampling.subgraph import Subgraph


class Stored(NamedTuple):
    """Where to find an attribute's values for every node of a subgraph: table[rows]."""

    table: Tensor
    rows: Tensor


@dataclass(frozen=True)
class Batch:
    """A subgraph as tensors. They are copies, so the model may write to them."""

    subgraph: Subgraph
    rows: dict[str, Tensor]  # each node's, in the store
    edge_index: dict[EdgeType, Tensor]
    nodes: dict[str, dict[str, Tensor]]
    edges: dict[EdgeType, dict[str, Tensor]]
    constants: dict[str, Any]
    # If the outermost nodes were left out of `nodes`, where all nodes' values are.
    stores: dict[tuple[str, str], Stored]

    def stored(self, tensor: Tensor) -> Stored | None:
        """The store behind one of `nodes`, if it lacks rows and nothing has written to it."""
        for (node_type, name), stored in self.stores.items():
            if tensor is self.nodes[node_type][name] and not tensor._version:
                return stored
        return None

    def in_float64(self) -> "Batch":
        def widen(values: dict[str, Any]) -> dict[str, Any]:
            return {
                name: value.double() if getattr(value, "dtype", None) == torch.float32 else value
                for name, value in values.items()
            }

        def excerpt(table: Tensor, rows: Tensor) -> Stored:
            distinct, rows = rows.unique(return_inverse=True)
            return Stored(table[distinct].double(), rows)

        return Batch(
            self.subgraph,
            self.rows,
            self.edge_index,
            {name: widen(values) for name, values in self.nodes.items()},
            {name: widen(values) for name, values in self.edges.items()},
            widen(self.constants),
            {key: excerpt(*stored) for key, stored in self.stores.items()},
        )


class SentSubgraph(NamedTuple):
    """A subgraph whose arrays have reached the model's device."""

    subgraph: Subgraph
    words: Tensor | None  # all of them end to end, or None on a CPU, where they need not move


def send(subgraph: Subgraph, device: torch.device) -> SentSubgraph:
    """Move a subgraph to a GPU in one transfer, which is pinned unless it is large."""
    if device == CPU:
        return SentSubgraph(subgraph, None)
    arrays = _arrays(subgraph)
    if sum(array.nbytes for array in arrays) > CHUNK_BYTES:
        return SentSubgraph(subgraph, torch.from_numpy(np.concatenate(arrays)).to(device))
    # torch keeps pinned blocks for reuse, and waits for the copy before it reuses one.
    pinned = torch.empty(sum(map(len, arrays)), dtype=torch.int64, pin_memory=True)
    np.concatenate(arrays, out=pinned.numpy())
    return SentSubgraph(subgraph, pinned.to(device, non_blocking=True))


def gather(
    features: Features, structure: Subgraph | SentSubgraph, *, outermost: bool = True
) -> Batch:
    """Leaving the `outermost` nodes out needs features that `can_be_read_in_place`."""
    subgraph, words = (
        send(structure, features.device) if isinstance(structure, Subgraph) else structure
    )
    arrays = _arrays(subgraph)
    sent = iter(
        map(torch.from_numpy, arrays) if words is None else words.split(list(map(len, arrays)))
    )
    constants = {
        k: v.clone() if isinstance(v, Tensor) else v for k, v in features.constants.items()
    }
    batch = Batch(subgraph, {}, {}, {}, {}, constants, {})
    for name, nodes in subgraph.nodes.items():
        tables, count = features.columns[name], nodes.cum_sampled_nodes[-1 if outermost else -2]
        batch.rows[name] = index = next(sent)
        batch.nodes[name] = {
            k: t.take(nodes.n_id[:count], index[:count]) for k, t in tables.items()
        }
        if not outermost:
            batch.stores.update(
                {(name, k): Stored(table.tensor, index) for k, table in tables.items()}
            )
    for edge_type, edges in subgraph.edges.items():
        batch.edge_index[edge_type] = next(sent).view(edges.edge_index.shape).clone()
        index = next(sent)
        batch.edges[edge_type] = {
            k: t.take(edges.e_id, index) for k, t in features.columns[edge_type].items()
        }
    return batch


def _arrays(subgraph: Subgraph) -> list[Indices]:
    rows = [nodes.n_id for nodes in subgraph.nodes.values()]
    return rows + [a for e in subgraph.edges.values() for a in (e.edge_index.reshape(-1), e.e_id)]
