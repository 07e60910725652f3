"""The live graph owns the structure, the features and the version. It knows no model."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Protocol
from weakref import WeakSet

from gnnserve.graph.columns import AnyColumn, Column
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import NOTHING, Indices
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.store import Graph, StoreKey
from gnnserve.graph.view import GraphView
from gnnserve.live.version_lock import VersionLock
from gnnserve.metrics import Timings


class Subscriber(Protocol):
    """A `Subscriber` keeps results that it has derived from the graph, as a served model does."""

    def columns(self) -> list[tuple[StoreKey, Column]]:
        """List the subscriber's columns that have a row for each node or edge.

        The live graph grows these columns when nodes or edges are added, and drops rows from them
        at a compaction.
        """

    def on_edits(
        self, view: GraphView, edits: Sequence[Edit], frozen_views: Sequence[GraphView]
    ) -> None:
        """Mark as stale the results that `edits` affect.

        `view` already includes the edits. `frozen_views` are older versions of the graph that reads
        are still using, and they do not include the edits.
        """

    def on_rebase(self, view: GraphView, dead: dict[StoreKey, Indices]) -> None:
        """Take note of a compaction, which has dropped the `dead` rows."""


class LiveGraph:
    """A `LiveGraph` is the graph that changes while it is served.

    Reads go through `read`. Once the graph is in service, `Runtime.write` makes its changes.

    Attributes:
        view: This is the current view. A write changes it in place, unless reads are still using
            it.
    """

    def __init__(self, base: Graph, features: Features) -> None:
        self.view = GraphView(Overlay(base), features)
        self.lock = VersionLock()
        self._subscribers: list[Subscriber] = []
        # A frozen view is an older version of the graph that a read is still using. The set holds
        # weak references, so a view drops out of it once no read refers to the view.
        self._frozen_views: WeakSet[GraphView] = WeakSet()
        # `reserve` makes the columns of a draft's new attributes, and `apply` takes them from here.
        self._new_columns: dict[int, tuple[Edit, AnyColumn]] = {}

    @property
    def structure(self) -> Overlay:
        return self.view.structure

    @property
    def version(self) -> int:
        return self.view.structure.version

    def subscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.append(subscriber)

    def resubscribe(self, old: Subscriber, new: Subscriber) -> None:
        """Replace a subscriber with one that has followed the same edits on the same base."""
        self._subscribers[self._subscribers.index(old)] = new

    @asynccontextmanager
    async def read(
        self, is_lookup: Callable[[], bool], timings: Timings
    ) -> AsyncIterator[GraphView]:
        """Give the current view, which stays at its version for the whole block.

        `is_lookup` returns True if the block will never have to wait, for example because all of
        its outputs are cached. Such a read cannot delay a write, so it may go ahead of a writer who
        is waiting.
        """
        readers = self.lock.try_enter(is_lookup)
        if not readers:
            readers = await self.lock.enter()
            timings.lap("queue")
        try:
            yield self.view
        finally:
            self.lock.leave(readers)

    def reserve(self, draft: Overlay) -> None:
        """Allocate the room that `apply` will need for a draft's new nodes, edges and attributes.

        Reads may go on meanwhile, but no other write may.

        Raises:
            NoRoomError: The memory or the disk is full.
        """
        for column, count in self._columns_to_grow(draft):
            column.reserve(count)
        self._new_columns = {
            id(edit): self._new_columns.get(id(edit)) or (edit, self._column_for(edit, draft))
            for edit in draft.attribute_edits
        }
        for edit, new_column in self._new_columns.values():
            if isinstance(new_column, Column):
                new_column.grow(draft.stores[edit.store_key].count)

    def has_room_for(self, draft: Overlay) -> bool:
        """Return whether `apply` can add a draft's new rows without copying any column."""
        has_room = all(count <= len(it.tensor) for it, count in self._columns_to_grow(draft))
        return has_room and not draft.attribute_edits

    def freeze_view(self) -> None:
        """Leave the current view to the reads that are still using it, and go on with a copy."""
        old = self.view
        self.view = GraphView(old.structure.copy(), old.features)
        old.freeze()
        self._frozen_views.add(old)

    def apply(self, draft: Overlay) -> None:
        """Apply a draft's edits to this graph. Affected results are marked stale, not computed."""
        view = self.view
        edits = draft.edits
        for column, count in self._columns_to_grow(draft):
            column.grow(count)
        for edit in edits:
            view.structure.apply(edit)
        view.structure.version = draft.version
        view.structure.index_edges()
        if not edits:
            return
        frozen_views = list(self._frozen_views)
        for frozen in frozen_views:
            frozen.preserve(edits)
        if draft.attribute_edits:
            self.reserve(draft)
            for edit, new_column in self._new_columns.values():
                view.features.columns[edit.store_key] |= dict.fromkeys(edit.attributes, new_column)
            self._new_columns = {}
        view.features.apply(edits)
        for subscriber in self._subscribers:
            subscriber.on_edits(view, edits, frozen_views)

    def rebase(self, folded: Overlay, dead: dict[StoreKey, Indices]) -> None:
        """Switch to `folded`, which is the same graph on a newly compacted base.

        `dead` holds the rows of removed nodes and edges, which the new base lacks. Dropping them
        renumbers the rows after them. So if there are any dead rows, no read may be running, on any
        version.
        """
        assert folded.version == self.version
        stores = self.structure.stores
        for store_key, column in self._columns():
            column.drop(dead[store_key], stores[store_key].count)
        self.view = GraphView(folded, self.view.features)
        for subscriber in self._subscribers:
            subscriber.on_rebase(self.view, dead)

    def widen(self, base: Graph, features: Features) -> None:
        """Switch a graph that has no edits to a base with more attributes, and to its features."""
        self.view = GraphView(self.view.structure, features)
        self.rebase(Overlay(base), dict.fromkeys(base.stores, NOTHING))

    def take_over(self, successor: "LiveGraph") -> None:
        """Take the contents and the subscribers of a graph that a reload has prepared."""
        self.view = successor.view
        self._subscribers = successor._subscribers

    def _column_for(self, edit: Edit, draft: Overlay) -> AnyColumn:
        count = draft.stores[edit.store_key].count
        return self.view.features.hold(edit.first_value.repeat(count, axis=0))

    def _columns(self) -> list[tuple[StoreKey, Column]]:
        columns = self.view.features.own_columns()
        for subscriber in self._subscribers:
            columns += subscriber.columns()
        return columns

    def _columns_to_grow(self, draft: Overlay) -> list[tuple[Column, int]]:
        """List the columns of the types that a draft adds to, each with the rows it will need."""
        present = self.structure.stores
        counts = {
            store_key: store.count
            for store_key, store in draft.stores.items()
            if store.count > present[store_key].count
        }
        if not counts:
            return []
        return [(column, counts[key]) for key, column in self._columns() if key in counts]
