"""Real files give the counts that are published with them."""

import pytest
import torch
from torch_geometric.utils import degree, is_undirected, remove_self_loops, to_undirected

import gnnserve

IMDB = """
[nodes.movie]
file = "{0}/movies.csv"
label = "genre"
feature_entries = "{0}/movie_features.csv"
[nodes.director]
[nodes.actor]

[[edges]]
type = ["movie", "directed_by", "director"]
file = "{0}/movie_director.csv"
[[edges]]
type = ["movie", "stars", "actor"]
file = "{0}/movie_actor.csv"
"""


@pytest.fixture
def real(real_graphs, monkeypatch):
    monkeypatch.chdir(real_graphs)
    return gnnserve.read_graph


def counts(data):
    """Nodes, edges, and the most distinct neighbours."""
    distinct, _ = remove_self_loops(to_undirected(data.edge_index))
    return data.num_nodes, data.num_edges, int(degree(distinct[0]).max())


@pytest.mark.slow
def test_cora_from_linqs(real):
    files = {"nodes": "cora-linqs/cora.content", "edges": "cora-linqs/cora.cites"}
    data, ids = real(**files, label=-1)
    assert (*counts(data), data.x.size(1), len(data.classes)) == (2708, 5429, 168, 1433, 7)
    assert (min(ids), max(ids)) == (35, 1_155_073)
    assert real(**files, undirected=True)[0].num_edges == 10_556


@pytest.mark.parametrize("undirected", [False, True])
def test_ca_grqc(real, undirected):
    data, _ = real(edges="snap-ca-grqc/ca-GrQc.txt", undirected=undirected)
    assert counts(data) == (5242, 28_980, 81)
    assert is_undirected(data.edge_index)
    assert torch.eq(*data.edge_index).sum() == 12


def test_air_routes(real):
    files = {each: f"air-routes/air-routes-latest-{each}.csv" for each in ("nodes", "edges")}
    data, _ = real(**files, fill=0)
    assert (*counts(data), data.x.size(1)) == (3749, 57_645, 989, 5)

    data, ids = real(**files, node_type_column="~label", edge_type_column="~label")
    sizes = {name: len(each) for name, each in ids.items()}
    assert sizes == {"airport": 3504, "country": 237, "continent": 7, "version": 1}
    assert data["airport"].x.shape == (3504, 5)
    assert (data["route"].num_edges, data.num_edges) == (50_637, 50_637 + 7008)


def test_us_flights(real):
    data, ids = real(nodes="us-flights/airports.csv", edges="us-flights/flights-airport.csv")
    assert (*counts(data), data.x.size(1)) == (3376, 5366, 173, 2)
    assert len(data.edge_index.unique()) == 305
    assert {"0E0", "0E8"} < set(ids)


def test_imdb(real_graphs, tmp_path):
    (tmp_path / "imdb.toml").write_text(IMDB.format(real_graphs.resolve() / "imdb"))
    data, ids = gnnserve.read_graph(tmp_path / "imdb.toml")
    assert [len(each) for each in ids.values()] == [4278, 2081, 5257]
    assert [each.num_edges for each in data.edge_stores] == [4278, 12_828]
    assert [degree(each.edge_index[1]).max() for each in data.edge_stores] == [22, 52]
    movies = data["movie"]
    assert (movies.x.size(1), (movies.x.sum(1) == 0).sum(), len(movies.classes)) == (3066, 98, 3)


def test_github(real):
    data, ids = real(edges="github/git_edges.csv")
    assert (counts(data), ids) == ((37_700, 289_003, 9458), list(range(37_700)))
    assert real(edges="github/git_edges.csv", undirected=True)[0].num_edges == 578_006
