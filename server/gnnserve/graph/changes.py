"""Makes a change on a draft, a step at a time, which is also how it is checked."""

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


def make_change(draft: Overlay, steps: Sequence[Step], constraints: Constraints) -> None:
    """Make a whole change on a draft, as `make_steps` does."""
    for _ in make_steps(draft, steps, constraints):
        pass


def make_steps(draft: Overlay, steps: Sequence[Step], constraints: Constraints) -> Iterator[None]:
    """Make a change on a draft, and yield between steps so that the caller can pause or stop.

    Raises:
        RequestError: A step is not valid. The draft is then of no further use.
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
            trailers = error.trailers and error.trailers | {UNKNOWN_STEP_TRAILER: str(number)}
            message = f"step {number + 1} of the change, {step.kind}: {error}"
            raise RequestError(message, error.reason, trailers) from None
    if emptied := [name for name, nodes in draft.nodes.items() if not nodes.num_alive]:
        raise invalid(f"the change would leave no node of type {emptied[0]!r}")


def as_steps(draft: Overlay, edits: Sequence[Edit]) -> Iterator[Step]:
    """What some of a draft's edits did, by id. It does the same on any base, under any rules."""
    for edit in edits:
        lists = (
            zip(edit.store_key[::2], edit.edge_index, strict=True)
            if edit.kind in EDGE_KINDS
            else [(edit.store_key, edit.rows)]
        )
        ids = tuple(draft.nodes[name].ids.of(rows) for name, rows in lists)
        attributes = {name: sendable(values) for name, values in edit.attributes.items()}
        yield Step(edit.kind, edit.store_key, ids, attributes)


class _Editor:
    """A method for each kind of step. Each edit that it yields is applied before it goes on."""

    def __init__(self, draft: Overlay, constraints: Constraints) -> None:
        self._draft, self._constraints = draft, constraints

    def add_nodes(self, step: Step) -> Iterator[Edit]:
        store_key, [ids] = self._node_type(step), step.ids
        nodes, new = self._draft.nodes[store_key], find_rows(self._draft, store_key, ids) < 0
        if not step.lenient:
            _refuse(ids, ~new, "in the graph already", ". Pass exist_ok=True to pass over such ids")
            _refuse(ids, _repeats(ids), "given more than once")
        elif len(ids):
            new &= ~_repeats(ids)
        if not (count := int(np.count_nonzero(new))):
            return
        self._constraints.require_accepted(step.kind, store_key)
        if nodes.count + count > MAX_NODES:
            raise invalid(f"a type may have at most {MAX_NODES:,} nodes")
        attributes = self._constraints.checked(step, store_key, nodes.attributes)
        if count < len(ids):
            attributes = {name: values[new] for name, values in attributes.items()}
            ids = [ids[at] for at in new.nonzero()[0]] if isinstance(ids, list) else ids[new]
        yield Edit(
            step.kind, store_key, np.arange(nodes.count, nodes.count + count), attributes, ids
        )

    def set_features(self, step: Step) -> Iterator[Edit]:
        [rows] = self._rows(step, [store_key := self._node_type(step)])
        if len(rows):
            _refuse(step.ids[0], _repeats(rows), "given more than once")
            stored = self._draft.nodes[store_key].attributes
            yield Edit(
                step.kind, store_key, rows, self._constraints.checked(step, store_key, stored)
            )

    def remove_nodes(self, step: Step) -> Iterator[Edit]:
        self._constraints.require_accepted(step.kind, store_key := self._node_type(step))
        _, rows = relabel(NOTHING, self._rows(step, [store_key])[0], True)
        for edge_type, direction, near, _far in traversals(
            tuple(self._draft.edges), Direction.BOTH
        ):
            if near == store_key:
                index, edge_ids = self._edges_of(edge_type, direction, rows)
                yield Edit(Kind.REMOVE_EDGES, edge_type, edge_ids, {}, edge_index=index)
        yield Edit(step.kind, store_key, rows, {})

    def add_edges(self, step: Step) -> Iterator[Edit]:
        store_key, index = self._pairs(step)
        if not index.size:
            return
        ways = [(store_key, index, slice(None))]
        if back := self._way_back(step, store_key):
            mirrored = (
                index[0] != index[1] if back == store_key else slice(None)
            )  # a loop is its own
            ways.append((back, np.ascontiguousarray(index[::-1, mirrored]), mirrored))
        read = {name for each, *_ in ways for name in self._draft.edges[each].attributes}
        checked = {}
        for each, ends, some in ways:
            edges = self._draft.edges[each]
            if each not in checked:  # with all but what only the other way reads
                given = step.attributes.items()
                own = {k: v for k, v in given if k in edges.attributes or k not in read}
                checked[each] = self._constraints.checked(
                    step._replace(attributes=own), each, edges.attributes
                )
            edge_ids = np.arange(edges.count, edges.count + ends.shape[1])
            values = {name: array[some] for name, array in checked[each].items()}
            yield Edit(step.kind, each, edge_ids, values, edge_index=ends)

    def remove_edges(self, step: Step) -> Iterator[Edit]:
        store_key, index = self._pairs(step)
        index = index[:, (index >= 0).all(axis=0)]
        ways = {store_key: index}
        if back := self._way_back(step, store_key):
            ways[back] = (
                np.concatenate([index, index[::-1]], axis=1) if back == store_key else index[::-1]
            )
        for each, pairs in ways.items():
            _, targets = relabel(NOTHING, np.ascontiguousarray(pairs[1]), True)
            held, edge_ids = self._edges_of(each, Direction.IN, targets)
            wanted, there = pair_keys(*pairs), pair_keys(*held)
            if not step.lenient and (absent := ~among(wanted, there)).any():
                ends = zip(each[::2], pairs[:, absent.argmax()], strict=True)
                source, target = (preview([self._draft.nodes[k].ids.id_of(r)]) for k, r in ends)
                raise invalid(
                    f"there is no {each.relation + ' ' if each != store_key else ''}edge from {source}"
                    f" to {target}. Pass missing_ok=True to pass over such pairs"
                )
            chosen = among(there, wanted)
            yield Edit(
                step.kind, each, edge_ids[chosen], {}, edge_index=held.compress(chosen, axis=1)
            )

    def _node_type(self, step: Step) -> str:
        return find_node_type(step.store_key, self._draft.nodes, self._draft)

    def _rows(self, step: Step, node_types: Sequence[str]) -> list[Indices]:
        rows = [find_rows(self._draft, *each) for each in zip(node_types, step.ids, strict=True)]
        if not step.lenient and len(missing := (np.concatenate(rows) < 0).nonzero()[0]):
            raise unknown_ids(step.ids, missing)
        return rows

    def _pairs(self, step: Step) -> tuple[EdgeType, Indices]:
        store_key = find_edge_type(step.store_key, self._draft.edges, "the graph has")
        self._constraints.require_accepted(step.kind, store_key)
        if len(step.ids[0]) != len(step.ids[1]):
            counts = " and ".join(f"{len(ids):,}" for ids in step.ids)
            raise invalid(f"the sources and the targets must be as many, and are {counts}")
        return store_key, np.array(self._rows(step, store_key[::2]))

    def _way_back(self, step: Step, store_key: EdgeType) -> EdgeType | None:
        reverse = self._constraints.reverses.get(store_key)
        if reverse and step.undirected is None:
            raise invalid(
                f"{tuple(store_key)} has the reverse {tuple(reverse)}. Pass undirected=True to change"
                " both, or undirected=False for this one alone"
            )
        if step.undirected and not reverse and store_key.source != store_key.target:
            raise invalid(
                f"{tuple(store_key)} has no reverse, so it cannot be undirected: pack reverse="
            )
        return reverse or store_key if step.undirected else None

    def _edges_of(
        self, store_key: EdgeType, way: Direction, rows: Indices
    ) -> tuple[Indices, Indices]:
        """As an index, with their ids."""
        adjacency = self._draft.edges[store_key].adjacency(way)
        owners, ends, slots = adjacency.edges_of(rows)
        index = [ends, rows[owners]] if way is Direction.IN else [rows[owners], ends]
        return np.array(index), adjacency.edge_ids_at(slots)


def _repeats(ids: NodeIds) -> Array:
    """Whether each has come before."""
    firsts: dict[object, int] = {}
    return np.array([firsts.setdefault(id, at) < at for at, id in enumerate(as_list(ids))], bool)


def _refuse(ids: NodeIds, faults: Array, what: str, advice: str = "") -> None:
    if count := int(np.count_nonzero(faults)):
        shown = preview(pick(ids, faults.nonzero()[0][:10]))
        raise invalid(f"{count:,} {'id is' if count == 1 else 'ids are'} {what}: {shown}{advice}")
