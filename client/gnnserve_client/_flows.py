"""What every operation of a client shares: a deadline, a request id, retries and its timing.

Nothing here does I/O, so it exists once for both clients. An operation is a flow of `_steps`.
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

_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 1.0
_MAX_TIMEOUT_SECONDS = 1e8  # three years. A far later deadline overflows in gRPC


class Call(NamedTuple):
    """One use of a client's method, which may take many RPCs. Times are on time.monotonic."""

    request_id: str
    started: float
    deadline: float
    retries: int
    route: list[str]  # the one address that its RPCs go to, until that fails

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


T = TypeVar("T")


class Caller:
    """Shared by threads without a lock: every field is replaced whole, and any value is valid."""

    def __init__(
        self, address: str | Sequence[str], timeout: float, retries: int, registry: Any
    ) -> None:
        self.router = Router(address)
        self._watchdog = Watchdog(self.router) if self.router.may_reach_several else None
        if not isinstance(retries, int) or retries < 0:
            raise InvalidRequestError(f"retries must be 0 or more, not {retries!r}")
        self._timeout, self._retries = _checked(timeout), retries
        self._series = None if registry is None else round_trip_series(registry)
        self._id_prefix, self._serial = secrets.token_hex(8), itertools.count(1)

    def call(
        self, method: str, timeout: float | None, operation: Callable[..., Flow[T]], *arguments: Any
    ) -> Flow[T]:
        """Run `operation(call, *arguments)`. `method` names it in the histogram."""
        started, code = time.monotonic(), "CANCELLED"  # unless it runs to an end
        deadline = started + (self._timeout if timeout is None else _checked(timeout))
        request_id = f"{self._id_prefix}-{next(self._serial)}"
        call = Call(request_id, started, deadline, self._retries, [self.router.next()])
        try:
            result = yield from operation(call, *arguments)
            code = "OK"
            return result
        except GnnServeError as error:
            error.request_id, code = error.request_id or call.request_id, code_of(error)
            raise
        finally:
            if self._series:
                self._series(method, code).observe(call.seconds)

    def rpc(
        self,
        call: Call,
        method: str,
        request: Any,
        num_ids: int = 0,
        check: Callable[[Any], None] | None = None,
    ) -> Flow[Any]:
        """Make one RPC. All are safe to repeat, so one that found no server or no room is retried.

        A retry tries every address, and only the step from one round to the next has a pause.
        `check` may raise a `grpc.RpcError` that it finds within the response.
        """
        attempt = 0
        errors: dict[str, GnnServeError] = {}  # of this round, by address
        while True:
            address = call.route[0]
            try:
                rpc = Rpc(address, method, request, call.deadline, call.request_id, num_ids)
                reply = (yield from self._watchdog.watch(rpc)) if self._watchdog else (yield rpc)
                if check:
                    check(reply)
                return reply
            except grpc.RpcError as failure:
                errors[address] = error = translate(failure, address)
            self.router.failed(address, error)
            if not isinstance(error, UnavailableError | OverloadedError) or not call.retries:
                raise error
            call.route[0] = self.router.next(besides=errors)
            if call.route[0] not in errors:
                continue
            # What a server has said tells more than that another could not be reached.
            error, errors = next((each for each in errors.values() if each.reason), error), {}
            ceiling = min(_FIRST_BACKOFF_SECONDS * 2 ** min(attempt, 16), _MAX_BACKOFF_SECONDS)
            pause = random.uniform(ceiling / 2, ceiling)
            if attempt == call.retries or time.monotonic() + pause >= call.deadline:
                raise error
            attempt += 1
            yield pause


def _checked(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InvalidRequestError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return min(timeout, _MAX_TIMEOUT_SECONDS)
