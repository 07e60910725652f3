"""This module makes the graphs, the models and the outputs that timed calls are checked against."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GAT, GCN, GraphSAGE, HeteroConv, SAGEConv
from torch_geometric.utils import (
    coalesce,
    remove_self_loops,
    to_torch_csr_tensor,
    to_undirected,
    trim_to_layer,
)

import gnnserve

NODES, FEATURES, CLASSES = 170_000, 128, 40
DRAWN_EDGES = 1_170_000
MODELS = {
    "sage": (GraphSAGE, 2),
    "sage-3": (GraphSAGE, 3),
    "gcn": (GCN, 2),
    "gat": (partial(GAT, heads=4), 2),
}

# The model "shop" has a graph with as many nodes, which are users and items. Calls ask about users.
USERS, PURCHASES = 100_000, 800_000
BUYS, BOUGHT_BY = ("user", "buys", "item"), ("item", "rev_buys", "user")
KNOWS = ("user", "knows", "user")

# PyG warns that the last layer of `Shop` does not update the items, which is intended.
warnings.filterwarnings("ignore", "There exist node types")


class Shop(torch.nn.Module):
    """`Shop` is a 2-layer GraphSAGE with a convolution for each relation.

    A peer passes its loader's counts of nodes and edges as `hops`, so that each layer is trimmed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(
            HeteroConv({edge_type: SAGEConv(*widths) for edge_type in edge_types})
            for widths, edge_types in (
                ((FEATURES, 256), (BUYS, BOUGHT_BY, KNOWS)),
                ((256, CLASSES), (BOUGHT_BY, KNOWS)),
            )
        )

    def forward(self, x_dict, edge_index_dict, hops=None) -> torch.Tensor:
        for number, layer in enumerate(self.layers):
            if hops:
                x_dict, edge_index_dict, _ = trim_to_layer(number, *hops, x_dict, edge_index_dict)
            if number:
                x_dict = {name: x.relu() for name, x in x_dict.items()}
            x_dict = layer(x_dict, edge_index_dict)
        return x_dict["user"]


def draw_edges(rng: np.random.Generator, count: int, sources: int, targets: int) -> np.ndarray:
    """Draw edges whose sources are uniform, and whose targets have the weight (rank + 10)^-0.7."""
    weights = (np.arange(targets) + 10.0) ** -0.7
    popular = rng.permutation(targets)[rng.choice(targets, count, p=weights / weights.sum())]
    return np.stack([rng.integers(sources, size=count), popular])


def make_graph(name: str = "sage", scale: float = 1) -> Data | HeteroData:
    """Generate the graph for the named model. `scale` multiplies its size, except for "shop"."""
    rng = np.random.default_rng(0)

    def draw(count: int, sources: int, targets: int) -> torch.Tensor:
        return torch.from_numpy(draw_edges(rng, count, sources, targets))

    def features(count: int) -> torch.Tensor:
        return torch.from_numpy(rng.standard_normal((count, FEATURES), dtype=np.float32))

    if name != "shop":
        nodes = round(scale * NODES)
        edges = to_undirected(draw(round(scale * DRAWN_EDGES), nodes, nodes), num_nodes=nodes)
        return Data(x=features(nodes), edge_index=edges)
    data = HeteroData()
    data["user"].x, data["item"].x = features(USERS), features(NODES - USERS)
    data[BUYS].edge_index = coalesce(draw(PURCHASES, USERS, NODES - USERS))
    data[BOUGHT_BY].edge_index = data[BUYS].edge_index.flip(0)
    data[KNOWS].edge_index = to_undirected(draw(DRAWN_EDGES - PURCHASES, USERS, USERS))
    return data


def make_model(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    if name == "shop":
        return Shop().eval()
    kind, layers = MODELS[name]
    return kind(FEATURES, 256, layers, CLASSES).eval()


def text_ids(rows: np.ndarray) -> list[str]:
    return [f"user-{row}" for row in rows.tolist()]


def prepare(name: str, bundle: Path, scale: float = 1) -> np.ndarray:
    """Pack one model, and return plain PyG's outputs on the whole graph."""
    data, model = make_graph(name, scale), make_model(name)
    gnnserve.pack(bundle, model=model, data=data, build=make_model, args={"name": name})
    if scale > 1:
        return outputs_on_a_large_graph(model, data)
    inputs = (data.x_dict, data.edge_index_dict) if name == "shop" else (data.x, data.edge_index)
    with torch.no_grad():
        return model(*inputs).numpy()


def outputs_on_a_large_graph(model: torch.nn.Module, data: Data) -> np.ndarray:
    """Run plain PyG on a sparse matrix, because a message for each edge would take tens of GB."""
    edge_index = data.edge_index
    if isinstance(model, GCN):
        # A GCN adds a loop to every node of a matrix, even to a node that has one already.
        edge_index, _ = remove_self_loops(edge_index)
    # torch warns that its sparse CSR tensors are in beta.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return model(data.x, to_torch_csr_tensor(edge_index.flip(0), size=data.num_nodes)).numpy()


def check(outputs: np.ndarray, reference: np.ndarray, *, sampled: bool = False) -> None:
    """End the program if the outputs do not match the reference.

    Exact outputs must be within 1e-4, times the largest reference value if that is over 1. Sampled
    outputs must be far nearer to their own node's exact output than to another node's: on average,
    at under a quarter of the squared distance.
    """
    if sampled:
        others = np.random.default_rng(0).permutation(reference)
        right = np.mean((outputs - reference) ** 2) < np.mean((outputs - others) ** 2) / 4
    else:
        right = np.abs(outputs - reference).max() <= 1e-4 * max(1, np.abs(reference).max())
    if not right:
        raise SystemExit("error: a timed answer was wrong")
