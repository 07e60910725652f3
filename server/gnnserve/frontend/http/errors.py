"""This module gives each failure its HTTP status and its JSON body."""

from http import HTTPStatus

from aiohttp import web
from grpc import StatusCode

from gnnserve.errors import RequestError
from gnnserve.frontend.http.json_values import dump_json
from gnnserve_client.wire import REQUEST_ID_HEADER
from gnnserve_client.wire.reasons import STATUS_CODES, Reason
from gnnserve_client.wire.security import TOKEN_SCHEME

_BY_CODE = {
    StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.FAILED_PRECONDITION: HTTPStatus.CONFLICT,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    StatusCode.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}
STATUSES = {reason: int(_BY_CODE[code]) for reason, code in STATUS_CODES.items()}
# Any caller can name a version that does not exist, so that must not count as the server's fault.
STATUSES[Reason.BEHIND] = int(HTTPStatus.CONFLICT)


def error_response(error: RequestError, request_id: str, status: int | None = None) -> web.Response:
    document = {
        "error": str(error).encode(errors="replace").decode(),
        "reason": error.reason.value,
        "request_id": request_id,
        "details": error.trailers,
    }
    headers = {REQUEST_ID_HEADER: request_id}
    if error.reason is Reason.BAD_TOKEN:
        headers["WWW-Authenticate"] = TOKEN_SCHEME
    return web.Response(
        status=status or STATUSES[error.reason],
        body=dump_json(document),
        content_type="application/json",
        headers=headers,
    )
