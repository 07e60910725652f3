"""Where the arrays that a server keeps will live, within its memory budget."""

import logging
import math
import mmap
import os
import tempfile
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnserve.config import Config
from gnnserve.device import CPU, allocated_bytes, free_bytes, numpy_dtype
from gnnserve.errors import NoRoomError
from gnnserve.graph.columns import Column, chunks, with_spare
from gnnserve.graph.kernels import Array
from gnnserve.graph.prefetch import PagedColumn
from gnnserve.graph.store import Graph
from gnnserve.resources import free_host_bytes
from gnnserve.sizes import MIB, format_size

log = logging.getLogger("gnnserve")


class MemoryTier(StrEnum):
    DEVICE = "on the device"
    HOST = "in host memory"
    MAPPED = "in mapped files"


@dataclass(frozen=True)
class Share:
    nbytes: int
    tier: MemoryTier


@dataclass(frozen=True)
class Placement:
    answers: Share
    state: Share
    features: Share
    budget_bytes: int  # on the host
    device_limit_bytes: int  # the budget on a GPU, plus what was allocated there beforehand
    batch_bytes: int  # the most that one pass may use, on the device
    device: torch.device
    scratch: Path  # the folder for mapped files of our own
    changing: bool  # whether the graph takes changes, so that columns must be ours, with room
    paged: bool  # whether the mapped files are more than the host has room to cache

    @property
    def shares(self) -> dict[str, Share]:
        named = {"features": self.features, "layer state": self.state, "answer table": self.answers}
        return {name: share for name, share in named.items() if share.nbytes}

    def __str__(self) -> str:
        shares = [f"{name} {format_size(s.nbytes)} {s.tier}" for name, s in self.shares.items()]
        return ", ".join([*shares, f"within a budget of {format_size(self.budget_bytes)}"])

    def device_of(self, share: Share) -> torch.device:
        return self.device if share.tier is MemoryTier.DEVICE else CPU

    def zeros(self, share: Share, shape: tuple[int, ...], dtype: torch.dtype) -> Column:
        """Make a column in its share's home. Raises NoRoomError.

        A column grows by being copied, so for a moment it needs over twice its size. One that has
        no room for that on the device moves to the host, and stays there.
        """
        tier, row_shape = share.tier, shape[1:]

        def larger(rows: int) -> Tensor:
            nonlocal tier
            if tier is MemoryTier.DEVICE:
                if (on_device := self._zeros_on_device((rows, *row_shape), dtype)) is not None:
                    return on_device
                nbytes = _bytes_of((rows, *row_shape), dtype)
                tier = self._tier_on_host(nbytes)
                log.warning(
                    "An array has outgrown its room on %s, so its %s now lie %s",
                    self.device,
                    format_size(nbytes),
                    tier,
                )
            return self._allocate(tier, (rows, *row_shape), dtype)

        first_shape = (with_spare(shape[0]) if self.changing else shape[0], *row_shape)
        if tier is MemoryTier.DEVICE:
            return Column(torch.zeros(first_shape, dtype=dtype, device=self.device), larger)
        return self._column_class(share)(self._allocate(tier, first_shape, dtype), larger)

    def hold(self, share: Share, array: Array) -> Column:
        """Make a column of an array, copied only if it must move or grow. Raises NoRoomError."""
        values, mapping = torch.from_numpy(array), _mapping(array)
        if not self.changing and share.tier is (MemoryTier.MAPPED if mapping else MemoryTier.HOST):
            return self._column_class(share)(values)
        column = self.zeros(share, array.shape, values.dtype)
        for chunk in chunks(array):
            column.tensor[: len(array)][chunk] = values[chunk]
            if mapping:  # so that the array is never held twice
                mapping.madvise(mmap.MADV_DONTNEED)
        return column

    def _column_class(self, share: Share) -> type[Column]:
        return PagedColumn if self.paged and share.tier is MemoryTier.MAPPED else Column

    def _zeros_on_device(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """Return None if the budget, or the device itself, has no room beside what is there."""
        if allocated_bytes(self.device) + _bytes_of(shape, dtype) > self.device_limit_bytes:
            return None
        try:
            return torch.zeros(shape, dtype=dtype, device=self.device)
        except torch.OutOfMemoryError:  # Another process has taken the room.
            return None

    def _tier_on_host(self, nbytes: int) -> MemoryTier:
        used = sum(share.nbytes for share in self.shares.values() if share.tier is MemoryTier.HOST)
        room = min(self.budget_bytes - used, free_host_bytes() // 2)
        return MemoryTier.HOST if nbytes <= room else MemoryTier.MAPPED

    def _allocate(self, tier: MemoryTier, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeros on the host, which take memory only once written. Raises NoRoomError."""
        nbytes = _bytes_of(shape, dtype)
        try:
            if tier is not MemoryTier.MAPPED or not nbytes:
                return torch.from_numpy(np.zeros(shape, numpy_dtype(dtype)))
            with tempfile.TemporaryFile(dir=self.scratch) as file:
                if hasattr(os, "posix_fallocate"):  # or a full disk would be a crash, later
                    os.posix_fallocate(file.fileno(), 0, nbytes)
                return torch.from_numpy(np.memmap(file, numpy_dtype(dtype), "w+", shape=shape))
        except MemoryError:
            raise NoRoomError(f"cannot allocate {format_size(nbytes)} of memory") from None
        except OSError as error:
            raise NoRoomError(
                f"cannot map {format_size(nbytes)} in {self.scratch}: {error.strerror}."
                " Raise --memory, or give a --state-dir with room"
            ) from None


def place(
    graph: Graph, answer_bytes: int, state_bytes: int, config: Config, device: torch.device
) -> Placement:
    """Give each array the best home that still has room, those read most often first."""
    free = {
        MemoryTier.HOST: free_host_bytes(),
        MemoryTier.DEVICE: 0 if device == CPU else free_bytes(device),
    }
    budgets = {
        MemoryTier.HOST: config.memory or free[MemoryTier.HOST] // 2,
        MemoryTier.DEVICE: min(
            config.memory or free[MemoryTier.DEVICE], free[MemoryTier.DEVICE] // 2
        ),
    }
    used = dict.fromkeys(MemoryTier, 0)

    def share(nbytes: int, tiers: list[MemoryTier], last: MemoryTier = MemoryTier.MAPPED) -> Share:
        tier = next((h for h in tiers if budgets[h] and used[h] + nbytes <= budgets[h]), last)
        used[tier] += nbytes
        return Share(nbytes, tier)

    anywhere = [MemoryTier.DEVICE, MemoryTier.HOST]
    answers, state = share(answer_bytes, [MemoryTier.HOST]), share(state_bytes, anywhere)
    mapped = any(map(_mapping, graph.attribute_arrays))  # if not, they are the caller's own arrays
    features = share(
        graph.attribute_bytes, anywhere, MemoryTier.MAPPED if mapped else MemoryTier.HOST
    )
    working = MemoryTier.HOST if device == CPU else MemoryTier.DEVICE
    batch_bytes = config.batch_memory or max(free[working] - used[working], MIB) // 2
    scratch = config.state_dir or Path(tempfile.gettempdir())
    return Placement(
        answers,
        state,
        features,
        budgets[MemoryTier.HOST],
        budgets[MemoryTier.DEVICE] + allocated_bytes(device),
        batch_bytes,
        device,
        scratch,
        config.writable,
        paged=used[MemoryTier.HOST] + used[MemoryTier.MAPPED] > free[MemoryTier.HOST],
    )


def _bytes_of(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def _mapping(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None
