"""Joins features to a subgraph's structure, on the model's device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import CPU, free_bytes
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.graph.subgraph import Subgraph


class Stored(NamedTuple):
    """Where to find an attribute's values for every node of a subgraph: table[rows]."""

    table: Tensor
    rows: Tensor


@dataclass(frozen=True)
class Batch:
    """A subgraph as tensors. They are copies, so the model may write to them."""

    subgraph: Subgraph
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
            self.edge_index,
            {name: widen(values) for name, values in self.nodes.items()},
            {name: widen(values) for name, values in self.edges.items()},
            widen(self.constants),
            {key: excerpt(*stored) for key, stored in self.stores.items()},
        )


def home_of(graph: Graph, device: torch.device) -> torch.device:
    """Features live on a GPU if they take at most half of its free memory. If not, they stay on
    the host, and each batch is gathered into pinned memory to be copied without blocking."""
    return device if device == CPU or graph.attribute_bytes <= free_bytes(device) // 2 else CPU


class Features:
    """A graph's attributes, kept where they are quickest to gather from."""

    def __init__(
        self, graph: Graph, device: torch.device = CPU, home: torch.device | None = None
    ) -> None:
        self._device = device
        self.home = home or device
        self._nodes = {name: self._place(n.attributes) for name, n in graph.nodes.items()}
        self._edges = {name: self._place(e.attributes) for name, e in graph.edges.items()}
        self._constants = graph.constants

    def gather(self, subgraph: Subgraph, *, outermost: bool = True) -> Batch:
        """Leaving the `outermost` nodes out needs the features to be on the model's device."""
        nodes, stores = {}, {}
        for node_type, block in subgraph.nodes.items():
            tables = self._nodes[node_type]
            nodes[node_type] = self._take(
                tables, block.rows[: None if outermost else block.ends[-2]]
            )
            if not outermost:
                rows = self._send(block.rows)
                stores |= {(node_type, name): Stored(table, rows) for name, table in tables.items()}
        edges = subgraph.edges.items()
        return Batch(
            subgraph,
            {name: self._send(block.index.copy()) for name, block in edges},
            nodes,
            {name: self._take(self._edges[name], block.edge_ids) for name, block in edges},
            {
                name: self._send(value.copy()) if isinstance(value, np.ndarray) else value
                for name, value in self._constants.items()
            },
            stores,
        )

    def _place(self, arrays: dict[str, Array]) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array).to(self.home) for name, array in arrays.items()}

    def _send(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._device == CPU else tensor.to(self._device, non_blocking=True)

    def _take(self, tables: dict[str, Tensor], rows: Indices) -> dict[str, Tensor]:
        if self._device == CPU:  # NumPy gathers rows twice as fast as torch does
            return {
                name: torch.from_numpy(t.numpy().take(rows, axis=0)) for name, t in tables.items()
            }
        if self.home == CPU:
            return {name: self._through_pinned(table, rows) for name, table in tables.items()}
        index = self._send(rows)
        return {name: table.index_select(0, index) for name, table in tables.items()}

    def _through_pinned(self, table: Tensor, rows: Indices) -> Tensor:
        # torch keeps pinned blocks for reuse, and waits for the copy before it reuses one.
        pinned = torch.empty((len(rows), *table.shape[1:]), dtype=table.dtype, pin_memory=True)
        torch.index_select(table, 0, torch.from_numpy(rows), out=pinned)
        return pinned.to(self._device, non_blocking=True)
