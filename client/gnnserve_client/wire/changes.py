"""This module defines the steps of a change, and converts them to and from the Change message."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import NodeIds, decode_ids, encode_ids
from gnnserve_client.wire.tensors import decode_tensor, encode_tensor

MAX_STEPS = 10_000


class Kind(StrEnum):
    """A `Kind` says what a step does. Its value is the name of its field in the Step message."""

    ADD_NODES = "add_nodes"
    SET_FEATURES = "set_features"
    REMOVE_NODES = "remove_nodes"
    ADD_EDGES = "add_edges"
    REMOVE_EDGES = "remove_edges"
    REMOVE_EDGES_BY_KEY = "remove_edges_by_key"
    SET_EDGE_FEATURES = "set_edge_features"
    REMOVE_EDGES_BEFORE = "remove_edges_before"
    ADD_TO_FEATURES = "add_to_features"
    SET_GRAPH = "set_graph"
    ERASE_NODES = "erase_nodes"
    ADD_NODE_ATTRIBUTE = "add_node_attribute"
    ADD_EDGE_ATTRIBUTE = "add_edge_attribute"
    ADD_GRAPH_ATTRIBUTE = "add_graph_attribute"


NODE_KINDS = (
    Kind.ADD_NODES,
    Kind.SET_FEATURES,
    Kind.REMOVE_NODES,
    Kind.ADD_TO_FEATURES,
    Kind.ERASE_NODES,
)
EDGE_KINDS = (
    Kind.ADD_EDGES,
    Kind.REMOVE_EDGES,
    Kind.REMOVE_EDGES_BY_KEY,
    Kind.SET_EDGE_FEATURES,
    Kind.REMOVE_EDGES_BEFORE,
)
ATTRIBUTE_KINDS = (Kind.ADD_NODE_ATTRIBUTE, Kind.ADD_EDGE_ATTRIBUTE, Kind.ADD_GRAPH_ATTRIBUTE)

# For each kind of step, these fields of its message hold the lists in `Step.ids`.
ID_FIELDS = {
    Kind.ADD_NODES: ("ids",),
    Kind.SET_FEATURES: ("ids",),
    Kind.REMOVE_NODES: ("ids",),
    Kind.ADD_TO_FEATURES: ("ids",),
    Kind.ERASE_NODES: ("digests",),
    Kind.ADD_EDGES: ("sources", "targets"),
    Kind.REMOVE_EDGES: ("sources", "targets"),
    Kind.REMOVE_EDGES_BY_KEY: ("keys",),
    Kind.SET_EDGE_FEATURES: ("keys",),
    Kind.REMOVE_EDGES_BEFORE: (),
    Kind.SET_GRAPH: (),
    Kind.ADD_NODE_ATTRIBUTE: ("ids",),
    Kind.ADD_EDGE_ATTRIBUTE: ("sources", "targets"),
    Kind.ADD_GRAPH_ATTRIBUTE: (),
}

# A *lenient* step skips an item that would otherwise be an error, such as a new node that already
# exists. For each kind of step that can be lenient, this dict names the flag in its message.
_LENIENCE = {
    Kind.ADD_NODES: "exist_ok",
    Kind.REMOVE_EDGES: "missing_ok",
    Kind.REMOVE_EDGES_BY_KEY: "missing_ok",
    Kind.SET_EDGE_FEATURES: "missing_ok",
}


class Declaration(NamedTuple):
    """A `Declaration` gives a new attribute's NumPy dtype, and its default row if it has one."""

    dtype: str
    default: NDArray[Any] | None


class Step(NamedTuple):
    """A `Step` is one part of a change, in the form that both the SDK and the server hold it.

    Attributes:
        store_key: This is a node type, or an edge type as (source, relation, target). The server
            infers any name that is left empty. It is None for a step on the whole graph.
        ids: These lists say which nodes or edges the step is about. `ID_FIELDS` names them.
        attributes: These are the step's values by name. For `remove_edges_before`, the one value is
            the threshold.
        undirected: If true, the step also applies to each edge in the opposite direction. It is
            None if the caller did not say.
        lenient: This stands for `exist_ok` when adding nodes, and otherwise for `missing_ok`.
        keys: These are the keys of the edges that the step adds, if they have any.
        from_log: If true, another server has accepted the step. So `x` has been through its
            transform already, and the keys have been checked.
        declaration: This is set in a step that adds an attribute.
    """

    kind: Kind
    store_key: Any
    ids: tuple[NodeIds, ...]
    attributes: dict[str, NDArray[Any]]
    undirected: bool | None = None
    lenient: bool = False
    keys: NodeIds | None = None
    from_log: bool = False
    declaration: Declaration | None = None

    @property
    def size(self) -> int:
        """Return the number of nodes or edges that the step lists."""
        return len(self.ids[0]) if self.ids else 0


def encode_steps(steps: Iterable[Step], into: pb.Change) -> None:
    for step in steps:
        message = getattr(into.steps.add(), step.kind)
        message.SetInParent()
        if isinstance(step.store_key, str):
            message.node_type = step.store_key
        elif step.store_key:
            name = message.edge_type
            name.source, name.relation, name.target = step.store_key
        for field, ids in zip(ID_FIELDS[step.kind], step.ids, strict=True):
            encode_ids(ids, getattr(message, field))
        for key, values in step.attributes.items():
            encode_tensor(values, message.attributes[key], raw=True)
        if step.undirected is not None:
            message.undirected = step.undirected
        if step.lenient:
            setattr(message, _LENIENCE[step.kind], True)
        if step.keys is not None:
            encode_ids(step.keys, message.keys)
        if step.from_log:
            message.from_log = True
        if step.declaration:
            message.declaration.dtype, default = step.declaration
            if default is not None:
                encode_tensor(default, message.declaration.default, raw=True)


def decode_steps(change: pb.Change) -> list[Step]:
    """Return the steps in a Change message, or raise a ValueError that names a malformed step."""
    steps = []
    for number, step in enumerate(change.steps, 1):
        try:
            steps.append(_decoded(step))
        except ValueError as error:
            raise ValueError(f"step {number}: {error}") from None
    return steps


def _decoded(step: pb.Step) -> Step:
    field = step.WhichOneof("kind")
    if field is None:
        raise ValueError(f"it must set one of {', '.join(Kind)}")
    kind = Kind(field)
    message = getattr(step, field)
    tensors = getattr(message, "attributes", {})
    attributes = {name: decode_tensor(tensor) for name, tensor in tensors.items()}
    lenient = kind in _LENIENCE and getattr(message, _LENIENCE[kind])
    ids = tuple([decode_ids(getattr(message, field)) for field in ID_FIELDS[kind]])
    from_log = getattr(message, "from_log", False)
    store_key = getattr(message, "node_type", None)
    if type_name := getattr(message, "edge_type", None):
        store_key = (type_name.source, type_name.relation, type_name.target)
    if kind in ATTRIBUTE_KINDS:
        declared = message.declaration
        default = decode_tensor(declared.default) if declared.HasField("default") else None
        declaration = Declaration(declared.dtype, default)
        return Step(kind, store_key, ids, attributes, declaration=declaration)
    if kind not in EDGE_KINDS:
        return Step(kind, store_key, ids, attributes, lenient=lenient, from_log=from_log)

    undirected = message.undirected if message.HasField("undirected") else None
    has_keys = kind is Kind.ADD_EDGES and message.HasField("keys")
    keys = decode_ids(message.keys) if has_keys else None
    return Step(kind, store_key, ids, attributes, undirected, lenient, keys, from_log)
