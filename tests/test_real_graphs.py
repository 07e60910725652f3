import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GAT, GCN, GraphSAGE
from torch_geometric.transforms import NormalizeFeatures
from torch_geometric.utils import to_undirected

import gnnserve
from tests.graphs import assert_exact, oracle
from tests.servers import Served, ServedBundle

PLANS = ["layered", "subgraph"]


def planetoid(real_graphs, scratch, name):
    (raw := scratch / name / "raw").mkdir(parents=True)
    for file in (real_graphs / "planetoid" / name / "raw").iterdir():
        shutil.copyfile(file, raw / file.name)
    return Planetoid(scratch, name, transform=NormalizeFeatures())[0]


def test_a_gcn_on_cora_scores_its_whole_graph_accuracy(real_graphs, tmp_path, device):
    data = planetoid(real_graphs, tmp_path, "Cora")
    args = {
        "in_channels": 1433,
        "hidden_channels": 16,
        "num_layers": 2,
        "out_channels": 7,
        "dropout": 0.5,
        "cached": True,
    }
    torch.manual_seed(0)
    model = GCN(**args)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(200):
        optimizer.zero_grad()
        outputs = model(data.x, data.edge_index)
        F.cross_entropy(outputs[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
    test = data.test_mask.nonzero().flatten().numpy()
    reference, truth = oracle(model, data.x, data.edge_index)[test], data.y.numpy()[test]

    bundle = gnnserve.pack(tmp_path / "bundle", model=model, data=data, build=GCN, args=args)
    for plan in PLANS:
        with ServedBundle(bundle, plan=plan, device=device) as served:
            predictions = [served.client.predict(ids) for ids in np.array_split(test, 100)]
        assert_exact(np.concatenate([each.outputs for each in predictions]), reference)
        labels = [label for each in predictions for label in each.labels]
        assert (labels == truth).mean() == (reference.argmax(axis=1) == truth).mean() > 0.8


def check(model, data, batches, device):
    reference = oracle(model, data.x, data.edge_index)
    for plan in PLANS:
        with Served(model, data, plan=plan, device=device) as served:
            for ids in batches:
                assert_exact(served.predict(ids), reference[ids])


@pytest.mark.parametrize("kind", [GCN, GAT])
def test_pubmed_is_exact(real_graphs, tmp_path, kind, device):
    data = planetoid(real_graphs, tmp_path, "PubMed")
    data.x = 50 * data.x  # so that outputs are not lost below the tolerance
    torch.manual_seed(0)
    check(kind(500, 16, 3, 3), data, np.array_split(np.arange(data.num_nodes), 20), device)


@pytest.mark.parametrize("kind", [GCN, GraphSAGE])
def test_github_is_exact_at_its_hub(real_graphs, kind, device):
    edges = np.loadtxt(
        real_graphs / "github" / "git_edges.csv", np.int64, delimiter=",", skiprows=1
    )
    words = json.loads((real_graphs / "github" / "git_features.json").read_text())
    torch.manual_seed(0)
    vectors = torch.randn(4005, 64)  # the oracle would need 9 GB for a message of all 4,005 an edge
    x = torch.stack([vectors[words[str(row)]].sum(dim=0) for row in range(len(words))])
    data = Data(x=x, edge_index=to_undirected(torch.from_numpy(edges).T))
    degree, hub = data.edge_index[1].bincount().max(dim=0)
    assert degree == 9458
    neighbours = data.edge_index[0, data.edge_index[1] == hub].numpy()
    check(kind(64, 16, 2, 2), data, [[int(hub)], neighbours[:3], np.arange(0, len(x), 50)], device)
