"""Answers questions in as few RPCs as the server's limits allow, all from one graph and model."""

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

_SMALL_CALL_IDS = 1024  # a call this small is sent without first asking for the limits


class Terms(NamedTuple):
    """What holds for all the questions of a call."""

    allow_missing: bool
    assuming: Change | None
    min_version: int


class _Part(NamedTuple):
    """A run of one question's items that fits in one request."""

    number: int  # of its question
    query: Query
    columns: Sequence[NodeIds]

    @property
    def num_ids(self) -> int:
        return len(self.columns[0]) * self.query._weight

    def ids_at(self, positions: Sequence[int]) -> list[Any]:
        return pick_across((*self.columns, *self.query._shared), positions)


class Fetcher:
    """Shared by threads without a lock: every field is replaced whole, and any value is valid."""

    def __init__(self, caller: Caller) -> None:
        self._rpc = caller.rpc
        self._limits: Limits | None = None
        self._specs: Specs = {}

    def describe(self, call: Call, min_version: int = 0) -> Flow[Description]:
        request = pb.DescribeRequest(min_version=min_version)
        response = yield from self._rpc(call, "Describe", request)
        description = decode_description(response)
        self._limits = description.limits
        return description

    def fetch(self, call: Call, queries: Sequence[Query], terms: Terms) -> Flow[list[Any]]:
        """A result for each question."""
        whole = [_Part(number, query, query._columns) for number, query in enumerate(queries)]
        if self._limits is None and sum(part.num_ids for part in whole) > _SMALL_CALL_IDS:
            yield from self.describe(call)
        assumed = pb.Change()
        if terms.assuming is not None:
            encode_change(terms.assuming, assumed)
        restarts, lenient = 0, terms.allow_missing
        while restarts <= call.retries:
            limits, specs = self._limits, dict(self._specs)
            parts = [each for part in whole for each in _split(part, limits, assumed.ByteSize())]
            # An error names one request's unknown ids at best. Answers can name them all.
            lenient = lenient or len(parts) > 1
            if len(groups := list(_grouped(parts, limits))) > 1:  # replicas' models may differ
                call.route[0] = pinned(call.route[0])
            chunks: list[Any] = []
            try:
                for group in groups:
                    requests = [p.query._request(p.columns, lenient, specs) for p in group]
                    for request in requests if terms.min_version else ():
                        request.min_version = terms.min_version
                    chunks += yield from self._ask(call, group, requests, assumed)
            except UnknownNodeError as error:
                if terms.assuming and error._step is not None:
                    error.ids = ids_at(terms.assuming, error._step, error._positions)
                    raise
                failed = parts[len(chunks)]
                if error._listed_all or lenient:
                    error.ids = failed.ids_at(error._positions)
                    raise
                lenient = True
                continue
            except InvalidRequestError as error:
                if error.reason != Reason.OVER_LIMIT:
                    raise
                if (yield from self.describe(call)).limits == limits:
                    raise
                continue
            if len({(chunk.graph_version, chunk.model_version) for chunk in chunks}) <= 1:
                if lenient and not terms.allow_missing:
                    _require_known(parts, chunks)
                by_query: list[list[Any]] = [[] for _ in queries]
                for part, chunk in zip(parts, chunks, strict=True):
                    by_query[part.number].append(chunk)
                results = [
                    q._result(c, call, specs) for q, c in zip(queries, by_query, strict=True)
                ]
                self._specs = specs
                return results
            restarts += 1
        raise UnavailableError("the graph or the model kept changing between this call's chunks")

    def _ask(
        self, call: Call, group: list[_Part], requests: list[Any], assumed: pb.Change
    ) -> Flow[list[Any]]:
        """One RPC, with a response for each part."""
        methods = [part.query._method for part in group]
        if len(group) == 1:
            mergeable = methods[0] in QUERY_FIELDS and not assumed.steps
            if assumed.steps:
                requests[0].assuming.CopyFrom(assumed)
            num_ids = group[0].num_ids * mergeable
            return [(yield from self._rpc(call, methods[0], requests[0], num_ids))]
        many = pb.PredictManyRequest(assuming=assumed if assumed.steps else None)
        for method, request in zip(methods, requests, strict=True):
            many.queries.add(**{QUERY_FIELDS[method]: request})
        try:
            reply = yield from self._rpc(call, "PredictMany", many, check=_raise_first_failure)
        except InvalidRequestError as error:
            if error.reason != Reason.OVER_LIMIT:
                raise
            middle = len(group) // 2  # the server also counts what a response needs besides rows
            first = yield from self._ask(call, group[:middle], requests[:middle], assumed)
            return first + (yield from self._ask(call, group[middle:], requests[middle:], assumed))
        return list(map(unpack, reply.outcomes))


def _raise_first_failure(reply: pb.PredictManyResponse) -> None:
    for outcome in map(unpack, reply.outcomes):
        if isinstance(outcome, grpc.RpcError):
            raise outcome


def _require_known(parts: list[_Part], chunks: list[Any]) -> None:
    missing = (getattr(chunk, "missing_positions", ()) for chunk in chunks)
    unknown = [id for part, at in zip(parts, missing, strict=True) if at for id in part.ids_at(at)]
    if unknown:
        raise UnknownNodeError(
            describe_unknown(unknown, len(unknown)), Reason.UNKNOWN_NODE, unknown
        )


def _split(whole: _Part, limits: Limits | None, other_bytes: int) -> list[_Part]:
    """An empty question is one part."""
    if limits is None or (count := len(whole.columns[0])) <= 1:
        return [whole]
    room = limits.max_message_bytes - ENVELOPE_BYTES - other_bytes
    room -= sum(len(ids) * _id_bytes(ids) for ids in whole.query._shared)
    fitting = room // sum(map(_id_bytes, whole.columns))
    size = max(1, min(limits.max_ids_per_call // whole.query._weight, fitting))
    if size >= count:
        return [whole]
    return [
        whole._replace(columns=[ids[start : start + size] for ids in whole.columns])
        for start in range(0, count, size)
    ]


def _id_bytes(ids: NodeIds) -> int:
    """Text takes up to 4 bytes a character, and 6 for its tag and length."""
    return 4 * max(map(len, ids), default=0) + 6 if isinstance(ids, list) else ids.itemsize


def _grouped(parts: list[_Part], limits: Limits | None) -> Iterator[list[_Part]]:
    """Runs of parts for one RPC each. Those of one question are apart for a reason."""
    group: list[_Part] = []
    ids = 0
    for part in parts:
        full = len(group) == MAX_QUERIES or (
            limits and ids + part.num_ids > limits.max_ids_per_call
        )
        if group and (full or group[-1].number == part.number):
            yield group
            group, ids = [], 0
        group.append(part)
        ids += part.num_ids
    if group:
        yield group
