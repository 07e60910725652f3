"""This module opens a client's gRPC channels: one for each address, on first use."""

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

# This table gives the service and the response type of each RPC that the SDK makes.
_METHODS: dict[str, tuple[str, Any]] = {
    "Predict": (SERVICE, pb.PredictResponse),
    "ScoreLinks": (SERVICE, pb.ScoreLinksResponse),
    "TopLinks": (SERVICE, pb.TopLinksResponse),
    "PredictMany": (SERVICE, pb.PredictManyResponse),
    "PredictAll": (SERVICE, pb.PredictAllResponse),
    "PredictEdges": (SERVICE, pb.PredictEdgesResponse),
    "Compare": (SERVICE, pb.CompareResponse),
    "GetNodes": (SERVICE, pb.GetNodesResponse),
    "GetEdges": (SERVICE, pb.GetEdgesResponse),
    "Explain": (SERVICE, pb.ExplainResponse),
    "Describe": (SERVICE, pb.DescribeResponse),
    "Update": (SERVICE, pb.UpdateResponse),
    "UpdateMany": (SERVICE, pb.UpdateManyResponse),
    "Offsets": (SERVICE, pb.OffsetsResponse),
    "Changes": (SERVICE, pb.ChangesResponse),
    "Watch": (SERVICE, pb.WatchResponse),
    "Erase": (SERVICE, pb.EraseResponse),
    "Snapshot": (SERVICE, pb.SnapshotResponse),
    "Reload": (SERVICE, pb.ReloadResponse),
    # The response to a health check holds only an enum, in field 1. An Int32Value is encoded in the
    # same way, so the SDK parses the response as an Int32Value and need not depend on gRPC's health
    # package.
    "Check": ("grpc.health.v1.Health", Int32Value),
}

_OPTIONS = [
    # The client sets no limit on the size of messages, because the server enforces its own.
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    # By default, gRPC's pause between attempts to reconnect grows to two minutes. A short pause
    # lets the client reach a restarted server promptly.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # By default, all the channels in a process share a pool of connections. If one client had
    # failed to connect, a new client would then have to wait out that client's pause before
    # reconnecting. This option gives each channel a pool of its own.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC resolves a DNS name again when a connection ends, but at most once a second.
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.enable_channelz", 0),
    # gRPC's own retries are off, because `Caller.rpc` does the retrying.
    ("grpc.enable_retries", 0),
]

# An address such as a DNS name may lead to several servers. Under this load-balancing policy, gRPC
# sends RPCs to those servers in turn, and skips any whose health status is not SERVING.
_ROUND_ROBIN = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "healthCheckConfig": {"serviceName": ""},
}
# Under this policy, a channel picks one server at random and sends every RPC to it.
_PICK_ONE = {"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}


def open_channel(api: Any, address: str, security: Security) -> Any:
    """Open a channel to an address. `api` is the module `grpc` or `grpc.aio`."""
    policy = _PICK_ONE if address.startswith(ONE_OF) else _ROUND_ROBIN
    address = address.removeprefix(ONE_OF)
    proxy = ("grpc.enable_http_proxy", int(not is_loopback(address)))
    options = [*_OPTIONS, proxy, *security.options]
    if may_be_several(address):
        options.append(("grpc.service_config", json.dumps(policy)))
    if security.credentials is None:
        return api.insecure_channel(address, options)
    return api.secure_channel(address, security.credentials, options)


class Channels:
    """This class owns a client's gRPC channels, one for each address.

    gRPC makes an RPC through a callable that is bound to one channel and one method. This class
    also caches those callables.
    """

    def __init__(self, api: Any, security: Security) -> None:
        self._api = api
        self._security = security
        self._pid = os.getpid()
        self._closed = False
        # This lock guards opening and releasing channels. Finding a cached callable needs no lock.
        self._lock = threading.Lock()
        self._channels: dict[str, Any] = {}
        self._methods: dict[tuple[str, str], Any] = {}

    def method(self, address: str, name: str) -> Any:
        """Return the callable that makes the RPC `name`, such as "Predict", to `address`.

        Raise UnavailableError if the client has been closed, or if this process is a fork of the
        process that made the client.
        """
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
            method = self._channels[address].unary_unary(
                f"/{service}/{name}",
                request_serializer=lambda request: request.SerializeToString(),
                response_deserializer=response.FromString,
            )
            self._methods[address, name] = method
            return method

    def release_one(self, address: str) -> list[Any]:
        """Forget the channel to an address, and return it in a list for the caller to close.

        The list is empty if no channel was open. The next RPC to the address opens a new channel.
        """
        with self._lock:
            self._methods = {
                (other_address, name): method
                for (other_address, name), method in self._methods.items()
                if other_address != address
            }
            return [self._channels.pop(address)] if address in self._channels else []

    def release(self) -> list[Any]:
        """Refuse further RPCs, and return the open channels for the caller to close.

        In a forked process this does nothing, because the channels belong to the parent.
        """
        if os.getpid() != self._pid:
            return []
        with self._lock:
            channels = self._channels
            self._channels = {}
            self._methods = {}
            self._closed = True
        return list(channels.values())
