"""A client's gRPC channels: one for each address, opened on first use."""

import json
import os
import threading
from typing import Any

from google.protobuf.wrappers_pb2 import Int32Value

from gnnserve_client._errors import UnavailableError
from gnnserve_client._routing import ONE_OF, may_be_several
from gnnserve_client._security import Security
from gnnserve_client.wire import KEEPALIVE_MS, SERVICE, pb
from gnnserve_client.wire.addresses import is_loopback

_METHODS: dict[str, tuple[str, Any]] = {
    "Predict": (SERVICE, pb.PredictResponse),
    "ScoreLinks": (SERVICE, pb.ScoreLinksResponse),
    "TopLinks": (SERVICE, pb.TopLinksResponse),
    "PredictMany": (SERVICE, pb.PredictManyResponse),
    "PredictAll": (SERVICE, pb.PredictAllResponse),
    "Describe": (SERVICE, pb.DescribeResponse),
    "Update": (SERVICE, pb.UpdateResponse),
    "Snapshot": (SERVICE, pb.SnapshotResponse),
    "Reload": (SERVICE, pb.ReloadResponse),
    # Its response is one enum in field 1, as this is. So the SDK needs no health package.
    "Check": ("grpc.health.v1.Health", Int32Value),
}

_OPTIONS = [
    ("grpc.max_send_message_length", -1),  # the server owns both limits
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.initial_reconnect_backoff_ms", 100),  # gRPC's own backoff grows to two minutes
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits an old one's backoff
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),  # it looks again when a connection ends
    ("grpc.enable_channelz", 0),
    ("grpc.enable_retries", 0),  # the retry policy is ours
]
# Each RPC goes to the next of the servers whose health is SERVING.
_IN_TURN = {"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}
_ANY_ONE = {"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}


def open_channel(api: Any, address: str, security: Security) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    policy = _ANY_ONE if address.startswith(ONE_OF) else _IN_TURN
    address = address.removeprefix(ONE_OF)
    proxy = ("grpc.enable_http_proxy", int(not is_loopback(address)))
    options = [*_OPTIONS, proxy, *security.options]
    if may_be_several(address):
        options.append(("grpc.service_config", json.dumps(policy)))
    if security.credentials is None:
        return api.insecure_channel(address, options)
    return api.secure_channel(address, security.credentials, options)


class Channels:
    def __init__(self, api: Any, security: Security) -> None:
        self._api, self._security = api, security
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
                self._channels[address] = open_channel(self._api, address, self._security)
            service, response = _METHODS[name]
            self._methods[address, name] = method = self._channels[address].unary_unary(
                f"/{service}/{name}",
                request_serializer=lambda request: request.SerializeToString(),
                response_deserializer=response.FromString,
            )
            return method

    def release_one(self, address: str) -> list[Any]:
        """Hand over an address's channel, if it has one, to be closed. Its next RPC opens one."""
        with self._lock:
            self._methods = {key: it for key, it in self._methods.items() if key[0] != address}
            return [self._channels.pop(address)] if address in self._channels else []

    def release(self) -> list[Any]:
        """Refuse further calls, and hand over the channels that this process must close."""
        if os.getpid() != self._pid:
            return []
        with self._lock:
            channels, self._channels, self._methods = self._channels, {}, {}
            self._closed = True
        return list(channels.values())
