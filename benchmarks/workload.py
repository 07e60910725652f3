"""The graph, the model, and the answers that every timed call is checked against."""

from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_undirected

import gnnserve

NODES, FEATURES, CLASSES = 170_000, 128, 40
DRAWN_EDGES = 1_170_000
ARGS = {"in_channels": FEATURES, "hidden_channels": 256, "num_layers": 2, "out_channels": CLASSES}


def make_graph() -> Data:
    """One end of each edge is uniform, and the other has weight (rank + 10)^-0.7."""
    rng = np.random.default_rng(0)
    weights = (np.arange(NODES) + 10.0) ** -0.7
    popular = rng.permutation(NODES)[rng.choice(NODES, DRAWN_EDGES, p=weights / weights.sum())]
    edges = torch.from_numpy(np.stack([rng.integers(NODES, size=DRAWN_EDGES), popular]))
    x = torch.from_numpy(rng.standard_normal((NODES, FEATURES), dtype=np.float32))
    return Data(x=x, edge_index=to_undirected(edges, num_nodes=NODES))


def make_model() -> GraphSAGE:
    torch.manual_seed(0)
    return GraphSAGE(**ARGS).eval()


def prepare(bundle: Path) -> np.ndarray:
    """Pack the workload, and return plain PyG's outputs on the whole graph."""
    data, model = make_graph(), make_model()
    gnnserve.pack(bundle, model=model, data=data, build=GraphSAGE, args=ARGS)
    with torch.no_grad():
        return model(data.x, data.edge_index).numpy()
