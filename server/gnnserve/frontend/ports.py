"""This module opens a server's ports, and runs the event loop that answers gRPC and HTTP."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import uvloop

from gnnserve.config import Config
from gnnserve.errors import ConfigError
from gnnserve.frontend import kserve
from gnnserve.frontend.auth import Auth
from gnnserve.frontend.context import Reporter
from gnnserve.frontend.grpc.grpc_server import GrpcServer
from gnnserve.frontend.grpc.health_service import Health
from gnnserve.frontend.metrics_server import MetricsServer
from gnnserve.frontend.service import Service
from gnnserve.live.background import BackgroundTasks
from gnnserve.metrics import Metrics
from gnnserve.resources import max_open_files
from gnnserve_client.wire import SERVICE
from gnnserve_client.wire.addresses import join_address

if TYPE_CHECKING:
    from gnnserve.frontend.http.http_server import HttpServer

T = TypeVar("T")

# An event loop that does not run a callback within this time counts as stuck.
_LOOP_PATIENCE_SECONDS = 5

_MAX_DEFAULT_CONNECTIONS = 16_384
# This many file descriptors are left for the metrics port, the log and the mapped arrays.
_RESERVED_FILES = 384


class Ports:
    """`Ports` listens from the moment it is made, and reports NOT_SERVING until `open`.

    Attributes:
        http_address: This is None unless the server has an HTTP port.
    """

    def __init__(self, config: Config, metrics: Metrics) -> None:
        """Start the event loop's thread, and listen on every port.

        Raises:
            ConfigError: A port cannot be bound, or a certificate or a token cannot be read.
        """
        self._config = config
        self._auth = Auth(config)
        self._health = Health([SERVICE, kserve.SERVICE])
        self._reporter = Reporter(metrics, config.slow_request_seconds)
        self._service: Service | None = None
        self._protocols: list[GrpcServer | HttpServer] = []
        metrics.serving.set_function(lambda: self._health.serving)
        shared = config, self._auth, self._health, self._reporter
        with ExitStack() as stack:
            self._start_loop(stack)
            stack.callback(self.drain, 0)
            self.address = self._listen(GrpcServer(*shared), "--port", config.port)
            self.http_address = None
            if config.http_port is not None:
                # This import is deferred, so that a server without HTTP does not load aiohttp.
                from gnnserve.frontend.http import http_server

                http = http_server.HttpServer(*shared, metrics.registry)
                self.http_address = self._listen(http, "--http-port", config.http_port)
            with self._binding("--metrics-port", config.metrics_port):
                metrics_server = MetricsServer(
                    config.host, config.metrics_port, metrics.registry, self._is_healthy
                )
            stack.callback(metrics_server.close)
            self.metrics_address = join_address(config.host, metrics_server.port)
            self._resources = stack.pop_all()
        self._auth.warn_if_exposed(self.address)

    def open(self, tasks: BackgroundTasks) -> None:
        """Start to answer calls, and report SERVING."""
        tasks.runtime.reload_secrets = self._auth.reload
        self._service = Service(tasks, self._reporter)
        for protocol in self._protocols:
            protocol.open(self._service)
        self.on_loop(self._health.open())

    def drain(self, grace_seconds: float) -> None:
        """Report NOT_SERVING, take no new call, and give those in flight time to finish."""
        self.on_loop(self._drain(grace_seconds))

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop from another thread, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self) -> None:
        """Free the ports, and end the event loop's thread."""
        self._resources.close()

    def _start_loop(self, stack: ExitStack) -> None:
        self._loop = uvloop.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="gnnserve-grpc", daemon=True)
        thread.start()
        stack.callback(self._loop.close)
        stack.callback(thread.join)
        stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)

    def _listen(self, protocol: "GrpcServer | HttpServer", flag: str, port: int) -> str:
        with self._binding(flag, port):
            port = self.on_loop(protocol.listen(_connection_limit(self._config)))
        self._protocols.append(protocol)
        return join_address(self._config.host, port)

    @contextmanager
    def _binding(self, flag: str, port: int) -> Iterator[None]:
        """Turn a failure to bind a port into a ConfigError that names the flag to change."""
        try:
            yield
        except (OSError, RuntimeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            address = join_address(self._config.host, port)
            message = f"cannot listen on {address}: {cause}. Change {flag} or --host"
            raise ConfigError(message) from None

    async def _drain(self, grace_seconds: float) -> None:
        await self._health.close()
        if self._service:
            self._service.stop_waiting()
        await asyncio.gather(*(protocol.drain(grace_seconds) for protocol in self._protocols))

    def _is_healthy(self) -> bool:
        """Return whether a gRPC health check would pass, which needs a responsive event loop."""
        loop_responded = threading.Event()
        self._loop.call_soon_threadsafe(loop_responded.set)
        return loop_responded.wait(_LOOP_PATIENCE_SECONDS) and self._health.serving


def _connection_limit(config: Config) -> int:
    """Return --max-connections, or a default for each port that leaves files for other uses."""
    files = max_open_files()
    num_ports = 1 if config.http_port is None else 2
    room = max(files - _RESERVED_FILES, files / 4) / num_ports
    return config.max_connections or int(min(room, _MAX_DEFAULT_CONNECTIONS))
