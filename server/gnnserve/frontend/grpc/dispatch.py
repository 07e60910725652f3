"""The dispatcher leads each RPC to its handler.

It checks the token, parses the request, serialises the response, and turns an error into a status.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

import grpc
from google.protobuf.message import DecodeError, Message

from gnnserve.config import Config
from gnnserve.errors import RequestError
from gnnserve.frontend.auth import Auth
from gnnserve.frontend.context import Reporter, RequestContext
from gnnserve.frontend.grpc.health_service import Health
from gnnserve.frontend.grpc.parsing import parse
from gnnserve.frontend.kserve import SERVICE as KSERVE
from gnnserve.frontend.kserve import adapter
from gnnserve.frontend.kserve import open_inference_pb2 as oip
from gnnserve.frontend.rpcs import CARRIERS, KSERVE_RPCS, RPCS, Rpc, warming_up
from gnnserve.frontend.service import Service
from gnnserve_client.wire import REQUEST_ID_HEADER, SERVICE
from gnnserve_client.wire.reasons import REASON_TRAILER

GrpcHandler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"


class HealthCheck(NamedTuple):
    """A `HealthCheck` is an RPC that needs no token, and is left out of the metrics.

    While the server is not ready, the handler is passed None in place of the service.
    """

    request_type: type[Message]
    handle: Callable[[Service | None, Any], Message]


_RPCS = {f"/{SERVICE}/{method}": rpc for method, rpc in RPCS.items()}
_RPCS |= {f"/{KSERVE}/{method}": rpc for method, rpc in KSERVE_RPCS.items()}
_HEALTH_CHECKS = {
    f"/{KSERVE}/ServerLive": HealthCheck(oip.ServerLiveRequest, adapter.server_live),
    f"/{KSERVE}/ServerReady": HealthCheck(oip.ServerReadyRequest, adapter.server_ready),
    f"/{KSERVE}/ModelReady": HealthCheck(oip.ModelReadyRequest, adapter.model_ready),
}


class Dispatcher(grpc.GenericRpcHandler):
    """A `Dispatcher` gives gRPC the handler for each call. Only the event loop may use it.

    Attributes:
        target: This is the service that answers. It is None while the server is warming up.
    """

    def __init__(self, config: Config, auth: Auth, health: Health, reporter: Reporter) -> None:
        self.target: Service | None = None
        self._config = config
        self._auth = auth
        self._health = health
        self._reporter = reporter
        self._handlers = {path: self._handler(path, rpc) for path, rpc in _RPCS.items()}
        self._health_handlers = {
            path: self._health_handler(check) for path, check in _HEALTH_CHECKS.items()
        }
        # These are the asyncio tasks that gRPC has made, one for each call.
        self._tasks: WeakSet[asyncio.Task[Any]] = WeakSet()

    def calls_in_flight(self) -> list[asyncio.Task[Any]]:
        """List the calls whose headers have come, and whose responses have not been sent."""
        return [task for task in self._tasks if not task.done()]

    def service(self, call: grpc.HandlerCallDetails) -> "GrpcHandler | None":
        """Choose a call's handler.

        gRPC calls this method once the headers have arrived, and before it reads the request.
        """
        if task := asyncio.current_task():
            self._tasks.add(task)
        path = call.method
        if path not in self._handlers:
            return self._health_handlers.get(path)
        if refusal := self._auth.refusal(call.invocation_metadata, _RPCS[path].access):
            return self._refusing_handler(path, refusal)
        return self._handlers[path]

    def _handler(self, path: str, rpc: Rpc) -> GrpcHandler:
        method = path.rpartition("/")[2]
        reports_itself = method not in CARRIERS

        async def answer(payload: bytes, call: Any) -> bytes:
            remaining = call.time_remaining()
            deadline = math.inf if remaining is None else time.monotonic() + remaining
            context = RequestContext(method, call.invocation_metadata, deadline)
            context.request_bytes = len(payload)
            try:
                if self.target is None:
                    raise warming_up()
                request = parse(rpc.request_type, payload, self._config)
                response = await rpc.handle(self.target, request, context)
                encoded = response.SerializeToString()
            except asyncio.CancelledError:
                if reports_itself:
                    self._reporter.cancelled(context)
                raise
            except Exception as error:
                return self._fail(call, context, error)
            if reports_itself:
                self._reporter.succeeded(context)
            return encoded

        return grpc.unary_unary_rpc_method_handler(answer)

    def _refusing_handler(self, path: str, error: RequestError) -> GrpcHandler:
        async def refuse(unread: object, call: Any) -> bytes:
            context = RequestContext(path.rpartition("/")[2], call.invocation_metadata, math.inf)
            return self._fail(call, context, error)

        # gRPC reads a unary request before it calls the handler, but reads a stream only on demand.
        # Declaring a stream thus keeps a refused caller's message from being read into memory.
        return grpc.stream_unary_rpc_method_handler(refuse)

    def _health_handler(self, check: HealthCheck) -> GrpcHandler:
        async def answer(payload: bytes, call: Any) -> bytes:
            try:
                request = check.request_type.FromString(payload)
            except DecodeError:
                request = check.request_type()
            service = self.target if self._health.serving else None
            return check.handle(service, request).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(answer)

    def _fail(self, call: Any, context: RequestContext, error: Exception) -> bytes:
        """Give a call the status for an error, and return its empty response."""
        code, told = self._reporter.failed(context, error)
        trailers = {REASON_TRAILER: told.reason.value, REQUEST_ID_HEADER: context.request_id}
        call.set_code(code)
        call.set_details(str(told))
        call.set_trailing_metadata(tuple((trailers | told.trailers).items()))
        return b""
