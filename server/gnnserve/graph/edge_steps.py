"""Each public function here checks one kind of step on edges, and makes its edits.

Every function raises RequestError if its step is not valid.
"""

import math
from collections.abc import Collection, Iterator
from reprlib import repr as brief
from typing import NamedTuple

import numpy as np

from gnnserve.errors import RequestError
from gnnserve.graph.adjacency import among, pair_keys
from gnnserve.graph.edge_keys import EdgeKeys, wrongly_shared
from gnnserve.graph.edge_search import (
    KeyMatches,
    ends_of,
    find_below,
    find_by_key,
    require_key_kind,
)
from gnnserve.graph.editor import Editor, refuse, repeats, selected
from gnnserve.graph.ids import identities_of
from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.naming import choices, find_edge_type, invalid
from gnnserve.graph.overlay import Edit, Expiry
from gnnserve.graph.store import Direction, EdgeType
from gnnserve_client.wire.changes import Kind, Step
from gnnserve_client.wire.ids import NodeIds, preview

_ALL = slice(None)


class _Addition(NamedTuple):
    """An `_Addition` holds edges to add to one type. `mask` picks the step's edges, or is None."""

    edge_type: EdgeType
    edge_index: Indices
    mask: Array | None


def add_edges(editor: Editor, step: Step) -> None:
    """Add the given edges, and their reverses if they are undirected."""
    given_type, given_index = _pairs(editor, step)
    if step.keys is not None and len(step.keys) != step.size:
        raise invalid(f"there are {len(step.keys):,} keys for {step.size:,} edges")
    if not given_index.size:
        return
    additions = [_Addition(given_type, given_index, None)]
    if reverse_type := _reverse_type(editor, step, given_type):
        mirrored = None
        reverse_index = given_index[::-1]
        if reverse_type == given_type:
            # A self-loop is its own reverse, so it is not added a second time.
            mirrored = given_index[0] != given_index[1]
            reverse_index = reverse_index[:, mirrored]
        additions.append(_Addition(reverse_type, np.ascontiguousarray(reverse_index), mirrored))
    checked = _checked_by_type(editor, step, {edge_type: None for edge_type, _, _ in additions})
    if step.keys is not None:
        _require_free(editor, step, additions)
    for edge_type, edge_index, mask in additions:
        count = editor.draft.edges[edge_type].count
        edge_ids = np.arange(count, count + edge_index.shape[1])
        selection = _ALL if mask is None else mask
        attributes = {name: values[selection] for name, values in checked[edge_type].items()}
        keys = None
        if step.keys is not None:
            own_keys = step.keys if mask is None else selected(step.keys, mask)
            keys = EdgeKeys.of(edge_ids, own_keys)
        editor.apply(Edit(step.kind, edge_type, edge_ids, attributes, NOTHING, edge_index, keys))


def remove_edges(editor: Editor, step: Step) -> None:
    """Remove every edge between each given source and its target."""
    given_type, given_index = _pairs(editor, step)
    # A step with `missing_ok` may name unknown nodes. Their rows are -1, and pairs with such a
    # row are dropped.
    given_index = given_index[:, (given_index >= 0).all(axis=0)]
    removals = {given_type: given_index}
    if reverse_type := _reverse_type(editor, step, given_type):
        if reverse_type == given_type:
            removals[given_type] = np.concatenate([given_index, given_index[::-1]], axis=1)
        else:
            removals[reverse_type] = given_index[::-1]
    for edge_type, pairs in removals.items():
        _, targets = relabel(NOTHING, np.ascontiguousarray(pairs[1]), True)
        in_edges, edge_ids = editor.edges_of(edge_type, Direction.IN, targets)
        wanted_keys = pair_keys(*pairs)
        existing_keys = pair_keys(*in_edges)
        if not step.lenient:
            absent = ~among(wanted_keys, existing_keys)
            if absent.any():
                raise _no_such_edge(editor, edge_type, pairs[:, absent.argmax()], given_type)
        chosen = among(existing_keys, wanted_keys)
        edge_index = in_edges.compress(chosen, axis=1)
        editor.apply(Edit(step.kind, edge_type, edge_ids[chosen], {}, edge_index=edge_index))


def remove_edges_by_key(editor: Editor, step: Step) -> None:
    step = step._replace(ids=(selected(step.ids[0], ~repeats(step.ids[0])),))
    for edge_type, (_, edge_ids), logged in _edges_by_key(editor, step, _keyed_types(editor, step)):
        edge_index = ends_of(editor.draft.edges[edge_type], edge_ids)
        edit = Edit(Kind.REMOVE_EDGES, edge_type, edge_ids, {}, edge_index=edge_index)
        editor.apply(edit, logged)


def set_edge_features(editor: Editor, step: Step) -> None:
    edge_types = _keyed_types(editor, step)
    if not step.size:
        return
    refuse(step.ids[0], repeats(step.ids[0]), "given more than once", noun="key")
    checked = _checked_by_type(editor, step, edge_types)
    for edge_type, (positions, edge_ids), logged in _edges_by_key(editor, step, edge_types):
        if attributes := checked.get(edge_type):
            of_edges = {name: values[positions] for name, values in attributes.items()}
            edge_index = ends_of(editor.draft.edges[edge_type], edge_ids)
            edit = Edit(step.kind, edge_type, edge_ids, of_edges, edge_index=edge_index)
            editor.apply(edit, logged._replace(attributes=attributes))


def remove_edges_before(editor: Editor, step: Step) -> None:
    if [value.shape for value in step.attributes.values()] != [()]:
        raise invalid("it needs one attribute, and one number as its threshold")
    [(name, given)] = step.attributes.items()
    if np.isnan(given):
        raise invalid("the threshold is NaN")
    for edge_type in _expiring_types(editor, step, name):
        editor.constraints.require_accepted(step.kind, edge_type)
        edges = editor.draft.edges[edge_type]
        stored = edges.attributes[name]
        if math.prod(stored.shape[1:]) != 1 or stored.dtype.kind == "b":
            form = f"{stored.dtype}{list(stored.shape[1:])}"
            raise invalid(f"{name} must be one number for each edge, and is {form}")
        expiry = Expiry(name, _as_threshold(given.item(), stored.dtype))
        edge_ids = find_below(edges, *expiry)
        if edge_ids is None:
            continue
        # The edit is applied even if it removes nothing, so that the index drops its old entries.
        edge_index = ends_of(edges, edge_ids)
        editor.draft.apply(
            Edit(Kind.REMOVE_EDGES, edge_type, edge_ids, {}, edge_index=edge_index, expiry=expiry)
        )
        if len(edge_ids):
            editor.record.append(step._replace(store_key=edge_type, undirected=False))


def _no_such_edge(
    editor: Editor, edge_type: EdgeType, pair: Indices, given_type: EdgeType
) -> RequestError:
    """Return the error for a pair of rows that no edge of `edge_type` joins.

    An undirected step also removes edges of the reverse type. If the missing edge is of that
    type and not of `given_type`, the message names the reverse type's relation.
    """
    source = preview([editor.draft.nodes[edge_type.source].ids.id_of(pair[0])])
    target = preview([editor.draft.nodes[edge_type.target].ids.id_of(pair[1])])
    edge = "edge" if edge_type == given_type else f"{edge_type.relation} edge"
    return invalid(
        f"there is no {edge} from {source} to {target}."
        " Pass missing_ok=True to pass over such pairs"
    )


def _pairs(editor: Editor, step: Step) -> tuple[EdgeType, Indices]:
    """Return a step's edge type, and the rows of its sources and targets as an `edge_index`."""
    edge_type = find_edge_type(step.store_key, editor.draft.edges, "the graph has")
    editor.constraints.require_accepted(step.kind, edge_type)
    if len(step.ids[0]) != len(step.ids[1]):
        counts = " and ".join(f"{len(ids):,}" for ids in step.ids)
        raise invalid(f"the sources and the targets must be as many, and are {counts}")
    source, _, target = edge_type
    return edge_type, np.array(editor.rows_of(step, (source, target)))


def _reverse_type(editor: Editor, step: Step, edge_type: EdgeType) -> EdgeType | None:
    """Return the edge type that holds a step's reversed edges, or None for a directed step."""
    reverse = editor.constraints.reverses.get(edge_type)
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


def _checked_by_type(
    editor: Editor, step: Step, edge_types: Collection[EdgeType]
) -> dict[EdgeType, dict[str, Array]]:
    """Check a step's attributes for an edge type and its reverse, which may have different ones.

    An attribute that only the other type has is left out. An attribute that neither type has is
    kept, so that `Constraints.checked` refuses it.
    """
    stores = {edge_type: editor.draft.edges[edge_type].attributes for edge_type in edge_types}
    in_either = {name for stored in stores.values() for name in stored}
    checked = {}
    for edge_type, stored in stores.items():
        relevant = {
            name: values
            for name, values in step.attributes.items()
            if name in stored or name not in in_either
        }
        if relevant or not step.attributes or step.kind is Kind.ADD_EDGES:
            own_step = step._replace(attributes=relevant)
            checked[edge_type] = editor.constraints.checked(own_step, edge_type, editor.draft)
    return checked


def _with_reverse(editor: Editor, step: Step, edge_type: EdgeType) -> list[EdgeType]:
    """Return an edge type, and its reverse too unless the step is to leave that alone."""
    reverse = editor.constraints.reverses.get(edge_type, edge_type)
    return [edge_type] if step.undirected is False or reverse == edge_type else [edge_type, reverse]


def _keyed_types(editor: Editor, step: Step) -> list[EdgeType]:
    """Return the edge types in which a step's keys are looked up."""
    edges = editor.draft.edges
    keyed = [edge_type for edge_type in edges if edges[edge_type].key_kind]
    edge_types = _with_reverse(editor, step, keyed[0]) if keyed else []
    if any(step.store_key) or not keyed or not set(keyed) <= set(edge_types):
        named = find_edge_type(step.store_key, edges, "the graph has")
        edge_types = _with_reverse(editor, step, named)
    for edge_type in edge_types:
        editor.constraints.require_accepted(step.kind, edge_type)
    return edge_types


def _edges_by_key(
    editor: Editor, step: Step, edge_types: list[EdgeType]
) -> Iterator[tuple[EdgeType, KeyMatches, Step]]:
    """Yield each edge type, its edges that have the step's keys, and a step for that type alone.

    That step is lenient, because a key may be in only one of the types.
    """
    [keys] = step.ids
    matches = {edge_type: _find(editor, edge_type, keys) for edge_type in edge_types}
    if not step.lenient:
        is_unknown = np.ones(len(keys), np.bool_)
        for positions, _ in matches.values():
            is_unknown[positions] = False
        advice = ". Pass missing_ok=True to pass over such keys"
        refuse(keys, is_unknown, "not in the graph", advice, noun="key")
    for edge_type, found in matches.items():
        yield edge_type, found, step._replace(store_key=edge_type, undirected=False, lenient=True)


def _find(editor: Editor, edge_type: EdgeType, keys: NodeIds) -> KeyMatches:
    edges = editor.draft.edges[edge_type]
    if not edges.key_kind or not len(keys):
        return KeyMatches(NOTHING, NOTHING)
    require_key_kind(edges, keys)
    return find_by_key(edges, keys)


def _require_free(editor: Editor, step: Step, additions: list[_Addition]) -> None:
    """Raise RequestError if a key is in use, or if the step repeats one except for a way back."""
    keys = step.keys
    assert keys is not None
    is_taken = np.zeros(len(keys), np.bool_)
    for addition in additions:
        is_taken[_find(editor, addition.edge_type, keys).positions] = True
    # An erasure may have taken the step that freed a key out of the log. The key's old edge then
    # stays until that erasure is replayed.
    if editor.constraints.is_replay or step.from_log:
        return
    edge_type, edge_index, _ = additions[0]
    lists_ways_back = len(additions) == 1 and edge_type.source == edge_type.target
    may_pair = (edge_index[0] != edge_index[1]) & lists_ways_back
    is_taken[wrongly_shared(identities_of(keys), edge_index, may_pair)] = True
    refuse(keys, is_taken, "in use by another edge", noun="key")


def _expiring_types(editor: Editor, step: Step, name: str) -> list[EdgeType]:
    """Return the edge types that `remove_edges_before` applies to, which all have its attribute."""
    edges = editor.draft.edges
    having = [edge_type for edge_type in edges if name in edges[edge_type].attributes]
    if not having:
        raise invalid(
            f"no edge type has the attribute {brief(name)}. If the model does not read it, pack"
            f" with keep=[{brief(name)}]"
        )
    if any(step.store_key):
        having = [find_edge_type(step.store_key, having, f"has {brief(name)}")]
    edge_types = {each: None for named in having for each in _with_reverse(editor, step, named)}
    if lacking := [tuple(each) for each in edge_types if name not in edges[each].attributes]:
        raise invalid(
            f"the reverse type {choices(lacking)} has no {name}, so its edges would stay. Pack it"
            " with that attribute, or pass undirected=False"
        )
    return list(edge_types)


def _as_threshold(number: float, dtype: np.dtype[np.generic]) -> np.generic:
    """Return a threshold that values of `dtype` compare with as they would in torch."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return dtype.type(number)
    limits = np.iinfo(dtype.name)
    if number > limits.max and dtype != np.int64:
        return np.int64(limits.max + 1)
    return dtype.type(math.ceil(min(max(number, limits.min), limits.max)))
