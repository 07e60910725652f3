"""This module holds the limits on the size of a request, which every protocol applies."""

from gnnserve.config import Config
from gnnserve.errors import RequestError
from gnnserve.sizes import MIB, format_size
from gnnserve_client.wire.reasons import Reason

# A request may hold one value for every 16 bytes of --max-message-size, and at least `MIN_VALUES`.
_BYTES_PER_VALUE = 16
MIN_VALUES = 64 * MIB // _BYTES_PER_VALUE


def require_within_size(num_bytes: int, config: Config) -> None:
    if num_bytes > config.max_message_size:
        limit = format_size(config.max_message_size)
        message = f"the request has {num_bytes:,} bytes, and --max-message-size is {limit}"
        raise RequestError(message, Reason.OVER_LIMIT)


def max_values(config: Config) -> int:
    """Return how many separate values, such as text ids, a request may hold."""
    return max(config.max_message_size // _BYTES_PER_VALUE, MIN_VALUES) + config.max_ids_per_call
