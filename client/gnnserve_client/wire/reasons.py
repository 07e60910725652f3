"""This module lists the reasons for which a call can fail, and the gRPC status code of each."""

from enum import StrEnum

from grpc import StatusCode

REASON_TRAILER = "gnnserve-reason"
UNKNOWN_COUNT_TRAILER = "gnnserve-unknown-count"
UNKNOWN_POSITIONS_TRAILER = "gnnserve-unknown-positions"
UNKNOWN_STEP_TRAILER = "gnnserve-unknown-step"

# An error lists the positions of at most this many unknown ids. The list travels in the gRPC
# trailers, which must stay under 8 KB, because gRPC rejects larger trailers at random.
MAX_UNKNOWN_POSITIONS = 256


class Reason(StrEnum):
    """A `Reason` is a stable name for the cause of a failure. It is sent in a gRPC trailer."""

    INVALID_REQUEST = "INVALID_REQUEST"
    OVER_LIMIT = "OVER_LIMIT"
    UNKNOWN_NODE = "UNKNOWN_NODE"
    UNKNOWN_MODEL = "UNKNOWN_MODEL"
    BAD_TOKEN = "BAD_TOKEN"
    WRITE_DENIED = "WRITE_DENIED"
    OTHER_SITE = "OTHER_SITE"
    READ_ONLY = "READ_ONLY"
    NO_BUNDLE = "NO_BUNDLE"
    RELOAD_FAILED = "RELOAD_FAILED"
    NEIGHBOURHOOD_TOO_LARGE = "NEIGHBOURHOOD_TOO_LARGE"
    OVERLOADED = "OVERLOADED"
    NOT_SERVING = "NOT_SERVING"
    BEHIND = "BEHIND"
    STORAGE_FAILED = "STORAGE_FAILED"
    EXPIRED = "EXPIRED"
    OFFSET_OVERLAP = "OFFSET_OVERLAP"
    TRIMMED = "TRIMMED"
    WATCH_LOST = "WATCH_LOST"
    INTERNAL = "INTERNAL"


STATUS_CODES = {
    Reason.INVALID_REQUEST: StatusCode.INVALID_ARGUMENT,
    Reason.OVER_LIMIT: StatusCode.INVALID_ARGUMENT,
    Reason.UNKNOWN_NODE: StatusCode.NOT_FOUND,
    Reason.UNKNOWN_MODEL: StatusCode.NOT_FOUND,
    Reason.BAD_TOKEN: StatusCode.UNAUTHENTICATED,
    Reason.WRITE_DENIED: StatusCode.PERMISSION_DENIED,
    Reason.OTHER_SITE: StatusCode.PERMISSION_DENIED,
    Reason.READ_ONLY: StatusCode.FAILED_PRECONDITION,
    Reason.NO_BUNDLE: StatusCode.FAILED_PRECONDITION,
    Reason.RELOAD_FAILED: StatusCode.FAILED_PRECONDITION,
    Reason.NEIGHBOURHOOD_TOO_LARGE: StatusCode.FAILED_PRECONDITION,
    Reason.OVERLOADED: StatusCode.RESOURCE_EXHAUSTED,
    Reason.NOT_SERVING: StatusCode.UNAVAILABLE,
    Reason.BEHIND: StatusCode.UNAVAILABLE,
    Reason.STORAGE_FAILED: StatusCode.UNAVAILABLE,
    Reason.EXPIRED: StatusCode.DEADLINE_EXCEEDED,
    Reason.OFFSET_OVERLAP: StatusCode.FAILED_PRECONDITION,
    Reason.TRIMMED: StatusCode.FAILED_PRECONDITION,
    Reason.WATCH_LOST: StatusCode.FAILED_PRECONDITION,
    Reason.INTERNAL: StatusCode.INTERNAL,
}
