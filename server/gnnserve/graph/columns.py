"""A column is a tensor with a row for each node or edge. It grows and shrinks with the graph."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.sizes import MIB

# Large arrays are copied in chunks of this size. A copy to a GPU goes through a buffer of pinned
# (page-locked) host memory, and this size limits each such buffer too. The limit matters because
# torch keeps pinned memory for reuse, and the host cannot page it out.
CHUNK_BYTES = 16 * MIB

# Below this number of rows, a write is quicker through NumPy than through torch.
_FEW_ROWS = 1024


def with_spare(count: int) -> int:
    """Return `count` plus some spare rows to allocate, so that a column seldom has to grow."""
    return count + count // 8 + 256


def chunks(values: Any) -> list[slice]:
    """Cut an array or a tensor into runs of rows that each hold about `CHUNK_BYTES`."""
    row_bytes = max(values[:1].nbytes, 1)
    step = max(CHUNK_BYTES // row_bytes, 1)
    return [slice(start, start + step) for start in range(0, len(values), step)]


class Column:
    """A `Column` holds its rows in one tensor, which may have spare rows at the end.

    Only one thread at a time may write to a column.

    Attributes:
        tensor: This holds all the rows, on the host or on the model's device.
        array: This is the same memory as a NumPy array. A column on a GPU has none.
    """

    tensor: Tensor
    array: Array

    def __init__(self, values: Tensor, zeros: Callable[[int], Tensor] | None = None) -> None:
        """Wrap `values`, without copying them.

        When the column has to grow, it calls `zeros(count)` to get a larger tensor of zeros.
        Without `zeros`, the larger tensor is allocated on the same device as `values`.
        """
        self._zeros = zeros
        # `reserve` allocates a larger tensor in advance and keeps it here, until `grow` moves the
        # column's rows into it.
        self._reserved: Tensor | None = None
        self._hold(values)

    @classmethod
    def of_flags(cls, count: int) -> "Column":
        """Make a column of flags that are all False.

        The operating system gives the column memory a page at a time, when the page is first
        written. A column with few flags set therefore costs little.
        """
        return cls(torch.from_numpy(np.zeros(count, np.bool_)))

    def take(self, rows: Indices, index: Tensor | None = None) -> Tensor:
        """Return a copy of some rows, on the host or on a GPU.

        To get the copy on a GPU, pass the same row numbers as `index`, in a tensor on that GPU.
        """
        if index is None or index.is_cpu:  # NumPy gathers rows twice as fast as torch does.
            return torch.from_numpy(self.array.take(rows, axis=0))
        if not self.tensor.is_cpu:
            return self.tensor.index_select(0, index)
        return self._send(rows, index.device)

    def put(self, rows: Indices, values: Tensor | bool, index: Tensor | None = None) -> None:
        """Write `values` to some rows, which must be distinct.

        If the caller already has the row numbers in a tensor on the column's GPU, it can pass that
        tensor as `index`. The row numbers then need not be sent to the GPU again.
        """
        tensor = self.tensor
        if isinstance(values, bool):
            self.array[rows] = values
        elif len(rows) < _FEW_ROWS and tensor.is_cpu and values.is_cpu:
            self.array[rows] = values.numpy()
        else:
            if index is None or tensor.is_cpu:
                index = torch.from_numpy(rows)
            tensor.index_copy_(0, index.to(tensor.device), values.to(tensor.device, tensor.dtype))

    def reserve(self, count: int) -> None:
        """Allocate what `grow(count)` will need, so that `grow` cannot fail.

        The column itself does not change, so other threads may go on using it.

        Raises:
            NoRoomError: The memory or the disk is full.
        """
        largest = self.tensor if self._reserved is None else self._reserved
        if count <= len(largest):
            return
        if self._zeros:
            self._reserved = self._zeros(with_spare(count))
        else:
            self._reserved = largest.new_zeros(with_spare(count), *largest.shape[1:])

    def grow(self, count: int) -> None:
        """Make the column at least `count` rows long. The new rows are zero."""
        if count > len(self.tensor):
            self.reserve(count)
            assert self._reserved is not None
            self._reserved[: len(self.tensor)] = self.tensor
            self._hold(self._reserved)
            self._reserved = None

    def drop(self, dead: Indices, count: int) -> None:
        """Remove the `dead` rows, and close the gaps by moving the later rows up in place.

        `count` is the number of rows that are in use before the removal.
        """
        if not len(dead):
            return
        tensor = self.tensor
        first = int(dead.min())
        kept = torch.from_numpy(np.delete(np.arange(first, count), dead - first)).to(tensor.device)
        destination = tensor[first : first + len(kept)]
        for chunk in chunks(destination):
            destination[chunk] = tensor[kept[chunk]]
        tensor[first + len(kept) : count] = 0

    def _send(self, rows: Indices, device: torch.device) -> Tensor:
        """Copy rows from the host to a GPU, a chunk at a time through one page-locked buffer."""
        tensor = self.tensor
        sent = torch.empty((len(rows), *tensor.shape[1:]), dtype=tensor.dtype, device=device)
        parts = chunks(sent)
        if not parts:
            return sent
        pinned = torch.empty(sent[parts[0]].shape, dtype=tensor.dtype, pin_memory=True)
        for part in parts:
            index = torch.from_numpy(rows[part])
            gathered = torch.index_select(tensor, 0, index, out=pinned[: len(index)])
            # The next chunk overwrites the pinned buffer, so each copy to the GPU must finish
            # first. Only the last copy can be left to run in the background.
            sent[part].copy_(gathered, non_blocking=part is parts[-1])
        return sent

    def _hold(self, values: Tensor) -> None:
        self.tensor = values
        if values.is_cpu:
            self.array = values.numpy()


class Shadow:
    """A `Shadow` lies on top of another column, and never writes to that column.

    The shadow stores each row that is written to it. A read gives the shadow's own value for such a
    row, and the value in the column beneath for every other row.
    """

    def __init__(self, under: "AnyColumn") -> None:
        self._under = under
        self._own_rows = NOTHING
        self._own_values: Column | None = None  # Row i holds the value of `_own_rows[i]`.

    @property
    def tensor(self) -> Tensor:
        """Return the tensor beneath, which callers may use only for its type, width and device."""
        return self._under.tensor

    def take(self, rows: Indices, index: Tensor | None = None) -> Tensor:
        """Copy some rows, as `Column.take` does."""
        if not self._own_values:
            return self._under.take(rows, index)
        places, _ = relabel(self._own_rows, rows, False)
        is_own = places < len(self._own_rows)
        own_positions = is_own.nonzero()[0]
        if not len(own_positions):
            return self._under.take(rows, index)
        places = places[own_positions]
        own_values = self._own_values.take(places, _on_device_of(index, places))
        if len(own_positions) == len(rows):
            return own_values
        # The shadow's own rows may include new nodes, which the column beneath lacks. Row 0 is read
        # in place of each own row, and is then overwritten with the shadow's value.
        rows = np.where(is_own, 0, rows)
        values = Column(self._under.take(rows, _on_device_of(index, rows)))
        values.put(own_positions, own_values)
        return values.tensor

    def put(self, rows: Indices, values: Tensor, index: Tensor | None = None) -> None:
        """Write `values` to some distinct rows, and leave the column beneath as it is."""
        if not self._own_values:
            self._own_rows = rows
            self._own_values = Column(values.to(self.tensor, copy=True))
            return
        places, self._own_rows = relabel(self._own_rows, rows, True)
        self._own_values.grow(len(self._own_rows))
        self._own_values.put(places, values)

    def preserve(self, rows: Indices) -> None:
        """Copy some rows into the shadow, before they are overwritten in the column beneath.

        `rows` must have no repeats.
        """
        self.put(rows, self.take(rows, _on_device_of(self.tensor, rows)))


class ComputedColumn:
    """A `ComputedColumn` stores nothing, and cannot be written. A function gives its rows."""

    def __init__(self, like: Tensor, rows_of: Callable[[Indices, Tensor | None], Tensor]) -> None:
        """`like` has the column's dtype and row shape. `rows_of` takes the arguments of `take`."""
        self.tensor = like
        self._rows_of = rows_of

    @classmethod
    def filled(cls, row: Array) -> "ComputedColumn":
        """Return a column in which every row is `row[0]`."""
        return cls(
            torch.from_numpy(row), lambda rows, _: torch.from_numpy(row.repeat(len(rows), 0))
        )

    @classmethod
    def cast(cls, under: "AnyColumn", dtype: torch.dtype) -> "ComputedColumn":
        like = under.tensor[:0].to(dtype)
        return cls(like, lambda rows, index: under.take(rows, index).to(dtype))

    def take(self, rows: Indices, index: Tensor | None = None) -> Tensor:
        """Copy some rows, as `Column.take` does."""
        values = self._rows_of(rows, index)
        return values if index is None else values.to(index.device)

    def put(self, rows: Indices, values: Tensor, index: Tensor | None = None) -> None:
        raise TypeError("a computed column cannot be written")


AnyColumn: TypeAlias = Column | Shadow | ComputedColumn


def _on_device_of(other: Tensor | None, rows: Indices) -> Tensor | None:
    """Copy `rows` to the GPU that holds `other`. Return None if `other` is not on a GPU."""
    if other is None or other.is_cpu:
        return None
    return torch.from_numpy(rows).to(other.device)
