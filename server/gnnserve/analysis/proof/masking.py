"""These rules cover boolean masks that pick some rows, as in `edge_index[:, weight > 0]`.

Whether a row is picked depends on that row of the mask alone, so picking keeps rows apart. The
rules hold even if the mask picked no row in the recorded run.
"""

from dataclasses import replace
from itertools import compress, islice

from gnnserve.analysis.proof.kinds import (
    End,
    Kind,
    NoRule,
    RowTensor,
    Scope,
    Segment,
    combined_segments,
    cut_like,
    require_rows,
)
from gnnserve.analysis.proof.program import Operation, Value


def pick(rows: RowTensor, mask: Value, operation: Operation, scope: Scope) -> RowTensor:
    """Return the kind of `rows[mask]`, where the mask lies along the row axis."""
    if mask.rank != 1:
        raise NoRule
    mask_segments = require_rows(scope[mask]).unmerged_segments()
    segments = combined_segments([rows.unmerged_segments(), mask_segments])
    flags = iter(operation.masks[mask].tolist())
    picked = []
    lined_up = zip(
        segments, cut_like(rows.segments, segments), cut_like(mask_segments, segments), strict=True
    )
    for segment, before, mask_segment in lined_up:
        members = range(segment.size) if segment.selected is None else segment.selected
        selected = tuple(compress(members, islice(flags, segment.size)))
        ends = before.ends
        if mask_segment.at_loops:
            # Only self-loops are left, and a self-loop's source is also its target.
            ends = tuple(End.TARGET if end is End.SOURCE else end for end in ends)
        picked.append(replace(segment, size=len(selected), selected=selected, ends=ends))
    return rows.with_segments(picked)


def assign(
    rows: RowTensor, mask: Value, values: Kind, operation: Operation, scope: Scope
) -> RowTensor:
    """Return the kind of a tensor after `rows[mask] = values`."""
    if rows.is_index:
        raise NoRule
    segments = combined_segments(
        [rows.unmerged_segments(), require_rows(scope[mask]).unmerged_segments()]
    )
    if isinstance(values, RowTensor):
        if values.axis != rows.axis or values.is_index:
            raise NoRule
        picked = pick(rows, mask, operation, scope)
        written = combined_segments([picked.segments, values.unmerged_segments()])
        segments = [
            segment.also_reading(new) for segment, new in zip(segments, written, strict=True)
        ]
    return rows.with_segments(segments)


def masked_select(operation: Operation, scope: Scope) -> Kind:
    source = operation.arguments["self"]
    if source.rank != 1:
        raise NoRule
    return pick(require_rows(scope[source]), operation.arguments["mask"], operation, scope)


def nonzero(operation: Operation, scope: Scope) -> Kind:
    """Handle `mask.nonzero()`, which is the same as picking from `torch.arange(len(mask))`."""
    mask = operation.arguments["self"]
    first, *others = require_rows(scope[mask]).unmerged_segments()
    if others or first.is_filler or first.selected is not None or first.ends:
        raise NoRule
    numbers = RowTensor(0, (Segment(first.size, first.store_key, ends=(End.ITSELF,)),))
    return pick(numbers, mask, operation, scope)
