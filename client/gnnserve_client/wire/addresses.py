"""Addresses in gRPC's form, "host:port"."""

import ipaddress


def is_loopback(address: str, *, listening: bool = False) -> bool:
    """0.0.0.0 is this machine to a client, and every network to a server that is `listening`."""
    if address.startswith("unix:"):
        return True
    host = address.rpartition("/")[2].rpartition(":")[0].strip("[]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return ip.is_loopback or (ip.is_unspecified and not listening)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
