"""This module defines the server's errors.

Each error's message is complete in itself, so the command prints it without a traceback.
"""

from gnnserve_client import GnnServeError
from gnnserve_client.wire.reasons import Reason

__all__ = [
    "BundleError",
    "ConfigError",
    "DataError",
    "DeviceFailedError",
    "GnnServeError",
    "ModelError",
    "ModelRaised",
    "NoRoomError",
    "RequestError",
    "StateError",
    "TooLargeError",
    "Unsuitable",
    "summary",
]


class ConfigError(GnnServeError, ValueError):
    """A setting is not valid, or cannot be honoured for this model on this machine."""


class NoRoomError(ConfigError):
    """An array cannot be allocated, as when the disk that holds the mapped files is full."""


class DeviceFailedError(GnnServeError):
    """The GPU can compute nothing more until the process is restarted."""


class DataError(GnnServeError, ValueError):
    """The graph or its ids cannot be served as given."""


class ModelError(GnnServeError, ValueError):
    """The model cannot be built, loaded, bound to the graph or shown to give the right answers."""


class BundleError(GnnServeError):
    """A bundle cannot be read or written."""


class StateError(GnnServeError):
    """The state folder or the log cannot be used, or does not go with the model and its graph."""


class TooLargeError(GnnServeError):
    """A computation would need more memory than it may use."""


class Unsuitable(Exception):
    """A plan cannot serve this model.

    The message is worded to complete a sentence such as "--plan layered is refused, because ...".
    """


class ModelRaised(Unsuitable):
    """A plan cannot serve this model, because the model raised an exception in a trial."""

    def __init__(self, error: Exception, where: str) -> None:
        super().__init__(f"the model raises an error {where} ({summary(error)})")


class RequestError(GnnServeError):
    """One call has failed. Its caller gets the message, the reason and the gRPC trailers."""

    reason: Reason

    def __init__(
        self, message: str, reason: Reason, trailers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message, reason)
        self.trailers = trailers or {}


def summary(error: BaseException) -> str:
    """Return another library's exception as one short line, to quote in a message of ours."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__
