"""Every layer of PyG is exact as its graph changes, on the plan that docs/exactness.md lists."""

import re

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import conv

from tests.exactness.layers import LAYERS, NOT_TRIED, RELEASED_PLANS, make
from tests.graphs import FEATURES, assert_exact, oracle
from tests.live.mirror import assert_follows_changes
from tests.servers import ROOT, Served
from tests.zoo import Stack

FASTEST_FIRST = ["layered", "subgraph", "whole"]


def documented():
    """Return each layer's plan and exactness, from the last table in the docs."""
    table = (ROOT / "docs/exactness.md").read_text().partition("## PyG's layers")[2]
    rows = re.findall(r"^\| (`\w+`.*?) \| `(\w+)` \| `(\w+)` \|", table, re.MULTILINE)
    return {
        name: (plan, exactness)
        for names, plan, exactness in rows
        for name in re.findall(r"`(\w+)`", names)
    }


def documented_as_compiled():
    table = (ROOT / "docs/exactness.md").read_text().partition("## PyG's layers")[2]
    rows = re.findall(r"^\| (`\w+`.*?) \| `\w+` \| `\w+` \| yes \|", table, re.MULTILINE)
    return re.findall(r"`(\w+)`", "".join(rows))


def test_every_layer_is_accounted_for():
    assert set(conv.classes) - {"MessagePassing"} == set(LAYERS) | set(NOT_TRIED)
    assert set(documented()) == set(LAYERS)


def test_no_plan_is_slower_than_the_releases_and_nine_in_ten_are_proven():
    results = documented()
    for name, (plan, _) in results.items():
        assert FASTEST_FIRST.index(plan) <= FASTEST_FIRST.index(RELEASED_PLANS.get(name, "layered"))
    on_layered = [exactness for plan, exactness in results.values() if plan == "layered"]
    assert on_layered.count("proven") >= 0.9 * len(on_layered)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_exact_on_its_documented_plan(name, compiled, tmp_path):
    model, data = make(name)

    @torch.no_grad()
    def outputs_on(mirror):
        graph = mirror.data()
        return {"node": model(**{key: graph[key] for key in data.keys()})}  # noqa: SIM118

    with Served(model, data, compile=compiled, state_dir=tmp_path) as served:
        about = served.client.describe()
        assert (about.plan, about.exactness) == documented()[name], about.plan_reason
        assert about.compiled == (compiled and name in documented_as_compiled())
        assert_follows_changes(served, data, outputs_on)


def test_a_mesh_is_served_although_no_subgraph_is_one():
    torch.manual_seed(0)
    model = Stack(conv.MeshCNNConv(FEATURES, 4), conv.MeshCNNConv(4, 2))
    targets = torch.arange(40).repeat_interleave(4)
    data = Data(torch.randn(40, FEATURES), torch.stack([torch.randint(40, (160,)), targets]))
    with Served(model, data) as served:
        assert served.client.describe().plan == "whole"
        assert_exact(served.predict(range(40)), oracle(model, data.x, data.edge_index))
