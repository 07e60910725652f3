"""This module holds what `get_nodes`, `get_edges` and `explain` ask, and what they return."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from gnnserve_client._arguments import (
    EdgeTypeName,
    checked_count,
    checked_ids,
    checked_name,
    checked_node_type,
    checked_rows,
    edge_type_message,
)
from gnnserve_client._errors import InvalidRequestError
from gnnserve_client._flows import Call
from gnnserve_client._result import Result, joined
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import as_list, decode_ids, encode_ids
from gnnserve_client.wire.tensors import encode_tensor

_DIRECTIONS = {"in": pb.DIRECTION_IN, "out": pb.DIRECTION_OUT, "both": pb.DIRECTION_BOTH}


class NodeRecords(Result):
    """`NodeRecords` holds what the server stores for some nodes, in the order asked for.

    Attributes:
        attributes: Each attribute's name maps to an array with a row for each id.
        feature_names: These are the names of the columns of `x`, if any were packed.
    """

    def __init__(self, request: pb.GetNodesRequest, reply: pb.GetNodesResponse, call: Call) -> None:
        super().__init__([reply], call)
        self.ids: list[Any] = as_list(decode_ids(request.ids))
        self.attributes = _arrays(reply.attributes)
        self.feature_names = list(reply.feature_names)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"NodeRecords({len(self)} nodes, attributes={list(self.attributes)})"


@dataclass(frozen=True, eq=False)
class Edge:
    """An `Edge` is one directed edge of the served graph.

    Attributes:
        key: This is the edge's key, or None if it has none.
        attributes: Each attribute's name maps to this edge's row of it.
    """

    source: Any
    target: Any
    edge_type: tuple[str, str, str]
    key: Any
    attributes: dict[str, Any]


class Edges(list[Edge]):
    """`Edges` is a list of some of a node's edges, all from one version of the graph.

    Attributes:
        total: The node has this many edges of the asked kind, over all pages.
        next_page_token: Pass this as `page_token` to get the next page. It is None on the last.
    """

    def __init__(self, request: pb.GetEdgesRequest, reply: pb.GetEdgesResponse, call: Call) -> None:
        super().__init__(edge for message in reply.edges for edge in _edges(message))
        self.total: int = reply.num_edges
        self.next_page_token = reply.next_page_token or None
        self.graph_version: int = reply.graph_version


@dataclass(frozen=True, eq=False)
class EdgeEffect(Edge):
    """An `EdgeEffect` is an edge, and `without` is the exact output with that edge removed."""

    without: float


@dataclass(frozen=True)
class FeatureEffect:
    """A `FeatureEffect` is one feature value of one node.

    Attributes:
        column: This is the value's place in the node's flattened row of `attribute`.
        name: This is that column's name, or None if none was packed.
        mean: This is the column's mean over all nodes of the type.
        without: This is the exact output with `value` set to `mean`.
    """

    id: Any
    node_type: str
    attribute: str
    column: int
    name: str | None
    value: float
    mean: float
    without: float


class Explanation(Result):
    """An `Explanation` lists the edges and the feature values that matter most to one number.

    Attributes:
        column: This is the place of the explained number in the flattened answer.
        output: This is that number, raw, as the model gives it.
        edges, features: In each list, the entry that moves `output` the most comes first.
        tried_every_edge, tried_every_feature: If one of these is false, the server has tried only
            the likeliest, and may have missed a stronger one. What it lists is exact in any case.
    """

    def __init__(self, request: pb.ExplainRequest, reply: pb.ExplainResponse, call: Call) -> None:
        super().__init__([reply], call)
        self.column: int = reply.column
        self.output: float = reply.output
        self.edges = [
            EdgeEffect(**vars(edge), without=effect.without)
            for effect in reply.edges
            for edge in _edges(effect.edge)
        ]
        self.features = [_feature_effect(effect) for effect in reply.features]
        self.tried_every_edge: bool = reply.tried_every_edge
        self.tried_every_feature: bool = reply.tried_every_feature

    def __repr__(self) -> str:
        counts = f"{len(self.edges)} edges, {len(self.features)} features"
        return f"Explanation(column={self.column}, output={self.output:g}, {counts})"


def nodes_request(ids: Iterable[Any], node_type: str | None) -> pb.GetNodesRequest:
    request = pb.GetNodesRequest(node_type=checked_node_type(node_type))
    encode_ids(checked_ids(ids), request.ids)
    return request


def edges_request(
    id: Any,
    node_type: str | None,
    edge_type: EdgeTypeName,
    direction: str,
    limit: int,
    page_token: str | None,
) -> pb.GetEdgesRequest:
    if not isinstance(direction, str) or direction not in _DIRECTIONS:
        raise InvalidRequestError(f"direction must be 'in', 'out' or 'both', not {direction!r}")
    if not isinstance(page_token, str | None):
        raise InvalidRequestError(f"page_token must be a next_page_token, not {page_token!r}")
    request = pb.GetEdgesRequest(
        node_type=checked_node_type(node_type),
        edge_type=edge_type_message(edge_type),
        direction=_DIRECTIONS[direction],
        limit=checked_count("limit", limit, 1),
        page_token=page_token,
    )
    encode_ids(checked_ids([id]), request.id)
    return request


def explain_request(
    ends: list[Any],
    node_type: str | None,
    edge_type: EdgeTypeName,
    column: int | None,
    top: int,
    undirected: bool,
    output: str | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> pb.ExplainRequest:
    """Ask about the node in `ends`, or about the link from its first node to its second."""
    request = pb.ExplainRequest(
        node_type=checked_node_type(node_type),
        edge_type=edge_type_message(edge_type),
        column=None if column is None else checked_count("column", column, 0),
        top=checked_count("top", top, 1),
        undirected=bool(undirected),
        output=checked_name("output", output),
    )
    for name, rows in checked_rows(attributes, 1, "pair").items():
        encode_tensor(rows, request.attributes[name], raw=True)
    for end, message in zip(ends, (request.id, request.target), strict=False):
        encode_ids(checked_ids([end]), message)
    return request


def asked_ids(request: Any, positions: list[int]) -> list[Any]:
    """Return the ids at some positions in one of this module's requests."""
    fields = [name for name in ("ids", "id", "target") if hasattr(request, name)]
    ids = [id for name in fields for id in as_list(decode_ids(getattr(request, name)))]
    return [ids[position] for position in positions]


def _arrays(tensors: Mapping[str, pb.Tensor]) -> dict[str, NDArray[Any]]:
    return {name: joined([tensors[name]]) for name in sorted(tensors)}


def _edges(message: pb.Edges) -> list[Edge]:
    name = message.edge_type
    edge_type = name.source, name.relation, name.target
    keys = dict(zip(message.keyed_positions, as_list(decode_ids(message.keys)), strict=True))
    arrays = _arrays(message.attributes)
    sources = as_list(decode_ids(message.sources))
    targets = as_list(decode_ids(message.targets))
    edges = []
    for position, (source, target) in enumerate(zip(sources, targets, strict=True)):
        attributes = {name: array[position] for name, array in arrays.items()}
        edges.append(Edge(source, target, edge_type, keys.get(position), attributes))
    return edges


def _feature_effect(message: pb.FeatureEffect) -> FeatureEffect:
    [id] = as_list(decode_ids(message.id))
    return FeatureEffect(
        id,
        message.node_type,
        message.attribute,
        message.column,
        message.name or None,
        message.value,
        message.mean,
        message.without,
    )
