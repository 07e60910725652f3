"""Graphs with types, on every plan."""

import copy
import logging

import numpy as np
import pytest
import torch

import gnnserve
from gnnserve_client import InvalidRequestError, Nodes, UnknownNodeError
from tests.graphs import assert_exact
from tests.live.mirror import assert_follows_changes
from tests.servers import Served
from tests.typed import BUYS, COUNTS, SELLS, TYPED, shop_graph

NOT_COMPILED = {"to-hetero-matrices", "hgt", "hgt-one-type", "han"}


def assert_serves(served, reference):
    """Alone, where a subgraph lacks most relations, then together, then every node."""
    described = served.client.describe().node_types
    assert [name for name in described if described[name].output] == sorted(
        reference, key=list(described).index
    )
    for name, outputs in reference.items():
        for rows in ([0], [len(outputs) - 1], [5, 3, 5]):
            assert_exact(served.predict(rows, node_type=name), outputs[rows])
    for rows in ([1, 2, 6], slice(None)):
        asked = [Nodes(np.arange(len(z))[rows], name) for name, z in reference.items()]
        for answer, outputs in zip(
            served.client.predict_many(asked), reference.values(), strict=True
        ):
            assert_exact(answer.outputs, outputs[rows])


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPED)
def test_each_family_is_exact_on_the_plan_that_it_should_get(name, device, capfd):
    case = TYPED[name]
    model, data, reference = case.make()
    with Served(model, data, device=device, answer_cache=False, batch_memory="4MiB") as served:
        description = served.client.describe()
        assert description.plan == case.plan, description.plan_reason
        assert description.compiled == (name not in NOT_COMPILED)
        assert_serves(served, reference)
    assert "Traceback" not in capfd.readouterr().err
    if case.plan == "whole":
        assert "(HANConv) mixes rows" in description.plan_reason
        return
    with Served(model, data, device=device, plan="subgraph", answer_cache=False) as served:
        for _ in range(2):
            assert_serves(served, reference)
        assert (served.lookups("subgraph", "hit") > 0) == description.compiled


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", [name for name in TYPED if name != "tables-of-equal-types"])
@pytest.mark.parametrize(
    ("device", "compiled"),
    [("cpu", True), ("cpu", False), pytest.param("cuda", True, marks=pytest.mark.gpu)],
)
def test_each_family_stays_exact_as_its_graph_changes(name, device, compiled, tmp_path):
    case = TYPED[name]
    model, data, _ = case.make()

    def outputs_on(mirror):
        other = copy.deepcopy(model).eval()
        if name == "tables":
            other.people.weight.data = other.people.weight.data[mirror.packed_rows("user")]
        return case.outputs(other, mirror.data())

    with Served(model, data, device=device, compile=compiled, state_dir=tmp_path) as served:
        assert_follows_changes(served, data, outputs_on)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hetero-conv", "hgt"])
def test_a_relation_with_no_edges_is_passed_empty_and_not_left_out(name):
    """Its layer still adds a bias and a root term, and counts in the mean."""
    data = shop_graph()
    data[SELLS].edge_index = torch.empty(2, 0, dtype=torch.int64)
    model, data, reference = TYPED[name].make(data)
    with Served(model, data, plan="subgraph") as served:
        assert_serves(served, reference)


@pytest.mark.slow
def test_a_restart_reuses_every_types_state(tmp_path, caplog):
    caplog.set_level(logging.INFO, "gnnserve")
    model, data, reference = TYPED["to-hetero"].make()
    for computes in (True, False):
        with Served(model, data, state_dir=tmp_path, memory=1) as served:
            assert ("Computing every layer" in caplog.text) == computes
            caplog.clear()
            assert_serves(served, reference)
            assert served.lookups("answer", "miss") == 0


@pytest.mark.slow
def test_sampled_answers_do_not_depend_on_the_types_asked_with_them():
    model, data, reference = TYPED["to-hetero"].make()
    asked = {"user": [0, 4, 9], "item": [0, 4]}
    with Served(model, data, fanout="2,2", answer_cache=False) as served:
        alone = {t: np.vstack([served.predict([n], node_type=t) for n in asked[t]]) for t in asked}
        for _ in range(3):  # the last comes from the cached loader
            together = served.client.predict_many(Nodes(ids, name) for name, ids in asked.items())
            for answer, name in zip(together, asked, strict=True):
                assert_exact(answer.outputs, alone[name])
    assert np.abs(alone["item"][0] - reference["item"][0]).max() > 1e-3
    with Served(model, data, fanout="500,500") as served:
        assert_serves(served, reference)


@pytest.mark.slow
def test_each_type_has_its_own_ids_and_labels():
    model, data, reference = TYPED["to-hetero"].make()
    ids = {
        "user": np.arange(COUNTS["user"]) + 1000,
        "item": [f"i{n}" for n in range(COUNTS["item"])],
    }
    options = {"ids": ids, "classes": {"item": list("abc")}, "activation": {"user": "sigmoid"}}
    with Served(model, data, expect=reference, **options) as served:
        client = served.client
        assert client.predict(["i7"], "item").labels == ["abc"[reference["item"][7].argmax()]]
        assert client.predict([1007], "user").labels == [
            np.flatnonzero(reference["user"][7] > 0).tolist()
        ]
        assert_exact(served.predict([7], node_type="shop"), reference["shop"][[7]])
        assert client.ids("item") == ids["item"]
        assert client.describe().edge_types[BUYS].num_edges == data[BUYS].num_edges
        with pytest.raises(UnknownNodeError):
            client.predict([7], "user")
        for node_type, words in [
            (None, "node_type is needed: use 'user' or 'item' or 'shop'"),
            ("users", "does not have: use 'user' or 'item' or 'shop'"),
            ("item", "'item' has text ids"),
        ]:
            with pytest.raises(InvalidRequestError, match=words):
                client.predict([7], node_type)


def test_the_only_type_with_outputs_need_not_be_named():
    model, data, reference = TYPED["to-hetero"].make()
    with Served(model, data, output="item") as served:
        assert_exact(served.predict([3]), reference["item"][[3]])
        with pytest.raises(InvalidRequestError, match="no output for node_type 'user': use 'item'"):
            served.predict([3], node_type="user")


def test_an_output_is_not_served_as_another_type_of_the_same_size():
    model, data, _ = TYPED["hgt-one-type"].make(shop_graph(counts=COUNTS | {"user": 170}))
    with pytest.raises(gnnserve.ModelError, match="for 'item' has a row for each 'user' node"):
        Served(model, data, output="item")


def test_a_forward_that_scores_pairs_is_told_about_method_and_links():
    data = shop_graph()
    data[BUYS].edge_label_index = data[BUYS].edge_index[:, :5]
    with pytest.raises(gnnserve.DataError, match="its decoder as links="):
        Served(torch.nn.Identity(), data, method=lambda _, batch: batch[BUYS].edge_label_index)


def no_count(data):
    del data["shop"].x
    data["shop"].note = "none"


def stray_edge(data):
    data[SELLS].edge_index[0, 4] = 8


def short_features(data):
    data["item"].num_nodes = 171


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
@pytest.mark.parametrize(
    ("spoil", "options", "words"),
    [
        (no_count, {}, r"data\['shop'\] must have .* set its num_nodes"),
        (stray_edge, {}, r"edge 4 of data\['shop', 'sells', 'item'\].* from 0 to 7 and 169"),
        (short_features, {}, r"data\['item'\].x needs a row for each of 171 nodes"),
        (None, {"ids": [1, 2]}, "ids must be a dict by node type"),
        (None, {"ids": {"users": [1]}}, "ids has 'users', but the node types are"),
        (None, {"ids": {"shop": [1]}}, "for 'shop', there are 1 ids for 8 nodes"),
        (None, {"classes": {"items": list("abc")}}, r"classes has \['items'\]"),
        (None, {"expect": {"shop": torch.zeros(8, 3)}}, "differ from expect .* most at shop"),
    ],
)
def test_a_fault_is_named_with_its_type(spoil, options, words):
    model, data, _ = TYPED["to-hetero"].make()
    if spoil:
        spoil(data)
    with pytest.raises((gnnserve.DataError, gnnserve.ModelError), match=words):
        Served(model, data, **options)
