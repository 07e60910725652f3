"""This module binds a port in the same way for gRPC and for HTTP."""

import socket


def listening_socket(host: str, port: int | None) -> socket.socket:
    """Listen on the first address that `host` has. Raise OSError if that cannot be bound."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)
