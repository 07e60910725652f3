"""One call from its arrival to its end, and what its caller, the metrics and the log are told."""

import logging
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from grpc import StatusCode

from gnnserve.errors import RequestError
from gnnserve.metrics import STAGES, Metrics, Timings
from gnnserve_client.wire import REQUEST_ID, REQUEST_ID_HEADER
from gnnserve_client.wire.reasons import STATUS_CODES, Reason

log = logging.getLogger("gnnserve")

# A caller whose deadline passes cancels by its own clock, which may be a little ahead of ours.
_DEADLINE_SLACK_SECONDS = 0.01
_LINES_A_SECOND = 10  # for each code


@dataclass(slots=True)
class RequestContext:
    """An RPC, or one query of a PredictMany."""

    method: str
    context: Any  # gRPC's
    deadline: float  # on time.monotonic
    given_id: str = ""  # by the request itself, which overrides the header
    timings: Timings = field(default_factory=Timings)
    nodes: int = 0
    has_waited: bool = False  # for the graph to reach its min_version

    @property
    def request_id(self) -> str:
        """Worked out only when it is wanted, which for a quick success is never."""
        if not REQUEST_ID.fullmatch(self.given_id):
            header = dict(self.context.invocation_metadata() or ()).get(REQUEST_ID_HEADER, "")
            self.given_id = header if REQUEST_ID.fullmatch(header) else secrets.token_hex(8)
        return self.given_id


@dataclass
class _Throttle:
    second: int = 0
    written: int = 0
    skipped: int = 0

    def admit(self) -> int | None:
        """None if a line must be left out. Otherwise, how many were since the last."""
        if (second := int(time.monotonic())) != self.second:
            self.second, self.written = second, 0
        if self.written == _LINES_A_SECOND:
            self.skipped += 1
            return None
        self.written += 1
        skipped, self.skipped = self.skipped, 0
        return skipped


class Reporter:
    """Counts every exchange, and logs those that failed or were slow. On the event loop only."""

    def __init__(self, metrics: Metrics, slow_seconds: float) -> None:
        self._metrics, self._slow_seconds = metrics, slow_seconds
        self._throttles: defaultdict[str, _Throttle] = defaultdict(_Throttle)

    def succeeded(self, exchange: RequestContext) -> None:
        self._report(exchange, "OK")

    def cancelled(self, exchange: RequestContext) -> None:
        expired = time.monotonic() + _DEADLINE_SLACK_SECONDS >= exchange.deadline
        self._report(exchange, "DEADLINE_EXCEEDED" if expired else "CANCELLED")

    def failed(self, exchange: RequestContext, error: Exception) -> tuple[StatusCode, RequestError]:
        """What to tell the caller. Of an unexpected error, that is nothing."""
        told = error if isinstance(error, RequestError) else _internal()
        code = STATUS_CODES[told.reason]
        self._report(exchange, code.name, told.reason, None if told is error else error)
        return code, told

    def _report(
        self, exchange: RequestContext, code: str, reason: str = "", cause: Exception | None = None
    ) -> None:
        seconds = time.perf_counter() - exchange.timings.started
        self._metrics.observe(exchange.method, code, seconds)
        slow = seconds >= self._slow_seconds
        if not slow and code in ("OK", "UNAVAILABLE"):  # callers poll a server that is warming up
            return
        level = logging.ERROR if cause else logging.WARNING if slow else logging.INFO
        if not log.isEnabledFor(level) or (skipped := self._throttles[code].admit()) is None:
            return
        spent = exchange.timings.seconds | exchange.timings.shared_seconds
        stages = {stage: round(spent[stage], 6) for stage in STAGES if stage in spent}
        # Never the message that the caller got, which may quote its ids.
        fields = {
            "event": "slow_request" if slow else "failed_request",
            "request_id": exchange.request_id,
            "method": exchange.method,
            "code": code,
            "reason": reason or None,
            "nodes": exchange.nodes,
            "seconds": round(seconds, 6),
            "stage_seconds": stages,
            "lines_skipped": skipped,
        }
        log.log(level, "%s", _sentence(fields), exc_info=cause, extra={"fields": fields})


def _internal() -> RequestError:
    return RequestError("internal error: the server's log has the cause", Reason.INTERNAL)


def _sentence(fields: dict[str, Any]) -> str:
    stages = ", ".join(f"{name} {1000 * s:,.1f}" for name, s in fields["stage_seconds"].items())
    nodes = f" of {count:,} node{'s' * (count > 1)}" if (count := fields["nodes"]) else ""
    return (
        f"{fields['event'].replace('_', ' ').capitalize()} {fields['request_id']}:"
        f" {fields['method']}{nodes}, {fields['reason'] or fields['code']}"
        f" after {1000 * fields['seconds']:,.1f} ms"
        + (f" ({stages})" if stages else "")
        + (f"; {skipped:,} such lines skipped" if (skipped := fields["lines_skipped"]) else "")
    )
