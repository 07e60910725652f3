"""This module holds what the blocking client and the asyncio client share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gnnserve_client._core import Core
from gnnserve_client._flows import Caller
from gnnserve_client._security import Security, Tls
from gnnserve_client._timing import Latency

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

# This is the default timeout of `compare`, `erase`, `snapshot` and `reload`. It is long because
# they take more time on a larger graph.
LONG_SECONDS = 600


class BaseClient:
    """This class holds what `Client` and `AsyncClient` share: the constructor and `latency`."""

    _sender_type: Any

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        timeout: float = 30,
        token: str | None = None,
        retries: int = 4,
        merge: bool = True,
        tls: Tls | bool = False,
        allow_insecure_token: bool = False,
        registry: "CollectorRegistry | None" = None,
    ) -> None:
        """Make a client, which connects on its first call.

        Args:
            address: Give the server as "host:port", or give a list of replicas. The client spreads
                its calls over the replicas in a list, and over the servers that a DNS name resolves
                to. It skips a server that has failed.
            timeout: A call may take this many seconds, including all of its RPCs and retries.
            token: This is the server's read token or write token. Sending it to an address other
                than loopback needs `tls`.
            retries: If an RPC finds every server unavailable or overloaded, the client pauses and
                tries the servers again, at most this many times.
            merge: If true, small calls that are waiting at the same moment share one RPC.
            tls: Pass True for a server with a publicly signed certificate, or a `Tls` for any
                other use of TLS.
            allow_insecure_token: If true, the token is sent without TLS to any address.
            registry: If a Prometheus registry is given, the client records each call in it, in
                the histogram `gnnserve_client_request_duration_seconds`.

        Raises:
            InvalidRequestError: An argument is not valid.
            AuthError: The token would leave this machine in clear text, or a file cannot be used.
        """
        caller = Caller(address, timeout, retries, registry)
        security = Security(caller.router.addresses, tls, token, allow_insecure_token)
        self._core = Core(caller)
        self._sender = self._sender_type(security, merge)

    def latency(self) -> Latency:
        """Return round-trip percentiles of this client's last 10,000 successful `predict` calls."""
        return self._core.latency()
