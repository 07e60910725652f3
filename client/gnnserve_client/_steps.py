"""The steps of a flow: the I/O that an operation asks its client to do for it.

A flow is a generator, so that an operation is written once for both clients. It yields one of the
steps here, or a number of seconds to sleep. For an `Rpc`, the client sends the response back in,
or throws the `grpc.RpcError` in.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

SERVING = 1  # This is the value in a passing response to the RPC "Check".

_MERGEABLE_IDS = 256

T = TypeVar("T")


class Rpc(NamedTuple):
    address: str
    method: str
    request: Any
    deadline: float
    request_id: str
    num_ids: int = 0  # if it is one that PredictMany can carry

    @property
    def mergeable(self) -> bool:
        return 0 < self.num_ids <= _MERGEABLE_IDS


class Reconnect(NamedTuple):
    """Close the channel to an address, which fails its RPCs. The next RPC opens a new one."""

    address: str


class Background(NamedTuple):
    """Start another flow, which nobody waits for."""

    flow: "Flow[None]"


Flow: TypeAlias = Generator[Rpc | Reconnect | Background | float, Any, T]
