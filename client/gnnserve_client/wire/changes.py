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


NODE_KINDS = (Kind.ADD_NODES, Kind.SET_FEATURES, Kind.REMOVE_NODES)
EDGE_KINDS = (Kind.ADD_EDGES, Kind.REMOVE_EDGES)

# A *lenient* step skips an item that would otherwise be an error, such as a new node that already
# exists. For each kind of step that can be lenient, this dict names the flag in its message.
_LENIENCE = {Kind.ADD_NODES: "exist_ok", Kind.REMOVE_EDGES: "missing_ok"}


class Step(NamedTuple):
    """A `Step` is one part of a change, in the form that both the SDK and the server hold it.

    Attributes:
        store_key: This is a node type, or an edge type as (source, relation, target). The server
            infers any name that is left empty.
        ids: A step on nodes has one list of ids. A step on edges has the sources and the targets.
        undirected: If true, the step also applies to each edge in the opposite direction. It is
            None if the caller did not say.
        lenient: This stands for `exist_ok` when adding nodes, and `missing_ok` when removing edges.
    """

    kind: Kind
    store_key: Any
    ids: tuple[NodeIds, ...]
    attributes: dict[str, NDArray[Any]]
    undirected: bool | None = None
    lenient: bool = False


def encode_steps(steps: Iterable[Step], into: pb.Change) -> None:
    for step in steps:
        message = getattr(into.steps.add(), step.kind)
        message.SetInParent()
        if step.kind in NODE_KINDS:
            message.node_type = step.store_key
            encode_ids(step.ids[0], message.ids)
        else:
            name = message.edge_type
            name.source, name.relation, name.target = step.store_key
            encode_ids(step.ids[0], message.sources)
            encode_ids(step.ids[1], message.targets)
        for key, values in step.attributes.items():
            encode_tensor(values, message.attributes[key], raw=True)
        if step.undirected is not None:
            message.undirected = step.undirected
        if step.lenient:
            setattr(message, _LENIENCE[step.kind], True)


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
    if kind in NODE_KINDS:
        return Step(kind, message.node_type, (decode_ids(message.ids),), attributes, None, lenient)
    type_name = message.edge_type
    edge_type = (type_name.source, type_name.relation, type_name.target)
    sources = decode_ids(message.sources)
    targets = decode_ids(message.targets)
    undirected = message.undirected if message.HasField("undirected") else None
    return Step(kind, edge_type, (sources, targets), attributes, undirected, lenient)
