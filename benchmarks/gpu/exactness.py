"""This module compares servers on the GPU with PyG on the CPU, through a change and a reload."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN, GIN, EdgeCNN, GraphSAGE

import gnnserve
from benchmarks import workload
from gnnserve.config import Config
from gnnserve.storage.bundle import load_bundle
from gnnserve_client import Change, Client

_SIZES = {"in_channels": workload.FEATURES, "hidden_channels": 32, "num_layers": 2}
_LOCAL_MODELS = {
    "GCN": (GCN, {}),
    "GraphSAGE": (GraphSAGE, {}),
    "GraphSAGE with max and an LSTM": (GraphSAGE, {"aggr": "max", "jk": "lstm"}),
    "GATv2": (GAT, {"v2": True, "heads": 4}),
    "GIN with batch norm": (GIN, {"norm": "batch_norm"}),
    "EdgeCNN": (EdgeCNN, {}),
}
_SET_UPS = {
    "layered": {"plan": "layered"},
    "subgraph": {"plan": "subgraph"},
    "whole": {"plan": "whole"},
    "layered, with its arrays on the host": {"plan": "layered", "memory": 1},
}


def check_all(scratch: Path, brief: bool) -> int:
    """Check each model in each set-up, and return the number of cases. Exit at a wrong answer."""
    cases = [
        (f"{name}, {set_up}", build, _SIZES | args, flags)
        for name, (build, args) in _LOCAL_MODELS.items()
        for set_up, flags in _SET_UPS.items()
    ]
    cases.append(("GraphNorm, whole", GraphSAGE, _SIZES | {"norm": "graph_norm"}, {}))
    cases = cases[:1] if brief else cases
    data = workload.make_graph(scale=0.002 if brief else 0.02)
    for name, build, args, flags in cases:
        print(f"Checking {name}", flush=True)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            _check(build, args, flags, data, Path(folder))
    return len(cases)


def _check(
    build: Any, args: dict[str, Any], flags: dict[str, Any], data: Data, folder: Path
) -> None:
    def pack(seed: int) -> torch.nn.Module:
        torch.manual_seed(seed)
        model = build(**args).eval()
        gnnserve.pack(folder / "bundle", model=model, data=data, build=build, args=args)
        return model

    @torch.no_grad()
    def compare(model: torch.nn.Module, graph: Data, **options: Any) -> None:
        served = client.predict(range(graph.num_nodes), **options).outputs
        workload.check(served, model(graph.x, graph.edge_index).numpy())

    model, (change, changed) = pack(0), _change_of(data)
    place = {"device": "cuda", "port": 0, "metrics_port": 0, "state_dir": folder / "state"}
    with (
        gnnserve.Server(
            lambda: load_bundle(folder / "bundle"), Config.parse(place | flags)
        ) as server,
        Client(server.address) as client,
    ):
        compare(model, data)
        compare(model, changed, assuming=change)
        client.update(change)
        compare(model, changed)
        retrained = pack(1)
        client.reload()
        compare(retrained, changed)


def _change_of(data: Data) -> tuple[Change, Data]:
    """Return a change whose new nodes make the server's arrays grow, and the graph after it."""
    old, added = data.num_nodes, data.num_nodes // 4 + 300
    x = torch.cat([data.x, torch.randn(added, data.num_features)])
    x[:10] = torch.randn(10, data.num_features)
    new_edges: Tensor = torch.randint(old + added, (2, 4 * added))
    removed = data.edge_index[:, :20]
    change = Change().remove_edges(*removed).set_features(range(10), x[:10])
    change.add_nodes(range(old, old + added), x[old:]).add_edges(*new_edges)
    return change, Data(x=x, edge_index=torch.cat([data.edge_index[:, 20:], new_edges], dim=1))
