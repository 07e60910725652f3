"""A model whose outputs can be read by eye, so that a test can state them."""

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.utils import scatter


class Summing(nn.Module):
    """A node's outputs are its own first feature, and the sum of the amounts that it was paid."""

    def forward(self, x, edge_index, amount):
        return torch.stack([x[:, 0], scatter(amount, edge_index[1], dim_size=len(x))], dim=1)


def payments():
    """Node 0 pays node 1 three times, and node 1 pays node 2 once."""
    return Data(
        x=torch.zeros(5, 2),
        edge_index=torch.tensor([[0, 0, 0, 1], [1, 1, 1, 2]]),
        amount=torch.tensor([1.0, 2, 4, 8]),
        time=torch.tensor([10, 30, 20, 5]),
    )


def paid(served, ids=(0, 1, 2), **options):
    return served.predict(ids, **options)[:, 1].tolist()
