"""A model with an embedding table can be packed with a default row, for nodes that come later."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import Data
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
