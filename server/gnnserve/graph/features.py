"""This module holds the present values of a graph's attributes.

It also has `ShadowedFeatures`, which show other values for some rows without changing the real
ones. For example, a what-if read uses them to assume a change that is never stored.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gnnserve.device import CPU
from gnnserve.graph.columns import AnyColumn, Column, ComputedColumn, Shadow
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.store import Graph, StoreKey
from gnnserve_client.wire.changes import ATTRIBUTE_KINDS, Kind


class Features:
    """`Features` holds a column for each attribute of each node type and edge type.

    Attributes:
        device: This is the model's device. A column may be there or on the host.
        constants: These are the graph-level values, with their tensors on `device`.
        hold: This function makes a column that holds an array.
    """

    device: torch.device
    columns: dict[StoreKey, dict[str, AnyColumn]]
    constants: dict[str, Any]

    def __init__(
        self,
        graph: Graph,
        device: torch.device = CPU,
        hold: Callable[[Array], AnyColumn] | None = None,
    ) -> None:
        """Make a column for each attribute array of `graph`, by calling `hold` on the array.

        Without `hold`, each array is simply put on `device`. On the CPU, the column then shares its
        memory with the graph's immutable array, so no edit may be applied to it.
        """
        hold = hold or (lambda array: Column(torch.from_numpy(array).to(device)))
        self.hold = hold
        self.device = device
        self.columns = {
            store_key: {name: hold(array) for name, array in store.attributes.items()}
            for store_key, store in graph.stores.items()
        }
        self.constants = {
            name: torch.from_numpy(value).to(device) if isinstance(value, np.ndarray) else value
            for name, value in graph.constants.items()
        }

    def own_columns(self) -> list[tuple[StoreKey, Column]]:
        """List the columns that have to grow and shrink with the graph.

        Shadows are left out, because a shadow stores only the rows that were written to it.
        """
        return [
            (store_key, column)
            for store_key, columns in self.columns.items()
            for column in columns.values()
            if isinstance(column, Column)
        ]

    def apply(self, edits: Sequence[Edit]) -> None:
        """Write the edits' values. The columns must already have room for the rows they add.

        A new attribute that has no column yet gets a shadow, which holds only what is written.
        """
        for edit in edits:
            if edit.kind is Kind.ADD_GRAPH_ATTRIBUTE:
                value = torch.from_numpy(edit.first_value).to(self.device)[0]
                self.constants = self.constants | dict.fromkeys(edit.attributes, value)
            elif edit.kind in ATTRIBUTE_KINDS:
                [name] = edit.attributes
                shadow = Shadow(ComputedColumn.filled(edit.first_value))
                self.columns[edit.store_key].setdefault(name, shadow)
        for (store_key, name), (rows, values) in _written(edits).items():
            self.columns[store_key][name].put(rows, torch.from_numpy(values))
        for edit in edits:
            if edit.kind is Kind.SET_GRAPH:
                # The dict is replaced and not changed, because older views share it.
                self.constants = self.constants | {
                    name: self._as_constant(name, row) for name, row in edit.attributes.items()
                }

    def widened(self, graph: Graph) -> "Features":
        """Return features with these columns, and with new ones for a graph's other attributes."""
        columns = {
            id(array): self.columns[store_key][name]
            for store_key, store in graph.stores.items()
            for name, array in store.attributes.items()
            if name in self.columns[store_key]
        }
        widened = Features(graph, self.device, lambda it: columns.get(id(it)) or self.hold(it))
        widened.hold = self.hold
        return widened

    def read(self, store_key: StoreKey, name: str, rows: Indices) -> Array:
        """Copy some rows of an attribute to the host."""
        column = self.columns[store_key][name]
        return column.take(rows, torch.from_numpy(rows).to(column.tensor.device)).cpu().numpy()

    def _as_constant(self, name: str, row: Array) -> Any:
        """Return a graph-level value, given as one row, in the form that the model takes it."""
        if isinstance(self.constants[name], torch.Tensor):
            return torch.from_numpy(row).to(self.device)[0]
        return row.item()


class ShadowedFeatures(Features):
    """`ShadowedFeatures` reads through to other features, and never writes to them."""

    def __init__(self, under: Features, edits: Sequence[Edit] = ()) -> None:
        """Show the features `under` as they would be after `edits`."""
        self.device = under.device
        self.constants = under.constants
        self.columns = {
            store_key: {name: Shadow(column) for name, column in columns.items()}
            for store_key, columns in under.columns.items()
        }
        self.apply(edits)

    def preserve(self, edits: Sequence[Edit], structure: Overlay) -> None:
        """Keep the values that `edits` are about to overwrite in the features beneath.

        `structure` is the version of the graph that these features belong to. Rows that were added
        after that version are not kept, because no reader of that version asks for them.
        """
        for (store_key, name), (rows, _) in _written(edits).items():
            shadow = self.columns[store_key].get(name)
            if isinstance(shadow, Shadow):  # The attribute may be newer than this version.
                shadow.preserve(rows[rows < structure.stores[store_key].count])


def _written(edits: Sequence[Edit]) -> dict[tuple[StoreKey, str], tuple[Indices, Array]]:
    """Return, for each attribute, the distinct rows that some edits write, and the new values.

    If several edits write the same row, the value from the last of those edits is returned.
    """
    writes = defaultdict(list)
    for edit in edits:
        if edit.kind is Kind.SET_GRAPH or edit.kind in ATTRIBUTE_KINDS:
            continue
        for name, values in edit.attributes.items():
            writes[edit.store_key, name].append((edit.rows, values))
    return {attribute: _last_of(each) for attribute, each in writes.items()}


def _last_of(writes: list[tuple[Indices, Array]]) -> tuple[Indices, Array]:
    if len(writes) == 1:
        return writes[0]
    rows, values = map(np.concatenate, zip(*writes, strict=True))
    distinct, from_the_end = np.unique(rows[::-1], return_index=True)
    return distinct, values[::-1][from_the_end]
