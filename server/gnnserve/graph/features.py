"""Joins features to a subgraph's structure, on the model's device."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

from gnnserve.device import CPU
from gnnserve.graph.columns import AnyColumn, Column, Shadow
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import Edit
from gnnserve.graph.store import EdgeType, Graph, StoreKey
from gnnserve.variants import variant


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
        self.device = device
        self.columns: dict[StoreKey, dict[str, AnyColumn]] = {
            store_key: {name: hold(array) for name, array in store.attributes.items()}
            for store_key, store in graph.stores.items()
        }
        self.constants = {
            name: torch.from_numpy(value).to(device) if isinstance(value, np.ndarray) else value
            for name, value in graph.constants.items()
        }

    @property
    def can_be_read_in_place(self) -> bool:
        """Whether each node attribute is one tensor, with every row, on the model's device."""
        return all(
            isinstance(column, Column) and column.tensor.device == self.device
            for store_key, columns in self.columns.items()
            if not isinstance(store_key, EdgeType)
            for column in columns.values()
        )

    def apply(self, edits: Sequence[Edit]) -> None:
        """The columns must have grown already, to hold the rows that the edits add."""
        for (store_key, name), (rows, values) in _written(edits).items():
            self.columns[store_key][name].put(rows, torch.from_numpy(values))

    def assuming(self, edits: Sequence[Edit]) -> "Features":
        """Features with these edits applied, which share all the rest."""
        other = variant(
            self, columns={store_key: dict(each) for store_key, each in self.columns.items()}
        )
        for (store_key, name), (rows, values) in _written(edits).items():
            other.columns[store_key][name] = shadow = Shadow(self.columns[store_key][name])
            shadow.put(rows, torch.from_numpy(values))
        return other


def _written(edits: Sequence[Edit]) -> dict[tuple[StoreKey, str], tuple[Indices, Array]]:
    """The distinct rows that edits write in each attribute, and the last values of each."""
    parts = defaultdict(list)
    for edit in edits:
        for name, values in edit.attributes.items():
            parts[edit.store_key, name].append((edit.rows, values))
    return {key: some[0] if len(some) == 1 else _latest(some) for key, some in parts.items()}


def _latest(parts: list[tuple[Indices, Array]]) -> tuple[Indices, Array]:
    rows, values = map(np.concatenate, zip(*parts, strict=True))
    distinct, from_last = np.unique(rows[::-1], return_index=True)
    return distinct, values[::-1][from_last]
