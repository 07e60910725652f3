"""A graph whose arrays are three times a container's memory limit."""

import os

import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCN

import gnnserve
from tests.graphs import oracle

LIMIT_BYTES = 768 << 20
NODES, FEATURES, HIDDEN, OUTPUTS = 520_000, 1024, 128, 16
ARRAY_BYTES = 4 * NODES * (FEATURES + HIDDEN + OUTPUTS)
EDGES = 4 * NODES


def pack_large_graph(bundle, scattered_edges):
    """Pack a GCN, and return plain PyG's outputs.

    This many edges join any two nodes. Each of the others joins nodes that lie near each other in
    the files, which spares the disk.
    """
    torch.manual_seed(0)
    targets = torch.randint(NODES, (EDGES,))
    sources = (targets + torch.randint(-100, 100, (EDGES,))) % NODES
    sources[:scattered_edges] = torch.randint(NODES, (scattered_edges,))
    data = Data(x=torch.rand(NODES, FEATURES) - 0.5, edge_index=torch.stack([sources, targets]))
    args = {
        "in_channels": FEATURES,
        "hidden_channels": HIDDEN,
        "num_layers": 2,
        "out_channels": OUTPUTS,
    }
    model = GCN(**args)
    gnnserve.pack(bundle, model=model, data=data, build=GCN, args=args)
    return oracle(model, data.x, data.edge_index)


def drop_from_page_cache(folder):
    """Pages that this process has cached would be free to the container, whatever its limit."""
    for path in folder.rglob("*.npy"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
