"""A change may bring a value that the model raises on. Only the reads that depend on it fail."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, SAGEConv

import gnnserve
from gnnserve_client import Change, GnnServeError
from tests.graphs import FEATURES, assert_exact, oracle
from tests.live.logs import compacted
from tests.servers import Served, ServedBundle
from tests.waiting import wait_until

NODES, BAD = 300, 100
OUT_OF_RANGE = np.full((1, FEATURES), 1e6)


class Picky(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = SAGEConv(FEATURES, 8), SAGEConv(8, 3)

    def forward(self, x, edge_index):
        if (x > 1e5).any():
            raise ValueError("a feature is out of range")
        return self.second(self.first(x, edge_index).relu(), edge_index)


def pack(path, data):
    model = Picky()
    gnnserve.pack(path, model=model, data=data, build=Picky)
    return model


def assert_only_its_dependants_fail(served, model, data):
    good = [row for row in range(NODES) if not BAD <= row <= BAD + 2]
    assert_exact(served.predict(good), oracle(model, data.x, data.edge_index)[good])
    for row in (BAD, BAD + 1):
        with pytest.raises(GnnServeError, match="internal error"):
            served.predict([row])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["layered", "subgraph"])
@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_bad_row_stops_no_refresh_no_reload_and_no_restart(plan, is_compacted, tmp_path):
    torch.manual_seed(0)
    path = torch.stack([torch.arange(NODES - 1), torch.arange(1, NODES)])
    packed = Data(x=torch.randn(NODES, FEATURES), edge_index=path)
    model, data = pack(tmp_path / "b", packed), packed.clone()
    flags = {
        "plan": plan,
        "state_dir": tmp_path / "state",
        "compact_after": 1 if is_compacted else 9,
    }
    with ServedBundle(tmp_path / "b", **flags) as served:
        served.predict(range(NODES))
        data.x = torch.randn(NODES, FEATURES)
        served.client.update(
            Change().set_features(range(NODES), data.x).set_features([BAD], OUT_OF_RANGE)
        )
        wait_until(lambda: not served.metric("gnnserve_stale_nodes"))
        misses = served.lookups("answer", "miss")
        assert_only_its_dependants_fail(served, model, data)
        assert served.lookups("answer", "miss") == misses  # Refresh had computed every good row.

        if is_compacted:
            compacted(served)
        model = pack(tmp_path / "b", packed)
        served.client.reload()
        assert_only_its_dependants_fail(served, model, data)
    with ServedBundle(tmp_path / "b", **flags) as served:
        assert_only_its_dependants_fail(served, model, data)
        served.client.update(Change().set_features([BAD], data.x[[BAD]]))
        assert_exact(served.predict(range(NODES)), oracle(model, data.x, data.edge_index))


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["layered", "whole"])
def test_a_server_starts_with_a_bad_hub_in_its_checkpoint_so_that_it_can_be_mended(plan, tmp_path):
    star = torch.stack([torch.full([NODES], BAD), torch.arange(NODES)])
    data = Data(x=torch.randn(NODES, FEATURES), edge_index=star)
    pack(tmp_path / "b", data)
    flags = {"plan": plan, "state_dir": tmp_path / "state", "compact_after": 1}
    with ServedBundle(tmp_path / "b", **flags) as served:
        served.client.update(Change().set_features([BAD], OUT_OF_RANGE))
        compacted(served)
        model = pack(tmp_path / "b", data)
        with (
            pytest.raises(GnnServeError, match="out of range") if plan == "whole" else nullcontext()
        ):
            served.client.reload()
    with ServedBundle(tmp_path / "b", **flags) as served:
        served.client.update(Change().set_features([BAD], data.x[[BAD]]))
        assert_exact(served.predict(range(NODES)), oracle(model, data.x, data.edge_index))


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["layered", "subgraph"])
def test_a_bad_first_row_is_not_read_as_the_stand_in_for_degrees(plan, tmp_path):
    model = Picky()
    model.first, model.second = GCNConv(FEATURES, 8), GCNConv(8, 3)
    path = torch.stack([torch.arange(1, NODES - 1), torch.arange(2, NODES)])
    data = Data(x=torch.randn(NODES, FEATURES), edge_index=path)
    with Served(model, data, plan=plan, state_dir=tmp_path, answer_cache=False) as served:
        served.client.update(Change().set_features([0], OUT_OF_RANGE))
        assert_exact(served.predict([50]), oracle(model, data.x, data.edge_index)[[50]])
