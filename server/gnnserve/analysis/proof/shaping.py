"""These rules cover the operations that make tensors, or move their elements without computing.

Such an operation keeps an index an index. For example, `edge_index.flip(0)[0]` still holds the
target of each edge.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from gnnserve.analysis.proof import rowwise
from gnnserve.analysis.proof.kinds import (
    USES_POSITION,
    End,
    Kind,
    NoRule,
    NotLocal,
    Rowless,
    RowTensor,
    Scope,
    Segment,
    combined,
    combined_segments,
    require_rows,
)
from gnnserve.analysis.proof.program import OPEN_END, OPEN_START, Operation, Value


def fill(operation: Operation, scope: Scope) -> Kind:
    """Handle `zeros` and the like. If an axis is as long as the graph, the result is a filler."""
    [result] = operation.results
    # An axis of length 0 may come from a mask that has picked nothing on either graph.
    axes = result.graph_axes or [axis for axis, length in enumerate(result.shape) if not length]
    if not axes:
        return Rowless.CONSTANT
    axis = min(axes)
    return RowTensor(axis, (Segment(result.shape[axis]),))


def fill_like(operation: Operation, scope: Scope) -> Kind:
    """Handle `zeros_like` and the like, which read only the shape of their operand."""
    template = scope[operation.arguments["self"]]
    if isinstance(template, RowTensor):
        return template.with_segments([Segment(template.size)])
    return fill(operation, scope)


def arange(operation: Operation, scope: Scope) -> Kind:
    [result] = operation.results
    if not operation.varying:
        return Rowless.CONSTANT
    if result.is_float:
        raise NotLocal(USES_POSITION)
    [length] = result.shape
    store_key = scope.store_of_size(length)
    if store_key is None and scope.is_size_from_index(length):
        raise NotLocal("leaves out the nodes after the last one that has an edge")
    if (
        store_key is None
        or operation.arguments.get("start")
        or operation.arguments["end"] != length
    ):
        raise NoRule
    return RowTensor(0, (Segment(length, store_key, ends=(End.ITSELF,)),))


def identity(operation: Operation, scope: Scope) -> Kind:
    return scope[operation.arguments["self"]]


def cast(operation: Operation, scope: Scope) -> Kind:
    kind = identity(operation, scope)
    if isinstance(kind, RowTensor) and not operation.results[0].is_integer:
        return rowwise.compute(operation, scope)
    return kind


def permute(operation: Operation, scope: Scope) -> Kind:
    """Handle `permute`, `transpose` and `t`."""
    arguments = operation.arguments
    rank = arguments["self"].rank
    rows = require_rows(identity(operation, scope))
    if "dims" in arguments:
        order = [axis % rank for axis in arguments["dims"]]
    else:
        order = list(range(rank))
        one = arguments.get("dim0", 0)
        other = arguments.get("dim1", -1)
        order[one], order[other] = order[other], order[one]
    return rows.along(order.index(rows.axis))


def reshape(operation: Operation, scope: Scope) -> Kind:
    """Handle `view`, `squeeze` and the like, by finding the axis in which the rows end up."""
    kind = identity(operation, scope)
    if kind is Rowless.SIZE:
        return kind
    rows = require_rows(kind)
    old_shape = operation.arguments["self"].shape
    [result] = operation.results
    merged_before, merged_after = rows.merged
    before = math.prod(old_shape[: rows.axis]) * merged_before
    after = math.prod(old_shape[rows.axis + 1 :]) * merged_after

    candidates = []
    for axis, length in enumerate(result.shape):
        outside = math.prod(result.shape[:axis]), math.prod(result.shape[axis + 1 :])
        if all(outside) and before % outside[0] == 0 and after % outside[1] == 0:
            merged = before // outside[0], after // outside[1]
            if length == rows.size * math.prod(merged):
                candidates.append(RowTensor(axis, rows.segments, merged))
    if not candidates:
        raise NotLocal(USES_POSITION)
    # Several axes fit only if a mask has left a single row.
    found = min(candidates, key=lambda each: (each.axis not in result.graph_axes, each.merged))
    return _unfold_ends(found) if found.is_index and found.merged != (1, 1) else found


def _unfold_ends(rows: RowTensor) -> RowTensor:
    """Handle `edge_index.flatten()`, which lists all sources and then all targets."""
    num_ends, merged_after = rows.merged
    if merged_after > 1 or any(len(segment.ends) not in (1, num_ends) for segment in rows.segments):
        raise NoRule
    segments = [segment for end in range(num_ends) for segment in pick_ends(rows, [end]).segments]
    return RowTensor(rows.axis, tuple(segments))


def expand(operation: Operation, scope: Scope) -> Kind:
    """Handle `expand` and `repeat`."""
    source = operation.arguments["self"]
    [result] = operation.results
    new_axes = result.rank - source.rank
    kind = identity(operation, scope)
    if kind is Rowless.CONSTANT:
        old_shape = (1,) * new_axes + source.shape
        if any(old_shape[axis] != 1 for axis in result.graph_axes):
            raise NotLocal(USES_POSITION)
        return fill(operation, scope)

    rows = require_rows(kind)
    rows = rows.along(rows.axis + new_axes)
    repeats = operation.arguments.get("repeats")
    if not repeats:
        return rows
    if math.prod(repeats) > repeats[rows.axis] and any(
        len(segment.ends) > 1 for segment in rows.segments
    ):
        raise NoRule
    if repeats[rows.axis] == 1:
        return rows
    return rows.with_segments(rows.unmerged_segments() * repeats[rows.axis])


def select(operation: Operation, scope: Scope) -> list[Kind]:
    """Handle `x[3]` and `unbind`, which drop an axis."""
    rows = require_rows(identity(operation, scope))
    axis = operation.arguments["dim"] % operation.arguments["self"].rank
    if axis == rows.axis:
        raise NotLocal(USES_POSITION)
    if operation.varying:
        raise NoRule
    moved = rows.along(rows.axis - 1 if axis < rows.axis else rows.axis)
    if "index" in operation.arguments:
        return [pick_ends(moved, [operation.arguments["index"]])]
    return [pick_ends(moved, [position]) for position in range(len(operation.results))]


def take_slice(operation: Operation, scope: Scope) -> Kind:
    arguments = operation.arguments
    rows = require_rows(identity(operation, scope))
    axis = arguments["dim"] % arguments["self"].rank
    bounds = slice(arguments["start"], arguments["end"], arguments["step"])
    positions = range(arguments["self"].shape[axis])[bounds]
    if axis != rows.axis:
        if operation.varying:
            raise NoRule
        return pick_ends(rows, positions)

    # A fixed bound, as in `x[:1000]`, takes every row of a small graph but not of a large one.
    has_fixed_start = bounds.start not in (None, 0, OPEN_START) and "start" not in operation.varying
    is_open_ended = bounds.stop is None or bounds.stop >= OPEN_END
    has_fixed_end = not is_open_ended and "end" not in operation.varying
    if has_fixed_start or has_fixed_end or bounds.step != 1:
        raise NotLocal(USES_POSITION)
    return _whole_segments(rows, positions.start, positions.stop)


def split(operation: Operation, scope: Scope) -> list[Kind]:
    rows = require_rows(identity(operation, scope))
    axis = operation.arguments["dim"] % operation.arguments["self"].rank
    stops = list(accumulate(result.shape[axis] for result in operation.results))
    ranges = list(zip([0, *stops[:-1]], stops, strict=True))
    if axis != rows.axis:
        return [pick_ends(rows, range(start, stop)) for start, stop in ranges]
    if not operation.varying:
        raise NoRule  # The model works on chunks of a fixed size, and the graph fits in one.
    return [_whole_segments(rows, start, stop) for start, stop in ranges]


def _whole_segments(rows: RowTensor, start: int, stop: int) -> RowTensor:
    """Return the segments from row `start` up to row `stop`. Neither may lie within one."""
    if start == 0 and stop == rows.size * math.prod(rows.merged):
        return rows
    segments = rows.unmerged_segments()
    bounds = [0, *accumulate(segment.size for segment in segments)]
    if start not in bounds or stop not in bounds or len(set(bounds)) < len(bounds):
        raise NoRule
    return rows.with_segments(segments[bounds.index(start) : bounds.index(stop)])


def flip(operation: Operation, scope: Scope) -> Kind:
    rows = require_rows(identity(operation, scope))
    source = operation.arguments["self"]
    flipped = [axis % source.rank for axis in operation.arguments["dims"]]
    if rows.is_index and source.rank == 2 and flipped == [1 - rows.axis]:
        return pick_ends(rows, range(source.shape[1 - rows.axis])[::-1])
    return rowwise.compute(operation, scope)


def pick_ends(rows: RowTensor, positions: Sequence[int]) -> RowTensor:
    """Return what is left of `rows` when `positions` are taken along an axis that is not the rows'.

    This changes only an index with several ends. For example, [0] leaves the sources of
    `edge_index`.
    """
    if all(len(segment.ends) <= 1 for segment in rows.segments):
        return rows
    return rows.with_segments(
        _with_ends(segment, [segment.ends[position % len(segment.ends)] for position in positions])
        for segment in rows.segments
    )


def _with_ends(segment: Segment, ends: Sequence[End]) -> Segment:
    return replace(segment, ends=tuple(ends[:1] if len(set(ends)) == 1 else ends))


def concatenate(operation: Operation, scope: Scope) -> Kind:
    """Handle `cat` and `stack`."""
    [result] = operation.results
    axis = operation.arguments["dim"] % result.rank
    is_stack = operation.name == "stack"
    pieces: list[tuple[Value, Kind]] = []
    for value in operation.arguments["tensors"]:
        kind = scope[value]
        if is_stack and isinstance(kind, RowTensor) and kind.axis >= axis:
            kind = kind.along(kind.axis + 1)
        if is_stack or value.rank == result.rank:  # `cat` ignores a piece of shape [0].
            pieces.append((value, kind))

    if any(isinstance(kind, RowTensor) and kind.axis == axis for _, kind in pieces):
        return _end_to_end(pieces, axis)
    if not any(isinstance(kind, RowTensor) and kind.is_index for _, kind in pieces):
        return combined(kind for _, kind in pieces)
    widths = [1 if is_stack else value.shape[axis] for value, _ in pieces]
    if result.rank != 2 or not result.is_integer:
        raise NoRule
    return _indices_side_by_side([require_rows(kind) for _, kind in pieces], widths)


def _end_to_end(pieces: list[tuple[Value, Kind]], axis: int) -> RowTensor:
    """Join pieces along their row axis, as when self-loops are added to the edges."""
    segments: list[Segment] = []
    for value, kind in pieces:
        if kind is Rowless.CONSTANT and not value.shape[axis]:
            segments.append(Segment(0))
        elif require_rows(kind).axis == axis:
            segments += require_rows(kind).unmerged_segments()
        else:
            raise NoRule
    if len({bool(segment.ends) for segment in segments}) > 1:
        raise NoRule
    return RowTensor(axis, tuple(segments))


def _indices_side_by_side(pieces: list[RowTensor], widths: list[int]) -> RowTensor:
    """Join indices across their rows, as `torch.stack([row, col])` does."""
    if not all(piece.is_index for piece in pieces):
        raise NoRule
    segments = []
    for position, segment in enumerate(
        combined_segments([piece.unmerged_segments() for piece in pieces])
    ):
        ends: list[End] = []
        for piece, width in zip(pieces, widths, strict=True):
            own_ends = piece.segments[position].ends
            ends += own_ends * width if len(own_ends) == 1 else own_ends
        segments.append(_with_ends(segment, ends))
    return pieces[0].with_segments(segments)
