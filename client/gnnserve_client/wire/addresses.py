"""This module reads and writes addresses in gRPC's form, which is "host:port"."""

import ipaddress


def is_loopback(address: str, *, listening: bool = False) -> bool:
    """Return whether traffic to an address stays on the local machine.

    The unspecified address, such as 0.0.0.0, means the local machine to a client. To a server
    that is `listening` on it, that address means every network, and so is not loopback.
    """
    if address.startswith("unix:"):
        return True
    _, _, host_and_port = address.rpartition("/")
    host, _, _ = host_and_port.rpartition(":")
    host = host.strip("[]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return ip.is_loopback or (ip.is_unspecified and not listening)


def join_address(host: str, port: int) -> str:
    """Return "host:port", with brackets around an IPv6 host."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
