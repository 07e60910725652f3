"""This module runs the servers that gnnserve is compared with.

    python -m benchmarks.peers KIND PORT DEVICE [FANOUT [MODEL]]

`stock` and `noop` speak gnnserve's protocol, so that the same client drives them.
"""

import gc
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import uvloop

from gnnserve_client.wire import SERVICE, pb
from gnnserve_client.wire.ids import decode_ids
from gnnserve_client.wire.tensors import encode_tensor

_CLASSES = 40
# The peers turn gRPC's channelz off, because gnnserve does.
_OPTIONS = [("grpc.enable_channelz", 0)]
# A peer must report limits, because otherwise the SDK would cut each call into single ids.
_DESCRIPTION = pb.DescribeResponse(
    limits={"max_ids_per_call": 16_384, "max_message_bytes": 4 << 20}
)


def _recipe(device: str, fanout: str, name: str = "sage") -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from ids to outputs that follows PyG's own recipe at its fastest.

    The recipe reuses one `NeighborLoader`, samples with pyg-lib, and applies `trim_to_layer`.
    """
    import torch
    import torch_geometric.typing
    from torch_geometric.loader import NeighborLoader

    from benchmarks.workload import make_graph, make_model

    assert torch_geometric.typing.WITH_PYG_LIB, "the peer needs pyg-lib: use `make bench`"
    model, data = make_model(name).to(device), make_graph(name).to(device, "x")
    typed, counts = name == "shop", [int(count) for count in fanout.split(",")]
    loader = NeighborLoader(data, counts, input_nodes="user" if typed else None)

    def run(batch: Any) -> torch.Tensor:
        if typed:
            hops = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
            return model(batch.x_dict, batch.to(device, "edge_index").edge_index_dict, hops)
        return model(
            batch.x,
            batch.edge_index.to(device),
            num_sampled_nodes_per_hop=batch.num_sampled_nodes,
            num_sampled_edges_per_hop=batch.num_sampled_edges,
        )

    def predict(asked: np.ndarray) -> np.ndarray:
        ids, inverse = np.unique(asked, return_inverse=True)
        with torch.inference_mode():
            outputs = run(loader(torch.from_numpy(ids)))
        return outputs.cpu().numpy()[inverse]

    # gnnserve freezes the garbage collector's objects after its start, so the peer does too.
    gc.freeze()
    return predict


def stock(port: str, device: str, fanout: str = "-1,-1", name: str = "sage") -> None:
    """Serve PyG's recipe from a plain gRPC server.

    Each core gets a worker with one torch thread, which is the fastest arrangement that was found.
    """
    os.environ["OMP_NUM_THREADS"] = "1"
    recipe = _recipe(device, fanout, name)
    handler = _handler(
        lambda request, _: _response(recipe(decode_ids(request.ids))), lambda *_: _DESCRIPTION
    )
    server = grpc.server(ThreadPoolExecutor(os.cpu_count()), [handler], options=_OPTIONS)
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


def triton(port: str, device: str) -> None:
    """Serve PyG's recipe from Triton, with dynamic batching."""
    from pytriton.decorators import batch
    from pytriton.model_config import ModelConfig, Tensor
    from pytriton.triton import Triton, TritonConfig

    recipe = _recipe(device, "-1,-1")
    config = TritonConfig(
        grpc_address="127.0.0.1", grpc_port=int(port), allow_http=False, allow_metrics=False
    )
    with Triton(config=config) as server:
        server.bind(
            "default",
            batch(lambda ids: {"outputs": recipe(ids.ravel())}),
            inputs=[Tensor(name="ids", dtype=np.int64, shape=(1,))],
            outputs=[Tensor(name="outputs", dtype=np.float32, shape=(_CLASSES,))],
            config=ModelConfig(max_batch_size=128),
        )
        server.serve()


def noop(port: str, device: str) -> None:
    """Send replies of the real size without doing any work, to show the ceiling of unary gRPC."""

    async def predict(request: pb.PredictRequest, context: Any) -> pb.PredictResponse:
        return _response(np.zeros((len(request.ids.raw_integers) // 8, _CLASSES), np.float32))

    async def describe(request: pb.DescribeRequest, context: Any) -> pb.DescribeResponse:
        return _DESCRIPTION

    async def main() -> None:
        server = grpc.aio.server(handlers=[_handler(predict, describe)], options=_OPTIONS)
        server.add_insecure_port(f"127.0.0.1:{port}")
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

    methods = {
        "Predict": method(predict, pb.PredictRequest),
        "Describe": method(describe, pb.DescribeRequest),
    }
    return grpc.method_handlers_generic_handler(SERVICE, methods)


if __name__ == "__main__":
    {"stock": stock, "triton": triton, "noop": noop}[sys.argv[1]](*sys.argv[2:])
