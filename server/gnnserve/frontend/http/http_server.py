"""This module listens on the HTTP port, and bounds its connections as gRPC bounds its own."""

import asyncio
import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry

from gnnserve.config import Config
from gnnserve.frontend.auth import Auth
from gnnserve.frontend.context import Reporter
from gnnserve.frontend.grpc.health_service import Health
from gnnserve.frontend.http.routes import Routes
from gnnserve.frontend.service import Service
from gnnserve.frontend.sockets import listening_socket

# A peer that connects and then sends no request is disconnected after this time.
_HANDSHAKE_SECONDS = 10
# A connection is closed once it has been idle for this long between two requests.
_IDLE_SECONDS = 75
# When the server stops, a response has this long to be sent after its call has ended.
_FAREWELL_SECONDS = 1

# aiohttp logs a traceback for each malformed request, with which any peer could fill the log.
log = logging.getLogger("gnnserve.http")
log.addFilter(lambda record: not isinstance((record.exc_info or (0, 0))[1], HttpProcessingError))


class _Refusal(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


class HttpServer:
    """An `HttpServer` answers on the event loop, between `listen` and `drain`."""

    def __init__(
        self,
        config: Config,
        auth: Auth,
        health: Health,
        reporter: Reporter,
        registry: CollectorRegistry,
    ) -> None:
        self._config = config
        self._auth = auth
        self._routes = Routes(config, auth, health, reporter, registry)
        # These are the new connections that have not sent a request yet.
        self._silent_peers: set[asyncio.Protocol] = set()

    async def listen(self, max_connections: int) -> int:
        """Start to listen, and return the port. Raise OSError if it cannot be bound."""
        listening = listening_socket(self._config.host, self._config.http_port)

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            self._silent_peers.discard(request.protocol)
            return await self._routes.guard(request, handler)

        application = web.Application(middlewares=[guard])
        self._routes.add_to(application.router)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            logger=log,
            handler_cancellation=True,
            keepalive_timeout=_IDLE_SECONDS,
            shutdown_timeout=_FAREWELL_SECONDS,
        )
        await self._runner.setup()
        tls = self._auth.http_tls()
        self._server = await asyncio.get_running_loop().create_server(
            lambda: self._accept(max_connections),
            sock=listening,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if tls else None,
        )
        return int(listening.getsockname()[1])

    def open(self, service: Service) -> None:
        self._routes.service = service

    async def drain(self, grace_seconds: float) -> None:
        """Take no new connection, give the calls in flight time to finish, and close the rest."""
        if not self._runner.server:
            return
        self._server.close()
        self._runner.server.pre_shutdown()  # Each connection now ends after its present request.
        if self._routes.calls_in_flight:
            _, late = await asyncio.wait(self._routes.calls_in_flight, timeout=grace_seconds)
            for task in late:
                task.cancel()
        await self._runner.cleanup()

    def _accept(self, max_connections: int) -> asyncio.Protocol:
        server = self._runner.server
        if not server or len(server.connections) >= max_connections:
            return _Refusal()
        protocol = server()
        self._silent_peers.add(protocol)

        def close_if_silent() -> None:
            if protocol in self._silent_peers:
                self._silent_peers.remove(protocol)
                protocol.force_close()

        asyncio.get_running_loop().call_later(_HANDSHAKE_SECONDS, close_if_silent)
        return protocol
