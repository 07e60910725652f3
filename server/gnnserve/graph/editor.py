"""An editor holds what the steps of a change work on, and the checks that several of them share."""

from collections.abc import Sequence

import numpy as np

from gnnserve.graph.constraints import Constraints
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.naming import find_rows, invalid, unknown_ids
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.store import Direction, EdgeType
from gnnserve.graph.view import GraphView
from gnnserve_client.wire.changes import Step
from gnnserve_client.wire.ids import NodeIds, as_list, pick, preview


class Editor:
    """An `Editor` applies edits to one draft, and records what the log is to hold for them.

    Attributes:
        view: This shows the draft with its features. It is None in a replay, which reads none.
        record: For the latest change, this lists each edit that the log is to hold as it is. Where
            the log is to hold some other step in place of an edit, it lists that step.
    """

    def __init__(
        self, draft: Overlay, constraints: Constraints, under: GraphView | None = None
    ) -> None:
        """Prepare to edit `draft`, which lies on the structure of the view `under`."""
        self.draft = draft
        self.constraints = constraints
        self.view = under.with_change(draft) if under else None
        self.record: list[Edit | Step] = []

    def apply(self, edit: Edit, logged_as: Step | None = None) -> None:
        """Apply an edit to the draft, unless it has no node and no edge."""
        if len(edit.rows):
            self.draft.apply(edit)
            self.record.append(logged_as or edit)

    def rows_of(self, step: Step, node_types: Sequence[str]) -> list[Indices]:
        """Return the rows of each of a step's lists of ids, which have the given node types.

        An unknown id raises RequestError. The exception is a lenient step, such as one with
        `missing_ok`, in which an unknown id gets the row -1.
        """
        rows = [
            find_rows(self.draft, node_type, ids)
            for node_type, ids in zip(node_types, step.ids, strict=True)
        ]
        if not step.lenient:
            missing = (np.concatenate(rows) < 0).nonzero()[0]
            if len(missing):
                raise unknown_ids(step.ids, missing)
        return rows

    def edges_of(
        self, edge_type: EdgeType, direction: Direction, rows: Indices
    ) -> tuple[Indices, Indices]:
        """Return the in-edges or the out-edges of some rows, as an `edge_index` and edge ids."""
        adjacency = self.draft.edges[edge_type].adjacency(direction)
        owners, far_rows, slots = adjacency.edges_of(rows)
        near_rows = rows[owners]
        ends = [far_rows, near_rows] if direction is Direction.IN else [near_rows, far_rows]
        return np.array(ends), adjacency.edge_ids_at(slots)


def repeats(ids: NodeIds) -> Array:
    """Return a mask of the ids that also occur earlier in the list."""
    first_positions: dict[object, int] = {}
    is_repeat = [
        first_positions.setdefault(node_id, position) < position
        for position, node_id in enumerate(as_list(ids))
    ]
    return np.array(is_repeat, bool)


def refuse(
    ids: NodeIds, is_faulty: Array, fault: str, advice: str = "", *, noun: str = "id"
) -> None:
    """If the mask marks any ids, raise a RequestError that counts them and shows the first few."""
    if count := int(np.count_nonzero(is_faulty)):
        shown = preview(pick(ids, is_faulty.nonzero()[0][:10]))
        subject = f"{noun} is" if count == 1 else f"{noun}s are"
        raise invalid(f"{count:,} {subject} {fault}: {shown}{advice}")


def selected(ids: NodeIds, is_selected: Array) -> NodeIds:
    """Return the ids that a mask selects."""
    if isinstance(ids, list):
        return [ids[position] for position in is_selected.nonzero()[0]]
    return ids[is_selected]
