"""An evaluation runs a compiled model's stages, on only the rows that its targets need."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gnnserve.compiler.blocks import EdgeBlock, NodeBlock, Stored, as_tensor
from gnnserve.compiler.expressions import Attribute, Walk
from gnnserve.compiler.stages import Source, Stage
from gnnserve.errors import TooLargeError
from gnnserve.graph.adjacency import Adjacency
from gnnserve.graph.columns import AnyColumn, Column
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.overlay import AnyGraph
from gnnserve.metrics import Timings
from gnnserve.sampling.blocks import split_by_cost
from gnnserve.sizes import format_size

# A stage's `Values` hold a tensor for each of its values, with a row for each of some nodes.
Values: TypeAlias = list[Tensor]


class Limits(NamedTuple):
    """`Limits` bounds the memory of an evaluation.

    Attributes:
        block_bytes: A stage runs on as many rows at a time as need about this much.
        max_bytes: No single row may need more than this, and nor may all that is remembered.
    """

    block_bytes: float
    max_bytes: float


class Cache(Protocol):
    """A `Cache` holds the values of some rows of some stages, from one evaluation to the next."""

    def has(self, stage: Stage, rows: Indices, timings: Timings) -> Array:
        """Return a mask of the rows that are cached."""

    def take(self, stage: Stage, rows: Indices) -> Values:
        """Return the values of some cached rows, on the model's device."""

    def offer(self, stage: Stage, rows: Indices, values: Values, costs: Array) -> None:
        """Take some computed rows, if they are worth it. `costs` counts each row's edges."""


class Evaluation:
    """An `Evaluation` computes stages on one version of a graph.

    To run a stage on some rows, it finds their edges, and fetches what the stage reads of the rows
    and of their neighbours. Fetching an earlier stage's values runs that stage in turn, on the rows
    that neither this evaluation nor the cache has yet.
    """

    def __init__(
        self, graph: AnyGraph, features: Features, limits: Limits, cache: Cache | None = None
    ) -> None:
        self._graph = graph
        self._features = features
        self._device = features.device
        self._limits = limits
        self._cache = cache
        # For each stage, this holds the rows that have been fetched so far, and their values.
        self._remembered: dict[Stage, tuple[Indices, Values]] = {}
        self._remembered_bytes = 0

    def compute(self, stage: Stage, rows: Indices, timings: Timings) -> Values:
        """Return a stage's values for some distinct rows.

        Raises:
            TooLargeError: The rows need more memory than the limits allow.
        """
        return _joined([self.run(stage, block, timings) for block in self.blocks(stage, rows)])

    def blocks(self, stage: Stage, rows: Indices) -> Iterator[Indices]:
        """Cut some rows into blocks that each need about `Limits.block_bytes`."""
        degrees = self._degrees(stage, rows)
        node_bytes, edge_bytes = self._footprint(stage)
        if len(rows) * node_bytes + int(degrees.sum()) * edge_bytes <= self._limits.block_bytes:
            return iter([rows])
        sizes = node_bytes + degrees * edge_bytes
        return iter(split_by_cost(rows, sizes, self._limits.block_bytes))

    def run(self, stage: Stage, rows: Indices, timings: Timings) -> Values:
        """Compute a stage's values for one block. Raise TooLargeError as `compute` does."""
        if len(rows) == 1:  # Only a block of one row can be over the usual size.
            node_bytes, edge_bytes = self._footprint(stage)
            [degree] = self._degrees(stage, rows).tolist()
            self._require(node_bytes + degree * edge_bytes, f"the {degree:,} edges of one node")
        nodes = NodeBlock(rows)
        walks = {walk: self._walk(walk, rows) for walk in stage.steps.walks}
        timings.lap("sample")
        for source, source_walks in stage.inputs:
            blocks = [walks[walk] if walk else nodes for walk in source_walks]
            self._supply(source, blocks, timings)
        timings.lap("gather")
        values = stage.steps.run(nodes, walks, self._features.constants)
        timings.lap("forward")
        return values

    def _supply(
        self, source: Source, blocks: Sequence[NodeBlock | EdgeBlock], timings: Timings
    ) -> None:
        """Fetch a source for the rows of some blocks, and tell each block where its rows lie."""
        rows = blocks[0].rows if len(blocks) == 1 else np.concatenate([b.rows for b in blocks])
        if isinstance(source, Stage):
            values = source.values
            tables, places = self._fetch(source, rows, timings)
        else:
            values = [source]
            tables, places = self._locate([self._column(source)], self._stored_rows(source, rows))
        start = 0
        for block in blocks:
            own_places = as_tensor(places[start : start + len(block)], self._device)
            start += len(block)
            for value, table in zip(values, tables, strict=True):
                block.stored[value] = Stored(table, own_places)

    def _fetch(self, stage: Stage, rows: Indices, timings: Timings) -> tuple[Values, Indices]:
        """Return tables of a stage's values, and the place of each of `rows` in those tables."""
        known_rows, tables = self._remembered.get(stage, (NOTHING, []))
        places, all_rows = relabel(known_rows, rows, True)
        new_rows = all_rows[len(known_rows) :]
        if len(new_rows) or not tables:
            new_bytes = len(new_rows) * stage.kept_bytes
            self._require(self._remembered_bytes + new_bytes, "the nodes that it reaches")
            new_values = self._recall_or_compute(stage, new_rows, timings)
            tables = _joined([tables, new_values] if tables else [new_values])
            self._remembered[stage] = all_rows, tables
            self._remembered_bytes += new_bytes
        return tables, places

    def _recall_or_compute(self, stage: Stage, rows: Indices, timings: Timings) -> Values:
        if not len(rows):
            return self._empty(stage, 0)
        if not self._cache:
            return self.compute(stage, rows, timings)
        is_cached = self._cache.has(stage, rows, timings)
        missed = rows[~is_cached]
        # The cached rows are copied first, because computing the others may evict them.
        cached = self._cache.take(stage, rows[is_cached]) if len(missed) < len(rows) else []
        if not len(missed):
            return cached
        computed = self.compute(stage, missed, timings)
        self._cache.offer(stage, missed, computed, self._degrees(stage, missed))
        if not cached:
            return computed
        joined_order = np.concatenate([is_cached.nonzero()[0], (~is_cached).nonzero()[0]])
        places = np.empty_like(joined_order)
        places[joined_order] = np.arange(len(rows))
        index = as_tensor(places, self._device)
        return [table.index_select(0, index) for table in _joined([cached, computed])]

    def _locate(self, columns: Sequence[AnyColumn], rows: Indices) -> tuple[Values, Indices]:
        """Return tables that hold some rows of some columns, and each row's place in them.

        A column is its own table where possible. Otherwise the distinct rows are copied out of it.
        """
        if all(map(self._is_readable_in_place, columns)):
            return [column.tensor for column in columns], rows
        places, distinct = relabel(NOTHING, rows, True)
        index = as_tensor(distinct, self._device)
        return [column.take(distinct, index) for column in columns], places

    def _is_readable_in_place(self, column: AnyColumn) -> bool:
        # A shadow has some rows of its own, and a paged column must prefetch what it reads.
        return type(column) is Column and column.tensor.device == self._device

    def _walk(self, walk: Walk, rows: Indices) -> EdgeBlock:
        adjacency = self._adjacency(walk)
        read_attribute = partial(self._read_edge_attribute, adjacency)
        edges = EdgeBlock(rows, adjacency.edges_of(rows), read_attribute, self._device)
        return edges if walk.self_loops is None else edges.with_self_loops(walk.self_loops)

    def _read_edge_attribute(
        self, adjacency: Adjacency, attribute: Attribute, slots: Indices
    ) -> Tensor:
        edge_ids = self._stored_rows(attribute, adjacency.edge_ids_at(slots))
        return self._column(attribute).take(edge_ids, as_tensor(edge_ids, self._device))

    def _degrees(self, stage: Stage, rows: Indices) -> Indices:
        """Count the edges that a stage walks from each row."""
        counts = [self._adjacency(walk).locate(rows)[1] for walk in stage.steps.walks]
        return sum(counts[1:], counts[0]) if counts else np.zeros(len(rows), np.int64)

    def _footprint(self, stage: Stage) -> tuple[int, int]:
        """Return the memory that a run of a stage needs for each node, and for each edge."""
        edge_bytes = stage.steps.edge_bytes
        for source, walks in stage.inputs:
            if any(walks) and self._is_copied(source):
                edge_bytes += (
                    source.kept_bytes if isinstance(source, Stage) else source.form.row_bytes
                )
        return stage.steps.node_bytes, edge_bytes

    def _is_copied(self, source: Source) -> bool:
        """Return whether reading a source makes a copy that only the present block uses."""
        return isinstance(source, Attribute) and not self._is_readable_in_place(
            self._column(source)
        )

    def _require(self, nbytes: float, what: str) -> None:
        if nbytes > self._limits.max_bytes:
            raise TooLargeError(f"{what} need about {format_size(nbytes)}")

    def _empty(self, stage: Stage, count: int) -> Values:
        forms = (value.form for value in stage.values)
        return [
            torch.empty(count, *form.row_shape, dtype=form.dtype, device=self._device)
            for form in forms
        ]

    def _column(self, attribute: Attribute) -> AnyColumn:
        assert attribute.form.store_key
        return self._features.columns[attribute.form.store_key][attribute.name]

    def _adjacency(self, walk: Walk) -> Adjacency:
        return self._graph.edges[walk.edge_type].adjacency(walk.direction)

    def _stored_rows(self, attribute: Attribute, rows: Indices) -> Indices:
        """Return where an attribute's column holds some of the nodes or edges that are walked."""
        return rows


def _joined(parts: list[Values]) -> Values:
    """Join the rows of several parts, value by value."""
    if len(parts) == 1:
        return [value.contiguous() for value in parts[0]]
    return [torch.cat(of_one_value) for of_one_value in zip(*parts, strict=True)]
