"""Which of a client's addresses an RPC goes to. Behind one DNS name, gRPC chooses instead."""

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

_REST_SECONDS = {UnavailableError: 1.0, DeadlineExceededError: 5.0}  # the second costs more to try

# Before an address that may be several servers, it names a channel that stays with one of them.
ONE_OF = "one of "


class Router:
    """Takes the addresses in turn, and rests one that has failed.

    Shared by threads without a lock: every field is replaced whole, and any value is valid.
    """

    def __init__(self, address: str | Sequence[str]) -> None:
        """Raises InvalidRequestError."""
        self.addresses = [address] if isinstance(address, str) else list(address)
        if not self.addresses or not all(a and isinstance(a, str) for a in self.addresses):
            raise InvalidRequestError(f"address must be 'host:port' or a list of them: {address!r}")
        for each in self.addresses:
            if each.startswith(("http://", "https://")):
                raise InvalidRequestError(f"address must be 'host:port', with no scheme: {each!r}")
            port = each.rpartition(":")[2]
            if port.isdecimal() and int(port) > 65535:  # gRPC would wrap it round
                raise InvalidRequestError(f"a port must be at most 65535: {each!r}")
        # From anywhere, or short-lived clients would all call the first.
        self._turns = itertools.count(random.SystemRandom().randrange(len(self.addresses)))
        self._resting_until = dict.fromkeys(self.addresses, 0.0)

    @property
    def may_reach_several(self) -> bool:
        return len(self.addresses) > 1 or may_be_several(self.addresses[0])

    def next(self, besides: Collection[str] = ()) -> str:
        """One that is not among those, nor resting, as far as there is one."""
        if len(self.addresses) == 1:
            return self.addresses[0]
        now = time.monotonic()
        others = [each for each in self.addresses if each not in besides] or self.addresses
        rested = [each for each in others if self._resting_until[each] <= now] or others
        return rested[next(self._turns) % len(rested)]

    def failed(self, address: str, error: GnnServeError) -> None:
        """One that is behind, busy or unable to write is still good for other calls."""
        if error.reason in (None, Reason.NOT_SERVING):
            self.rest(address, _REST_SECONDS.get(type(error), 0))

    def rest(self, address: str, seconds: float) -> None:
        """Prefer the other addresses for a while."""
        self._resting_until[address] = time.monotonic() + seconds

    def require_one_server(self, action: str) -> None:
        """It may look a name up, which blocks. Raises InvalidRequestError."""
        [address, *others] = self.addresses
        if others:
            raise InvalidRequestError(f"{action} needs a client with a single address")
        if may_be_several(address) and _count_servers(address) != 1:
            raise InvalidRequestError(
                f"{action} is for one server, and {address} may be any of several. Give a client"
                " the address of the one that you mean"
            )


def pinned(address: str) -> str:
    """For RPCs that must all reach the same server."""
    return ONE_OF + address if may_be_several(address) else address


def may_be_several(address: str) -> bool:
    """Whether it is a DNS name, or a list in gRPC's own form, such as ipv4:HOST:PORT,HOST:PORT."""
    if address.startswith(("ipv4:", "ipv6:")):
        return "," in address
    if (
        address.startswith(("unix:", "unix-abstract:", ONE_OF))
        or (host := _host(address)) == "localhost"
    ):
        return False
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return True
    return False


def _host(address: str) -> str:
    place = address.removeprefix("dns:").rpartition("/")[2]
    return (place.rpartition(":")[0] or place).strip("[]")


def _count_servers(address: str) -> int | None:
    """None if only gRPC's resolver could tell. One server may have an address of each family."""
    if "," in address or address.replace("dns:///", "", 1).count("/"):
        return None
    try:
        found = socket.getaddrinfo(_host(address), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return 1  # the call itself will fail, and say why
    return max(Counter(family for family, _ in {(each[0], each[4]) for each in found}).values())
