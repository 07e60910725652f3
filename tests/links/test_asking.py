"""How types and ids are named in a call or a command, and what a mistake is told."""

import json

import numpy as np
import pytest
import torch

from gnnserve_client import (
    InvalidRequestError,
    Links,
    Nodes,
    UnknownNodeError,
)
from tests.graphs import assert_exact
from tests.links.recommender import (
    named,
    serve,
)
from tests.servers import cli
from tests.typed import BUYS, KNOWS


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_the_commands_take_types(shop, dot, tmp_path):
    def command(*arguments):
        finished = cli(*arguments, "--address", dot.address)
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
