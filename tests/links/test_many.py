"""Several questions in one RPC."""

import asyncio

import numpy as np
import pytest

from gnnserve_client import (
    AsyncClient,
    Links,
    Nodes,
)
from tests.graphs import assert_exact
from tests.links.recommender import (
    ITEMS,
    assert_ranks,
    named,
    serve,
    without_purchases,
)
from tests.typed import BUYS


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


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"max_ids_per_call": 30}, {"max_message_size": "2KiB"}])
def test_questions_past_the_limits_are_spread_over_rpcs(shop, limit):
    asked = [Nodes(range(n), "user") for n in (200, 1, 2, 3, 4, 5)] + [Links(named([(1, 2)] * 70))]
    with serve(shop, {BUYS: "dot"}, **limit) as served:
        *users, links = served.client.predict_many(asked)
    assert [len(each) for each in users] == [200, 1, 2, 3, 4, 5]
    for each in users:
        assert_exact(each.outputs, shop[2]["user"][: len(each)])
    assert_exact(links.scores, shop[3]["dot"][1, [2] * 70])


@pytest.mark.slow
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
