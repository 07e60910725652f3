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
    Rows,
    Run,
    Scope,
    combined_runs,
    cut_like,
    rows_of,
)
from gnnserve.analysis.proof.program import Operation, Value


def pick(rows: Rows, mask: Value, operation: Operation, scope: Scope) -> Rows:
    """Return the kind of `rows[mask]`, where the mask lies along the row axis."""
    if mask.rank != 1:
        raise NoRule
    mask_runs = rows_of(scope[mask]).unmerged_runs()
    runs = combined_runs([rows.unmerged_runs(), mask_runs])
    flags = iter(operation.masks[mask].tolist())
    picked = []
    lined_up = zip(runs, cut_like(rows.runs, runs), cut_like(mask_runs, runs), strict=True)
    for run, before, mask_run in lined_up:
        members = range(run.size) if run.selected is None else run.selected
        selected = tuple(compress(members, islice(flags, run.size)))
        ends = before.ends
        if mask_run.at_loops:
            # Only self-loops are left, and a self-loop's source is also its target.
            ends = tuple(End.TARGET if end is End.SOURCE else end for end in ends)
        picked.append(replace(run, size=len(selected), selected=selected, ends=ends))
    return rows.with_runs(picked)


def assign(rows: Rows, mask: Value, values: Kind, operation: Operation, scope: Scope) -> Rows:
    """Return the kind of a tensor after `rows[mask] = values`."""
    if rows.is_index:
        raise NoRule
    runs = combined_runs([rows.unmerged_runs(), rows_of(scope[mask]).unmerged_runs()])
    if isinstance(values, Rows):
        if values.axis != rows.axis or values.is_index:
            raise NoRule
        picked = pick(rows, mask, operation, scope)
        written = combined_runs([picked.runs, values.unmerged_runs()])
        runs = [run.reading(new) for run, new in zip(runs, written, strict=True)]
    return rows.with_runs(runs)


def masked_select(operation: Operation, scope: Scope) -> Kind:
    source = operation.arguments["self"]
    if source.rank != 1:
        raise NoRule
    return pick(rows_of(scope[source]), operation.arguments["mask"], operation, scope)


def nonzero(operation: Operation, scope: Scope) -> Kind:
    """Handle `mask.nonzero()`, which is the same as picking from `torch.arange(len(mask))`."""
    mask = operation.arguments["self"]
    first, *others = rows_of(scope[mask]).unmerged_runs()
    if others or first.is_filler or first.selected is not None or first.ends:
        raise NoRule
    numbers = Rows(0, (Run(first.size, first.store_key, ends=(End.ITSELF,)),))
    return pick(numbers, mask, operation, scope)
