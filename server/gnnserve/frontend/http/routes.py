"""This module leads each HTTP request to its handler, as `grpc/dispatch.py` does for an RPC."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from typing import Any, TypeAlias

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, generate_latest

from gnnserve.config import Config
from gnnserve.errors import RequestError
from gnnserve.frontend.auth import Access, Auth
from gnnserve.frontend.context import Reporter, RequestContext
from gnnserve.frontend.grpc.health_service import Health
from gnnserve.frontend.http import kserve_rest, other_sites
from gnnserve.frontend.http.errors import error_response
from gnnserve.frontend.http.json_requests import read_request
from gnnserve.frontend.http.json_responses import write_response
from gnnserve.frontend.http.json_values import dump_json, parse_json
from gnnserve.frontend.http.openapi import GETTABLE, openapi_document, path_of
from gnnserve.frontend.kserve import adapter
from gnnserve.frontend.kserve import open_inference_pb2 as oip
from gnnserve.frontend.limits import require_within_size
from gnnserve.frontend.rpcs import CARRIERS, KSERVE_RPCS, RPCS, warming_up
from gnnserve.frontend.service import Service
from gnnserve.graph.naming import invalid
from gnnserve_client.wire.reasons import Reason

# An `_Answer` takes a request's body, calls the service, and returns the response.
_Answer: TypeAlias = Callable[
    [Service, web.Request, bytes, RequestContext], Awaitable[web.Response]
]

_TIMEOUT_HEADER = "X-Timeout-Seconds"
_MAX_TIMEOUT_SECONDS = 1e8
# A caller has this long to send the body of its request.
_BODY_SECONDS = 60
# A larger body is decoded on another thread, so that other calls can pass it.
_LARGE_BODY_BYTES = 1 << 16

_CONSOLE_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
# The console loads nothing from elsewhere, runs no inline script, and may not be shown in a frame.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Routes:
    """`Routes` holds the handler of every path. Only the event loop may use it.

    Attributes:
        service: This is the service that answers. It is None while the server is warming up.
        calls_in_flight: These are the asyncio tasks of the calls that have not been answered.
    """

    def __init__(
        self,
        config: Config,
        auth: Auth,
        health: Health,
        reporter: Reporter,
        registry: CollectorRegistry,
    ) -> None:
        self.service: Service | None = None
        self.calls_in_flight: set[asyncio.Task[Any]] = set()
        self._config = config
        self._auth = auth
        self._health = health
        self._reporter = reporter
        self._registry = registry

    def add_to(self, router: web.UrlDispatcher) -> None:
        for method, rpc in RPCS.items():
            handler = self._call_handler(method, rpc.access, partial(self._answer_json, method))
            router.add_post(path_of(method), handler)
            if method in GETTABLE:
                router.add_get(path_of(method), handler)
        self._add_kserve(router)
        router.add_get("/metrics", self._metrics)
        router.add_get("/openapi.json", _fixed(dump_json(openapi_document()), "application/json"))
        for file in (files(__package__) / "console").iterdir():
            path = "/" if file.name == "index.html" else f"/console/{file.name}"
            content_type = _CONSOLE_TYPES[file.name.rpartition(".")[2]]
            router.add_get(path, _fixed(file.read_bytes(), content_type))

    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse another site's page, and give aiohttp's own errors the form that ours have."""
        if refusal := other_sites.refusal(request, self._config):
            error, status = refusal
            return error_response(error, _context_of("", request).request_id, status)
        try:
            return await handler(request)
        except web.HTTPClientError as failure:
            error = invalid(f"{failure.reason}. GET /openapi.json lists the calls")
            response = error_response(error, _context_of("", request).request_id, failure.status)
            if "Allow" in failure.headers:
                response.headers["Allow"] = failure.headers["Allow"]
            return response

    def _add_kserve(self, router: web.UrlDispatcher) -> None:
        def reading(method: str, answer: _Answer) -> Handler:
            return self._call_handler(method, KSERVE_RPCS[method].access, answer)

        router.add_get("/v2", reading("ServerMetadata", _answer_server_metadata))
        router.add_get("/v2/health/live", _fixed(b'{"live":true}', "application/json"))
        router.add_get("/v2/health/ready", self._readiness)
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            router.add_get(model, reading("ModelMetadata", _answer_model_metadata))
            router.add_get(f"{model}/ready", self._readiness)
            router.add_post(f"{model}/infer", reading("ModelInfer", self._answer_infer))

    def _call_handler(self, method: str, access: Access, answer: _Answer) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            context = _context_of(method, request)
            task = asyncio.current_task()
            assert task
            self.calls_in_flight.add(task)
            try:
                response = await self._call(request, context, access, answer)
            except asyncio.CancelledError:
                if method not in CARRIERS:
                    self._reporter.cancelled(context)
                raise
            except Exception as error:
                _, told = self._reporter.failed(context, error)
                return error_response(told, context.request_id)
            finally:
                self.calls_in_flight.discard(task)
            if method not in CARRIERS:
                self._reporter.succeeded(context)
            return response

        return handle

    async def _call(
        self, request: web.Request, context: RequestContext, access: Access, answer: _Answer
    ) -> web.Response:
        """Check a call's token before its body is read, and answer it within its deadline."""
        if refusal := self._auth.refusal(context.read_headers(), access):
            raise refusal
        if len(self.calls_in_flight) > self._config.max_concurrent_rpcs:
            raise RequestError("too many calls are in progress. Retry later", Reason.OVERLOADED)
        if self.service is None:
            raise warming_up()
        seconds = _timeout_of(request)
        context.deadline = time.monotonic() + (seconds or math.inf)
        try:
            async with asyncio.timeout(seconds):
                body = await self._body_of(request)
                context.request_bytes = len(body)
                return await answer(self.service, request, body, context)
        except TimeoutError:
            raise RequestError("the deadline has passed", Reason.EXPIRED) from None

    async def _body_of(self, request: web.Request) -> bytes:
        require_within_size(request.content_length or 0, self._config)
        parts = []
        num_bytes = 0
        async with asyncio.timeout(None if request.content.is_eof() else _BODY_SECONDS):
            try:
                async for part in request.content.iter_any():
                    num_bytes += len(part)
                    require_within_size(num_bytes, self._config)
                    parts.append(part)
            except (web.RequestPayloadError, ConnectionError):
                raise invalid(
                    "the body is cut short, or is not encoded as its headers say"
                ) from None
        return b"".join(parts)

    async def _answer_json(
        self,
        method: str,
        service: Service,
        request: web.Request,
        body: bytes,
        context: RequestContext,
    ) -> web.Response:
        if request.query_string:
            raise invalid("a call takes no query string. POST its fields as a JSON object")
        rpc = RPCS[method]
        message = rpc.request_type()

        def decode() -> None:
            read_request(parse_json(body, self._config), message, service)

        if len(body) > _LARGE_BODY_BYTES:
            await asyncio.to_thread(decode)
        else:
            decode()
        return _json(write_response(message, await rpc.handle(service, message, context)))

    async def _answer_infer(
        self, service: Service, request: web.Request, body: bytes, context: RequestContext
    ) -> web.Response:
        message, as_binary = kserve_rest.read_infer(request, body, self._config)
        return kserve_rest.write_infer(
            await adapter.model_infer(service, message, context), as_binary
        )

    async def _readiness(self, request: web.Request) -> web.Response:
        service = self.service if self._health.serving else None
        if service and request.match_info:
            is_ready = adapter.model_ready(
                service, oip.ModelReadyRequest(**request.match_info)
            ).ready
            return _json({"ready": is_ready}, HTTPStatus.OK if is_ready else HTTPStatus.NOT_FOUND)
        status = HTTPStatus.OK if service else HTTPStatus.SERVICE_UNAVAILABLE
        return _json({"ready": bool(service)}, status)

    async def _metrics(self, request: web.Request) -> web.Response:
        """Give the console its figures. A browser could not fetch them from the metrics port."""
        context = _context_of("", request)
        if refusal := self._auth.refusal(context.read_headers(), Access.READ):
            return error_response(refusal, context.request_id)
        text = await asyncio.to_thread(generate_latest, self._registry)
        return web.Response(body=text, content_type="text/plain", charset="utf-8")


async def _answer_server_metadata(
    service: Service, request: web.Request, body: bytes, context: RequestContext
) -> web.Response:
    response = await adapter.server_metadata(service, oip.ServerMetadataRequest(), context)
    return _json(kserve_rest.server_metadata(response))


async def _answer_model_metadata(
    service: Service, request: web.Request, body: bytes, context: RequestContext
) -> web.Response:
    message = oip.ModelMetadataRequest(**request.match_info)
    return _json(
        kserve_rest.model_metadata(await adapter.model_metadata(service, message, context))
    )


def _context_of(method: str, request: web.Request) -> RequestContext:
    def read_headers() -> list[tuple[str, str]]:
        return [(name.lower(), value) for name, value in request.headers.items()]

    return RequestContext(method, read_headers, math.inf)


def _timeout_of(request: web.Request) -> float | None:
    if (text := request.headers.get(_TIMEOUT_HEADER)) is None:
        return None
    try:
        if float(text) > 0:
            return min(float(text), _MAX_TIMEOUT_SECONDS)
    except ValueError:
        pass
    raise invalid(f"{_TIMEOUT_HEADER} must be a positive number of seconds")


def _json(document: Any, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(body=dump_json(document), status=status, content_type="application/json")


def _fixed(body: bytes, content_type: str) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        headers = _PAGE_HEADERS
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=headers)

    return handle
