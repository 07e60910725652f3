"""A running server checks its own answers, and so can a user, with `gnnserve verify`."""

import re

import pytest
import torch
from torch_geometric.nn import SAGEConv

import gnnserve
from gnnserve.engine import audit
from gnnserve_client import Change
from tests.exactness import models
from tests.exactness.models import Net, packed_graph, trigger
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.servers import Served, cli
from tests.waiting import wait_until
from tests.zoo import Stack

OFTEN = {"audit_share": 0.5}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("gnnserve.live.upkeep._MIN_AUDIT_PAUSE_SECONDS", 0.01)


@pytest.fixture(params=["whole graph", "subgraph"])
def either_reference(request, monkeypatch):
    if request.param == "subgraph":  # as on a large graph
        monkeypatch.setattr(audit, "_WHOLE_GRAPH_BYTES", {"proven": 0, "tested": 0})


def audits(served, result):
    return served.metric("gnnserve_audits_total", result=result)


def wait_for_matches(served, count):
    wanted = audits(served, "match") + count
    wait_until(lambda: audits(served, "match") >= wanted)


@pytest.mark.usefixtures("either_reference")
@pytest.mark.parametrize("plan", ["layered", "subgraph", "whole"])
def test_right_answers_match(sage, plan, device, tmp_path):
    with Served(*sage[:2], plan=plan, device=device, state_dir=tmp_path, **OFTEN) as served:
        served.client.update(Change().add_edges([3], [4]).remove_nodes([7, 399]))
        wait_for_matches(served, 5)
        assert (audits(served, "mismatch"), audits(served, "skipped")) == (0, 0)
        assert served.client.describe().plan == plan


def test_a_model_that_is_not_local_after_all_is_moved_to_whole(tmp_path, caplog):
    torch.manual_seed(0)
    model, data = Net(models.scaled_if_large_in_numpy), packed_graph()
    with Served(model, data.clone(), state_dir=tmp_path, **OFTEN) as served:
        assert served.client.describe().plan == "layered"
        served.client.update(trigger(data))
        wait_until(lambda: served.client.describe().plan == "whole")
        wait_for_matches(served, 2)
        assert audits(served, "mismatch") >= 1
        assert re.search(r"wrong answer for node \d+ at graph version 1", caplog.text)
        assert "an audit found" in served.client.describe().plan_reason
        assert served.metric("gnnserve_model_info", plan="whole") == 1
        assert_exact(served.predict(range(data.num_nodes)), oracle(model, **data.to_dict()))


@pytest.mark.usefixtures("either_reference")
def test_damaged_state_is_left_behind(sage, tmp_path):
    model, data, reference = sage
    with Served(model, data, state_dir=tmp_path, **OFTEN) as served:
        served.server._tasks.runtime.model.caches["node"].values[:] += 1
        wait_until(lambda: audits(served, "mismatch"))
        assert served.client.describe().plan == "subgraph"
        assert_exact(served.predict(range(len(reference))), reference)
        served.client.update(Change().add_nodes([400], data.x[:1]).add_edges([400], [5]))
        wait_for_matches(served, 5)
        assert audits(served, "mismatch") == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_label_that_rounding_decides_is_no_mismatch(seed):
    class Tied(Stack):
        def forward(self, x, edge_index):
            first, second = (layer(x, edge_index) for layer in self.layers)
            return (first > second)[:, 0].long()

    torch.manual_seed(seed)
    model = Tied(SAGEConv(FEATURES, 1, aggr="sum"), SAGEConv(FEATURES, 1, aggr="sum"))
    model.layers[1].load_state_dict(model.layers[0].state_dict())
    with Served(model, directed_graph(), **OFTEN) as served:
        served.server._tasks.runtime.model.caches["node"].values[:] = 1  # as other rounding might
        wait_for_matches(served, 2)
        assert audits(served, "mismatch") == 0


@pytest.mark.parametrize("share", [-1, 0.6, "often", "nan"])
def test_a_bad_share_is_refused(sage, share):
    with pytest.raises(gnnserve.ConfigError, match=r"--audit-share .* from 0 to 0\.5"):
        Served(*sage[:2], audit_share=share)


def test_verify_prints_the_largest_difference(sage_bundle, device):
    result = cli("verify", sage_bundle, "--device", device, "--rounds", 2)
    assert result.returncode == 0, result.stderr
    first, _, *comparisons, last = result.stdout.splitlines()
    assert re.fullmatch(r"Plan layered on \S+, exactness proven", first)
    assert [line.partition(":")[0] for line in comparisons] == [
        "As packed",
        "After change 1",
        "After change 2",
    ]
    assert float(re.fullmatch(r"The largest difference is (\S+), within .*", last)[1]) < 1e-5


class CountsInNumpy(Stack):
    """This is exact until the graph has fewer or more edges than it was packed with."""

    def __init__(self, num_edges):
        super().__init__(SAGEConv(FEATURES, 2))
        self.num_edges = num_edges

    def forward(self, x, edge_index):
        count = edge_index.numpy().shape[1]
        return self.run(x, edge_index) + (0 < abs(count - self.num_edges) < 100)


def test_verify_fails_on_a_wrong_answer(tmp_path):
    data = directed_graph(2000, 4000)
    args = {"num_edges": data.num_edges}
    gnnserve.pack(
        tmp_path / "b", model=CountsInNumpy(**args), data=data, build=CountsInNumpy, args=args
    )
    result = cli("verify", tmp_path / "b", "--device", "cpu")
    assert result.returncode == 1
    assert "error: the largest difference is" in result.stderr


def test_inspect_says_how_exactness_is_known(sage_bundle):
    assert re.search(r"exactness +proven", cli("inspect", sage_bundle, "--device", "cpu").stdout)
