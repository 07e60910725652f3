"""What a change means, and what is refused."""

import asyncio
from contextlib import nullcontext

import grpc
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GCN, SignedGCN
from torch_geometric.transforms import NormalizeFeatures

import gnnserve
from gnnserve_client import (
    AsyncClient,
    Change,
    InvalidRequestError,
    UnavailableError,
    UnknownNodeError,
)
from gnnserve_client.wire import SERVICE, pb
from tests import typed
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle, with_edge_data
from tests.servers import Served, ServedBundle
from tests.zoo import NODES, ZOO

X = np.ones((1, FEATURES), np.float32)
ARGS = {"in_channels": FEATURES, "hidden_channels": 4, "num_layers": 2}


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    data = with_edge_data(directed_graph(), "edge_weight")
    with Served(GCN(**ARGS), data, state_dir=tmp_path_factory.mktemp("state")) as served:
        yield served


def valid():
    return Change().add_nodes([500], X).add_edges([500], [3], edge_weight=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (valid().add_nodes([501], np.ones((1, 5))), r"x has shape \[1, 5\], and needs \[1, 6\]"),
        (valid().add_nodes([501, 502], X), r"x has shape \[1, 6\], and needs \[2, 6\]"),
        (valid().add_nodes([501]), "lacks x"),
        (valid().add_nodes([501], X, y=[1]), "attribute 'y', and the model reads only 'x'"),
        (valid().add_nodes([7, 500], X.repeat(2, 0)), "2 ids are in the graph already: 7, 500"),
        (valid().add_nodes([501, 501], X.repeat(2, 0)), "given more than once: 501"),
        (valid().add_nodes(["a"], X), "has integer ids"),
        (valid().add_nodes([501], X, node_type="user"), "node_type is 'user'"),
        (valid().set_features([3, 4], [[0] * 6, [np.nan] * 6]), "x has nan for 4, which is not"),
        (valid().set_features([3], X.astype(float) * 1e300), "no value of float32"),
        (valid().set_features([3, 3], X.repeat(2, 0)), "given more than once: 3"),
        (valid().set_features([3]), "no attribute to set"),
        (valid().add_edges([1], [2]), "lacks edge_weight"),
        (valid().add_edges([1], [2], edge_weight=np.inf), "edge_weight has inf for 1, 2"),
        (valid().add_edges([1, 2], [2], edge_weight=1), "must be as many, and are 2 and 1"),
        (valid().add_edges([1], [2], edge_type="buys"), "'buys' is not one that the graph has"),
        (valid().remove_edges([3], [500]), "no edge from 3 to 500. Pass missing_ok"),
        (valid().remove_edges([500], [3], undirected=True), "no edge from 3 to 500"),
    ],
)
def test_a_fault_is_refused_by_name_and_nothing_of_its_change_is_made(weighted, change, message):
    client, before = weighted.client, weighted.client.describe()
    for send in (client.update, lambda it: client.predict([3], assuming=it)):
        with pytest.raises(InvalidRequestError, match=f"step 3 of the change.*{message}"):
            send(change)
    assert client.describe() == before


def test_unknown_ids_in_a_change_are_listed(weighted):
    change = valid().remove_nodes([5]).add_edges([500, 900], [5, 6], edge_weight=1)
    for send in (weighted.client.update, lambda it: weighted.predict([901], assuming=it)):
        with pytest.raises(UnknownNodeError, match="step 4 of the change, add_edges: 2") as caught:
            send(change)
        assert caught.value.ids == [900, 5]
    with pytest.raises(UnknownNodeError) as caught:
        weighted.predict([500, 5], assuming=valid().remove_nodes([5]))
    assert caught.value.ids == [5]


def test_limits_of_a_change(weighted):
    with pytest.raises(InvalidRequestError, match="would leave no node"):
        weighted.client.update(Change().remove_nodes(range(NODES)))
    change = Change()
    for _ in range(10_001):
        change.remove_nodes([])
    with pytest.raises(InvalidRequestError, match="10,001 steps"):
        weighted.client.update(change)
    assert weighted.client.update(Change()) == weighted.client.describe().graph_version


@pytest.mark.parametrize(
    "build",
    [
        lambda: Change().add_nodes([1.5], X),
        lambda: Change().add_nodes([1], [["a"]]),
        lambda: Change().add_nodes([1, 2], [[1], [1, 2]]),
        lambda: Change().add_edges([1], [2], [0.5]),
        lambda: Change().remove_nodes("ab"),
    ],
)
def test_a_malformed_step_fails_as_it_is_added(build):
    with pytest.raises(InvalidRequestError):
        build()


def test_a_change_in_readable_numbers_and_a_malformed_one(sage, sage_server):
    def ask(**tensor):
        step = {"set_features": {"ids": {"integers": [399]}, "attributes": {"x": tensor}}}
        request = pb.PredictRequest(ids={"integers": [399]}, assuming={"steps": [step]})
        reply = channel.unary_unary(f"/{SERVICE}/Predict")(request.SerializeToString())
        return np.array(pb.PredictResponse.FromString(reply).outputs.values)

    with grpc.insecure_channel(sage_server.address) as channel:
        alone = oracle(sage[0], torch.ones(1, FEATURES), torch.empty(2, 0, dtype=torch.int64))
        assert_exact(ask(shape=[1, FEATURES], values=[1] * FEATURES), alone[0])
        for tensor in ({"shape": [2**63, 2], "values": [1]}, {"raw": b"abc", "dtype": 1}):
            with pytest.raises(grpc.RpcError) as caught:
                ask(**tensor)
            assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_a_read_only_server_answers_what_ifs_and_says_how_to_take_changes(sage, sage_server):
    model, data, reference = sage
    client, change = sage_server.client, Change().add_nodes([-5], X).add_edges([-5], [399])
    edges = torch.cat([data.edge_index, torch.tensor([[400], [399]])], dim=1)
    after = oracle(model, torch.cat([data.x, torch.from_numpy(X)]), edges)
    assert_exact(sage_server.predict([399, -5], assuming=change), after[[399, 400]])
    assert_exact(sage_server.predict([399]), reference[[399]])
    assert not client.predict([-5], missing="nan").found[0]
    assert not client.describe().writable
    for call in (lambda: client.update(change), client.snapshot):
        with pytest.raises(InvalidRequestError, match="read-only: start it with --state-dir"):
            call()


def test_a_what_if_is_kept_whole_through_the_sdks_chunks(sage):
    change, x = Change().set_features([1], X), sage[1].x.clone()
    x[1] = 1
    with Served(*sage[:2], max_ids_per_call=64) as served:
        outputs = served.predict(range(NODES), assuming=change)
    assert_exact(outputs, oracle(sage[0], x, sage[1].edge_index))


def test_a_version_that_the_server_has_not_reached_is_unavailable(sage, state):
    async def main():
        async with AsyncClient(served.address, retries=0) as client:
            version = await client.update(Change().add_nodes([500], X))
            answers = [client.predict([500], min_version=version + at) for at in (0, 0, 1)]
            return version, await asyncio.gather(*answers, return_exceptions=True)

    before = sage[1].x.clone()
    with Served(*sage[:2], state_dir=state) as served:
        version, (_, reached, ahead) = asyncio.run(main())
        served.client.update(Change().set_features([0], X))
        assert served.metric("gnnserve_graph_version") == 2
    assert version == reached.graph_version == 1
    assert (type(ahead), ahead.reason) == (UnavailableError, "BEHIND")
    assert torch.equal(sage[1].x, before)  # the caller's own arrays are never written to


def normalised(x):
    return F.normalize(x[:, :FEATURES], p=1)


def test_raw_rows_go_through_the_transform_once(tmp_path, state):
    model, data, raw = GCN(**ARGS), directed_graph(), torch.rand(2, FEATURES + 1) * 9
    options = {"build": GCN, "args": ARGS, "transform": normalised}
    bundle = gnnserve.pack(tmp_path / "bundle", model=model, data=data, **options)
    change = Change().set_features([0], raw[:1]).add_nodes([400], raw[1:])
    x = torch.cat([normalised(raw[:1]), data.x[1:], normalised(raw[1:])])
    reference = oracle(model, x, data.edge_index)
    with ServedBundle(bundle, state_dir=state) as served:
        assert served.client.describe().node_types["node"].transformed
        assert_exact(served.predict(range(401), assuming=change), reference)
        served.client.update(change)
        with pytest.raises(InvalidRequestError, match=r"once transformed, has shape \[1, 2\]"):
            served.client.update(Change().set_features([0], [[1, 2]]))
        with pytest.raises(InvalidRequestError, match=r"transform failed on x of shape \[1\]"):
            served.client.update(Change().set_features([0], [1]))
    with ServedBundle(bundle, state_dir=state) as served:
        assert_exact(served.predict(range(401)), reference)


def test_a_transform_that_is_not_of_rows_is_refused(sage):
    with pytest.raises(gnnserve.ModelError, match="must be row-wise"):
        Served(*sage[:2], transform=lambda x: x - x.mean(dim=0))
    with pytest.raises(gnnserve.ModelError, match="works on a whole Data"):
        Served(*sage[:2], transform=NormalizeFeatures())


@pytest.mark.slow
def test_a_type_with_a_reverse_must_be_told_either_way(state):
    model, data, _ = typed.TYPED["to-hetero"].make()
    stocks = ("item", "sold_by", "shop")
    data[stocks].edge_index = data[typed.SELLS].edge_index.flip(0)

    def counts():
        return {of: each.num_edges for of, each in served.client.describe().edge_types.items()}

    with pytest.raises(gnnserve.ModelError, match="does not lead back"):
        Served(model, typed.shop_graph(), reverse={typed.SELLS: typed.LIKES})
    model, data, _ = typed.TYPED["to-hetero"].make(data)
    with Served(model, data, reverse={typed.SELLS: stocks}, state_dir=state) as served:
        client, before = served.client, counts()
        reverses = {of: each.reverse for of, each in client.describe().edge_types.items()}
        assert (reverses[typed.BOUGHT], reverses[stocks]) == (typed.BUYS, typed.SELLS)
        with pytest.raises(InvalidRequestError, match=r"has the reverse .*rev_buys.*undirected="):
            client.update(Change().add_edges([1], [2], edge_type="buys"))
        with pytest.raises(InvalidRequestError, match="has no reverse"):
            client.update(Change().add_edges([1], [2], undirected=True, edge_type="likes"))
        change = Change().add_edges([1], [2], undirected=False, edge_type="buys")
        change.add_edges([1], [2], undirected=True, edge_type="sells")
        client.update(change.add_edges([1, 1], [1, 2], undirected=True, edge_type="knows"))
        added = {of: count - before[of] for of, count in counts().items() if count > before[of]}
    assert added == {typed.BUYS: 1, typed.SELLS: 1, stocks: 1, typed.KNOWS: 3}


EVERY = ("add_nodes", "set_features", "remove_nodes", "add_to_features")
FEATURES_ONLY = ("set_features", "add_to_features")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "accepts", "change", "message"),
    [
        ("lightgcn", ("remove_nodes",), Change().add_nodes([500]), "table with a row for each"),
        ("table-by-n-id", ("remove_nodes",), Change().add_nodes([500]), "table with a row"),
        ("edge-parameter", FEATURES_ONLY, Change().add_edges([1], [2]), "packed one's size"),
        ("integer-features", EVERY, Change().add_nodes([500], X * 20), "20 for 500.*model's table"),
        ("integer-features", EVERY, Change().add_nodes([500], X / 2), "no value of int64"),
    ],
)
def test_what_the_model_cannot_take_is_described_and_never_logged(
    name, accepts, change, message, state
):
    with Served(*ZOO[name].make(), method=ZOO[name].method, state_dir=state) as served:
        assert served.client.describe().node_types["node"].accepts == accepts
        with pytest.raises(InvalidRequestError, match=message):
            served.client.update(change)
        assert served.client.describe().graph_version == 0


class Mixed(torch.nn.Module):
    """Its columns are a category, an index that it looks up by hand, and a count."""

    def __init__(self):
        super().__init__()
        self.kinds, self.rows = torch.nn.Embedding(9, 2), torch.nn.Parameter(torch.rand(50, 2))

    def forward(self, x):
        return self.kinds(x[:, 0].long()) + self.rows[x[:, 1].long() + 1] + x[:, 2:]


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_only_the_columns_that_are_indices_are_bounded(dtype):
    model, data = Mixed(), Data(x=(torch.arange(90).view(30, 3) % 4).to(dtype))
    with Served(model, data) as served:
        x = torch.tensor([[8, 3, 10**6]]).to(dtype)
        assert_exact(served.predict([0], assuming=Change().set_features([0], x)), oracle(model, x))
        for row, limit in (([9, 0, 0], "table"), ([-1, 0, 0], "table"), ([0, 49, 0], "packed")):
            with pytest.raises(InvalidRequestError, match=f"used as an index.*{limit}"):
                served.predict([0], assuming=Change().set_features([0], [row]))


class Bucketed(torch.nn.Module):
    def __init__(self, bucket):
        super().__init__()
        self.table, self.bucket = torch.nn.Embedding(10, 2), bucket

    def forward(self, x):
        return self.table(self.bucket(x[:, 0]))


@pytest.mark.parametrize(
    ("bucket", "bounded"),
    [
        (lambda x: x.long().clamp(min=0), False),
        (lambda x: (x * 2 - 1).round().long(), False),
        (lambda x: x.long().clamp(0, 9), True),
        (lambda x: x.long() % 10, True),
    ],
)
def test_an_index_is_followed_through_arithmetic_until_the_model_bounds_it(bucket, bounded):
    model, x = Bucketed(bucket), torch.tensor([[99.0]])
    with Served(model, Data(x=torch.arange(1.0, 5).repeat(5)[:, None])) as served:
        refused = pytest.raises(InvalidRequestError, match="used as an index")
        with nullcontext() if bounded else refused:
            outputs = served.predict([0], assuming=Change().set_features([0], x))
            assert_exact(outputs, oracle(model, x))


def test_a_category_that_the_probe_has_never_seen_at_work_is_refused():
    model, data = ZOO["rgcn"].make()
    data.edge_type[data.edge_type == 1] = 0
    with Served(model, data) as served:
        served.predict([2], assuming=Change().add_edges([1, 1], [2, 2], edge_type=[0, 2]))
        with pytest.raises(InvalidRequestError, match="edge_type has 1 for 1, 2, which is a categ"):
            served.predict([2], assuming=Change().add_edges([1], [2], edge_type=1))


@pytest.mark.parametrize(
    ("transform", "raw"),
    [
        (lambda x: (x - 1.7e9) / 60, torch.arange(FEATURES).double()[None] + 1.7e9),
        (lambda x: x @ torch.ones(2, FEATURES), torch.tensor([[1.0, 2]])),
        (lambda x: F.one_hot(x, FEATURES), torch.tensor([4])),
    ],
)
def test_a_transform_gets_rows_of_a_type_that_it_works_on(sage, transform, raw):
    reference = oracle(sage[0], transform(raw).float(), torch.empty(2, 0, dtype=torch.int64))
    with Served(*sage[:2], transform=transform) as served:
        change = Change().add_nodes([500], raw.tolist())
        assert_exact(served.predict([500], assuming=change), reference)


@pytest.mark.parametrize(("count", "why"), [(60, "by their place"), (400, "packed one's size")])
def test_a_model_whose_edges_are_elsewhere_takes_no_change_of_structure(count, why):
    """A small graph's indices fit the probe's graph too, so nothing fails there."""
    x, edges = (data := directed_graph(count)).x, data.edge_index
    model, data = (
        SignedGCN(FEATURES, 4, 2),
        Data(x, pos_edge_index=edges, neg_edge_index=edges[:, :50]),
    )
    with Served(model, data) as served:
        assert "outside data.edge_index" in served.client.describe().plan_reason
        for change in (Change().remove_nodes([5]), Change().add_edges([1], [2])):
            with pytest.raises(InvalidRequestError, match=why):
                served.predict([0], assuming=change)
        assumed = served.predict(range(count), assuming=Change().set_features([0], x[:1] * 0))
    assert_exact(assumed, oracle(model, x.index_fill(0, torch.tensor(0), 0), edges, edges[:, :50]))
