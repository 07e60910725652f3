"""What the engine needs from a plan, and what the plans share."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
import torch

from gnnserve.errors import TooLargeError
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.loader import CachedLoader
from gnnserve.graph.sampler import Reach
from gnnserve.graph.subgraph import Subgraph, Targets, join
from gnnserve.metrics import Tally
from gnnserve.model.accuracy import Outputs
from gnnserve.model.shortcuts import Diverged, Shortcuts, TrimmedModel
from gnnserve.plans.footprint import Footprint
from gnnserve.plans.placement import Placement
from gnnserve.sizes import MIB

Answers: TypeAlias = dict[str, Array]  # outputs on the host, by node type

# Past this, a batch keeps small calls waiting for longer than it is worth, unless many wait.
BATCH_EDGES = 1 << 17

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

    def __call__(self, subgraph: Subgraph, tally: Tally) -> Answers:
        """The targets' outputs. Raises TooLargeError before it would use too much memory."""
        trimmed = self.trimmed
        try:
            return self._run(trimmed, subgraph, tally)
        except Diverged:
            return self._run(trimmed.using(Shortcuts()), subgraph, tally)

    def to_host(self, outputs: Outputs) -> Answers:
        return {k: each.to("cpu", self.dtype, copy=True).numpy() for k, each in outputs.items()}

    def _run(self, trimmed: TrimmedModel, subgraph: Subgraph, tally: Tally) -> Answers:
        self.footprint.require(
            trimmed.rows_to_gather(subgraph), subgraph.num_edges, self.memory_bytes
        )
        batch = trimmed.gather(self.features, subgraph)
        tally.lap("gather")
        answers = self.to_host(trimmed.run(batch))
        tally.lap("forward")
        return answers


class Plan(ABC):
    """Computes the answers of stale rows. Only the engine thread calls `compute`."""

    name: ClassVar[str]
    divisible: ClassVar[bool]  # whether fewer rows need less memory
    batch_edges: float  # how much of `costs` one batch should hold

    def __init__(self, forward: Forward, reach: Reach | None, reason: str) -> None:
        self.forward = forward
        self.reach = reach  # None if the model is not local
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
    def compute(self, targets: Targets, tally: Tally) -> Answers:
        """The targets' outputs, in order. Raises TooLargeError, or as the model does."""

    @abstractmethod
    def warm_up(self, answers: Answers, tally: Tally) -> bool:
        """Get ready to compute. Returns whether it has filled in `answers`, which may be empty."""

    def _exercise(self, loader: CachedLoader) -> None:
        """Run real batches through a loader, so that no caller waits for a kernel to compile."""
        rng = np.random.default_rng(0)
        for name in self.forward.node_types:
            rows = np.unique(
                rng.integers(loader.sampler.graph.nodes[name].count, size=_EXERCISE_NODES)
            )
            cheap = rows[self.costs(name, rows).argsort()][: len(rows) // 2 + 1]
            for count in (1, 2, len(cheap)):  # rows that come again pass through the cache
                with suppress(TooLargeError):  # that is an answer to one call, not a reason to stop
                    self.compute({name: cheap[:count]}, Tally())
        join([loader.sampler.extract({})] * 2)  # in case none was small enough to keep
        loader.clear()
