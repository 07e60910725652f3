"""This module reads and writes addresses in gRPC's form, which is "host:port"."""

import ipaddress


def is_loopback(address: str, *, listening: bool = False) -> bool:
    """Return whether traffic to an address stays on the local machine.

    An unspecified address, such as 0.0.0.0, has two meanings. A client that connects to it reaches
    the local machine, so it counts as loopback. A server that listens on it accepts traffic from
    every network, so with `listening=True` it does not count.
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
