"""A damaged request gets the right answer to what it now asks, or a refusal that says why."""

from collections import Counter

import grpc
import numpy as np
import pytest
import torch

from gnnserve.frontend import kserve
from gnnserve.frontend.kserve import open_inference_pb2 as oip
from gnnserve_client.wire import SERVICE, pb
from tests import typed
from tests.fuzzing import naive
from tests.fuzzing.mutating import mutate_bytes, mutate_message, seeded
from tests.graphs import assert_exact
from tests.links.recommender import ITEMS
from tests.live.mirror import Mirror
from tests.servers import Served
from tests.typed import BUYS

REFUSALS = {"INVALID_REQUEST", "OVER_LIMIT", "UNKNOWN_NODE", "UNKNOWN_MODEL", "BEHIND", "EXPIRED"}

USERS = {"raw_integers": np.array([3, 0, 7]).tobytes()}
BOUGHT = {"edge_type": {"relation": "buys"}, "sources": USERS, "targets": {"texts": ITEMS[:3]}}
KNOWN = {
    "edge_type": {"relation": "knows"},
    "sources": {"integers": [5]},
    "targets": {"integers": [7]},
}
RAW = {"dtype": "DATA_TYPE_FLOAT32", "shape": [3, 5], "raw": np.ones(15, np.float32).tobytes()}
NEW = {"ids": {"texts": ["new"]}, "attributes": {"x": {"shape": [1, 7], "values": [0.5] * 7}}}
CHANGE = {
    "steps": [
        {"add_nodes": {"node_type": "item", **NEW}},
        {"set_features": {"node_type": "user", "ids": USERS, "attributes": {"x": RAW}}},
        {"add_edges": BOUGHT | {"undirected": True}},
        {"add_edges": KNOWN},
        {"remove_edges": KNOWN},
        {"remove_nodes": {"node_type": "item", "ids": {"texts": ["new"]}}},
    ]
}
NODES = {"node_type": "user", "ids": USERS}


class Shop:
    """A server, and a check of each kind of answer. Each takes the request and its response."""

    def __init__(self, model, mirror, served):
        self.model, self.mirror, self.served = model, mirror, served

    def outputs(self, assuming=None):
        """By node type and id."""
        naive.apply(mirror := self.mirror.copy(), assuming or pb.Change())
        with torch.no_grad():
            data = mirror.data()
            z = self.model(data.x_dict, data.edge_index_dict)
        return {k: dict(zip(mirror.nodes[k], v.numpy(), strict=True)) for k, v in z.items()}

    def rows(self, z, ids, allow_missing=False):
        assert allow_missing or set(ids) <= set(z)
        return np.array([z.get(id, [np.nan] * 4) for id in ids]).reshape(-1, 4)

    def predict(self, request, response, assuming=None):
        z = self.outputs(assuming or request.assuming)[request.node_type]
        wanted = self.rows(z, naive.ids_of(request.ids), request.allow_missing)
        assert_same(naive.array_of(response.outputs), wanted)

    def score_links(self, request, response, assuming=None):
        z = self.outputs(assuming or request.assuming)
        source, _, target = naive.edge_type_of(request.edge_type, [BUYS])
        a, b = (
            self.rows(z[name], naive.ids_of(ids), request.allow_missing)
            for name, ids in ((source, request.sources), (target, request.targets))
        )
        assert_same(naive.array_of(response.scores), (a * b).sum(axis=1))

    def top_links(self, request, response):
        z, ids = self.outputs(request.assuming), iter(naive.ids_of(response.ids))
        rows = naive.ids_of(request.sources), response.counts, naive.array_of(response.scores)
        for source, count, scores in zip(*rows, strict=True):
            assert count <= request.k
            wanted = self.rows(z["item"], [next(ids) for _ in range(count)]) @ z["user"][source]
            assert_same(scores[:count], np.sort(wanted)[::-1])

    def predict_many(self, request, response):
        for query, outcome in zip(request.queries, response.outcomes, strict=True):
            if (kind := outcome.WhichOneof("kind")) == "failure":
                assert outcome.failure.reason in REFUSALS
            else:
                check = self.predict if kind == "nodes" else self.score_links
                check(getattr(query, kind), getattr(outcome, kind), request.assuming)

    def predict_all(self, request, response):
        if not request.ids_only:
            asked = pb.PredictRequest(node_type=request.node_type, ids=response.ids)
            self.predict(asked, response.nodes)

    def model_infer(self, request, response):
        raw = b"".join(request.raw_input_contents)
        ids = (
            naive.ids_of(pb.NodeIds(raw_integers=raw)) or request.inputs[0].contents.int64_contents
        )
        z = self.outputs()[request.parameters["node_type"].string_param]
        found = np.frombuffer(b"".join(response.raw_output_contents), np.float32)
        found = np.reshape(response.outputs[0].contents.fp32_contents or found, (-1, 4))
        assert_same(found, self.rows(z, ids, request.parameters["allow_missing"].bool_param))

    def update(self, request, response):
        if response.graph_version > self.mirror.version:  # or its request id had been used
            naive.apply(self.mirror, request.change)
            self.mirror.version = response.graph_version
        for name, z in self.outputs().items():
            assert_same(self.served.predict(list(z), node_type=name), self.rows(z, z))


def assert_same(found, wanted):
    """But for where float32 has overflowed, which it may do at another step."""
    assert found.shape == wanted.shape
    if np.nanmax(np.abs(wanted), initial=0) < 1e15:
        assert_exact(np.nan_to_num(found, nan=-9), np.nan_to_num(wanted, nan=-9))


@pytest.fixture
def shop(tmp_path):
    torch.manual_seed(0)
    data = typed.shop_graph()
    model, mirror = typed.sage(data.metadata(), out=4).eval(), Mirror(data, {"item": ITEMS})
    model(data.x_dict, data.edge_index_dict)
    mirror.version = 0
    options = {"ids": {"item": ITEMS}, "links": {BUYS: "dot"}, "state_dir": tmp_path}
    with Served(model, data, **options) as served:
        yield Shop(model, mirror, served)


INFER = oip.ModelInferRequest(
    model_name="default",
    parameters={"node_type": {"string_param": "user"}},
    inputs=[{"name": "ids", "datatype": "INT64", "shape": [3]}],
    raw_input_contents=[USERS["raw_integers"]],
)
PAGE = "0.150.150.39162730686133643"  # the token of a page that ends with the 150th item
CASES = {
    "nodes": (Shop.predict, pb.PredictRequest(**NODES)),
    "what-if": (Shop.predict, pb.PredictRequest(**NODES, assuming=CHANGE)),
    "links": (Shop.score_links, pb.ScoreLinksRequest(**BOUGHT, raw_outputs=True)),
    "top": (Shop.top_links, pb.TopLinksRequest(sources=USERS, k=3, candidates=BOUGHT["targets"])),
    "many": (
        Shop.predict_many,
        pb.PredictManyRequest(queries=[{"nodes": NODES}, {"links": BOUGHT}]),
    ),
    "page": (Shop.predict_all, pb.PredictAllRequest(node_type="item", page_token=PAGE)),
    "kserve": (Shop.model_infer, INFER),
    "update": (Shop.update, pb.UpdateRequest(change=CHANGE)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("check", "sound"), CASES.values(), ids=CASES)
def test_every_outcome_is_right_or_a_refusal(shop, check, sound):
    method, outcomes = type(sound).__name__.removesuffix("Request"), Counter()
    service, messages = (kserve.SERVICE, oip) if sound is INFER else (SERVICE, pb)
    with grpc.insecure_channel(shop.served.address) as channel:
        call = channel.unary_unary(f"/{service}/{method}")
        for seed, rng in seeded(300):
            request = type(sound).FromString(sound.SerializeToString())
            for _ in range(seed % 3):
                mutate_message(request, rng)
            payload = request.SerializeToString(deterministic=True)
            payload = payload if seed % 3 else mutate_bytes(payload, rng)
            try:
                response = getattr(messages, f"{method}Response").FromString(call(payload, 60))
            except grpc.RpcError as error:
                reason = dict(error.trailing_metadata()).get("gnnserve-reason")
                assert reason in REFUSALS, (seed, error)
                assert 10 < len(error.details()) < 3000
                outcomes["refused"] += 1
            else:
                check(shop, type(sound).FromString(payload), response)
                outcomes["answered"] += 1
    assert min(outcomes["answered"], outcomes["refused"]) >= 10
