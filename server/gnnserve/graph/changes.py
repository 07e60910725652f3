"""This module checks a change by making it on a draft, one step at a time.

A *draft* is a layer of edits on top of the graph in service. The graph beneath is not touched, so
the draft can be thrown away if a step is refused. A step names its nodes by the caller's ids. Once
checked, the step becomes one or more *edits*, which name the nodes by their rows in the store.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from gnnserve.errors import RequestError
from gnnserve.graph.adjacency import among, pair_keys
from gnnserve.graph.constraints import Constraints
from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.naming import find_edge_type, find_node_type, find_rows, invalid, unknown_ids
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.store import MAX_NODES, Direction, EdgeType, traversals
from gnnserve_client.wire.changes import EDGE_KINDS, Kind, Step
from gnnserve_client.wire.ids import NodeIds, as_list, pick, preview
from gnnserve_client.wire.reasons import UNKNOWN_STEP_TRAILER
from gnnserve_client.wire.tensors import sendable

_ALL = slice(None)


def make_change(draft: Overlay, steps: Sequence[Step], constraints: Constraints) -> None:
    """Make a whole change on a draft without pausing. Raise RequestError if it is not valid."""
    for _ in make_steps(draft, steps, constraints):
        pass


def make_steps(draft: Overlay, steps: Sequence[Step], constraints: Constraints) -> Iterator[None]:
    """Make a change on a draft, and yield between steps so that the caller can pause or stop.

    Raises:
        RequestError: A step is not valid, or the change leaves a node type with no node. The draft
            is then of no further use.
    """
    editor = _Editor(draft, constraints)
    for number, step in enumerate(steps):
        if number:
            yield
        try:
            for edit in getattr(editor, step.kind)(step):
                if len(edit.rows):
                    draft.apply(edit)
        except RequestError as error:
            trailers = error.trailers
            if trailers:
                trailers = trailers | {UNKNOWN_STEP_TRAILER: str(number)}
            message = f"step {number + 1} of the change, {step.kind}: {error}"
            raise RequestError(message, error.reason, trailers) from None
    if emptied := [name for name, nodes in draft.nodes.items() if not nodes.num_alive]:
        raise invalid(f"the change would leave no node of type {emptied[0]!r}")


def as_steps(draft: Overlay, edits: Sequence[Edit]) -> Iterator[Step]:
    """Turn some of a draft's edits back into steps, which name nodes by id, for the log.

    The steps name nodes by id, because a server that replays them may keep its nodes in other
    rows. They hold features that are already transformed, and they spell out default values and
    reverse edges, so a replay does not depend on the model to supply those.
    """
    for edit in edits:
        ids: tuple[NodeIds, ...]
        if edit.kind in EDGE_KINDS:
            source, _, target = edit.store_key
            source_ids = draft.nodes[source].ids.of(edit.edge_index[0])
            target_ids = draft.nodes[target].ids.of(edit.edge_index[1])
            ids = (source_ids, target_ids)
        else:
            ids = (draft.nodes[edit.store_key].ids.of(edit.rows),)
        attributes = {name: sendable(values) for name, values in edit.attributes.items()}
        yield Step(edit.kind, edit.store_key, ids, attributes)


class _Editor:
    """An `_Editor` has a method for each kind of step, which checks a step and yields its edits.

    The caller must apply each edit to the draft before it asks for the next one. Every method
    raises RequestError if its step is not valid.
    """

    def __init__(self, draft: Overlay, constraints: Constraints) -> None:
        self._draft = draft
        self._constraints = constraints

    def add_nodes(self, step: Step) -> Iterator[Edit]:
        node_type = self._node_type(step)
        [ids] = step.ids
        nodes = self._draft.nodes[node_type]
        is_new = find_rows(self._draft, node_type, ids) < 0
        if not step.lenient:
            advice = ". Pass exist_ok=True to pass over such ids"
            _refuse(ids, ~is_new, "in the graph already", advice)
            _refuse(ids, _repeats(ids), "given more than once")
        elif len(ids):
            is_new &= ~_repeats(ids)
        count = int(np.count_nonzero(is_new))
        if not count:
            return
        self._constraints.require_accepted(step.kind, node_type)
        if nodes.count + count > MAX_NODES:
            raise invalid(f"a type may have at most {MAX_NODES:,} nodes")
        attributes = self._constraints.checked(step, node_type, nodes.attributes)
        if count < len(ids):
            attributes = {name: values[is_new] for name, values in attributes.items()}
            if isinstance(ids, list):
                ids = [ids[position] for position in is_new.nonzero()[0]]
            else:
                ids = ids[is_new]
        rows = np.arange(nodes.count, nodes.count + count)
        yield Edit(step.kind, node_type, rows, attributes, ids)

    def set_features(self, step: Step) -> Iterator[Edit]:
        node_type = self._node_type(step)
        [rows] = self._rows(step, [node_type])
        if len(rows):
            _refuse(step.ids[0], _repeats(rows), "given more than once")
            stored = self._draft.nodes[node_type].attributes
            attributes = self._constraints.checked(step, node_type, stored)
            yield Edit(step.kind, node_type, rows, attributes)

    def remove_nodes(self, step: Step) -> Iterator[Edit]:
        """Yield edits that remove every edge of the nodes, and then one that removes the nodes."""
        node_type = self._node_type(step)
        self._constraints.require_accepted(step.kind, node_type)
        [given_rows] = self._rows(step, [node_type])
        _, rows = relabel(NOTHING, given_rows, True)
        for edge_type, direction, near, _far in traversals(
            tuple(self._draft.edges), Direction.BOTH
        ):
            if near == node_type:
                edge_index, edge_ids = self._edges_of(edge_type, direction, rows)
                yield Edit(Kind.REMOVE_EDGES, edge_type, edge_ids, {}, edge_index=edge_index)
        yield Edit(step.kind, node_type, rows, {})

    def add_edges(self, step: Step) -> Iterator[Edit]:
        """Yield an edit for the given edges, and one for their reverses if they are undirected."""
        given_type, given_index = self._pairs(step)
        if not given_index.size:
            return
        # Each addition is a tuple of an edge type, the `edge_index` to add to that type, and a
        # selection. The selection says which of the step's edges are being added, and is used below
        # to pick the matching rows of the step's attributes.
        additions: list[tuple[EdgeType, Indices, slice | Array]] = [(given_type, given_index, _ALL)]
        if reverse_type := self._reverse_type(step, given_type):
            mirrored: slice | Array = _ALL
            if reverse_type == given_type:
                # A self-loop is its own reverse, so it is not added a second time.
                mirrored = given_index[0] != given_index[1]
            reverse_index = np.ascontiguousarray(given_index[::-1, mirrored])
            additions.append((reverse_type, reverse_index, mirrored))
        read_by_either: set[str] = set()
        for edge_type, _, _ in additions:
            read_by_either.update(self._draft.edges[edge_type].attributes)
        checked = {}
        for edge_type, edge_index, selection in additions:
            edges = self._draft.edges[edge_type]
            if edge_type not in checked:
                # An edge type and its reverse may have different attributes. An attribute that only
                # the other type has is left out here. An attribute that neither type has is kept,
                # so that `checked` refuses it.
                relevant = {
                    name: values
                    for name, values in step.attributes.items()
                    if name in edges.attributes or name not in read_by_either
                }
                checked[edge_type] = self._constraints.checked(
                    step._replace(attributes=relevant), edge_type, edges.attributes
                )
            edge_ids = np.arange(edges.count, edges.count + edge_index.shape[1])
            attributes = {name: values[selection] for name, values in checked[edge_type].items()}
            yield Edit(step.kind, edge_type, edge_ids, attributes, edge_index=edge_index)

    def remove_edges(self, step: Step) -> Iterator[Edit]:
        """Yield edits that remove every edge between each given source and its target."""
        given_type, given_index = self._pairs(step)
        # A step with `missing_ok` may name unknown nodes. Their rows are -1, and pairs with such a
        # row are dropped.
        given_index = given_index[:, (given_index >= 0).all(axis=0)]
        removals = {given_type: given_index}
        if reverse_type := self._reverse_type(step, given_type):
            if reverse_type == given_type:
                removals[given_type] = np.concatenate([given_index, given_index[::-1]], axis=1)
            else:
                removals[reverse_type] = given_index[::-1]
        for edge_type, pairs in removals.items():
            _, targets = relabel(NOTHING, np.ascontiguousarray(pairs[1]), True)
            in_edges, edge_ids = self._edges_of(edge_type, Direction.IN, targets)
            wanted_keys = pair_keys(*pairs)
            existing_keys = pair_keys(*in_edges)
            if not step.lenient:
                absent = ~among(wanted_keys, existing_keys)
                if absent.any():
                    raise self._no_such_edge(edge_type, pairs[:, absent.argmax()], given_type)
            chosen = among(existing_keys, wanted_keys)
            edge_index = in_edges.compress(chosen, axis=1)
            yield Edit(step.kind, edge_type, edge_ids[chosen], {}, edge_index=edge_index)

    def _no_such_edge(
        self, edge_type: EdgeType, pair: Indices, given_type: EdgeType
    ) -> RequestError:
        """Return the error for a pair of rows that no edge of `edge_type` joins.

        An undirected step also removes edges of the reverse type. If the missing edge is of that
        type and not of `given_type`, the message names the reverse type's relation.
        """
        source = preview([self._draft.nodes[edge_type.source].ids.id_of(pair[0])])
        target = preview([self._draft.nodes[edge_type.target].ids.id_of(pair[1])])
        edge = "edge" if edge_type == given_type else f"{edge_type.relation} edge"
        return invalid(
            f"there is no {edge} from {source} to {target}."
            " Pass missing_ok=True to pass over such pairs"
        )

    def _node_type(self, step: Step) -> str:
        return find_node_type(step.store_key, self._draft.nodes, self._draft)

    def _rows(self, step: Step, node_types: Sequence[str]) -> list[Indices]:
        """Return the rows of each of a step's lists of ids, which have the given node types.

        An unknown id raises RequestError. The exception is a lenient step, such as one with
        `missing_ok`, in which an unknown id gets the row -1.
        """
        rows = [
            find_rows(self._draft, node_type, ids)
            for node_type, ids in zip(node_types, step.ids, strict=True)
        ]
        if not step.lenient:
            missing = (np.concatenate(rows) < 0).nonzero()[0]
            if len(missing):
                raise unknown_ids(step.ids, missing)
        return rows

    def _pairs(self, step: Step) -> tuple[EdgeType, Indices]:
        """Return a step's edge type, and the rows of its sources and targets as an `edge_index`."""
        edge_type = find_edge_type(step.store_key, self._draft.edges, "the graph has")
        self._constraints.require_accepted(step.kind, edge_type)
        if len(step.ids[0]) != len(step.ids[1]):
            counts = " and ".join(f"{len(ids):,}" for ids in step.ids)
            raise invalid(f"the sources and the targets must be as many, and are {counts}")
        source, _, target = edge_type
        return edge_type, np.array(self._rows(step, (source, target)))

    def _reverse_type(self, step: Step, edge_type: EdgeType) -> EdgeType | None:
        """Return the edge type that holds a step's reversed edges, or None for a directed step."""
        reverse = self._constraints.reverses.get(edge_type)
        if reverse and step.undirected is None:
            raise invalid(
                f"{tuple(edge_type)} has the reverse {tuple(reverse)}. Pass undirected=True to"
                " change both, or undirected=False for this one alone"
            )
        if not step.undirected:
            return None
        if not reverse and edge_type.source != edge_type.target:
            raise invalid(
                f"{tuple(edge_type)} has no reverse, so it cannot be undirected: pack reverse="
            )
        return reverse or edge_type

    def _edges_of(
        self, edge_type: EdgeType, direction: Direction, rows: Indices
    ) -> tuple[Indices, Indices]:
        """Return the in-edges or the out-edges of some rows, as an `edge_index` and edge ids."""
        adjacency = self._draft.edges[edge_type].adjacency(direction)
        owners, far_rows, slots = adjacency.edges_of(rows)
        near_rows = rows[owners]
        ends = [far_rows, near_rows] if direction is Direction.IN else [near_rows, far_rows]
        return np.array(ends), adjacency.edge_ids_at(slots)


def _repeats(ids: NodeIds) -> Array:
    """Return a mask of the ids that also occur earlier in the list."""
    first_positions: dict[object, int] = {}
    is_repeat = [
        first_positions.setdefault(node_id, position) < position
        for position, node_id in enumerate(as_list(ids))
    ]
    return np.array(is_repeat, bool)


def _refuse(ids: NodeIds, is_faulty: Array, fault: str, advice: str = "") -> None:
    """If the mask marks any ids, raise a RequestError that counts them and shows the first few."""
    if count := int(np.count_nonzero(is_faulty)):
        shown = preview(pick(ids, is_faulty.nonzero()[0][:10]))
        subject = "id is" if count == 1 else "ids are"
        raise invalid(f"{count:,} {subject} {fault}: {shown}{advice}")
