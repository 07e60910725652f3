"""This module holds `Description`, which `Client.describe` returns, and its parts.

The fields that concern changes to the graph, such as `accepts` and `writable`, have defaults and
are ignored by `==`. So a caller can leave them out when it builds, for example, a `NodeType` to
compare with the server's.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gnnserve_client._prediction import OutputSpec
from gnnserve_client.wire import DEFAULT_MODEL, pb

_ID_KINDS = {pb.ID_KIND_INTEGER: "integer", pb.ID_KIND_TEXT: "text"}


@dataclass(frozen=True)
class Attribute:
    """An `Attribute` describes an array of node or edge features, or a pair's value.

    Attributes:
        dtype: This is NumPy's name for the type of the elements, such as "float32".
        shape: This is the shape of the row for one node or edge.
        optional: If true, a caller may leave the attribute out, because it has a default.
    """

    dtype: str
    shape: tuple[int, ...]
    optional: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class NodeType:
    """A `NodeType` describes one type of node in the served graph.

    Attributes:
        id_kind: The ids of these nodes are either "integer" or "text".
        output: This says how to read a node's output. It is None if the type has no outputs.
        accepts: These are the names of the methods of `Change` that are allowed for this type.
        transformed: If true, a change gives raw values for `x`, and the server passes them through
            the transform that was packed with the model.
        outputs: These are all of the type's outputs, by name. `output` is the first of them.
    """

    num_nodes: int
    id_kind: str
    attributes: dict[str, Attribute]
    output: OutputSpec | None
    accepts: tuple[str, ...] = field(default=(), compare=False)
    transformed: bool = field(default=False, compare=False)
    outputs: dict[str, OutputSpec] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class EdgeType:
    """An `EdgeType` describes one type of directed edge in the served graph.

    Attributes:
        accepts: These are the names of the methods of `Change` that are allowed for this type.
        reverse: This names another edge type, which holds the same edges in the opposite direction,
            such as "rev_buys" for "buys". It is None if the graph has no such type.
        key_kind: The edges' keys are "integer" or "text". It is None until an edge has had a key.
        outputs: The model gives these outputs for each edge, by name.
    """

    num_edges: int
    attributes: dict[str, Attribute]
    accepts: tuple[str, ...] = field(default=(), compare=False)
    reverse: tuple[str, str, str] | None = field(default=None, compare=False)
    key_kind: str | None = field(default=None, compare=False)
    outputs: dict[str, OutputSpec] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class LinkType:
    """A `LinkType` describes one type of node pair that the server can score.

    Attributes:
        decoder: This is "dot", "cosine", or the path of the model's own decoder.
        shape: This is the shape of one pair's score. It is empty if a score is one number.
        attributes: The decoder also takes these values of each pair.
    """

    decoder: str
    shape: tuple[int, ...]
    attributes: dict[str, Attribute] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Limits:
    """These are the server's limits on one RPC, and on all waiting RPCs together.

    The client splits a large call into several RPCs to stay within these limits.
    """

    max_ids_per_call: int
    max_message_bytes: int
    max_queue_nodes: int


@dataclass(frozen=True)
class Description:
    """A `Description` says what a server serves, how it computes outputs, and within which limits.

    Attributes:
        plan: This names the way that outputs are computed, such as "layered" or "whole".
        plan_reason: This says why the server chose that plan.
        hops: A node can affect the outputs of nodes up to this many hops away. It is None if the
            model's receptive field has no such bound.
        fanout: The server samples this many neighbours of a node at each hop. It is None if the
            server does not sample, so that outputs are exact.
        node_types: The node types are keyed by name. A homogeneous graph has one, named "node".
        edge_types: The edge types are keyed by (source, relation, target).
        link_types: The types of pair that can be scored are keyed by (source, relation, target).
        writable: This is true if the server keeps a log of changes, and so accepts `update`.
        exactness: This is "proven" if the model's operations show that its outputs equal those on
            the whole graph. It is "tested" if only trials show that, and `plan_reason` then says
            why. It is "sampled" if the server has a `fanout`, and "" if the server is too old to
            say.
        compiled: This is true if outputs are computed from the model's recorded operations, on just
            the rows that need them. It is false if the server calls the model itself.
        graph_attributes: These values belong to the whole graph, and `Change.set_graph` can replace
            them. Each shape is that of the whole value.
        model: This is the name of the model that is described.
        models: These are the names of all the models on this graph.
    """

    server_version: str
    model_version: str
    graph_version: int
    device: str
    plan: str
    plan_reason: str
    hops: int | None
    fanout: tuple[int, ...] | None
    node_types: dict[str, NodeType]
    edge_types: dict[tuple[str, str, str], EdgeType]
    limits: Limits
    link_types: dict[tuple[str, str, str], LinkType] = field(default_factory=dict)
    writable: bool = field(default=False, compare=False)
    exactness: str = field(default="", compare=False)
    compiled: bool = field(default=False, compare=False)
    graph_attributes: dict[str, Attribute] = field(default_factory=dict, compare=False)
    model: str = field(default=DEFAULT_MODEL, compare=False)
    models: tuple[str, ...] = field(default=(DEFAULT_MODEL,), compare=False)


def decode_description(message: pb.DescribeResponse) -> Description:
    limits = message.limits
    return Description(
        server_version=message.server_version,
        model_version=message.model_version,
        graph_version=message.graph_version,
        device=message.device,
        plan=message.plan,
        plan_reason=message.plan_reason,
        hops=message.hops if message.HasField("hops") else None,
        fanout=tuple(message.fanout) or None,
        node_types={spec.name: _node_type(spec) for spec in message.node_types},
        edge_types={_triple(spec): _edge_type(spec) for spec in message.edge_types},
        limits=Limits(limits.max_ids_per_call, limits.max_message_bytes, limits.max_queue_nodes),
        link_types={
            _triple(spec.edge_type): LinkType(
                spec.decoder, tuple(spec.shape), _attributes(spec.attributes)
            )
            for spec in message.link_types
        },
        writable=message.writable,
        exactness=message.exactness,
        compiled=message.compiled,
        graph_attributes=_attributes(message.graph_attributes),
        model=message.model or DEFAULT_MODEL,
        models=tuple(message.models) or (DEFAULT_MODEL,),
    )


def _node_type(spec: pb.NodeTypeSpec) -> NodeType:
    return NodeType(
        num_nodes=spec.num_nodes,
        id_kind=_ID_KINDS.get(spec.id_kind, "integer"),
        attributes=_attributes(spec.attributes),
        output=OutputSpec._of(spec.output) if spec.HasField("output") else None,
        accepts=tuple(spec.accepts),
        transformed=spec.transformed,
        outputs=_outputs(spec.outputs),
    )


def _edge_type(spec: pb.EdgeTypeSpec) -> EdgeType:
    return EdgeType(
        num_edges=spec.num_edges,
        attributes=_attributes(spec.attributes),
        accepts=tuple(spec.accepts),
        reverse=_triple(spec.reverse) if spec.HasField("reverse") else None,
        key_kind=_ID_KINDS.get(spec.key_kind),
        outputs=_outputs(spec.outputs),
    )


def _outputs(specs: Iterable[pb.OutputSpec]) -> dict[str, OutputSpec]:
    return {spec.name: OutputSpec._of(spec) for spec in specs}


def _triple(name: pb.EdgeTypeName | pb.EdgeTypeSpec) -> tuple[str, str, str]:
    return name.source, name.relation, name.target


def _attributes(specs: Iterable[pb.AttributeSpec]) -> dict[str, Attribute]:
    return {spec.name: Attribute(spec.dtype, tuple(spec.shape), spec.optional) for spec in specs}
