"""The HTTP port: /metrics, and /health for probes that cannot speak gRPC or pass its TLS."""

import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

_MAX_CONNECTIONS = 64  # Each takes a thread and an open file.


class MetricsServer(socketserver.ThreadingTCPServer):
    """Serves from the moment it is made. Raises OSError if it cannot listen.

    A new connection that finds no room takes the oldest one's place. A scrape is over in
    milliseconds, so idle connections cannot keep it out.
    """

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(
        self, host: str, port: int, registry: CollectorRegistry, is_serving: Callable[[], bool]
    ) -> None:
        self.registry, self.is_serving = registry, is_serving
        self._connections: list[socket.socket] = []  # The oldest is first.
        self._connection_closed = threading.Condition()  # This guards the list.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        self.address_family, *_, address = found[0]
        super().__init__(address, _Handler)  # type: ignore[arg-type]
        self.port: int = self.server_address[1]
        threading.Thread(target=self.serve_forever, name="gnnserve-http", daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._connection_closed:
            if len(self._connections) == _MAX_CONNECTIONS:
                with suppress(OSError):  # Its thread then wakes up, and closes it.
                    self._connections[0].shutdown(socket.SHUT_RDWR)
                self._connection_closed.wait()
            self._connections.append(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._connection_closed:
            self._connections.remove(request)
            super().close_request(request)
            self._connection_closed.notify()

    def close(self) -> None:
        with suppress(OSError):  # wakes its thread, which would otherwise poll for half a second
            self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()


class _Handler(MetricsHandler):
    server: MetricsServer
    timeout = 10  # seconds that a silent connection keeps its thread

    def handle(self) -> None:
        with suppress(ConnectionError):  # a scraper that gave up
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/health":
            self.registry = self.server.registry
            super().do_GET()
            return
        serving = self.server.is_serving()
        self.send_response(HTTPStatus.OK if serving else HTTPStatus.SERVICE_UNAVAILABLE)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(b"SERVING\n" if serving else b"NOT_SERVING\n")

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not worth a line."""
