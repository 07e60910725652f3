"""A plan is a way to compute outputs. This module says what the engine needs from every plan."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import ClassVar, Literal, NamedTuple, cast

import numpy as np

from gnnserve.device import require_working
from gnnserve.errors import TooLargeError
from gnnserve.graph.columns import Column
from gnnserve.graph.kernels import NOTHING, Array, Indices
from gnnserve.graph.overlay import AnyGraph, Edit
from gnnserve.graph.store import StoreKey
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.model.divergence import Diverged
from gnnserve.model.heads import Head
from gnnserve.plans.edge_outputs import EdgeRows
from gnnserve.plans.forward import Forward, HostOutputs
from gnnserve.sampling.affected import Affected, Differences, affected_nodes, every_node
from gnnserve.sampling.sampler import ReceptiveField, Sampler
from gnnserve.sampling.subgraph import Targets
from gnnserve.sizes import MIB

# A batch usually holds at most this many edges. A larger batch would raise throughput a little, but
# small calls would wait longer behind it. That is worthwhile only when many calls are waiting.
BATCH_EDGES = 1 << 17

# Background refresh computes about this many edges at a time. A call or a change that arrives
# meanwhile thus usually waits only a few milliseconds.
_SLICE_EDGES = 1 << 13
_SLICE_WINDOW_ROWS = 1 << 16

# When many calls are waiting, a batch may grow to this many times its usual size. In measurements,
# batches that were larger still were slower.
_MAX_STRETCH = 8
_MAX_STRETCHED_BYTES = 512 * MIB

_EXERCISE_NODES = 32


class Grounds(NamedTuple):
    """`Grounds` says why a plan was chosen, and how sure its answers are to be exact.

    Attributes:
        exactness: This is "proven" if the model's operations show that the plan is exact, and
            "tested" if only trials do. It is "sampled" if --fanout has given exactness up.
        reason: This says why the plan was chosen, in words for the user.
        why_not_compiled: If the plan runs the model itself, this completes a sentence that begins
            with "The model is not compiled, because". Otherwise it is None.
    """

    exactness: Literal["proven", "tested", "sampled"]
    reason: str
    why_not_compiled: str | None


class Plan(ABC):
    """A `Plan` computes outputs on the view that it is handed.

    Only the engine thread may call a method, unless the method says otherwise. The exception is
    that a write may call any method while the engine thread is paused.

    Attributes:
        divisible: This says whether a batch of fewer targets needs less memory.
        eager: This says whether the plan keeps an output ready even for a node that nobody has
            asked about.
        batch_edges: This is the usual budget of one batch, in edges. `costs` estimates how much of
            the budget each row takes.
        receptive_field: This is what an output depends on, or None if that may be the whole
            graph.
        exactness, reason, why_not_compiled: `Grounds` describes these.
    """

    name: ClassVar[str]
    divisible: ClassVar[bool]
    eager: ClassVar[bool]
    batch_edges: float

    def __init__(
        self, forward: Forward, receptive_field: ReceptiveField | None, grounds: Grounds
    ) -> None:
        self.forward = forward
        self.receptive_field = receptive_field
        self.exactness = grounds.exactness
        self.reason = grounds.reason
        self.why_not_compiled = grounds.why_not_compiled
        self._slice_ends: dict[Hashable, int] = {}

    @property
    def is_compiled(self) -> bool:
        return self.why_not_compiled is None

    @property
    def max_stretch(self) -> float:
        """Return the factor by which a batch may exceed `batch_edges` when many calls are waiting.

        The factor is lower if so large a batch would need too much memory.
        """
        room = min(self.forward.memory_bytes, _MAX_STRETCHED_BYTES)
        return min(room / self.forward.footprint.of(0, self.batch_edges), _MAX_STRETCH)

    @property
    def cache_bytes(self) -> int:
        """Return the memory that the cached loader holds. Any thread may read this."""
        return 0

    @abstractmethod
    def costs(self, graph: AnyGraph, node_type: str, rows: Indices) -> Array:
        """Estimate how many edges each row adds to a batch. Any thread may call this."""

    @abstractmethod
    def compute(self, view: GraphView, targets: Targets, timings: Timings) -> HostOutputs:
        """Return the targets' outputs in order.

        This raises TooLargeError if the pass needs too much memory, and Diverged if the model makes
        calls that this plan cannot follow. The model's own errors pass through.
        """

    def compute_edges(
        self, view: GraphView, head: Head, edge_ids: Indices, timings: Timings
    ) -> Array:
        """Return a head's outputs for some ascending edge ids. Errors are those of `compute`."""
        rows = self._edge_rows(view, head, edge_ids, timings).of(head, edge_ids)
        return rows.to("cpu", self.forward.dtype).numpy()

    @abstractmethod
    def _edge_rows(
        self, view: GraphView, head: Head, edge_ids: Indices, timings: Timings
    ) -> EdgeRows:
        """Run the model on a subgraph that is enough for some edges."""

    @abstractmethod
    def warm_up(self, view: GraphView, outputs: HostOutputs, timings: Timings) -> Targets | None:
        """Get ready to compute, and fill in `outputs` for every node if the plan is eager.

        Returns:
            The rows that could not be filled in, or None if the plan fills in nothing.
        """

    @abstractmethod
    def affected_by(self, graph: AnyGraph, edits: Sequence[Edit]) -> Affected:
        """Find the nodes whose outputs depend on some edits, which `graph` already has."""

    def on_edits(self, view: GraphView, edits: Sequence[Edit], affected: Affected) -> None:  # noqa: B027
        """Mark the plan's kept results as stale where `edits` to the current view affect them."""

    def on_rebase(self, view: GraphView) -> None:  # noqa: B027
        """Take note of a compaction, which has dropped the rows of removed nodes and edges."""

    def columns(self) -> list[tuple[StoreKey, Column]]:
        """List what the plan keeps for every node, each with its node type."""
        return []

    def refresh(self, view: GraphView, timings: Timings) -> bool:
        """Compute a slice of the plan's own stale rows. Return False if there were none."""
        return False

    def next_slice(
        self, view: GraphView, owner: Hashable, node_type: str, flags: Array, wanted: bool
    ) -> Indices:
        """Return enough rows whose flag equals `wanted` for one slice of refresh.

        Each slice for the same `owner` starts where the last one ended, and the search goes round.
        Otherwise a steady stream of writes could keep the later rows stale for ever.
        """
        find_first = np.argmax if wanted else np.argmin
        start = self._slice_ends.get(owner, 0)
        if start < len(flags):
            start += int(find_first(flags[start:]))
        if start >= len(flags) or flags[start] != wanted:
            start = int(find_first(flags))
        window = flags[start : start + _SLICE_WINDOW_ROWS]
        rows = (window == wanted).nonzero()[0][:_SLICE_EDGES] + start
        spent = (self.costs(view.structure, node_type, rows) + 1).cumsum()
        rows = rows[: spent.searchsorted(_SLICE_EDGES) + 1]
        self._slice_ends[owner] = int(rows[-1]) + 1 if len(rows) else 0
        return cast(Indices, rows)

    def differences_of(self, view: GraphView) -> Differences:
        """Return the record of the nodes whose results differ between `view` and the current view.

        For a what-if, the record holds the nodes that its assumed change affects. Finding them
        takes a walk over the graph, which only the engine thread may make. For a frozen view, which
        is an older version that a read is still using, the record starts empty. Each later write
        adds the nodes that it affects.
        """
        if self not in view.scratch:
            differences = Differences(view.structure)
            # A safer plan has the same inputs as the plan that it replaces.
            if view.scratch.setdefault(self.forward.inputs, self) is not self:
                # This plan has replaced another while the view was in use, so it has missed some of
                # the writes since the view's version.
                differences.add(every_node(view.structure))
            elif view.assumed_edits:
                differences.add(self.affected_by(view.structure, view.assumed_edits))
            view.scratch.setdefault(self, differences)
        return cast(Differences, view.scratch[self])

    def knows_differences_of(self, view: GraphView) -> bool:
        """Return whether `differs` can answer without walking the graph.

        If it can, any thread may call it. Otherwise only the engine thread may.
        """
        return not view.assumed_edits or self in view.scratch

    def differs(
        self, view: GraphView, node_type: str, rows: Indices, hops: int | None = None
    ) -> Array:
        """Return a mask of the rows whose kept results may be wrong for `view`.

        Kept results belong to the current view, while `view` is a what-if or an older version.

        By default, the results in question are the model's outputs. With `hops`, they are the
        outputs of a layer that depends on only that many hops.
        """
        differs = self.differences_of(view).contains(node_type, rows, hops)
        if view.parent and not view.parent.is_current:
            differs |= self.differs(view.parent, node_type, rows, hops)
        return differs


class LocalPlan(Plan):
    """A `LocalPlan` computes an output from the target's neighbourhood alone."""

    divisible = True
    receptive_field: ReceptiveField

    def __init__(
        self, forward: Forward, sampler: Sampler, receptive_field: ReceptiveField, grounds: Grounds
    ) -> None:
        """`sampler` must be a sampler of the base, which is the graph beneath any edits."""
        super().__init__(forward, receptive_field, grounds)
        self._base_sampler = sampler

    def affected_by(self, graph: AnyGraph, edits: Sequence[Edit]) -> Affected:
        return affected_nodes(graph, self.receptive_field, edits, self.forward.value_depths)

    def on_rebase(self, view: GraphView) -> None:
        old = self._base_sampler
        sampler = Sampler(view.structure.base, old.receptive_field, old.sampling)
        # The first call of `costs` estimates the size of every node's subgraph. That call is made
        # here, so that no request has to wait for it.
        sampler.costs(self.forward.node_types[0], NOTHING)
        self._base_sampler = sampler

    def _edge_rows(
        self, view: GraphView, head: Head, edge_ids: Indices, timings: Timings
    ) -> EdgeRows:
        forward = self.forward
        assert forward.edge_field
        max_edges = forward.memory_bytes / forward.plain_footprint.edge_bytes
        subgraph = forward.edge_field.extract(view.structure, head.store_key, edge_ids, max_edges)
        timings.lap("sample")
        return forward.run_on_edges(view, subgraph, timings)

    def _sampler(self, graph: AnyGraph) -> Sampler:
        return self._base_sampler.on(graph)

    def _exercise(self, view: GraphView) -> None:
        """Run a few real batches, because torch's first runs are slow and would delay a caller."""
        rng = np.random.default_rng(0)
        for name in self.forward.node_types:
            rows = np.unique(rng.integers(view.structure.nodes[name].count, size=_EXERCISE_NODES))
            by_cost = rows[self.costs(view.structure, name, rows).argsort()]
            cheap = by_cost[: len(rows) // 2 + 1]
            for count in (1, 2, len(cheap)):
                try:
                    self.compute(view, {name: cheap[:count]}, Timings())
                except Exception as error:
                    require_working(self.forward.device)
                    is_tolerated = isinstance(error, TooLargeError) or may_have_bad_rows(view)
                    if isinstance(error, Diverged) or not is_tolerated:
                        raise


def may_have_bad_rows(view: GraphView) -> bool:
    """Return whether warm-up should pass over a row that the model fails on.

    At version 0, the graph is the one that the model was trained with, so a failure means that the
    model is broken. A later change can bring values that a sound model rejects. Such values stay in
    the log, so failing on them would keep the server from ever starting again.
    """
    return view.version > 0
