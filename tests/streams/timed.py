"""Graphs whose edges have keys and times, and models that read a clock."""

import numpy as np
import torch
from torch import nn
from torch_geometric.nn import GraphConv

from tests import typed
from tests.graphs import FEATURES, directed_graph


def timed_graph(num_nodes=120, num_edges=200, spell=int):
    data = directed_graph(num_nodes, num_edges)
    generator = torch.Generator().manual_seed(2)
    data.edge_time = 100 * torch.rand(data.num_edges, generator=generator, dtype=torch.float64)
    data.edge_keys = np.array([spell(key) for key in range(data.num_edges)], object)
    data.now = torch.tensor(100.0, dtype=torch.float64)
    return data


def timed_shop(counts):
    data, generator = typed.shop_graph(counts=counts), torch.Generator().manual_seed(2)
    for store in data.edge_stores:
        store.edge_time = 100 * torch.rand(store.num_edges, generator=generator)
    data[typed.BOUGHT].edge_time = data[typed.BUYS].edge_time
    data.now = torch.tensor([100.0])
    return data


def recency(now, time):
    return torch.exp(-(now - time).abs() / 50).float()


class Decaying(nn.Module):
    """Its second layer weighs each edge by its age. Its first reads no clock."""

    def __init__(self):
        super().__init__()
        self.first, self.second = GraphConv(FEATURES, 8, "mean"), GraphConv(8, 3, "mean")

    def forward(self, data):
        hidden = self.first(data.x, data.edge_index).relu()
        return self.second(hidden, data.edge_index, recency(data.now, data.edge_time))


class DecayingShop(nn.Module):
    """Only the users' outputs depend on the clock."""

    def __init__(self):
        super().__init__()
        self.items = GraphConv((5, 7), 4, "mean")
        self.users = GraphConv((4, 5), 4, "mean")

    def forward(self, data):
        user, item = data["user"].x, data["item"].x
        item = self.items((user, item), data[typed.BUYS].edge_index).tanh()
        bought = data[typed.BOUGHT]
        user = self.users((item, user), bought.edge_index, recency(data.now, bought.edge_time))
        return {"user": user, "item": item}


@torch.no_grad()
def outputs_of(model, data):
    outputs = model(data)
    return outputs if isinstance(outputs, dict) else {"node": outputs}
