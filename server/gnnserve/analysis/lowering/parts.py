"""This module defines what a tensor of a program is lowered to, and builds expressions."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from gnnserve.analysis.proof.kinds import RowTensor, Segment
from gnnserve.analysis.proof.program import Value
from gnnserve.compiler.expressions import (
    ABSENT,
    ROWS,
    Apply,
    Constant,
    Expression,
    Fill,
    Form,
    Uniform,
    UniformApply,
)

E = TypeVar("E", bound=Expression)

# Equal constants of up to this size become one, so that the expressions that use them can too. For
# example, each layer of a GCN then shares the same degrees.
_MAX_COMPARED_ELEMENTS = 16


class CannotLower(Exception):
    """An operation cannot be restated for a single node or edge."""


class Selection(NamedTuple):
    """A `Selection` says which edges are left after masks have picked some.

    Attributes:
        self_loops: This is True if only self-loops are left, False if none are, and else None.
        mask: This is True at each edge that any other masks have picked.
    """

    self_loops: bool | None = None
    mask: Expression = ABSENT


EVERY_ROW = Selection()


class Part(NamedTuple):
    """A `Part` is one segment of a tensor, such as the self-loops that follow the edges.

    Attributes:
        expression: This is `ABSENT` for an index. It is a `Uniform` with a single row if all rows
            are equal.
        selection: The expression is defined for every edge, but the tensor has only these.
    """

    segment: Segment
    expression: Expression
    selection: Selection = EVERY_ROW


class Rows(NamedTuple):
    """`Rows` is a lowered tensor that has rows for nodes or edges."""

    kind: RowTensor
    parts: list[Part]

    def lined_up_with(self, segments: Sequence[Segment]) -> list[Part]:
        """Return a part for each of another tensor's segments.

        A *filler* is a part whose rows are all equal, as those of `torch.ones(n)` are. It may cover
        several segments. For example, one filler of edge weights may cover the edges and the added
        self-loops, and is then returned for both.
        """
        remaining = list(self.parts)
        lined_up = []
        for segment in segments:
            part = remaining.pop(0)
            surplus = part.segment.size - segment.size
            if part.segment.is_filler and (surplus > 0 or not remaining):
                remaining.insert(0, part._replace(segment=Segment(surplus)))
            elif surplus or part.segment.store_key not in (None, segment.store_key):
                raise CannotLower
            lined_up.append(part)
        if any(not part.segment.is_filler or part.segment.size for part in remaining):
            raise CannotLower
        return lined_up

    def whole(self) -> Expression:
        """Return the expression of a tensor that has exactly one row for each node or edge."""
        [part] = self.parts
        if part.selection != EVERY_ROW or self.kind.is_index or self.kind.is_merged:
            raise CannotLower
        return part.expression


def shared_selection(parts: Sequence[Part]) -> Selection:
    """Return the selection of some parts that are used together, and so must all have the same."""
    selections = {part.selection for part in parts if not part.segment.is_filler}
    if len(selections) > 1:
        raise CannotLower
    return selections.pop() if selections else EVERY_ROW


def shape_of(value: Value, axis: int, num_rows: int = ROWS) -> tuple[int, ...]:
    """Return a tensor's shape with another length for its row axis."""
    return (*value.shape[:axis], num_rows, *value.shape[axis + 1 :])


def form_of(value: Value, kind: RowTensor, segment: Segment) -> Form:
    shape = None if kind.is_merged else shape_of(value, kind.axis)
    return Form(segment.store_key, shape, value.dtype)


class Builder:
    """A `Builder` makes expressions. It computes constants at once, and makes equal ones one."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Expression] = {}

    def shared(self, expression: E) -> E:
        """Return the first expression that was made with the same fields as this one."""
        key: Any = (
            type(expression),
            *(getattr(expression, each.name) for each in fields(expression)),
        )
        return cast(E, self._made.setdefault(key, expression))

    def constant(self, value: Any) -> Constant:
        key: Hashable = repr(value) if not isinstance(value, Tensor | list | tuple) else id(value)
        if isinstance(value, Tensor) and value.layout != torch.strided:
            raise CannotLower
        if isinstance(value, Tensor) and value.numel() <= _MAX_COMPARED_ELEMENTS:
            key = value.dtype, value.shape, repr(value.tolist())
        elif isinstance(value, list | tuple) and not any(isinstance(v, Tensor) for v in value):
            key = repr(value)
        return cast(Constant, self._made.setdefault(key, Constant(value=value)))

    def apply(
        self,
        name: str,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        form: Form,
        options: Mapping[str, Any] | None = None,
    ) -> Expression:
        """Return the expression for a call. An input that is no expression becomes a constant."""
        options = options or {}
        given = [each if isinstance(each, Expression) else self.constant(each) for each in inputs]
        constants = [each.value for each in given if isinstance(each, Constant)]
        if len(constants) == len(given):
            return self.constant(function(*constants, **options))
        hashable = ((k, tuple(v) if isinstance(v, list) else v) for k, v in options.items())
        if all(isinstance(each, Uniform) for each in given):
            return self.shared(
                UniformApply(inputs=tuple(given), function=function, options=tuple(hashable))
            )
        call = Apply(form, tuple(given), name=name, function=function, options=tuple(hashable))
        return self.shared(call)

    def with_rows(self, expression: Expression, form: Form) -> Expression:
        """Return an expression that has all its rows, even if they are equal."""
        if not isinstance(expression, Uniform):
            return expression
        if form.shape is None:
            raise CannotLower
        return self.shared(Fill(form, (expression,)))

    def move_rows(self, expression: Expression, source: int, destination: int) -> Expression:
        """Move an expression's row axis from one place among its axes to another."""
        if source == destination:
            return expression
        if isinstance(expression, Uniform):
            return self.apply("movedim", torch.movedim, [expression, source, destination], Form())
        shape = list(expression.form.row_shape)
        shape.insert(destination, ROWS)
        form = expression.form._replace(shape=tuple(shape))
        return self.apply("movedim", torch.movedim, [expression, source, destination], form)
