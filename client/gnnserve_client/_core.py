"""A client's operations, as flows: one for each of its methods."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty

from gnnserve_client._arguments import checked_node_type
from gnnserve_client._change import Change, encode_change, ids_at
from gnnserve_client._description import Description
from gnnserve_client._errors import (
    DeadlineExceededError,
    GnnServeError,
    InvalidRequestError,
    UnavailableError,
    UnknownNodeError,
)
from gnnserve_client._fetching import Fetcher, Terms
from gnnserve_client._flows import Call, Caller
from gnnserve_client._prediction import OutputSpec, Prediction
from gnnserve_client._queries import Links, Nodes, Query, Top
from gnnserve_client._scores import LinkScores, TopLinks
from gnnserve_client._steps import SERVING, Flow
from gnnserve_client._timing import Latency, summarise
from gnnserve_client.wire import REQUEST_ID, pb
from gnnserve_client.wire.ids import as_list, decode_ids
from gnnserve_client.wire.reasons import Reason

_READY_POLL_SECONDS = 0.1
_READY_ATTEMPT_SECONDS = 5.0
_LATENCY_WINDOW_CALLS = 10_000


class Cursor(NamedTuple):
    token: str = ""
    version: int = 0  # of the last page. Another replica must not be behind it


class Core:
    """Shared by threads: every field is replaced whole, and any value is valid."""

    def __init__(self, caller: Caller) -> None:
        self._call, self._rpc = caller.call, caller.rpc
        self._router = caller.router
        self._addresses = caller.router.addresses
        self.require_one_server = caller.router.require_one_server
        self._written = 0  # the newest version that this client has made in a shared log
        self._written_lock = threading.Lock()
        self._fetcher = Fetcher(caller)
        self._round_trips: deque[float] = deque(maxlen=_LATENCY_WINDOW_CALLS)

    def latency(self) -> Latency:
        return summarise(self._round_trips.copy())

    def terms(self, missing: str, assuming: Change | None, min_version: int | None) -> Terms:
        if missing not in ("raise", "nan"):
            raise InvalidRequestError(f"missing must be 'raise' or 'nan', not {missing!r}")
        if min_version is None:
            min_version = self._written
        elif not (isinstance(min_version, Integral) and 0 <= min_version < 2**63):
            raise InvalidRequestError(f"min_version must be a graph version, not {min_version!r}")
        elif min_version:  # 0 takes any version, even one from before our own writes
            min_version = max(min_version, self._written)
        return Terms(missing == "nan", assuming, int(min_version))

    def wait_ready(self, timeout: float) -> Flow[None]:
        return self._call("wait_ready", timeout, self._wait_ready, timeout)

    def is_serving(self, timeout: float | None) -> Flow[bool]:
        return self._call("is_serving", timeout, self._is_serving)

    def describe(self, timeout: float | None) -> Flow[Description]:
        return self._call("describe", timeout, self._fetcher.describe, self._written)

    def predict(self, nodes: Nodes, terms: Terms, timeout: float | None) -> Flow[Prediction]:
        return self._call("predict", timeout, self._predict, nodes, terms)

    def score_links(self, links: Links, terms: Terms, timeout: float | None) -> Flow[LinkScores]:
        return self._call("score_links", timeout, self._one, links, terms)

    def top_links(self, top: Top, terms: Terms, timeout: float | None) -> Flow[TopLinks]:
        return self._call("top_links", timeout, self._one, top, terms)

    def predict_many(self, queries: Any, terms: Terms, timeout: float | None) -> Flow[list[Any]]:
        asked = list(queries) if isinstance(queries, Iterable) else [None]
        if not all(isinstance(each, Nodes | Links) for each in asked):
            raise InvalidRequestError("predict_many takes a list of Nodes and Links")
        return self._call("predict_many", timeout, self._fetcher.fetch, asked, terms)

    def update(self, change: Change, request_id: str | None, timeout: float | None) -> Flow[int]:
        if request_id is not None and not (request_id and isinstance(request_id, str)):
            raise InvalidRequestError(f"request_id must be some text, not {request_id!r}")
        return self._call("update", timeout, self._update, change, request_id)

    def snapshot(self, timeout: float) -> Flow[str]:
        return self._call("snapshot", timeout, self._order, "Snapshot", "path")

    def reload(self, timeout: float) -> Flow[str]:
        return self._call("reload", timeout, self._order, "Reload", "model_version")

    def page(
        self, node_type: str | None, after: Cursor, timeout: float | None
    ) -> Flow[tuple[Prediction, Cursor | None]]:
        """One page of all nodes, and where the next starts."""
        return self._call("predict_all", timeout, self._page, checked_node_type(node_type), after)

    def ids(self, node_type: str | None, timeout: float | None) -> Flow[list[Any]]:
        return self._call("ids", timeout, self._ids, checked_node_type(node_type))

    def _wait_ready(self, call: Call, timeout: float) -> Flow[None]:
        """Ask each address in turn. One that hangs leaves time for the others."""
        attempt_seconds = min(timeout / len(self._addresses), _READY_ATTEMPT_SECONDS)
        while True:
            deadline = min(call.deadline, time.monotonic() + attempt_seconds)
            try:
                yield from self._fetcher.describe(call._replace(deadline=deadline, retries=0))
                return
            except (UnavailableError, DeadlineExceededError) as error:
                if time.monotonic() + 2 * _READY_POLL_SECONDS >= call.deadline:
                    message = f"not ready within {timeout:g} s: {error}"
                    raise UnavailableError(message, error.reason) from None
            call.route[0] = self._router.next(besides=call.route)
            yield _READY_POLL_SECONDS

    def _is_serving(self, call: Call) -> Flow[bool]:
        """Whether any is. It fails only if none can be reached."""
        failures: list[GnnServeError] = []
        retries = call.retries * (len(self._addresses) == 1)
        for tried, address in enumerate(self._addresses):
            now = time.monotonic()  # one that hangs must leave time for the rest
            deadline = now + (call.deadline - now) / (len(self._addresses) - tried)
            alone = call._replace(route=[address], retries=retries, deadline=deadline)
            try:
                if (yield from self._rpc(alone, "Check", Empty())).value == SERVING:
                    return True
            except (UnavailableError, DeadlineExceededError) as error:
                failures += [error] * (error.reason != Reason.NOT_SERVING)
        if len(failures) == len(self._addresses):
            raise failures[0]
        return False

    def _one(self, call: Call, query: Query, terms: Terms) -> Flow[Any]:
        [result] = yield from self._fetcher.fetch(call, [query], terms)
        return result

    def _predict(self, call: Call, nodes: Nodes, terms: Terms) -> Flow[Any]:
        [prediction] = yield from self._fetcher.fetch(call, [nodes], terms)
        self._round_trips.append(prediction._seconds)
        return prediction

    def _update(self, call: Call, change: Change, request_id: str | None) -> Flow[int]:
        request = pb.UpdateRequest(request_id=request_id or call.request_id)
        encode_change(change, request.change)
        if REQUEST_ID.fullmatch(request.request_id):
            call = call._replace(request_id=request.request_id)
        earlier = self._written
        try:
            response = yield from self._rpc(call, "Update", request)
        except GnnServeError as error:
            error.request_id = request.request_id
            if isinstance(error, UnknownNodeError):
                error.ids = ids_at(change, error._step or 0, error._positions)
            raise
        if response.replicated:  # a lone server is never behind, but may be started anew
            with self._written_lock:
                # A new change gets a version that we have had only if the log has been restored.
                is_new = request.change.steps and not response.repeated
                restored = is_new and response.graph_version <= earlier == self._written
                self._written = max(0 if restored else self._written, response.graph_version)
        return int(response.graph_version)

    def _order(self, call: Call, method: str, field: str) -> Flow[str]:
        """Make an RPC that is meant for one server, and has an empty request."""
        return str(getattr((yield from self._rpc(call, method, Empty())), field))

    def _page(
        self, call: Call, node_type: str, after: Cursor
    ) -> Flow[tuple[Prediction, Cursor | None]]:
        request = self._page_request(node_type, after)
        page = yield from self._rpc(call, "PredictAll", request)
        ids, spec = decode_ids(page.ids), OutputSpec._of(page.nodes.output_spec)
        prediction = Prediction(ids, [page.nodes], spec, call)
        return prediction, _next(page)

    def _ids(self, call: Call, node_type: str) -> Flow[list[Any]]:
        found: list[Any] = []
        after: Cursor | None = Cursor()
        while after:
            request = self._page_request(node_type, after)
            request.ids_only = True
            page = yield from self._rpc(call, "PredictAll", request)
            found += as_list(decode_ids(page.ids))
            after = _next(page)
        return found

    def _page_request(self, node_type: str, after: Cursor) -> pb.PredictAllRequest:
        return pb.PredictAllRequest(
            node_type=node_type,
            page_token=after.token,
            raw_outputs=True,
            min_version=max(after.version, self._written),
        )


def _next(page: pb.PredictAllResponse) -> Cursor | None:
    return Cursor(page.next_page_token, page.graph_version) if page.next_page_token else None
