"""Everything that a client does except I/O, so that it exists once for both clients.

Each operation is a flow: a generator that yields an `Rpc` to make or a number of seconds to
sleep. The client sends the response back in, or throws the `grpc.RpcError` in.
"""

import math
import random
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import grpc
import numpy as np

from gnnserve_client._channels import is_loopback
from gnnserve_client._description import Description, Limits, decode_description
from gnnserve_client._errors import (
    AuthError,
    DeadlineExceededError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnknownNodeError,
    trailers,
    translate,
)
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
from gnnserve_client.wire.reasons import UNKNOWN_COUNT_TRAILER, UNKNOWN_POSITIONS_TRAILER, Reason

_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 1.0
_READY_POLL_SECONDS = 0.1
_READY_ATTEMPT_SECONDS = 5.0
_LATENCY_WINDOW_CALLS = 10_000
_MERGEABLE_IDS = 256
_SMALL_CALL_IDS = 1024  # a call this small is sent without first asking for the limits


class Rpc(NamedTuple):
    address: str
    method: str
    request: Any
    deadline: float  # on time.monotonic
    num_ids: int = 0

    @property
    def mergeable(self) -> bool:
        return 0 < self.num_ids <= _MERGEABLE_IDS


T = TypeVar("T")
Flow: TypeAlias = Generator[Rpc | float, Any, T]


class Core:
    """Shared by threads without a lock: every field is replaced whole, and any value is valid."""

    def __init__(
        self, address: str | Sequence[str], timeout: float, token: str | None, retries: int
    ) -> None:
        self._addresses = [address] if isinstance(address, str) else list(address)
        if not self._addresses or not all(a and isinstance(a, str) for a in self._addresses):
            raise InvalidRequestError(f"address must be 'host:port' or a list of them: {address!r}")
        for each in self._addresses:
            if each.startswith(("http://", "https://")):
                raise InvalidRequestError(f"address must be 'host:port', with no scheme: {each!r}")
            if token and not is_loopback(each):
                raise AuthError(f"a token would travel to {each} in clear text")
        if not isinstance(retries, int) or retries < 0:
            raise InvalidRequestError(f"retries must be 0 or more, not {retries!r}")
        self.metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._timeout = _checked(timeout)
        self._retries = retries
        self._current = 0  # index of the address that calls go to
        self._limits: Limits | None = None
        self._specs: dict[str, tuple[str, OutputSpec]] = {}  # by node type, with the model version
        self._round_trips: deque[float] = deque(maxlen=_LATENCY_WINDOW_CALLS)

    def latency(self) -> Latency:
        return summarise(self._round_trips.copy())

    def wait_ready(self, timeout: float) -> Flow[None]:
        deadline = self._deadline(timeout)
        while True:
            try:
                yield from self._describe(min(deadline, self._deadline(_READY_ATTEMPT_SECONDS)), 0)
                return
            except (UnavailableError, DeadlineExceededError) as error:
                if time.monotonic() + 2 * _READY_POLL_SECONDS >= deadline:
                    message = f"not ready within {timeout:g} s: {error}"
                    raise UnavailableError(message, error.reason) from None
            yield _READY_POLL_SECONDS

    def describe(self, timeout: float | None) -> Flow[Description]:
        return self._describe(self._deadline(timeout), self._retries)

    def predict(
        self, ids: Any, node_type: str | None, missing: str, timeout: float | None
    ) -> Flow[Prediction]:
        started, deadline = time.monotonic(), self._deadline(timeout)
        if missing not in ("raise", "nan"):
            raise InvalidRequestError(f"missing must be 'raise' or 'nan', not {missing!r}")
        if not isinstance(node_type, str | None):
            raise InvalidRequestError(f"node_type must be text, not {node_type!r}")
        try:
            ids = as_node_ids(ids)
        except ValueError as error:
            raise InvalidRequestError(str(error)) from None

        try:
            chunks, spec = yield from self._fetch(ids, node_type or "", missing == "nan", deadline)
        except UnknownNodeError as error:
            if error.ids:
                raise
            # The error could not hold every unknown id. An answer can.
            chunks, spec = yield from self._fetch(ids, node_type or "", True, deadline)
        prediction = Prediction(ids, chunks, spec, seconds := time.monotonic() - started)
        if missing == "raise" and any(chunk.missing_positions for chunk in chunks):
            unknown = pick(ids, np.flatnonzero(~prediction.found))
            message = describe_unknown(unknown, len(unknown))
            raise UnknownNodeError(message, Reason.UNKNOWN_NODE, unknown)
        self._round_trips.append(seconds)
        return prediction

    def page(
        self, node_type: str | None, token: str, timeout: float | None
    ) -> Flow[tuple[Prediction, str]]:
        """One page of all nodes, and the token for the next."""
        started, deadline = time.monotonic(), self._deadline(timeout)
        request = pb.PredictAllRequest(node_type=node_type, page_token=token, raw_outputs=True)
        page = yield from self._call("PredictAll", request, deadline, self._retries)
        spec, seconds = OutputSpec._of(page.nodes.output_spec), time.monotonic() - started
        return Prediction(decode_ids(page.ids), [page.nodes], spec, seconds), page.next_page_token

    def _describe(self, deadline: float, retries: int) -> Flow[Description]:
        response = yield from self._call("Describe", pb.DescribeRequest(), deadline, retries)
        description = decode_description(response)
        self._limits = description.limits
        return description

    def _fetch(
        self, ids: NodeIds, node_type: str, allow_missing: bool, deadline: float
    ) -> Flow[tuple[list[pb.PredictResponse], OutputSpec]]:
        """Answer `ids` in as many RPCs as the limits need, all from one graph and one model."""
        if self._limits is None and len(ids) > _SMALL_CALL_IDS:
            yield from self._describe(deadline, self._retries)
        restarts = 0
        while restarts <= self._retries:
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
                    chunk = yield from self._call("Predict", request, deadline, self._retries, part)
                    if spec is None or chunk.model_version != known_version:
                        known_version, spec = chunk.model_version, OutputSpec._of(chunk.output_spec)
                        self._specs[node_type] = known_version, spec
                    chunks.append(chunk)
            except InvalidRequestError as error:
                if error.reason != Reason.OVER_LIMIT:
                    raise
                if (yield from self._describe(deadline, self._retries)).limits == limits:
                    raise
                continue
            if len({(chunk.graph_version, chunk.model_version) for chunk in chunks}) == 1:
                assert spec is not None
                return chunks, spec
            restarts += 1
        raise UnavailableError("the graph or the model kept changing between this call's chunks")

    def _call(
        self, method: str, request: Any, deadline: float, retries: int, ids: NodeIds | None = None
    ) -> Flow[Any]:
        """Make one RPC. Every RPC is a read, so one that found no server or no room is retried."""
        attempt = 0
        while True:
            current = self._current
            address = self._addresses[current]
            try:
                return (
                    yield Rpc(address, method, request, deadline, 0 if ids is None else len(ids))
                )
            except grpc.RpcError as failure:
                error = translate(failure, address)
                if isinstance(error, UnknownNodeError) and ids is not None:
                    error.ids = _unknown_ids(failure, ids)
            if not isinstance(error, UnavailableError | OverloadedError):
                raise error
            self._current = (current + 1) % len(self._addresses)
            ceiling = min(_FIRST_BACKOFF_SECONDS * 2 ** min(attempt, 16), _MAX_BACKOFF_SECONDS)
            pause = random.uniform(ceiling / 2, ceiling)
            if attempt == retries or time.monotonic() + pause >= deadline:
                raise error
            attempt += 1
            yield pause

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self._timeout if timeout is None else _checked(timeout))


def _checked(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InvalidRequestError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return timeout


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


def _unknown_ids(failure: grpc.RpcError, ids: NodeIds) -> list[int | str]:
    """Every unknown id, or none if the server could not list them all."""
    listed = trailers(failure)
    positions = [int(at) for at in listed.get(UNKNOWN_POSITIONS_TRAILER, "").split(",") if at]
    return pick(ids, positions) if str(len(positions)) == listed.get(UNKNOWN_COUNT_TRAILER) else []
