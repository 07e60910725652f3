"""This module gives every call of a client its deadline, request id, retries and latency metric.

The code here is written as flows, which are generators that leave all I/O to a sender (see
`_steps`). The blocking client and the asyncio client therefore share it.
"""

import itertools
import math
import random
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import grpc

from gnnserve_client._errors import (
    GnnServeError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    code_of,
    translate,
)
from gnnserve_client._histogram import round_trip_series
from gnnserve_client._routing import Router
from gnnserve_client._steps import Flow, Rpc
from gnnserve_client._watchdog import Watchdog
from gnnserve_client.wire.tracing import current_tracer, end_span, start_span, traceparent_of

_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 1.0

# Timeouts are capped at about three years, because a far later deadline overflows in gRPC.
_MAX_TIMEOUT_SECONDS = 1e8


class Call(NamedTuple):
    """A `Call` is one use of a client's method, which may take many RPCs.

    Attributes:
        started: The call began at this moment on the clock of `time.monotonic`.
        deadline: The call must end by this moment on the same clock.
        route: This list holds the one address that the call's RPCs go to. It is a list so that a
            retry can replace the address in place.
        traceparent: This header continues the call's trace. It is empty if there is none.
    """

    request_id: str
    started: float
    deadline: float
    retries: int
    route: list[str]
    traceparent: str = ""

    @property
    def seconds(self) -> float:
        """Return the time that has passed since the call began."""
        return time.monotonic() - self.started


T = TypeVar("T")


class Caller:
    """A `Caller` starts a client's calls, and retries their RPCs across the client's addresses.

    Threads share a `Caller` without a lock. Its attributes are set only once, and taking the next
    number from the counter of request ids is atomic.
    """

    def __init__(
        self, address: str | Sequence[str], timeout: float, retries: int, registry: Any
    ) -> None:
        self.router = Router(address)
        self._watchdog = Watchdog(self.router) if self.router.may_reach_several else None
        if not isinstance(retries, int) or retries < 0:
            raise InvalidRequestError(f"retries must be 0 or more, not {retries!r}")
        self._timeout = _checked_timeout(timeout)
        self._retries = retries
        self._series = None if registry is None else round_trip_series(registry)
        self._id_prefix = secrets.token_hex(8)
        self._serial = itertools.count(1)

    def call(
        self, method: str, timeout: float | None, operation: Callable[..., Flow[T]], *arguments: Any
    ) -> Flow[T]:
        """Run `operation(call, *arguments)` with a new `Call`, and return its result.

        If the client has a Prometheus registry, the duration is recorded under the label `method`.
        """
        started = time.monotonic()
        deadline = started + (self._timeout if timeout is None else _checked_timeout(timeout))
        request_id = f"{self._id_prefix}-{next(self._serial)}"
        tracer = current_tracer()
        span = start_span(tracer, f"gnnserve.{method}", "CLIENT") if tracer else None
        traceparent = traceparent_of(span) if span else ""
        call = Call(request_id, started, deadline, self._retries, [self.router.next()], traceparent)
        # A call that neither returns nor raises a GnnServeError is recorded as cancelled.
        code = "CANCELLED"
        try:
            result = yield from operation(call, *arguments)
            code = "OK"
            return result
        except GnnServeError as error:
            error.request_id = error.request_id or call.request_id
            code = code_of(error)
            raise
        finally:
            if self._series:
                self._series(method, code).observe(call.seconds)
            if span:
                end_span(span, code, request_id)

    def rpc(
        self,
        call: Call,
        method: str,
        request: Any,
        num_ids: int = 0,
        check: Callable[[Any], None] | None = None,
    ) -> Flow[Any]:
        """Make one RPC and return its response, or raise its failure as a `GnnServeError`.

        Every RPC is safe to repeat, so one that finds its server unavailable or overloaded is
        retried. Retries go in rounds. A round tries each address once with no pause, and the
        pause between rounds grows exponentially.

        Args:
            num_ids: Give the number of ids in the request to let a small RPC be merged with those
                of other calls. With the default of 0, the RPC is never merged.
            check: This function is called with the response, to look for a failure inside it. For
                example, a PredictMany response may report that one query failed. If the function
                raises a `grpc.RpcError`, the whole RPC counts as having failed.
        """
        attempt = 0
        errors_by_address: dict[str, GnnServeError] = {}
        while True:
            address = call.route[0]
            try:
                rpc = Rpc(
                    address,
                    method,
                    request,
                    call.deadline,
                    call.request_id,
                    num_ids,
                    call.traceparent,
                )
                if self._watchdog:
                    reply = yield from self._watchdog.watch(rpc)
                else:
                    reply = yield rpc
                if check:
                    check(reply)
                return reply
            except grpc.RpcError as failure:
                error = translate(failure, address)
            errors_by_address[address] = error
            self.router.failed(address, error)
            if not isinstance(error, UnavailableError | OverloadedError) or not call.retries:
                raise error
            call.route[0] = self.router.next(besides=errors_by_address)
            if call.route[0] not in errors_by_address:
                continue

            # Every address has now failed once, so choose which error to report. Prefer an error
            # that has a `reason`, because a server sent it. Such an error tells the caller more
            # than a failure to connect does.
            error = next((other for other in errors_by_address.values() if other.reason), error)
            pause = _backoff_seconds(attempt)
            if attempt == call.retries or time.monotonic() + pause >= call.deadline:
                raise error
            errors_by_address = {}
            attempt += 1
            yield pause


def _backoff_seconds(attempt: int) -> float:
    """Return a random pause before a retry, under a ceiling that doubles with each attempt."""
    ceiling = min(_FIRST_BACKOFF_SECONDS * 2 ** min(attempt, 16), _MAX_BACKOFF_SECONDS)
    return random.uniform(ceiling / 2, ceiling)


def _checked_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InvalidRequestError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return min(timeout, _MAX_TIMEOUT_SECONDS)
