"""A client's gRPC channels: one for each address, opened on first use."""

import ipaddress
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gnnserve_client._errors import UnavailableError
from gnnserve_client.wire import KEEPALIVE_MS, SERVICE, pb

_RESPONSES: dict[str, Any] = {
    "Predict": pb.PredictResponse,
    "PredictMany": pb.PredictManyResponse,
    "PredictAll": pb.PredictAllResponse,
    "Describe": pb.DescribeResponse,
}

_OPTIONS = [
    ("grpc.max_send_message_length", -1),  # the server owns both limits
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.initial_reconnect_backoff_ms", 100),  # gRPC's own backoff grows to two minutes
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits an old one's backoff
    ("grpc.enable_channelz", 0),
    ("grpc.enable_retries", 0),  # the retry policy is ours
]

Channel = TypeVar("Channel")


def is_loopback(address: str) -> bool:
    if address.startswith("unix:"):
        return True
    host = address.rpartition("/")[2].rpartition(":")[0].strip("[]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return ip.is_loopback or ip.is_unspecified


class Channels(Generic[Channel]):
    def __init__(self, connect: Callable[..., Channel]) -> None:
        self._connect = connect
        self._pid = os.getpid()
        self._closed = False
        self._lock = threading.Lock()  # guards opening and closing
        self._channels: dict[str, Any] = {}
        self._methods: dict[tuple[str, str], Any] = {}

    def method(self, address: str, name: str) -> Any:
        """The callable for one RPC. Raises UnavailableError after `release` or a fork."""
        self.require_this_process()
        return self._methods.get((address, name)) or self._open(address, name)

    def require_this_process(self) -> None:
        if os.getpid() != self._pid:
            raise UnavailableError(
                "this client was made before a fork, and gRPC connections do not survive one:"
                " make a client in each process"
            )

    def _open(self, address: str, name: str) -> Any:
        with self._lock:
            if self._closed:
                raise UnavailableError("this client is closed")
            if address not in self._channels:
                proxy = ("grpc.enable_http_proxy", int(not is_loopback(address)))
                self._channels[address] = self._connect(address, options=[*_OPTIONS, proxy])
            self._methods[address, name] = method = self._channels[address].unary_unary(
                f"/{SERVICE}/{name}",
                request_serializer=lambda request: request.SerializeToString(),
                response_deserializer=_RESPONSES[name].FromString,
            )
            return method

    def release(self) -> list[Channel]:
        """Refuse further calls, and hand over the channels that this process must close."""
        if os.getpid() != self._pid:
            return []
        with self._lock:
            channels, self._channels, self._methods = self._channels, {}, {}
            self._closed = True
        return list(channels.values())
