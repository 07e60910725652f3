import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import SimpleConv

import gnnserve
from tests.graphs import assert_exact, oracle
from tests.servers import Served
from tests.zoo import NODES, ZOO, Stack


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["sage", "gcn", "gat", "both-directions", "shared-residual"])
def test_a_sampled_answer_is_the_same_alone_batched_compiled_and_restarted(name, device):
    case = ZOO[name]
    model, data = case.make()
    options = {
        "fanout": [3] + [2] * (case.hops - 1),
        "seed": 5,
        "answer_cache": False,
        "device": device,
    }
    ids = np.arange(40)
    with Served(model, data, compile=False, **options) as served:
        alone = np.concatenate([served.predict([node]) for node in ids])
    with Served(model, data, **options) as served:
        for batch in (ids, ids[::-2], np.arange(NODES), ids[5:9]):
            assert_exact(served.predict(batch)[batch < 40], alone[batch[batch < 40]])
        assert served.client.describe().compiled
    with Served(model, data, **options | {"seed": 6}) as served:
        assert np.abs(served.predict(ids) - alone).max() > 1e-3


def test_a_fanout_above_every_degree_is_exact(sage):
    model, data, reference = sage
    with Served(model, data, fanout="500,-1") as served:
        assert served.client.describe().fanout == (500, -1)
        assert_exact(served.predict(range(NODES)), reference)


def test_all_neighbours_at_every_hop_is_no_sampling():
    model, data = ZOO["gcn"].make()
    with Served(model, data, fanout=[-1, -1]) as served:
        assert_exact(served.predict(range(NODES)), oracle(model, data.x, data.edge_index))


def stars(num_hubs, order=None):
    """Every hub has the same ten neighbours. Summing their one-hot rows shows which were drawn."""
    x = torch.eye(10 + num_hubs)[:, :10]
    edge_index = torch.cartesian_prod(torch.arange(10), 10 + torch.arange(num_hubs)).T
    ids = np.array([f"n{row}" for row in range(len(x))])
    if order is not None:
        x, ids, edge_index = x[order], ids[order], order.argsort()[edge_index]
    return Stack(SimpleConv()), Data(x=x, edge_index=edge_index), ids


def test_neighbours_are_drawn_uniformly_without_replacement():
    model, data, ids = stars(3000)
    with Served(model, data, ids=ids, fanout=[4]) as served:
        drawn = served.predict(ids[10:])
    assert set(drawn.flat) == {0, 1}
    assert (drawn.sum(axis=1) == 4).all()
    assert np.abs(drawn.mean(axis=0) - 0.4).max() < 0.04
    assert len(np.unique(drawn, axis=0)) == 210  # every way to choose 4 of 10


def test_the_sample_follows_the_id_and_not_the_row():
    answers = []
    for order in (None, torch.randperm(60, generator=torch.Generator().manual_seed(0))):
        model, data, ids = stars(50, order)
        with Served(model, data, ids=ids, fanout=[3]) as served:
            answers.append(served.predict([f"n{row}" for row in range(10, 60)]))
    assert np.array_equal(*answers)


def test_a_fanout_needs_one_count_for_each_hop(sage):
    with pytest.raises(gnnserve.ConfigError, match=r"--fanout 15 needs one count a hop.*2 hops"):
        Served(*sage[:2], fanout=[15])
