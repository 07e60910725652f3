"""How a call ended, as its caller and the metrics are told."""

import logging
import time

from grpc import StatusCode

from gnnserve.errors import RequestError
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")

OK = StatusCode.OK

# A caller whose deadline passes cancels by its own clock, which may be a little ahead of ours.
_DEADLINE_SLACK_SECONDS = 0.01


def cancelled_code(deadline: float) -> StatusCode:
    expired = time.monotonic() + _DEADLINE_SLACK_SECONDS >= deadline
    return StatusCode.DEADLINE_EXCEEDED if expired else StatusCode.CANCELLED


def as_request_error(error: Exception) -> RequestError:
    """An unexpected error is logged in full, and the caller learns nothing of it."""
    if isinstance(error, RequestError):
        return error
    log.error("A call failed", exc_info=error)
    return RequestError("internal error: the server's log has the cause", Reason.INTERNAL)
