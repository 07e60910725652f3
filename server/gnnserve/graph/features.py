"""Joins features to a subgraph's structure, on the model's device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import CPU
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


class Structure(NamedTuple):
    """A subgraph whose arrays have reached the model's device."""

    subgraph: Subgraph
    words: Tensor | None  # all of them end to end, or None on a CPU, where they need not move


class Features:
    """A graph's attributes, at their `home`: the model's device, or the host."""

    def __init__(
        self, graph: Graph, device: torch.device = CPU, home: torch.device | None = None
    ) -> None:
        def place(arrays: dict[str, Array]) -> dict[str, Tensor]:
            return {name: torch.from_numpy(a).to(home or device) for name, a in arrays.items()}

        self._device = device
        self._nodes = {name: place(nodes.attributes) for name, nodes in graph.nodes.items()}
        self._edges = {name: place(edges.attributes) for name, edges in graph.edges.items()}
        self._constants = {
            name: torch.from_numpy(value).to(device) if isinstance(value, np.ndarray) else value
            for name, value in graph.constants.items()
        }

    def send(self, subgraph: Subgraph) -> Structure:
        """Move a subgraph to a GPU in one pinned transfer, without waiting for it."""
        if self._device == CPU:
            return Structure(subgraph, None)
        arrays = _arrays(subgraph)
        # torch keeps pinned blocks for reuse, and waits for the copy before it reuses one.
        pinned = torch.empty(sum(map(len, arrays)), dtype=torch.int64, pin_memory=True)
        np.concatenate(arrays, out=pinned.numpy())
        return Structure(subgraph, pinned.to(self._device, non_blocking=True))

    def gather(self, structure: Subgraph | Structure, *, outermost: bool = True) -> Batch:
        """Leaving the `outermost` nodes out needs the features to be on the model's device."""
        subgraph, words = self.send(structure) if isinstance(structure, Subgraph) else structure
        arrays = _arrays(subgraph)
        sent = iter(
            map(torch.from_numpy, arrays) if words is None else words.split(list(map(len, arrays)))
        )
        constants = {
            k: v.clone() if isinstance(v, Tensor) else v for k, v in self._constants.items()
        }
        batch = Batch(subgraph, {}, {}, {}, {}, constants, {})
        for name, nodes in subgraph.nodes.items():
            tables, count = self._nodes[name], nodes.ends[-1 if outermost else -2]
            batch.rows[name] = index = next(sent)
            batch.nodes[name] = {
                k: take_rows(t, nodes.rows[:count], index[:count]) for k, t in tables.items()
            }
            if not outermost:
                batch.stores.update(
                    {(name, k): Stored(table, index) for k, table in tables.items()}
                )
        for edge_type, edges in subgraph.edges.items():
            batch.edge_index[edge_type], index = (
                next(sent).view(edges.index.shape).clone(),
                next(sent),
            )
            batch.edges[edge_type] = {
                k: take_rows(t, edges.edge_ids, index) for k, t in self._edges[edge_type].items()
            }
        return batch


def take_rows(table: Tensor, rows: Indices, index: Tensor) -> Tensor:
    """table[rows], on the device that holds `index`, which is those same rows."""
    if index.is_cpu:  # NumPy gathers rows twice as fast as torch does
        return torch.from_numpy(table.numpy().take(rows, axis=0))
    if not table.is_cpu:
        return table.index_select(0, index)
    pinned = torch.empty((len(rows), *table.shape[1:]), dtype=table.dtype, pin_memory=True)
    torch.index_select(table, 0, torch.from_numpy(rows), out=pinned)
    return pinned.to(index.device, non_blocking=True)


def _arrays(subgraph: Subgraph) -> list[Indices]:
    rows = [nodes.rows for nodes in subgraph.nodes.values()]
    return rows + [a for e in subgraph.edges.values() for a in (e.index.reshape(-1), e.edge_ids)]
