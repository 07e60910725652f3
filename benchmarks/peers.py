"""The servers that gnnserve is compared with. They speak its protocol, so one client drives all.

python -m benchmarks.peers stock PORT [FANOUT]
python -m benchmarks.peers noop PORT
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import uvloop

from gnnserve_client.wire import SERVICE, pb
from gnnserve_client.wire.ids import decode_ids
from gnnserve_client.wire.tensors import encode_tensor

_CLASSES = 40
_OPTIONS = [("grpc.enable_channelz", 0)]  # as gnnserve has it
# Without limits, the SDK would cut each call into single ids.
_DESCRIPTION = pb.DescribeResponse(
    limits={"max_ids_per_call": 16_384, "max_message_bytes": 4 << 20}
)


def stock(address: str, fanout: str = "-1,-1") -> None:
    """PyG's own recipe at its best: one loader kept warm, pyg-lib, and `trim_to_layer`."""
    import torch
    import torch_geometric.typing
    from torch_geometric.loader import NeighborLoader

    from benchmarks.workload import make_graph, make_model

    assert torch_geometric.typing.WITH_PYG_LIB, "the peer needs pyg-lib: use `make bench`"
    model = make_model()
    loader = NeighborLoader(make_graph(), [int(count) for count in fanout.split(",")])
    torch.set_num_threads(int(os.environ.get("PEER_THREADS", 1)))

    def predict(request: pb.PredictRequest, context: Any) -> pb.PredictResponse:
        ids, inverse = np.unique(decode_ids(request.ids), return_inverse=True)
        with torch.inference_mode():
            batch = loader(torch.from_numpy(ids))
            outputs = model(
                batch.x,
                batch.edge_index,
                num_sampled_nodes_per_hop=batch.num_sampled_nodes,
                num_sampled_edges_per_hop=batch.num_sampled_edges,
            )
        return _response(outputs.numpy()[inverse])

    workers = int(os.environ.get("PEER_WORKERS", os.cpu_count() or 1))
    server = grpc.server(
        ThreadPoolExecutor(workers), [_handler(predict, lambda *_: _DESCRIPTION)], options=_OPTIONS
    )
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def noop(address: str) -> None:
    """The transport's ceiling: messages of the same size, and no work."""

    async def predict(request: pb.PredictRequest, context: Any) -> pb.PredictResponse:
        return _response(np.zeros((len(request.ids.raw_integers) // 8, _CLASSES), np.float32))

    async def describe(request: pb.DescribeRequest, context: Any) -> pb.DescribeResponse:
        return _DESCRIPTION

    async def main() -> None:
        server = grpc.aio.server(handlers=[_handler(predict, describe)], options=_OPTIONS)
        server.add_insecure_port(address)
        await server.start()
        await server.wait_for_termination()

    uvloop.run(main())


def _response(outputs: np.ndarray) -> pb.PredictResponse:
    response = pb.PredictResponse()
    encode_tensor(outputs, response.outputs, raw=True)
    return response


def _handler(predict: Any, describe: Any) -> grpc.GenericRpcHandler:
    def method(function: Any, request: Any) -> Any:
        return grpc.unary_unary_rpc_method_handler(
            function, request.FromString, lambda response: response.SerializeToString()
        )

    return grpc.method_handlers_generic_handler(
        SERVICE,
        {
            "Predict": method(predict, pb.PredictRequest),
            "Describe": method(describe, pb.DescribeRequest),
        },
    )


if __name__ == "__main__":
    {"stock": stock, "noop": noop}[sys.argv[1]](f"127.0.0.1:{sys.argv[2]}", *sys.argv[3:])
