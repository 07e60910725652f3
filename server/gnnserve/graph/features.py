"""Joins features to a subgraph's structure, on the model's device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import CPU
from gnnserve.graph.columns import CHUNK_BYTES, AnyColumn, Column, Shadow
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import Edit
from gnnserve.graph.store import EdgeType, Graph, Of
from gnnserve.graph.subgraph import Subgraph
from gnnserve.variants import variant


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
    """A graph's attributes as they now are: on the model's device, or on the host."""

    def __init__(
        self,
        graph: Graph,
        device: torch.device = CPU,
        hold: Callable[[Array], Column] | None = None,
    ) -> None:
        """Only if `hold` makes copies may edits be applied."""
        hold = hold or (lambda array: Column(torch.from_numpy(array).to(device)))
        self._device = device
        self.columns: dict[Of, dict[str, AnyColumn]] = {
            of: {name: hold(array) for name, array in store.attributes.items()}
            for of, store in graph.stores.items()
        }
        self._constants = {
            name: torch.from_numpy(value).to(device) if isinstance(value, np.ndarray) else value
            for name, value in graph.constants.items()
        }

    @property
    def can_be_read_in_place(self) -> bool:
        """Whether each node attribute is one tensor, with every row, on the model's device."""
        return all(
            isinstance(column, Column) and column.tensor.device == self._device
            for of, columns in self.columns.items()
            if not isinstance(of, EdgeType)
            for column in columns.values()
        )

    def apply(self, edits: Sequence[Edit]) -> None:
        """The columns must have grown already, to hold the rows that the edits add."""
        for (of, name), (rows, values) in _written(edits).items():
            self.columns[of][name].put(rows, torch.from_numpy(values))

    def assuming(self, edits: Sequence[Edit]) -> "Features":
        """Features with these edits applied, which share all the rest."""
        other = variant(self, columns={of: dict(each) for of, each in self.columns.items()})
        for (of, name), (rows, values) in _written(edits).items():
            other.columns[of][name] = shadow = Shadow(self.columns[of][name])
            shadow.put(rows, torch.from_numpy(values))
        return other

    def send(self, subgraph: Subgraph) -> Structure:
        """Move a subgraph to a GPU in one transfer, which is pinned unless it is large."""
        if self._device == CPU:
            return Structure(subgraph, None)
        arrays = _arrays(subgraph)
        if sum(array.nbytes for array in arrays) > CHUNK_BYTES:
            return Structure(subgraph, torch.from_numpy(np.concatenate(arrays)).to(self._device))
        # torch keeps pinned blocks for reuse, and waits for the copy before it reuses one.
        pinned = torch.empty(sum(map(len, arrays)), dtype=torch.int64, pin_memory=True)
        np.concatenate(arrays, out=pinned.numpy())
        return Structure(subgraph, pinned.to(self._device, non_blocking=True))

    def gather(self, structure: Subgraph | Structure, *, outermost: bool = True) -> Batch:
        """Leaving the `outermost` nodes out needs features that `can_be_read_in_place`."""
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
            tables, count = self.columns[name], nodes.ends[-1 if outermost else -2]
            batch.rows[name] = index = next(sent)
            batch.nodes[name] = {
                k: t.take(nodes.rows[:count], index[:count]) for k, t in tables.items()
            }
            if not outermost:
                batch.stores.update(
                    {(name, k): Stored(table.tensor, index) for k, table in tables.items()}
                )
        for edge_type, edges in subgraph.edges.items():
            batch.edge_index[edge_type] = next(sent).view(edges.index.shape).clone()
            index = next(sent)
            batch.edges[edge_type] = {
                k: t.take(edges.edge_ids, index) for k, t in self.columns[edge_type].items()
            }
        return batch


def _written(edits: Sequence[Edit]) -> dict[tuple[Of, str], tuple[Indices, Array]]:
    """The distinct rows that edits write in each attribute, and the last values of each."""
    parts = defaultdict(list)
    for edit in edits:
        for name, values in edit.attributes.items():
            parts[edit.of, name].append((edit.rows, values))
    return {key: some[0] if len(some) == 1 else _latest(some) for key, some in parts.items()}


def _latest(parts: list[tuple[Indices, Array]]) -> tuple[Indices, Array]:
    rows, values = map(np.concatenate, zip(*parts, strict=True))
    distinct, from_last = np.unique(rows[::-1], return_index=True)
    return distinct, values[::-1][from_last]


def _arrays(subgraph: Subgraph) -> list[Indices]:
    rows = [nodes.rows for nodes in subgraph.nodes.values()]
    return rows + [a for e in subgraph.edges.values() for a in (e.index.reshape(-1), e.edge_ids)]
