"""This module holds the flows behind `changes` and `watch`, which run until their reader stops.

Each is a *long poll*: an RPC that the server holds until it has news, and that is made again when
the reader wants more. Nothing piles up for a slow reader, and any replica can answer the next RPC.
"""

import math
import time
from numbers import Integral, Real
from typing import Any, Protocol

from gnnserve_client._arguments import Asked
from gnnserve_client._change import Change, decode_change
from gnnserve_client._errors import InvalidRequestError
from gnnserve_client._flows import Call, Caller
from gnnserve_client._prediction import OutputSpec, Prediction
from gnnserve_client._routing import pinned
from gnnserve_client._steps import Flow
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import as_list, as_node_ids, decode_ids, encode_ids
from gnnserve_client.wire.reasons import Reason

# The server holds a poll for at most this long, and for at most half of the call's timeout.
_WAIT_SECONDS = 10.0

# A stream should outlast a restart of its server. So only the timeout limits its retries.
_ENDLESS_RETRIES = 1 << 30


class Stream(Protocol):
    """A client turns a `Stream` into an iterator, by polling it until it has ended."""

    has_ended: bool

    def poll(self) -> Flow[list[Any]]: ...


class LogStream:
    """A `LogStream` reads a server's log of changes, a page at a time.

    Attributes:
        has_ended: This becomes true at the end of the log, unless the stream follows the log.
    """

    def __init__(self, caller: Caller, since: int, follow: bool, timeout: float | None) -> None:
        _require_count("since", since, 2**63)
        self.has_ended = False
        self._caller = caller
        self._version = int(since)
        self._follow = follow
        self._timeout = timeout

    def poll(self) -> Flow[list[tuple[int, Change]]]:
        """Return the next changes with their versions, or none if there is no news for a while."""
        return self._caller.call("changes", self._timeout, self._poll)

    def _poll(self, call: Call) -> Flow[list[tuple[int, Change]]]:
        wait_seconds = _wait_seconds(call) if self._follow else 0
        request = pb.ChangesRequest(since=self._version, wait_seconds=wait_seconds)
        response = yield from self._caller.rpc(_patient(call, wait_seconds), "Changes", request)
        changes = list(enumerate(map(decode_change, response.changes), self._version + 1))
        self._version += len(changes)
        self.has_ended = not changes and not self._follow
        return changes


class WatchStream:
    """A `WatchStream` reads the nodes that cross a threshold.

    It keeps the ids of the nodes that it has reported as above the threshold. With those, any
    server can work out what has crossed since.
    """

    has_ended = False

    def __init__(
        self,
        caller: Caller,
        above: float,
        column: int,
        asked: Asked,
        min_version: int,
        timeout: float | None,
    ) -> None:
        _require_number("above", above)
        _require_count("column", column, 2**32)
        self._caller = caller
        self._timeout = timeout
        self._request = pb.WatchRequest(
            **asked._asdict(),
            above=float(above),
            column=int(column),
            min_version=min_version,
            raw_outputs=True,
        )
        self._ids_above: set[Any] = set()
        self._is_first = True
        # The server at this address knows the watch. It is None until a watch has been opened.
        self._address: str | None = None

    def poll(self) -> Flow[list[Prediction]]:
        """Return a prediction of the next crossings, or nothing if there are none for a while."""
        return self._caller.call("watch", self._timeout, self._poll)

    def _poll(self, call: Call) -> Flow[list[Prediction]]:
        call.route[0] = self._address or call.route[0]
        while True:
            try:
                pages = yield from self._pages(call)
                break
            except InvalidRequestError as error:
                if error.reason != Reason.WATCH_LOST:
                    raise
                self._request.token = ""
        self._address = call.route[0]

        ids = [node for page in pages for node in as_list(decode_ids(page.ids))]
        self._ids_above.symmetric_difference_update(ids)
        # A lone server never lags. It may be restored to an older version, and the watch goes on.
        self._request.min_version = pages[0].nodes.graph_version if pages[0].replicated else 0
        is_news = self._is_first or bool(ids)
        self._is_first = False
        if not is_news:
            return []
        spec = OutputSpec._of(pages[0].nodes.output_spec)
        return [Prediction(as_node_ids(ids), [page.nodes for page in pages], spec, call)]

    def _pages(self, call: Call) -> Flow[list[pb.WatchResponse]]:
        """Return the responses that together hold the crossings of one graph version."""
        request = self._request
        pages: list[pb.WatchResponse] = []
        while not pages or pages[-1].has_more:
            call.route[0] = pinned(call.route[0])
            request.ClearField("known_above")
            if not request.token:
                encode_ids(as_node_ids(list(self._ids_above)), request.known_above)
            request.wait_seconds = 0 if self._is_first else _wait_seconds(call)
            page = yield from self._caller.rpc(
                _patient(call, request.wait_seconds), "Watch", request
            )
            request.token = page.token
            pages.append(page)
        return pages


def _require_number(name: str, value: Any) -> None:
    if not isinstance(value, Real) or math.isnan(value):
        raise InvalidRequestError(f"{name} must be a number, not {value!r}")


def _require_count(name: str, value: Any, limit: int) -> None:
    if not (isinstance(value, Integral) and 0 <= int(value) < limit):
        raise InvalidRequestError(f"{name} must be an integer from 0, not {value!r}")


def _wait_seconds(call: Call) -> float:
    return max(min(_WAIT_SECONDS, (call.deadline - time.monotonic()) / 2), 0)


def _patient(call: Call, wait_seconds: float) -> Call:
    """Return a call that retries until its timeout, which does not count the server's wait."""
    retries = _ENDLESS_RETRIES if call.retries else 0
    return call._replace(retries=retries, deadline=call.deadline + wait_seconds)
