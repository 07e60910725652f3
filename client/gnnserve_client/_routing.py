"""This module chooses which of a client's addresses an RPC goes to.

Where one address leads to several servers, as a DNS name may, gRPC chooses among those servers.
"""

import ipaddress
import itertools
import random
import socket
import time
from collections import Counter
from collections.abc import Collection, Sequence

from gnnserve_client._errors import (
    DeadlineExceededError,
    GnnServeError,
    InvalidRequestError,
    UnavailableError,
)
from gnnserve_client.wire.reasons import Reason

# After an RPC fails with one of these errors, its address is avoided for this many seconds. An
# address that timed out is avoided for longer. If it is still broken, the next call to it wastes a
# whole timeout, whereas an unavailable address fails at once.
_REST_SECONDS = {UnavailableError: 1.0, DeadlineExceededError: 5.0}

# An address such as a DNS name may lead to several servers, and gRPC normally spreads RPCs over
# them. With this prefix, the address is *pinned*: it gets a separate channel, which sends every RPC
# to the same server.
ONE_OF = "one of "


class Router:
    """A `Router` picks a client's addresses in turn.

    An address that has failed is *rested*, which means that it is avoided for a few seconds.

    Threads share a `Router` without a lock. Each update is one atomic step, and a race affects only
    which address is tried next.
    """

    def __init__(self, address: str | Sequence[str]) -> None:
        """Take one address or a list of them, and raise InvalidRequestError if any is malformed."""
        self.addresses = [address] if isinstance(address, str) else list(address)
        all_are_text = all(entry and isinstance(entry, str) for entry in self.addresses)
        if not self.addresses or not all_are_text:
            raise InvalidRequestError(f"address must be 'host:port' or a list of them: {address!r}")
        for entry in self.addresses:
            _require_well_formed(entry)
        # The first address is picked at random. Otherwise every client that makes only one call
        # would send it to the same server.
        self._turns = itertools.count(random.SystemRandom().randrange(len(self.addresses)))
        self._resting_until = dict.fromkeys(self.addresses, 0.0)

    @property
    def may_reach_several(self) -> bool:
        return len(self.addresses) > 1 or may_be_several(self.addresses[0])

    def next(self, besides: Collection[str] = ()) -> str:
        """Return the next address in the rotation.

        The addresses in `besides` are skipped, and so are those that are resting after a failure.
        If all the addresses outside `besides` are resting, one of them is returned anyway. If
        `besides` holds every address, it is ignored.
        """
        if len(self.addresses) == 1:
            return self.addresses[0]
        now = time.monotonic()
        untried = [address for address in self.addresses if address not in besides]
        candidates = untried or self.addresses
        rested = [address for address in candidates if self._resting_until[address] <= now]
        candidates = rested or candidates
        return candidates[next(self._turns) % len(candidates)]

    def failed(self, address: str, error: GnnServeError) -> None:
        """Avoid an address for a while, if `error` shows its server is unreachable or not serving.

        Other errors do not count against the address. A server that lags behind the latest graph
        version, is overloaded, or cannot write may still be able to answer other calls.
        """
        if error.reason in (None, Reason.NOT_SERVING):
            self.rest(address, _REST_SECONDS.get(type(error), 0))

    def rest(self, address: str, seconds: float) -> None:
        """Prefer the other addresses to this one for the next `seconds`."""
        self._resting_until[address] = time.monotonic() + seconds

    def require_one_server(self, action: str) -> None:
        """Raise InvalidRequestError if the client's calls may reach more than one server.

        This method may block on a DNS look-up.
        """
        [address, *others] = self.addresses
        if others:
            raise InvalidRequestError(f"{action} needs a client with a single address")
        if may_be_several(address) and _count_servers(address) != 1:
            raise InvalidRequestError(
                f"{action} is for one server, and {address} may be any of several. Give a client"
                " the address of the one that you mean"
            )


def pinned(address: str) -> str:
    """Return a form of the address under which all RPCs reach the same server."""
    return ONE_OF + address if may_be_several(address) else address


def may_be_several(address: str) -> bool:
    """Return whether one address may lead to several servers.

    That is true of a DNS name, and of a list in gRPC's own form, such as ipv4:HOST:PORT,HOST:PORT.
    """
    if address.startswith(("ipv4:", "ipv6:")):
        return "," in address
    if address.startswith(("unix:", "unix-abstract:", ONE_OF)):
        return False
    host = _host(address)
    if host == "localhost":
        return False
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return True
    return False


def _require_well_formed(address: str) -> None:
    if address.startswith(("http://", "https://")):
        raise InvalidRequestError(f"address must be 'host:port', with no scheme: {address!r}")
    _, _, port = address.rpartition(":")
    # A port above 65535 is refused here, because gRPC would silently wrap it round and connect to a
    # lower port.
    if port.isdecimal() and int(port) > 65535:
        raise InvalidRequestError(f"a port must be at most 65535: {address!r}")


def _host(address: str) -> str:
    """Return the host in an address, without its scheme, its port or the brackets of IPv6."""
    _, _, host_and_port = address.removeprefix("dns:").rpartition("/")
    host, _, _ = host_and_port.rpartition(":")
    return (host or host_and_port).strip("[]")


def _count_servers(address: str) -> int | None:
    """Return how many servers a DNS name leads to, or None if only gRPC's resolver could tell."""
    if "," in address or address.replace("dns:///", "", 1).count("/"):
        return None
    try:
        found = socket.getaddrinfo(_host(address), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        # Count a name that does not resolve as one server. The call then goes ahead, and fails with
        # gRPC's own explanation.
        return 1
    # One server may have both an IPv4 and an IPv6 address, so each family is counted separately.
    distinct = {(family, socket_address) for family, _, _, _, socket_address in found}
    count_by_family = Counter(family for family, _ in distinct)
    return max(count_by_family.values())
