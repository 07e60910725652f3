"""This package holds the constants and the encodings on which the SDK and the server must agree.

Only the SDK and the server should import this package. The public contract is in the repository's
proto/ folder.
"""

import re

from gnnserve_client.wire import inference_pb2 as pb

SERVICE: str = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

# The SDK sends keepalive pings at this interval. The server would tolerate pings even at half this
# interval, so it never drops the SDK's connections with `too_many_pings`.
KEEPALIVE_MS = 20_000

# Beyond its ids or its rows, a message may need this many bytes for protobuf's tags and lengths,
# and for versions and timings.
ENVELOPE_BYTES = 512

# One PredictMany or UpdateMany RPC may carry at most this many calls.
MAX_QUERIES = 1024

# This is the name of the model that a server is started with, and that answers unless a request
# names another.
DEFAULT_MODEL = "default"

REQUEST_ID_HEADER = "x-request-id"
# A request id in a header must be 1 to 128 printable ASCII characters, with no space.
REQUEST_ID = re.compile(r"[!-~]{1,128}")

# The latency histograms of the SDK and the server share these buckets. The bounds are 0.1 ms, 0.25
# ms, 0.5 ms, 1 ms, 2.5 ms and so on up to 5 s, followed by 10 s and 30 s.
LATENCY_BUCKETS_SECONDS = (
    *(step / 10**decade for decade in (4, 3, 2, 1, 0) for step in (1, 2.5, 5)),
    10,
    30,
)

__all__ = [
    "DEFAULT_MODEL",
    "ENVELOPE_BYTES",
    "KEEPALIVE_MS",
    "LATENCY_BUCKETS_SECONDS",
    "MAX_QUERIES",
    "REQUEST_ID",
    "REQUEST_ID_HEADER",
    "SERVICE",
    "pb",
]
