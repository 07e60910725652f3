"""This module sends a call's queries in RPCs that fit within the server's limits.

A query that is too large for one request is split into *parts*. The response to one part is called
a *chunk*. Parts of different queries can travel together as a *group*, and each group is one RPC.

All the chunks of a call must come from the same version of the graph and the same version of the
model. If either version changes between two chunks, the whole call starts again.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import grpc

from gnnserve_client._change import Change, encode_change, ids_at
from gnnserve_client._description import Description, Limits, decode_description
from gnnserve_client._errors import InvalidRequestError, UnavailableError, UnknownNodeError
from gnnserve_client._flows import Call, Caller
from gnnserve_client._merging import QUERY_FIELDS, unpack
from gnnserve_client._queries import Query, Specs
from gnnserve_client._routing import pinned
from gnnserve_client._steps import Flow
from gnnserve_client.wire import ENVELOPE_BYTES, MAX_QUERIES, pb
from gnnserve_client.wire.ids import NodeIds, describe_unknown, pick_across
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import encode_tensor

# A call with at most this many ids is sent without first asking the server for its limits.
_SMALL_CALL_IDS = 1024


class ReadOptions(NamedTuple):
    """These options apply to every query of one call. `Client.predict` explains them."""

    allow_missing: bool
    assuming: Change | None
    min_version: int
    model: str


class _Part(NamedTuple):
    """A `_Part` is a slice of one query's nodes or pairs, which is sent in one request.

    Attributes:
        query_number: This is the position of the query among the call's queries.
        columns: These are the part's ids, sliced from the query's `_columns`. A query for nodes has
            one list of ids, and a query for links has the sources and the targets.
        start: This is the position of the part's first item in the query.
    """

    query_number: int
    query: Query
    columns: Sequence[NodeIds]
    start: int = 0

    @property
    def num_ids(self) -> int:
        """Return how many ids this part counts as, towards the server's limit for one RPC."""
        return len(self.columns[0]) * self.query._ids_per_item

    def ids_at(self, positions: Sequence[int]) -> list[Any]:
        """Return the ids at some positions in this part's request.

        The server reports an unknown id by its position, and not by its value.
        """
        return pick_across((*self.columns, *self.query._shared), positions)


class Fetcher:
    """A `Fetcher` gets the answers to queries from the server.

    Between calls, it caches the server's limits, and the shape and class names of each node type's
    outputs.

    Threads share a `Fetcher` without a lock. That is safe because a cached value is always replaced
    whole, never edited. If a thread uses a value that is out of date, the server's response shows
    this, and the value is refreshed.
    """

    def __init__(self, caller: Caller) -> None:
        self._rpc = caller.rpc
        self._limits: dict[str, Limits] = {}  # Each model has limits of its own.
        self._specs: Specs = {}

    def describe(self, call: Call, model: str = "", min_version: int = 0) -> Flow[Description]:
        """Return the server's description, and cache the limits in it."""
        request = pb.DescribeRequest(min_version=min_version, model=model)
        response = yield from self._rpc(call, "Describe", request)
        description = decode_description(response)
        self._limits[model] = description.limits
        return description

    def fetch(self, call: Call, queries: Sequence[Query], options: ReadOptions) -> Flow[list[Any]]:
        """Return a result for each query, all from one version of the graph and of the model."""
        unsplit = [_Part(number, query, query._columns) for number, query in enumerate(queries)]
        model = options.model
        if model not in self._limits and sum(part.num_ids for part in unsplit) > _SMALL_CALL_IDS:
            yield from self.describe(call, model)
        assumed = pb.Change()
        if options.assuming is not None:
            encode_change(options.assuming, assumed)

        # A *strict* request fails if it has an unknown id. A *lenient* request succeeds, and the
        # response lists the positions of the unknown ids.
        lenient = options.allow_missing
        restarts = 0
        while restarts <= call.retries:
            limits = self._limits.get(model)
            specs = dict(self._specs)
            parts: list[_Part] = []
            for whole in unsplit:
                parts += _split(whole, limits, assumed.ByteSize())
            if len(parts) > 1:
                # The error that the caller gets should list every unknown id. With strict requests,
                # the call would stop at the first part that has an unknown id, and miss those in
                # later parts. So every part is sent as a lenient request.
                lenient = True
            groups = list(_grouped(parts, limits))
            if len(groups) > 1:
                # Replicas may serve different models, so one server must answer all of this call's
                # RPCs. `pinned` ensures this even if the address leads to several servers.
                call.route[0] = pinned(call.route[0])

            chunks: list[Any] = []
            try:
                for group in groups:
                    requests = _requests(group, lenient, specs, options)
                    chunks += yield from self._send_group(call, group, requests, assumed)
            except UnknownNodeError as error:
                if options.assuming and error._step is not None:
                    error.ids = ids_at(options.assuming, error._step, error._positions)
                    raise
                failed_part = parts[len(chunks)]
                if error._listed_all or lenient:
                    error.ids = failed_part.ids_at(error._positions)
                    raise
                # The error's list of unknown ids was cut short, so ask again with `lenient` set.
                # The server then lists every unknown id in its response, instead of failing.
                lenient = True
                continue
            except InvalidRequestError as error:
                if error.reason != Reason.OVER_LIMIT:
                    raise
                # The server found a request too large. Fetch the server's limits, and split the
                # queries again if the cached limits were missing or out of date. If the limits are
                # unchanged, the same requests would fail again.
                description = yield from self.describe(call, model)
                if description.limits == limits:
                    raise
                continue

            versions = {(chunk.graph_version, chunk.model_version) for chunk in chunks}
            if len(versions) <= 1:
                if lenient and not options.allow_missing:
                    _require_known(parts, chunks)
                results = _results(call, queries, parts, chunks, model, specs)
                self._specs = specs
                return results
            restarts += 1
        raise UnavailableError("the graph or the model kept changing between this call's chunks")

    def _send_group(
        self, call: Call, group: list[_Part], requests: list[Any], assumed: pb.Change
    ) -> Flow[list[Any]]:
        """Send the requests of a group's parts in one RPC, and return a response for each part.

        If the server finds a group of several parts too large, each half is sent on its own.
        """
        if len(group) == 1:
            part = group[0]
            request = requests[0]
            # An RPC may be merged with the RPCs of other calls only if `num_ids` is above 0. It
            # stays 0 for a what-if, and for a method that PredictMany cannot carry.
            num_ids = 0
            if assumed.steps:
                request.assuming.CopyFrom(assumed)
            elif part.query._method in QUERY_FIELDS:
                num_ids = part.num_ids
            response = yield from self._rpc(call, part.query._method, request, num_ids)
            return [response]

        many = pb.PredictManyRequest(assuming=assumed if assumed.steps else None)
        for part, request in zip(group, requests, strict=True):
            field = QUERY_FIELDS[part.query._method]
            many.queries.add(**{field: request})
        try:
            reply = yield from self._rpc(call, "PredictMany", many, check=_raise_first_failure)
        except InvalidRequestError as error:
            if error.reason != Reason.OVER_LIMIT:
                raise
            # The group is within the server's limit on ids, but the reply can still be too large.
            # Each query's response adds some bytes of its own besides its rows, and the server
            # counts those bytes too. So send each half of the group separately.
            middle = len(group) // 2
            first = yield from self._send_group(call, group[:middle], requests[:middle], assumed)
            second = yield from self._send_group(call, group[middle:], requests[middle:], assumed)
            return first + second
        return list(map(unpack, reply.outcomes))


def _requests(group: list[_Part], lenient: bool, specs: Specs, options: ReadOptions) -> list[Any]:
    """Build the request message for each part of a group."""
    requests = []
    for part in group:
        request = part.query._request(part.columns, lenient, options.model, specs)
        if options.min_version:
            request.min_version = options.min_version
        if options.model:
            request.model = options.model
        for name, rows in part.query._attributes.items():
            own_rows = rows[part.start : part.start + len(part.columns[0])]
            encode_tensor(own_rows, request.attributes[name], raw=True)
        requests.append(request)
    return requests


def _results(
    call: Call,
    queries: Sequence[Query],
    parts: list[_Part],
    chunks: list[Any],
    model: str,
    specs: Specs,
) -> list[Any]:
    """Return one result for each query, by joining the responses to that query's parts."""
    chunks_by_query: list[list[Any]] = [[] for _ in queries]
    for part, chunk in zip(parts, chunks, strict=True):
        chunks_by_query[part.query_number].append(chunk)
    results = []
    for query, query_chunks in zip(queries, chunks_by_query, strict=True):
        results.append(query._result(query_chunks, call, model, specs))
    return results


def _raise_first_failure(reply: pb.PredictManyResponse) -> None:
    for outcome in map(unpack, reply.outcomes):
        if isinstance(outcome, grpc.RpcError):
            raise outcome


def _require_known(parts: list[_Part], chunks: list[Any]) -> None:
    """Raise UnknownNodeError if any response reports a missing id. The error lists them all."""
    unknown: list[Any] = []
    for part, chunk in zip(parts, chunks, strict=True):
        if not part.query._skips_missing:
            unknown += part.ids_at(chunk.missing_positions)
    if unknown:
        raise UnknownNodeError(
            describe_unknown(unknown, len(unknown)), Reason.UNKNOWN_NODE, unknown
        )


def _split(whole: _Part, limits: Limits | None, change_bytes: int) -> list[_Part]:
    """Split a whole query into parts that each fit the server's limits on ids and on bytes.

    `change_bytes` is the size of the caller's `assuming` change. Every request carries that change,
    which leaves less room for ids. A query stays in one part if it is empty, or if the server's
    limits are not known yet.
    """
    if limits is None:
        return [whole]
    num_items = len(whole.columns[0])
    if num_items <= 1:
        return [whole]
    free_bytes = limits.max_message_bytes - ENVELOPE_BYTES - change_bytes
    free_bytes -= sum(len(ids) * _id_bytes(ids) for ids in whole.query._shared)
    row_bytes = sum(rows[0].nbytes for rows in whole.query._attributes.values())
    most_by_bytes = free_bytes // (sum(map(_id_bytes, whole.columns)) + row_bytes)
    most_by_ids = limits.max_ids_per_call // whole.query._ids_per_item
    size = max(1, min(most_by_ids, most_by_bytes))
    if size >= num_items:
        return [whole]
    return [
        whole._replace(columns=[ids[start : start + size] for ids in whole.columns], start=start)
        for start in range(0, num_items, size)
    ]


def _id_bytes(ids: NodeIds) -> int:
    """Return the most bytes that any one of these ids can take in a request."""
    if isinstance(ids, list):
        # A text id takes up to 4 bytes for each character, plus up to 6 bytes in all for its
        # protobuf tag and length.
        return 4 * max(map(len, ids), default=0) + 6
    return ids.itemsize


def _grouped(parts: list[_Part], limits: Limits | None) -> Iterator[list[_Part]]:
    """Yield groups of consecutive parts, each group to be sent as one RPC.

    Two parts of the same query never share a group. The query was split because it was too large
    for one RPC, and putting its parts together again would undo the split.
    """
    group: list[_Part] = []
    num_ids = 0
    for part in parts:
        too_many_ids = limits and num_ids + part.num_ids > limits.max_ids_per_call
        full = too_many_ids or len(group) == MAX_QUERIES
        if group and (full or group[-1].query_number == part.query_number):
            yield group
            group = []
            num_ids = 0
        group.append(part)
        num_ids += part.num_ids
    if group:
        yield group
