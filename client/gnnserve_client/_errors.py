"""This module defines the SDK's errors, and translates gRPC failures into them."""

from collections.abc import Sequence
from typing import Any

from grpc import RpcError, StatusCode

from gnnserve_client.wire.reasons import (
    REASON_TRAILER,
    UNKNOWN_COUNT_TRAILER,
    UNKNOWN_POSITIONS_TRAILER,
    UNKNOWN_STEP_TRAILER,
    Reason,
)


class GnnServeError(Exception):
    """This is the base class of the errors that the SDK defines.

    Attributes:
        reason: This is the server's stable name for the cause, or None if the server gave none.
        request_id: This id names the call in the server's log. It is None if no call was made.
            After a failed `update`, pass this id as the `request_id` of the next attempt, so that
            the change cannot be applied twice.
    """

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.request_id: str | None = None

    def __str__(self) -> str:
        message = super().__str__()
        return f"{message} (request {self.request_id})" if self.request_id else message


class InvalidRequestError(GnnServeError):
    """The request cannot be answered as it stands. Sending it again will not help."""


class UnknownNodeError(GnnServeError):
    """Some ids are not in the graph.

    Attributes:
        ids: This lists every unknown id, in the order in which the caller gave them. For the ids
            that were given to `top_links`, to `get_nodes` or in a `Change`, it stops at 256.
    """

    def __init__(
        self, message: str, reason: str | None = None, ids: Sequence[int | str] = ()
    ) -> None:
        super().__init__(message, reason)
        self.ids = list(ids)
        # The server reports unknown ids by their positions in the request, and cuts a long list
        # short. `_listed_all` says whether the list is complete.
        self._positions: list[int] = []
        self._listed_all = False
        # If the unknown ids are in a `Change`, `_step` is the index of the step that holds them,
        # and `_positions` refers to the ids of that step.
        self._step: int | None = None


class OverloadedError(GnnServeError):
    """The server was too busy to take the call, and any retries did not get through."""


class UnavailableError(GnnServeError):
    """No server could take the call.

    Either no server could be reached, or the server that answered was not able to take the call. It
    may have been starting or stopping, or unable to write to its storage. It may also have been a
    replica that did not yet have the graph version that the call needed.
    """


class DeadlineExceededError(GnnServeError):
    """The call did not finish within its timeout."""


class AuthError(GnnServeError):
    """A token or a certificate was missing, wrong, or could not be used safely."""


_ERRORS: dict[StatusCode, type[GnnServeError]] = {
    StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    StatusCode.FAILED_PRECONDITION: InvalidRequestError,
    StatusCode.NOT_FOUND: UnknownNodeError,
    StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    StatusCode.UNAVAILABLE: UnavailableError,
    # CANCELLED counts as unavailable, because it means that the server or the connection went away.
    # It never means that the caller cancelled the call: in that case, the SDK sees no status code
    # at all.
    StatusCode.CANCELLED: UnavailableError,
    StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
    StatusCode.UNAUTHENTICATED: AuthError,
    StatusCode.PERMISSION_DENIED: AuthError,
}

# This dict gives the name of a gRPC status code for each error class. Where `_ERRORS` has several
# codes for one class, the first is used. For example, AuthError gives "UNAUTHENTICATED".
_CODES = {kind: code.name for code, kind in reversed(_ERRORS.items())}

# Each key is text that gRPC reports when it cannot connect, and its value is the usual cause.
_HINTS = {
    "WRONG_VERSION_NUMBER": "It does not speak TLS",
    "CERTIFICATE_VERIFY_FAILED": "Its certificate is not trusted: give the one that signed it",
    "not in peer certificate": "Its certificate is for another name: give a server name",
    "Hostname Verification": "Its certificate is for another name: give a server name",
    "CERTIFICATE_REQUIRED": "It needs a client certificate",
    "Socket closed": "It may need TLS, or a client certificate that it trusts",
    "reset by peer": "It may need TLS, or a client certificate that it trusts",
    "Broken pipe": "It may need TLS, or a client certificate that it trusts",
}


def code_of(error: GnnServeError) -> str:
    """Return the name of the gRPC status code that stands for an error's class."""
    return _CODES.get(type(error), StatusCode.INTERNAL.name)


def translate(failure: RpcError, address: str) -> GnnServeError:
    """Return the SDK's error for an RPC to `address` that has failed."""
    code = failure.code()
    details = failure.details() or ""
    pairs: Any = failure.trailing_metadata() or ()
    trailers = {key: str(value) for key, value in pairs}
    reason = trailers.get(REASON_TRAILER)
    if reason is None and code is StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        # If a request is far over the size limit, gRPC rejects it before the server's own code sees
        # it. The failure then lacks the `Reason` that the server would attach, so add that here.
        message = f"the request is over the server's --max-message-size: {details}"
        return InvalidRequestError(message, Reason.OVER_LIMIT)
    if reason is None and "backend unhealthy" in details:
        # gRPC's load balancer has checked the health of each server, and found none serving.
        return UnavailableError(f"no server at {address} is serving", Reason.NOT_SERVING)
    if reason is None:
        hint = _connection_hint(details)
        details = f"no answer from a gnnserve server at {address}{hint}: {details}"
    error_class = _ERRORS.get(code, GnnServeError)
    if reason == Reason.UNKNOWN_MODEL:
        error_class = InvalidRequestError
    error = error_class(details, reason)
    if isinstance(error, UnknownNodeError):
        _read_unknown_positions(trailers, error)
    return error


def _connection_hint(details: str) -> str:
    """Return a sentence on the likely cause of a failure to connect, or "" if none is known.

    The sentence begins with ". ", so that it can be appended to an error message.
    """
    if details.startswith("failed to connect"):
        for symptom, hint in _HINTS.items():
            if symptom in details:
                return f". {hint}"
    return ""


def _read_unknown_positions(trailers: dict[str, str], into: UnknownNodeError) -> None:
    """Copy the positions of a request's unknown ids from the gRPC trailers into the error."""
    listed = trailers.get(UNKNOWN_POSITIONS_TRAILER, "").split(",")
    into._positions = [int(position) for position in listed if position]
    into._listed_all = str(len(into._positions)) == trailers.get(UNKNOWN_COUNT_TRAILER)
    if step := trailers.get(UNKNOWN_STEP_TRAILER):
        into._step = int(step)
