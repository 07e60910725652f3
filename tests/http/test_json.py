"""Every call over HTTP and JSON gives what the SDK gives."""

import json

import numpy as np
import pytest
import torch

from gnnserve.frontend.http.openapi import path_of
from gnnserve.frontend.rpcs import RPCS
from gnnserve_client import Change
from gnnserve_client.wire import pb
from tests.graphs import FEATURES, assert_exact
from tests.http.calling import call, send
from tests.live.mirror import KINDS, STREAM_KINDS, Mirror, accepted_by
from tests.servers import Served, ServedBundle
from tests.streams.summing import Summing, payments
from tests.streams.timed import DecayingShop, timed_shop
from tests.typed import COUNTS
from tests.waiting import run


def test_there_is_no_http_port_unless_it_is_asked_for(sage_server):
    assert sage_server.http_address is None


def test_curl_gets_right_answers(web, sage, program):
    curl = program("curl"), "-sS", "--noproxy", "*", f"http://{web.http_address}/v1/predict"
    answer = json.loads(run(*curl, "--json", '{"ids": [7, 3]}').stdout)
    assert_exact(np.array(answer["outputs"]), sage[2][[7, 3]])
    assert (answer["ids"], answer["graph_version"]) == ([7, 3], 0)
    assert answer["labels"] == ["abc"[column] for column in sage[2][[7, 3]].argmax(1)]
    assert "Content-Type: application/json" in run(*curl, "--data", '{"ids": [7]}').stdout


def test_every_rpc_has_a_path(web):
    methods = [method.name for method in pb.DESCRIPTOR.services_by_name["InferenceService"].methods]
    assert set(methods) == set(RPCS)
    assert list(send(web, "/openapi.json").body["paths"]) == list(map(path_of, methods))


def test_reads_equal_those_of_the_sdk(web, sage):
    client, z = web.client, sage[2]
    scores = call(web, "score_links", sources=[1, 2], targets=[3, 4])["scores"]
    assert_exact(np.array(scores), (z[[1, 2]] * z[[3, 4]]).sum(1))
    top = call(web, "top_links", sources=[1, 2], k=3)
    assert top["ids"] == client.top_links([1, 2], 3).ids
    assert_exact(np.array(top["scores"]), client.top_links([1, 2], 3).scores)
    page = call(web, "predict_all")
    assert_exact(np.array(page["nodes"]["outputs"]), z[page["ids"]])

    found, missing = call(web, "predict_many", queries=[{"nodes": {"ids": [n]}} for n in (1, -1)])[
        "outcomes"
    ]
    assert_exact(np.array(found["nodes"]["outputs"]), z[[1]])
    assert missing["failure"]["reason"] == "UNKNOWN_NODE"

    x = call(web, "get_nodes", ids=[5])["attributes"]["x"]
    assert np.array_equal(np.array(x, np.float32), sage[1].x[[5]])
    edges = call(web, "get_edges", id=1, direction="out", limit=5)["edges"]
    assert [edge["target"] for edge in edges] == [
        edge.target for edge in client.get_edges(1, direction="out", limit=5)
    ]
    explained, expected = call(web, "explain", id=7, top=2), client.explain(7, top=2)
    assert [(edge["source"], edge["without"]) for edge in explained["edges"]] == [
        (edge.source, edge.without) for edge in expected.edges
    ]
    assert explained["features"][0]["id"] == expected.features[0].id
    [nodes] = send(web, "/v1/describe").body["node_types"]
    assert (nodes["id_kind"], nodes["num_nodes"]) == ("integer", 400)


def test_writes_and_streams(sage_bundle, tmp_path):
    new = {"add_nodes": {"ids": [500], "attributes": {"x": [[1] * FEATURES]}}}
    with ServedBundle(sage_bundle, state_dir=tmp_path, http_port=0) as served:
        assumed = call(served, "predict", ids=[500], assuming={"steps": [new]})
        opened = call(served, "watch", above="-Infinity")
        for repeated in (False, True):
            written = call(served, "update", change={"steps": [new]}, source="s", offset=2**60)
            assert (written["graph_version"], written["repeated"]) == (1, repeated)
        assert send(served, "/v1/offsets").body == {"offsets": {"s": str(2**60)}}
        crossed = call(served, "watch", above="-Infinity", token=opened["token"])
        assert crossed["ids"] == [500]
        assert_exact(np.array(crossed["nodes"]["outputs"]), np.array(assumed["outputs"]))
        removal = {"update": {"change": {"steps": [{"remove_nodes": {"ids": [1]}}]}}}
        outcomes = call(served, "update_many", calls=[removal] * 2)["outcomes"]
        assert list(map(list, outcomes)) == [["update"], ["failure"]]
        snapshot = call(served, "snapshot")["path"]
        assert snapshot in call(served, "erase", ids=[500])["paths"]
        assert call(served, "reload")["graph_version"] == 3


def test_the_log_can_be_passed_on_as_json(tmp_path):
    model, data, rng = DecayingShop(), timed_shop(COUNTS), np.random.default_rng(0)
    mirror, options = Mirror(data), {"keep": ["edge_time"], "http_port": 0}
    with (
        Served(model, data, state_dir=tmp_path / "a", **options) as primary,
        Served(model, data, state_dir=tmp_path / "b", **options) as standby,
    ):
        call(primary, "changes")
        for _ in range(3):
            kinds = rng.permutation(KINDS + STREAM_KINDS)
            primary.client.update(mirror.random_change(rng, kinds, accepted_by(primary.client)))
        primary.client.update(Change().add_nodes([-5], np.ones((1, 5)), node_type="user"))
        primary.client.erase([-5, 3], "user")
        for change in call(primary, "changes")["changes"]:
            call(standby, "update", change=change)
        ids = primary.client.ids("user")
        assert standby.client.ids("user") == ids
        assert_exact(*(each.predict(ids, node_type="user") for each in (standby, primary)))


def test_large_integers_and_nan_survive_the_trip(tmp_path):
    big, data = 2**63 - 1, payments()
    data.x[0, 0] = torch.inf
    ids = [big, -big, 2**53 + 1, 4, 5]
    options = {"keep": "time", "edge_keys": [big, 1, 2, 3], "allow_nan": True, "http_port": 0}
    with Served(Summing(), data, ids=ids, state_dir=tmp_path, **options) as served:
        edge = {"sources": [str(big)], "targets": [4], "keys": [str(big - 1)]}
        steps = [
            {"set_features": {"ids": [2**53 + 1], "attributes": {"x": [["NaN", 0]]}}},
            {"add_edges": edge | {"attributes": {"amount": 2, "time": [str(big)]}}},
        ]
        call(served, "update", change={"steps": steps})
        answer = call(served, "predict", ids=[big, str(2**53 + 1), 4, "6"], allow_missing=True)
        [added] = call(served, "get_edges", id="4")["edges"]
    assert answer["ids"] == [str(big), str(2**53 + 1), 4, 6]
    assert answer["outputs"] == [["Infinity", 0], ["NaN", 8], [0, 2], ["NaN", "NaN"]]
    assert (answer["labels"], answer["missing_positions"]) == ([None, None, 1, None], [3])
    assert (added["source"], added["key"]) == (str(big), str(big - 1))
    assert added["attributes"] == {"amount": 2, "time": str(big)}


def test_a_whole_float_does_not_round_the_integers_beside_it():
    times = [str(2**53 + 1), 1.0]
    edges = {"sources": [0, 1], "targets": [4, 4], "attributes": {"amount": 1, "time": times}}
    with Served(Summing(), payments(), keep="time", http_port=0) as served:
        listed = call(served, "get_edges", id=4, **stepping(add_edges=edges))["edges"]
    assert [edge["attributes"]["time"] for edge in listed] == times


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("describe?min_version=9", None, "no query string"),
        ("explain", {"id": 0, "edge_type": "to"}, "needs the link's target"),
        ("explain", {"id": 0, "target": 1, "node_type": "user"}, "the link's source type"),
    ],
)
def test_no_option_is_silently_ignored(web, path, body, message):
    status, failure, _ = send(web, f"/v1/{path}", body)
    assert status == 400 and message in failure["error"]


def test_text_ids_that_look_like_numbers_stay_text():
    with Served(Summing(), payments(), ids=["7", "007", "NaN", "é", "1"], http_port=0) as served:
        answer = call(served, "predict", ids=["007", "7"])
        assert (answer["ids"], answer["outputs"]) == (["007", "7"], [[0, 7], [0, 0]])
        assert "has text ids" in send(served, "/v1/predict", {"ids": [7]}).body["error"]


def stepping(**step):
    return {"assuming": {"steps": [step]}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{", "is not JSON"),
        (b"\xff", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        ([7], "must be a JSON object"),
        ({"id": [7]}, "no field 'id': is it ids?"),
        ({"ids": 7}, "ids is 7, but must be a list"),
        ({"ids": [1.5]}, "must be all whole numbers"),
        ({"ids": [True]}, "must be a list of integers or texts"),
        ({"ids": ["1", "a"]}, "must be all whole numbers."),
        ({"ids": [2.0**53]}, "beyond 2^53 as text"),
        ({"ids": [2**63]}, "does not fit in 64 signed bits"),
        ({"ids": ["\ud800"]}, "not valid Unicode"),
        ({"min_version": -1}, "must be 0 or more"),
        ({"allow_missing": "yes"}, "true or false"),
        (stepping(add_nodes={}, remove_nodes={}), "cannot go with"),
        (stepping(add_edges={"edge_type": ["a"]}), "steps[0].add_edges.edge_type is ['a']"),
        (stepping(set_features={"attributes": {"x": [[1], [1, 2]]}}), "equally long"),
        (stepping(set_features={"attributes": {"x": [None]}}), 'a number, or "NaN"'),
        (stepping(set_features={"attributes": {"x": [10**400]}}), "fit in 64 bits"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_faulty_request_is_told_why(web, body, message):
    status, failure, _ = send(web, "/v1/predict", body)
    assert (status, failure["reason"]) == (400, "INVALID_REQUEST")
    assert message in failure["error"]


def test_a_failure_has_its_reason_its_id_and_its_metric(web):
    counted = {"method": "Predict", "code": "NOT_FOUND"}
    before = web.metric("gnnserve_request_duration_seconds_count", **counted)
    status, failure, _ = send(web, "/v1/predict", {"ids": [1, 900]}, {"X-Request-Id": "mine"})
    assert (status, failure["reason"], failure["request_id"]) == (404, "UNKNOWN_NODE", "mine")
    assert failure["details"]["gnnserve-unknown-positions"] == "1"
    assert web.metric("gnnserve_request_duration_seconds_count", **counted) == before + 1
    assert send(web, "/v1/update", {}).body["reason"] == "READ_ONLY"
    assert send(web, "/v1/predict", {"min_version": 9}).status == 409
    assert [send(web, path).status for path in ("/v1/predict", "/v1/nothing")] == [405, 404]
