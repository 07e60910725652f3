"""This module lowers the operations that keep rows apart, and those that make or join tensors."""

import operator
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gnnserve.analysis.lowering.parts import (
    Builder,
    CannotLower,
    Part,
    Rows,
    form_of,
    shape_of,
    shared_selection,
)
from gnnserve.analysis.proof import shaping
from gnnserve.analysis.proof.kinds import End, RowTensor, Segment
from gnnserve.analysis.proof.program import Invocation, Operation, Value
from gnnserve.analysis.proof.rules import MAKERS, rule_for
from gnnserve.compiler.expressions import ABSENT, ROWS, Expression, Form, IsSelfLoop, Uniform

# This function returns what a tensor has been lowered to.
Lookup: TypeAlias = Callable[[Value], Rows | Uniform]


def constant(operation: Operation, number: int, lowered: Lookup, builder: Builder) -> Uniform:
    """Lower one result of an operation that reads no node and no edge."""
    result = operation.results[number]
    if operation.name in MAKERS and operation.name != "arange":
        return builder.constant(_filled(operation, result.shape))

    def expression_of(value: Value) -> Expression:
        operand = lowered(value)
        if not isinstance(operand, Uniform):
            raise CannotLower
        return operand

    invocation = _as_function(operation)
    folded = _call(operation, invocation, number, expression_of, Form(), builder)
    assert isinstance(folded, Uniform)
    return folded


def rows(
    operation: Operation, number: int, kind: RowTensor, lowered: Lookup, builder: Builder
) -> list[Part]:
    """Lower one result of an operation in which no row meets another."""
    result = operation.results[number]
    if operation.name == "arange":
        return [Part(segment, ABSENT) for segment in kind.segments]
    if operation.name in MAKERS:
        filler = builder.constant(_filled(operation, shape_of(result, kind.axis, 1)))
        return [Part(segment, filler) for segment in kind.segments]

    operands = {value: lowered(value) for _, value in operation.operands()}
    with_rows = {value: each for value, each in operands.items() if isinstance(each, Rows)}
    axis = operation.arguments.get("dim")
    is_along_rows = isinstance(axis, int) and axis % result.rank == kind.axis
    if operation.name == "cat" and is_along_rows:
        pieces = [with_rows[value] for value in operation.arguments["tensors"]]
        return [part for piece in pieces for part in piece.parts]
    if operation.name == "slice" and is_along_rows:
        return _sliced(operation, *with_rows.values())

    lined_up = {value: each.lined_up_with(kind.segments) for value, each in with_rows.items()}
    parts = []
    for position, segment in enumerate(kind.segments):
        own = {value: of_value[position] for value, of_value in lined_up.items()}
        if kind.is_index:
            expression: Expression = ABSENT
        elif any(part.segment.ends for part in own.values()):
            expression = _compare_ends(operation, list(own.values()), builder)
        else:
            given = {
                value: own[value].expression if isinstance(each, Rows) else each
                for value, each in operands.items()
            }
            forms = {value: form_of(value, each.kind, segment) for value, each in with_rows.items()}
            expression = _compute(operation, number, kind, segment, given, forms, builder)
        parts.append(Part(segment, expression, shared_selection(list(own.values()))))
    return parts


def _compute(
    operation: Operation,
    number: int,
    kind: RowTensor,
    segment: Segment,
    given: dict[Value, Expression],
    forms: dict[Value, Form],
    builder: Builder,
) -> Expression:
    """Return the expression of one segment. `forms` describes the operands that have rows."""
    if rule_for(operation) is shaping.identity:
        return given[operation.arguments["self"]]
    result = operation.results[number]
    are_rows_equal = all(isinstance(each, Uniform) for each in given.values())
    if are_rows_equal and kind.is_merged:
        raise CannotLower
    # A single row stands for equal rows only where torch broadcasts it.
    broadcasts = operation.is_pointwise and not operation.written
    if not are_rows_equal and not broadcasts:
        given = given | {
            value: builder.with_rows(given[value], form) for value, form in forms.items()
        }

    invocation = _for_any_rows(operation, kind, 1 if are_rows_equal else ROWS)
    form = form_of(result, kind, segment)
    if (
        invocation.operator is torch.reshape
        and given[invocation.args[0]].form == form
        and form.shape
    ):
        return given[invocation.args[0]]
    return _call(operation, invocation, number, given.__getitem__, form, builder)


def _for_any_rows(operation: Operation, kind: RowTensor, num_rows: int) -> Invocation:
    """Return an operation's call without the number of rows that the recorded run had."""
    source = operation.arguments.get("self")
    shape = shape_of(operation.results[0], kind.axis, num_rows)
    if rule_for(operation) is shaping.reshape:
        return Invocation(torch.reshape, [source, shape], {})
    if operation.name == "expand":
        return Invocation(Tensor.expand, [source, shape], {})
    if operation.name == "repeat":
        repeats = list(operation.arguments["repeats"])
        repeats[kind.axis] = 1
        return Invocation(Tensor.repeat, [source, repeats], {})
    if operation.varying:
        raise CannotLower
    return _as_function(operation)


def _as_function(operation: Operation) -> Invocation:
    """Return an operation's call in a form that writes to no argument, and names no device."""
    function, args, kwargs = operation.invocation
    if operation.name == "_to_copy":
        return Invocation(Tensor.to, [args[0], operation.results[0].dtype], {})
    if torch.Tag.inplace_view in function.tags or "out" in kwargs:
        raise CannotLower
    if operation.written:
        if operation.written != args[:1]:
            raise CannotLower
        function = _on_a_copy(function)
    if operation.name.startswith("mkldnn"):
        function = _on_contiguous_inputs(function)
    return Invocation(function, args, kwargs)


@cache
def _on_a_copy(in_place: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda first, *args, **kwargs: in_place(first.clone(), *args, **kwargs)


@cache
def _on_contiguous_inputs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of torch's inner kernels, which ignores strides and so must not be given a view."""

    def call(*args: Any) -> Any:
        return function(*(each.contiguous() if isinstance(each, Tensor) else each for each in args))

    return call


def _call(
    operation: Operation,
    invocation: Invocation,
    number: int,
    expression_of: Callable[[Value], Expression],
    form: Form,
    builder: Builder,
) -> Expression:
    """Return the expression for result `number` of a call."""
    no_tensor = Form(form.store_key)

    def lower(argument: Any) -> Any:
        if isinstance(argument, list) and any(isinstance(item, Value) for item in argument):
            return builder.apply("list", _as_list, [lower(item) for item in argument], no_tensor)
        return expression_of(argument) if isinstance(argument, Value) else argument

    function, args, kwargs = invocation
    if any(isinstance(argument, Value) for argument in kwargs.values()):
        raise CannotLower
    inputs = [lower(argument) for argument in args]
    returned = operation.invocation.operator._schema.returns
    if len(returned) == 1 and isinstance(returned[0].type, torch.TensorType):
        return builder.apply(operation.name, function, inputs, form, kwargs)
    several = builder.apply(operation.name, function, inputs, no_tensor, kwargs)
    return builder.apply("getitem", operator.getitem, [several, number], form)


def _as_list(*items: Any) -> list[Any]:
    return list(items)


def _filled(operation: Operation, shape: tuple[int, ...]) -> Tensor:
    """Return the result of `zeros`, `full_like` or the like, with the given shape."""
    number = operation.arguments.get("fill_value", 1 if "ones" in operation.name else 0)
    return torch.full(shape, number, dtype=operation.results[0].dtype)


def _sliced(operation: Operation, source: Rows) -> list[Part]:
    """Return the parts that a slice along the rows takes. The proof allows only whole parts."""
    length = operation.arguments["self"].shape[source.kind.axis]
    taken = range(length)[operation.arguments["start"] : operation.arguments["end"]]
    if len(taken) == length:
        if len(source.parts) > 1 and not all(part.segment.size for part in source.parts):
            # The slice may be meant to leave out a part that happens to be empty.
            raise CannotLower
        return source.parts
    bounds = [0, *accumulate(part.segment.size for part in source.parts)]
    return source.parts[bounds.index(taken.start) : bounds.index(taken.stop)]


def _compare_ends(operation: Operation, parts: list[Part], builder: Builder) -> Expression:
    """Lower a test for self-loops, such as `edge_index[0] != edge_index[1]`."""
    if operation.name not in ("eq", "ne"):
        raise CannotLower
    form = Form(parts[0].segment.store_key, (ROWS,), torch.bool)
    are_equal: Expression = builder.constant(torch.tensor([True]))
    if {end for part in parts for end in part.segment.ends} == {End.SOURCE, End.TARGET}:
        are_equal = builder.shared(IsSelfLoop(form))
    if operation.name == "eq":
        return are_equal
    return builder.apply("logical_not", torch.logical_not, [are_equal], form)
