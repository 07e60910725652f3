"""This module merges small reads that are waiting at the same moment into one PredictMany RPC.

A unary RPC costs far more than the look-up that it carries. Merging uses no timer: a client sends
the waiting reads as soon as its other runnable threads or tasks have had a chance to add theirs.
Any number of merged RPCs may be in flight. This module does no I/O, so both clients use it.
"""

import asyncio
import concurrent.futures
import copy
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from gnnserve_client._errors import translate
from gnnserve_client._steps import Rpc
from gnnserve_client.wire import pb
from gnnserve_client.wire.reasons import REASON_TRAILER, Reason

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_MAX_MERGED_IDS = 4096
_MAX_MERGED_CALLS = 64

# For each RPC that PredictMany can carry, this names the field of `pb.Query` for its request.
QUERY_FIELDS = {"Predict": "nodes", "ScoreLinks": "links"}

# A waiting caller that gets this value in place of a response must make its own RPC.
SEND_ALONE = object()


class Failure(grpc.RpcError):
    """A `Failure` is a gRPC error that the SDK makes itself, as for one query of a merged RPC.

    It has the methods of gRPC's own errors, so it is retried and translated in the same way.
    """

    def __init__(self, code: grpc.StatusCode, details: str, trailers: Any = ()) -> None:
        super().__init__(code, details, trailers)
        self._code = code
        self._details = details
        self._trailers = trailers

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def trailing_metadata(self) -> Any:
        return self._trailers


def expired() -> Failure:
    return Failure(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")


class Waiter(NamedTuple):
    """A `Waiter` is an RPC that is waiting to be merged with others.

    Attributes:
        future: The caller waits on this future for its outcome, and cancels it on giving up. It
            comes from `asyncio` or from `concurrent.futures`.
    """

    rpc: Rpc
    future: Any

    def resolve(self, outcome: object) -> None:
        """Give the caller a response, a `Failure` or `SEND_ALONE`, if it is still waiting."""
        # A failure is set as a result too, because asyncio logs an exception that nobody collects.
        with suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
            self.future.set_result(outcome)


def group_waiters(waiters: list[Waiter]) -> Iterator[list[Waiter]]:
    """Yield the waiters that have not given up, in groups that each fit one RPC to one address."""
    group: list[Waiter] = []
    num_ids = 0
    for waiter in sorted(waiters, key=lambda waiter: waiter.rpc.address):
        if waiter.future.done():
            continue
        full = len(group) == _MAX_MERGED_CALLS or num_ids + waiter.rpc.num_ids > _MAX_MERGED_IDS
        if group and (full or waiter.rpc.address != group[0].rpc.address):
            yield group
            group = []
            num_ids = 0
        group.append(waiter)
        num_ids += waiter.rpc.num_ids
    if group:
        yield group


def merge(group: list[Waiter]) -> Rpc:
    """Return one PredictMany RPC that carries the requests of a group of waiters.

    The RPC lasts until the group's latest deadline. Each query has its own timeout and request id.
    """
    request = pb.PredictManyRequest()
    now = time.monotonic()
    for rpc, _ in group:
        query = {QUERY_FIELDS[rpc.method]: rpc.request}
        # The timeout is kept above 0, because the server would read 0 as "not set".
        seconds = max(rpc.deadline - now, 1e-9)
        request.queries.add(**query, timeout_seconds=seconds, request_id=rpc.request_id)
    first = group[0].rpc
    deadline = max(waiter.rpc.deadline for waiter in group)
    return Rpc(first.address, "PredictMany", request, deadline, first.request_id)


def deliver(group: list[Waiter], reply: pb.PredictManyResponse | grpc.RpcError) -> bool:
    """Give each waiter its outcome of a merged RPC. Return whether the server has PredictMany."""
    outcomes: list[object]
    supported = True
    if isinstance(reply, grpc.RpcError):
        supported = reply.code() is not grpc.StatusCode.UNIMPLEMENTED
        failure = Failure(reply.code(), reply.details() or "", reply.trailing_metadata())
        # Requests that are over a limit together may still succeed one by one.
        too_large = translate(failure, "").reason == Reason.OVER_LIMIT
        if too_large or not supported:
            outcomes = [SEND_ALONE] * len(group)
        else:
            outcomes = [copy.copy(failure) for _ in group]
    elif len(reply.outcomes) == len(group):
        outcomes = list(map(unpack, reply.outcomes))
    else:
        outcomes = [SEND_ALONE] * len(group)
    for waiter, outcome in zip(group, outcomes, strict=True):
        waiter.resolve(outcome)
    return supported


def unpack(outcome: pb.Outcome) -> Any:
    """Return the response to one query of a PredictMany RPC, or a `Failure` if the query failed."""
    kind = outcome.WhichOneof("kind")
    if kind != "failure":
        return getattr(outcome, kind or "nodes")
    message = outcome.failure
    trailers = [(REASON_TRAILER, message.reason), *message.details.items()]
    return Failure(_CODES.get(message.code, grpc.StatusCode.UNKNOWN), message.message, trailers)
