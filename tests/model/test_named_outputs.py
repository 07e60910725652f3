"""One pass gives several outputs, each with its own name, classes and activation."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.nn import GCNConv, HeteroConv, SAGEConv

import gnnserve
from gnnserve_client import InvalidRequestError, Nodes
from tests import typed
from tests.graphs import FEATURES, assert_exact, directed_graph
from tests.http.calling import call, send
from tests.live.mirror import KINDS, Mirror
from tests.servers import Served, ServedBundle, cli

OUTPUTS = {"embedding": "z", "genre": "genre", "risk": "risk", "grid": "grid"}
LABELS = {"classes": {"genre": ["jazz", "pop", "rock"]}, "activation": {"risk": "sigmoid"}}


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(FEATURES, 4), SAGEConv(4, 3)

    def forward(self, x, edge_index):
        z = self.first(x, edge_index)
        genre = self.second(z.relu(), edge_index)
        return {"z": z, "genre": genre, "risk": genre.sum(dim=1), "grid": z.view(-1, 2, 2)}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    torch.manual_seed(0)
    model, data = Heads().eval().requires_grad_(False), directed_graph(120, 300)
    result = model(data.x, data.edge_index)
    expect = {name: result[key] for name, key in OUTPUTS.items()}
    path = tmp_path_factory.mktemp("heads") / "bundle"
    options = {"outputs": OUTPUTS, "links": "dot", "expect": expect, **LABELS}
    gnnserve.pack(path, model=model, data=data, build=Heads, **options)
    return model, data, path, {name: rows.numpy() for name, rows in expect.items()}


@pytest.mark.parametrize("plan", ["layered", "subgraph", "whole"])
def test_each_output_is_exact_under_changes(heads, plan, compiled, device, tmp_path):
    model, data, path, _ = heads
    mirror, rng = Mirror(data), np.random.default_rng(0)
    with ServedBundle(path, plan=plan, compile=compiled, device=device, state_dir=tmp_path) as it:
        described = it.client.describe()
        assert (described.exactness, described.compiled) == ("proven", compiled and plan != "whole")
        for is_assumed in (False, False, True):
            change = mirror.random_change(rng, KINDS)
            options = {"assuming": change} if is_assumed else {}
            if not is_assumed:
                it.client.update(change)
            now = mirror.data()
            result = model(now.x, now.edge_index)
            for name, key in OUTPUTS.items():
                mirror.assert_served(it.client, {"node": result[key]}, output=name, **options)


def test_each_output_has_its_own_labels_and_every_read_can_name_it(heads):
    *_, path, z = heads
    with ServedBundle(path) as served:
        client = served.client
        assert_exact(served.predict([7]), z["embedding"][7:8])
        genre, risk = client.predict_many([Nodes([7], output=name) for name in ("genre", "risk")])
        assert genre.labels == [["jazz", "pop", "rock"][z["genre"][7].argmax()]]
        assert risk.labels == [int(z["risk"][7] > 0)]
        assert list(client.describe().node_types["node"].outputs) == list(OUTPUTS)
        assert_exact(next(client.predict_all(output="grid")).outputs, z["grid"])
        above = next(client.watch(0.0, 2, output="genre"))
        assert_exact(above.outputs, z["genre"][z["genre"][:, 2] > 0])
        assert client.explain(7, output="risk").output == pytest.approx(z["risk"][7], abs=1e-4)
        with pytest.raises(InvalidRequestError, match="no output 'mood': use 'embedding' or"):
            served.predict([7], output="mood")
        options = "--output-name", "genre", "--json", "--address", served.address
        assert json.loads(cli("predict", 7, *options).stdout)["labels"] == genre.labels


@pytest.mark.parametrize(("link_output", "used"), [(None, "embedding"), ("genre", "genre")])
def test_links_are_scored_from_the_chosen_output(heads, link_output, used):
    model, data, _, z = heads
    scores = z[used] @ z[used][7]
    with Served(model, data, outputs=OUTPUTS, links="dot", link_output=link_output) as served:
        assert_exact(served.client.score_links([(7, 3)]).scores, scores[3:4])
        top = served.client.top_links([7], 5, exclude_existing=False)
        assert_exact(top.scores[0], np.sort(scores)[:-6:-1])
        assert served.client.explain_link(7, 3).output == pytest.approx(scores[3], abs=1e-4)


def test_kserve_gives_every_output_or_those_asked_for(heads):
    *_, path, z = heads
    request = {"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1], "data": [7]}]}
    with ServedBundle(path, http_port=0) as served:
        assert [it["name"] for it in send(served, "/v2/models/default").body["outputs"]] == [*z]
        for more, names in (({}, list(z)), ({"outputs": [{"name": "genre"}]}, ["genre"])):
            outputs = send(served, "/v2/models/default/infer", request | more).body["outputs"]
            assert [output["name"] for output in outputs] == names
            for output in outputs:
                assert_exact(np.reshape(output["data"], output["shape"]), z[output["name"]][7:8])
        assert call(served, "predict", ids=[7], output="genre")["labels"][0] in (
            "jazz",
            "pop",
            "rock",
        )


def test_verify_and_inspect_show_each_output(heads):
    assert "120 node genre answers differ" in cli("verify", heads[2], "--rounds", 1).stdout
    assert "genre [3] a node, softmax over jazz" in cli("inspect", heads[2]).stdout


class TypedHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = HeteroConv({typed.BUYS: SAGEConv((5, 7), 4), typed.BOUGHT: SAGEConv((7, 5), 4)})
        self.head = nn.Linear(4, 2)

    def forward(self, x_dict, edge_index_dict):
        z = self.conv(x_dict, edge_index_dict)
        return z, self.head(z["item"])


def test_an_output_may_be_for_some_node_types_only(tmp_path):
    model, data = TypedHeads().eval().requires_grad_(False), typed.shop_graph()
    z, genre = model(data.x_dict, data.edge_index_dict)
    options = {"outputs": {"embedding": 0, "genre": 1}, "classes": {"genre": ["a", "b"]}}
    path = gnnserve.pack(tmp_path / "b", model=model, data=data, build=TypedHeads, **options)
    with ServedBundle(path) as served:
        assert_exact(served.predict([3], output="genre"), genre[3:4].numpy())
        assert_exact(served.predict([3], node_type="item"), z["item"][3:4].numpy())
        with pytest.raises(InvalidRequestError, match="no output 'genre'"):
            served.predict([3], node_type="user", output="genre")
        assert served.client.compare("default", "default").num_nodes == len(genre)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "z"}, "not both"),
        ({"outputs": ["z"]}, "must map each name"),
        ({"outputs": {"a": "nothing"}}, r"one of \['z', 'genre'"),
        ({"classes": {"mood": ["a"]}}, r"classes has \['mood'\]"),
        ({"classes": ["a", "b", "c"]}, "output 'embedding' has shape .* a dict by output"),
        ({"links": "dot", "link_output": "mood"}, "link_output is 'mood'"),
        ({"expect": {"risk": torch.zeros(120)}}, "differ from expect .* in output 'risk'"),
    ],
)
def test_a_bad_option_is_refused(heads, options, message):
    with pytest.raises(gnnserve.ModelError, match=message):
        Served(*heads[:2], **{"outputs": OUTPUTS} | options)
