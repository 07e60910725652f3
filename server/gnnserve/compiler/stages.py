"""This module cuts a model's expressions into stages, and chooses which values to keep.

A *stage* computes some values for nodes of one type, and looks no further than their neighbours.
Whatever it reads of a neighbour is an attribute, or a *kept value* of an earlier stage.

For example, a two-layer GraphSAGE has two stages. The first computes the hidden layer, and keeps
two narrow products of it: one for the neighbours to sum, and one for the node itself. The second
adds those up.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from torch import Tensor

from gnnserve.compiler.expressions import (
    Attribute,
    Expression,
    OverEdges,
    Walk,
    in_order,
    near_and_far,
)
from gnnserve.compiler.rewrites import Keeps, rewrite
from gnnserve.compiler.steps import Steps
from gnnserve.graph.kernels import Indices
from gnnserve.graph.overlay import AnyGraph
from gnnserve.sampling.sampler import ReceptiveField

K = TypeVar("K", bound=Hashable)

Source: TypeAlias = "Stage | Attribute"


class Input(NamedTuple):
    """An `Input` says for which nodes a stage reads one source.

    Attributes:
        walks: The source is read at the far ends of these walks. None stands for the node itself.
    """

    source: Source
    walks: list[Walk | None]


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """A `Stage` computes its `values` for any nodes of one type.

    Attributes:
        depth: A change can affect the values only if it lies within this many hops.
        inputs: The latest stages come first, because computing them also computes earlier ones.
    """

    node_type: str
    depth: int
    values: list[Expression]
    inputs: list[Input]
    steps: Steps

    @property
    def kept_bytes(self) -> int:
        """Return the size of one node's values."""
        return _bytes(self.values)

    @cached_property
    def graph_values(self) -> set[str]:
        """Return the names of the graph-level values that the stage's values depend on."""
        earlier = [source for source, _ in self.inputs if isinstance(source, Stage)]
        return self.steps.graph_values.union(*(stage.graph_values for stage in earlier))

    def degrees(self, graph: AnyGraph, rows: Indices) -> Indices:
        """Count the edges that this stage walks from each row."""
        degrees = np.zeros(len(rows), np.int64)
        for edge_type, direction, _ in self.steps.walks:
            degrees += graph.edges[edge_type].adjacency(direction).locate(rows)[1]
        return degrees


@dataclass(frozen=True)
class CompiledModel(Generic[K]):
    """A `CompiledModel` holds the stages that compute a model's outputs.

    Attributes:
        kept: Other stages read the values of these. Each comes after all those that it reads.
        outputs: This holds a stage for each output, which is that stage's only value.
    """

    kept: list[Stage]
    outputs: dict[K, Stage]


def compile_model(
    outputs: Mapping[K, Expression],
    receptive_field: ReceptiveField,
    to_device: Callable[[Tensor], Tensor],
    keeps: Keeps,
) -> CompiledModel[K]:
    """Rewrite some outputs' expressions, and cut them into stages.

    `to_device` puts a constant on the model's device.
    """
    outputs = rewrite(outputs, keeps)
    values = _NodeValues(list(outputs.values()), receptive_field)
    groups: dict[tuple[int, Hashable], list[Expression]] = {}
    for value in sorted(values.worth_keeping(), key=values.round.__getitem__):
        groups.setdefault((values.round[value], value.form.store_key), []).append(value)

    kept: list[Stage] = []

    def make_stage(results: list[Expression]) -> Stage:
        source_of = {value: stage for stage in kept for value in stage.values}
        steps = Steps(results, source_of.keys(), to_device)
        walks: dict[Source, dict[Walk | None, None]] = {}
        for value, walk in steps.reads:
            source = value if isinstance(value, Attribute) else source_of[value]
            walks.setdefault(source, {})[walk] = None
        latest_first = [stage for stage in reversed(kept) if stage in walks]
        attributes = [source for source in walks if isinstance(source, Attribute)]
        sources: list[Source] = [*latest_first, *attributes]
        inputs = [Input(source, list(walks[source])) for source in sources]
        depth = min(max(values.depth[value] for value in results), receptive_field.hops)
        return Stage(str(results[0].form.store_key), depth, results, inputs, steps)

    for group in groups.values():
        kept.append(make_stage(group))
    return CompiledModel(kept, {key: make_stage([output]) for key, output in outputs.items()})


class _NodeValues:
    """`_NodeValues` holds the expressions that give a value for each node, inputs first.

    Attributes:
        round: This counts the rounds of message passing that lie behind a value. The
            values of one round and node type form a stage.
        depth: `Stage.depth` describes this. It can differ from the round if a value reads degrees.
    """

    def __init__(self, outputs: Sequence[Expression], receptive_field: ReceptiveField) -> None:
        self._near: dict[Expression, list[Expression]] = {}
        self._far: dict[Expression, list[Expression]] = {}
        self.round: dict[Expression, int] = {}
        self.depth: dict[Expression, int] = {}
        # `affected_nodes` counts a changed edge as this many hops away from its ends.
        depth_of_edges = 0 if receptive_field.degrees else 1
        for value in in_order(outputs):
            if not isinstance(value.form.store_key, str):
                continue
            near, far = near_and_far(value)
            self._near[value] = near
            self._far[value] = far
            rounds = [self.round[each] for each in near] + [self.round[each] + 1 for each in far]
            depths = [self.depth[each] for each in near] + [self.depth[each] + 1 for each in far]
            if isinstance(value, OverEdges):
                depths.append(depth_of_edges)
            self.round[value] = max(rounds, default=0)
            self.depth[value] = max(depths, default=0)

    def worth_keeping(self) -> list[Expression]:
        """Return the values with which no stage has to repeat an earlier stage's hop."""
        kept = {each for far in self._far.values() for each in far}
        # A later stage needs these at the node itself, as a residual connection does.
        carried = [
            storable
            for value, near in self._near.items()
            for each in near
            if self.round[each] < self.round[value]
            for storable in self._storable_parts(each)
        ]
        while missing := self._needing_a_hop(carried, kept):
            # One value that several missing ones are computed from may take less room than they do.
            # For example, a hidden row is smaller than its query and its skip connection together.
            savings = {
                candidate: _bytes(missing)
                - _bytes([candidate, *self._needing_a_hop(missing, kept | {candidate})])
                for candidate in in_order(missing, self._near_of_same_round)
                if candidate.form.is_storable and candidate not in kept
            }
            best = max(savings, key=savings.__getitem__)
            kept.update([best] if savings[best] > 0 else missing)
        return [value for value in self.round if value in kept and not isinstance(value, Attribute)]

    def _storable_parts(self, value: Expression) -> list[Expression]:
        """Return a value if a column can hold it, or else the nearest inputs that one can hold."""
        if value.form.is_storable:
            return [value]
        return [part for each in self._near[value] for part in self._storable_parts(each)]

    def _near_of_same_round(self, value: Expression) -> list[Expression]:
        return [each for each in self._near[value] if self.round[each] == self.round[value]]

    def _needing_a_hop(
        self, values: Sequence[Expression], kept: Collection[Expression]
    ) -> list[Expression]:
        """Return those of the values that cannot be computed from a node's own kept values."""
        needs_hop: dict[Expression, bool] = {}
        for value in in_order(values, lambda each: [] if each in kept else self._near[each]):
            needs_hop[value] = value not in kept and (
                bool(self._far[value]) or any(needs_hop[each] for each in self._near[value])
            )
        return [value for value in dict.fromkeys(values) if needs_hop[value]]


def _bytes(values: Sequence[Expression]) -> int:
    return sum(value.form.row_bytes for value in values)
