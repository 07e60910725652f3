"""Small models that share one graph, and the means to pack and to check them."""

import torch
from torch import nn
from torch_geometric.nn import GCN, GraphConv, GraphSAGE

import gnnserve
from tests.graphs import FEATURES, assert_exact

ARGS = {"in_channels": FEATURES, "hidden_channels": 8, "num_layers": 2, "out_channels": 3}


class Candidate(nn.Module):
    """It reads `x` and any further attributes, and gives an embedding and class scores."""

    def __init__(self, of_nodes=(), of_edges=(), of_graph=(), width=3):
        super().__init__()
        self.of_nodes, self.of_edges, self.of_graph = of_nodes, of_edges, of_graph
        self.first = GraphConv(FEATURES + len(of_nodes), 5)
        self.second = GraphConv(5, width, aggr="mean")

    def forward(self, data):
        x = torch.cat([data.x, *(data[name][:, None].float() for name in self.of_nodes)], dim=1)
        for name in self.of_graph:
            x = x * data[name]
        weight = sum(data[name] for name in self.of_edges) if self.of_edges else None
        embedding = self.first(x, data.edge_index, weight).tanh()
        return embedding, self.second(embedding, data.edge_index)


class Tabled(nn.Module):
    def __init__(self, num_nodes):
        super().__init__()
        self.table = nn.Embedding(num_nodes, FEATURES)
        self.conv = GraphConv(FEATURES, 3)

    def forward(self, x, edge_index):
        return self.conv(x + self.table.weight, edge_index)


def pack(path, build, args, data, seed=0, **options):
    """Pack a new model, and return it."""
    torch.manual_seed(seed)
    model = build(**args).eval()
    gnnserve.pack(path, model=model, data=data, build=build, args=args, **options)
    return model


def pack_sage(path, data, seed=0, **options):
    return pack(path, GraphSAGE, ARGS, data, seed, inputs={"edge_weight": None}, **options)


def pack_gcn(path, data, seed=0, **options):
    return pack(path, GCN, ARGS, data, seed, inputs={"edge_weight": "edge_weight"}, **options)


def pack_candidate(path, data, ids=None, seed=0, defaults=None, keep=(), **args):
    options = {"outputs": {"class": 1, "embedding": 0}, "defaults": defaults, "keep": keep}
    return pack(path, Candidate, args, data, seed, ids=ids, **options)


@torch.no_grad()
def outputs_of(model, data):
    if isinstance(model, Candidate):
        return model(data)[1].numpy()
    if isinstance(model, GCN):
        return model(data.x, data.edge_index, data.edge_weight).numpy()
    return model(data.x, data.edge_index).numpy()


def assert_serves(client, name, model, data, ids=None, **options):
    ids = list(range(data.num_nodes)) if ids is None else ids
    assert_exact(client.predict(ids, model=name, **options).outputs, outputs_of(model, data))
