"""These rewrites make a model's expressions cheaper, and change their values only by rounding.

A sum over neighbours and a linear map can be done in either order. Summing is limited by the speed
of memory, so it should be done on whichever side of the map has fewer columns.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from gnnserve.compiler.expressions import (
    ABSENT,
    ROWS,
    Aggregate,
    Apply,
    Constant,
    Expression,
    Form,
    FusedAggregate,
    Gather,
    OverEdges,
    in_order,
    with_inputs,
)

K = TypeVar("K")
_Rule: TypeAlias = Callable[[Expression], Expression]


class Keeps(Enum):
    """`Keeps` says for which nodes a plan keeps what it has computed, from one call to the next.

    A batch reaches far more nodes at each further hop. So mapping a row before it is summed pays
    only if the mapped row is kept. The input features are kept as they are, unless the plan keeps
    every node.
    """

    EVERY_NODE = auto()
    SOME_NODES = auto()
    NOTHING = auto()

    def covers(self, value: Expression) -> bool:
        """Return whether the plan may keep a value that neighbours read."""
        if self is Keeps.SOME_NODES:
            return any(isinstance(each, OverEdges) for each in in_order([value]))
        return self is Keeps.EVERY_NODE


def rewrite(outputs: Mapping[K, Expression], keeps: Keeps) -> dict[K, Expression]:
    """Return cheaper expressions for the same outputs."""
    outputs = _rewritten(outputs, _broadcast, Counter())
    outputs = _rewritten(outputs, _fuse, Counter())
    uses = Counter(each for user in in_order(outputs.values()) for each in user.inputs)
    uses.update(outputs.values())
    outputs = _rewritten(outputs, _MapFirst(uses, keeps), uses)
    return _rewritten(outputs, _SumFirst(outputs, keeps), Counter())


def _rewritten(
    outputs: Mapping[K, Expression], rule: _Rule, uses: Counter[Expression]
) -> dict[K, Expression]:
    """Apply a rule to every expression, inputs first. A new one inherits the old's `uses`."""
    new: dict[Expression, Expression] = {}
    for old in in_order(outputs.values()):
        new[old] = rule(with_inputs(old, (new[each] for each in old.inputs)))
        uses[new[old]] = uses[old]
    return {key: new[output] for key, output in outputs.items()}


def _broadcast(expression: Expression) -> Expression:
    """Drop the `expand` of a factor that torch would broadcast anyway, such as a mean's count."""
    if not _is_call(expression, "mul") and not _is_call(expression, "div"):
        return expression
    one, other = expression.inputs
    for rows, factor in ((one, other), (other, one)):
        if rows.form.is_storable and rows.form == expression.form and _is_call(factor, "expand"):
            narrow = factor.inputs[0]
            if narrow.form.is_storable and len(narrow.form.row_shape) == len(rows.form.row_shape):
                return with_inputs(expression, (rows, narrow) if rows is one else (narrow, rows))
    return expression


def _fuse(expression: Expression) -> Expression:
    """Fuse an aggregation whose message is the neighbour's row, or that row times a weight."""
    if not isinstance(expression, Aggregate) or expression.reduction == "last":
        return expression
    form = expression.form
    if not form.dtype.is_floating_point or not form.row_bytes:
        return expression
    message, mask = expression.inputs
    candidates: list[tuple[Expression, Expression]] = [(message, ABSENT)]
    if expression.reduction == "sum" and _is_call(message, "mul"):
        one, other = message.inputs
        pairs = (one, other), (other, one)
        candidates = [(rows, weight) for rows, weight in pairs if _is_weight(weight, form)]
    for rows, weight in candidates:
        is_far = isinstance(rows, Gather) and rows.end is not expression.walk.direction
        if is_far and rows.form == message.form:
            inputs = rows.inputs[0], weight, mask
            return FusedAggregate(
                form, inputs, walk=expression.walk, reduction=expression.reduction
            )
    return expression


def _is_weight(factor: Expression, rows: Form) -> bool:
    """Return whether a factor has one number for each edge, or for each edge and attention head."""
    if not factor.form.is_storable or factor.form.dtype != rows.dtype:
        return False
    for_each_head = (*rows.row_shape[:-1], 1)
    return factor.form.row_shape in ((1,) * len(rows.row_shape), for_each_head)


class _MapFirst:
    """This rule moves a linear map that narrows its rows to before the sum that it follows."""

    def __init__(self, uses: Counter[Expression], keeps: Keeps) -> None:
        self._uses = uses
        self._keeps = keeps
        self._mapped: dict[tuple[Expression, Expression], Expression] = {}

    def __call__(self, expression: Expression) -> Expression:
        if not _is_call(expression, "mm") and not _is_call(expression, "addmm"):
            return expression
        *bias, rows, weight = expression.inputs
        if not isinstance(weight, Constant) or not _is_matrix(rows):
            return expression
        width_in, width_out = weight.value.shape
        if width_out >= width_in or not self._comes_from_sum(rows):
            return expression
        mapped = self._map(rows, weight)
        return (
            Apply(mapped.form, (mapped, *bias), name="add", function=torch.add) if bias else mapped
        )

    def _comes_from_sum(self, expression: Expression) -> bool:
        """Return whether a value is linear in a sum over neighbours, and has no other use."""
        if self._uses[expression] > 1:
            return False
        if _is_linear_sum(expression):
            return self._keeps.covers(expression.inputs[0])
        return any(map(self._comes_from_sum, _terms(expression)))

    def _map(self, expression: Expression, weight: Constant) -> Expression:
        """Return an expression for `expression @ weight`, with the map as early as it pays."""
        if (expression, weight) not in self._mapped:
            if self._comes_from_sum(expression):
                terms = {term: self._map(term, weight) for term in _terms(expression)}
                self._mapped[expression, weight] = _on_other_terms(expression, terms)
            else:
                self._mapped[expression, weight] = _times(expression, weight)
        return self._mapped[expression, weight]


class _SumFirst:
    """This rule moves a linear map that widens its rows to after the sum that it precedes.

    For example, a GCN layer computes `sum(w * (x_j @ W)) + w_loop * (x @ W)`. The rule takes `W`
    out of the sum, out of the self-loop's product, and then out of the addition.
    """

    def __init__(self, outputs: Mapping[K, Expression], keeps: Keeps) -> None:
        everything = list(in_order(outputs.values()))
        gathered = {each.inputs[0] for each in everything if isinstance(each, Gather)}
        summed = {each.inputs[0] for each in everything if _is_linear_sum(each)}
        self._weights_to_move = set()
        for product in summed - gathered:
            if weight := _weight_of(product):
                width_in, width_out = weight.value.shape
                if width_in < width_out or not keeps.covers(product):
                    self._weights_to_move.add(weight)

    def __call__(self, expression: Expression) -> Expression:
        terms = _terms(expression)
        weights = {_weight_of(term) for term in terms}
        if len(weights) != 1 or not weights <= self._weights_to_move:
            return expression
        [weight] = weights
        assert weight
        return _times(_on_other_terms(expression, {term: term.inputs[0] for term in terms}), weight)


def _terms(expression: Expression) -> list[Expression]:
    """Return the inputs that a value is linear in, if a linear map can pass through it."""
    if not _is_matrix(expression):
        return []
    if _is_linear_sum(expression):
        return [expression.inputs[0]]
    alike = [each for each in expression.inputs if each.form == expression.form]
    # A map does not pass a subtraction. Large values that cancel out exactly would not once mapped.
    if _is_call(expression, "add"):
        return alike if len(alike) == 2 else []
    if len(alike) != 1 or not (_is_call(expression, "mul") or _is_call(expression, "div")):
        return []
    [rows] = alike
    [factor] = (each for each in expression.inputs if each is not rows)
    if _is_call(expression, "div") and (rows is expression.inputs[1] or _may_be_zero(factor)):
        return []
    return [rows] if _is_one_number_a_row(factor) else []


def _may_be_zero(divisor: Expression) -> bool:
    """Return False for a constant that has no zero, and for the clamped count of a mean."""
    if isinstance(divisor, Constant):
        return not torch.as_tensor(divisor.value).all()
    if _is_call(divisor, "view") or _is_call(divisor, "unsqueeze"):
        return _may_be_zero(divisor.inputs[0])
    bounds = divisor.inputs[1:] if _is_call(divisor, "clamp") else ()
    has_only_minimum = len(bounds) == 1 and isinstance(bounds[0], Constant)
    return not (has_only_minimum and (torch.as_tensor(cast(Constant, bounds[0]).value) > 0).all())


def _on_other_terms(expression: Expression, terms: Mapping[Expression, Expression]) -> Expression:
    """Return an expression with each of its terms replaced by one of another width."""
    form = next(iter(terms.values())).form._replace(store_key=expression.form.store_key)
    return replace(expression, form=form, inputs=tuple(terms.get(e, e) for e in expression.inputs))


def _times(rows: Expression, weight: Constant) -> Expression:
    form = rows.form._replace(shape=(ROWS, weight.value.size(1)))
    return Apply(form, (rows, weight), name="mm", function=torch.mm)


def _weight_of(expression: Expression) -> Constant | None:
    """Return W if an expression is `rows @ W`."""
    if not _is_call(expression, "mm"):
        return None
    rows, weight = expression.inputs
    return weight if _is_matrix(rows) and isinstance(weight, Constant) else None


def _is_call(expression: Expression, name: str) -> bool:
    return isinstance(expression, Apply) and expression.name == name and not expression.options


def _is_matrix(expression: Expression) -> bool:
    """Return whether an expression gives each node a vector of floats."""
    form = expression.form
    is_of_nodes = isinstance(form.store_key, str) and form.is_storable
    return is_of_nodes and len(form.row_shape) == 1 and form.dtype.is_floating_point


def _is_linear_sum(expression: Expression) -> bool:
    is_sum = isinstance(expression, FusedAggregate) and expression.reduction == "sum"
    return is_sum and _is_matrix(expression)


def _is_one_number_a_row(factor: Expression) -> bool:
    if isinstance(factor, Constant):
        return not isinstance(factor.value, Tensor) or math.prod(factor.value.shape) == 1
    return factor.form.shape == (ROWS, 1)
