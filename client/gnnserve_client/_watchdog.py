"""The watchdog finds connections on which gRPC would wait too long, and has them reopened.

A server that has frozen keeps its connections open, so an RPC to it would wait until its deadline.
A slow RPC looks just the same, and must be left to finish. Health checks tell the two apart. A
server is *hung* if it ignores a check while another server passes one. Closing its channel makes
its RPCs fail at once, and their callers then retry them on the other servers.

Reopening also helps with DNS names. When a name resolves to no address, gRPC looks it up ever more
rarely, down to once in two minutes. A new channel looks the name up at once, and leaves out any of
the name's servers that is hung.

The watchdog does no I/O itself. It yields steps for a sender to perform (see `_steps`).
"""

import threading
import time
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from grpc import RpcError, StatusCode

from gnnserve_client._routing import ONE_OF, Router, may_be_several
from gnnserve_client._steps import SERVING, Background, Flow, Reconnect, Rpc

_TICK_SECONDS = 0.05

# The watchdog stops after this long with no RPC, and the next RPC starts it again.
_IDLE_SECONDS = 5.0

# An RPC's *patience* is how long it may run before its server gets a health check, and also how
# long that check may take. The patience is this share of the RPC's timeout, within these bounds.
_PATIENCE_SHARE = 1 / 5
_MIN_PATIENCE_SECONDS = 0.1
_MAX_PATIENCE_SECONDS = 1.0

# A hung server must answer a health check this quickly before it is called again.
_RECOVERY_CHECK_SECONDS = 0.25

# Each health check that a hung server ignores keeps calls away from it for this long.
_REST_SECONDS = 5.0

# A DNS name gets this many health checks in a row, which gRPC sends to the name's servers in turn.
_CHECKS_PER_DNS_NAME = 8

# The channel to an unreachable DNS name is reopened at most this often, to look the name up again.
_LOOKUP_INTERVAL_SECONDS = 1.0


class _Watched(NamedTuple):
    """This record describes an RPC in progress. `started` is on the clock of `time.monotonic`."""

    address: str
    started: float
    patience_seconds: float


class Watchdog:
    """A `Watchdog` tracks a client's RPCs, and checks the health of servers that leave one waiting.

    The checks are made by one background flow, called the *patrol*. Threads share the watchdog's
    dicts without a lock, because each operation on a dict is atomic.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        self._multi_server_addresses = set(filter(may_be_several, router.addresses))
        # The RPCs in progress are keyed by the `id()` of their `Rpc`.
        self._pending: dict[int, _Watched] = {}
        # An address whose RPC found it unavailable or timed out is kept here until it is checked,
        # with the patience of that RPC.
        self._unanswered: dict[str, float] = {}
        self._last_rpc_started = 0.0
        # This lock is held while a patrol runs. `watch` acquires it, and `_patrol` releases it.
        self._patrolling = threading.Lock()
        self._hung: set[str] = set()
        # Each address is not checked again before the moment that is stored for it here.
        self._next_check: dict[str, float] = {}

    def watch(self, rpc: Rpc) -> Flow[Any]:
        """Make an RPC and return its response. Track it meanwhile, and start a patrol if needed."""
        now = time.monotonic()
        self._last_rpc_started = now
        patience = (rpc.deadline - now) * _PATIENCE_SHARE
        patience = min(max(patience, _MIN_PATIENCE_SECONDS), _MAX_PATIENCE_SECONDS)
        self._pending[id(rpc)] = _Watched(rpc.address, now, patience)
        try:
            if self._patrolling.acquire(blocking=False):
                yield Background(self._patrol())
            return (yield rpc)
        except RpcError as failure:
            if failure.code() in (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED):
                self._unanswered[rpc.address] = patience
            raise
        finally:
            del self._pending[id(rpc)]

    def _patrol(self) -> Flow[None]:
        """Examine the addresses that are due for a check at each tick, until the client is idle."""
        while True:
            try:
                while self._pending or time.monotonic() < self._last_rpc_started + _IDLE_SECONDS:
                    yield _TICK_SECONDS
                    for address, patience in self._suspects().items():
                        yield from self._examine(address, patience)
            finally:
                self._patrolling.release()
            # An RPC that began just before the lock was released has started no patrol of its
            # own, so this patrol must go on for it.
            if not (self._pending and self._patrolling.acquire(blocking=False)):
                return

    def _suspects(self) -> dict[str, float]:
        """Return the addresses that are due for a check, with the seconds that each check may take.

        An address is suspect if it is hung, has failed an RPC, or has an RPC past its patience.
        """
        now = time.monotonic()
        suspects = dict.fromkeys(self._hung, _RECOVERY_CHECK_SECONDS) | self._unanswered
        for address, started, patience in self._pending.copy().values():
            if now > started + patience:
                suspects[address] = patience
        return {
            address: seconds
            for address, seconds in suspects.items()
            if now >= self._next_check.get(address, 0)
        }

    def _examine(self, address: str, patience: float) -> Flow[None]:
        """Check an address's health, record whether it is hung, and reconnect if that will help."""
        self._unanswered.pop(address, None)
        started = time.monotonic()
        was_hung = address in self._hung
        status = yield from self._check_all_behind(address, patience)
        is_hung = status is StatusCode.DEADLINE_EXCEEDED
        if is_hung and not was_hung:
            is_hung = yield from self._confirm_hung(address, patience)
        self._next_check[address] = time.monotonic() + patience

        if is_hung:
            # A pinned address (see `_routing.ONE_OF`) needs no rest, as the router never picks it.
            if address in self._router.addresses:
                self._hung.add(address)
                self._router.rest(address, _REST_SECONDS)
            # A server that was already hung is reconnected again only to free an RPC that is stuck
            # on it. Its new connection may just be slow to open, and must be given the time.
            if not was_hung or self._has_rpc_from_before(address, started):
                yield Reconnect(address)
            return
        if was_hung:
            self._hung.remove(address)
            self._router.rest(address, 0)
        # Reconnecting makes gRPC look an unreachable name up again. It must wait for older RPCs,
        # because a server that is shutting down fails its checks but still finishes its calls.
        unreachable = status is StatusCode.UNAVAILABLE and self._leads_to_several(address)
        if unreachable and not self._has_rpc_from_before(address, started):
            self._next_check[address] = time.monotonic() + _LOOKUP_INTERVAL_SECONDS
            yield Reconnect(address)

    def _check_all_behind(self, address: str, patience: float) -> Flow[StatusCode]:
        """Check the servers behind an address. Return the first failing status, or else OK."""
        num_checks = _CHECKS_PER_DNS_NAME if address in self._multi_server_addresses else 1
        for _ in range(num_checks):
            status = yield from _check(address, patience)
            if status is not StatusCode.OK:
                break
        return status

    def _confirm_hung(self, silent: str, patience: float) -> Flow[bool]:
        """Return whether the address `silent`, which has just ignored a health check, is hung.

        It counts as hung only if some other server passes a check. If none does, its RPCs have
        nowhere better to go, and are left to wait.
        """
        others = [address for address in self._router.addresses if address != silent]
        # Addresses that are known to be hung are checked last.
        others.sort(key=lambda address: address in self._hung)
        # The silent address may itself lead to other servers, which are healthy.
        if silent in self._multi_server_addresses:
            others.append(silent)
        for address in others:
            status = yield from _check(address, patience)
            if status is StatusCode.OK:
                break
        else:
            return False
        if not self._leads_to_several(silent):
            return True
        # Behind a DNS name, the server that passed may be the silent server itself, which was only
        # busy for a moment. The name is hung only if it ignores a check again.
        status = yield from self._check_all_behind(silent, patience)
        return status is StatusCode.DEADLINE_EXCEEDED

    def _leads_to_several(self, address: str) -> bool:
        """Return whether an address, pinned or not, is a DNS name or a gRPC list of servers."""
        return address.removeprefix(ONE_OF) in self._multi_server_addresses

    def _has_rpc_from_before(self, address: str, moment: float) -> bool:
        pending = self._pending.copy().values()
        return any(rpc.address == address and rpc.started < moment for rpc in pending)


def _check(address: str, seconds: float) -> Flow[StatusCode]:
    """Return the status of one health check. A server that is not serving counts as UNAVAILABLE."""
    try:
        reply = yield Rpc(address, "Check", Empty(), time.monotonic() + seconds, "watchdog")
    except RpcError as failure:
        return failure.code()
    return StatusCode.OK if reply.value == SERVING else StatusCode.UNAVAILABLE
