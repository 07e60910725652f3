"""The cached loader saves the costliest work, within its size, and never outlives a change."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from gnnserve_client import Change
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.live.mirror import assert_follows_changes
from tests.servers import Served
from tests.zoo import ZOO

COMPUTE_ALL = {"plan": "subgraph", "answer_cache": False}
X = np.ones((1, FEATURES), np.float32)


def hits_in(served, ids, **options):
    before = served.lookups("subgraph", "hit")
    served.predict(ids, **options)
    return served.lookups("subgraph", "hit") - before


def test_only_the_entries_that_a_change_affects_are_dropped(tmp_path):
    """On a path, an answer needs the entries of its own node and of the one before."""
    path = torch.stack([torch.arange(59), torch.arange(1, 60)])
    data = Data(x=torch.randn(60, FEATURES), edge_index=path)
    with Served(GraphSAGE(FEATURES, 4, 2), data, state_dir=tmp_path, **COMPUTE_ALL) as served:
        assert [hits_in(served, [12, 31]), hits_in(served, [12, 32])] == [0, 3]
        assert hits_in(served, [12, 31], assuming=Change().add_edges([10], [30])) == 3
        assert hits_in(served, [12, 31]) == 4
        served.client.update(Change().add_edges([10], [30]))
        assert hits_in(served, [12, 31]) == 3
        served.client.update(Change().set_features([11], X))
        assert hits_in(served, [12, 31]) == 2


def test_a_small_cache_stays_within_its_size_and_keeps_the_hub():
    data = directed_graph(2000, 4000)
    from_hub = torch.stack([torch.zeros(2000, dtype=torch.long), torch.arange(2000)])
    data.edge_index = torch.cat([data.edge_index, from_hub], dim=1)
    model = GraphSAGE(FEATURES, 8, 2)
    reference = oracle(model, data.x, data.edge_index)
    with Served(model, data, cache_size="1KiB", **COMPUTE_ALL) as served:
        for ids in np.arange(2, 402).reshape(-1, 4):
            assert_exact(served.predict(ids), reference[ids])
        assert 0 < served.metric("gnnserve_cache_bytes", cache="subgraph") <= 1024
        assert hits_in(served, [1999]) == 1  # Its only neighbour is the hub.


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["gcn", "gat", "sage-batchnorm-jk"])
def test_a_crowded_cache_is_exact_through_changes_and_compactions(name, device, tmp_path):
    model, data = ZOO[name].make()

    def outputs_on(mirror):
        graph = mirror.data()
        return {"node": oracle(model, graph.x, graph.edge_index)}

    options = {"cache_size": "8KiB", "compact_after": 2, "state_dir": tmp_path, "device": device}
    with Served(model, data, **options, **COMPUTE_ALL) as served:
        assert_follows_changes(served, data, outputs_on)
        assert served.lookups("subgraph", "hit") > 0


@pytest.mark.parametrize("off", [{"cached_loader": False}, {"cache_size": 0}])
def test_the_cache_can_be_turned_off(sage, off):
    with Served(*sage[:2], **COMPUTE_ALL, **off) as served:
        assert [hits_in(served, [1, 2]) for _ in range(3)] == [0, 0, 0]
        assert served.metric("gnnserve_cache_bytes", cache="subgraph") == 0
