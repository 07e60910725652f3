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
    Plain,
    Rows,
    Run,
    Scope,
    combined,
    combined_runs,
    rows_of,
)
from gnnserve.analysis.proof.program import OPEN_END, OPEN_START, Operation, Value


def fill(operation: Operation, scope: Scope) -> Kind:
    """Handle `zeros` and the like. If an axis is as long as the graph, the result is a filler."""
    [result] = operation.results
    if not result.graph_axes:
        return Plain.CONSTANT
    axis = min(result.graph_axes)
    return Rows(axis, (Run(result.shape[axis]),))


def fill_like(operation: Operation, scope: Scope) -> Kind:
    """Handle `zeros_like` and the like, which read only the shape of their operand."""
    template = scope[operation.arguments["self"]]
    if isinstance(template, Rows):
        return template.with_runs([Run(template.size)])
    return fill(operation, scope)


def arange(operation: Operation, scope: Scope) -> Kind:
    [result] = operation.results
    if not operation.varying:
        return Plain.CONSTANT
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
    return Rows(0, (Run(length, store_key, ends=(End.ITSELF,)),))


def identity(operation: Operation, scope: Scope) -> Kind:
    return scope[operation.arguments["self"]]


def cast(operation: Operation, scope: Scope) -> Kind:
    kind = identity(operation, scope)
    if isinstance(kind, Rows) and not operation.results[0].is_integer:
        return rowwise.compute(operation, scope)
    return kind


def permute(operation: Operation, scope: Scope) -> Kind:
    """Handle `permute`, `transpose` and `t`."""
    arguments = operation.arguments
    rank = arguments["self"].rank
    rows = rows_of(identity(operation, scope))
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
    if kind is Plain.SIZE:
        return kind
    rows = rows_of(kind)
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
                candidates.append(Rows(axis, rows.runs, merged))
    if not candidates:
        raise NotLocal(USES_POSITION)
    # Several axes fit only if a mask has left a single row.
    found = min(candidates, key=lambda each: (each.axis not in result.graph_axes, each.merged))
    return _unfold_ends(found) if found.is_index and found.merged != (1, 1) else found


def _unfold_ends(rows: Rows) -> Rows:
    """Handle `edge_index.flatten()`, which lists all sources and then all targets."""
    num_ends, merged_after = rows.merged
    if merged_after > 1 or any(len(run.ends) not in (1, num_ends) for run in rows.runs):
        raise NoRule
    runs = [run for end in range(num_ends) for run in pick_ends(rows, [end]).runs]
    return Rows(rows.axis, tuple(runs))


def expand(operation: Operation, scope: Scope) -> Kind:
    """Handle `expand` and `repeat`."""
    source = operation.arguments["self"]
    [result] = operation.results
    new_axes = result.rank - source.rank
    kind = identity(operation, scope)
    if kind is Plain.CONSTANT:
        old_shape = (1,) * new_axes + source.shape
        if any(old_shape[axis] != 1 for axis in result.graph_axes):
            raise NotLocal(USES_POSITION)
        return fill(operation, scope)

    rows = rows_of(kind)
    rows = rows.along(rows.axis + new_axes)
    repeats = operation.arguments.get("repeats")
    if not repeats:
        return rows
    if math.prod(repeats) > repeats[rows.axis] and any(len(run.ends) > 1 for run in rows.runs):
        raise NoRule
    if repeats[rows.axis] == 1:
        return rows
    return rows.with_runs(rows.unmerged_runs() * repeats[rows.axis])


def select(operation: Operation, scope: Scope) -> list[Kind]:
    """Handle `x[3]` and `unbind`, which drop an axis."""
    rows = rows_of(identity(operation, scope))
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
    rows = rows_of(identity(operation, scope))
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
    return _whole_runs(rows, positions.start, positions.stop)


def split(operation: Operation, scope: Scope) -> list[Kind]:
    rows = rows_of(identity(operation, scope))
    axis = operation.arguments["dim"] % operation.arguments["self"].rank
    stops = list(accumulate(result.shape[axis] for result in operation.results))
    ranges = list(zip([0, *stops[:-1]], stops, strict=True))
    if axis != rows.axis:
        return [pick_ends(rows, range(start, stop)) for start, stop in ranges]
    if not operation.varying:
        raise NoRule  # The model works on chunks of a fixed size, and the graph fits in one.
    return [_whole_runs(rows, start, stop) for start, stop in ranges]


def _whole_runs(rows: Rows, start: int, stop: int) -> Rows:
    """Return the runs from row `start` up to row `stop`, which must not cut through a run."""
    if start == 0 and stop == rows.size * math.prod(rows.merged):
        return rows
    runs = rows.unmerged_runs()
    bounds = [0, *accumulate(run.size for run in runs)]
    if start not in bounds or stop not in bounds or len(set(bounds)) < len(bounds):
        raise NoRule
    return rows.with_runs(runs[bounds.index(start) : bounds.index(stop)])


def flip(operation: Operation, scope: Scope) -> Kind:
    rows = rows_of(identity(operation, scope))
    source = operation.arguments["self"]
    flipped = [axis % source.rank for axis in operation.arguments["dims"]]
    if rows.is_index and source.rank == 2 and flipped == [1 - rows.axis]:
        return pick_ends(rows, range(source.shape[1 - rows.axis])[::-1])
    return rowwise.compute(operation, scope)


def pick_ends(rows: Rows, positions: Sequence[int]) -> Rows:
    """Return what is left of `rows` when `positions` are taken along an axis that is not the rows'.

    This changes only an index with several ends. For example, [0] leaves the sources of
    `edge_index`.
    """
    if all(len(run.ends) <= 1 for run in rows.runs):
        return rows
    return rows.with_runs(
        _with_ends(run, [run.ends[position % len(run.ends)] for position in positions])
        for run in rows.runs
    )


def _with_ends(run: Run, ends: Sequence[End]) -> Run:
    return replace(run, ends=tuple(ends[:1] if len(set(ends)) == 1 else ends))


def concatenate(operation: Operation, scope: Scope) -> Kind:
    """Handle `cat` and `stack`."""
    [result] = operation.results
    axis = operation.arguments["dim"] % result.rank
    is_stack = operation.name == "stack"
    pieces: list[tuple[Value, Kind]] = []
    for value in operation.arguments["tensors"]:
        kind = scope[value]
        if is_stack and isinstance(kind, Rows) and kind.axis >= axis:
            kind = kind.along(kind.axis + 1)
        if is_stack or value.rank == result.rank:  # `cat` ignores a piece of shape [0].
            pieces.append((value, kind))

    if any(isinstance(kind, Rows) and kind.axis == axis for _, kind in pieces):
        return _end_to_end(pieces, axis)
    if not any(isinstance(kind, Rows) and kind.is_index for _, kind in pieces):
        return combined(kind for _, kind in pieces)
    widths = [1 if is_stack else value.shape[axis] for value, _ in pieces]
    if result.rank != 2 or not result.is_integer:
        raise NoRule
    return _indices_side_by_side([rows_of(kind) for _, kind in pieces], widths)


def _end_to_end(pieces: list[tuple[Value, Kind]], axis: int) -> Rows:
    """Join pieces along their row axis, as when self-loops are added to the edges."""
    runs: list[Run] = []
    for value, kind in pieces:
        if kind is Plain.CONSTANT and not value.shape[axis]:
            runs.append(Run(0))
        elif rows_of(kind).axis == axis:
            runs += rows_of(kind).unmerged_runs()
        else:
            raise NoRule
    if len({bool(run.ends) for run in runs}) > 1:
        raise NoRule
    return Rows(axis, tuple(runs))


def _indices_side_by_side(pieces: list[Rows], widths: list[int]) -> Rows:
    """Join indices across their rows, as `torch.stack([row, col])` does."""
    if not all(piece.is_index for piece in pieces):
        raise NoRule
    runs = []
    for position, run in enumerate(combined_runs([piece.unmerged_runs() for piece in pieces])):
        ends: list[End] = []
        for piece, width in zip(pieces, widths, strict=True):
            own_ends = piece.runs[position].ends
            ends += own_ends * width if len(own_ends) == 1 else own_ends
        runs.append(_with_ends(run, ends))
    return pieces[0].with_runs(runs)
