"""Finds the connections that gRPC would wait on for too long, and has them opened anew.

A server that has frozen keeps its connections open, so an RPC to it would wait until its deadline.
A slow RPC looks just the same, and must be left to finish. Health checks tell the two apart. A
server is *hung* if it ignores a check while another server passes one. Closing its channel makes
its RPCs fail at once, and their callers then retry them on the other servers.

A DNS name that has had no address is looked up ever more rarely, down to once in two minutes. A new
channel looks it up at once, and leaves out any of the name's servers that is hung.

Like the flows of a client's methods, the watchdog does no I/O itself.
"""

import threading
import time
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from grpc import RpcError, StatusCode

from gnnserve_client._routing import ONE_OF, Router, may_be_several
from gnnserve_client._steps import SERVING, Background, Flow, Reconnect, Rpc

_TICK_SECONDS = 0.05
_IDLE_SECONDS = 5.0  # The watchdog ends after this long with no RPC, and the next RPC starts it.

# An RPC is overdue after this share of its time, within these bounds. A check gets as long again.
_PATIENCE_SHARE = 1 / 5
_MIN_PATIENCE_SECONDS = 0.1
_MAX_PATIENCE_SECONDS = 1.0

_RECOVERY_CHECK_SECONDS = 0.25  # A hung server must answer this quickly to be called again.
_REST_SECONDS = 5.0  # Each check that it ignores keeps calls from it for this long.
_CHECKS_OF_A_NAME = 8  # gRPC sends them to the name's servers in turn.
_LOOKUP_INTERVAL_SECONDS = 1.0


class _Watched(NamedTuple):
    """An RPC in progress."""

    address: str
    started: float  # on time.monotonic
    patience_seconds: float


class Watchdog:
    """Threads share it with no lock, as each step on a dict is atomic."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._names = {each for each in router.addresses if may_be_several(each)}
        self._pending: dict[int, _Watched] = {}  # by the RPC's id()
        self._unanswered: dict[str, float] = {}  # The patience of an RPC that failed, by address.
        self._active_at = 0.0
        self._patrolling = threading.Lock()  # `watch` takes it, and `_patrol` gives it back.
        self._hung: set[str] = set()
        self._next_check: dict[str, float] = {}  # by address

    def watch(self, rpc: Rpc) -> Flow[Any]:
        """Make an RPC under the watchdog's eye, and return its response."""
        self._active_at = now = time.monotonic()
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
        """Examine each address that gives cause, until the client has fallen idle."""
        while True:
            try:
                while self._pending or time.monotonic() < self._active_at + _IDLE_SECONDS:
                    yield _TICK_SECONDS
                    for address, patience in self._suspects().items():
                        yield from self._examine(address, patience)
            finally:
                self._patrolling.release()
            # An RPC that began just before the release has started no patrol of its own.
            if not (self._pending and self._patrolling.acquire(blocking=False)):
                return

    def _suspects(self) -> dict[str, float]:
        """List the addresses that are due for a check, each with the seconds that it may take."""
        now = time.monotonic()
        suspects = dict.fromkeys(self._hung, _RECOVERY_CHECK_SECONDS) | self._unanswered
        for address, started, patience in self._pending.copy().values():
            if now > started + patience:
                suspects[address] = patience
        return {k: seconds for k, seconds in suspects.items() if now >= self._next_check.get(k, 0)}

    def _examine(self, address: str, patience: float) -> Flow[None]:
        self._unanswered.pop(address, None)
        started, was_hung = time.monotonic(), address in self._hung
        status = yield from self._check_all_behind(address, patience)
        is_hung = status is StatusCode.DEADLINE_EXCEEDED
        if is_hung and not was_hung:
            is_hung = yield from self._is_alone_in_silence(address, patience)
        self._next_check[address] = time.monotonic() + patience

        if is_hung:
            if address in self._router.addresses:  # A channel that is pinned takes no new calls.
                self._hung.add(address)
                self._router.rest(address, _REST_SECONDS)
            # A connection that is only slow to open must be left to open.
            if not was_hung or self._has_rpc_from_before(address, started):
                yield Reconnect(address)
            return
        if was_hung:
            self._hung.remove(address)
            self._router.rest(address, 0)
        # A server that is shutting down fails its checks, and still finishes its calls.
        unreachable = status is StatusCode.UNAVAILABLE and self._is_name(address)
        if unreachable and not self._has_rpc_from_before(address, started):
            self._next_check[address] = time.monotonic() + _LOOKUP_INTERVAL_SECONDS
            yield Reconnect(address)

    def _check_all_behind(self, address: str, patience: float) -> Flow[StatusCode]:
        """Return the status of the first check that does not pass, or else OK."""
        for _ in range(_CHECKS_OF_A_NAME if address in self._names else 1):
            if (status := (yield from _check(address, patience))) is not StatusCode.OK:
                break
        return status

    def _is_alone_in_silence(self, silent: str, patience: float) -> Flow[bool]:
        """Whether some other server passes a check. If none does, waiting is the best hope."""
        others = [each for each in self._router.addresses if each != silent]
        others.sort(key=self._hung.__contains__)
        if silent in self._names:  # It may have other servers behind it.
            others.append(silent)
        for address in others:
            if (yield from _check(address, patience)) is StatusCode.OK:
                break
        else:
            return False
        if not self._is_name(silent):
            return True
        # The one that passed may be the same server, which was only busy for a moment.
        status = yield from self._check_all_behind(silent, patience)
        return status is StatusCode.DEADLINE_EXCEEDED

    def _is_name(self, address: str) -> bool:
        return address.removeprefix(ONE_OF) in self._names

    def _has_rpc_from_before(self, address: str, moment: float) -> bool:
        pending = self._pending.copy().values()
        return any(each.address == address and each.started < moment for each in pending)


def _check(address: str, seconds: float) -> Flow[StatusCode]:
    """Make a health check. A server that answers and is not serving counts as UNAVAILABLE."""
    try:
        reply = yield Rpc(address, "Check", Empty(), time.monotonic() + seconds, "watchdog")
    except RpcError as failure:
        return failure.code()
    return StatusCode.OK if reply.value == SERVING else StatusCode.UNAVAILABLE
