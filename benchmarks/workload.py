"""The graph, the models, and the answers that every timed call is checked against."""

from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCN, GraphSAGE
from torch_geometric.utils import to_undirected

import gnnserve

NODES, FEATURES, CLASSES = 170_000, 128, 40
DRAWN_EDGES = 1_170_000
MODELS = {"sage": (GraphSAGE, 2), "sage-3": (GraphSAGE, 3), "gcn": (GCN, 2)}


def make_graph() -> Data:
    """One end of each edge is uniform, and the other has weight (rank + 10)^-0.7."""
    rng = np.random.default_rng(0)
    weights = (np.arange(NODES) + 10.0) ** -0.7
    popular = rng.permutation(NODES)[rng.choice(NODES, DRAWN_EDGES, p=weights / weights.sum())]
    edges = torch.from_numpy(np.stack([rng.integers(NODES, size=DRAWN_EDGES), popular]))
    x = torch.from_numpy(rng.standard_normal((NODES, FEATURES), dtype=np.float32))
    return Data(x=x, edge_index=to_undirected(edges, num_nodes=NODES))


def make_model(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    kind, layers = MODELS[name]
    return kind(FEATURES, 256, layers, CLASSES).eval()


def prepare(name: str, bundle: Path) -> np.ndarray:
    """Pack one model, and return plain PyG's outputs on the whole graph."""
    data, model = make_graph(), make_model(name)
    gnnserve.pack(bundle, model=model, data=data, build=make_model, args={"name": name})
    with torch.no_grad():
        return model(data.x, data.edge_index).numpy()


def check(outputs: np.ndarray, reference: np.ndarray, *, sampled: bool = False) -> None:
    """Exact answers must be within 1e-4. Sampled ones must be far nearer to their own node's exact
    answer than to another's: under a quarter of the squared distance, on average."""
    if sampled:
        others = np.random.default_rng(0).permutation(reference)
        right = np.mean((outputs - reference) ** 2) < np.mean((outputs - others) ** 2) / 4
    else:
        right = np.abs(outputs - reference).max() <= 1e-4 * max(1, np.abs(reference).max())
    if not right:
        raise SystemExit("error: a timed answer was wrong")
