"""These rules cover gathers and scatters, which are the only way for rows to meet.

A gather along an end of each edge, such as `x[edge_index[0]]`, brings nodes' values to their edges.
A scatter along an end brings edges' values back to nodes. A value that arrives at the other end
than it came from has made a hop. It does not matter whether a `MessagePassing` layer does this, or
the user's own code.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gnnserve.analysis.proof import masking, rowwise, shaping
from gnnserve.analysis.proof.kinds import (
    MIXES_ROWS,
    USES_POSITION,
    Adjacency,
    End,
    Kind,
    NoRule,
    NotLocal,
    Rowless,
    RowTensor,
    Scope,
    Segment,
    combined,
    require_rows,
)
from gnnserve.analysis.proof.program import Operation, Value
from gnnserve.graph.store import Direction


def gathered(table: RowTensor, index: Kind) -> RowTensor:
    """Return the kind of `table[index]`, where the index lies along the table's row axis."""
    if not isinstance(index, RowTensor):
        raise NotLocal(USES_POSITION)
    if table.is_filler:
        return index.as_data()
    if not index.is_index:
        raise NotLocal(MIXES_ROWS)
    table_segment = _only_segment(table)
    segments = []
    for segment in index.segments:
        result = segment.as_data()
        for end in segment.ends:
            if segment.store_at(end) != table_segment.store_key:
                raise NotLocal(MIXES_ROWS)
            if end is End.ITSELF:
                result = replace(result.also_reading(table_segment), ends=table_segment.ends)
            elif table_segment.ends:
                raise NoRule
            elif end is End.SOURCE:
                result = replace(result, source=result.source | table_segment.own)
            else:
                result = replace(result, target=result.target | table_segment.own)
        segments.append(result)
    return index.with_segments(segments)


def scattered(destination: Kind, axis: int, index: Kind, values: Kind) -> Kind:
    """Return a tensor's kind after `values` have been sent to the rows that `index` names.

    `index` holds positions on the destination's `axis`. `values` has a row for each of them.
    """
    if not isinstance(index, RowTensor):
        raise NotLocal(USES_POSITION)
    if not index.is_index:
        raise NotLocal(MIXES_ROWS)
    messages = require_rows(combined([index.as_data().along(axis), values]))
    before = require_rows(destination)
    if before.axis != axis or before.is_index:
        raise NoRule

    result = _only_segment(before).as_data()
    for message, pointer in zip(messages.unmerged_segments(), index.segments, strict=True):
        for end in pointer.ends:
            if result.store_key not in (None, pointer.store_at(end)):
                raise NotLocal(MIXES_ROWS)
            result = replace(
                result.also_reading(_arrived(message, end)), store_key=pointer.store_at(end)
            )
    return before.with_segments([result])


def _arrived(message: Segment, end: End) -> Segment:
    """Return what a message depends on, as seen from the end that it is sent to."""
    if end is End.ITSELF:
        return message
    if end is End.TARGET:
        arrived = message.target | message.source.seen_across(Direction.IN)
    else:
        arrived = message.source | message.target.seen_across(Direction.OUT)
    return Segment(0, own=message.own | arrived)


def _only_segment(rows: RowTensor) -> Segment:
    """Return a tensor's one segment. Raise NoRule unless it has all of a type's rows."""
    first, *others = rows.unmerged_segments()
    if others or first.selected is not None:
        raise NoRule
    return first


def _indices_by_axis(operation: Operation) -> dict[int, Value]:
    indices = operation.arguments["indices"]
    return {axis: index for axis, index in enumerate(indices) if index is not None}


def _are_adjacent(axes: Collection[int]) -> bool:
    """Return whether the indexed axes are neighbours. If not, torch reorders the result."""
    return max(axes) - min(axes) < len(axes)


def index(operation: Operation, scope: Scope) -> Kind:
    """Handle `x[index]`, `x[:, mask]` and `x[rows, columns]`."""
    return _look_up(operation.arguments["self"], _indices_by_axis(operation), operation, scope)


def index_select(operation: Operation, scope: Scope) -> Kind:
    table = operation.arguments["self"]
    axis = operation.arguments["dim"] % table.rank
    return _look_up(table, {axis: operation.arguments["index"]}, operation, scope)


def embedding(operation: Operation, scope: Scope) -> Kind:
    arguments = operation.arguments
    return _look_up(arguments["weight"], {0: arguments["indices"]}, operation, scope)


def _look_up(table: Value, indices: dict[int, Value], operation: Operation, scope: Scope) -> Kind:
    """Return the kind of a table that has been indexed along some of its axes."""
    kind = scope[table]
    first_axis = min(indices)
    first_index = indices[first_axis]
    if not _are_adjacent(indices):
        raise NoRule
    if any(value.is_mask and scope[value] is not Rowless.CONSTANT for value in indices.values()):
        if len(indices) > 1 or require_rows(kind).axis != first_axis:
            raise NoRule
        return masking.pick(require_rows(kind), first_index, operation, scope)

    # The indices are broadcast together, and their axes take the place of those that they index.
    rank = max(value.rank for value in indices.values())
    placed = {
        axis: _shifted(scope[value], first_axis + rank - value.rank)
        for axis, value in indices.items()
    }
    if isinstance(kind, RowTensor) and kind.axis in placed:
        kind = gathered(kind, placed.pop(kind.axis))
        return _combined_with_lookups(kind, list(placed.values())) if placed else kind
    if isinstance(kind, RowTensor) and kind.axis > first_axis:
        kind = _shifted(kind, operation.results[0].rank - table.rank)
    if isinstance(kind, RowTensor) and kind.is_index and first_index.contents is not None:
        if first_index.rank != 1 or first_index.is_mask:
            raise NoRule
        return shaping.pick_ends(kind, first_index.contents.tolist())
    return _combined_with_lookups(kind, list(placed.values()))


def _combined_with_lookups(table: Kind, indices: Sequence[Kind]) -> Kind:
    """Return the kind of a look-up along axes that are not the row axis, such as an embedding."""
    if any(isinstance(each, RowTensor) and each.is_index for each in indices):
        raise NotLocal(USES_POSITION)
    return combined([table, *indices])


def _shifted(kind: Kind, num_axes: int) -> Kind:
    return kind.along(kind.axis + num_axes) if isinstance(kind, RowTensor) else kind


def gather(operation: Operation, scope: Scope) -> Kind:
    arguments = operation.arguments
    table = scope[arguments["self"]]
    index = scope[arguments["index"]]
    if isinstance(table, RowTensor) and table.axis == arguments["dim"] % arguments["self"].rank:
        if table.is_index:
            raise NoRule
        return gathered(table, index)
    return _combined_with_lookups(table, [index])


def scatter(operation: Operation, scope: Scope) -> Kind:
    """Handle `scatter_add`, `index_add` and their relatives."""
    arguments = operation.arguments
    axis = arguments["dim"] % arguments["self"].rank
    destination = scope[arguments["self"]]
    index = scope[arguments["index"]]
    if operation.name.startswith("index"):
        index = _shifted(index, axis)  # Such an index has one axis, whatever the destination has.
    sent = arguments.get("src") or arguments.get("source") or arguments.get("value")
    values = scope[sent] if isinstance(sent, Value) else Rowless.CONSTANT
    if any(
        isinstance(kind, RowTensor) and kind.axis == axis for kind in (destination, index, values)
    ):
        return scattered(destination, axis, index, values)
    # The values move only within each row, as they do in a one-hot encoding.
    return _combined_with_lookups(combined([destination, values]), [index])


def index_put(operation: Operation, scope: Scope) -> Kind:
    """Handle `x[index] = values` and `x[mask] = values`."""
    arguments = operation.arguments
    target = arguments["self"]
    destination = scope[target]
    indices = _indices_by_axis(operation)
    axis = min(indices)
    first_index = indices[axis]
    if first_index.is_mask and first_index.rank == target.rank and not arguments["values"].rank:
        return combined([destination, scope[first_index], scope[arguments["values"]]])
    if any(value.rank != 1 for value in indices.values()) or not _are_adjacent(indices):
        raise NoRule

    # The values are broadcast to the shape that `x[index]` would have.
    indexed_rank = target.rank - len(indices) + 1
    values = _shifted(scope[arguments["values"]], indexed_rank - arguments["values"].rank)
    index, *within_rows = (_shifted(scope[value], axis) for value in indices.values())
    if isinstance(destination, RowTensor) and destination.axis != axis:
        if index is not Rowless.CONSTANT or within_rows:
            raise NoRule
        return combined([destination, values])
    if any(value.is_mask for value in indices.values()):
        if within_rows:
            raise NoRule
        return masking.assign(require_rows(destination), first_index, values, operation, scope)
    return scattered(destination, axis, index, combined([values, *within_rows]))


def bincount(operation: Operation, scope: Scope) -> Kind:
    weights = operation.arguments["weights"]
    [length] = operation.results[0].shape
    index = scope[operation.arguments["self"]]
    return scattered(
        RowTensor(0, (Segment(length),)), 0, index, scope[weights] if weights else Rowless.CONSTANT
    )


def sparse_matrix(operation: Operation, scope: Scope) -> Kind:
    """Handle `torch.sparse_coo_tensor(edge_index, values)`."""
    indices = require_rows(scope[operation.arguments["indices"]])
    values = scope[operation.arguments["values"]]
    if not indices.is_index or indices.axis != 1 or operation.results[0].rank != 2:
        raise NoRule
    segments = require_rows(combined([indices.as_data().along(0), values])).segments
    return Adjacency(
        tuple(
            replace(segment, ends=(pointer.ends[0], pointer.ends[-1]))
            for segment, pointer in zip(segments, indices.segments, strict=True)
        )
    )


def transpose(operation: Operation, scope: Scope) -> Kind:
    """Handle `t` and `transpose`, of a sparse matrix or of a dense tensor."""
    matrix = scope[operation.arguments["self"]]
    if not isinstance(matrix, Adjacency):
        return shaping.permute(operation, scope)
    if operation.arguments.get("dim0", 0) % 2 == operation.arguments.get("dim1", 1) % 2:
        return matrix
    return Adjacency(
        tuple(replace(segment, ends=segment.ends[::-1]) for segment in matrix.segments)
    )


def matrix_product(operation: Operation, scope: Scope) -> Kind:
    """Handle a matrix product. With a sparse matrix of edges, it is a gather and then a scatter."""
    *added, matrix, features = (scope[value] for _, value in operation.operands())
    if not isinstance(matrix, Adjacency):
        return rowwise.compute(operation, scope)
    if require_rows(features).axis != 0:
        raise NoRule
    matrix_rows, matrix_columns = (
        RowTensor(
            0, tuple(replace(segment, ends=(segment.ends[side],)) for segment in matrix.segments)
        )
        for side in (0, 1)
    )
    messages = gathered(require_rows(features), matrix_columns)
    zeros = RowTensor(0, (Segment(operation.results[0].shape[0]),))
    return combined([scattered(zeros, 0, matrix_rows, messages), *added])


def change_layout(operation: Operation, scope: Scope) -> Kind:
    """Handle a change of a sparse matrix's layout, or the summing of its repeated entries."""
    matrix = scope[operation.arguments["self"]]
    if not isinstance(matrix, Adjacency):
        raise NoRule
    return matrix
