"""This module decides which memory tier holds each of a server's arrays, within its budget."""

import logging
import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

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
    """A `Share` says how large one kind of array is, and which kind of memory holds it.

    For example, all the features together are one share.
    """

    nbytes: int
    tier: MemoryTier


class _Measured(NamedTuple):
    """`_Measured` is the free and the allocated memory at a server's start.

    The figures are adjusted to what they would be without the model's weights.
    """

    free_host_bytes: int
    free_device_bytes: int
    allocated_device_bytes: int


class Neighbours(NamedTuple):
    """`Neighbours` says what a model shares its server with.

    Attributes:
        graph: The server holds the features of this graph, which may be more than the model's.
        feature_tier: If the server holds them already, they are in this kind of memory.
        placements: These are the placements of the other models.
    """

    graph: Graph | None = None
    feature_tier: MemoryTier | None = None
    placements: Sequence["Placement"] = ()


class MemoryBudget:
    """A `MemoryBudget` lasts as long as its server, and places the arrays of each model in turn.

    It measures free memory only for the first model. At a reload, the old model still holds its
    arrays, so another measurement would give the new model less than the old one had.

    Attributes:
        neighbours: This describes the surroundings of the next model to be placed.
    """

    def __init__(self, config: Config, device: torch.device) -> None:
        self.device = device
        self.neighbours = Neighbours()
        self._config = config
        self._measured: _Measured | None = None
        self._device_limit_bytes = 0
        self._is_reloading = False

    def place(
        self, graph: Graph, weight_bytes: int, output_bytes: int, state_bytes: int
    ) -> "Placement":
        """Give each kind of array the fastest memory that has room for it.

        The kinds that are read most often choose first: the output cache, then the layer state, and
        then the features.

        The model's weights must be on the device already. Features that the server holds already
        stay where they are.
        """
        config = self._config
        shared_graph, feature_tier, others = self.neighbours
        graph = shared_graph or graph
        all_weight_bytes = weight_bytes + sum(other.weight_bytes for other in others)
        free = self._free_bytes(all_weight_bytes)
        half_the_device = free[MemoryTier.DEVICE] // 2
        budgets = {
            MemoryTier.HOST: config.memory or free[MemoryTier.HOST] // 2,
            MemoryTier.DEVICE: min(config.memory or half_the_device, half_the_device),
        }
        used = dict.fromkeys(MemoryTier, 0)
        for other in others:
            for taken in (other.outputs, other.state):
                used[taken.tier] += taken.nbytes

        def share(nbytes: int, tiers: list[MemoryTier], last_resort: MemoryTier) -> Share:
            with_room = (t for t in tiers if budgets[t] and used[t] + nbytes <= budgets[t])
            tier = next(with_room, last_resort)
            used[tier] += nbytes
            return Share(nbytes, tier)

        anywhere = [MemoryTier.DEVICE, MemoryTier.HOST]
        features = share(graph.attribute_bytes, [], feature_tier) if feature_tier else None
        outputs = share(output_bytes, [MemoryTier.HOST], MemoryTier.MAPPED)
        state = share(state_bytes, anywhere, MemoryTier.MAPPED)
        if not features:
            # Features that are not in mapped files were passed in by the caller as ordinary arrays.
            # They are in host memory already, so they stay there even if the budget has no room.
            is_mapped = any(map(_mapping, graph.attribute_arrays))
            last_resort = MemoryTier.MAPPED if is_mapped else MemoryTier.HOST
            features = share(graph.attribute_bytes, anywhere, last_resort)

        assert self._measured
        others_bytes = self._measured.allocated_device_bytes + all_weight_bytes
        self._device_limit_bytes = budgets[MemoryTier.DEVICE] + others_bytes
        working = MemoryTier.HOST if self.device == CPU else MemoryTier.DEVICE
        # Each model has an engine thread of its own, so all of them may run a batch at once.
        spare_bytes = max(free[working] - used[working], MIB) // (1 + len(config.models))
        return Placement(
            outputs=outputs,
            state=state,
            features=features,
            budget=self,
            budget_bytes=budgets[MemoryTier.HOST],
            batch_bytes=config.batch_memory or spare_bytes // 2,
            weight_bytes=weight_bytes,
            scratch=config.state_dir or Path(tempfile.gettempdir()),
            takes_changes=config.writable,
            paged=used[MemoryTier.HOST] + used[MemoryTier.MAPPED] > free[MemoryTier.HOST],
        )

    def has_room_on_device(self, nbytes: int) -> bool:
        """Return whether the budget allows a new array beside all that is on the device."""
        within_limit = allocated_bytes(self.device) + nbytes <= self._device_limit_bytes
        return within_limit or self._is_reloading

    @contextmanager
    def reloading(self) -> Iterator[None]:
        """Ignore the device's memory budget during a reload.

        The device holds both the old and the new model for a while. If the budget applied, an array
        that grew during that time could be moved to the host, and would stay there.
        """
        self._is_reloading = True
        try:
            yield
        finally:
            self._is_reloading = False

    def _free_bytes(self, weight_bytes: int) -> dict[MemoryTier, int]:
        """Return the memory that was free at the start, less what these weights take."""
        if self.device == CPU:
            self._measured = self._measured or _Measured(free_host_bytes() + weight_bytes, 0, 0)
            free_on_host = self._measured.free_host_bytes - weight_bytes
            return {MemoryTier.HOST: max(free_on_host, 0), MemoryTier.DEVICE: 0}
        self._measured = self._measured or _Measured(
            free_host_bytes(),
            free_bytes(self.device) + weight_bytes,
            allocated_bytes(self.device) - weight_bytes,
        )
        return {
            MemoryTier.HOST: self._measured.free_host_bytes,
            MemoryTier.DEVICE: max(self._measured.free_device_bytes - weight_bytes, 0),
        }


@dataclass(frozen=True)
class Placement:
    """A `Placement` says where one model's arrays live, and allocates them there.

    Attributes:
        budget_bytes: This is the budget on the host.
        batch_bytes: This is the most memory that one pass may use on the model's device.
        scratch: This is the folder for the server's own mapped files.
        takes_changes: This says whether the server accepts changes. If so, each column must be a
            writable copy, with spare rows for new nodes or edges.
        paged: This says whether the mapped files are too large for the host to cache in its free
            memory, so that reading them may need the disk.
    """

    outputs: Share
    state: Share
    features: Share
    budget: MemoryBudget
    budget_bytes: int
    batch_bytes: int
    weight_bytes: int
    scratch: Path
    takes_changes: bool
    paged: bool

    @property
    def device(self) -> torch.device:
        return self.budget.device

    @property
    def shares(self) -> dict[str, Share]:
        named = {"features": self.features, "layer state": self.state, "output cache": self.outputs}
        return {name: share for name, share in named.items() if share.nbytes}

    def __str__(self) -> str:
        shares = [f"{name} {format_size(s.nbytes)} {s.tier}" for name, s in self.shares.items()]
        return ", ".join([*shares, f"within a budget of {format_size(self.budget_bytes)}"])

    def device_of(self, share: Share) -> torch.device:
        return self.device if share.tier is MemoryTier.DEVICE else CPU

    def zeros(self, share: Share, shape: tuple[int, ...], dtype: torch.dtype) -> Column:
        """Make a column of zeros in its share's tier. Raise NoRoomError if that is full.

        A column grows by being copied into a larger array, so for a moment it needs over twice its
        size. If the device has no room for that, the column moves to the host, and stays there.
        """
        tier = share.tier
        num_rows, *row_shape = shape

        def larger(count: int) -> Tensor:
            nonlocal tier
            larger_shape = (count, *row_shape)
            if tier is MemoryTier.DEVICE:
                on_device = self._zeros_on_device(larger_shape, dtype)
                if on_device is not None:
                    return on_device
                nbytes = _bytes_of(larger_shape, dtype)
                tier = self._tier_on_host(nbytes)
                log.warning(
                    "An array has outgrown its room on %s, so its %s now lie %s",
                    self.device,
                    format_size(nbytes),
                    tier,
                )
            return self._zeros_on_host(tier, larger_shape, dtype)

        first_shape = (with_spare(num_rows) if self.takes_changes else num_rows, *row_shape)
        if tier is MemoryTier.DEVICE:
            return Column(torch.zeros(first_shape, dtype=dtype, device=self.device), larger)
        return self._column_class(share)(self._zeros_on_host(tier, first_shape, dtype), larger)

    def hold(self, share: Share, array: Array) -> Column:
        """Make a column that holds an array's values. Raise NoRoomError if there is no room.

        The array is copied only if it must move to another kind of memory, or if the server accepts
        changes.
        """
        values = torch.from_numpy(array)
        present_tier = MemoryTier.MAPPED if _mapping(array) else MemoryTier.HOST
        if share.tier is present_tier and not self.takes_changes:
            return self._column_class(share)(values)
        column = self.zeros(share, array.shape, values.dtype)
        for chunk in chunks(array):
            column.tensor[: len(array)][chunk] = values[chunk]
            # Releasing a mapped array's pages after each chunk keeps the array and its copy from
            # both being in memory in full.
            release_pages(array)
        return column

    def hold_feature(self, array: Array) -> Column:
        return self.hold(self.features, array)

    def _column_class(self, share: Share) -> type[Column]:
        return PagedColumn if self.paged and share.tier is MemoryTier.MAPPED else Column

    def _zeros_on_device(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """Allocate zeros on the device, or return None if it or the budget has no room left."""
        if not self.budget.has_room_on_device(_bytes_of(shape, dtype)):
            return None
        try:
            return torch.zeros(shape, dtype=dtype, device=self.device)
        except torch.OutOfMemoryError:  # For example, another process has taken the memory.
            return None

    def _tier_on_host(self, nbytes: int) -> MemoryTier:
        used = sum(share.nbytes for share in self.shares.values() if share.tier is MemoryTier.HOST)
        room = min(self.budget_bytes - used, free_host_bytes() // 2)
        return MemoryTier.HOST if nbytes <= room else MemoryTier.MAPPED

    def _zeros_on_host(
        self, tier: MemoryTier, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        """Allocate zeros, which take memory only once written. Raise NoRoomError on failure."""
        nbytes = _bytes_of(shape, dtype)
        try:
            if tier is not MemoryTier.MAPPED or not nbytes:
                return torch.from_numpy(np.zeros(shape, numpy_dtype(dtype)))
            with tempfile.TemporaryFile(dir=self.scratch) as file:
                # The file's disk space is claimed now, while a full disk gives an ordinary error.
                # Otherwise a later write to the mapped file could find the disk full, and crash the
                # server.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, nbytes)
                return torch.from_numpy(np.memmap(file, numpy_dtype(dtype), "w+", shape=shape))
        except MemoryError:
            raise NoRoomError(f"cannot allocate {format_size(nbytes)} of memory") from None
        except OSError as error:
            raise NoRoomError(
                f"cannot map {format_size(nbytes)} in {self.scratch}: {error.strerror}."
                " Raise --memory, or give a --state-dir with room"
            ) from None


def release_pages(array: Array) -> None:
    """Take a mapped array's pages out of this process's memory. They are read again if needed."""
    if mapping := _mapping(array):
        mapping.madvise(mmap.MADV_DONTNEED)


def _bytes_of(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def _mapping(array: Any) -> mmap.mmap | None:
    """Return the mapped file that holds an array, if one does."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None
