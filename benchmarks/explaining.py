"""This module compares `explain` with PyG's GNNExplainer, on a graph with planted motifs.

The graph is BA-Shapes (Ying et al., 2019): houses of five nodes hang on a preferential-attachment
graph. A node's class is its place in a house, so the edges of its own house are the true
explanation.
"""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.datasets import ExplainerDataset
from torch_geometric.datasets.graph_generator import BAGraph
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn import GCN
from torch_geometric.utils import k_hop_subgraph

import gnnserve
from benchmarks import workload
from benchmarks.contest import Contest, Entrant
from gnnserve_client import Client

OURS = "gnnserve"
PEER_EPOCHS = 100, 300  # The first is PyG's default, and the second is that of its own example.

_BASE_NODES = 300
_HOUSES = 80
_HOUSE_NODES = 5
_HOUSE_EDGES = 6
_ARGS = {"in_channels": 1, "hidden_channels": 20, "num_layers": 3, "out_channels": 4}

# An undirected edge is a pair of nodes, with the smaller first.
Pair = tuple[int, int]


class Outcome(NamedTuple):
    precision: float
    seconds: float


def _make_graph() -> Data:
    seed_everything(0)
    [made] = ExplainerDataset(BAGraph(_BASE_NODES, 5), "house", _HOUSES)
    return Data(x=torch.ones(made.num_nodes, 1), edge_index=made.edge_index, y=made.y)


def _train(data: Data) -> GCN:
    seed_everything(0)
    model = GCN(**_ARGS)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=0.001)
    for _ in range(2000):
        optimizer.zero_grad()
        cross_entropy(model(data.x, data.edge_index), data.y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
    return model.eval()


def _precision(node: int, ranked: list[Pair]) -> float:
    """Return the share of the six highest-ranked undirected edges that lie in a node's house."""

    def house_of(row: int) -> int:
        return (row - _BASE_NODES) // _HOUSE_NODES

    best = list(dict.fromkeys(ranked))[:_HOUSE_EDGES]
    return sum(house_of(a) == house_of(b) == house_of(node) for a, b in best) / _HOUSE_EDGES


def _pair(source: int, target: int) -> Pair:
    return min(source, target), max(source, target)


def _ours(client: Client, model: GCN, data: Data, node: int) -> Outcome:
    started = time.perf_counter()
    explanation = client.explain(node, undirected=True)
    seconds = time.perf_counter() - started
    for edge in explanation.edges:
        ends = torch.tensor(_pair(edge.source, edge.target))[:, None]
        stays = (data.edge_index.sort(dim=0).values != ends).any(dim=0)
        with torch.no_grad():
            reference = model(data.x, data.edge_index[:, stays])[node, explanation.column]
        workload.check(np.array(edge.without), reference.numpy())
    ranked = [_pair(edge.source, edge.target) for edge in explanation.edges]
    return Outcome(_precision(node, ranked), seconds)


def _theirs(model: GCN, data: Data, node: int, epochs: int) -> Outcome:
    """Run GNNExplainer on only what the answer depends on, because that is quicker."""
    explainer = Explainer(
        model,
        GNNExplainer(epochs),
        explanation_type="model",
        edge_mask_type="object",
        model_config={
            "mode": "multiclass_classification",
            "task_level": "node",
            "return_type": "raw",
        },
    )
    started = time.perf_counter()
    # A GCN also reads the degrees of its farthest nodes, so the subgraph has one more hop.
    rows, edge_index, index, _ = k_hop_subgraph(node, model.num_layers + 1, data.edge_index, True)
    weights: Tensor = explainer(data.x[rows], edge_index, index=index).edge_mask
    seconds = time.perf_counter() - started
    totals: dict[Pair, float] = {}
    for (source, target), weight in zip(rows[edge_index].T.tolist(), weights.tolist(), strict=True):
        totals[_pair(source, target)] = totals.get(_pair(source, target), 0) + weight
    return Outcome(_precision(node, sorted(totals, key=totals.get, reverse=True)), seconds)


def compare(contest: Contest) -> dict[str, Outcome]:
    """Return each explainer's mean precision and mean time, over one node of each house."""
    data = _make_graph()
    model = _train(data)
    with torch.no_grad():
        outputs = model(data.x, data.edge_index)

    def prepare(_: str, bundle: Path) -> np.ndarray:
        gnnserve.pack(bundle, model=model, data=data, build=GCN, args=_ARGS)
        return outputs.numpy()

    contest.bundle("houses", prepare)
    nodes = [_BASE_NODES + _HOUSE_NODES * house + house % _HOUSE_NODES for house in range(_HOUSES)]
    outcomes: dict[str, list[Outcome]] = {}
    with contest.serving(Entrant(OURS, model="houses")) as server, Client(server.address) as client:
        client.explain(0)
        for node in nodes:
            outcomes.setdefault(OURS, []).append(_ours(client, model, data, node))
            for epochs in PEER_EPOCHS:
                name = f"GNNExplainer, {epochs} epochs"
                outcomes.setdefault(name, []).append(_theirs(model, data, node, epochs))
    means = {name: Outcome(*np.mean(each, axis=0)) for name, each in outcomes.items()}
    accuracy = (outputs.argmax(dim=1) == data.y).float().mean()
    print(f"\nThe model labels {accuracy:.0%} of the nodes rightly.")
    print("\n| explainer | precision of its top 6 edges | mean ms |\n| --- | --: | --: |")
    for name, (precision, seconds) in means.items():
        print(f"| {name} | {precision:.2f} | {1000 * seconds:,.1f} |", flush=True)
    return means
