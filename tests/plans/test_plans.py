"""Which plan is chosen and why, and what each does at its limits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN, GraphSAGE, SAGEConv
from torch_geometric.utils import scatter

import gnnserve
from gnnserve_client import InvalidRequestError
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.servers import Served
from tests.zoo import ZOO, Stack


def test_a_model_that_is_not_local_gets_whole_with_the_reason():
    with Served(*ZOO["graph-norm"].make()) as served:
        assert "norms.0 (GraphNorm) mixes rows" in served.client.describe().plan_reason
        assert served.client.predict([5]).timing.stage_seconds["forward"] == 0  # warm already


@pytest.mark.parametrize("forced", [{"plan": "layered"}, {"plan": "subgraph"}, {"fanout": [5, 5]}])
def test_a_forced_plan_that_would_be_inexact_is_refused(forced):
    with pytest.raises(gnnserve.ConfigError, match=r"is refused.*LayerNorm"):
        Served(*ZOO["layer-norm"].make(), **forced)


def test_whole_can_be_forced(sage, device):
    model, data, reference = sage
    with Served(model, data, plan="whole", device=device) as served:
        assert (served.client.describe().plan, served.client.describe().hops) == ("whole", 2)
        assert_exact(served.predict(range(len(reference))), reference)


def test_a_model_that_stays_random_is_refused(sage):
    class Careless(Stack):
        def forward(self, x, edge_index):
            return self.run(F.dropout(x, 0.1), edge_index)

    with pytest.raises(gnnserve.ModelError, match=r"F\.dropout without training="):
        Served(Careless(SAGEConv(FEATURES, 2)), sage[1])


def test_what_only_a_real_hub_shows_is_caught():
    class CappedDegree(Stack):
        """Local on any small graph. Past 100 neighbours it looks at every node."""

        def forward(self, x, edge_index):
            crowded = torch.bincount(edge_index[1], minlength=len(x)) > 100
            return self.run(x, edge_index) + torch.from_numpy(crowded.numpy()[:, None] * len(x))

    model, data = CappedDegree(SAGEConv(FEATURES, 2)), directed_graph(2000, 3000)
    with Served(model, data) as served:
        assert "not on the real one" in served.client.describe().plan_reason
        assert_exact(served.predict([0, 5]), oracle(model, data.x, data.edge_index)[[0, 5]])


class RareBackwards(Stack):
    def forward(self, x, edge_index, edge_type):
        x = self.layers[0](x, edge_index[:, edge_type == 0])
        return x + self.layers[1](x, edge_index[:, edge_type == 1].flip(0))


class RareByHand(Stack):
    def forward(self, x, edge_index, edge_type):
        x = self.layers[0](x, edge_index)
        sources, targets = edge_index[:, edge_type == 1]
        return x + scatter(x[sources], targets, 0, len(x))


class FillsGaps(Stack):
    def forward(self, x, edge_index, edge_type):
        return self.run(torch.where(x.isnan(), x.nanmean(dim=0), x), edge_index)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", [RareBackwards, RareByHand, FillsGaps])
def test_what_only_a_few_rows_trigger_is_found(kind):
    torch.manual_seed(0)
    model, data = kind(SAGEConv(FEATURES, 4), SAGEConv(4, 4)), directed_graph(5000, 12_000)
    data.edge_type = torch.zeros(data.num_edges, dtype=torch.long)
    data.edge_type[5000:5004] = 1
    touched = [100, 2500, *data.edge_index[:, 5000:5004].flatten().tolist()]
    if kind is FillsGaps:
        data.x[[100, 2500], 1] = torch.nan
    reference = oracle(model, data.x, data.edge_index, data.edge_type)
    with Served(model, data, answer_cache=False) as served:
        for node in touched:
            assert_exact(served.predict([node]), reference[[node]])


def test_control_flow_that_depends_on_the_data_stays_exact():
    class Moody(Stack):
        def forward(self, x, edge_index):
            order = [1, 0] if x.max() > 1000 else [0, 1]  # the same sum either way
            return sum(self.layers[at](x, edge_index) for at in order)

    model, data = (
        Moody(SAGEConv(FEATURES, 2), SAGEConv(FEATURES, 2)),
        directed_graph(20_000, 40_000),
    )
    data.x[77, 0] = 2000
    with Served(model, data) as served:
        assert served.client.describe().plan == "whole"
        assert_exact(served.predict([77, 3]), oracle(model, data.x, data.edge_index)[[77, 3]])


def test_a_neighbourhood_too_large_is_split_or_refused_with_advice(compiled):
    torch.manual_seed(0)
    model, data = GAT(FEATURES, 8, 1), directed_graph(3000, 6000)
    reference, ordinary = oracle(model, data.x, data.edge_index), np.arange(1, 3000)
    options = {"compile": compiled, "batch_memory": "40KiB" if compiled else "100KiB"}
    with Served(model, data, plan="subgraph", **options) as served:
        with pytest.raises(InvalidRequestError, match=r"node 0 .*--batch-memory.*--fanout"):
            served.predict([5, 0])
        assert_exact(served.predict(ordinary), reference[ordinary])


def test_whole_that_cannot_fit_is_refused_at_the_start():
    with pytest.raises(gnnserve.ConfigError, match=r"the graph is too large.*--batch-memory"):
        Served(*ZOO["pooled"].make(), batch_memory="10KiB")


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.data(),
    st.sampled_from([GCN, GraphSAGE, GAT]),
    st.integers(1, 12),
    st.sampled_from(["layered", "subgraph"]),
)
def test_any_small_graph_is_exact(draws, kind, num_nodes, plan):
    """From one node and no edges up, with as many edges as nodes among them."""
    end = st.integers(0, num_nodes - 1)
    pairs = draws.draw(st.lists(st.tuples(end, end), max_size=24))
    torch.manual_seed(0)
    edge_index = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T
    model, data = kind(3, 4, 2), Data(x=torch.randn(num_nodes, 3), edge_index=edge_index)
    reference = oracle(model, data.x, data.edge_index)
    with Served(model, data, plan=plan, answer_cache=False) as served:
        for ids in draws.draw(st.lists(st.lists(end, max_size=6), min_size=3, max_size=3)):
            assert_exact(served.predict(ids), reference[ids])
