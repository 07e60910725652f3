"""A model with an embedding table can be packed with a default row, for nodes that come later."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCNConv

import gnnserve
from gnnserve_client import Change, InvalidRequestError, UnknownNodeError
from tests.graphs import assert_exact, directed_graph
from tests.live.logs import compacted
from tests.servers import Served, ServedBundle

NODES = 60


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(NODES, 4), GCNConv(4, 4)

    def forward(self, edge_index):
        return self.conv(self.table.weight, edge_index)


class ByRow(Whole):
    def forward(self, n_id, edge_index):
        return self.conv(self.table(n_id), edge_index)


class ByAttribute(Whole):
    def forward(self, node_id, edge_index):
        return self.conv(self.table(node_id), edge_index)


def graph():
    edge_index = directed_graph(NODES, 150).edge_index
    return Data(edge_index=edge_index, node_id=torch.arange(NODES), num_nodes=NODES)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("build", "rule", "plan"),
    [
        (Whole, "mean", "layered"),
        (Whole, 5, "whole"),
        (ByRow, "zeros", "subgraph"),
        (ByRow, "mean", "layered"),
        (ByAttribute, "mean", "layered"),
    ],
)
def test_a_new_node_gets_the_default_row(build, rule, plan, compiled, device, tmp_path):
    model, data = build().eval().requires_grad_(False), graph()
    table = copy.deepcopy(model.table.weight)
    row = table[rule] if rule == 5 else table.mean(dim=0) * (rule == "mean")
    path = gnnserve.pack(tmp_path / "b", model=model, data=data, build=build, default_row=rule)
    assert torch.equal(model.table.weight, table)

    # The isolated node 59 goes, and node 100 takes its place.
    change = Change().remove_nodes([59]).add_nodes([100]).add_edges([100, 3], [7, 100])
    edge_index = torch.cat([data.edge_index, torch.tensor([[59, 3], [7, 59]])], dim=1)
    expected = model.conv(torch.cat([table[:59], row[None]]), edge_index).numpy()
    ids = [*range(59), 100]
    flags = {"plan": plan, "compile": compiled, "device": device, "compact_after": 1}
    with ServedBundle(path, state_dir=tmp_path / "s", answer_cache=False, **flags) as served:
        assert_exact(served.predict(ids, assuming=change), expected)
        served.client.update(change)
        compacted(served)
        assert_exact(served.predict(ids), expected)
        snapshot = served.client.snapshot()
    for bundle in (path, snapshot):
        with ServedBundle(bundle, state_dir=tmp_path / "s", **flags) as served:
            assert_exact(served.predict(ids), expected)


class Users(nn.Module):
    """Only the users have a table, which has a row for each of those that it was trained on."""

    def __init__(self, num_users):
        super().__init__()
        self.table = nn.Embedding(num_users, 2)

    def forward(self, data):
        return {"user": self.table(data["user"].node_id), "item": 2 * data["item"].x}


def test_each_retrained_model_has_its_own_default_row(tmp_path):
    def pack(name, data, ids=None):
        data["user"].node_id = torch.arange(data["user"].num_nodes)
        args = {"num_users": data["user"].num_nodes}
        model, options = Users(**args), {"build": Users, "args": args, "default_row": "mean"}
        gnnserve.pack(tmp_path / name, model=model, data=data, ids=ids, **options)
        table = model.table.weight.detach()
        return torch.cat([table, table.mean(dim=0, keepdim=True)]).numpy()

    data = HeteroData({"user": {"num_nodes": 7}, "item": {"x": torch.ones(3, 1)}})
    old, _ = pack("old", data), pack("new", data)
    flags = {"models": {"v2": tmp_path / "new"}, "state_dir": tmp_path / "s"}
    with ServedBundle(tmp_path / "old", **flags) as served:
        served.client.update(Change().add_nodes([100, 101], node_type="user"))
        served.client.update(Change().add_nodes([3], [[1]], node_type="item"))
        new = pack("new", *gnnserve.load_graph(served.client.snapshot()))
        served.client.update(Change().add_nodes([102], node_type="user"))
        served.client.reload(model="v2")
        asked = {"ids": [6, 100, 101, 102], "node_type": "user"}
        assert_exact(served.predict(**asked), old[[6, 7, 7, 7]])
        assert_exact(served.predict(**asked, model="v2"), new[[6, 7, 8, 9]])


def test_an_index_of_another_kind_takes_defaults_instead():
    model, data = ByAttribute().requires_grad_(False), graph()
    data.node_id = data.node_id.flip(0)
    with pytest.raises(gnnserve.ModelError, match="use defaults="):
        Served(model, data, default_row="mean")
    with Served(model, data, defaults={"node_id": 5}) as served:
        found = served.predict([100], assuming=Change().add_nodes([100]))
    assert_exact(found, model(torch.tensor([5]), data.edge_index[:, :0]).numpy())


@pytest.mark.parametrize(
    ("rule", "message"), [("median", "'mean', 'zeros' or a row from 0 to 59"), (60, "not 60")]
)
def test_a_bad_default_row_is_refused(rule, message):
    with pytest.raises(gnnserve.ModelError, match=message):
        Served(Whole(), graph(), default_row=rule)


def test_a_model_without_a_table_has_no_default_row(sage):
    with pytest.raises(gnnserve.ModelError, match="no embedding table"):
        Served(*sage[:2], default_row="mean")


def test_top_links_leaves_out_what_is_excluded_or_unknown(sage, connect):
    model, data, z = sage
    best = np.argsort(-z @ z[7])[:6].tolist()
    asked = {"k": 3, "exclude_existing": False}
    with Served(model, data, links="dot", max_ids_per_call=6) as served:
        client = connect(served.address)
        assert client.top_links([7], exclude=[best[0], 9999, best[2]], **asked).ids == [
            [best[1], best[3], best[4]]
        ]
        found = client.top_links([-1, 7, -2], candidates=[9999, *best[4:]], missing="skip", **asked)
        assert (found.ids, found.found.tolist()) == ([[], best[4:], []], [False, True, False])
        assert np.isnan(found.scores[0]).all()
        assert client.top_links([-1], missing="skip", **asked).ids == [[]]
        with pytest.raises(UnknownNodeError):
            client.top_links([-1, 7], **asked)
        with pytest.raises(InvalidRequestError, match="'raise' or 'skip'"):
            client.top_links([7], missing="nan", **asked)
