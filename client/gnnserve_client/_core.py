"""A client's operations, as flows: what to ask, in how many RPCs, and what the answers mean."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.empty_pb2 import Empty

from gnnserve_client._description import Description, Limits, decode_description
from gnnserve_client._errors import (
    DeadlineExceededError,
    InvalidRequestError,
    UnavailableError,
    UnknownNodeError,
)
from gnnserve_client._flows import Call, Caller, Flow
from gnnserve_client._prediction import OutputSpec, Prediction
from gnnserve_client._timing import Latency, summarise
from gnnserve_client.wire import ENVELOPE_BYTES, pb
from gnnserve_client.wire.ids import (
    NodeIds,
    as_node_ids,
    decode_ids,
    describe_unknown,
    encode_ids,
    pick,
)
from gnnserve_client.wire.reasons import Reason

_SERVING = 1  # in grpc.health.v1
_READY_POLL_SECONDS = 0.1
_READY_ATTEMPT_SECONDS = 5.0
_LATENCY_WINDOW_CALLS = 10_000
_SMALL_CALL_IDS = 1024  # a call this small is sent without first asking for the limits


class Core:
    """Shared by threads without a lock: every field is replaced whole, and any value is valid."""

    def __init__(self, caller: Caller) -> None:
        self._call, self._rpc = caller.call, caller.rpc
        self._limits: Limits | None = None
        self._specs: dict[str, tuple[str, OutputSpec]] = {}  # by node type, with the model version
        self._round_trips: deque[float] = deque(maxlen=_LATENCY_WINDOW_CALLS)

    def latency(self) -> Latency:
        return summarise(self._round_trips.copy())

    def wait_ready(self, timeout: float) -> Flow[None]:
        return self._call("wait_ready", timeout, self._wait_ready, timeout)

    def is_serving(self, timeout: float | None) -> Flow[bool]:
        return self._call("is_serving", timeout, self._is_serving)

    def describe(self, timeout: float | None) -> Flow[Description]:
        return self._call("describe", timeout, self._describe)

    def predict(
        self, ids: Any, node_type: str | None, missing: str, timeout: float | None
    ) -> Flow[Prediction]:
        if missing not in ("raise", "nan"):
            raise InvalidRequestError(f"missing must be 'raise' or 'nan', not {missing!r}")
        try:
            ids = as_node_ids(ids)
        except ValueError as error:
            raise InvalidRequestError(str(error)) from None
        return self._call("predict", timeout, self._predict, ids, _name(node_type), missing)

    def page(
        self, node_type: str | None, token: str, timeout: float | None
    ) -> Flow[tuple[Prediction, str]]:
        """One page of all nodes, and the token for the next."""
        return self._call("predict_all", timeout, self._page, _name(node_type), token)

    def ids(self, node_type: str | None, timeout: float | None) -> Flow[list[Any]]:
        return self._call("ids", timeout, self._ids, _name(node_type))

    def _wait_ready(self, call: Call, timeout: float) -> Flow[None]:
        while True:
            deadline = min(call.deadline, time.monotonic() + _READY_ATTEMPT_SECONDS)
            try:
                yield from self._describe(call._replace(deadline=deadline, retries=0))
                return
            except (UnavailableError, DeadlineExceededError) as error:
                if time.monotonic() + 2 * _READY_POLL_SECONDS >= call.deadline:
                    message = f"not ready within {timeout:g} s: {error}"
                    raise UnavailableError(message, error.reason) from None
            yield _READY_POLL_SECONDS

    def _is_serving(self, call: Call) -> Flow[bool]:
        status = yield from self._rpc(call, "Check", Empty())
        return bool(status.value == _SERVING)

    def _describe(self, call: Call) -> Flow[Description]:
        response = yield from self._rpc(call, "Describe", pb.DescribeRequest())
        description = decode_description(response)
        self._limits = description.limits
        return description

    def _predict(self, call: Call, ids: NodeIds, node_type: str, missing: str) -> Flow[Prediction]:
        try:
            chunks, spec = yield from self._fetch(call, ids, node_type, missing == "nan")
        except UnknownNodeError as error:
            if error._positions:
                error.ids = pick(ids, error._positions)
                raise
            # The error could not list every unknown id. An answer can.
            chunks, spec = yield from self._fetch(call, ids, node_type, True)
        prediction = Prediction(ids, chunks, spec, seconds := call.seconds, call.request_id)
        if missing == "raise" and any(chunk.missing_positions for chunk in chunks):
            unknown = pick(ids, np.flatnonzero(~prediction.found))
            message = describe_unknown(unknown, len(unknown))
            raise UnknownNodeError(message, Reason.UNKNOWN_NODE, unknown)
        self._round_trips.append(seconds)
        return prediction

    def _page(self, call: Call, node_type: str, token: str) -> Flow[tuple[Prediction, str]]:
        request = pb.PredictAllRequest(node_type=node_type, page_token=token, raw_outputs=True)
        page = yield from self._rpc(call, "PredictAll", request)
        ids, spec = decode_ids(page.ids), OutputSpec._of(page.nodes.output_spec)
        prediction = Prediction(ids, [page.nodes], spec, call.seconds, call.request_id)
        return prediction, page.next_page_token

    def _ids(self, call: Call, node_type: str) -> Flow[list[Any]]:
        request = pb.PredictAllRequest(node_type=node_type, raw_outputs=True, ids_only=True)
        found: list[Any] = []
        while True:
            page = yield from self._rpc(call, "PredictAll", request)
            ids = decode_ids(page.ids)
            found += ids if isinstance(ids, list) else ids.tolist()
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    def _fetch(
        self, call: Call, ids: NodeIds, node_type: str, allow_missing: bool
    ) -> Flow[tuple[list[pb.PredictResponse], OutputSpec]]:
        """Answer `ids` in as many RPCs as the limits need, all from one graph and one model."""
        if self._limits is None and len(ids) > _SMALL_CALL_IDS:
            yield from self._describe(call)
        restarts = 0
        while restarts <= call.retries:
            limits, (known_version, spec) = self._limits, self._specs.get(node_type, ("", None))
            chunks: list[pb.PredictResponse] = []
            try:
                for part in _split(ids, limits):
                    request = pb.PredictRequest(
                        node_type=node_type,
                        allow_missing=allow_missing or len(part) < len(ids),
                        raw_outputs=True,
                        known_model_version=known_version,
                    )
                    encode_ids(part, request.ids)
                    chunk = yield from self._rpc(call, "Predict", request, len(part))
                    if spec is None or chunk.model_version != known_version:
                        known_version, spec = chunk.model_version, OutputSpec._of(chunk.output_spec)
                        self._specs[node_type] = known_version, spec
                    chunks.append(chunk)
            except InvalidRequestError as error:
                if error.reason != Reason.OVER_LIMIT:
                    raise
                if (yield from self._describe(call)).limits == limits:
                    raise
                continue
            if len({(chunk.graph_version, chunk.model_version) for chunk in chunks}) == 1:
                assert spec is not None
                return chunks, spec
            restarts += 1
        raise UnavailableError("the graph or the model kept changing between this call's chunks")


def _name(node_type: str | None) -> str:
    if not isinstance(node_type, str | None):
        raise InvalidRequestError(f"node_type must be text, not {node_type!r}")
    return node_type or ""


def _split(ids: NodeIds, limits: Limits | None) -> Iterator[NodeIds]:
    """Cut ids into pieces that each fit in one request. An empty list is one piece."""
    if limits is None or len(ids) <= 1:
        yield ids
        return
    # Text takes up to 4 bytes a character, and 6 for its tag and length.
    id_bytes = 4 * max(map(len, ids)) + 6 if isinstance(ids, list) else ids.itemsize
    fit = (limits.max_message_bytes - ENVELOPE_BYTES) // id_bytes
    size = max(1, min(limits.max_ids_per_call, fit))
    for start in range(0, len(ids), size):
        yield ids[start : start + size]
