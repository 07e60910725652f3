"""This module opens the gRPC port and the metrics port, and runs the event loop's thread."""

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

# An event loop that does not run a callback within this time counts as stuck.
_LOOP_PATIENCE_SECONDS = 5
# The value of a gRPC option is a 32-bit integer. As a duration, the largest one means "never".
_MAX_OPTION = 2**31 - 1

_MAX_DEFAULT_CONNECTIONS = 16_384
# This many file descriptors are left for the metrics port, the log and the mapped arrays.
_RESERVED_FILES = 384
# A peer that connects and then says nothing is disconnected after this time.
_HANDSHAKE_MS = 10_000
# Peers are pinged this often. If a peer's machine has gone, the ping gets no answer and the
# connection is closed.
_PING_MS = 300_000
# When the server stops, peers have this long after the last call to read its reply and hang up.
_FAREWELL_SECONDS = 1


class GrpcServer:
    """A `GrpcServer` listens from the moment it is made, and reports NOT_SERVING until `open`."""

    def __init__(self, config: Config, metrics: Metrics) -> None:
        """Start the event loop's thread, and listen on the gRPC port and the metrics port.

        Raises:
            ConfigError: A port cannot be bound, or a certificate or a token cannot be read.
        """
        self._config = config
        self._auth = Auth(config)
        self._health = Health([SERVICE, kserve.SERVICE])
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

            port = self.on_loop(self._listen())
            self.address = self._address(port)
            stack.callback(self.drain, 0)
            try:
                metrics_server = MetricsServer(
                    config.host, config.metrics_port, metrics.registry, self._is_healthy
                )
            except OSError as error:
                raise self._cannot_bind("--metrics-port", config.metrics_port, error) from None
            stack.callback(metrics_server.close)
            self.metrics_address = self._address(metrics_server.port)
            self._resources = stack.pop_all()
        self._auth.warn_if_exposed(self.address)

    def open(self, tasks: BackgroundTasks) -> None:
        """Start to answer calls, and report SERVING."""
        tasks.runtime.reload_secrets = self._auth.reload
        self._dispatcher.target = Service(tasks, self._reporter)
        self.on_loop(self._health.open())

    def drain(self, grace_seconds: float) -> None:
        """Report NOT_SERVING, take no new call, and give those in flight time to finish."""
        self.on_loop(self._drain(grace_seconds))

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop from another thread, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self) -> None:
        """Free both ports, and end the event loop's thread."""
        self._resources.close()

    async def _listen(self) -> int:
        """Start the gRPC server and return its port. Raise ConfigError if it cannot bind."""
        config = self._config
        server = grpc.aio.server(
            maximum_concurrent_rpcs=config.max_concurrent_rpcs, options=_server_options(config)
        )
        self._server = server
        await self._health.publish()
        server.add_generic_rpc_handlers([self._dispatcher])
        add_HealthServicer_to_server(self._health, server)
        enable_reflection(server)
        try:
            # The port is tried with a plain socket first, for two reasons. gRPC does not say why it
            # cannot bind. And if a host name has several addresses, gRPC reports success as long as
            # it can bind any one of them.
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
        if service := self._dispatcher.target:
            service.stop_waiting()
        # gRPC's `stop` waits for every connection to close, but a silent peer never closes its
        # connection. So once no call is in flight, the loop below waits briefly and then closes all
        # the connections.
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

    def _is_healthy(self) -> bool:
        """Return whether a gRPC health check would pass, which needs a responsive event loop."""
        loop_responded = threading.Event()
        self._loop.call_soon_threadsafe(loop_responded.set)
        return loop_responded.wait(_LOOP_PATIENCE_SECONDS) and self._health.serving

    def _address(self, port: int) -> str:
        return join_address(self._config.host, port)

    def _cannot_bind(self, flag: str, port: int, error: Exception) -> ConfigError:
        """Return the error for a port that cannot be bound, which names the flag to change."""
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        return ConfigError(
            f"cannot listen on {self._address(port)}: {cause}. Change {flag} or --host"
        )


def _server_options(config: Config) -> list[tuple[str, int]]:
    """Return the options that limit the gRPC server's connections, streams and messages."""
    max_age_ms = min(int(1000 * config.max_connection_seconds), _MAX_OPTION)
    return [
        # One connection may use at most half of the server's limit on concurrent calls. A single
        # busy connection therefore cannot keep health checks out.
        ("grpc.max_concurrent_streams", config.max_concurrent_rpcs // 2),
        ("grpc.max_allowed_incoming_connections", _connection_limit(config)),
        ("grpc.server_handshake_timeout_ms", _HANDSHAKE_MS),
        ("grpc.keepalive_time_ms", _PING_MS),
        ("grpc.enable_channelz", 0),
        # With SO_REUSEPORT, a second server could bind the same port and take half of the traffic.
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
        # gRPC's limit is twice --max-message-size, so that a request that is a little too large
        # gets gnnserve's own error, which names the flag.
        ("grpc.max_receive_message_length", min(2 * config.max_message_size, _MAX_OPTION)),
        ("grpc.max_connection_age_ms", max_age_ms or _MAX_OPTION),
    ]


def _connection_limit(config: Config) -> int:
    """Return --max-connections, or a default that leaves file descriptors for other uses."""
    files = max_open_files()
    room = max(files - _RESERVED_FILES, files / 4)
    return config.max_connections or int(min(room, _MAX_DEFAULT_CONNECTIONS))
