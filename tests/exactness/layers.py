"""A two-layer model of every layer in `torch_geometric.nn.conv` that can have one."""

import torch
import torch_geometric.nn as gnn
from torch import nn

from tests.graphs import EDGE_FEATURES, FEATURES, RELATIONS, directed_graph, with_edge_data

WIDTH, E, R = FEATURES, EDGE_FEATURES, RELATIONS
METADATA = (["node"], [("node", "to", "node")])

NEED_EXTENSIONS = {
    "CuGraphGATConv", "CuGraphRGCNConv", "CuGraphSAGEConv", "DynamicEdgeConv", "FusedGATConv",
    "GravNetConv", "PANConv", "SplineConv", "XConv",
}  # fmt: skip
# WLConv numbers its colours in the order in which it first sees them, so its output is no function
# of the graph. MeshCNNConv needs a mesh, and has a test of its own.
NOT_TRIED = NEED_EXTENSIONS | {"WLConv", "MeshCNNConv"}

# Release 0.1.0 gives every other layer the layered plan.
RELEASED_PLANS = {"GPSConv": "whole", "HANConv": "whole"}


class TwoLayers(nn.Module):
    """`call(layer, x, graph)` runs one layer. A linear map brings its output back to WIDTH."""

    def __init__(self, build, call):
        super().__init__()
        self.convs = nn.ModuleList([build(), build()])
        self.resizers = nn.ModuleList([gnn.Linear(-1, WIDTH), gnn.Linear(-1, WIDTH)])
        self.call = call

    def forward(self, x, edge_index, edge_weight, edge_attr, edge_type):
        graph = Graph(x, edge_index, edge_weight, edge_attr, edge_type)
        for conv, resize in zip(self.convs, self.resizers, strict=True):
            x = resize(self.call(conv, x, graph)).tanh()
        return x


class Graph:
    def __init__(self, x, edge_index, edge_weight, edge_attr, edge_type):
        self.x, self.edges = x, edge_index
        self.weight, self.attr, self.type = edge_weight, edge_attr, edge_type

    @property
    def pos(self):
        return self.x[:, :3]

    @property
    def node_type(self):
        return (self.x[:, 0] > 0).long()


def plain(conv, x, graph):
    return conv(x, graph.edges)


def weighted(conv, x, graph):
    return conv(x, graph.edges, graph.weight)


def featured(conv, x, graph):
    return conv(x, graph.edges, graph.attr)


def relational(conv, x, graph):
    return conv(x, graph.edges, graph.type)


def with_first_features(conv, x, graph):
    return conv(x, graph.x, graph.edges)


def with_positions(conv, x, graph):
    return conv(x, graph.pos, graph.edges)


def by_type(conv, x, graph):
    return conv({"node": x}, {METADATA[1][0]: graph.edges})["node"]


def square(kind, call=plain, **options):
    return lambda: kind(WIDTH, WIDTH, **options), call


def mlp(width_in, width_out=WIDTH):
    return nn.Sequential(nn.Linear(width_in, width_out), nn.Tanh())


PNA = {"aggregators": ["mean", "max", "std"], "scalers": ["identity", "attenuation"]}

LAYERS = {
    "AGNNConv": (gnn.AGNNConv, plain),
    "APPNP": (lambda: gnn.APPNP(2, 0.1), plain),
    "ARMAConv": square(gnn.ARMAConv, num_stacks=2, num_layers=2),
    "AntiSymmetricConv": (lambda: gnn.AntiSymmetricConv(WIDTH), plain),
    "CGConv": (lambda: gnn.CGConv(WIDTH, E, batch_norm=True), featured),
    "ChebConv": square(gnn.ChebConv, K=2),
    "ClusterGCNConv": square(gnn.ClusterGCNConv, diag_lambda=0.5),
    "DNAConv": (
        lambda: gnn.DNAConv(WIDTH, 2),
        lambda conv, x, graph: conv(torch.stack([graph.x, x], 1), graph.edges),
    ),
    "DirGNNConv": (lambda: gnn.DirGNNConv(gnn.GCNConv(WIDTH, WIDTH)), plain),
    "EGConv": square(gnn.EGConv, aggregators=["symnorm", "max", "std"], num_heads=2, num_bases=2),
    "EdgeConv": (lambda: gnn.EdgeConv(mlp(2 * WIDTH)), plain),
    "FAConv": (lambda: gnn.FAConv(WIDTH), with_first_features),
    "FastRGCNConv": square(gnn.FastRGCNConv, relational, num_relations=R),
    "FeaStConv": square(gnn.FeaStConv, heads=2),
    "FiLMConv": square(gnn.FiLMConv, relational, num_relations=R),
    "GATConv": square(gnn.GATConv, featured, heads=2, edge_dim=E),
    "GATv2Conv": square(gnn.GATv2Conv, heads=2),
    "GCN2Conv": (lambda: gnn.GCN2Conv(WIDTH, 0.1, 0.5, 1), with_first_features),
    "GCNConv": square(gnn.GCNConv, weighted),
    "GENConv": square(gnn.GENConv, featured, edge_dim=E, msg_norm=True),
    "GINConv": (lambda: gnn.GINConv(mlp(WIDTH), train_eps=True), plain),
    "GINEConv": (lambda: gnn.GINEConv(mlp(WIDTH), edge_dim=E), featured),
    "GMMConv": square(gnn.GMMConv, featured, dim=E, kernel_size=2),
    "GPSConv": (lambda: gnn.GPSConv(WIDTH, gnn.SAGEConv(WIDTH, WIDTH), heads=2), plain),
    "GatedGraphConv": (lambda: gnn.GatedGraphConv(WIDTH + 2, 2), plain),
    "GeneralConv": square(gnn.GeneralConv, featured, in_edge_channels=E, attention=True, heads=2),
    "GraphConv": square(gnn.GraphConv, weighted),
    "HANConv": square(gnn.HANConv, by_type, metadata=METADATA),
    "HEATConv": (
        lambda: gnn.HEATConv(WIDTH, WIDTH, 2, R, 4, E, 4),
        lambda conv, x, graph: conv(x, graph.edges, graph.node_type, graph.type, graph.attr),
    ),
    "HGTConv": square(gnn.HGTConv, by_type, metadata=METADATA, heads=2),
    "HeteroConv": (lambda: gnn.HeteroConv({METADATA[1][0]: gnn.SAGEConv(WIDTH, WIDTH)}), by_type),
    "HypergraphConv": square(
        gnn.HypergraphConv, lambda conv, x, graph: conv(x, graph.edges, num_edges=len(x))
    ),
    "LEConv": square(gnn.LEConv, weighted),
    "LGConv": (gnn.LGConv, plain),
    "MFConv": square(gnn.MFConv, max_degree=4),
    "MixHopConv": square(gnn.MixHopConv),
    "NNConv": (lambda: gnn.NNConv(WIDTH, WIDTH, mlp(E, WIDTH * WIDTH)), featured),
    "PDNConv": square(gnn.PDNConv, featured, edge_dim=E, hidden_channels=4),
    "PNAConv": square(
        gnn.PNAConv, featured, deg=torch.tensor([1, 5, 9, 4]), edge_dim=E, towers=2, **PNA
    ),
    "PPFConv": (
        lambda: gnn.PPFConv(mlp(WIDTH + 4)),
        lambda conv, x, graph: conv(x, graph.pos, graph.x[:, 3:], graph.edges),
    ),
    "PointGNNConv": (
        lambda: gnn.PointGNNConv(mlp(WIDTH, 3), mlp(WIDTH + 3), mlp(WIDTH)),
        with_positions,
    ),
    "PointNetConv": (lambda: gnn.PointNetConv(mlp(WIDTH + 3)), with_positions),
    "PointTransformerConv": square(gnn.PointTransformerConv, with_positions),
    "RGATConv": square(gnn.RGATConv, relational, num_relations=R, heads=2),
    "RGCNConv": square(gnn.RGCNConv, relational, num_relations=R, num_bases=2),
    "ResGatedGraphConv": square(gnn.ResGatedGraphConv, featured, edge_dim=E),
    "SAGEConv": square(gnn.SAGEConv, normalize=True, project=True),
    "SGConv": square(gnn.SGConv, K=2),
    "SSGConv": square(gnn.SSGConv, alpha=0.2, K=2),
    "SignedConv": square(
        gnn.SignedConv,
        lambda conv, x, graph: conv(
            x, graph.edges[:, graph.type == 0], graph.edges[:, graph.type > 0]
        ),
        first_aggr=True,
    ),
    "SimpleConv": (lambda: gnn.SimpleConv("mean", "self_loop"), weighted),
    "SuperGATConv": square(gnn.SuperGATConv, heads=2),
    "TAGConv": square(gnn.TAGConv, K=2),
    "TransformerConv": square(gnn.TransformerConv, featured, heads=2, edge_dim=E, beta=True),
    "WLConvContinuous": (gnn.WLConvContinuous, weighted),
}


def make(name):
    """Return a layer's model, with its lazy parts built, and its graph."""
    torch.manual_seed(0)
    data = with_edge_data(directed_graph(120, 260), "edge_weight", "edge_attr", "edge_type")
    model = TwoLayers(*LAYERS[name])
    with torch.no_grad():
        model.eval()(**data.to_dict())
    return model, data
