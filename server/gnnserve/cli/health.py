"""This module defines `gnnserve health`, which asks whether a server is serving."""

import os
import urllib.error
import urllib.request
from typing import Annotated

import typer

from gnnserve.cli.connection import Address, Connection, with_connection
from gnnserve.config import Config
from gnnserve.errors import GnnServeError
from gnnserve_client import Client
from gnnserve_client.wire.addresses import join_address


@with_connection
def health(
    connection: Connection,
    server: Address = None,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds to wait for an answer.")] = 5,
) -> None:
    """Exit with 0 if a server is serving, and with 1 if not.

    With no address, it asks the server that the GNNSERVE_ variables describe, as in a container.
    """
    if address := server or connection.address:
        serving = _over_grpc(address, connection, timeout)
    else:
        config = Config.parse({}, os.environ)
        if config.tls_cert and not connection.tls:
            # The server uses TLS, but this command has only the server's own environment variables.
            # They do not say which authority signed the server's certificate, and they give no
            # client certificate. The command therefore asks the plain HTTP metrics port, which
            # needs neither.
            serving = _over_http(_local(config.host, config.metrics_port), timeout)
        else:
            serving = _over_grpc(_local(config.host, config.port), connection, timeout)
    print("SERVING" if serving else "NOT_SERVING")
    raise typer.Exit(0 if serving else 1)


def _over_grpc(address: str, connection: Connection, timeout: float) -> bool:
    with Client(address, tls=connection.tls, retries=0) as client:
        return client.is_serving(timeout=timeout)


def _over_http(address: str, timeout: float) -> bool:
    """Return whether /health on the server's metrics port says that the server is serving.

    The request ignores any configured HTTP proxy. Raise GnnServeError if nothing answers.
    """
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{address}/health", timeout=timeout) as response:
            return bool(response.read() == b"SERVING\n")
    except urllib.error.HTTPError:
        return False
    except OSError as error:
        cause = getattr(error, "reason", error)
        raise GnnServeError(f"no answer from a gnnserve server at {address}: {cause}") from None


def _local(host: str, port: int) -> str:
    """Return the address at which to call a local server that listens on `host`.

    A wildcard host, such as 0.0.0.0, is replaced by the loopback address.
    """
    return join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
