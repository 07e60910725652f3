"""These queries show what the graph holds: the attributes of some nodes, and a node's edges."""

import hashlib
import re
from abc import abstractmethod
from typing import Any, TypeAlias

import numpy as np

from gnnserve.engine.jobs import in_one_slice
from gnnserve.errors import RequestError
from gnnserve.frontend.queries import Query, decoded_ids
from gnnserve.graph.edge_search import edges_at, keys_of
from gnnserve.graph.kernels import Indices
from gnnserve.graph.naming import find_edge_type, find_node_type, find_rows, invalid, unknown_ids
from gnnserve.graph.store import Direction, EdgeType, StoreKey, traversals
from gnnserve.graph.view import GraphView
from gnnserve_client.wire import ENVELOPE_BYTES, pb
from gnnserve_client.wire.ids import count_ids, encode_ids
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import encode_tensor, sendable

_DEFAULT_EDGES = 1000
_DIRECTIONS = {
    pb.DIRECTION_UNSPECIFIED: Direction.IN,
    pb.DIRECTION_IN: Direction.IN,
    pb.DIRECTION_OUT: Direction.OUT,
    pb.DIRECTION_BOTH: Direction.BOTH,
}
_TOKEN = re.compile(r"(\d{1,18})\.([0-9a-f]{16})", re.ASCII)

# A value takes at most this many bytes in a response.
_VALUE_BYTES = 8

# The scheduler counts one of these queries as this share of a batch.
_SLICE_SIZE = 1 / 32

# A `_Group` holds the type, the ids and the `edge_index` of a node's edges in one direction.
_Group: TypeAlias = tuple[EdgeType, Indices, Indices]


class _GraphQuery(Query):
    """This base class reads on the engine thread, because the features may be on a GPU."""

    needs_engine = True

    def count_targets(self) -> float:
        return 0

    def _is_cached(self) -> bool:
        return False

    async def _fill(self, response: Any) -> None:
        def write() -> None:
            self._write(response)

        await self._model.run(self._read, lambda _: in_one_slice(write), _SLICE_SIZE)
        if response.ByteSize() > self._room_bytes:
            raise self._too_large()

    @abstractmethod
    def _write(self, response: Any) -> None: ...

    @property
    def _room_bytes(self) -> int:
        return self._model.config.max_message_size - ENVELOPE_BYTES

    def _row_bytes(self, store_key: StoreKey) -> int:
        arrays = self._read.view.structure.stores[store_key].attributes.values()
        return _VALUE_BYTES * sum(int(np.prod(array.shape[1:])) for array in arrays)

    def _too_large(self) -> RequestError:
        message = "the answer is over --max-message-size: ask for less at a time"
        return RequestError(message, Reason.OVER_LIMIT)


class GetNodesQuery(_GraphQuery):
    request: pb.GetNodesRequest

    def _start(self) -> None:
        structure = self._read.view.structure
        self._require_within_limit(count_ids(self.request.ids))
        self._node_type = find_node_type(self.request.node_type, structure.nodes, structure)
        ids = decoded_ids(self.request.ids)
        self._rows = find_rows(structure, self._node_type, ids)
        if len(missing := np.flatnonzero(self._rows < 0)):
            raise unknown_ids([ids], missing)
        if len(self._rows) * self._row_bytes(self._node_type) > 2 * self._room_bytes:
            raise self._too_large()  # This is certain even if every value is a float32.

    def _write(self, response: pb.GetNodesResponse) -> None:
        view = self._read.view
        _write_attributes(view, self._node_type, self._rows, response, self.request.raw_outputs)
        response.feature_names.extend(self._model.servable.feature_names.get(self._node_type, ()))


class GetEdgesQuery(_GraphQuery):
    """A `GetEdgesQuery` lists one page of a node's edges.

    A page token holds the number of edges before the page, and a hash that stands for them. So it
    stays valid, on any replica, as long as those earlier edges stay as they were.
    """

    request: pb.GetEdgesRequest

    def _start(self) -> None:
        request = self.request
        view = self._read.view
        structure = view.structure
        node_type = find_node_type(request.node_type, structure.nodes, structure)
        self._row = one_row(view, node_type, request.id, "id")
        if request.direction not in _DIRECTIONS:
            raise invalid(f"direction is {request.direction}, which is not one of the directions")
        ways = traversals(tuple(structure.edges), _DIRECTIONS[request.direction])
        self._ways = [way for way in ways if way[2] == node_type]
        asked = request.edge_type.source, request.edge_type.relation, request.edge_type.target
        if any(asked):
            usable = {edge_type: None for edge_type, *_ in self._ways}
            chosen = find_edge_type(asked, usable, "this node can have in this direction")
            self._ways = [way for way in self._ways if way[0] == chosen]

    def _write(self, response: pb.GetEdgesResponse) -> None:
        view = self._read.view
        self._groups: list[_Group] = []
        far_ends = []
        for edge_type, direction, _, far_type in self._ways:
            far_rows, edge_ids = self._edges_of(edge_type, direction)
            ends = [far_rows, np.full(len(far_rows), self._row)]
            edge_index = np.array(ends if direction is Direction.IN else ends[::-1])
            self._groups.append((edge_type, edge_ids, edge_index))
            far_ends.append(view.structure.nodes[far_type].ids.identities(far_rows))
        self._far_ends = np.concatenate([np.zeros(0, np.int64), *far_ends])

        response.num_edges = len(self._far_ends)
        start = self._start_of_page()
        stop = min(start + self._page_size(), response.num_edges)
        if stop < response.num_edges:
            response.next_page_token = f"{stop}.{self._hash_of_first(stop)}"
        self._write_between(start, stop, response, raw=self.request.raw_outputs)

    def _write_between(self, start: int, stop: int, into: pb.GetEdgesResponse, raw: bool) -> None:
        for edge_type, edge_ids, edge_index in self._groups:
            part = slice(max(start, 0), max(stop, 0))
            if len(edge_ids[part]):
                edges = edge_type, edge_ids[part], edge_index[:, part]
                write_edges(self._read.view, *edges, into.edges.add(), raw=raw)
            start -= len(edge_ids)
            stop -= len(edge_ids)

    def _hash_of_first(self, count: int) -> str:
        """Hash the question, and the far ends of the first `count` edges.

        The last of those edges is hashed whole, because its key and its attributes show whether
        parallel edges have moved up in the list.
        """
        question = [(*edge_type, direction.name) for edge_type, direction, *_ in self._ways]
        last = pb.GetEdgesResponse()
        self._write_between(count - 1, count, last, raw=True)
        digest = hashlib.blake2b(repr(question).encode(), digest_size=8)
        digest.update(self._far_ends[:count].tobytes())
        digest.update(last.SerializeToString(deterministic=True))
        return digest.hexdigest()

    def _edges_of(self, edge_type: EdgeType, direction: Direction) -> tuple[Indices, Indices]:
        """Return the far ends and the ids of the node's edges, with the oldest first."""
        far_rows, edge_ids = edges_at(self._read.view.structure, edge_type, direction, self._row)
        order = edge_ids.argsort()
        lists_both = self.request.direction == pb.DIRECTION_BOTH
        if lists_both and direction is Direction.OUT and edge_type.source == edge_type.target:
            order = order[far_rows[order] != self._row]  # A self-loop is listed as incoming.
        return far_rows[order], edge_ids[order]

    def _page_size(self) -> int:
        widest = max((self._row_bytes(edge_type) for edge_type, *_ in self._ways), default=0)
        # Half of the message is left for ids and keys.
        fitting = self._room_bytes // 2 // (widest + 3 * _VALUE_BYTES)
        limit = self.request.limit or _DEFAULT_EDGES
        return max(min(limit, fitting, self._model.config.max_ids_per_call), 1)

    def _start_of_page(self) -> int:
        if not self.request.page_token:
            return 0
        match = _TOKEN.fullmatch(self.request.page_token)
        if not match or match[2] != self._hash_of_first(int(match[1])):
            raise invalid(
                "page_token is not valid for this id, direction and edge_type, or the edges on the"
                " earlier pages have changed. Start again from the first page"
            )
        return int(match[1])


def one_row(
    view: GraphView, node_type: str, message: pb.NodeIds, field: str, position: int = 0
) -> int:
    """Return the row of the one id in a field, which is at `position` among the request's ids."""
    if count_ids(message) != 1:
        raise invalid(f"{field} must hold one id, and holds {count_ids(message):,}")
    ids = decoded_ids(message)
    [row] = find_rows(view.structure, node_type, ids)
    if row < 0:
        raise unknown_ids([ids] * (position + 1), np.array([position]))
    return int(row)


def write_edges(
    view: GraphView,
    edge_type: EdgeType,
    edge_ids: Indices,
    edge_index: Indices,
    into: pb.Edges,
    *,
    raw: bool,
) -> None:
    """Describe some edges of one type, whose ids must be ascending."""
    nodes = view.structure.nodes
    into.edge_type.CopyFrom(pb.EdgeTypeName(**edge_type._asdict()))
    encode_ids(nodes[edge_type.source].ids.of(edge_index[0]), into.sources, raw=raw)
    encode_ids(nodes[edge_type.target].ids.of(edge_index[1]), into.targets, raw=raw)
    if keys := keys_of(view.structure.edges[edge_type], edge_ids):
        encode_ids(keys.as_ids(), into.keys, raw=raw)
        into.keyed_positions.extend(edge_ids.searchsorted(keys.edge_ids).tolist())
    _write_attributes(view, edge_type, edge_ids, into, raw)


def _write_attributes(
    view: GraphView,
    store_key: StoreKey,
    rows: Indices,
    into: pb.Edges | pb.GetNodesResponse,
    raw: bool,
) -> None:
    for name in view.structure.stores[store_key].attributes:
        values = view.features.read(store_key, name, rows)
        encode_tensor(sendable(values), into.attributes[name], raw=raw)
