"""Scores, rankings and several questions at once, against the model's own decoder."""

import asyncio
import copy
import json
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch_geometric.nn import GCN, VGAE, GCNConv
from torch_geometric.nn import Linear as LazyLinear

import gnnserve
from gnnserve_client import (
    AsyncClient,
    DeadlineExceededError,
    InvalidRequestError,
    Links,
    Nodes,
    UnknownNodeError,
)
from tests import typed
from tests.graphs import FEATURES, assert_exact, directed_graph
from tests.servers import GNNSERVE, PATIENCE_SECONDS, Served, ServedBundle, run, wait_until
from tests.typed import BOUGHT, BUYS, COUNTS, KNOWS

ITEMS = [f"item-{row}" for row in range(COUNTS["item"])]


class Recommender(nn.Module):
    """It has a decoder of each form, and some that cannot be served."""

    def __init__(self, metadata):
        super().__init__()
        self.encoder = typed.sage(metadata, out=4)
        self.hidden, self.out = LazyLinear(-1, 6), nn.Linear(6, 1)
        self.bias = nn.Parameter((torch.arange(COUNTS["user"]) == 200).float())

    def pairwise(self, z_src, z_dst):
        return self.out(self.hidden(torch.cat([z_src, z_dst], dim=-1)).tanh())

    def indexed(self, z_src, z_dst, index):
        return self.pairwise(z_src[index[0]], z_dst[index[1]]).squeeze()

    def stacked(self, z, index):
        return self.indexed(z, z, index)

    def by_type(self, z_dict, index):
        return self.indexed(z_dict["user"], z_dict["item"], index)

    def ratings(self, z_src, z_dst):
        return self.hidden(torch.cat([z_src, z_dst], dim=-1))

    def by_position(self, z_src, z_dst, index):
        return self.indexed(z_src, z_dst, index) + self.bias[index[0]]

    def dropping(self, z_src, z_dst):
        return self.pairwise(nn.functional.dropout(z_src), z_dst)

    def over_the_batch(self, z_src, z_dst):
        return self.pairwise(z_src, z_dst).softmax(dim=0)


@pytest.fixture(scope="module")
def shop():
    """A model, its graph, its outputs, and every (user, item) pair's score by each decoder."""
    torch.manual_seed(0)
    data = typed.shop_graph()
    model = Recommender(data.metadata()).eval()
    with torch.no_grad():
        z = model.encoder(data.x_dict, data.edge_index_dict)
        a, b = torch.broadcast_tensors(z["user"][:, None], z["item"][None])
        own = model.pairwise(a, b).squeeze(-1)
        scores = dict.fromkeys(["pairwise", "indexed", "stacked", "by_type"], own) | {
            "dot": (a * b).sum(dim=-1),
            "cosine": torch.cosine_similarity(a, b, dim=-1),
            "ratings": model.ratings(a, b),
        }
    return (
        model,
        data,
        {k: v.numpy() for k, v in z.items()},
        {k: v.numpy() for k, v in scores.items()},
    )


def serve(shop, links, **options):
    return Served(*shop[:2], method="encoder", links=links, ids={"item": ITEMS}, **options)


@pytest.fixture(scope="module")
def dot(shop):
    with serve(shop, "dot") as served:
        yield served


def named(pairs):
    return [(user, ITEMS[item]) for user, item in pairs]


def assert_ranks(top, scores, k):
    """`scores` has a row for each source, with -inf for what is left out."""
    best = -np.sort(-scores)[:, :k]
    assert top.scores.shape[0] == len(top.ids) == len(scores)
    for ids, found, row, wanted in zip(top.ids, top.scores, scores, best, strict=True):
        wanted = wanted[wanted > -np.inf]
        assert len(set(ids)) == len(ids) == len(wanted)
        assert_exact(found[: len(ids)], wanted)
        assert_exact(row[[ITEMS.index(each) for each in ids]], wanted)
        assert np.isnan(found[len(ids) :]).all()


def without_purchases(shop, decoder):
    scores = shop[3][decoder].copy()
    scores[tuple(shop[1][BUYS].edge_index)] = -np.inf
    return scores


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


def test_a_decoder_that_names_its_types_scores_no_others(shop):
    with serve(shop, "by_type") as served:
        assert list(served.client.describe().link_types) == [BUYS]


def test_pairs_of_a_type_that_the_graph_has_no_edges_of(shop):
    with serve(shop, {("user", "wants", "item"): "dot"}) as served:
        assert_ranks(served.client.top_links([0], 170), shop[3]["dot"][:1], 170)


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
        (torch.dot, "must be 'dot', 'cosine' or a path"),
    ],
)
def test_a_decoder_that_cannot_be_served_exactly_is_refused(shop, links, words):
    with pytest.raises(gnnserve.ModelError, match=words):
        serve(shop, links)


@pytest.mark.parametrize("edge_type", [BUYS, list(BUYS), "buys", ("user", "item")])
def test_an_edge_type_may_be_named_by_what_sets_it_apart(shop, dot, edge_type):
    assert_exact(dot.client.score_links(named([(1, 2)]), edge_type).scores, shop[3]["dot"][1, 2:3])


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (
            lambda c: c.score_links([(1, 2)]),
            r"edge_type is needed: use \('user', 'buys', 'item'\) or",
        ),
        (
            lambda c: c.score_links([(1, 2)], "sold"),
            r"not one that is scored: use \('user', 'buys'",
        ),
        (lambda c: c.score_links([(1, 2)], BUYS), "'item' has text ids"),
        (lambda c: c.score_links([(1, 2)], 5), "edge_type must be"),
        (lambda c: c.score_links((1, 2), KNOWS), "pairs must be a list such as"),
        (lambda c: c.score_links(["ab"], KNOWS), "pairs must be a list such as"),
        (lambda c: c.score_links([(1, 2.5)], KNOWS), "is a float"),
        (lambda c: c.score_links(torch.ones(2, 5).long(), KNOWS), "transpose an edge_index"),
        (lambda c: c.top_links([1], 0, BUYS), "k must be"),
        (lambda c: c.top_links([1], 2.0, BUYS), "k must be"),
        (lambda c: c.predict_many([[1, 2]]), "a list of Nodes and Links"),
    ],
)
def test_a_bad_question_is_told_its_cause(dot, ask, words):
    with pytest.raises(InvalidRequestError, match=words):
        ask(dot.client)


def test_a_model_without_links_says_how_to_get_them(sage_server):
    with pytest.raises(InvalidRequestError, match="pack it with links="):
        sage_server.client.score_links([(1, 2)])


@pytest.mark.parametrize("decoder", ["dot", "pairwise"])
def test_unknown_ends_are_listed_or_score_nan(shop, decoder):
    pairs = [(1, "item-2"), (-1, "item-2"), (1, "gone")]
    with serve(shop, {BUYS: decoder}) as served:
        client, scored = served.client, served.client.score_links(pairs, missing="nan")
        assert scored.found.tolist() == (~np.isnan(scored.scores)).tolist() == [True, False, False]
        for ask, unknown in [
            (lambda: client.score_links(pairs), [-1, "gone"]),
            (lambda: client.score_links(pairs * 300), [-1] * 300 + ["gone"] * 300),
            (lambda: client.top_links([1, -1], 2, candidates=["item-2", "gone"]), [-1, "gone"]),
            (lambda: client.predict_many([Nodes([-5], "user"), Links(pairs)]), [-5, -1, "gone"]),
        ]:
            with pytest.raises(UnknownNodeError) as caught:
                ask()
            assert caught.value.ids == unknown


def test_questions_of_any_length_share_one_batch_and_an_endpoint_is_computed_once(shop):
    _, _, z, scores = shop
    pairs = [(3, item) for item in range(20)]
    asked = [
        Nodes([3, 4], "user"),
        Links(named(pairs)),
        Nodes([], "shop"),
        Nodes(ITEMS[:25], "item"),
    ]
    with serve(shop, {BUYS: "dot"}, plan="subgraph", answer_cache=False) as served:
        users, links, shops, items = served.client.predict_many(asked)
        assert served.metric("gnnserve_batch_nodes_count") == 1
        assert served.metric("gnnserve_batch_nodes_sum") == 2 + 25
        assert served.client.predict_many([]) == []
    assert_exact(users.outputs, z["user"][[3, 4]])
    assert_exact(links.scores, scores["dot"][3, :20])
    assert_exact(items.outputs, z["item"][:25])
    assert len(shops) == 0
    assert len({each.request_id for each in (users, links, shops, items)}) == 1


@pytest.mark.parametrize("limit", [{"max_ids_per_call": 30}, {"max_message_size": "2KiB"}])
def test_questions_past_the_limits_are_spread_over_rpcs(shop, limit):
    asked = [Nodes(range(n), "user") for n in (200, 1, 2, 3, 4, 5)] + [Links(named([(1, 2)] * 70))]
    with serve(shop, {BUYS: "dot"}, **limit) as served:
        *users, links = served.client.predict_many(asked)
    assert [len(each) for each in users] == [200, 1, 2, 3, 4, 5]
    for each in users:
        assert_exact(each.outputs, shop[2]["user"][: len(each)])
    assert_exact(links.scores, shop[3]["dot"][1, [2] * 70])


def test_the_async_client_merges_scores_with_predictions(shop, dot):
    async def ask():
        async with AsyncClient(dot.address) as client:
            return await asyncio.gather(
                *(client.score_links(named([(user, 2)]), BUYS) for user in range(5)),
                client.predict([1], "user"),
                client.top_links([1], 2, BUYS),
                client.predict_many([Nodes([2], "shop")]),
            )

    *scored, user, top, [shops] = asyncio.run(ask())
    assert_exact(np.concatenate([each.scores for each in scored]), shop[3]["dot"][:5, 2])
    assert_exact(
        np.vstack([user.outputs, shops.outputs]), np.stack([shop[2]["user"][1], shop[2]["shop"][2]])
    )
    assert_ranks(top, without_purchases(shop, "dot")[[1]], 2)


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


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_bundle_keeps_the_weights_of_a_lazy_decoder(shop, tmp_path, from_checkpoint):
    model, data, _, scores = shop
    if from_checkpoint:
        torch.save(model.state_dict(), model := tmp_path / "weights.pt")
    options = {"build": Recommender, "method": "encoder", "links": "by_type"}
    with ServedBundle(gnnserve.pack(tmp_path / "b", model=model, data=data, **options)) as served:
        assert_exact(served.client.score_links([(1, 2)]).scores, scores["by_type"][1, 2:3])


def test_the_commands_take_types(shop, dot, tmp_path):
    def command(*arguments):
        finished = run(*GNNSERVE, *arguments, "--address", dot.address)
        return finished.stdout + finished.stderr

    answer = json.loads(command("predict", "item-3", "--node-type", "item", "--json"))
    assert_exact(np.array(answer["outputs"]), shop[2]["item"][[3]])
    assert "node_type is needed: use 'user' or" in command("predict", 3)
    assert "Wrote 8 nodes" in command(
        "predict", "--all", "--node-type=shop", "--output", tmp_path / "s.csv"
    )
    assert "1 caller" in command("bench", "--node-type=item", "--callers=1", "--seconds=0.1")
    assert f"{shop[3]['dot'][1, 2]:.3f}" in command("links", 1, "item-2", "--edge-type=buys")
    best = json.loads(command("links", 1, "--top=2", "--edge-type=user,buys,item", "--json"))
    assert best["targets"] == dot.client.top_links([1], 2, BUYS).ids[0]
