"""This module listens on the gRPC port, and bounds its connections."""

import asyncio

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from gnnserve.config import Config
from gnnserve.frontend.auth import Auth
from gnnserve.frontend.context import Reporter
from gnnserve.frontend.grpc.dispatch import Dispatcher
from gnnserve.frontend.grpc.health_service import Health
from gnnserve.frontend.grpc.reflection import enable_reflection
from gnnserve.frontend.service import Service
from gnnserve.frontend.sockets import listening_socket
from gnnserve_client.wire import KEEPALIVE_MS
from gnnserve_client.wire.addresses import join_address

# The value of a gRPC option is a 32-bit integer. As a duration, the largest one means "never".
_MAX_OPTION = 2**31 - 1

# A peer that connects and then says nothing is disconnected after this time.
_HANDSHAKE_MS = 10_000
# Peers are pinged this often. If a peer's machine has gone, the ping gets no answer and the
# connection is closed.
_PING_MS = 300_000
# When the server stops, peers have this long after the last call to read its reply and hang up.
_FAREWELL_SECONDS = 1


class GrpcServer:
    """A `GrpcServer` answers on the event loop, between `listen` and `drain`."""

    def __init__(self, config: Config, auth: Auth, health: Health, reporter: Reporter) -> None:
        self._config = config
        self._auth = auth
        self._health = health
        self._dispatcher = Dispatcher(config, auth, health, reporter)

    async def listen(self, max_connections: int) -> int:
        """Start to listen, and return the port. Raise OSError or RuntimeError if it is taken."""
        config = self._config
        server = grpc.aio.server(
            maximum_concurrent_rpcs=config.max_concurrent_rpcs,
            options=_server_options(config, max_connections),
        )
        self._server = server
        await self._health.publish()
        server.add_generic_rpc_handlers([self._dispatcher])
        add_HealthServicer_to_server(self._health, server)
        enable_reflection(server)
        # The port is tried with a plain socket first, for two reasons. gRPC does not say why it
        # cannot bind. And if a host name has several addresses, gRPC reports success as long as it
        # can bind any one of them.
        listening_socket(config.host, config.port).close()
        address = join_address(config.host, config.port)
        if credentials := self._auth.credentials:
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
        await server.start()
        return port

    def open(self, service: Service) -> None:
        self._dispatcher.target = service

    async def drain(self, grace_seconds: float) -> None:
        """Take no new call, and give those in flight time to finish."""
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


def _server_options(config: Config, max_connections: int) -> list[tuple[str, int]]:
    """Return the options that limit the gRPC server's connections, streams and messages."""
    max_age_ms = min(int(1000 * config.max_connection_seconds), _MAX_OPTION)
    return [
        # One connection may use at most half of the server's limit on concurrent calls. A single
        # busy connection therefore cannot keep health checks out.
        ("grpc.max_concurrent_streams", config.max_concurrent_rpcs // 2),
        ("grpc.max_allowed_incoming_connections", max_connections),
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
