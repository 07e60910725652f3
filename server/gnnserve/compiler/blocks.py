"""A *block* is the nodes that one run of a stage computes, or the edges of one walk from them.

The methods here are all that a stage does besides calling torch row by row.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnserve.compiler.expressions import Attribute, Expression, Reduction
from gnnserve.device import CPU
from gnnserve.graph.kernels import Indices
from gnnserve.model.aggregation import reduce_rows


class Stored(NamedTuple):
    """A `Stored` says where a value lies for each item of a block: at `table[places]`."""

    table: Tensor
    places: Tensor


def as_tensor(array: Indices, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device == CPU else tensor.to(device, non_blocking=True)


class NodeBlock:
    """A `NodeBlock` holds some distinct nodes of one type.

    Attributes:
        stored: This says where each attribute or kept value that the stage reads of them lies.
    """

    def __init__(self, rows: Indices) -> None:
        self.rows = rows
        self.stored: dict[Expression, Stored] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, value: Expression) -> Tensor:
        table, places = self.stored[value]
        return table.index_select(0, places)


class EdgeBlock:
    """An `EdgeBlock` holds the edges of a block's nodes, grouped by node and in their stored order.

    Attributes:
        rows: These are the rows of the edges' far ends.
        stored: This says where each attribute or kept value that the stage reads of those lies.
    """

    def __init__(
        self,
        near_rows: Indices,
        edges: tuple[Indices, Indices, Indices],
        read_attribute: Callable[[Attribute, Indices], Tensor],
        device: torch.device,
    ) -> None:
        """Wrap `edges`, as `Adjacency.edges_of(near_rows)` gives them.

        `read_attribute(attribute, slots)` must return the values of the edges in those slots.
        """
        self._owners, self.rows, self._slots = edges
        self.stored: dict[Expression, Stored] = {}
        self._near_rows = near_rows
        self._read_attribute = read_attribute
        self._device = device

    def __len__(self) -> int:
        return len(self.rows)

    def with_self_loops(self, wanted: bool) -> "EdgeBlock":
        """Return only the self-loops, or only the other edges."""
        is_picked = (self.rows == self._near_rows[self._owners]) == wanted
        return self if is_picked.all() else self._subset(is_picked.nonzero()[0])

    def pick(self, mask: Tensor) -> "EdgeBlock":
        """Return the edges at which a mask is True. On a GPU, the host waits for the mask."""
        return self._subset(mask.cpu().numpy().nonzero()[0])

    def is_self_loop(self) -> Tensor:
        return as_tensor(self.rows == self._near_rows[self._owners], self._device)

    def attribute(self, attribute: Attribute) -> Tensor:
        return self._read_attribute(attribute, self._slots)

    def read(self, value: Expression) -> Tensor:
        """Return a stored value of each edge's far end."""
        table, places = self.stored[value]
        return table.index_select(0, places)

    def spread(self, of_nodes: Tensor) -> Tensor:
        """Give each edge the row of its near end."""
        return of_nodes.index_select(0, self._owner_tensor)

    def degrees(self, dtype: torch.dtype) -> Tensor:
        bounds = self._bounds
        return as_tensor(bounds[1:] - bounds[:-1], self._device).to(dtype)

    def aggregate(self, messages: Tensor, reduction: Reduction) -> Tensor:
        """Reduce the messages of each node's edges."""
        shape = (len(self._near_rows), *messages.shape[1:])
        if not len(self) or not messages.numel():
            return messages.new_zeros(shape)
        if reduction == "last":
            # A node that has no edge reads the zeros after the messages.
            starts, ends = self._bounds[:-1], self._bounds[1:]
            last = as_tensor(np.where(ends > starts, ends - 1, len(self)), self._device)
            padded = torch.cat([messages, messages.new_zeros(1, *shape[1:])])
            return padded.index_select(0, last)
        if reduction == "sum" and messages.is_floating_point():
            every_edge = torch.arange(len(self), device=self._device)
            table = messages.reshape(len(self), -1)
            return reduce_rows(table, every_edge, self._bound_tensor, "sum").view(shape)
        owners = self._owner_tensor.view(-1, *[1] * len(shape[1:])).expand_as(messages)
        zeros = messages.new_zeros(shape)
        return zeros.scatter_reduce_(0, owners, messages, reduction, include_self=False)

    def aggregate_stored(
        self, value: Expression, weights: Tensor | None, reduction: Reduction
    ) -> Tensor:
        """Reduce a stored value of each node's neighbours, without copying it first."""
        table, places = self.stored[value]
        num_nodes = len(self._near_rows)
        row_shape = table.shape[1:]
        if not len(self):
            return table.new_zeros(num_nodes, *row_shape)
        bounds = self._bound_tensor
        num_heads = 1 if weights is None else weights.numel() // len(self)
        if num_heads == 1:
            flat = table if len(row_shape) == 1 else table.reshape(len(table), -1)
            reduced = reduce_rows(flat, places, bounds, reduction, weights)
            return reduced if len(row_shape) == 1 else reduced.view(num_nodes, *row_shape)

        # Each head has weights of its own. So each head of each node is reduced as if it were a
        # node, in a table that has a row for each head.
        assert weights is not None
        heads = torch.arange(num_heads, device=self._device).unsqueeze(1)
        by_head = reduce_rows(
            table.reshape(len(table) * num_heads, -1),
            (places * num_heads + heads).view(-1),
            torch.cat([(bounds[:-1] + heads * len(self)).view(-1), bounds[-1:] * num_heads]),
            reduction,
            weights.reshape(len(self), num_heads).t(),
        )
        return by_head.view(num_heads, num_nodes, -1).transpose(0, 1).reshape(-1, *row_shape)

    @cached_property
    def _bounds(self) -> Indices:
        """Return where each node's edges begin, followed by the number of all edges."""
        return self._owners.searchsorted(np.arange(len(self._near_rows) + 1))

    @cached_property
    def _bound_tensor(self) -> Tensor:
        return as_tensor(self._bounds, self._device)

    @cached_property
    def _owner_tensor(self) -> Tensor:
        return as_tensor(self._owners, self._device)

    def _subset(self, positions: Indices) -> "EdgeBlock":
        edges = self._owners[positions], self.rows[positions], self._slots[positions]
        subset = EdgeBlock(self._near_rows, edges, self._read_attribute, self._device)
        for value, (table, places) in self.stored.items():
            subset.stored[value] = Stored(table, places[as_tensor(positions, self._device)])
        return subset
