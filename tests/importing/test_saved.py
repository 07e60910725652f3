"""Graphs that torch.save and numpy.savez wrote."""

import os
from collections import defaultdict
from datetime import UTC, datetime

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData, InMemoryDataset

import gnnserve
from tests.graphs import directed_graph, with_edge_data
from tests.importing.test_cells import refusal


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda data, path: torch.save([data], path),
        lambda data, path: torch.save(data.to_dict(), path),
        lambda data, path: torch.save(data, path, _use_new_zipfile_serialization=False),
        lambda data, path: torch.save(
            data.update({"edge_index": EdgeIndex(data.edge_index)}), path
        ),
        lambda data, path: InMemoryDataset.save([data], path),
        lambda data, path: np.savez_compressed(path, **{k: v.numpy() for k, v in data}),
    ],
    ids=["data", "list", "dict", "legacy", "EdgeIndex", "dataset", "npz"],
)
def test_a_saved_graph_is_read_as_it_was(save):
    saved = with_edge_data(directed_graph(), "edge_attr", "edge_type")
    save(saved.clone(), "graph.npz")  # its name does not matter
    data, ids = gnnserve.read_graph("graph.npz")
    assert ids == list(range(400))
    assert {k: v.tolist() for k, v in data} == {k: v.tolist() for k, v in saved}


@pytest.mark.parametrize(
    "transform",
    [
        T.ToUndirected(),
        T.AddSelfLoops(),
        T.RandomNodeSplit(num_val=5, num_test=5),
        lambda data: T.RandomLinkSplit()(data)[0],
        lambda data: data.sort(),
        lambda data: data.subgraph(torch.arange(50)),
        lambda data: data.update({"edge_index": EdgeIndex(data.edge_index).sort_by("col")[0]}),
        lambda data: data.update({"made": datetime.now(UTC), "by": torch.__version__}),
        lambda data: data.update({"notes": defaultdict(list, loss=[0.5]), "tags": {"a"}}),
    ],
)
def test_a_graph_may_be_saved_after_a_transform(transform):
    saved = transform(directed_graph())
    torch.save(saved, "graph.pt")
    data, _ = gnnserve.read_graph("graph.pt")
    assert data.edge_index.tolist() == saved.edge_index.tolist()
    assert set(data.keys()) == set(saved.keys())
    assert data.is_node_attr("x")


def test_types_keep_their_order_and_bring_their_ids():
    saved = HeteroData()
    saved["user"].x, saved["user"].name = torch.ones(2, 1), np.array(["ann", "bob"])
    saved["item"].num_nodes = 3
    saved["user", "likes", "item"].edge_index = torch.tensor([[1], [2]])
    saved["user", "buys", "item"].edge_index = torch.tensor([[0], [1]])
    torch.save(saved, "graph.pt")
    data, ids = gnnserve.read_graph("graph.pt", id="name", undirected=True)
    assert ids == {"user": ["ann", "bob"], "item": [0, 1, 2]}
    assert [each[1] for each in data.edge_types] == ["likes", "buys", "rev_likes", "rev_buys"]


def test_arrays_are_cast_and_found_by_name():
    edges = np.array([[0, 1], [1, 2], [2, 2]], np.int32)
    np.savez("a.npz", node_features=np.eye(3), edges=edges, ids=np.array(["007", "7", "NA"]))
    np.savez("b.npz", v=np.eye(3), row=edges[:, 0], col=edges[:, 1], key=["007", "7", "NA"])
    named = {"features": "v", "source": "row", "target": "col", "id": "key"}
    for data, ids in (gnnserve.read_graph("a.npz"), gnnserve.read_graph("b.npz", **named)):
        assert (data.x.dtype, data.edge_index.dtype) == (torch.float32, torch.int64)
        assert (data.edge_index.T.tolist(), ids) == (edges.tolist(), ["007", "7", "NA"])
    with refusal("b.npz has no edge_index...It has 'v', 'row', 'col', 'key'. Give source=ARRAY"):
        gnnserve.read_graph("b.npz")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


class Molecule(Data):
    pass


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: torch.save(Data(note=Trap()), path), "mkdir, which is not safe to load"),
        (lambda path: torch.save(Molecule(), path), "test_saved.Molecule, which is not safe"),
        (lambda path: torch.save(Data(v=np.array([Trap()])), path), "not safe to load"),
        (lambda path: np.savez(path, ids=np.array([Trap()])), "pickled objects"),
        (lambda path: torch.save([Data(), Data()], path), "several graphs"),
        (lambda path: torch.save(Data(edge_index=torch.ones(3, 2).long()), path), "[2, edges]"),
        (lambda path: np.savez(path, edges=[[0, 1]], ids=[7, 7]), "ids must be distinct"),
        (lambda path: torch.save(torch.ones(2), path), "holds Tensor"),
        (lambda path: path.write_text("source,target\n"), "give tables as nodes and edges"),
        (lambda path: None, "No such file"),
    ],
)
def test_anything_else_is_refused_and_never_run(tmp_path, save, message):
    save(tmp_path / "graph.npz")
    with refusal(message):
        gnnserve.read_graph("graph.npz")
    assert not (tmp_path / "sprung").exists()


def test_the_allow_list_is_left_as_it_was():
    torch.save(directed_graph(), "graph.pt")
    with torch.serialization.safe_globals([Data]):
        before = set(torch.serialization.get_safe_globals())
        gnnserve.read_graph("graph.pt")
        assert set(torch.serialization.get_safe_globals()) == before


def test_ids_past_int64_are_text(tmp_path):
    ids = np.array([1, 2**63 + 5], np.uint64)
    np.savez(tmp_path / "graph.npz", edge_index=np.array([[0], [1]]), ids=ids)
    assert gnnserve.read_graph(tmp_path / "graph.npz")[1] == ["1", str(2**63 + 5)]


def test_a_graph_is_found_within_a_dict(tmp_path):
    data = Data(torch.ones(2, 1), torch.tensor([[0], [1]]))
    torch.save({"data": data, "epoch": 3}, tmp_path / "graph.pt")
    assert gnnserve.read_graph(tmp_path / "graph.pt")[0].edge_index.equal(data.edge_index)
