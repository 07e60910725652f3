"""For .ci/check-image: `prepare FOLDER` packs a bundle there, and `check ADDRESS` calls it."""

import sys
from pathlib import Path

import torch
from torch_geometric.nn import GCN

import gnnserve
from gnnserve_client import Client
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.servers import PATIENCE_SECONDS, free_ports

torch.manual_seed(0)
args = {"in_channels": FEATURES, "hidden_channels": 8, "num_layers": 2}
model, data = GCN(**args), directed_graph()

match sys.argv[1:]:
    case ["prepare", folder]:
        gnnserve.pack(Path(folder, "bundle"), model=model, data=data, build=GCN, args=args)
        print(*free_ports(2))
    case ["check", address]:
        with Client(address) as client:
            client.wait_ready(PATIENCE_SECONDS)
            served = client.predict(range(data.num_nodes)).outputs
        assert_exact(served, oracle(model, data.x, data.edge_index))
    case _:
        sys.exit(__doc__)
