"""This module lists the service's calls. Each protocol offers every one of them."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from google.protobuf.message import Message

from gnnserve.errors import RequestError
from gnnserve.frontend.auth import Access
from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.kserve import adapter
from gnnserve.frontend.kserve import open_inference_pb2 as oip
from gnnserve.frontend.service import Service
from gnnserve_client.wire import pb
from gnnserve_client.wire.reasons import Reason


class Rpc(NamedTuple):
    request_type: type[Message]
    handle: Callable[[Service, Any, RequestContext], Awaitable[Message]]
    access: Access = Access.READ


RPCS = {
    "Predict": Rpc(pb.PredictRequest, Service.predict),
    "ScoreLinks": Rpc(pb.ScoreLinksRequest, Service.score_links),
    "TopLinks": Rpc(pb.TopLinksRequest, Service.top_links),
    "PredictMany": Rpc(pb.PredictManyRequest, Service.predict_many),
    "PredictAll": Rpc(pb.PredictAllRequest, Service.predict_all),
    "PredictEdges": Rpc(pb.PredictEdgesRequest, Service.predict_edges),
    "Compare": Rpc(pb.CompareRequest, Service.compare),
    "GetNodes": Rpc(pb.GetNodesRequest, Service.get_nodes, Access.SEE_GRAPH),
    "GetEdges": Rpc(pb.GetEdgesRequest, Service.get_edges, Access.SEE_GRAPH),
    "Explain": Rpc(pb.ExplainRequest, Service.explain, Access.SEE_GRAPH),
    "Describe": Rpc(pb.DescribeRequest, Service.describe),
    "Update": Rpc(pb.UpdateRequest, Service.update, Access.WRITE),
    "UpdateMany": Rpc(pb.UpdateManyRequest, Service.update_many, Access.WRITE),
    "Offsets": Rpc(pb.OffsetsRequest, Service.offsets),
    "Changes": Rpc(pb.ChangesRequest, Service.changes, Access.SEE_GRAPH),
    "Watch": Rpc(pb.WatchRequest, Service.watch),
    "Erase": Rpc(pb.EraseRequest, Service.erase, Access.WRITE),
    "Snapshot": Rpc(pb.SnapshotRequest, Service.snapshot, Access.WRITE),
    "Reload": Rpc(pb.ReloadRequest, Service.reload, Access.WRITE),
}

KSERVE_RPCS = {
    "ServerMetadata": Rpc(oip.ServerMetadataRequest, adapter.server_metadata),
    "ModelMetadata": Rpc(oip.ModelMetadataRequest, adapter.model_metadata),
    "ModelInfer": Rpc(oip.ModelInferRequest, adapter.model_infer),
}

# The metrics and the log count each call within one of these. The RPC itself is reported only if it
# fails as a whole, for example because it cannot be parsed.
CARRIERS = ("PredictMany", "UpdateMany")


def warming_up() -> RequestError:
    return RequestError("the server is warming up", Reason.NOT_SERVING)
