"""What every RPC shares: readiness, the deadline, the status of a failure, and its latency."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from gnnserve.errors import RequestError
from gnnserve.metrics import Metrics
from gnnserve.transport.outcomes import OK, as_request_error, cancelled_code
from gnnserve.transport.service import Service
from gnnserve_client.wire import SERVICE
from gnnserve_client.wire.reasons import REASON_TRAILER, STATUS_CODES, Reason

Method = Callable[[Service, bytes, float], Awaitable[bytes]]

_METHODS: dict[str, Method] = {
    "Predict": Service.predict,
    "PredictMany": Service.predict_many,
    "PredictAll": Service.predict_all,
    "Describe": Service.describe,
}


class Dispatcher:
    def __init__(self, metrics: Metrics) -> None:
        self.service: Service | None = None  # None while warming up
        self._metrics = metrics

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {name: self._wrap(name, method) for name, method in _METHODS.items()}
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _wrap(self, name: str, method: Method) -> "grpc.RpcMethodHandler[bytes, bytes]":
        async def handle(payload: bytes, context: Any) -> bytes:
            started, remaining = time.monotonic(), context.time_remaining()
            deadline = math.inf if remaining is None else started + remaining
            code, refused = OK, False
            try:
                if self.service is None:
                    raise RequestError("the server is warming up", Reason.NOT_SERVING)
                return await method(self.service, payload, deadline)
            except asyncio.CancelledError:
                code = cancelled_code(deadline)
                raise
            except Exception as error:
                failure, refused = as_request_error(error), True
                context.set_code(code := STATUS_CODES[failure.reason])
                context.set_details(str(failure))
                trailers = {REASON_TRAILER: failure.reason.value, **failure.trailers}
                context.set_trailing_metadata(tuple(trailers.items()))
                return b""
            finally:
                # A PredictMany that got as far as its queries has counted each as a Predict.
                if name != "PredictMany" or refused:
                    self._metrics.observe(name, code.name, time.monotonic() - started)

        return grpc.unary_unary_rpc_method_handler(handle)
