"""Joins features to a subgraph's structure, on the model's device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import CPU, free_bytes
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.graph.subgraph import Subgraph


@dataclass(frozen=True)
class Batch:
    """A subgraph as tensors. They are copies, so the model may write to them."""

    subgraph: Subgraph
    edge_index: dict[EdgeType, Tensor]
    nodes: dict[str, dict[str, Tensor]]
    edges: dict[EdgeType, dict[str, Tensor]]
    constants: dict[str, Any]

    def in_float64(self) -> "Batch":
        def widen(values: dict[str, Any]) -> dict[str, Any]:
            return {
                name: value.double() if getattr(value, "dtype", None) == torch.float32 else value
                for name, value in values.items()
            }

        nodes = {name: widen(values) for name, values in self.nodes.items()}
        edges = {name: widen(values) for name, values in self.edges.items()}
        return Batch(self.subgraph, self.edge_index, nodes, edges, widen(self.constants))


class Features:
    """A graph's attributes, kept where they are quickest to gather from.

    On a GPU that is the device, if they take at most half of its free memory. If not, they stay
    on the host and each batch is gathered into pinned memory, to be copied without blocking.
    """

    def __init__(self, graph: Graph, device: torch.device = CPU) -> None:
        self._device = device
        fits = device == CPU or graph.attribute_bytes <= free_bytes(device) // 2
        self.home = device if fits else CPU
        self._nodes = {name: self._place(n.attributes) for name, n in graph.nodes.items()}
        self._edges = {name: self._place(e.attributes) for name, e in graph.edges.items()}
        self._constants = graph.constants

    def gather(self, subgraph: Subgraph) -> Batch:
        nodes, edges, device = subgraph.nodes, subgraph.edges, self._device
        return Batch(
            subgraph,
            {name: torch.tensor(block.index, device=device) for name, block in edges.items()},
            {name: self._take(self._nodes[name], block.rows) for name, block in nodes.items()},
            {name: self._take(self._edges[name], block.edge_ids) for name, block in edges.items()},
            {
                name: torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value
                for name, value in self._constants.items()
            },
        )

    def _place(self, arrays: dict[str, Array]) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array).to(self.home) for name, array in arrays.items()}

    def _take(self, tensors: dict[str, Tensor], rows: Indices) -> dict[str, Tensor]:
        if not tensors:
            return {}
        index = torch.from_numpy(rows).to(self.home)
        return {name: self._select(tensor, index) for name, tensor in tensors.items()}

    def _select(self, tensor: Tensor, index: Tensor) -> Tensor:
        if self.home == self._device:
            return tensor.index_select(0, index)
        # torch keeps pinned blocks for reuse, and waits for the copy before it reuses one.
        pinned = torch.empty((len(index), *tensor.shape[1:]), dtype=tensor.dtype, pin_memory=True)
        return torch.index_select(tensor, 0, index, out=pinned).to(self._device, non_blocking=True)
