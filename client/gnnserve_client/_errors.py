"""The SDK's errors, and how a gRPC failure becomes one."""

from collections.abc import Sequence
from typing import Any

from grpc import RpcError, StatusCode

from gnnserve_client.wire.reasons import REASON_TRAILER, Reason


class GnnServeError(Exception):
    """The base of every error that gnnserve raises.

    Attributes:
        reason: The server's stable name for the cause, or None if the server gave none.
    """

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason


class InvalidRequestError(GnnServeError):
    """The request cannot be answered as it stands. Sending it again will not help."""


class UnknownNodeError(GnnServeError):
    """Some ids are not in the graph.

    Attributes:
        ids: Every unknown id, in the order asked.
    """

    def __init__(
        self, message: str, reason: str | None = None, ids: Sequence[int | str] = ()
    ) -> None:
        super().__init__(message, reason)
        self.ids = list(ids)


class OverloadedError(GnnServeError):
    """The server's queue stayed full through every retry."""


class UnavailableError(GnnServeError):
    """No server could be reached, or it was warming up or shutting down."""


class DeadlineExceededError(GnnServeError):
    """The call did not finish within its timeout."""


class AuthError(GnnServeError):
    """The token was missing, wrong, or could not be sent safely."""


_ERRORS: dict[StatusCode, type[GnnServeError]] = {
    StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    StatusCode.FAILED_PRECONDITION: InvalidRequestError,
    StatusCode.NOT_FOUND: UnknownNodeError,
    StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    StatusCode.UNAVAILABLE: UnavailableError,
    # A caller's own cancellation never arrives as a status, so this is a server going away.
    StatusCode.CANCELLED: UnavailableError,
    StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
    StatusCode.UNAUTHENTICATED: AuthError,
    StatusCode.PERMISSION_DENIED: AuthError,
}


def trailers(failure: RpcError) -> dict[str, str]:
    pairs: Any = failure.trailing_metadata() or ()
    return {key: str(value) for key, value in pairs}


def translate(failure: RpcError, address: str) -> GnnServeError:
    code, details = failure.code(), failure.details() or ""
    reason = trailers(failure).get(REASON_TRAILER)
    if reason is None and code is StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        # gRPC itself turns away a message far past the limit, before the server can word it.
        message = f"the request is over the server's --max-message-size: {details}"
        return InvalidRequestError(message, Reason.OVER_LIMIT)
    if reason is None:
        details = f"no answer from a gnnserve server at {address}: {details}"
    return _ERRORS.get(code, GnnServeError)(details, reason)
