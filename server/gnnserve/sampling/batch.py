"""This module joins features to a subgraph's structure, on the model's device."""

from collections.abc import Iterator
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
    """A `Stored` locates an attribute in the store: a subgraph's nodes have `table[rows]`."""

    table: Tensor
    rows: Tensor


@dataclass(frozen=True)
class Batch:
    """A `Batch` is a subgraph as tensors. The model's inputs are copies, so it may write to them.

    Attributes:
        subgraph: The batch was gathered for this structure.
        rows: Each node type maps to its nodes' rows in the store.
        edge_index: Each edge type maps to its `edge_index`, in the subgraph's indices.
        nodes: Each node type maps to its attributes, by name.
        edges: Each edge type maps to its attributes, by name.
        constants: These are the graph-level attributes, by name.
        stores: If the outermost level of nodes was left out of `nodes`, each node type and
            attribute name maps to where all the nodes' values are stored. Otherwise this is empty.
    """

    subgraph: Subgraph
    rows: dict[str, Tensor]
    edge_index: dict[EdgeType, Tensor]
    nodes: dict[str, dict[str, Tensor]]
    edges: dict[EdgeType, dict[str, Tensor]]
    constants: dict[str, Any]
    stores: dict[tuple[str, str], Stored]

    def stored(self, tensor: Tensor) -> Stored | None:
        """Return where a node attribute is stored, if it was gathered without the outermost level.

        The result is None if `tensor` is not such an attribute, or if it has been written to.
        """
        for (node_type, name), stored in self.stores.items():
            if tensor is self.nodes[node_type][name] and not tensor._version:
                return stored
        return None

    def in_float64(self) -> "Batch":
        """Return this batch with its float32 attributes converted to float64."""

        def widen(values: dict[str, Any]) -> dict[str, Any]:
            return {
                name: value.double() if getattr(value, "dtype", None) == torch.float32 else value
                for name, value in values.items()
            }

        def excerpt(table: Tensor, rows: Tensor) -> Stored:
            """Convert only the rows that the batch reads, because the whole store may be large."""
            distinct, positions = rows.unique(return_inverse=True)
            return Stored(table[distinct].double(), positions)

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
    """A `SentSubgraph` is a subgraph whose arrays have been sent to the model's device."""

    subgraph: Subgraph
    # This tensor holds all the subgraph's arrays end to end. It is None on a CPU, where the arrays
    # need not move.
    concatenated: Tensor | None


def send(subgraph: Subgraph, device: torch.device) -> SentSubgraph:
    """Move a subgraph to a GPU in one transfer, through pinned memory unless it is large."""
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
    """Copy the features of a subgraph's nodes and edges into a batch on the model's device.

    If `outermost` is false, the features of the last level of nodes are not copied, and
    `Batch.stores` says where they are. That requires `features.can_be_read_in_place`.
    """
    if isinstance(structure, Subgraph):
        structure = send(structure, features.device)
    subgraph, concatenated = structure
    arrays = _arrays(subgraph)
    # The loops below must take these tensors in the order in which `_arrays` lists them.
    tensors: Iterator[Tensor]
    if concatenated is None:
        tensors = map(torch.from_numpy, arrays)
    else:
        tensors = iter(concatenated.split(list(map(len, arrays))))

    constants = {
        name: value.clone() if isinstance(value, Tensor) else value
        for name, value in features.constants.items()
    }
    batch = Batch(subgraph, {}, {}, {}, {}, constants, {})
    last_level = -1 if outermost else -2
    for node_type, nodes in subgraph.nodes.items():
        columns = features.columns[node_type]
        count = nodes.cum_sampled_nodes[last_level]
        n_id = next(tensors)
        batch.rows[node_type] = n_id
        batch.nodes[node_type] = {
            name: column.take(nodes.n_id[:count], n_id[:count]) for name, column in columns.items()
        }
        if not outermost:
            for name, column in columns.items():
                batch.stores[node_type, name] = Stored(column.tensor, n_id)
    for edge_type, edges in subgraph.edges.items():
        columns = features.columns[edge_type]
        batch.edge_index[edge_type] = next(tensors).view(edges.edge_index.shape).clone()
        e_id = next(tensors)
        batch.edges[edge_type] = {
            name: column.take(edges.e_id, e_id) for name, column in columns.items()
        }
    return batch


def _arrays(subgraph: Subgraph) -> list[Indices]:
    """List each node type's `n_id`, and then each edge type's flat `edge_index` and `e_id`."""
    arrays = [nodes.n_id for nodes in subgraph.nodes.values()]
    for edges in subgraph.edges.values():
        arrays.append(edges.edge_index.reshape(-1))
        arrays.append(edges.e_id)
    return arrays
