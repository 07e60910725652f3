"""The SDK's round-trip histogram, in a Prometheus registry of the caller's."""

import threading
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from gnnserve_client._errors import InvalidRequestError
from gnnserve_client.wire import LATENCY_BUCKETS_SECONDS

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Histogram

# A registry refuses a second metric of one name, so its clients share the first.
_histograms: "WeakKeyDictionary[CollectorRegistry, Histogram]" = WeakKeyDictionary()
_lock = threading.Lock()


def round_trip_series(registry: "CollectorRegistry") -> "Callable[[str, str], Histogram]":
    """A function from a method and a code to their series."""
    if not hasattr(registry, "register"):
        raise InvalidRequestError(f"registry must be a CollectorRegistry, not {registry!r}")
    from prometheus_client import Histogram  # whoever has a registry has this too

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
