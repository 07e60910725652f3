"""This module lowers gathers and scatters along edges, and masks that pick some edges."""

from typing import Any

import torch

from gnnserve.analysis.lowering.parts import (
    EVERY_ROW,
    Builder,
    CannotLower,
    Part,
    Rows,
    Selection,
    shape_of,
    shared_selection,
)
from gnnserve.analysis.lowering.rowwise import Lookup
from gnnserve.analysis.proof import hops, masking
from gnnserve.analysis.proof.kinds import End, RowTensor
from gnnserve.analysis.proof.program import Operation, Value
from gnnserve.analysis.proof.rules import rule_for
from gnnserve.compiler.expressions import (
    ABSENT,
    ROWS,
    Aggregate,
    Constant,
    Degree,
    Expression,
    Form,
    Gather,
    Reduction,
    Uniform,
    Walk,
)
from gnnserve.graph.store import Direction, EdgeType

_GATHERS = (hops.index, hops.index_select, hops.embedding, hops.gather, masking.masked_select)
_SCATTERS = (hops.scatter, hops.index_put, hops.bincount)
_DIRECTIONS = {End.TARGET: Direction.IN, End.SOURCE: Direction.OUT}


def lower(
    operation: Operation, kind: RowTensor, lowered: Lookup, builder: Builder
) -> list[Part] | None:
    """Lower a gather, a scatter or a mask. Return None if the operation keeps rows apart."""
    rule = rule_for(operation)
    if rule is masking.nonzero:
        raise CannotLower
    if rule not in (*_GATHERS, *_SCATTERS):
        return None
    names = ("self",) if rule is hops.bincount else ("index", "indices", "mask")
    indices = [value for name, value in operation.operands() if name in names]
    with_rows = [(value, each) for value in indices if isinstance(each := lowered(value), Rows)]
    if not any(index.kind.is_index or value.is_mask for value, index in with_rows):
        return None  # The look-up stays within each row, as that of an embedding does.
    if len(indices) > 1:
        raise CannotLower
    [(value, index)] = with_rows
    if rule in _SCATTERS:
        if not value.is_mask:
            return [_Scatter(operation, kind, builder).lower(value, index, lowered)]
        if isinstance(lowered(operation.arguments["values"]), Rows):
            raise CannotLower
        return None  # This is `x[mask] = 0` or the like, which torch can do on any rows.

    _, table = next(operation.operands())
    source = lowered(table)
    [result] = operation.results
    if not isinstance(source, Rows) or shape_of(table, kind.axis) != shape_of(result, kind.axis):
        raise CannotLower
    if value.is_mask:
        return _picked(source, index, kind, builder)
    return [_gathered(source.whole(), part, kind.axis, builder) for part in index.parts]


def _gathered(table: Expression, index: Part, axis: int, builder: Builder) -> Part:
    [end] = index.segment.ends
    if end is End.ITSELF or isinstance(table, Uniform):
        return index._replace(expression=table)
    rows_first = builder.move_rows(table, axis, 0)
    form = rows_first.form._replace(store_key=index.segment.store_key)
    gathered = builder.shared(Gather(form, (rows_first,), end=_DIRECTIONS[end]))
    return index._replace(expression=builder.move_rows(gathered, 0, axis))


def _picked(source: Rows, mask: Rows, kind: RowTensor, builder: Builder) -> list[Part]:
    """Lower `source[mask]`. Each part keeps its expression, and notes which edges are left."""
    parts = []
    segments = [part.segment for part in mask.parts]
    for part, flags in zip(source.lined_up_with(segments), mask.parts, strict=True):
        selection = shared_selection([part, flags])
        is_picked = flags.expression
        if isinstance(is_picked, Uniform):
            if not (isinstance(is_picked, Constant) and is_picked.value.all()):
                raise CannotLower
        elif not isinstance(flags.segment.store_key, EdgeType):
            # The model may fail on the nodes that it leaves out, so they must not be computed.
            raise CannotLower
        elif flags.segment.at_loops is not None and selection.self_loops is None:
            selection = selection._replace(self_loops=flags.segment.at_loops)
        elif selection.mask is ABSENT:
            selection = selection._replace(mask=is_picked)
        else:
            both = [selection.mask, is_picked]
            selection = selection._replace(
                mask=builder.apply("logical_and", torch.logical_and, both, is_picked.form)
            )
        parts.append(part._replace(selection=selection))
    return parts


class _Scatter:
    """A `_Scatter` lowers one scatter. All of its expressions have their rows on the first axis."""

    def __init__(self, operation: Operation, kind: RowTensor, builder: Builder) -> None:
        self._operation = operation
        self._axis = kind.axis
        self._builder = builder
        [self._segment] = kind.segments
        [self._result] = operation.results
        row_shape = tuple(length for length in shape_of(self._result, kind.axis) if length != ROWS)
        self._form = Form(self._segment.store_key, (ROWS, *row_shape), self._result.dtype)
        self._zeros = self._equal_rows(0)

    def lower(self, index_value: Value, index: Rows, lowered: Lookup) -> Part:
        arguments = self._operation.arguments
        if index_value.rank > 1:
            self._require_shape_of_result(index_value)
        destination: Expression = self._zeros
        if self._operation.name != "bincount":
            destination = self._rows_first(_require_rows(lowered(arguments["self"])).whole())
        messages = self._messages(index, lowered)
        reduction = _reduction_of(self._operation)
        if reduction == "amin":  # A minimum is a maximum in the reverse order.
            reverse = self._in_reverse_order
            messages = [part._replace(expression=reverse(part.expression)) for part in messages]
            result = reverse(self._reduced(reverse(destination), messages, "amax"))
        else:
            result = self._reduced(destination, messages, reduction)
        return Part(self._segment, self._builder.move_rows(result, 0, self._axis))

    def _messages(self, index: Rows, lowered: Lookup) -> list[Part]:
        """Return the values that are sent, each with the segment of its index."""
        arguments = self._operation.arguments
        names = ("src", "source", "value", "values", "weights")
        sent: Any = next((arguments[name] for name in names if arguments.get(name) is not None), 1)
        values = lowered(sent) if isinstance(sent, Value) else self._builder.constant(sent)
        if isinstance(values, Constant):
            if self._axis and torch.as_tensor(values.value).numel() > 1:
                raise CannotLower
            return [
                part._replace(expression=self._equal_rows(values.value)) for part in index.parts
            ]
        values = _require_rows(values)
        self._require_shape_of_result(sent)
        if sent.dtype != self._form.dtype or values.kind.axis != self._axis:
            raise CannotLower
        pairs = zip(index.parts, values.lined_up_with(index.kind.segments), strict=True)
        return [
            Part(at.segment, self._rows_first(part.expression), shared_selection([at, part]))
            for at, part in pairs
        ]

    def _reduced(self, destination: Expression, messages: list[Part], how: Any) -> Expression:
        """Return a node's row once all of its messages have arrived.

        The messages may come in several parts, such as the edges and then the self-loops that a
        layer has added. Each part is reduced by itself, and is then combined with the result so
        far. A node that has no edge in a part keeps the value that it had before.
        """
        reduction: Reduction = how
        result: Expression | None = destination
        if not self._operation.arguments.get("include_self", True):
            # The destination counts only for a node that gets no message. Self-loops come first,
            # because they give every node one.
            result = None
            messages = sorted(messages, key=lambda part: not part.segment.is_of_nodes)
            if len(messages) > 1 and not messages[0].segment.is_of_nodes:
                raise CannotLower
        for segment, message, selection in messages:
            [end] = segment.ends
            if end is End.ITSELF:
                if selection != EVERY_ROW:
                    raise CannotLower
                result = self._combined(result, message, reduction)
                continue
            assert isinstance(segment.store_key, EdgeType)
            walk = Walk(segment.store_key, _DIRECTIONS[end], selection.self_loops)
            aggregate = self._aggregate(message, walk, selection, reduction)
            combined = self._combined(result, aggregate, reduction)
            without_edges = destination if result is None else result
            # An aggregate is zero at a node that has no edge, which is often right as it is.
            is_neutral = reduction == "sum" and result is not None
            if is_neutral or (combined is aggregate and _is_zero(without_edges)):
                result = combined
            else:
                has_edges = self._degree(walk, selection, torch.bool)
                result = self._apply("where", torch.where, has_edges, combined, without_edges)
        assert result
        return result

    def _aggregate(
        self, message: Expression, walk: Walk, selection: Selection, reduction: Reduction
    ) -> Expression:
        if isinstance(message, Constant) and reduction == "sum" and message.value.isfinite().all():
            degree = self._degree(walk, selection, self._form.dtype)
            if degree.form == self._form and (message.value == 1).all():
                return degree
            return self._apply("mul", torch.mul, degree, message)
        message = self._builder.with_rows(message, self._form._replace(store_key=walk.edge_type))
        inputs = message, selection.mask
        return self._builder.shared(Aggregate(self._form, inputs, walk=walk, reduction=reduction))

    def _degree(self, walk: Walk, selection: Selection, dtype: torch.dtype) -> Expression:
        """Return each node's number of edges, in a shape that broadcasts over the node's row."""
        form = Form(self._form.store_key, (ROWS,), dtype)
        degree = self._builder.shared(Degree(form, (selection.mask,), walk=walk))
        if not self._form.row_shape:
            return degree
        shape = (ROWS, *[1] * len(self._form.row_shape))
        return self._builder.apply(
            "view", torch.reshape, [degree, shape], form._replace(shape=shape)
        )

    def _combined(
        self, old: Expression | None, new: Expression, reduction: Reduction
    ) -> Expression:
        if old is None or reduction == "last" or (reduction == "sum" and _is_zero(old)):
            return new
        if reduction == "sum":
            return self._apply("add", torch.add, old, new)
        return self._apply("maximum", torch.maximum, old, new)

    def _in_reverse_order(self, expression: Expression) -> Expression:
        """Map values so that their order is reversed. Doing that twice gives the values back."""
        # Negation would not do for unsigned integers, nor for the smallest signed one.
        name = "neg" if self._form.dtype.is_floating_point else "bitwise_not"
        return self._builder.apply(name, getattr(torch, name), [expression], expression.form)

    def _apply(self, name: str, function: Any, *inputs: Expression) -> Expression:
        return self._builder.apply(name, function, inputs, self._form)

    def _rows_first(self, expression: Expression) -> Expression:
        return self._builder.move_rows(expression, self._axis, 0)

    def _equal_rows(self, value: Any) -> Constant:
        row = torch.as_tensor(value, dtype=self._form.dtype)
        return self._builder.constant(row.expand(1, *self._form.row_shape))

    def _require_shape_of_result(self, value: Value) -> None:
        if shape_of(value, self._axis) != shape_of(self._result, self._axis):
            raise CannotLower


def _reduction_of(operation: Operation) -> str:
    arguments = operation.arguments
    adds = operation.name in ("scatter_add", "index_add", "bincount") or arguments.get("accumulate")
    reduction = arguments.get("reduce") or ("sum" if adds else "last")
    if reduction not in ("sum", "amax", "amin", "last") or arguments.get("alpha", 1) != 1:
        raise CannotLower
    return str(reduction)


def _is_zero(expression: Expression) -> bool:
    return isinstance(expression, Constant) and not expression.value.any()


def _require_rows(lowered: Rows | Uniform) -> Rows:
    if not isinstance(lowered, Rows):
        raise CannotLower
    return lowered
