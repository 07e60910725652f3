"""The two ports, and the thread whose event loop serves gRPC."""

import asyncio
import socket
import threading
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from typing import Any, TypeVar
from wsgiref.simple_server import WSGIServer

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import start_http_server

from gnnserve.config import Config
from gnnserve.engine.engine import Engine
from gnnserve.errors import ConfigError
from gnnserve.metrics import Metrics
from gnnserve.transport.dispatch import Dispatcher
from gnnserve.transport.service import Service
from gnnserve_client.wire import KEEPALIVE_MS, SERVICE

T = TypeVar("T")

_Status = health_pb2.HealthCheckResponse


class Listener:
    """Listens from the moment it is made, and reports NOT_SERVING until `open`."""

    def __init__(self, config: Config, metrics: Metrics) -> None:
        """Raises ConfigError if a port cannot be bound."""
        self._config, self._metrics = config, metrics
        self._dispatcher = Dispatcher(metrics)
        with ExitStack() as stack:
            self._loop = uvloop.new_event_loop()
            thread = threading.Thread(
                target=self._loop.run_forever, name="gnnserve-grpc", daemon=True
            )
            thread.start()
            stack.callback(self._loop.close)
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)

            self.address = self._address(self._on_loop(self._listen()))
            stack.callback(self.drain, 0)
            try:
                http, _ = start_http_server(config.metrics_port, config.host, metrics.registry)
            except OSError as error:
                raise self._cannot_bind("--metrics-port", config.metrics_port, error) from None
            stack.callback(_stop_http, http)
            self.metrics_address = self._address(http.server_port)
            self._resources = stack.pop_all()

    def open(self, engine: Engine) -> None:
        self._dispatcher.service = Service(engine, self._metrics)
        self._on_loop(self._report(_Status.SERVING))

    def drain(self, grace_seconds: float) -> None:
        """Report NOT_SERVING, take no new call, and give those in flight time to finish."""
        self._on_loop(self._health.enter_graceful_shutdown())
        self._on_loop(self._server.stop(grace_seconds))

    def close(self) -> None:
        self._resources.close()

    async def _listen(self) -> int:
        config = self._config
        self._server = server = grpc.aio.server(
            options=[
                ("grpc.enable_channelz", 0),
                ("grpc.so_reuseport", 0),  # or a second server would take half of the traffic
                ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
                # Past our limit, so that the error for a near miss can name the setting.
                ("grpc.max_receive_message_length", min(2 * config.max_message_size, 2**31 - 1)),
            ]
        )
        self._health = health.aio.HealthServicer()
        await self._report(_Status.NOT_SERVING)
        server.add_generic_rpc_handlers([self._dispatcher.handler()])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        try:
            # gRPC does not say why it cannot bind, and is content with one of a name's addresses.
            family, *_, address = socket.getaddrinfo(
                config.host, config.port, type=socket.SOCK_STREAM
            )[0]
            socket.create_server(address, family=family).close()
            port = server.add_insecure_port(self._address(config.port))
        except (OSError, RuntimeError) as error:
            raise self._cannot_bind("--port", config.port, error) from None
        await server.start()
        return port

    async def _report(self, status: int) -> None:
        for service in ("", SERVICE):
            await self._health.set(service, status)

    def _on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _address(self, port: int) -> str:
        host = self._config.host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def _cannot_bind(self, flag: str, port: int, error: Exception) -> ConfigError:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        return ConfigError(
            f"cannot listen on {self._address(port)}: {cause}. Change {flag} or --host"
        )


def _stop_http(http: WSGIServer) -> None:
    with suppress(OSError):  # wakes its thread, which would otherwise poll for half a second
        http.socket.shutdown(socket.SHUT_RDWR)
    http.shutdown()
    http.server_close()
