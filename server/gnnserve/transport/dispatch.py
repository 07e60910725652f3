"""What every RPC shares: readiness, the deadline, the status of a failure, and its latency."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

import grpc
from prometheus_client import Histogram

from gnnserve.errors import RequestError
from gnnserve.metrics import Metrics
from gnnserve.transport.service import Service
from gnnserve_client.wire import SERVICE
from gnnserve_client.wire.reasons import REASON_TRAILER, STATUS_CODES, Reason

log = logging.getLogger("gnnserve")

Method = Callable[[Service, bytes, float], Awaitable[bytes]]

_METHODS: dict[str, Method] = {"Predict": Service.predict, "Describe": Service.describe}

# A caller whose deadline passes cancels by its own clock, which may be a little ahead of ours.
_DEADLINE_SLACK_SECONDS = 0.01


class Dispatcher:
    def __init__(self, metrics: Metrics) -> None:
        self.service: Service | None = None  # None while warming up
        self._metrics = metrics

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {name: self._wrap(name, method) for name, method in _METHODS.items()}
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _wrap(self, name: str, method: Method) -> "grpc.RpcMethodHandler[bytes, bytes]":
        @cache
        def latency(code: grpc.StatusCode) -> Histogram:
            return self._metrics.request_seconds.labels(name, code.name)

        latency(grpc.StatusCode.OK)  # so that a rate over it starts from zero

        async def handle(payload: bytes, context: Any) -> bytes:
            started, remaining = time.monotonic(), context.time_remaining()
            deadline = math.inf if remaining is None else started + remaining
            code = grpc.StatusCode.OK
            try:
                if self.service is None:
                    raise RequestError("the server is warming up", Reason.NOT_SERVING)
                return await method(self.service, payload, deadline)
            except asyncio.CancelledError:
                expired = time.monotonic() + _DEADLINE_SLACK_SECONDS >= deadline
                code = grpc.StatusCode.DEADLINE_EXCEEDED if expired else grpc.StatusCode.CANCELLED
                raise
            except Exception as error:
                failure = _as_request_error(name, error)
                context.set_code(code := STATUS_CODES[failure.reason])
                context.set_details(str(failure))
                trailers = {REASON_TRAILER: failure.reason.value, **failure.trailers}
                context.set_trailing_metadata(tuple(trailers.items()))
                return b""
            finally:
                latency(code).observe(time.monotonic() - started)

        return grpc.unary_unary_rpc_method_handler(handle)


def _as_request_error(method: str, error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("%s failed", method, exc_info=error)
    return RequestError("internal error: the server's log has the cause", Reason.INTERNAL)
