"""An *expression* says how to compute a value for any one node, or for any one edge, of a type.

An expression knows no graph and no batch. For example, this is a GraphSAGE layer without its root
term: `Apply(mm, Apply(div, Aggregate(sum, Gather(x)), Degree), weight)`. Expressions share their
inputs, so together they form a directed acyclic graph.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from gnnserve.graph.store import Direction, EdgeType, StoreKey

ROWS = -1  # In a shape, this stands for the length of the axis that runs over nodes or edges.

Reduction: TypeAlias = Literal["sum", "amax", "last"]


class Form(NamedTuple):
    """A `Form` describes the tensor that an expression gives for a batch of nodes or edges.

    Attributes:
        store_key: This is the node type or the edge type. It is None for a constant.
        shape: This is None unless the value is a tensor with exactly one row for each node or edge.
    """

    store_key: StoreKey | None = None
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype = torch.float32

    @property
    def is_storable(self) -> bool:
        """Return whether the value has its rows on the first axis, as a column does."""
        return self.shape is not None and self.shape[0] == ROWS

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(length for length in self.shape or () if length != ROWS)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


class Walk(NamedTuple):
    """A `Walk` names the edges that a node aggregates over.

    The node is the *near* end of those edges, and its neighbour is the *far* end.

    Attributes:
        direction: This is `Direction.IN` if the node is the edges' target.
        self_loops: True takes only the self-loops, False leaves them out, and None takes all edges.
    """

    edge_type: EdgeType
    direction: Direction
    self_loops: bool | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    form: Form
    inputs: tuple["Expression", ...] = ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Uniform(Expression):
    """This base class is for a value that depends on no node and no edge."""

    form: Form = field(default=Form())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Constant(Uniform):
    """A `Constant` is a weight, or an argument that is no tensor, such as an axis."""

    value: Any


ABSENT = Constant(value=None)  # This stands for an optional input that is not given.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GraphValue(Uniform):
    """A `GraphValue` is a graph-level value, such as `data.now`, which a change may replace."""

    name: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class UniformApply(Uniform):
    """A `UniformApply` calls a torch function on graph-level values and constants."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attribute(Expression):
    """An `Attribute` is a stored feature of a node or an edge."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Fill(Expression):
    """A `Fill` gives every node or edge the same row, which is its uniform input."""


@dataclass(frozen=True, eq=False, repr=False)
class IsSelfLoop(Expression):
    """An `IsSelfLoop` is True for an edge whose source is its target."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Apply(Expression):
    """An `Apply` calls a torch function that treats each row on its own.

    Attributes:
        name: This is the operator's name, such as "mul", by which the rewrites recognise it.
        options: These are the function's keyword arguments.
    """

    name: str
    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gather(Expression):
    """A `Gather` gives each edge the value of its input at one of the edge's ends.

    Attributes:
        end: This is `Direction.IN` for the target, as in PyG's `x_i`, and `Direction.OUT` for the
            source, as in `x_j`. So it equals a walk's direction if it is that walk's near end.
    """

    end: Direction


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OverEdges(Expression):
    """This base class is for a node's value that comes from the node's edges.

    The last input is a mask that picks some of the walk's edges, or is `ABSENT`. A node that has no
    such edge gets zeros.
    """

    walk: Walk


@dataclass(frozen=True, eq=False, repr=False)
class Degree(OverEdges):
    """A `Degree` counts a node's edges. Its only input is the mask."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Aggregate(OverEdges):
    """An `Aggregate` reduces a message from each edge. Its inputs are the message and the mask."""

    reduction: Reduction


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FusedAggregate(OverEdges):
    """A `FusedAggregate` reduces the neighbours' rows where they are stored, with no messages.

    Its inputs are the neighbours' value, each edge's weight or `ABSENT`, and the mask.
    """

    reduction: Reduction


def in_order(
    roots: Iterable[Expression],
    inputs_of: Callable[[Expression], Iterable[Expression]] = lambda each: each.inputs,
) -> Iterator[Expression]:
    """Yield the roots and all that they are computed from, each once and after its own inputs."""
    seen = set()
    # An explicit stack is used, because a deep model would overflow Python's own.
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expression, has_inputs_done = stack.pop()
        if has_inputs_done:
            yield expression
        elif expression not in seen:
            seen.add(expression)
            stack.append((expression, True))
            stack += [(each, False) for each in reversed(list(inputs_of(expression)))]


def with_inputs(expression: Expression, inputs: Iterable[Expression]) -> Expression:
    """Return an expression with other inputs, or the same object if they are the same."""
    inputs = tuple(inputs)
    return expression if inputs == expression.inputs else replace(expression, inputs=inputs)


def near_and_far(expression: Expression) -> tuple[list[Expression], list[Expression]]:
    """Return the values that a node's expression reads at the node itself, and at neighbours."""
    if not isinstance(expression, OverEdges):
        return [each for each in expression.inputs if not isinstance(each, Uniform)], []
    near: list[Expression] = []
    far: list[Expression] = []
    if isinstance(expression, FusedAggregate):
        far.append(expression.inputs[0])
    for each in in_order([expression], _inputs_on_edges):
        if isinstance(each, Gather):
            (near if each.end is expression.walk.direction else far).append(each.inputs[0])
    return near, far


def _inputs_on_edges(expression: Expression) -> list[Expression]:
    return [each for each in expression.inputs if isinstance(each.form.store_key, EdgeType)]
