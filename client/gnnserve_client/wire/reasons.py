"""Why a call can fail, and the one table that gives each reason its gRPC code."""

from enum import StrEnum

from grpc import StatusCode

REASON_TRAILER = "gnnserve-reason"
UNKNOWN_COUNT_TRAILER = "gnnserve-unknown-count"
UNKNOWN_POSITIONS_TRAILER = "gnnserve-unknown-positions"

# gRPC rejects trailers over 8 KB at random, so lists in an error are cut short.
MAX_UNKNOWN_POSITIONS = 256


class Reason(StrEnum):
    INVALID_REQUEST = "INVALID_REQUEST"
    OVER_LIMIT = "OVER_LIMIT"
    UNKNOWN_NODE = "UNKNOWN_NODE"
    UNKNOWN_MODEL = "UNKNOWN_MODEL"
    BAD_TOKEN = "BAD_TOKEN"
    NEIGHBOURHOOD_TOO_LARGE = "NEIGHBOURHOOD_TOO_LARGE"
    OVERLOADED = "OVERLOADED"
    NOT_SERVING = "NOT_SERVING"
    EXPIRED = "EXPIRED"
    INTERNAL = "INTERNAL"


STATUS_CODES = {
    Reason.INVALID_REQUEST: StatusCode.INVALID_ARGUMENT,
    Reason.OVER_LIMIT: StatusCode.INVALID_ARGUMENT,
    Reason.UNKNOWN_NODE: StatusCode.NOT_FOUND,
    Reason.UNKNOWN_MODEL: StatusCode.NOT_FOUND,
    Reason.BAD_TOKEN: StatusCode.UNAUTHENTICATED,
    Reason.NEIGHBOURHOOD_TOO_LARGE: StatusCode.FAILED_PRECONDITION,
    Reason.OVERLOADED: StatusCode.RESOURCE_EXHAUSTED,
    Reason.NOT_SERVING: StatusCode.UNAVAILABLE,
    Reason.EXPIRED: StatusCode.DEADLINE_EXCEEDED,
    Reason.INTERNAL: StatusCode.INTERNAL,
}
