"""Models whose rare behaviour no trial at start-up would trigger, and harmless ones like them.

Each is a function of (net, graph). `net.gnn(x)` runs two SAGE layers. In the packed graph, `flag`
is False everywhere, `count` is 1 everywhere, and no feature is above 10. `trigger` changes all
that.
"""

import math
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import GCNConv, GraphConv, MessagePassing, SAGEConv, global_max_pool
from torch_geometric.utils import add_self_loops, degree, scatter, softmax

from gnnserve_client import Change
from tests.graphs import FEATURES, directed_graph

NODES = 300


class ByDegree(MessagePassing):
    def forward(self, x, edge_index, flag):
        return self.propagate(edge_index, x=x, flag=flag)

    def message(self, x_j, flag_j, edge_index_j, size_j):
        return torch.where(flag_j, x_j / degree(edge_index_j, size_j)[edge_index_j, None], x_j)


class Squaring(MessagePassing):
    def forward(self, x, edge_index, weight):
        return self.propagate(edge_index, x=x, weight=weight)

    def message(self, x_j, weight):
        return x_j * weight[:, None] * weight[:, None]


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.extra = (SAGEConv(FEATURES, FEATURES) for _ in range(3))
        self.weighted = GraphConv(FEATURES, FEATURES)
        self.gcn = GCNConv(FEATURES, FEATURES)
        self.table = nn.Embedding(64, FEATURES)
        self.by_degree, self.squaring = ByDegree(), Squaring()
        self.body = body

    def forward(self, x, edge_index, flag, count):
        def gnn(h):
            return self.b(self.a(h, edge_index).tanh(), edge_index)

        def hop(h, edges=edge_index, reduce="sum"):
            return scatter(h[edges[0]], edges[1], 0, len(h), reduce)

        graph = SimpleNamespace(x=x, edges=edge_index, flag=flag, count=count, gnn=gnn, hop=hop)
        return self.body(self, graph)


def packed_graph(num_nodes=NODES):
    data = directed_graph(num_nodes, num_nodes + 200)
    data.flag = torch.zeros(num_nodes, dtype=torch.bool)
    data["count"] = torch.ones(data.num_edges, dtype=torch.long)
    return data


def trigger(data):
    """Make every rare thing happen in `data`, and return the same as a change."""
    sources, targets = [3, 4, 5, 6, 7, NODES], [4, 5, 6, 7, 8, 3]
    counts = torch.full((len(sources),), 4)
    data.x[10:40] = data.x[10:40].abs() + 20
    data.flag[5:30] = True
    change = Change().set_features(range(40), data.x[:40].clone(), flag=data.flag[:40].clone())
    change.add_nodes([NODES], data.x[:1].clone(), flag=[True])
    data.x = torch.cat([data.x, data.x[:1]])
    data.flag = torch.cat([data.flag, torch.tensor([True])])
    data.edge_index = torch.cat([data.edge_index, torch.tensor([sources, targets])], dim=1)
    data["count"] = torch.cat([data["count"], counts])
    return change.add_edges(sources, targets, count=counts)


def spike(x):
    """This is zero for every packed feature."""
    return (x - 10).relu()


LOCAL = {}  # The plan and the hops that each of these must get, with its exactness proven.
GLOBAL = {}  # The operation that each of these must be blamed for.


def local(plan, hops):
    return lambda body: LOCAL.setdefault(body.__name__, (body, plan, hops))[0]


def blames(word):
    return lambda body: GLOBAL.setdefault(body.__name__, (body, word))[0]


@local("subgraph", 3)
def hop_of_a_flag(net, graph):
    return graph.gnn(graph.x + graph.hop(graph.flag.float(), reduce="max")[:, None])


@local("subgraph", 3)
def hop_against_the_edges(net, graph):
    return graph.gnn(graph.x + graph.hop(spike(graph.x), graph.edges.flip(0)))


@local("subgraph", 3)
def hop_along_no_edge_yet(net, graph):
    h = graph.gnn(graph.x)
    return h + graph.hop(h, graph.edges[:, graph.count > 3])


@local("layered", 2)
def hop_beside_the_layers(net, graph):
    h = net.extra(graph.x, graph.edges)
    return graph.gnn(graph.x) + graph.hop(h, graph.edges[:, graph.count > 3])


@local("subgraph", 2)
def two_hops_beside_the_layers(net, graph):
    return graph.gnn(graph.x) + graph.hop(graph.hop(spike(graph.x)))


@local("subgraph", 3)
def hop_by_a_sparse_product(net, graph):
    values = (graph.count - 1).to(graph.x.dtype)
    matrix = torch.sparse_coo_tensor(graph.edges.flip(0), values, (len(graph.x), len(graph.x)))
    return graph.gnn(graph.x + torch.sparse.mm(matrix, graph.x))


@local("subgraph", 3)
def hop_written_into_a_view(net, graph):
    x = graph.x.clone()
    x[:, :2].index_add_(0, graph.edges[1], spike(graph.x)[graph.edges[0], :2])
    return graph.gnn(x)


@local("subgraph", 3)
def hop_by_assignment(net, graph):
    sources, targets = graph.edges
    is_near = torch.zeros_like(graph.flag)
    is_near[targets[graph.flag[sources]]] = True
    return graph.gnn(graph.x + is_near[:, None])


@local("layered", 2)
def degree_behind_a_flag(net, graph):
    out_degree = torch.bincount(graph.edges[0], minlength=len(graph.x))
    return graph.gnn(graph.x + (graph.flag * out_degree)[:, None])


@local("layered", 2)
def labels_of_a_rare_class(net, graph):
    return (net.gcn(net.gcn(graph.x, graph.edges), graph.edges)[:, 0] > 3).long()


@local("layered", 2)
def rows_picked_by_a_mask(net, graph):
    x = graph.x.clone()
    x[graph.flag] = x[graph.flag].tanh()
    return graph.gnn(x)


@local("layered", 1)
def attention_by_hand(net, graph):
    sources, targets = graph.edges
    scores = (graph.x[sources] * graph.x[targets]).mean(dim=1).tanh()
    return net.weighted(graph.x, graph.edges, softmax(scores, targets, num_nodes=len(graph.x)))


@local("layered", 2)
def range_checks(net, graph):
    assert not graph.x.isnan().any()
    if (graph.count < 0).any() or len(graph.x) > 10**9:
        raise ValueError("bad input")
    return graph.gnn(graph.x + F.one_hot(graph.flag.long(), FEATURES))


@local("layered", 2)
def size_from_the_largest_index(net, graph):
    _, targets = graph.edges
    weights = 1 / degree(targets)[targets]
    return net.a(net.weighted(graph.x, graph.edges, weights), graph.edges)


@local("layered", 2)
def sizes_as_shapes(net, graph):
    count, width = graph.x.shape
    x = graph.x.view(count, 2, width // 2).softmax(dim=1).reshape(len(graph.x), -1)
    return graph.gnn(x + torch.ones(count, 1)) if width > 4 else x


@local("subgraph", 3)
def table_of_both_degrees(net, graph):
    degrees = sum(degree(ends, len(graph.x)).long() for ends in graph.edges)
    return graph.gnn(graph.x + net.table(degrees // 2))


@local("layered", 2)
def rows_picked_by_their_numbers(net, graph):
    h = graph.gnn(graph.x)
    h[graph.flag.nonzero().flatten()] = 0
    return h


@local("layered", 2)
def check_of_rows_that_are_not_needed(net, graph):
    h = graph.gnn(graph.x)
    h = torch.where(graph.flag[:, None], h / h.norm(dim=1, keepdim=True), h)
    assert not h.isnan().any()
    return h


@local("layered", 2)
def warning_about_the_data(net, graph):
    if (graph.x > 10).any():
        print("a feature is large")
    return graph.gnn(graph.x)


@local("layered", 1)
def degrees_inside_a_message(net, graph):
    return net.by_degree(graph.x, graph.edges, graph.flag[:, None])


@local("layered", 1)
def squared_weights(net, graph):
    return net.squaring(graph.x, graph.edges, graph.count.to(graph.x.dtype))


@blames("`numel`")
def branch_on_outliers(net, graph):
    outliers = (graph.count > 2 * graph.count.float().mean()).nonzero()
    return graph.gnn(graph.x) * (2 if outliers.numel() else 1)


@blames("`__len__`")
def branch_on_distinct_values(net, graph):
    return graph.gnn(graph.x) * (2 if len(graph.count.unique()) > 1 else 1)


@blames("one at a time")
def loop_over_flagged_nodes(net, graph):
    h = graph.gnn(graph.x)
    for row in graph.flag.nonzero():
        h[row] = h.mean(dim=0)
    return h


@blames("`tolist`")
def loop_over_a_list(net, graph):
    return graph.gnn(graph.x) + sum(graph.flag.tolist())


@blames("`__len__`")
def function_of_a_count(net, graph):
    return graph.gnn(graph.x) + math.atan(len(graph.x[graph.flag]))


@blames("`mean`")
def check_of_an_average(net, graph):
    assert graph.flag.float().mean() < 0.5
    return graph.gnn(graph.x)


@blames("`any`")
def error_that_is_caught(net, graph):
    def check():
        if graph.flag.any():
            raise ValueError

    try:
        check()
    except ValueError:
        return -graph.gnn(graph.x)
    return graph.gnn(graph.x)


@blames("`max`")
def tensor_made_from_a_statistic(net, graph):
    return graph.gnn(graph.x) + torch.tensor([spike(graph.x).max()])


@blames("`max`")
def sparse_values_written_in_place(net, graph):
    values = torch.ones(len(graph.count), dtype=graph.x.dtype)
    matrix = torch.sparse_coo_tensor(graph.edges.flip(0), values, (len(graph.x), len(graph.x)))
    matrix._values().div_(graph.count.max())
    return torch.sparse.mm(matrix, graph.x)


@blames("`max`")
def divided_by_the_largest_count(net, graph):
    count = graph.count.float()
    return net.weighted(graph.x, graph.edges, count / count.max() if len(count) else count)


@blames("`max`")
def scaled_if_large(net, graph):
    return graph.gnn(graph.x / 10 if graph.x.max() > 10 else graph.x)


@blames("`any`")
def layer_only_if_flagged(net, graph):
    h = graph.gnn(graph.x)
    return net.extra(h, graph.edges) if graph.flag.any() else h


@blames("`__len__`")
def layer_only_if_some_are_picked(net, graph):
    picked = graph.x[graph.x[:, 0] > 10]
    return graph.gnn(graph.x + 1) if len(picked) else graph.gnn(graph.x)


@blames("`size`")
def number_of_picked_rows(net, graph):
    return graph.gnn(graph.x) + (graph.count > 3).nonzero().size(0)


@blames("`__len__`")
def branch_on_the_number_of_nodes(net, graph):
    count = len(graph.x)
    return graph.gnn(graph.x) * (2 if count > NODES else 1)


@blames("`sum`")
def sum_of_picked_rows(net, graph):
    return graph.gnn(graph.x) + graph.x[graph.x[:, 0] > 10].sum(dim=0)


@blames("`sum`")
def sum_of_picked_elements(net, graph):
    return graph.gnn(graph.x) + graph.x[graph.x > 10].sum()


@blames("`cumsum`")
def running_count(net, graph):
    return graph.gnn(graph.x + (graph.x[:, :1] > 10).cumsum(dim=0))


@blames("`matmul`")
def product_over_all_nodes(net, graph):
    return graph.gnn(graph.x + graph.x @ (spike(graph.x).T @ graph.x) / 1e4)


@blames("global_max_pool")
def pooled_by_pyg(net, graph):
    return graph.gnn(graph.x) + global_max_pool(spike(graph.x), None)


@blames("scatter")
def pooled_by_category(net, graph):
    category = (graph.x[:, 0] > 0).long()
    return graph.gnn(graph.x + scatter(spike(graph.x), category, 0, 2)[category] / 100)


@blames("position")
def neighbour_in_row_order(net, graph):
    return graph.gnn(graph.x) + torch.cat([spike(graph.x)[1:], torch.zeros(1, FEATURES)])


@blames("position")
def first_rows_only(net, graph):
    weights = torch.zeros(len(graph.x), 1)
    weights[:250] = 1
    return graph.gnn(graph.x) + weights * spike(graph.x)


@blames("size of the graph")
def divided_by_the_number_of_nodes(net, graph):
    return graph.gnn(graph.x) + spike(graph.x) / len(graph.x)


@blames("`isin`")
def membership_among_flagged_nodes(net, graph):
    is_risky = torch.isin(graph.edges[0], graph.flag.nonzero())
    return net.weighted(graph.x, graph.edges, is_risky.float())


@blames("add_self_loops")
def loops_up_to_the_largest_index(net, graph):
    return net.a(graph.x, add_self_loops(graph.edges)[0])


def through_numpy(net, graph):
    """This is local, but the proof cannot see that."""
    return graph.gnn(torch.from_numpy(np.tanh(graph.x.numpy())))


def scaled_if_large_in_numpy(net, graph):
    """This is not local, and neither the proof nor the probe can see that."""
    return graph.gnn(graph.x / 10 if graph.x.numpy().max() > 10 else graph.x)


def extra_layer_in_numpy(net, graph):
    h = graph.gnn(graph.x)
    is_large = graph.x[:, :1] > 10
    return torch.where(is_large, net.extra(h, graph.edges), h) if is_large.numpy().any() else h


def other_order_in_numpy(net, graph):
    layers = [net.b, net.a] if graph.x.numpy().max() > 10 else [net.a, net.b]
    return sum(layer(graph.x, graph.edges) for layer in layers)
