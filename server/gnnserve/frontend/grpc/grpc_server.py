"""The two ports, and the thread whose event loop serves gRPC."""

import asyncio
import socket
import threading
from collections.abc import Coroutine
from contextlib import ExitStack
from typing import Any, TypeVar

import grpc
import uvloop
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from gnnserve.config import Config
from gnnserve.errors import ConfigError
from gnnserve.frontend import kserve
from gnnserve.frontend.auth import Auth
from gnnserve.frontend.context import Reporter
from gnnserve.frontend.grpc.dispatch import Dispatcher
from gnnserve.frontend.grpc.health_service import Health
from gnnserve.frontend.grpc.reflection import enable_reflection
from gnnserve.frontend.metrics_server import MetricsServer
from gnnserve.frontend.service import Service
from gnnserve.live.background import BackgroundTasks
from gnnserve.metrics import Metrics
from gnnserve.resources import max_open_files
from gnnserve_client.wire import KEEPALIVE_MS, SERVICE
from gnnserve_client.wire.addresses import join_address

T = TypeVar("T")

_LOOP_PATIENCE_SECONDS = 5
_NEVER_MS = 2**31 - 1  # to gRPC

_MAX_DEFAULT_CONNECTIONS = 16_384
_RESERVED_FILES = 384  # These are left for the metrics port, the log and the mapped arrays.
_HANDSHAKE_MS = 10_000  # A peer that connects and says nothing loses its place after this.
_PING_MS = 300_000  # A peer whose machine has gone is found by a ping, and loses its place too.
_FAREWELL_SECONDS = 1  # After the last call, peers have this long to read it and to hang up.


class GrpcServer:
    """Listens from the moment it is made, and reports NOT_SERVING until `open`."""

    def __init__(self, config: Config, metrics: Metrics) -> None:
        """Raises ConfigError if a port cannot be bound, or a certificate or a token read."""
        self._config = config
        self._auth, self._health = Auth(config), Health([SERVICE, kserve.SERVICE])
        self._reporter = Reporter(metrics, config.slow_request_seconds)
        self._dispatcher = Dispatcher(config, self._auth, self._health, self._reporter)
        metrics.serving.set_function(lambda: self._health.serving)
        with ExitStack() as stack:
            self._loop = uvloop.new_event_loop()
            thread = threading.Thread(
                target=self._loop.run_forever, name="gnnserve-grpc", daemon=True
            )
            thread.start()
            stack.callback(self._loop.close)
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)

            self.address = self._address(self.on_loop(self._listen()))
            stack.callback(self.drain, 0)
            try:
                monitor = MetricsServer(
                    config.host, config.metrics_port, metrics.registry, self._answers
                )
            except OSError as error:
                raise self._cannot_bind("--metrics-port", config.metrics_port, error) from None
            stack.callback(monitor.close)
            self.metrics_address = self._address(monitor.port)
            self._resources = stack.pop_all()
        self._auth.warn_if_exposed(self.address)

    def open(self, tasks: BackgroundTasks) -> None:
        tasks.runtime.reload_secrets = self._auth.reload
        self._dispatcher.target = Service(tasks, self._reporter)
        self.on_loop(self._health.open())

    def drain(self, grace_seconds: float) -> None:
        """Report NOT_SERVING, take no new call, and give those in flight time to finish."""
        self.on_loop(self._drain(grace_seconds))

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self) -> None:
        self._resources.close()

    async def _listen(self) -> int:
        config = self._config
        self._server = server = grpc.aio.server(
            maximum_concurrent_rpcs=config.max_concurrent_rpcs,
            options=[
                # One connection cannot take every place, so health checks still find room.
                ("grpc.max_concurrent_streams", config.max_concurrent_rpcs // 2),
                ("grpc.max_allowed_incoming_connections", _connection_limit(config)),
                ("grpc.server_handshake_timeout_ms", _HANDSHAKE_MS),
                ("grpc.keepalive_time_ms", _PING_MS),
                ("grpc.enable_channelz", 0),
                ("grpc.so_reuseport", 0),  # or a second server would take half of the traffic
                ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
                # Past our limit, so that the error for a near miss can name the setting.
                ("grpc.max_receive_message_length", min(2 * config.max_message_size, 2**31 - 1)),
                (
                    "grpc.max_connection_age_ms",
                    min(int(1000 * config.max_connection_seconds), _NEVER_MS) or _NEVER_MS,
                ),
            ],
        )
        await self._health.publish()
        server.add_generic_rpc_handlers([self._dispatcher])
        add_HealthServicer_to_server(self._health, server)
        enable_reflection(server)
        try:
            # gRPC does not say why it cannot bind, and is content with one of a name's addresses.
            found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
            family, *_, address = found[0]
            socket.create_server(address, family=family).close()
            if credentials := self._auth.credentials:
                port = server.add_secure_port(self._address(config.port), credentials)
            else:
                port = server.add_insecure_port(self._address(config.port))
        except (OSError, RuntimeError) as error:
            raise self._cannot_bind("--port", config.port, error) from None
        await server.start()
        return port

    async def _drain(self, grace_seconds: float) -> None:
        await self._health.close()
        # gRPC would wait for every connection to close, and a silent peer never closes its own.
        stopping = asyncio.create_task(self._server.stop(grace_seconds))
        while not stopping.done():
            if calls := self._dispatcher.calls_in_flight():
                await asyncio.wait(calls, timeout=_FAREWELL_SECONDS)
                continue
            await asyncio.wait([stopping], timeout=_FAREWELL_SECONDS)
            if not self._dispatcher.calls_in_flight():
                await self._server.stop(0)
                break
        await stopping

    def _answers(self) -> bool:
        """Whether a gRPC health check would pass: a stuck event loop fails this one too."""
        turned = threading.Event()
        self._loop.call_soon_threadsafe(turned.set)
        return turned.wait(_LOOP_PATIENCE_SECONDS) and self._health.serving

    def _address(self, port: int) -> str:
        return join_address(self._config.host, port)

    def _cannot_bind(self, flag: str, port: int, error: Exception) -> ConfigError:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        return ConfigError(
            f"cannot listen on {self._address(port)}: {cause}. Change {flag} or --host"
        )


def _connection_limit(config: Config) -> int:
    """By default, connections cannot use up the files that the rest of the server needs."""
    files = max_open_files()
    room = max(files - _RESERVED_FILES, files / 4)
    return config.max_connections or int(min(room, _MAX_DEFAULT_CONNECTIONS))
