"""Generated graphs, and the oracle: plain PyG on the whole graph."""

import copy

import numpy as np
import torch
from torch_geometric.data import Data

FEATURES = 6
EDGE_FEATURES = 3
RELATIONS = 3


def directed_graph(num_nodes=400, num_edges=900, seed=0):
    """One-way edges with two hubs, repeats and self-loops. The last node is isolated."""
    generator = torch.Generator().manual_seed(seed)
    edges = torch.randint(num_nodes - 1, (2, num_edges), generator=generator)
    hub = num_edges // 12
    edges[1, :hub] = 0
    edges[0, hub : 2 * hub] = 1
    edges = torch.cat([edges, edges[:, ::17], edges[0, ::23].repeat(2, 1)], dim=1)
    edges = edges[:, torch.randperm(edges.size(1), generator=generator)]
    return Data(x=torch.randn(num_nodes, FEATURES, generator=generator), edge_index=edges)


def with_edge_data(data, *names):
    generator, count = torch.Generator().manual_seed(1), data.num_edges
    made = {
        "edge_weight": torch.rand(count, generator=generator) + 0.1,
        "edge_attr": torch.randn(count, EDGE_FEATURES, generator=generator),
        "edge_type": torch.randint(RELATIONS, (count,), generator=generator),
    }
    return data.update({name: made[name] for name in names})


def oracle(model, *args, **kwargs):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(*args, **kwargs).numpy()


def assert_exact(actual, reference):
    """The promise, written apart from the server's own check of it."""
    assert actual.shape == reference.shape
    if reference.size:
        assert np.abs(actual - reference).max() <= 1e-4 * max(1, np.abs(reference).max())
