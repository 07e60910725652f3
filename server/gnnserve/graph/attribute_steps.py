"""Each public function here checks a step that adds an attribute, and makes its edits.

The first edit gives every row the default. A second, ordinary edit sets the step's own values.
Every function raises RequestError if its step is not valid.
"""

import math
import re
from reprlib import repr as brief

import numpy as np

from gnnserve.graph.adjacency import pair_keys
from gnnserve.graph.editor import Editor, refuse, repeats
from gnnserve.graph.kernels import Array
from gnnserve.graph.matching import match_in_order
from gnnserve.graph.naming import find_edge_type, find_node_type, invalid
from gnnserve.graph.overlay import Edit, alive
from gnnserve.graph.store import GRAPH, Direction, StoreKey
from gnnserve.resources import free_host_bytes
from gnnserve_client.wire.changes import Kind, Step

_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_MAX_ROW_VALUES = 1 << 24
_ONE_ROW = np.zeros(1, np.int64)


def add_node_attribute(editor: Editor, step: Step) -> None:
    node_type = find_node_type(step.store_key, editor.draft.nodes, editor.draft)
    [rows] = editor.rows_of(step, [node_type])
    refuse(step.ids[0], repeats(rows), "given more than once")
    attributes = _declare(editor, step, node_type)
    editor.draft.apply(Edit(Kind.SET_FEATURES, node_type, rows, attributes))
    editor.record.append(step._replace(store_key=node_type))


def add_edge_attribute(editor: Editor, step: Step) -> None:
    edge_type = find_edge_type(step.store_key, editor.draft.edges, "the graph has")
    if len(step.ids[0]) != len(step.ids[1]):
        raise invalid("the sources and the targets must be as many")
    pairs = np.array(editor.rows_of(step, (edge_type.source, edge_type.target)))
    in_edges, edge_ids = editor.edges_of(edge_type, Direction.IN, np.unique(pairs[1]))
    oldest_first = edge_ids.argsort()
    places = match_in_order(pair_keys(*pairs), pair_keys(*in_edges)[oldest_first])
    refuse(step.ids[0], places < 0, "given with a target that no further edge leads to")
    attributes = _declare(editor, step, edge_type)
    rows = edge_ids[oldest_first[places]]
    editor.draft.apply(Edit(Kind.SET_EDGE_FEATURES, edge_type, rows, attributes, edge_index=pairs))
    editor.record.append(step._replace(store_key=edge_type))


def add_graph_attribute(editor: Editor, step: Step) -> None:
    as_rows = {name: value[None] for name, value in step.attributes.items()}
    attributes = _declare(editor, step._replace(attributes=as_rows), GRAPH)
    editor.draft.apply(Edit(Kind.SET_GRAPH, GRAPH, _ONE_ROW, attributes))
    editor.record.append(step)


def _declare(editor: Editor, step: Step, store_key: StoreKey) -> dict[str, Array]:
    """Add a step's attribute unless the graph has it, and return the step's checked values."""
    if len(step.attributes) != 1:
        raise invalid("it must have exactly one attribute")
    [(name, values)] = step.attributes.items()
    if name not in editor.draft.attributes_of(store_key):
        editor.draft.apply(_addition(editor, step, store_key, name, values.shape[1:]))
    return editor.constraints.checked(step._replace(from_log=True), store_key, editor.draft)


def _addition(
    editor: Editor, step: Step, store_key: StoreKey, name: str, row_shape: tuple[int, ...]
) -> Edit:
    assert step.declaration
    dtype, default = step.declaration
    if not name or name.startswith("_") or name in editor.draft.base.constants:
        raise invalid(f"an attribute cannot be called {brief(name)}")
    if not _DTYPE.fullmatch(dtype):
        raise invalid(f"the dtype is {brief(dtype)}, and must be NumPy's name for numbers")
    if default is not None and (default.shape != row_shape or store_key == GRAPH):
        raise invalid("the default must be one row, of a node's or an edge's attribute")
    rows = _ONE_ROW if store_key == GRAPH else alive(editor.draft.stores[store_key])
    row_values = math.prod(row_shape)
    nbytes = len(rows) * row_values * np.dtype(dtype).itemsize
    is_too_large = row_values > _MAX_ROW_VALUES or nbytes > free_host_bytes()
    if is_too_large and not editor.constraints.is_replay:
        raise invalid(f"{name} would not fit in memory")
    if default is not None:
        with np.errstate(all="ignore"):
            default = default.astype(dtype)
    first_value = np.zeros(row_shape, dtype) if default is None else default
    values = np.broadcast_to(first_value, (len(rows), *row_shape))
    return Edit(step.kind, store_key, rows, {name: values}, default=default)
