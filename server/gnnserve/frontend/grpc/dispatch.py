"""What every RPC shares: its token, readiness, its deadline, and the status of a failure."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakSet

import grpc

from gnnserve.errors import RequestError
from gnnserve.frontend import kserve, writing
from gnnserve.frontend.auth import Auth
from gnnserve.frontend.context import Reporter, RequestContext
from gnnserve.frontend.grpc.health_service import Health
from gnnserve.frontend.service import Method, Service
from gnnserve_client.wire import REQUEST_ID_HEADER, SERVICE
from gnnserve_client.wire.reasons import REASON_TRAILER, Reason

HealthCheck: TypeAlias = Callable[
    [Service | None, bytes], bytes
]  # None unless the server is serving
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_METHODS: dict[str, Method] = {
    f"/{SERVICE}/Predict": Service.predict,
    f"/{SERVICE}/ScoreLinks": Service.score_links,
    f"/{SERVICE}/TopLinks": Service.top_links,
    f"/{SERVICE}/PredictMany": Service.predict_many,
    f"/{SERVICE}/PredictAll": Service.predict_all,
    f"/{SERVICE}/Describe": Service.describe,
    f"/{kserve.SERVICE}/ServerMetadata": kserve.server_metadata,
    f"/{kserve.SERVICE}/ModelMetadata": kserve.model_metadata,
    f"/{kserve.SERVICE}/ModelInfer": kserve.model_infer,
}
# These need leave to write, and shut the gate where the others pass through it.
_WRITES: dict[str, Method] = {
    f"/{SERVICE}/Update": writing.update,
    f"/{SERVICE}/Snapshot": writing.snapshot,
    f"/{SERVICE}/Reload": writing.reload,
}
# Like gRPC's own health checks, these need no token and are not counted.
_HEALTH_CHECKS: dict[str, HealthCheck] = {
    f"/{kserve.SERVICE}/ServerLive": kserve.server_live,
    f"/{kserve.SERVICE}/ServerReady": kserve.server_ready,
    f"/{kserve.SERVICE}/ModelReady": kserve.model_ready,
}


class Dispatcher(grpc.GenericRpcHandler):
    def __init__(self, auth: Auth, health: Health, reporter: Reporter) -> None:
        self.target: Service | None = None  # None while warming up
        self._auth, self._health, self._reporter = auth, health, reporter
        self._checks = {path: self._check(check) for path, check in _HEALTH_CHECKS.items()}
        self._answers = {path: self._answer(path, it) for path, it in (_METHODS | _WRITES).items()}
        self._tasks: WeakSet[asyncio.Task[Any]] = WeakSet()  # gRPC has one for each call.

    def calls_in_flight(self) -> list[asyncio.Task[Any]]:
        """A call is in flight from its headers until its response has been sent."""
        return [task for task in self._tasks if not task.done()]

    def service(self, call: grpc.HandlerCallDetails) -> "Handler | None":
        """gRPC asks this once it has a call's headers, and before it reads the request."""
        if task := asyncio.current_task():
            self._tasks.add(task)
        if not (answer := self._answers.get(path := call.method)):
            return self._checks.get(path)
        refusal = self._auth.refusal(call.invocation_metadata, writes=path in _WRITES)
        return self._refuse(path, refusal) if refusal else answer

    def _answer(self, path: str, method: Method) -> Handler:
        name, writes = path.rpartition("/")[2], path in _WRITES

        async def answer(payload: bytes, context: Any) -> bytes:
            remaining = context.time_remaining()
            deadline = math.inf if remaining is None else time.monotonic() + remaining
            exchange = RequestContext(name, context, deadline)
            # A PredictMany that gets as far as its queries reports each of them instead.
            counted = name != "PredictMany"
            try:
                if (target := self.target) is None:
                    raise RequestError("the server is warming up", Reason.NOT_SERVING)
                if writes:
                    response = await method(target, payload, exchange)
                else:
                    response = await target.read(method, payload, exchange)
            except asyncio.CancelledError:
                if counted:
                    self._reporter.cancelled(exchange)
                raise
            except Exception as error:
                return self._fail(exchange, error)
            if counted:
                self._reporter.succeeded(exchange)
            return response

        return grpc.unary_unary_rpc_method_handler(answer)

    def _refuse(self, path: str, error: RequestError) -> Handler:
        async def refuse(unread: object, context: Any) -> bytes:
            return self._fail(RequestContext(path.rpartition("/")[2], context, math.inf), error)

        # As a stream, a stranger's request is never taken into memory.
        return grpc.stream_unary_rpc_method_handler(refuse)

    def _check(self, check: HealthCheck) -> Handler:
        async def answer(payload: bytes, context: Any) -> bytes:
            return check(self.target if self._health.serving else None, payload)

        return grpc.unary_unary_rpc_method_handler(answer)

    def _fail(self, exchange: RequestContext, error: Exception) -> bytes:
        code, told = self._reporter.failed(exchange, error)
        trailers = {REASON_TRAILER: told.reason.value, REQUEST_ID_HEADER: exchange.request_id}
        exchange.context.set_code(code)
        exchange.context.set_details(str(told))
        exchange.context.set_trailing_metadata(tuple((trailers | told.trailers).items()))
        return b""
