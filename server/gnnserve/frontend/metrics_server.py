"""This module serves /metrics and /health over HTTP.

/health is for health checks that cannot speak gRPC, or cannot pass the gRPC port's TLS.
"""

import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

# Connections are limited, because each one takes a thread and an open file.
_MAX_CONNECTIONS = 64


class MetricsServer(socketserver.ThreadingTCPServer):
    """A `MetricsServer` answers HTTP requests on background threads from the moment it is made.

    When the limit on connections is reached, the oldest connection is closed to make room for a new
    one. Idle connections therefore cannot keep a scraper out. A scrape takes only milliseconds, so
    it is unlikely to be the connection that is closed.
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(
        self, host: str, port: int, registry: CollectorRegistry, is_serving: Callable[[], bool]
    ) -> None:
        """Start to serve. Raise OSError if the address cannot be listened on."""
        self.registry = registry
        self.is_serving = is_serving
        # The open connections are listed oldest first, and `_connection_closed` guards the list.
        self._connections: list[socket.socket] = []
        self._connection_closed = threading.Condition()
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self.address_family = family
        super().__init__(address, _Handler)  # type: ignore[arg-type]
        self.port: int = self.server_address[1]
        threading.Thread(target=self.serve_forever, name="gnnserve-http", daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._connection_closed:
            if len(self._connections) == _MAX_CONNECTIONS:
                # Shutting the oldest connection down wakes its thread, which then closes it.
                with suppress(OSError):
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
        """Stop serving, and free the port."""
        # Shutting the socket down wakes the serving thread, which polls only every half second.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()


class _Handler(MetricsHandler):
    server: MetricsServer
    # A connection that sends nothing is closed after this many seconds, which frees its thread.
    timeout = 10

    def handle(self) -> None:
        # A ConnectionError only means that the scraper gave up.
        with suppress(ConnectionError):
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
        """Log nothing, because a line for every scrape would only be noise."""
