import json
import re

import numpy as np
import pytest
import torch
from torch_geometric.nn import GCN

import gnnserve
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle, with_edge_data
from tests.importing.forms import Graph, Text
from tests.servers import ServedBundle, cli

SCRIPT = """
import torch
from torch_geometric.nn import GCN, GraphSAGE, to_hetero

class Net(GCN):
    def __init__(self, width):
        super().__init__(width, 8, 2, 3)

def typed(metadata):
    return to_hetero(GraphSAGE(-1, 8, 2, 3), metadata)

if __name__ != "reference":
    raise SystemExit("the training script was run")
"""
IDS = [f"n{row:03}é" for row in range(400)]


@pytest.fixture
def pack(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return lambda arguments: cli("pack", "out", *arguments.split(), cwd=tmp_path)


@pytest.fixture
def tables(tmp_path):
    """The arguments for a GCN and its tables, and its outputs there."""
    torch.manual_seed(0)
    model, data = GCN(FEATURES, 8, 2, 3), with_edge_data(directed_graph(), "edge_weight")
    state = {f"model._orig_mod.{key}": value for key, value in model.state_dict().items()}
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "last.ckpt")
    edges = list(zip(*data.edge_index.tolist(), data.edge_weight.tolist(), strict=True))
    form = Text(";", "cp1252", "\r\n", decimal_commas=True, title=True, gzipped=True)
    form.write(Graph(IDS, data.x.tolist(), edges), tmp_path)
    arguments = '--build train.py:Net --args {"width":6} --weights last.ckpt'
    reference = oracle(model, data.x, data.edge_index, data.edge_weight)
    return f"{arguments} --nodes nodes --edges edges", reference


def test_a_checkpoint_and_two_tables_make_a_bundle(pack, tables, tmp_path):
    arguments, reference = tables
    np.save(tmp_path / "outputs.npy", reference)
    finished = pack(f"{arguments} --weight weight --classes a,b,c --expect outputs.npy")
    assert finished.returncode == 0, finished.stderr
    assert "400 nodes with text ids" in finished.stdout
    assert "[400, 6] float32, from columns 'f0', 'f1'," in finished.stdout
    with ServedBundle(tmp_path / "out") as served:
        prediction = served.client.predict(IDS)
    assert_exact(prediction.outputs, reference)
    assert prediction.labels == ["abc"[best] for best in reference.argmax(axis=1)]


def test_a_model_that_does_not_fit_is_shown_with_what_was_read(pack, tables, tmp_path):
    finished = pack(f"{tables[0]} --ignore f5")
    assert finished.returncode == 1
    assert re.search(r"left out +column 'f5'.*error: the model failed", finished.stderr, re.DOTALL)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_typed_model_is_packed_as_it_was_trained(pack, tmp_path):
    (tmp_path / "users.csv").write_text("id,age\nann,0.3\nbob,0.4\ncy,0.9\n")
    (tmp_path / "items.csv").write_text("id,price,size\n7,0.5,1\n9,1.5,2\n")
    (tmp_path / "buys.csv").write_text("user,item\nann,9\nbob,9\nbob,7\n")
    (tmp_path / "shop.toml").write_text(
        '[nodes]\nuser.file = "users.csv"\nitem.file = "items.csv"\n'
        '[[edges]]\ntype = ["user", "buys", "item"]\nfile = "buys.csv"\nundirected = true'
    )
    data, ids = gnnserve.read_graph(tmp_path / "shop.toml")
    exec(SCRIPT, script := {"__name__": "reference"})
    model = script["typed"](data.metadata()).eval()
    reference = model(data.x_dict, data.edge_index_dict)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    torch.save(data, tmp_path / "shop.pt")

    classes = json.dumps({"user": list("abc")}, separators=",:")
    for graph, asked in (("shop.toml", ids), ("shop.pt", {"user": range(3), "item": range(2)})):
        finished = pack(
            f"--build train.py:typed --weights weights.pt --graph {graph} --classes {classes}"
        )
        assert finished.returncode == 0, finished.stderr
        with ServedBundle(tmp_path / "out") as served:
            for name, outputs in reference.items():
                assert_exact(served.predict(asked[name], node_type=name), outputs.detach().numpy())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --edges FILE, or a whole --graph FILE"),
        ("--edges e --args width=6", "--args must be JSON"),
        ("--edges e --fill none", "--fill is 'none', but must be a number"),
        ("--graph g.pt --label y", "--label is for tables"),
        ("--edges e --weights gone.pt", "--weights must be a file: gone.pt"),
        ("--edges e", "Give --edges-header or --no-edges-header"),
    ],
)
def test_bad_arguments_are_refused_in_the_words_of_flags(pack, tmp_path, arguments, message):
    (tmp_path / "e").write_text("a,b\nc,d\n")
    finished = pack(f"--build train.py:Net --weights train.py {arguments}")
    assert finished.returncode == 1
    assert message in finished.stderr
    assert "Traceback" not in finished.stderr
