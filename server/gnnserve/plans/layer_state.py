"""This module holds the layered plan's state: the kept values, and which rows are fresh."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from gnnserve.graph.columns import AnyColumn, Column, Shadow
from gnnserve.graph.overlay import AnyGraph


class AnyStage(Hashable, Protocol):
    """A stage is a group of values that are computed together, for the nodes of one type.

    Its depth is the number of hops that those values depend on.
    """

    @property
    def depth(self) -> int: ...

    @property
    def node_type(self) -> str: ...


class Kept(NamedTuple):
    """A `Kept` describes one value that is kept for every node. `key` names it in the state."""

    key: Hashable
    stage: AnyStage
    row_shape: tuple[int, ...]
    dtype: torch.dtype


class LayerState:
    """A `LayerState` holds the kept values of every node. Only the engine thread may use it.

    Attributes:
        values: This holds a column for each kept value, on the model's device or on the host.
        fresh: For each stage, this holds a flag that says whether a node's values are up to date.
            A stage comes after all those that it is computed from.
    """

    def __init__(
        self,
        kept: Sequence[Kept],
        columns: Sequence[AnyColumn],
        node_counts: Mapping[str, int] | None = None,
    ) -> None:
        """Make a state in which every row is stale.

        `node_counts` gives the number of freshness flags for each node type. By default, there is
        one flag for each row of a column.
        """
        self._kept = kept
        self.values: dict[Hashable, AnyColumn] = {}
        self.fresh: dict[AnyStage, Column] = {}
        for (key, stage, _, _), column in zip(kept, columns, strict=True):
            self.values[key] = column
            count = node_counts[stage.node_type] if node_counts else len(column.tensor)
            self.fresh[stage] = Column.of_flags(count)

    def columns(self) -> list[tuple[str, Column]]:
        """List the values and the flags, each with its node type."""
        values = [
            (kept.stage.node_type, column)
            for kept in self._kept
            if isinstance(column := self.values[kept.key], Column)
        ]
        return values + [(stage.node_type, flags) for stage, flags in self.fresh.items()]

    def scratch_for(self, graph: AnyGraph) -> "LayerState":
        """Make a private state for a what-if, or for a read on an older version of the graph.

        The new state reads this state's values, but never writes to them.

        In the new state, a row is flagged as fresh only if the new state has computed that row.
        """
        shadows = [Shadow(column) for column in self.values.values()]
        node_counts = {name: nodes.count for name, nodes in graph.nodes.items()}
        return LayerState(self._kept, shadows, node_counts)
