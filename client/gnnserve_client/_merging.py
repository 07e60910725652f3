"""This module merges small calls that are waiting at the same moment into one RPC.

Reads go into a PredictMany, and updates into an UpdateMany. For a small call, the overhead of an
RPC is far greater than the server's work. Sending many calls in one RPC saves most of that
overhead.

Merging uses no timer. A client first lets its other threads or tasks that are ready to run add
their calls, and then sends all the waiting calls. Any number of merged RPCs may be in flight. This
module does no I/O, so both `Client` and `AsyncClient` use it.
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

# A PredictMany RPC can carry the requests of these RPCs, each inside a `pb.Query` message. This
# dict gives the field of `pb.Query` that holds each kind of request.
QUERY_FIELDS = {"Predict": "nodes", "ScoreLinks": "links"}

# A waiting caller that gets this value in place of a response must make its own RPC.
SEND_ALONE = object()


class Failure(grpc.RpcError):
    """A `Failure` is a gRPC error that is made by the SDK, and not by gRPC.

    For example, when one query in a merged RPC fails, the caller of that query gets a `Failure`.

    A `Failure` has the same methods as gRPC's own errors, so the code that retries errors and
    translates them need not tell the two apart.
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
        future: The caller waits on this future for the RPC's outcome, and cancels the future if it
            gives up. `AsyncClient` uses an `asyncio` future, and `Client` uses one from
            `concurrent.futures`.
    """

    rpc: Rpc
    future: Any

    def resolve(self, outcome: object) -> None:
        """Give the caller a response, a `Failure` or `SEND_ALONE`, if it is still waiting."""
        # Even a failure is passed with `set_result`, and not with `set_exception`. If the caller
        # never collected an exception from the future, asyncio would log it as an error.
        with suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
            self.future.set_result(outcome)


def group_waiters(waiters: list[Waiter]) -> Iterator[list[Waiter]]:
    """Yield groups of waiters, each of which one RPC can carry.

    A waiter is left out if its caller has already given up.
    """
    group: list[Waiter] = []
    num_ids = 0
    for waiter in sorted(waiters, key=_destination):
        if waiter.future.done():
            continue
        full = len(group) == _MAX_MERGED_CALLS or num_ids + waiter.rpc.num_ids > _MAX_MERGED_IDS
        if group and (full or _destination(waiter) != _destination(group[0])):
            yield group
            group = []
            num_ids = 0
        group.append(waiter)
        num_ids += waiter.rpc.num_ids
    if group:
        yield group


def _destination(waiter: Waiter) -> tuple[str, str]:
    return waiter.rpc.address, waiter.rpc.merged_method


def merge(group: list[Waiter]) -> Rpc:
    """Return one RPC that carries the requests of a group of waiters.

    The RPC lasts until the group's latest deadline. Each call has its own timeout and request id.
    """
    first = group[0].rpc
    is_update = first.method == "Update"
    request: Any = pb.UpdateManyRequest() if is_update else pb.PredictManyRequest()
    calls = request.calls if is_update else request.queries
    now = time.monotonic()
    for rpc, _ in group:
        field = "update" if is_update else QUERY_FIELDS[rpc.method]
        # The timeout is kept above 0, because the server would read 0 as "not set".
        seconds = max(rpc.deadline - now, 1e-9)
        call = calls.add(**{field: rpc.request}, timeout_seconds=seconds, request_id=rpc.request_id)
        if rpc.traceparent:
            call.traceparent = rpc.traceparent
    deadline = max(waiter.rpc.deadline for waiter in group)
    return Rpc(first.address, first.merged_method, request, deadline, first.request_id)


def deliver(group: list[Waiter], reply: Any) -> bool:
    """Give each waiter in a group its own outcome from the reply to their merged RPC.

    Return False if the server lacks that RPC's method, so that the client stops using it.
    """
    outcomes: list[object]
    supported = True
    if isinstance(reply, grpc.RpcError):
        supported = reply.code() is not grpc.StatusCode.UNIMPLEMENTED
        failure = Failure(reply.code(), reply.details() or "", reply.trailing_metadata())
        # The merged request may be over a server's limit although each request in it is not. In
        # that case, each caller sends its own request separately.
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
    """Return the response to one call of a merged RPC, or a `Failure` if the call failed."""
    kind = outcome.WhichOneof("kind")
    if kind != "failure":
        return getattr(outcome, kind or "nodes")
    message = outcome.failure
    trailers = [(REASON_TRAILER, message.reason), *message.details.items()]
    return Failure(_CODES.get(message.code, grpc.StatusCode.UNKNOWN), message.message, trailers)
