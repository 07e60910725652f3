"""A *watch* finds the nodes whose output has crossed a threshold since its reader last asked.

A write only marks the nodes that it affects as *pending*. Their outputs are computed when the
reader asks, so a watch costs what the changes reach. It holds a few flags for each node, however
many writes come between two calls.
"""

import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gnnserve.engine.executor import Executor
from gnnserve.engine.jobs import Slices
from gnnserve.errors import RequestError
from gnnserve.graph.columns import with_spare
from gnnserve.graph.kernels import NOTHING, Array, Indices
from gnnserve.graph.naming import find_rows
from gnnserve.graph.overlay import Edit, alive
from gnnserve.graph.store import StoreKey
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.model.heads import Head
from gnnserve.sampling.affected import Affected
from gnnserve.sampling.blocks import split_by_cost
from gnnserve_client.wire.changes import Kind
from gnnserve_client.wire.ids import NodeIds, as_list, as_node_ids
from gnnserve_client.wire.reasons import Reason

MAX_WATCHES = 256

# A watch whose reader has not asked for this long is dropped. The reader then opens another.
_IDLE_SECONDS = 60

# Outputs are looked up in spans of this many rows. One slice computes this share of a batch.
_SPAN_ROWS = 1 << 16
SLICE_SIZE = 1 / 4

_MAX_PENDING_PARTS = 1024


class Threshold(NamedTuple):
    """A node is *above* a `Threshold` if its output in `column` is greater than `value`."""

    head: Head
    column: int
    value: float

    @property
    def node_type(self) -> str:
        return self.head.node_type


class Crossings(NamedTuple):
    """`Crossings` holds nodes that have crossed a threshold, with their outputs at one version.

    Attributes:
        num_removed: The first this many nodes have left the graph, and have rows of NaN.
    """

    ids: NodeIds
    outputs: Array
    num_removed: int
    version: int


class Watch:
    """A `Watch` remembers which nodes its reader knows to be above the threshold.

    The event loop calls `take` and `commit`, while it holds the version lock for reading. Writes
    call `on_edits` and `on_rebase`.

    Attributes:
        unsent: These crossings have been found, and did not fit in the last response.
    """

    def __init__(
        self, executor: Executor, view: GraphView, threshold: Threshold, known_above: NodeIds
    ) -> None:
        self.threshold = threshold
        self.unsent: Crossings | None = None
        self._executor = executor
        self._plan = executor.plan
        self._nodes = view.structure.nodes[threshold.node_type]
        self._is_above = np.zeros(self._nodes.count, np.bool_)
        self._is_removed = np.zeros(self._nodes.count, np.bool_)
        self._is_pending = np.ones(self._nodes.count, np.bool_)
        self._pending = [alive(self._nodes)]
        # The reader takes these nodes to be above the threshold, and their rows are not known. Such
        # a node has been removed, and may have been added again.
        self._unplaced_ids: list[Any] = list(dict.fromkeys(as_list(known_above)))

    @property
    def is_outdated(self) -> bool:
        """Return whether a safer plan has taken over, which may give any node another output."""
        return self._plan is not self._executor.plan

    def take(self, view: GraphView) -> tuple[Indices, list[Any]]:
        """Return the pending rows, and the ids of the nodes that were above and have been removed.

        `view` must be the current view.
        """
        self._is_above = _grown(self._is_above, self._nodes.count)
        rows = np.concatenate([NOTHING, *self._pending])
        self._pending = []
        self._is_pending[rows] = False
        is_removed = self._is_removed[rows]
        self._unplace(rows[is_removed])
        rows = rows[~is_removed]

        ids = self._unplaced_ids
        self._unplaced_ids = []
        found = find_rows(view.structure, self.threshold.node_type, as_node_ids(ids))
        self._is_above[found[found >= 0]] = True
        return rows, [ids[position] for position in np.flatnonzero(found < 0)]

    def crossed(
        self, view: GraphView, rows: Indices, timings: Timings
    ) -> Slices[list[tuple[Indices, Array]]]:
        """Find which of some rows have crossed, with their outputs, on the engine thread."""
        head, column, value = self.threshold
        node_type = head.node_type
        executor = self._executor
        parts: list[tuple[Indices, Array]] = []
        for start in range(0, len(rows), _SPAN_ROWS):
            span = rows[start : start + _SPAN_ROWS]
            sizes = executor.sizes(view, node_type, span)
            sizes[executor.is_fresh(view, node_type, span)] = 0
            for block in split_by_cost(span, sizes, SLICE_SIZE):
                if parts:
                    yield
                outputs = head.of(executor.get(view, {node_type: block}, timings)[node_type])
                with np.errstate(over="ignore"):
                    rounded = outputs.dtype.type(value)  # NumPy and torch compare in this way too.
                is_above = outputs.reshape(len(block), -1)[:, column] > rounded
                has_crossed = is_above != self._is_above[block]
                parts.append((block[has_crossed], outputs[has_crossed]))
        return parts

    def commit(self, rows: Indices) -> None:
        """Take note that the reader is being told of these rows' crossings."""
        self._is_above[rows] ^= True

    def on_edits(self, view: GraphView, edits: Sequence[Edit], affected: Affected) -> None:
        node_type = self.threshold.node_type
        self._nodes = view.structure.nodes[node_type]
        self._is_pending = _grown(self._is_pending, self._nodes.count)
        self._is_removed = _grown(self._is_removed, self._nodes.count)
        self._mark(affected[node_type].n_id)
        for edit in edits:
            if edit.kind is Kind.REMOVE_NODES and edit.store_key == node_type:
                self._is_removed[edit.rows] = True
                self._mark(edit.rows)

    def on_rebase(self, view: GraphView, dead: dict[StoreKey, Indices]) -> None:
        dropped = dead[self.threshold.node_type]
        if len(dropped):
            self._is_above = _grown(self._is_above, self._nodes.count)
            self._unplace(dropped)
            self._is_pending[:] = False
            self._is_pending[np.concatenate([NOTHING, *self._pending])] = True
            self._is_above = np.delete(self._is_above, dropped)
            self._is_removed = np.delete(self._is_removed, dropped)
            self._is_pending = np.delete(self._is_pending, dropped)
            self._pending = [np.flatnonzero(self._is_pending)]
        self._nodes = view.structure.nodes[self.threshold.node_type]

    def _mark(self, rows: Indices) -> None:
        rows = rows[~self._is_pending[rows]]
        if len(rows):
            self._is_pending[rows] = True
            self._pending.append(rows)
        if len(self._pending) > _MAX_PENDING_PARTS:
            self._pending = [np.concatenate(self._pending)]

    def _unplace(self, removed_rows: Indices) -> None:
        rows = removed_rows[self._is_above[removed_rows]]
        self._is_above[rows] = False
        self._unplaced_ids += as_list(self._nodes.ids.of(rows))


class Watches:
    """`Watches` holds one model's watches. Only the event loop may add, park or resume one.

    Between two calls, a watch is *parked* under a token, which its reader presents to resume it.
    """

    def __init__(self) -> None:
        self._all: set[Watch] = set()
        self._parked: dict[str, tuple[Watch, float]] = {}  # The oldest comes first.

    def listed(self) -> list[Watch]:
        return list(self._all)

    def add(self, watch: Watch) -> None:
        """Add a watch, in place of the oldest parked one if need be. Raise RequestError if full."""
        if len(self._all) >= MAX_WATCHES:
            if not self._parked:
                message = f"{MAX_WATCHES} watches are waiting, which is the most that a server has"
                raise RequestError(message, Reason.OVERLOADED)
            self.remove(self._parked.pop(next(iter(self._parked)))[0])
        self._all.add(watch)

    def remove(self, watch: Watch) -> None:
        self._all.discard(watch)

    def park(self, watch: Watch) -> str:
        token = secrets.token_hex(16)
        self._parked[token] = watch, time.monotonic()
        return token

    def resume(self, token: str, threshold: Threshold) -> Watch:
        """Return a parked watch, or raise RequestError if there is none for this token."""
        watch, _ = self._parked.pop(token, (None, 0))
        if watch and watch.threshold == threshold:
            return watch
        if watch:
            self.remove(watch)
        raise watch_lost()

    def drop_idle(self) -> None:
        earliest = time.monotonic() - _IDLE_SECONDS
        for token, (watch, parked_at) in list(self._parked.items()):
            if parked_at < earliest:
                del self._parked[token]
                self.remove(watch)


def watch_lost() -> RequestError:
    message = "this server does not have that watch. Open another, with known_above"
    return RequestError(message, Reason.WATCH_LOST)


def _grown(flags: Array, count: int) -> Array:
    if count <= len(flags):
        return flags
    return np.concatenate([flags, np.zeros(with_spare(count) - len(flags), np.bool_)])
