"""This module defines flows, and the steps of I/O that a flow can ask for.

A *flow* is a generator that carries out one operation, such as `predict`, with no I/O of its own.
It yields one of the steps here, or a number of seconds to sleep, and a sender from `_senders`
performs that step. For an `Rpc`, the sender passes the response back into the generator, or throws
the `grpc.RpcError` into it. In this way, each operation is written once for both `Client` and
`AsyncClient`.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

# A server that is ready answers the gRPC health check with this status.
SERVING = 1

# An RPC with more ids than this is never merged with the RPCs of other calls.
_MERGEABLE_IDS = 256

T = TypeVar("T")


class Rpc(NamedTuple):
    """This step makes one unary RPC.

    Attributes:
        deadline: The RPC fails at this moment on the clock of `time.monotonic`.
        num_ids: This is the number of ids in the request, and decides whether the RPC is small
            enough to be merged with others. It is set to 0 for a request that must never be merged.
    """

    address: str
    method: str
    request: Any
    deadline: float
    request_id: str
    num_ids: int = 0
    traceparent: str = ""

    @property
    def mergeable(self) -> bool:
        return 0 < self.num_ids <= _MERGEABLE_IDS

    @property
    def merged_method(self) -> str:
        """Return the method that can carry this RPC together with others."""
        return "UpdateMany" if self.method == "Update" else "PredictMany"


class Reconnect(NamedTuple):
    """This step closes the channel to an address, which fails the RPCs in progress on it.

    The next RPC to that address opens a new channel.
    """

    address: str


class Background(NamedTuple):
    """This step starts another flow in a thread or an asyncio task, and does not wait for it."""

    flow: "Flow[None]"


Flow: TypeAlias = Generator[Rpc | Reconnect | Background | float, Any, T]
