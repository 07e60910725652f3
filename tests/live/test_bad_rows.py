"""A change may bring a value that the model raises on. Only the reads that depend on it fail."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv

import gnnserve
from gnnserve_client import Change, GnnServeError
from tests.graphs import FEATURES, assert_exact, oracle
from tests.live.logs import compacted
from tests.servers import ServedBundle, wait_until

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
