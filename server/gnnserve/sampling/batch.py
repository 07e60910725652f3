"""This module joins features to a subgraph's structure, on the model's device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import CPU
from gnnserve.graph.columns import CHUNK_BYTES
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Indices
from gnnserve.graph.store import EdgeType
from gnnserve.sampling.subgraph import Subgraph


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
    """

    subgraph: Subgraph
    rows: dict[str, Tensor]
    edge_index: dict[EdgeType, Tensor]
    nodes: dict[str, dict[str, Tensor]]
    edges: dict[EdgeType, dict[str, Tensor]]
    constants: dict[str, Any]

    def in_float64(self) -> "Batch":
        """Return this batch with its float32 attributes converted to float64."""

        def widen(values: dict[str, Any]) -> dict[str, Any]:
            return {
                name: value.double() if getattr(value, "dtype", None) == torch.float32 else value
                for name, value in values.items()
            }

        return Batch(
            self.subgraph,
            self.rows,
            self.edge_index,
            {name: widen(values) for name, values in self.nodes.items()},
            {name: widen(values) for name, values in self.edges.items()},
            widen(self.constants),
        )


def gather(features: Features, subgraph: Subgraph) -> Batch:
    """Copy the features of a subgraph's nodes and edges into a batch on the model's device."""
    # The loops below must take these tensors in the order in which `_arrays` lists them.
    tensors = _send(_arrays(subgraph), features.device)
    constants = {
        name: value.clone() if isinstance(value, Tensor) else value
        for name, value in features.constants.items()
    }
    batch = Batch(subgraph, {}, {}, {}, {}, constants)
    for node_type, nodes in subgraph.nodes.items():
        columns = features.columns[node_type]
        n_id = next(tensors)
        batch.rows[node_type] = n_id
        batch.nodes[node_type] = {
            name: column.take(nodes.n_id, n_id) for name, column in columns.items()
        }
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


def _send(arrays: list[Indices], device: torch.device) -> Iterator[Tensor]:
    """Return some arrays as tensors on a device. They reach a GPU in one transfer.

    Up to `CHUNK_BYTES` go through pinned (page-locked) host memory, so that the caller need not
    wait for the copy.
    """
    if device == CPU:
        return map(torch.from_numpy, arrays)
    lengths = list(map(len, arrays))
    if sum(array.nbytes for array in arrays) > CHUNK_BYTES:
        return iter(torch.split(torch.from_numpy(np.concatenate(arrays)).to(device), lengths))
    # It is safe to drop `pinned` while the copy to the GPU is still running. torch keeps the memory
    # for reuse, and does not hand it out again until the copy has finished.
    pinned = torch.empty(sum(lengths), dtype=torch.int64, pin_memory=True)
    np.concatenate(arrays, out=pinned.numpy())
    return iter(torch.split(pinned.to(device, non_blocking=True), lengths))
