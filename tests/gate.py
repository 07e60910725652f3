"""A model that a test can hold inside a batch, or make fail, to set up what is in the queue."""

import threading

import torch
from torch import nn
from torch_geometric.data import Data

from tests.servers import Served
from tests.waiting import PATIENCE_SECONDS

NODES = 2000
HELD, BROKEN, GREEDY = 11, 12, 13  # the nodes that hold a batch, fail one, or run out of memory


class Gate:
    def __init__(self):
        self.armed = False
        self.entered, self.released = threading.Event(), threading.Event()
        self.batches = []

    def __deepcopy__(self, memo):
        return self


class Gated(nn.Module):
    """Doubles x, which is each node's row."""

    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def forward(self, x):
        gate, rows = self.gate, x.flatten().tolist()
        if gate.armed:
            gate.batches.append(sorted(map(int, rows)))
            if HELD in rows:
                gate.entered.set()
                gate.released.wait(PATIENCE_SECONDS)
            if BROKEN in rows:
                raise RuntimeError("a secret of the model's")
            if GREEDY in rows and len(rows) > 2:
                torch.empty(1 << 60, dtype=torch.uint8)
        return 2 * x


class GatedServer(Served):
    def __init__(self, **options):
        self.gate = Gate()
        data = Data(x=torch.arange(NODES).float()[:, None])
        super().__init__(Gated(self.gate), data, **{"plan": "subgraph", **options})
        self.callback(self.gate.released.set)
        self.gate.armed = True

    def hold(self, pool):
        """Keep the engine busy until `gate.released` is set."""
        held = pool.submit(self.predict, [HELD])
        assert self.gate.entered.wait(PATIENCE_SECONDS)
        return held

    def queued(self):
        return self.metric("gnnserve_queue_nodes")
