"""This module holds each request's context, and the reporter that counts and logs requests."""

import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from grpc import StatusCode

from gnnserve.errors import RequestError
from gnnserve.frontend.tracing import record_call
from gnnserve.metrics import STAGES, Metrics, Timings
from gnnserve_client.wire import REQUEST_ID, REQUEST_ID_HEADER, pb
from gnnserve_client.wire.reasons import STATUS_CODES, Reason
from gnnserve_client.wire.tracing import TRACE_HEADER, current_tracer

log = logging.getLogger("gnnserve")

T = TypeVar("T")

# A call may ask to wait this long for a change to be made.
_MAX_WAIT_SECONDS = 60

# A caller cancels its call when the deadline passes by its own clock, which may run a little ahead
# of the server's. So a cancellation this close to the deadline counts as a missed deadline.
_DEADLINE_SLACK_SECONDS = 0.01

# The log gets at most this many lines a second for each status code.
_LINES_A_SECOND = 10


@dataclass(slots=True)
class RequestContext:
    """A `RequestContext` belongs to one RPC, or to one call within a PredictMany or UpdateMany.

    Attributes:
        read_headers: This returns the call's headers, as pairs of a name and a value.
        deadline: This says when the caller gives up, on `time.monotonic`.
        given_id, given_traceparent: These come from the message itself, and override the headers.
        nodes: This says how many ids the request has, once that is known.
        model: This names the model that a read is for, once that is known to be served.
    """

    method: str
    read_headers: Callable[[], Any]
    deadline: float
    given_id: str = ""
    timings: Timings = field(default_factory=Timings)
    nodes: int = 0
    request_bytes: int = 0
    given_traceparent: str = ""
    model: str = ""

    def for_one_call(self, method: str, call: pb.Query | pb.UpdateCall) -> "RequestContext":
        """Return the context of one of the calls that this RPC carries. A timeout of 0 is none."""
        deadline = self.deadline
        if call.timeout_seconds > 0:
            deadline = min(deadline, time.monotonic() + call.timeout_seconds)
        context = RequestContext(method, self.read_headers, deadline, call.request_id)
        context.given_traceparent = call.traceparent
        context.timings.started = self.timings.started
        return context

    def end_of_wait(self, wait_seconds: float) -> float:
        """Return until when a call that asks to wait for news may do so, on `time.monotonic`."""
        if not 0 <= wait_seconds <= _MAX_WAIT_SECONDS:
            message = f"wait_seconds is {wait_seconds:g}, and must be 0 to {_MAX_WAIT_SECONDS}"
            raise RequestError(message, Reason.INVALID_REQUEST)
        now = time.monotonic()
        return now + min(wait_seconds, (self.deadline - now) / 2)

    async def idle(self, waiting: Awaitable[T]) -> T:
        """Wait for news. The metrics and the log leave that time out of the call's duration."""
        started = time.perf_counter()
        try:
            return await waiting
        finally:
            self.timings.started += time.perf_counter() - started
            self.timings.skip()

    @property
    def request_id(self) -> str:
        """Return the caller's id for the request, or a random id if the caller gave no valid one.

        This is worked out only on demand, because a request that succeeds quickly needs no id.
        """
        if not REQUEST_ID.fullmatch(self.given_id):
            header = dict(self.read_headers() or ()).get(REQUEST_ID_HEADER, "")
            self.given_id = header if REQUEST_ID.fullmatch(header) else secrets.token_hex(8)
        return self.given_id

    @property
    def traceparent(self) -> str:
        """Return the header that continues the caller's trace, or "" if there is none."""
        return self.given_traceparent or dict(self.read_headers() or ()).get(TRACE_HEADER, "")


@dataclass
class _Throttle:
    second: int = 0
    num_written: int = 0
    num_skipped: int = 0

    def admit(self) -> int | None:
        """Decide whether one more line may be logged in the current second.

        Return None if it may not. Otherwise return how many lines were skipped since the last line
        that was logged.
        """
        second = int(time.monotonic())
        if second != self.second:
            self.second = second
            self.num_written = 0
        if self.num_written == _LINES_A_SECOND:
            self.num_skipped += 1
            return None
        self.num_written += 1
        num_skipped = self.num_skipped
        self.num_skipped = 0
        return num_skipped


class Reporter:
    """A `Reporter` counts and traces every request, and logs those that failed or were slow.

    Only the event loop may use it.
    """

    def __init__(self, metrics: Metrics, slow_seconds: float) -> None:
        self._metrics = metrics
        self._slow_seconds = slow_seconds
        self._throttles: defaultdict[str, _Throttle] = defaultdict(_Throttle)

    def succeeded(self, context: RequestContext) -> None:
        self._report(context, "OK")

    def cancelled(self, context: RequestContext) -> None:
        has_expired = time.monotonic() + _DEADLINE_SLACK_SECONDS >= context.deadline
        self._report(context, "DEADLINE_EXCEEDED" if has_expired else "CANCELLED")

    def failed(self, context: RequestContext, error: Exception) -> tuple[StatusCode, RequestError]:
        """Return what to tell the caller. An unexpected error's details go only to the log."""
        if isinstance(error, RequestError):
            told = error
            unexpected = None
        else:
            told = RequestError("internal error: the server's log has the cause", Reason.INTERNAL)
            unexpected = error
        code = STATUS_CODES[told.reason]
        self._report(context, code.name, told.reason, unexpected)
        return code, told

    def _report(
        self, context: RequestContext, code: str, reason: str = "", cause: Exception | None = None
    ) -> None:
        seconds = time.perf_counter() - context.timings.started
        self._metrics.observe(context.method, code, seconds, context.model)
        if (tracer := current_tracer()) and (parent := context.traceparent):
            record_call(tracer, parent, context.method, code, context.request_id, context.timings)
        is_slow = seconds >= self._slow_seconds
        # UNAVAILABLE is not logged, because callers poll a server that is warming up.
        if not is_slow and code in ("OK", "UNAVAILABLE"):
            return
        level = logging.WARNING if is_slow else logging.INFO
        if cause:
            level = logging.ERROR
        if not log.isEnabledFor(level):
            return
        num_skipped = self._throttles[code].admit()
        if num_skipped is None:
            return
        spent = context.timings.seconds | context.timings.shared_seconds
        # The error message that the caller got is not logged, because it may quote the caller's
        # node ids.
        fields = {
            "event": "slow_request" if is_slow else "failed_request",
            "request_id": context.request_id,
            "method": context.method,
            "code": code,
            "reason": reason or None,
            "nodes": context.nodes,
            "seconds": round(seconds, 6),
            "stage_seconds": {stage: round(spent[stage], 6) for stage in STAGES if stage in spent},
            "lines_skipped": num_skipped,
        }
        log.log(level, "%s", _sentence(fields), exc_info=cause, extra={"fields": fields})


def _sentence(fields: dict[str, Any]) -> str:
    """Return a request's fields as a sentence, for a log that people read."""
    event = fields["event"].replace("_", " ").capitalize()
    text = f"{event} {fields['request_id']}: {fields['method']}"
    if count := fields["nodes"]:
        text += f" of {count:,} {'nodes' if count > 1 else 'node'}"
    text += f", {fields['reason'] or fields['code']} after {1000 * fields['seconds']:,.1f} ms"
    if stage_seconds := fields["stage_seconds"]:
        stages = [f"{stage} {1000 * seconds:,.1f}" for stage, seconds in stage_seconds.items()]
        text += f" ({', '.join(stages)})"
    if num_skipped := fields["lines_skipped"]:
        text += f"; {num_skipped:,} such lines skipped"
    return text
