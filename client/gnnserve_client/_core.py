"""This module implements each method of the clients once, for both `Client` and `AsyncClient`.

Each method is written as a *flow*, which is a generator that does no I/O itself. A flow yields each
RPC that it needs, and the client makes the RPC and sends the response back in (see `_steps`).
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty

from gnnserve_client._arguments import (
    Asked,
    EventOffsets,
    checked_ids,
    checked_name,
    checked_node_type,
)
from gnnserve_client._change import Change, encode_change, ids_at
from gnnserve_client._comparison import Comparison
from gnnserve_client._description import Description
from gnnserve_client._errors import (
    DeadlineExceededError,
    GnnServeError,
    InvalidRequestError,
    UnavailableError,
    UnknownNodeError,
)
from gnnserve_client._fetching import Fetcher, ReadOptions
from gnnserve_client._flows import Call, Caller
from gnnserve_client._prediction import OutputSpec, Prediction
from gnnserve_client._queries import EdgesQuery, Links, Nodes, Query, TopQuery
from gnnserve_client._scores import LinkScores, TopLinks
from gnnserve_client._seeing import Edges, Explanation, NodeRecords, asked_ids
from gnnserve_client._steps import SERVING, Flow
from gnnserve_client._streams import LogStream, WatchStream
from gnnserve_client._timing import Latency, summarise
from gnnserve_client.wire import REQUEST_ID, pb
from gnnserve_client.wire.ids import as_list, decode_ids, encode_ids
from gnnserve_client.wire.reasons import Reason

_READY_POLL_SECONDS = 0.1
_READY_ATTEMPT_SECONDS = 5.0
_LATENCY_WINDOW_CALLS = 10_000

# The limits on merging are in ids. An update counts as one id for each this many bytes.
_UPDATE_BYTES_AN_ID = 256


class Cursor(NamedTuple):
    """A `Cursor` says where the next page starts when a client lists all nodes.

    `Cursor()`, with no arguments, stands for the first page.

    Attributes:
        token: This is the page token that the server sent with the previous page.
        version: This is the graph version of the previous page. A replica that is behind this
            version must not serve the next page.
    """

    token: str = ""
    version: int = 0


class Core:
    """A `Core` implements a client's methods, and holds the state that lasts between calls.

    Most of its methods return a flow: a generator that yields the RPCs to make (see `_steps`).

    Threads share a `Core`. They read `_written_version` without a lock, and hold `_written_lock` to
    update it.
    """

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._call = caller.call
        self._rpc = caller.rpc
        self._router = caller.router
        self._addresses = caller.router.addresses
        self.require_one_server = caller.router.require_one_server
        # This is the newest graph version that this client has written to replicated servers.
        # Reads ask for at least this version, so that the client sees its own writes.
        self._written_version = 0
        self._written_lock = threading.Lock()
        self._fetcher = Fetcher(caller)
        self._round_trips: deque[float] = deque(maxlen=_LATENCY_WINDOW_CALLS)

    def latency(self) -> Latency:
        return summarise(self._round_trips.copy())

    def read_options(
        self, missing: str, assuming: Change | None, min_version: int | None, model: str | None
    ) -> ReadOptions:
        """Check the options of a read, and return them as `ReadOptions`.

        If this client has written a newer graph version than `min_version`, the read asks for that
        newer version. A replica that lags then cannot answer without the client's writes.
        """
        if missing not in ("raise", "nan"):
            raise InvalidRequestError(f"missing must be 'raise' or 'nan', not {missing!r}")
        if min_version is None:
            min_version = self._written_version
        elif not (isinstance(min_version, Integral) and 0 <= min_version < 2**63):
            raise InvalidRequestError(f"min_version must be a graph version, not {min_version!r}")
        elif min_version:
            # A `min_version` of 0 skips this branch. By passing 0, the caller accepts any version
            # of the graph, even a version that lacks this client's writes.
            min_version = max(min_version, self._written_version)
        return ReadOptions(
            missing == "nan", assuming, int(min_version), checked_name("model", model)
        )

    def wait_ready(self, timeout: float) -> Flow[None]:
        return self._call("wait_ready", timeout, self._wait_ready, timeout)

    def is_serving(self, timeout: float | None) -> Flow[bool]:
        return self._call("is_serving", timeout, self._is_serving)

    def describe(self, model: str | None, timeout: float | None) -> Flow[Description]:
        model = checked_name("model", model)
        return self._call("describe", timeout, self._fetcher.describe, model, self._written_version)

    def predict(
        self, nodes: Nodes, options: ReadOptions, timeout: float | None
    ) -> Flow[Prediction]:
        return self._call("predict", timeout, self._predict, nodes, options)

    def predict_edges(
        self, edges: EdgesQuery, options: ReadOptions, timeout: float | None
    ) -> Flow[Prediction]:
        return self._call("predict_edges", timeout, self._fetch_one, edges, options)

    def compare(
        self, request: pb.CompareRequest, options: ReadOptions, timeout: float
    ) -> Flow[Comparison]:
        return self._call("compare", timeout, self._see, "Compare", request, options, Comparison)

    def score_links(
        self, links: Links, options: ReadOptions, timeout: float | None
    ) -> Flow[LinkScores]:
        return self._call("score_links", timeout, self._fetch_one, links, options)

    def top_links(
        self, top: TopQuery, options: ReadOptions, timeout: float | None
    ) -> Flow[TopLinks]:
        return self._call("top_links", timeout, self._fetch_one, top, options)

    def predict_many(
        self, queries: Any, options: ReadOptions, timeout: float | None
    ) -> Flow[list[Any]]:
        # An argument that is not iterable becomes [None], which fails the check below.
        listed = list(queries) if isinstance(queries, Iterable) else [None]
        if not all(isinstance(query, Nodes | Links) for query in listed):
            raise InvalidRequestError("predict_many takes a list of Nodes and Links")
        return self._call("predict_many", timeout, self._fetcher.fetch, listed, options)

    def get_nodes(
        self, request: pb.GetNodesRequest, options: ReadOptions, timeout: float | None
    ) -> Flow[NodeRecords]:
        return self._call(
            "get_nodes", timeout, self._see, "GetNodes", request, options, NodeRecords
        )

    def get_edges(
        self, request: pb.GetEdgesRequest, options: ReadOptions, timeout: float | None
    ) -> Flow[Edges]:
        return self._call("get_edges", timeout, self._see, "GetEdges", request, options, Edges)

    def explain(
        self, request: pb.ExplainRequest, options: ReadOptions, timeout: float | None
    ) -> Flow[Explanation]:
        return self._call("explain", timeout, self._see, "Explain", request, options, Explanation)

    def update(
        self, change: Change, request_id: str | None, offsets: EventOffsets, timeout: float | None
    ) -> Flow[int]:
        if request_id is not None and not (request_id and isinstance(request_id, str)):
            raise InvalidRequestError(f"request_id must be some text, not {request_id!r}")
        offsets.check()
        return self._call("update", timeout, self._update, change, request_id, offsets)

    def offsets(self, timeout: float | None) -> Flow[dict[str, int]]:
        return self._call("offsets", timeout, self._offsets)

    def changes(self, since: int, follow: bool, timeout: float | None) -> LogStream:
        return LogStream(self._caller, since, follow, timeout)

    def watch(self, above: float, column: int, asked: Asked, timeout: float | None) -> WatchStream:
        return WatchStream(self._caller, above, column, asked, self._written_version, timeout)

    def erase(self, ids: Iterable[Any], node_type: str | None, timeout: float) -> Flow[list[str]]:
        request = pb.EraseRequest(node_type=checked_node_type(node_type))
        encode_ids(checked_ids(ids), request.ids)
        return self._call("erase", timeout, self._erase, request)

    def snapshot(self, model: str | None, timeout: float) -> Flow[str]:
        request = pb.SnapshotRequest(model=checked_name("model", model))
        return self._call("snapshot", timeout, self._admin_rpc, "Snapshot", request, "path")

    def reload(self, model: str | None, timeout: float) -> Flow[str]:
        request = pb.ReloadRequest(model=checked_name("model", model))
        return self._call("reload", timeout, self._admin_rpc, "Reload", request, "model_version")

    def page(
        self, asked: Asked, cursor: Cursor, timeout: float | None
    ) -> Flow[tuple[Prediction, Cursor | None]]:
        """Return one page of all nodes' outputs, and the next page's cursor or None at the end."""
        return self._call("predict_all", timeout, self._page, asked, cursor)

    def ids(self, asked: Asked, timeout: float | None) -> Flow[list[Any]]:
        return self._call("ids", timeout, self._ids, asked)

    def _wait_ready(self, call: Call, timeout: float) -> Flow[None]:
        """Poll the addresses in turn until a server is ready.

        Each attempt has a short deadline, so that a server that hangs leaves time for the others.
        """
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
        """Return whether any server passes a health check.

        A server that cannot be reached causes an error only if no other can be reached either.
        """
        failures: list[GnnServeError] = []
        retries = call.retries if len(self._addresses) == 1 else 0
        for num_tried, address in enumerate(self._addresses):
            # Divide the time that is left equally among the addresses that are still to be tried. A
            # server that hangs then cannot use up the time of the others.
            now = time.monotonic()
            deadline = now + (call.deadline - now) / (len(self._addresses) - num_tried)
            attempt = call._replace(route=[address], retries=retries, deadline=deadline)
            try:
                health = yield from self._rpc(attempt, "Check", Empty())
                if health.value == SERVING:
                    return True
            except (UnavailableError, DeadlineExceededError) as error:
                if error.reason != Reason.NOT_SERVING:
                    failures.append(error)
        if len(failures) == len(self._addresses):
            raise failures[0]
        return False

    def _fetch_one(self, call: Call, query: Query, options: ReadOptions) -> Flow[Any]:
        [result] = yield from self._fetcher.fetch(call, [query], options)
        return result

    def _predict(self, call: Call, nodes: Nodes, options: ReadOptions) -> Flow[Any]:
        [prediction] = yield from self._fetcher.fetch(call, [nodes], options)
        self._round_trips.append(prediction._seconds)
        return prediction

    def _see(
        self,
        call: Call,
        method: str,
        request: Any,
        options: ReadOptions,
        result: Callable[..., Any],
    ) -> Flow[Any]:
        """Make a read that is never split, and turn its response into a `result`."""
        request.raw_outputs = True
        request.min_version = options.min_version
        request.model = options.model
        if options.assuming is not None:
            encode_change(options.assuming, request.assuming)
        try:
            response = yield from self._rpc(call, method, request)
        except UnknownNodeError as error:
            if options.assuming and error._step is not None:
                error.ids = ids_at(options.assuming, error._step, error._positions)
            else:
                error.ids = asked_ids(request, error._positions)
            raise
        return result(request, response, call)

    def _update(
        self, call: Call, change: Change, request_id: str | None, offsets: EventOffsets
    ) -> Flow[int]:
        request = pb.UpdateRequest(request_id=request_id or call.request_id)
        if offsets.source:
            request.MergeFrom(pb.UpdateRequest(**offsets._asdict()))
        encode_change(change, request.change)
        # Use the change's request id as the call's id too, so that it appears in the server's log.
        # The call's id travels in a header, so this works only for an id that a header allows.
        if REQUEST_ID.fullmatch(request.request_id):
            call = call._replace(request_id=request.request_id)
        version_before = self._written_version
        num_ids = 1 + request.ByteSize() // _UPDATE_BYTES_AN_ID
        try:
            response = yield from self._rpc(call, "Update", request, num_ids)
        except GnnServeError as error:
            error.request_id = request.request_id
            if isinstance(error, UnknownNodeError):
                error.ids = ids_at(change, error._step or 0, error._positions)
            raise
        # The version is remembered only if the server is a replica, because a later read may reach
        # another replica that lags. A lone server always has its own writes. It may also be started
        # afresh at a lower version, and would then refuse reads that ask for the remembered
        # version.
        if response.replicated:
            is_new = bool(request.change.steps) and not response.repeated
            self._remember_write(response.graph_version, version_before, is_new)
        return int(response.graph_version)

    def _offsets(self, call: Call) -> Flow[dict[str, int]]:
        response = yield from self._rpc(call, "Offsets", Empty())
        return dict(sorted(response.offsets.items()))

    def _erase(self, call: Call, request: pb.EraseRequest) -> Flow[list[str]]:
        request.request_id = call.request_id
        version_before = self._written_version
        response = yield from self._rpc(call, "Erase", request)
        if response.replicated:
            self._remember_write(response.graph_version, version_before, is_new=False)
        return list(response.paths)

    def _remember_write(self, version: int, version_before: int, is_new: bool) -> None:
        """Record the graph version of an update, so that later reads ask for no older version.

        Args:
            version: The server acknowledged the update with this version.
            version_before: This was `_written_version` when the update was sent.
            is_new: This is true if the update created a new graph version. An empty change does
                not, and nor does a change that the server had already applied.
        """
        with self._written_lock:
            # A new change normally gets a higher version than any that this client has seen. If it
            # does not, the servers' log of changes has been restored to an earlier state. The
            # remembered version must then be lowered, or reads would ask for a version that no
            # server has.
            log_was_restored = is_new and version <= version_before
            no_write_since = self._written_version == version_before
            if version > self._written_version or (log_was_restored and no_write_since):
                self._written_version = version

    def _admin_rpc(self, call: Call, method: str, request: Any, field: str) -> Flow[str]:
        """Make a Snapshot or Reload RPC, and return one field of its response."""
        response = yield from self._rpc(call, method, request)
        return str(getattr(response, field))

    def _page(
        self, call: Call, asked: Asked, cursor: Cursor
    ) -> Flow[tuple[Prediction, Cursor | None]]:
        request = self._page_request(asked, cursor)
        page = yield from self._rpc(call, "PredictAll", request)
        ids = decode_ids(page.ids)
        spec = OutputSpec._of(page.nodes.output_spec)
        prediction = Prediction(ids, [page.nodes], spec, call)
        return prediction, _next_cursor(page)

    def _ids(self, call: Call, asked: Asked) -> Flow[list[Any]]:
        found: list[Any] = []
        cursor: Cursor | None = Cursor()
        while cursor:
            request = self._page_request(asked, cursor)
            request.ids_only = True
            page = yield from self._rpc(call, "PredictAll", request)
            found += as_list(decode_ids(page.ids))
            cursor = _next_cursor(page)
        return found

    def _page_request(self, asked: Asked, cursor: Cursor) -> pb.PredictAllRequest:
        return pb.PredictAllRequest(
            **asked._asdict(),
            page_token=cursor.token,
            raw_outputs=True,
            min_version=max(cursor.version, self._written_version),
        )


def _next_cursor(page: pb.PredictAllResponse) -> Cursor | None:
    return Cursor(page.next_page_token, page.graph_version) if page.next_page_token else None
