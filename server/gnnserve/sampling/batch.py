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
    """A `Stored` says where to read a node attribute without copying it first.

    `table` holds the attribute for the whole graph, and `table[rows]` gives the values of one
    subgraph's nodes.
    """

    table: Tensor
    rows: Tensor


@dataclass(frozen=True)
class Batch:
    """A `Batch` holds a subgraph and its features as tensors.

    The tensors that the model is given are copies, so the model may write to them.

    Attributes:
        subgraph: The batch was gathered for this structure.
        rows: Each node type maps to its nodes' rows in the store.
        edge_index: Each edge type maps to its `edge_index`, in the subgraph's indices.
        nodes: Each node type maps to its attributes, by name.
        edges: Each edge type maps to its attributes, by name.
        constants: These are the graph-level attributes, by name.
        stores: This is empty unless the features of the nodes farthest from the targets were left
            out of `nodes`. In that case it maps each node type and attribute name to a `Stored`,
            through which the values of all the subgraph's nodes can be read.
    """

    subgraph: Subgraph
    rows: dict[str, Tensor]
    edge_index: dict[EdgeType, Tensor]
    nodes: dict[str, dict[str, Tensor]]
    edges: dict[EdgeType, dict[str, Tensor]]
    constants: dict[str, Any]
    stores: dict[tuple[str, str], Stored]

    def stored(self, tensor: Tensor) -> Stored | None:
        """Return where the graph stores the node attribute that `tensor` was copied from.

        This applies only if `tensor` was gathered without the nodes farthest from the targets. The
        values of those nodes can then be read through the result.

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
    """Move a subgraph to a GPU in one transfer.

    A subgraph of up to `CHUNK_BYTES` goes through pinned (page-locked) host memory, so that the
    caller need not wait for the copy.
    """
    if device == CPU:
        return SentSubgraph(subgraph, None)
    arrays = _arrays(subgraph)
    if sum(array.nbytes for array in arrays) > CHUNK_BYTES:
        return SentSubgraph(subgraph, torch.from_numpy(np.concatenate(arrays)).to(device))
    # It is safe to drop `pinned` while the copy to the GPU is still running. torch keeps the memory
    # for reuse, and does not hand it out again until the copy has finished.
    pinned = torch.empty(sum(map(len, arrays)), dtype=torch.int64, pin_memory=True)
    np.concatenate(arrays, out=pinned.numpy())
    return SentSubgraph(subgraph, pinned.to(device, non_blocking=True))


def gather(
    features: Features, structure: Subgraph | SentSubgraph, *, outermost: bool = True
) -> Batch:
    """Copy the features of a subgraph's nodes and edges into a batch on the model's device.

    If `outermost` is false, the features of the nodes farthest from the targets are not copied.
    `Batch.stores` then says where the model can read them in the graph's own tensors. This is
    allowed only if `features.can_be_read_in_place` is true.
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
