"""What the SDK and the server must agree on. Private to the two: the contract is proto/."""

from gnnserve_client.wire import inference_pb2 as pb

SERVICE: str = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

# The server tolerates pings at half this interval, so the SDK never gets `too_many_pings`.
KEEPALIVE_MS = 20_000

# What a message may need beyond its ids or its rows: tags, lengths, versions and timings.
ENVELOPE_BYTES = 512

MAX_QUERIES = 1024  # in one PredictMany

__all__ = ["ENVELOPE_BYTES", "KEEPALIVE_MS", "MAX_QUERIES", "SERVICE", "pb"]
