"""What the engine needs from a plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.sampler import Reach
from gnnserve.graph.subgraph import Subgraph
from gnnserve.metrics import Tally
from gnnserve.model.shortcuts import Diverged, Shortcuts, TrimmedModel
from gnnserve.plans.footprint import Footprint


@dataclass(frozen=True)
class Forward:
    """The model on its device, with all that it takes to run it on a subgraph."""

    trimmed: TrimmedModel
    features: Features
    footprint: Footprint
    memory_bytes: int  # the most that one pass may use
    dtype: torch.dtype  # of the answers

    def __call__(self, subgraph: Subgraph, tally: Tally) -> Array:
        """The targets' outputs, on the host. Raises TooLargeError before it would use too much."""
        self.footprint.require(
            self.trimmed.rows_to_gather(subgraph), subgraph.num_edges, self.memory_bytes
        )
        batch = self.trimmed.gather(self.features, subgraph)
        tally.lap("gather")
        try:
            outputs = self.trimmed.run(batch)
        except Diverged:
            self.footprint.require(subgraph.num_nodes, subgraph.num_edges, self.memory_bytes)
            outputs = self.trimmed.using(Shortcuts()).run(self.features.gather(subgraph))
        answers = outputs.to("cpu", self.dtype, copy=True).numpy()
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
    def cache_bytes(self) -> int:
        """What the cached loader holds. Any thread may ask."""
        return 0

    @abstractmethod
    def costs(self, rows: Indices) -> Array:
        """About how many edges each row adds to a batch. Any thread may ask."""

    @abstractmethod
    def compute(self, rows: Indices, tally: Tally) -> Array:
        """The outputs of distinct rows, in order. Raises TooLargeError, or as the model does."""

    @abstractmethod
    def warm_up(self, publish: Callable[[Indices, Array], None]) -> None:
        """Take every path through `compute` once, and publish any answers worth keeping."""
