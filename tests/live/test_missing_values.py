"""A change may bring a NaN or an infinity where the packed graph has one, or on request."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.nn import GraphConv, SAGEConv

import gnnserve
from gnnserve_client import Change, InvalidRequestError
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle, with_edge_data
from tests.live.logs import compacted
from tests.servers import Served, ServedBundle

NODES = 60


class Imputing(torch.nn.Module):
    """Column 0 of `x` is a category, and any other value may be missing."""

    def __init__(self):
        super().__init__()
        self.category = torch.nn.Embedding(4, 2)
        self.conv = GraphConv(FEATURES, 2)

    def forward(self, x, edge_index, edge_weight):
        filled = x.nan_to_num(nan=7, posinf=9)
        return self.category(x[:, 0].long()) + self.conv(filled, edge_index, edge_weight)


def complete_graph():
    data = with_edge_data(directed_graph(NODES, 150), "edge_weight")
    data.x[:, 0] = torch.arange(NODES) % 4
    return data


def row_with(value, column=1):
    row = np.ones((1, FEATURES))
    row[0, column] = value
    return row


def set_row(data, node, value):
    """Change a row of `data`, and return the same change for a server."""
    data.x[node] = torch.from_numpy(row_with(value))
    return Change().set_features([node], row_with(value))


def assert_serves(served, model, data, **options):
    reference = oracle(model, data.x, data.edge_index, data.edge_weight)
    assert_exact(served.predict(range(NODES), **options), reference)


def test_what_the_packed_graph_had_stays_accepted_after_it_is_overwritten(tmp_path, state):
    model, data = Imputing(), complete_graph()
    data.x[1, 2:4] = torch.tensor([torch.nan, torch.inf])
    bundle = gnnserve.pack(tmp_path / "bundle", model=model, data=data, build=Imputing)
    with ServedBundle(bundle, state_dir=state, compact_after=1) as served:
        for change, message in [
            (Change().set_features([1], row_with(-np.inf)), "The packed x has no -inf"),
            (Change().set_features([1], row_with(np.nan, column=0)), "used as an index"),
            (Change().add_edges([1], [2], edge_weight=[np.nan]), "without --allow-nan"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                served.client.update(change)
        served.client.update(set_row(data, 1, 0.5))
        compacted(served)
        snapshot = served.client.snapshot()
        served.client.reload()
        served.client.update(set_row(data, 1, np.nan))
        assert_serves(served, model, data)
    with ServedBundle(Path(snapshot), state_dir=state) as served:
        served.client.update(set_row(data, 2, np.nan))
        assert_serves(served, model, data, assuming=set_row(data, 3, np.inf))


@pytest.mark.slow_after_first
def test_a_nan_that_one_server_allowed_replays_on_a_server_that_does_not(tmp_path, log):
    model, data = Imputing(), complete_graph()
    bundle = gnnserve.pack(tmp_path / "bundle", model=model, data=data, build=Imputing)
    with ServedBundle(bundle, allow_nan=True, **log.flags) as served:
        served.client.update(set_row(data, 1, np.nan))
        with pytest.raises(InvalidRequestError, match="x has inf for 2"):
            served.client.update(Change().set_features([2], row_with(np.inf)))
    with ServedBundle(bundle, **log.flags) as served:
        assert_serves(served, model, data)
        with pytest.raises(InvalidRequestError, match="x has nan for 2"):
            served.client.update(Change().set_features([2], row_with(np.nan)))


def test_a_maximum_over_a_nan_is_nan_as_in_pyg():
    model, data = SAGEConv(FEATURES, 2, aggr="max"), directed_graph(NODES, 150)
    with Served(model, data.clone(), allow_nan=True) as served:
        outputs = served.predict(range(NODES), assuming=set_row(data, 1, np.nan))
    reference = oracle(model, data.x, data.edge_index)
    assert_exact(np.nan_to_num(outputs, nan=9), np.nan_to_num(reference, nan=9))
