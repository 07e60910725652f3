"""This module checks a change by making it on a draft, one step at a time.

A *draft* is a layer of edits on top of the graph in service. The graph beneath is not touched, so
the draft can be thrown away if a step is refused. A step names its nodes by the caller's ids. Once
checked, the step becomes one or more *edits*, which name the nodes by their rows in the store.
"""

from collections.abc import Callable, Iterator, Sequence

from gnnserve.errors import RequestError
from gnnserve.graph import attribute_steps, edge_steps, node_steps
from gnnserve.graph.editor import Editor
from gnnserve.graph.naming import invalid
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve_client.wire.changes import EDGE_KINDS, Kind, Step
from gnnserve_client.wire.reasons import UNKNOWN_STEP_TRAILER
from gnnserve_client.wire.tensors import sendable

_MAKERS: dict[Kind, Callable[[Editor, Step], None]] = {
    Kind.ADD_NODES: node_steps.add_nodes,
    Kind.SET_FEATURES: node_steps.set_features,
    Kind.ADD_TO_FEATURES: node_steps.add_to_features,
    Kind.REMOVE_NODES: node_steps.remove_nodes,
    Kind.ERASE_NODES: node_steps.erase_nodes,
    Kind.SET_GRAPH: node_steps.set_graph,
    Kind.ADD_EDGES: edge_steps.add_edges,
    Kind.REMOVE_EDGES: edge_steps.remove_edges,
    Kind.REMOVE_EDGES_BY_KEY: edge_steps.remove_edges_by_key,
    Kind.SET_EDGE_FEATURES: edge_steps.set_edge_features,
    Kind.REMOVE_EDGES_BEFORE: edge_steps.remove_edges_before,
    Kind.ADD_NODE_ATTRIBUTE: attribute_steps.add_node_attribute,
    Kind.ADD_EDGE_ATTRIBUTE: attribute_steps.add_edge_attribute,
    Kind.ADD_GRAPH_ATTRIBUTE: attribute_steps.add_graph_attribute,
}


def make_change(editor: Editor, steps: Sequence[Step]) -> None:
    """Make a whole change on a draft without pausing. Raise RequestError if it is not valid."""
    for _ in make_steps(editor, steps):
        pass


def make_steps(editor: Editor, steps: Sequence[Step]) -> Iterator[None]:
    """Make a change on a draft, and yield between steps so that the caller can pause or stop.

    Raises:
        RequestError: A step is not valid, or the change leaves a node type with no node. The draft
            is then of no further use.
    """
    editor.record = []
    for number, step in enumerate(steps):
        if number:
            yield
        try:
            if step.kind is Kind.ERASE_NODES and len(steps) > 1:
                raise invalid("it must be the only step of its change")
            _MAKERS[step.kind](editor, step)
        except RequestError as error:
            trailers = error.trailers
            if trailers:
                trailers = trailers | {UNKNOWN_STEP_TRAILER: str(number)}
            message = f"step {number + 1} of the change, {step.kind}: {error}"
            raise RequestError(message, error.reason, trailers) from None
    emptied = [name for name, nodes in editor.draft.nodes.items() if not nodes.num_alive]
    # In a replay, a type may be empty for a while, if its only node of that time has been erased.
    if emptied and not editor.constraints.is_replay:
        raise invalid(f"the change would leave no node of type {emptied[0]!r}")


def logged_steps(editor: Editor) -> list[Step]:
    """Return the steps that the log is to hold for the change that an editor has just made.

    The steps name nodes by id, because a server that replays them may keep its nodes in other
    rows. They hold features that are already transformed, and they spell out default values and
    reverse edges, so a replay does not depend on the model to supply those.
    """
    steps = []
    for item in editor.record:
        step = _as_step(editor.draft, item) if isinstance(item, Edit) else item
        attributes = {name: sendable(values) for name, values in step.attributes.items()}
        steps.append(step._replace(attributes=attributes))
    return steps


def _as_step(draft: Overlay, edit: Edit) -> Step:
    if edit.kind is Kind.SET_GRAPH:
        values = {name: row.reshape(row.shape[1:]) for name, row in edit.attributes.items()}
        return Step(edit.kind, None, (), values)
    if edit.kind not in EDGE_KINDS:
        ids = draft.nodes[edit.store_key].ids.of(edit.rows)
        return Step(edit.kind, edit.store_key, (ids,), edit.attributes)
    source, _, target = edit.store_key
    sources = draft.nodes[source].ids.of(edit.edge_index[0])
    targets = draft.nodes[target].ids.of(edit.edge_index[1])
    keys = edit.keys.as_ids() if edit.keys else None
    return Step(edit.kind, edit.store_key, (sources, targets), edit.attributes, keys=keys)
