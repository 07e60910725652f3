"""`top_links`: brute force is the oracle, and other calls pass it."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.nn import GCN

from gnnserve_client import (
    DeadlineExceededError,
)
from tests.graphs import FEATURES, directed_graph
from tests.links.recommender import (
    ITEMS,
    assert_ranks,
    serve,
    without_purchases,
)
from tests.servers import Served
from tests.typed import BUYS, COUNTS, KNOWS
from tests.waiting import PATIENCE_SECONDS, wait_until


@given(
    st.lists(st.integers(0, COUNTS["user"] - 1), max_size=6),
    st.sampled_from([1, 3, 40, 10**6]),
    st.none() | st.lists(st.integers(0, 20), max_size=12),
    st.booleans(),
)
def test_top_links_equals_brute_force_in_tiles_of_any_size(
    shop, dot, users, k, candidates, exclude
):
    scores = without_purchases(shop, "dot") if exclude else shop[3]["dot"].copy()
    if candidates is not None:
        scores[:, np.setdiff1d(range(len(ITEMS)), candidates)] = -np.inf
        candidates = [ITEMS[row] for row in candidates]
    with pytest.MonkeyPatch.context() as patch:
        for name, size in (("TILE_PAIRS", 14), ("TILE_SOURCES", 2), ("SPAN_ROWS", 50)):
            patch.setattr(f"gnnserve.engine.ranking._{name}", size)
        assert_ranks(dot.client.top_links(users, k, BUYS, candidates, exclude), scores[users], k)


def test_a_source_is_its_own_candidate_unless_told_not_to_be(dot):
    ranked = [dot.client.top_links([9], 999, KNOWS, exclude_self=it).ids[0] for it in (False, True)]
    assert set(ranked[0]) - set(ranked[1]) == {9}


@pytest.mark.slow
def test_pairs_of_a_type_that_the_graph_has_no_edges_of(shop):
    with serve(shop, {("user", "wants", "item"): "dot"}) as served:
        assert_ranks(served.client.top_links([0], 170), shop[3]["dot"][:1], 170)


class Turnstile:
    """Lets a decoder make one call for each permit."""

    def __init__(self):
        self.permits, self.calls = None, 0

    def __deepcopy__(self, memo):
        return self


class Slow(GCN):
    def decode(self, z_src, z_dst):
        if self.turnstile.permits:
            self.turnstile.calls += 1
            assert self.turnstile.permits.acquire(timeout=PATIENCE_SECONDS)
        return (z_src * z_dst).sum(dim=-1)


@pytest.mark.slow
def test_small_calls_pass_between_the_tiles_of_a_ranking_which_ends_with_its_caller(pool):
    model = Slow(FEATURES, 4, 2)
    model.turnstile = turnstile = Turnstile()
    with Served(model, directed_graph(), links="decode", answer_cache=False) as served:
        turnstile.permits = threading.Semaphore(0)
        served.callback(turnstile.permits.release, 100)
        ranking = pool.submit(served.client.top_links, range(400), 1, timeout=5)  # of 26 tiles
        wait_until(lambda: turnstile.calls == 1)
        small = pool.submit(served.predict, [1])
        wait_until(lambda: served.metric("gnnserve_queue_nodes") == 1)
        turnstile.permits.release()
        assert len(small.result()) == 1
        assert not ranking.done()
        with pytest.raises(DeadlineExceededError):
            ranking.result()
        calls = "gnnserve_request_duration_seconds_count"
        wait_until(lambda: served.metric(calls, method="TopLinks"))
        turnstile.permits.release(100)
        served.predict([2])
        assert turnstile.calls == 2


class LabelsAndEmbedding(GCN):
    def forward(self, x, edge_index):
        z = super().forward(x, edge_index)
        return z[:, :3].relu(), z


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.slow_after_first
def test_one_source_is_ranked_by_several_threads_on_a_named_output(dtype, monkeypatch):
    monkeypatch.setattr("gnnserve.model.dot_products._CHUNK_BYTES", 200)
    data = directed_graph(301)
    data.x = data.x.to(dtype)
    model = LabelsAndEmbedding(FEATURES, 8, 2).to(dtype).eval()
    with torch.no_grad():
        _, z = model(data.x, data.edge_index)
    options = {"outputs": {"labels": 0, "embedding": 1}, "link_output": "embedding", "threads": 3}
    with Served(model, data, links="dot", **options) as served:
        ranked = served.client.top_links([7], 301, exclude_existing=False)
    assert sorted(ranked.ids[0]) == list(range(301))
    np.testing.assert_allclose(ranked.scores[0], (z @ z[7])[ranked.ids[0]], atol=1e-5)
    assert list(ranked.scores[0]) == sorted(ranked.scores[0], reverse=True)
