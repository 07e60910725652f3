"""Each public function here checks one kind of step on nodes or the graph, and makes its edits.

Every function raises RequestError if its step is not valid.
"""

from collections.abc import Iterator

import numpy as np

from gnnserve.graph.adjacency import among
from gnnserve.graph.constraints import require_shape, require_stored
from gnnserve.graph.editor import Editor, refuse, repeats, selected
from gnnserve.graph.ids import digests_of
from gnnserve.graph.kernels import NOTHING, Array, Indices, relabel
from gnnserve.graph.naming import find_node_type, find_rows, invalid
from gnnserve.graph.overlay import Edit, alive
from gnnserve.graph.store import GRAPH, MAX_NODES, Direction, traversals
from gnnserve_client.wire.changes import Kind, Step

_ONE_ROW = np.zeros(1, np.int64)


def add_nodes(editor: Editor, step: Step) -> None:
    node_type = _node_type(editor, step)
    [ids] = step.ids
    nodes = editor.draft.nodes[node_type]
    is_new = find_rows(editor.draft, node_type, ids) < 0
    if not step.lenient:
        refuse(ids, ~is_new, "in the graph already", ". Pass exist_ok=True to pass over such ids")
        refuse(ids, repeats(ids), "given more than once")
    elif len(ids):
        is_new &= ~repeats(ids)
    count = int(np.count_nonzero(is_new))
    if not count:
        return
    editor.constraints.require_accepted(step.kind, node_type)
    if nodes.count + count > MAX_NODES:
        raise invalid(f"a type may have at most {MAX_NODES:,} nodes")
    attributes = editor.constraints.checked(step, node_type, editor.draft)
    if count < len(ids):
        attributes = {name: values[is_new] for name, values in attributes.items()}
        ids = selected(ids, is_new)
    rows = np.arange(nodes.count, nodes.count + count)
    editor.apply(Edit(step.kind, node_type, rows, attributes, ids))


def set_features(editor: Editor, step: Step) -> None:
    node_type = _node_type(editor, step)
    [rows] = editor.rows_of(step, [node_type])
    if len(rows):
        refuse(step.ids[0], repeats(rows), "given more than once")
        attributes = editor.constraints.checked(step, node_type, editor.draft)
        editor.apply(Edit(step.kind, node_type, rows, attributes))


def add_to_features(editor: Editor, step: Step) -> None:
    """Set the features to their sums. The log holds the sums, so a replay reads no features."""
    node_type = _node_type(editor, step)
    [given_rows] = editor.rows_of(step, [node_type])
    if not len(given_rows):
        return
    if "x" in step.attributes and node_type in editor.constraints.transforms:
        raise invalid("x is stored after its transform, so a raw number cannot be added to it")
    nodes = editor.draft.nodes[node_type]
    require_stored(step.attributes, nodes.attributes)
    places, rows = relabel(NOTHING, given_rows, True)
    assert editor.view
    sums = {}
    for name, terms in step.attributes.items():
        present = editor.view.features.read(node_type, name, rows)
        require_shape(name, terms, (len(given_rows), *present.shape[1:]))
        sums[name] = _sums(name, present, places, terms)
    set_features(editor, Step(Kind.SET_FEATURES, node_type, (nodes.ids.of(rows),), sums))


def remove_nodes(editor: Editor, step: Step) -> None:
    node_type = _node_type(editor, step)
    editor.constraints.require_accepted(step.kind, node_type)
    [given_rows] = editor.rows_of(step, [node_type])
    _, rows = relabel(NOTHING, given_rows, True)
    for edit in _removal(editor, node_type, rows):
        editor.apply(edit)


def erase_nodes(editor: Editor, step: Step) -> None:
    """Remove the nodes whose ids have the step's digests. The log holds only the digests."""
    node_type = _node_type(editor, step)
    editor.constraints.require_accepted(Kind.REMOVE_NODES, node_type)
    [digests] = step.ids
    if isinstance(digests, list):
        raise invalid("the digests must be integers")
    if not len(digests):
        return
    nodes = editor.draft.nodes[node_type]
    rows = alive(nodes)
    rows = rows[among(digests_of(nodes.ids.identities(rows)), digests)]
    for edit in _removal(editor, node_type, rows):
        if len(edit.rows):
            editor.draft.apply(edit)
    editor.draft.apply(Edit(step.kind, node_type, NOTHING, {}))
    editor.record.append(step._replace(store_key=node_type))


def set_graph(editor: Editor, step: Step) -> None:
    stored = editor.draft.graph_attributes
    require_stored(step.attributes, stored)
    rows = {}
    for name, value in step.attributes.items():
        shape = stored[name].shape[1:]
        if not value.ndim or value.size == stored[name].size == 1:
            value = np.full(shape, value.item(), value.dtype)
        require_shape(name, value, shape)
        rows[name] = value[None]
    if rows:
        rows = editor.constraints.checked(step._replace(attributes=rows), GRAPH, editor.draft)
        editor.apply(Edit(step.kind, GRAPH, _ONE_ROW, rows))


def _node_type(editor: Editor, step: Step) -> str:
    return find_node_type(step.store_key, editor.draft.nodes, editor.draft)


def _removal(editor: Editor, node_type: str, rows: Indices) -> Iterator[Edit]:
    """Yield edits that remove every edge of some nodes, and then one that removes the nodes.

    The caller must apply each edit before it asks for the next one.
    """
    for edge_type, direction, near, _far in traversals(tuple(editor.draft.edges), Direction.BOTH):
        if near == node_type:
            edge_index, edge_ids = editor.edges_of(edge_type, direction, rows)
            yield Edit(Kind.REMOVE_EDGES, edge_type, edge_ids, {}, edge_index=edge_index)
    yield Edit(Kind.REMOVE_NODES, node_type, rows, {})


def _sums(name: str, present: Array, places: Indices, terms: Array) -> Array:
    """Add `terms[i]` to `present[places[i]]` for each i. Whole numbers are added exactly."""
    sums = present.astype(np.float64)
    with np.errstate(all="ignore"):
        np.add.at(sums, places, terms)
        whole_terms = terms.astype(np.int64)
    if present.dtype.kind == "f" or (whole_terms != terms).any():
        return sums
    if (np.abs(sums) >= 2**63).any():
        raise invalid(f"a sum in {name} does not fit in 64 bits")
    exact = present.astype(np.int64)
    np.add.at(exact, places, whole_terms)
    return exact
