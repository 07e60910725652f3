"""A model whose passes and decoder calls a test can draw out, so that a read lasts until told."""

import threading

import torch
from torch_geometric.nn import GCNConv

from tests.graphs import FEATURES, oracle

# Each call takes this long until the brake is released, so a read of many calls outlasts any test.
_CALL_SECONDS = 0.05


class Brake:
    def __init__(self):
        self.applied, self.felt, self.released = False, threading.Event(), threading.Event()

    def __call__(self):
        if self.applied:
            self.felt.set()
            self.released.wait(_CALL_SECONDS)

    def __deepcopy__(self, memo):
        return self


class Slowed(torch.nn.Module):
    def __init__(self, brake):
        super().__init__()
        self.brake = brake
        self.first, self.second = GCNConv(FEATURES, 8), GCNConv(8, 3)
        self.weights = torch.nn.Parameter(torch.randn(3))

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)

    def decode(self, z_src, z_dst):
        self.brake()
        return (z_src * z_dst * self.weights).sum(dim=1)


def every_score(model, data):
    """Return plain PyG's score for each pair of nodes."""
    z = oracle(model, data.x, data.edge_index)
    return (z * model.weights.detach().numpy()) @ z.T
