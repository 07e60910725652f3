"""What the engine needs from a plan, and what the plans share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Self, TypeAlias, cast

import numpy as np
import torch

from gnnserve.errors import TooLargeError
from gnnserve.graph.columns import Column
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.store import StoreKey
from gnnserve.metrics import Timings
from gnnserve.model.accuracy import Outputs
from gnnserve.model.optimisations import Diverged, Optimisations, TrimmedModel
from gnnserve.plans.footprint import Footprint
from gnnserve.plans.placement import Placement
from gnnserve.sampling.loader import CachedLoader
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import Subgraph, Targets
from gnnserve.sizes import MIB
from gnnserve.variants import variant

Answers: TypeAlias = dict[str, Array]  # outputs on the host, by node type

# Past this, a batch keeps small calls waiting for longer than it is worth, unless many wait.
BATCH_EDGES = 1 << 17

# Idle work comes in slices that delay a call, or a change, by a few milliseconds at most.
_SLICE_EDGES = 1 << 13
_SLICE_WINDOW_ROWS = 1 << 16

_MAX_STRETCH = 8  # past which a batch was measured to get slower again
_MAX_STRETCHED_BYTES = 512 * MIB
_EXERCISE_NODES = 32


@dataclass(frozen=True)
class Forward:
    """The model on its device, with all that it takes to run it on a subgraph."""

    trimmed: TrimmedModel
    features: Features
    footprint: Footprint
    placement: Placement
    dtype: torch.dtype  # of the answers
    node_types: list[str]  # that have any

    @property
    def memory_bytes(self) -> int:
        return self.placement.batch_bytes

    @property
    def max_edges(self) -> float:
        return self.memory_bytes / self.footprint.edge_bytes

    def __call__(self, subgraph: Subgraph, timings: Timings) -> Answers:
        """The targets' outputs. Raises TooLargeError before it would use too much memory."""
        # A what-if shadows the features, and an array that has grown may have left the device.
        trimmed = self.trimmed if self.features.can_be_read_in_place else self.trimmed.gathering()
        try:
            return self._run(trimmed, subgraph, timings)
        except Diverged:
            return self._run(trimmed.using(Optimisations()), subgraph, timings)

    def to_host(self, outputs: Outputs) -> Answers:
        return {k: each.to("cpu", self.dtype, copy=True).numpy() for k, each in outputs.items()}

    def _run(self, trimmed: TrimmedModel, subgraph: Subgraph, timings: Timings) -> Answers:
        self.footprint.require(
            trimmed.rows_to_gather(subgraph), subgraph.num_edges, self.memory_bytes
        )
        batch = trimmed.gather(self.features, subgraph)
        timings.lap("gather")
        answers = self.to_host(trimmed.run(batch))
        timings.lap("forward")
        return answers


class Plan(ABC):
    """Computes the answers of stale rows. Unless it says so, only the engine thread may call."""

    name: ClassVar[str]
    divisible: ClassVar[bool]  # whether fewer rows need less memory
    eager: ClassVar[bool]  # whether it has an answer ready for a node that nobody has asked about
    batch_edges: float  # how much of `costs` one batch should hold

    def __init__(
        self, forward: Forward, graph: Overlay, receptive_field: ReceptiveField | None, reason: str
    ) -> None:
        self.forward, self.graph = forward, graph
        self.receptive_field = receptive_field  # None if the model is not local
        self.reason = reason

    @property
    def max_stretch(self) -> float:
        """How many times `batch_edges` a batch may hold under a backlog, and stay modest."""
        room = min(self.forward.memory_bytes, _MAX_STRETCHED_BYTES)
        return min(room / self.forward.footprint.of(0, self.batch_edges), _MAX_STRETCH)

    @property
    def cache_bytes(self) -> int:
        """What the cached loader holds. Any thread may ask."""
        return 0

    @abstractmethod
    def costs(self, node_type: str, rows: Indices) -> Array:
        """About how many edges each row adds to a batch. Any thread may ask."""

    @abstractmethod
    def compute(self, targets: Targets, timings: Timings) -> Answers:
        """The targets' outputs, in order. Raises TooLargeError, or as the model does."""

    @abstractmethod
    def warm_up(self, answers: Answers, timings: Timings) -> bool:
        """Get ready to compute. Returns whether it has filled in `answers`, which may be empty."""

    @abstractmethod
    def mark_stale(self, edits: Sequence[Edit]) -> Targets:
        """Mark what is kept and depends on some edits. Returns the rows whose answers do."""

    def refresh(self, timings: Timings) -> bool:
        """Compute a slice of what is kept and stale, answers aside. False if there was none."""
        return False

    def first_slice(self, node_type: str, flags: Array, wanted: bool) -> Indices:
        """The first rows whose flag is as wanted: a slice of idle work, or none."""
        start = int(flags.argmax() if wanted else flags.argmin())
        rows = (flags[start : start + _SLICE_WINDOW_ROWS] == wanted).nonzero()[0] + start
        spent = (self.costs(node_type, rows := rows[:_SLICE_EDGES]) + 1).cumsum()
        return cast(Indices, rows[: spent.searchsorted(_SLICE_EDGES) + 1])

    def columns(self) -> list[tuple[StoreKey, Column]]:
        """List what the plan keeps for every node or edge, each with the type that it is about."""
        features = self.forward.features.columns
        return [
            (store_key, cast(Column, each))
            for store_key in features
            for each in features[store_key].values()
        ]

    def follow(self, edits: Sequence[Edit]) -> None:
        """The graph has been given some edits."""
        self.forward.features.apply(edits)

    def rebase(self) -> None:  # noqa: B027
        """The graph has been folded, and the plan's `columns` have lost their dead rows."""

    def assuming(self, draft: Overlay) -> Self:
        """This plan for a draft of its graph, to be marked stale. It writes to nothing shared."""
        features = self.forward.features.assuming(draft.edits)
        return variant(self, graph=draft, forward=variant(self.forward, features=features))

    def briefly_assuming(self, draft: Overlay) -> "Plan":
        """The same, for a few targets whose kept answers go unused. It needs no marking."""
        return self.assuming(draft)


class LocalPlan(Plan):
    """A plan that runs the model on neighbourhoods, from a loader."""

    divisible = True
    receptive_field: ReceptiveField

    def __init__(
        self, forward: Forward, loader: CachedLoader, receptive_field: ReceptiveField, reason: str
    ) -> None:
        super().__init__(forward, cast(Overlay, loader.sampler.graph), receptive_field, reason)
        self._loader = loader

    @property
    def cache_bytes(self) -> int:
        return self._loader.nbytes

    def follow(self, edits: Sequence[Edit]) -> None:
        super().follow(edits)
        self._loader.follow(edits)

    def rebase(self) -> None:
        self._loader.rebase()

    def assuming(self, draft: Overlay) -> Self:
        other = super().assuming(draft)
        other._loader = self._loader.assuming(draft)
        return other

    def _exercise(self) -> None:
        """Run real batches through the loader, so that no caller pays for torch's first runs."""
        rng, loader = np.random.default_rng(0), self._loader
        for name in self.forward.node_types:
            rows = np.unique(
                rng.integers(loader.sampler.graph.nodes[name].count, size=_EXERCISE_NODES)
            )
            cheap = rows[self.costs(name, rows).argsort()][: len(rows) // 2 + 1]
            for count in (1, 2, len(cheap)):  # rows that come again pass through the cache
                with suppress(TooLargeError):  # that is an answer to one call, not a reason to stop
                    self.compute({name: cheap[:count]}, Timings())
        loader.clear()
