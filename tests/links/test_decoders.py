"""Each form of decoder gives the model's own scores, or is refused."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.nn import VGAE, GCNConv

import gnnserve
from gnnserve_client import (
    InvalidRequestError,
)
from tests.graphs import FEATURES, assert_exact, directed_graph
from tests.links.recommender import (
    Recommender,
    assert_ranks,
    named,
    serve,
    without_purchases,
)
from tests.servers import Served, ServedBundle
from tests.typed import BOUGHT, BUYS, COUNTS


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("decoder", "options"),
    [
        ("dot", {"plan": "subgraph", "answer_cache": False}),
        ("cosine", {"plan": "whole", "answer_cache": False}),
        ("pairwise", {"plan": "subgraph"}),
        ("indexed", {"answer_cache": False}),
        ("stacked", {"max_ids_per_call": 500}),
        ("by_type", {}),
    ],
)
def test_each_decoder_scores_and_ranks_as_it_does_offline(shop, decoder, options, device):
    pairs = np.random.default_rng(0).integers(COUNTS["item"], size=(9000, 2))
    with serve(shop, {BUYS: decoder}, device=device, **options) as served:
        users = [5, 0, 5, 229]
        assert_ranks(served.client.top_links(users, 7), without_purchases(shop, decoder)[users], 7)
        for some in (pairs[:0], pairs[:1], pairs):
            scored = served.client.score_links(named(some))
            assert_exact(scored.scores, shop[3][decoder][tuple(some.T)])
        assert scored.pairs == named(pairs)
        assert scored.timing.stage_seconds["score"] > 0
        top = served.client.top_links(range(COUNTS["user"]), 3, exclude_existing=False)
        assert_ranks(top, shop[3][decoder], 3)
        assert served.metric("gnnserve_links_total") == 4 * 7 + 9001 + 3 * COUNTS["user"]


@pytest.mark.slow
def test_a_decoder_may_give_several_numbers_but_then_cannot_rank(shop):
    with serve(shop, {BUYS: "ratings"}) as served:
        assert served.client.describe().link_types[BUYS].shape == (6,)
        for pairs in ([(1, 2)], [(1, 2), (3, 4)]):
            assert_exact(
                served.client.score_links(named(pairs)).scores,
                shop[3]["ratings"][*zip(*pairs, strict=True)],
            )
        with pytest.raises(InvalidRequestError, match="ranking needs one number"):
            served.client.top_links([1], 3)


@pytest.mark.slow
def test_a_decoder_that_names_its_types_scores_no_others(shop):
    with serve(shop, "by_type") as served:
        assert list(served.client.describe().link_types) == [BUYS]


@pytest.mark.slow
def test_a_models_own_decoder_is_not_given_reversed_pairs(shop):
    with serve(shop, "pairwise") as served:
        assert set(shop[1].edge_types) - set(served.client.describe().link_types) == {BOUGHT}


@pytest.mark.parametrize(
    ("links", "words"),
    [
        ("by_position", "depends on more than the outputs of its two ends"),
        ("over_the_batch", "depends on more than the outputs of its two ends"),
        ("dropping", "it is random"),
        ("absent", "links is 'absent', but"),
        ({BOUGHT: "by_type"}, "cannot score .*rev_buys.* in any of these forms"),
        ({"buys": "dot"}, r"must be \(source, relation, target\)"),
        (7, "must be 'dot', 'cosine', a path"),
    ],
)
def test_a_decoder_that_cannot_be_served_exactly_is_refused(shop, links, words):
    with pytest.raises(gnnserve.ModelError, match=words):
        serve(shop, links)


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu, self.logstd = GCNConv(FEATURES, 4), GCNConv(FEATURES, 4)

    def forward(self, x, edge_index):
        return self.mu(x, edge_index), self.logstd(x, edge_index)


def test_a_variational_autoencoder_is_served_by_its_encode_and_its_decoder():
    model, data = VGAE(Variational()), directed_graph()
    with Served(model, data, method="encode", links="decoder") as served:
        scores = served.client.score_links(data.edge_index.T).scores
    with torch.no_grad():
        z = copy.deepcopy(model).eval().encode(data.x, data.edge_index)
    assert_exact(scores, model.decoder(z, data.edge_index).numpy())


@pytest.mark.slow
@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_bundle_keeps_the_weights_of_a_lazy_decoder(shop, tmp_path, from_checkpoint):
    model, data, _, scores = shop
    if from_checkpoint:
        torch.save(model.state_dict(), model := tmp_path / "weights.pt")
    options = {"build": Recommender, "method": "encoder", "links": "by_type"}
    with ServedBundle(gnnserve.pack(tmp_path / "b", model=model, data=data, **options)) as served:
        assert_exact(served.client.score_links([(1, 2)]).scores, scores["by_type"][1, 2:3])
