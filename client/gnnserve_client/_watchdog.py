"""The watchdog finds connections on which gRPC would wait too long, and has them reopened.

A server that has frozen keeps its connections open, so an RPC to it would wait until its deadline.
To the client, an RPC that is merely slow looks just the same, but must be left to finish. The
watchdog uses health checks to tell the two cases apart. A server is *hung* if it does not answer a
check while another server passes one. The watchdog closes the channel to a hung server. The RPCs on
that channel then fail at once, and their callers retry them on the other servers.

Reopening a channel also helps with DNS names. When a name resolves to no address, gRPC waits longer
and longer between look-ups, up to two minutes. A new channel looks the name up at once. A new
channel also avoids any hung server that the name leads to, because it uses a server only after that
server has reported itself healthy.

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

# An RPC's *patience* is how long it may run before the watchdog sends its server a health check.
# The check is given the same length of time to be answered. The patience is `_PATIENCE_SHARE` of
# the RPC's timeout, but is kept between the minimum and the maximum below.
_PATIENCE_SHARE = 1 / 5
_MIN_PATIENCE_SECONDS = 0.1
_MAX_PATIENCE_SECONDS = 1.0

# A server that was found to be hung counts as recovered once it answers a health check within this
# many seconds.
_RECOVERY_CHECK_SECONDS = 0.25

# Each time that a hung server fails to answer a health check, calls avoid it for this long.
_REST_SECONDS = 5.0

# A DNS name may lead to several servers, and gRPC sends each health check to the next of them. The
# name therefore gets this many checks in a row, so that the checks reach different servers.
_CHECKS_PER_DNS_NAME = 8

# The channel to an unreachable DNS name is reopened at most this often, to look the name up again.
_LOOKUP_INTERVAL_SECONDS = 1.0


class _Watched(NamedTuple):
    """This record describes an RPC in progress. `started` is on the clock of `time.monotonic`."""

    address: str
    started: float
    patience_seconds: float


class Watchdog:
    """A `Watchdog` tracks a client's RPCs, and checks a server's health if an RPC to it is slow.

    The checks are made by one background flow, called the *patrol*. Threads share the watchdog's
    dicts without a lock, because each operation on a dict is atomic.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        self._multi_server_addresses = set(filter(may_be_several, router.addresses))
        # The RPCs in progress are keyed by the `id()` of their `Rpc`.
        self._pending: dict[int, _Watched] = {}
        # When an RPC times out or finds its server unavailable, its address is kept here until it
        # has had a health check. The value is the number of seconds that the check may take.
        self._unanswered: dict[str, float] = {}
        self._last_rpc_started = 0.0
        # This lock is held while `_patrol`, the background loop of health checks, is running, so
        # that only one such loop runs at a time. `watch` acquires it, and `_patrol` releases it.
        self._patrolling = threading.Lock()
        self._hung: set[str] = set()
        # For each address, this holds the earliest time at which it may be checked again.
        self._next_check: dict[str, float] = {}

    def watch(self, rpc: Rpc) -> Flow[Any]:
        """Make an RPC and return its response, and track the RPC while it is in progress.

        This also starts the background health checks, in `_patrol`, if they are not running.
        """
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
        """Wake at short intervals to run the health checks that are due, until the client idles."""
        while True:
            try:
                while self._pending or time.monotonic() < self._last_rpc_started + _IDLE_SECONDS:
                    yield _TICK_SECONDS
                    for address, patience in self._suspects().items():
                        yield from self._examine(address, patience)
            finally:
                self._patrolling.release()
            # An RPC may have begun after the loop above ended, but before the lock was released.
            # That RPC found the lock held, and so started no new patrol. This patrol must then go
            # on, so that the RPC is watched.
            if not (self._pending and self._patrolling.acquire(blocking=False)):
                return

    def _suspects(self) -> dict[str, float]:
        """Return the addresses that are due for a check, with the seconds that each check may take.

        An address needs a check if it is known to be hung, if an RPC to it has failed, or if an RPC
        to it has been running for longer than that RPC's `patience_seconds`.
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
            # Have the router avoid the hung address. This is skipped for an address with the prefix
            # `ONE_OF`, which ties a call to just one of the servers behind a DNS name or a gRPC
            # list. Such an address is not in the router's list, so the router never picks it.
            if address in self._router.addresses:
                self._hung.add(address)
                self._router.rest(address, _REST_SECONDS)
            # Reconnect when a server is first found to be hung. After that, reconnect only if an
            # RPC is stuck on the server. The new connection may just be slow to open, and closing
            # it after every check would never let it finish opening.
            if not was_hung or self._has_rpc_from_before(address, started):
                yield Reconnect(address)
            return
        if was_hung:
            self._hung.remove(address)
            self._router.rest(address, 0)
        # If a DNS name is unreachable, reconnecting makes gRPC look the name up again. But
        # reconnecting also fails the RPCs in progress, so it is put off while any RPC from before
        # this check is running. Such an RPC may yet succeed: a server that is shutting down fails
        # its health checks, but still finishes its calls.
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

        The address counts as hung only if some other server passes a check. If no server passes, a
        retry elsewhere would not help, so the RPCs to `silent` are left to wait.
        """
        others = [address for address in self._router.addresses if address != silent]
        # Addresses that are known to be hung are checked last.
        others.sort(key=lambda address: address in self._hung)
        # If `silent` is a DNS name or a gRPC list, other servers behind it may be healthy. So it is
        # checked again too, after all the other addresses.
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
        # `silent` leads to several servers, and gRPC does not say which of them passed the check
        # above. It may have been the very server that ignored the first check, and was only busy
        # for a moment. So `silent` counts as hung only if a further check goes unanswered.
        status = yield from self._check_all_behind(silent, patience)
        return status is StatusCode.DEADLINE_EXCEEDED

    def _leads_to_several(self, address: str) -> bool:
        """Return whether an address is a DNS name or a gRPC list of servers.

        The prefix `ONE_OF`, which ties a call to just one of those servers, is ignored.
        """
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
