"""This module finds the attributes that a model's program uses as indices or as categories.

Changes to such attributes must be checked before they are stored. A stored index that is out of
range would keep failing every answer near its node, and on a GPU it would end the process. A
category that the graph has never had, such as a new `edge_type`, may lead into model code that was
not tested at start-up.

We cannot find the valid values by trying bad ones, because some of torch's kernels do not check
their indices, and could crash.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from gnnserve.analysis.proof.program import Operation, Program, Value
from gnnserve.graph.store import GRAPH, StoreKey

# An argument with one of these names is an index, as in `x.index_select(0, index)`.
_INDEX_ARGUMENTS = {"index", "indices", "repeats"}
# These operators take an index as their first argument.
_INDEX_FIRST_PREFIXES = ("bincount", "_convert_indices")
# These operators cast, copy or rearrange values without computing new ones.
_KEEP_VALUES = {"_to_copy", "clone", "index", "index_select", "masked_select"}
# These operators have a bounded result, whatever their input is. For example, `x % 10` is below 10,
# so `x` needs no limit if only that result is used as an index.
_BOUNDED_PREFIXES = (
    "remainder",
    "fmod",
    "arg",
    "bucketize",
    "searchsorted",
    "nonzero",
    "embedding",
)
# These operators read only the shape or the dtype of their operand.
_SHAPE_ONLY_PREFIXES = ("new_", "zeros_like", "ones_like", "full_like", "empty_like")
# A float attribute may pass through these operators on its way to becoming an index, as in
# `(x / 10).floor().long()`.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "floor_divide", "neg", "abs", "sqrt"}
_ARITHMETIC |= {"round", "floor", "ceil", "trunc", "log", "log2", "log10", "log1p"}
_ARITHMETIC |= {"clamp", "clamp_min", "clamp_max"}
# These operators can count a node's edges.
_COUNTING = {"scatter_add", "index_add", "bincount"}
# This name stands for a node's degree, which is followed through a program as if it were an
# attribute.
_DEGREE = ("", "")


class AttributeUse(NamedTuple):
    """An `AttributeUse` records that the model uses an attribute as an index or as a category.

    Attributes:
        attribute: This is the attribute's node type, edge type or `GRAPH`, and its name.
        columns: These positions within a flattened row of the attribute are used.
        is_unchanged: This is True if the index is the attribute's own value, and not computed from
            it.
        table_rows: If the attribute's own value is looked up in a table of fixed size, such as an
            embedding, this is that size.
        compared_with: If the attribute is used as a category, the model compares it with this
            value. For example, it is 2 for `edge_type == 2`.
    """

    attribute: tuple[StoreKey, str]
    columns: frozenset[int]
    is_unchanged: bool = True
    table_rows: int | None = None
    compared_with: int | None = None


def find_indices(program: Program) -> set[AttributeUse]:
    """Return each use of an attribute as an index or as a category."""
    return {use for use in _OriginTracker(program).find_uses() if use.attribute != _DEGREE}


def uses_degree_as_index(program: Program) -> bool:
    """Return whether a model looks a node's degree up in a table, without clamping it first."""
    return any(use.attribute == _DEGREE for use in _OriginTracker(program).find_uses())


class _OriginTracker:
    """A `_OriginTracker` follows the graph's attributes through the operations of a program.

    A tensor's *origins* are the attribute columns that it views, or that it was computed from.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        # A graph-level value counts as an attribute that has a single row.
        attributes = program.attributes | {
            (GRAPH, name): replace(value, shape=(1, *value.shape))
            for name, value in program.graph_values.items()
        }
        self._attributes = {
            value.storage: (name, value)
            for name, value in attributes.items()
            if math.prod(value.shape)
        }
        self._derived: dict[int, set[AttributeUse]] = {}  # The key is a tensor's storage.

    def find_uses(self) -> set[AttributeUse]:
        uses = set()
        for operation in self._program.operations:
            carried: set[AttributeUse] = set()
            for name, value in operation.operands():
                origins = self._origins(value)
                if _is_index(operation, name, value):
                    size = _table_size(operation, value)
                    uses |= {
                        it._replace(table_rows=size if it.is_unchanged else None) for it in origins
                    }
                elif (category := _category_tested(operation, value)) is not None:
                    uses |= {
                        it._replace(compared_with=category) for it in origins if it.is_unchanged
                    }
                elif _carries(operation, value):
                    carried |= {_after(operation, origin) for origin in origins}
            if operation.name.startswith("clamp") and operation.arguments.get("max") is not None:
                # A degree is never negative, so an upper bound is all that it needs.
                carried = {origin for origin in carried if origin.attribute != _DEGREE}
            if operation.name in _COUNTING:
                carried.add(AttributeUse(_DEGREE, frozenset(), is_unchanged=False))
            self._record_derived(operation, carried)
        return uses

    def _record_derived(self, operation: Operation, origins: set[AttributeUse]) -> None:
        for result in operation.results:
            is_view = result.storage in self._derived and result not in operation.written
            if origins and not is_view and not result.is_mask:
                self._derived[result.storage] = origins

    def _origins(self, value: Value) -> set[AttributeUse]:
        if value.storage in self._attributes:
            name, attribute = self._attributes[value.storage]
            return {AttributeUse(name, _columns_viewed(value, attribute))}
        return self._derived.get(value.storage, set())


def _is_index(operation: Operation, name: str, value: Value) -> bool:
    is_first_index = name == "self" and operation.name.startswith(_INDEX_FIRST_PREFIXES)
    return value.is_integer and (name in _INDEX_ARGUMENTS or is_first_index)


def _table_size(operation: Operation, index: Value) -> int | None:
    """Return the size of the table that `index` looks into, if it is the same on every graph."""
    arguments = operation.arguments
    table: Value | None = arguments.get("weight") or arguments.get("self")
    if operation.name == "embedding":
        return table.shape[0] if table else None
    if not table or not (table.external is not None or operation.function == "one_hot"):
        return None
    if operation.name == "index":
        axis: int | None = arguments["indices"].index(index)
    else:
        axis = arguments.get("dim")
    return None if axis is None else table.shape[axis]


def _category_tested(operation: Operation, value: Value) -> int | None:
    """Return the integer that a test such as `edge_type == 2` compares with, or else None."""
    other = operation.arguments.get("other")
    is_test = operation.name in ("eq", "ne") and not value.is_float and type(other) is int
    return other if is_test else None


def _carries(operation: Operation, value: Value) -> bool:
    """Return whether an out-of-range input can give this operation an out-of-range result.

    For example, `x + 1` can, and `x.clamp(0, 9)` cannot.
    """
    arguments = operation.arguments
    if operation.name.startswith(_SHAPE_ONLY_PREFIXES) or (value.is_mask and operation.masks):
        return False
    if operation.name == "clamp" and None not in (arguments["min"], arguments["max"]):
        return False
    if value.is_float:
        return operation.name in _KEEP_VALUES | _ARITHMETIC
    return not operation.name.startswith(_BOUNDED_PREFIXES)


def _after(operation: Operation, origin: AttributeUse) -> AttributeUse:
    """Return the origin that an operation's result inherits from one of its operands."""
    keeps_value = operation.name in _KEEP_VALUES and len(origin.columns) == 1
    return origin._replace(is_unchanged=origin.is_unchanged and keeps_value)


def _columns_viewed(view: Value, attribute: Value) -> frozenset[int]:
    """Return which columns of `attribute` the tensor `view` covers.

    For example, the view `x[:, 2:4]` covers columns 2 and 3. If a row has several dimensions, its
    columns are numbered as if it were flattened.
    """
    num_rows, *row_shape = attribute.shape
    width = math.prod(row_shape)
    is_whole = math.prod(view.shape) == num_rows * width and all(view.strides)
    if is_whole or view.dtype != attribute.dtype:  # For example, `deepcopy` views the bytes.
        return frozenset(range(width))
    # We build a tensor of the attribute's size in which each element holds its column's number.
    # Taking the same view of that tensor then shows which columns the view covers.
    columns = torch.arange(width).repeat(num_rows)
    viewed = columns.as_strided(view.shape, view.strides, view.offset - attribute.offset)
    return frozenset(np.unique(viewed.numpy()).tolist())
