import csv
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data, HeteroData
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GAE, GAT, GCN, GraphSAGE
from torch_geometric.transforms import NormalizeFeatures, RandomLinkSplit, ToUndirected
from torch_geometric.utils import scatter, to_undirected

import gnnserve
from gnnserve_client import Nodes
from tests import typed
from tests.graphs import assert_exact, oracle
from tests.servers import Served, ServedBundle

PLANS = ["layered", "subgraph"]


def planetoid(real_graphs, scratch, name):
    (raw := scratch / name / "raw").mkdir(parents=True)
    for file in (real_graphs / "planetoid" / name / "raw").iterdir():
        shutil.copyfile(file, raw / file.name)
    return Planetoid(scratch, name, transform=NormalizeFeatures())[0]


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GCN, GAT])
def test_pubmed_is_exact(real_graphs, tmp_path, kind, device):
    data = planetoid(real_graphs, tmp_path, "PubMed")
    data.x = 50 * data.x  # so that outputs are not lost below the tolerance
    torch.manual_seed(0)
    check(kind(500, 16, 3, 3), data, np.array_split(np.arange(data.num_nodes), 20), device)


@pytest.mark.slow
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


@pytest.fixture(scope="module")
def imdb(real_graphs):
    """The graph and its ids. A person's features are the mean of their films', as in MAGNN."""

    def table(name):
        with (real_graphs / "imdb" / f"{name}.csv").open(encoding="utf-8") as file:
            return list(csv.reader(file))[1:]

    movies = {movie: row for row, (movie, *_) in enumerate(table("movies"))}
    data, ids = HeteroData(), {"movie": list(map(int, movies))}
    data["movie"].x = x = torch.zeros(len(movies), 3066)
    for movie, feature, count in table("movie_features"):
        x[movies[movie], int(feature)] = int(count)
    for role in ("director", "actor"):
        people, credits = {}, table(f"movie_{role}")
        edges = [(movies[movie], people.setdefault(name, len(people))) for movie, name in credits]
        data["movie", "has", role].edge_index = index = torch.tensor(edges).T
        data[role].x = scatter(x[index[0]], index[1], reduce="mean")
        ids[role] = list(people)
    assert [len(each) for each in ids.values()] == [4278, 2081, 5257]
    return ToUndirected()(data), ids


@pytest.mark.slow
@pytest.mark.parametrize("family", ["to-hetero", "hetero-conv", "hgt", "han"])
def test_imdb_is_exact_for_every_type_on_every_plan_that_is_accepted(imdb, family, device):
    (data, ids), case = imdb, typed.TYPED[family]
    model, _, reference = case.make(data)
    assert set(reference) == set(ids)
    for plan in ("auto", "subgraph", "whole"):
        if (family, plan) == ("han", "subgraph"):
            with pytest.raises(gnnserve.ConfigError, match="HANConv"):
                Served(model, data, plan=plan, device=device)
            continue
        with Served(model, data, ids=ids, plan=plan, device=device) as served:
            assert served.client.describe().plan == (case.plan if plan == "auto" else plan)
            for name, outputs in reference.items():
                assert_exact(served.predict(ids[name][7:8], node_type=name), outputs[7:8])
            answers = served.client.predict_many(Nodes(ids[name], name) for name in reference)
        for answer, outputs in zip(answers, reference.values(), strict=True):
            assert_exact(answer.outputs, outputs)


def autoencoder():
    return GAE(GCN(1433, 32, 2, 16))


def auc(scores, labels):
    return (scores[labels == 1][:, None] > scores[labels == 0]).mean()


@pytest.mark.slow
def test_a_link_model_on_cora_has_its_offline_auc_and_ranks_as_brute_force_does(
    real_graphs, tmp_path, device
):
    torch.manual_seed(0)
    split = RandomLinkSplit(num_val=0, is_undirected=True, add_negative_train_samples=False)
    train, _, test = split(planetoid(real_graphs, tmp_path, "Cora"))
    model = autoencoder()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        model.recon_loss(model.encode(train.x, train.edge_index), train.edge_index).backward()
        optimizer.step()
    with torch.no_grad():
        z = model.eval().encode(test.x, test.edge_index)
        offline, everything = model.decode(z, test.edge_label_index).numpy(), (z @ z.T).numpy()
    everything[tuple(test.edge_index)] = -np.inf
    labels, best = test.edge_label.numpy(), -np.sort(-everything)[:, :10]

    options = {"model": model, "data": test, "build": autoencoder, "method": "encode"}
    for links, plan in (("decode", "layered"), ("dot", "subgraph")):
        bundle = gnnserve.pack(tmp_path / links, links=links, **options)
        with ServedBundle(bundle, plan=plan, device=device) as served:
            scores = served.client.score_links(test.edge_label_index.T).scores
            top = served.client.top_links(range(0, len(z), 1 if links == "dot" else 50), 10)
        assert auc(scores, labels) == pytest.approx(auc(offline, labels), abs=1e-4)
        assert auc(scores, labels) > 0.85
        if links == "decode":
            assert_exact(scores, offline)
            assert_exact(top.scores, torch.from_numpy(best[::50]).sigmoid().numpy())
    assert_exact(top.scores, best)
    assert_exact(np.take_along_axis(everything, np.array(top.ids), axis=1), best)
