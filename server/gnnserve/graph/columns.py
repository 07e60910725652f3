"""Tensors with a row for each node or edge, which follow the graph as it changes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.sizes import MIB

# This also bounds a pinned buffer. torch never frees those, and the host cannot page them out.
CHUNK_BYTES = 16 * MIB
_FEW_ROWS = 1024


def with_spare(count: int) -> int:
    """Growing copies a column, so it is made rare. On the host, an unused row takes no memory."""
    return count + count // 8 + 256


def chunks(values: Any) -> list[slice]:
    """Runs of rows that are each small enough to copy."""
    step = max(CHUNK_BYTES // max(values[:1].nbytes, 1), 1)
    return [slice(start, start + step) for start in range(0, len(values), step)]


class Column:
    """It may have more rows than the graph. Only one thread may write, and only to its own."""

    array: Array  # the same memory, if that is on the host

    def __init__(self, values: Tensor, zeros: Callable[[int], Tensor] | None = None) -> None:
        """`zeros` allocates a tensor of more rows, for the column to move to when it is full."""
        self._zeros = zeros
        self._larger: Tensor | None = None  # What `reserve` has allocated, until `grow` uses it.
        self._hold(values)

    @classmethod
    def of_flags(cls, count: int) -> "Column":
        return cls(torch.zeros(count, dtype=torch.bool))

    def take(self, rows: Indices, index: Tensor | None = None) -> Tensor:
        """A copy of some rows: on the device that holds `index`, the same rows, or on the host."""
        if index is None or index.is_cpu:  # NumPy gathers rows twice as fast as torch does
            return torch.from_numpy(self.array.take(rows, axis=0))
        if not self.tensor.is_cpu:
            return self.tensor.index_select(0, index)
        return self._send(rows, index.device)

    def put(self, rows: Indices, values: Tensor | bool, index: Tensor | None = None) -> None:
        """Write distinct rows. An `index` that is on the column's device saves a transfer."""
        table = self.tensor
        if isinstance(values, bool):
            self.array[rows] = values
        elif len(rows) < _FEW_ROWS and table.is_cpu and values.is_cpu:  # NumPy starts sooner
            self.array[rows] = values.numpy()
        else:
            index = torch.from_numpy(rows) if index is None or table.is_cpu else index
            table.index_copy_(0, index.to(table.device), values.to(table.device, table.dtype))

    def reserve(self, count: int) -> None:
        """Allocate what `grow(count)` will need, so that it cannot fail. Raises NoRoomError.

        The column itself does not change, so other threads may go on using it.
        """
        largest = self.tensor if self._larger is None else self._larger
        if count > len(largest):
            size, shape = with_spare(count), largest.shape[1:]
            self._larger = self._zeros(size) if self._zeros else largest.new_zeros(size, *shape)

    def grow(self, count: int) -> None:
        """Make the column at least `count` rows long. The new rows are zero."""
        if count > len(self.tensor):
            self.reserve(count)
            assert self._larger is not None
            self._larger[: len(self.tensor)] = self.tensor
            self._hold(self._larger)
            self._larger = None

    def drop(self, dead: Indices, count: int) -> None:
        """Close up, in place, over some of the first `count` rows."""
        if not len(dead):
            return
        first, table = int(dead.min()), self.tensor
        kept = torch.from_numpy(np.delete(np.arange(first, count), dead - first)).to(table.device)
        moved = table[first : first + len(kept)]
        for chunk in chunks(moved):
            moved[chunk] = table[kept[chunk]]
        table[first + len(kept) : count] = 0

    def _send(self, rows: Indices, device: torch.device) -> Tensor:
        """Copy rows from the host to a GPU, a chunk at a time through one pinned buffer."""
        table, index = self.tensor, torch.from_numpy(rows)
        sent = torch.empty((len(rows), *table.shape[1:]), dtype=table.dtype, device=device)
        if not (parts := chunks(sent)):
            return sent
        pinned = torch.empty(sent[parts[0]].shape, dtype=table.dtype, pin_memory=True)
        for part in parts:
            gathered = torch.index_select(table, 0, index[part], out=pinned[: len(index[part])])
            # Each copy but the last must end before the buffer is filled again.
            sent[part].copy_(gathered, non_blocking=part is parts[-1])
        return sent

    def _hold(self, values: Tensor) -> None:
        self.tensor = values
        if values.is_cpu:
            self.array = values.numpy()


class Shadow:
    """A column as it would be. What is put in it is kept apart, and hides the rows beneath."""

    def __init__(self, under: "AnyColumn") -> None:
        self._under, self._rows = under, NOTHING
        self._own: Column | None = None

    @property
    def tensor(self) -> Tensor:
        """For its type, its width and its device alone."""
        return self._under.tensor

    def take(self, rows: Indices, index: Tensor | None = None) -> Tensor:
        places, _ = relabel(self._rows, rows, False)
        is_hidden = places < len(self._rows)
        if not len(hidden := is_hidden.nonzero()[0]) or not self._own:
            return self._under.take(rows, index)
        own = self._own.take(places := places[hidden], _beside(places, index))
        if len(hidden) == len(rows):
            return own
        rows = np.where(is_hidden, 0, rows)  # as a new row has none beneath it
        values = Column(self._under.take(rows, _beside(rows, index)))
        values.put(hidden, own)
        return values.tensor

    def put(self, rows: Indices, values: Tensor | bool, index: Tensor | None = None) -> None:
        if isinstance(values, bool):
            values = torch.from_numpy(np.full(len(rows), values))
        if not self._own:
            self._rows, self._own = rows, Column(values.to(self.tensor, copy=True))
            return
        places, self._rows = relabel(self._rows, rows, True)
        self._own.grow(len(self._rows))
        self._own.put(places, values)


AnyColumn: TypeAlias = Column | Shadow


def _beside(rows: Indices, index: Tensor | None) -> Tensor | None:
    return None if index is None or index.is_cpu else torch.from_numpy(rows).to(index.device)
