"""This module registers the histogram of the SDK's round trips in a user's Prometheus registry."""

import threading
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from gnnserve_client._errors import InvalidRequestError
from gnnserve_client.wire import LATENCY_BUCKETS_SECONDS

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Histogram

# A Prometheus registry refuses two metrics of the same name. So all the clients that are given the
# same registry share one histogram, which is kept here.
_histograms: "WeakKeyDictionary[CollectorRegistry, Histogram]" = WeakKeyDictionary()
_lock = threading.Lock()


def round_trip_series(registry: "CollectorRegistry") -> "Callable[[str, str], Histogram]":
    """Return a function that finds the histogram's series for a method name and a status code."""
    if not hasattr(registry, "register"):
        raise InvalidRequestError(f"registry must be a CollectorRegistry, not {registry!r}")
    # prometheus_client is imported only here, because it is not a dependency of the SDK. A user who
    # passes a registry must already have installed it.
    from prometheus_client import Histogram

    with _lock:
        if registry not in _histograms:
            _histograms[registry] = Histogram(
                "gnnserve_client_request_duration_seconds",
                "A call as its caller saw it, with all its chunks and retries.",
                ["method", "code"],
                buckets=LATENCY_BUCKETS_SECONDS,
                registry=registry,
            )
        return cache(_histograms[registry].labels)
