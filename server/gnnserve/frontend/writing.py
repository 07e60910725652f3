"""The RPCs that change what is served. Like `Service`'s, they map bytes to bytes."""

import hashlib

from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.queries import decoded_steps
from gnnserve.frontend.service import Service
from gnnserve.graph.naming import invalid
from gnnserve.live.writer import Update
from gnnserve_client.wire import pb
from gnnserve_client.wire.changes import Step

_MAX_REQUEST_ID = 256


async def update(service: Service, payload: bytes, exchange: RequestContext) -> bytes:
    request = service.parse(pb.UpdateRequest, payload)
    if len(request.request_id) > _MAX_REQUEST_ID:
        raise invalid(f"request_id may have at most {_MAX_REQUEST_ID} characters")
    steps = decoded_steps(request.change)
    version, repeated = await service.steward.update(
        Update(steps, request.request_id, _digest(steps), len(payload), exchange.deadline)
    )
    response = pb.UpdateResponse(
        graph_version=version, replicated=service.steward.is_replica, repeated=repeated
    )
    return response.SerializeToString()


async def snapshot(service: Service, payload: bytes, exchange: RequestContext) -> bytes:
    service.parse(pb.SnapshotRequest, payload)
    path, (graph, model) = await service.steward.snapshot()
    response = pb.SnapshotResponse(path=str(path), graph_version=graph, model_version=model)
    return response.SerializeToString()


async def reload(service: Service, payload: bytes, exchange: RequestContext) -> bytes:
    service.parse(pb.ReloadRequest, payload)
    graph, model = await service.steward.reload()
    return pb.ReloadResponse(graph_version=graph, model_version=model).SerializeToString()


def _digest(steps: list[Step]) -> bytes:
    """Not of the message, which protobuf may lay out in another way each time."""
    digest = hashlib.sha256()
    for kind, store_key, ids, attributes, *flags in steps:
        names = sorted(attributes)
        texts = [each if isinstance(each, list) else len(each) for each in ids]
        shapes = [(attributes[name].dtype.str, attributes[name].shape) for name in names]
        digest.update(ascii((kind.value, store_key, texts, names, shapes, flags)).encode())
        for array in (*ids, *map(attributes.__getitem__, names)):
            digest.update(b"" if isinstance(array, list) else array.tobytes())
    return digest.digest()[:16]
