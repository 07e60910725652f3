"""The steps of a change as both sides hold them, to and from the Change message."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import NodeIds, decode_ids, encode_ids
from gnnserve_client.wire.tensors import decode_tensor, encode_tensor

MAX_STEPS = 10_000


class Kind(StrEnum):
    ADD_NODES = "add_nodes"
    SET_FEATURES = "set_features"
    REMOVE_NODES = "remove_nodes"
    ADD_EDGES = "add_edges"
    REMOVE_EDGES = "remove_edges"


NODE_KINDS = (Kind.ADD_NODES, Kind.SET_FEATURES, Kind.REMOVE_NODES)
EDGE_KINDS = (Kind.ADD_EDGES, Kind.REMOVE_EDGES)

_LENIENCE = {Kind.ADD_NODES: "exist_ok", Kind.REMOVE_EDGES: "missing_ok"}


class Step(NamedTuple):
    kind: Kind
    store_key: (
        Any  # a node type, or (source, relation, target). An empty name is left to the server
    )
    ids: tuple[NodeIds, ...]  # the nodes, or the sources and the targets
    attributes: dict[str, NDArray[Any]]
    undirected: bool | None = None
    lenient: bool = False  # exist_ok, or missing_ok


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
    """Raises ValueError if the message is malformed."""
    steps = []
    for number, step in enumerate(change.steps, 1):
        try:
            steps.append(_decoded(step))
        except ValueError as error:
            raise ValueError(f"step {number}: {error}") from None
    return steps


def _decoded(step: pb.Step) -> Step:
    if (field := step.WhichOneof("kind")) is None:
        raise ValueError(f"it must set one of {', '.join(Kind)}")
    kind, message = Kind(field), getattr(step, field)
    attributes = {k: decode_tensor(v) for k, v in getattr(message, "attributes", {}).items()}
    lenient = kind in _LENIENCE and getattr(message, _LENIENCE[kind])
    if kind in NODE_KINDS:
        return Step(kind, message.node_type, (decode_ids(message.ids),), attributes, None, lenient)
    name, ends = message.edge_type, (decode_ids(message.sources), decode_ids(message.targets))
    undirected = message.undirected if message.HasField("undirected") else None
    return Step(
        kind, (name.source, name.relation, name.target), ends, attributes, undirected, lenient
    )
