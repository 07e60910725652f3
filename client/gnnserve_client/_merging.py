"""Merges small reads that are waiting at the same moment into one PredictMany RPC.

A unary RPC costs far more than the look-up that it carries. Nothing here waits for company: a
client flushes as soon as its other runnable callers have had their turn, and any number of
merged RPCs may be in flight. This module does no I/O, and serves both clients.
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

QUERY_FIELDS = {"Predict": "nodes", "ScoreLinks": "links"}  # of a Query, by the RPC it stands for
SEND_ALONE = object()  # in place of a response: the caller should make its own RPC


class Failure(grpc.RpcError):
    """One caller's share of a merged RPC, in the form that its own RPC would have failed in."""

    def __init__(self, code: grpc.StatusCode, details: str, trailers: Any = ()) -> None:
        super().__init__(code, details, trailers)
        self._code, self._details, self._trailers = code, details, trailers

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def trailing_metadata(self) -> Any:
        return self._trailers


def expired() -> Failure:
    return Failure(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")


class Waiter(NamedTuple):
    rpc: Rpc
    future: Any  # of asyncio or of concurrent.futures. Its caller cancels it on giving up

    def settle(self, outcome: object) -> None:
        # A failure is a result here, so that one which nobody collects is not logged.
        with suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
            self.future.set_result(outcome)


def groups(waiters: list[Waiter]) -> Iterator[list[Waiter]]:
    """Those still waiting, in runs that each fit in one RPC to one address."""
    group: list[Waiter] = []
    ids = 0
    for waiter in sorted(waiters, key=lambda waiter: waiter.rpc.address):
        if waiter.future.done():
            continue
        full = len(group) == _MAX_MERGED_CALLS or ids + waiter.rpc.num_ids > _MAX_MERGED_IDS
        if group and (full or waiter.rpc.address != group[0].rpc.address):
            yield group
            group, ids = [], 0
        group.append(waiter)
        ids += waiter.rpc.num_ids
    if group:
        yield group


def merge(group: list[Waiter]) -> Rpc:
    """The RPC lasts until the latest deadline. Each query carries its own, and its own id."""
    request, now = pb.PredictManyRequest(), time.monotonic()
    for rpc, _ in group:
        asked, seconds = {QUERY_FIELDS[rpc.method]: rpc.request}, max(rpc.deadline - now, 1e-9)
        request.queries.add(**asked, timeout_seconds=seconds, request_id=rpc.request_id)
    first, deadline = group[0].rpc, max(waiter.rpc.deadline for waiter in group)
    return Rpc(first.address, "PredictMany", request, deadline, first.request_id)


def deliver(group: list[Waiter], reply: pb.PredictManyResponse | grpc.RpcError) -> bool:
    """Give each waiter its outcome. Returns False if the server has no PredictMany."""
    outcomes: list[object]
    supported = True
    if isinstance(reply, grpc.RpcError):
        supported = reply.code() is not grpc.StatusCode.UNIMPLEMENTED
        failure = Failure(reply.code(), reply.details() or "", reply.trailing_metadata())
        # What is too large together may well be answered apart.
        too_large = translate(failure, "").reason == Reason.OVER_LIMIT
        outcomes = [SEND_ALONE if too_large or not supported else copy.copy(failure) for _ in group]
    elif len(reply.outcomes) == len(group):
        outcomes = list(map(unpack, reply.outcomes))
    else:
        outcomes = [SEND_ALONE] * len(group)
    for waiter, outcome in zip(group, outcomes, strict=True):
        waiter.settle(outcome)
    return supported


def unpack(outcome: pb.Outcome) -> Any:
    """A query's response, or its `Failure`."""
    if (kind := outcome.WhichOneof("kind")) != "failure":
        return getattr(outcome, kind or "nodes")
    message = outcome.failure
    trailers = [(REASON_TRAILER, message.reason), *message.details.items()]
    return Failure(_CODES.get(message.code, grpc.StatusCode.UNKNOWN), message.message, trailers)
