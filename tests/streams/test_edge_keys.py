"""Edges that are named by their keys."""

import gc
import sys

import numpy as np
import pytest
import torch

import gnnserve
from gnnserve_client import Change, InvalidRequestError
from tests import typed
from tests.live.logs import compacted
from tests.servers import Served, ServedBundle
from tests.streams.summing import Summing, paid, payments
from tests.streams.timed import DecayingShop, timed_shop

SPELLINGS = pytest.mark.parametrize("spell", [int, "é-{}".format], ids=["integer", "text"])


@pytest.fixture(scope="module")
def keyed():
    with Served(Summing(), payments(), edge_keys=[10, 11, 12, None]) as served:
        yield served


@pytest.mark.slow_after_first
@SPELLINGS
def test_a_key_picks_one_of_several_parallel_edges(spell, log, tmp_path):
    keys = [spell(key) for key in range(4)]
    bundle = gnnserve.pack(
        tmp_path / "b", model=Summing(), data=payments(), build=Summing, edge_keys=keys
    )
    change = Change().remove_edges_by_key(keys[1:2]).set_edge_features(keys[2:3], amount=16)
    change.add_edges([0], [1], keys=keys[1:2], amount=32)  # A removed key is free again.
    with ServedBundle(bundle, **log.flags) as served:
        assert paid(served, assuming=change) == [0, 49, 8]
        assert paid(served) == [0, 7, 8]
        served.client.update(change)
    with ServedBundle(bundle, compact_after=1, **log.flags) as served:
        compacted(served)
    with ServedBundle(bundle, **log.flags) as served:
        assert paid(served) == [0, 49, 8]
        served.client.update(Change().remove_edges_by_key(keys[:2]))
        assert paid(served) == [0, 16, 8]
        data, _ = gnnserve.load_graph(served.client.snapshot())
        assert data.edge_keys.tolist() == keys[2:]


def test_the_way_back_shares_its_key(keyed):
    change = Change().add_edges([0, 2], [2, 2], True, keys=[1, 2], amount=[16, 32])
    assert paid(keyed, assuming=change) == [16, 7, 56]
    assert paid(keyed, assuming=change.set_edge_features([1], amount=64)) == [64, 7, 104]
    assert paid(keyed, assuming=change.remove_edges_by_key([1, 1])) == [0, 7, 40]


def test_a_reverse_type_shares_the_keys_that_were_packed(state):
    data = timed_shop(typed.COUNTS)
    order = torch.randperm(data[typed.BUYS].num_edges)
    data[typed.BOUGHT].edge_index = data[typed.BOUGHT].edge_index[:, order]
    keys = {"buys": np.arange(len(order))}
    options = {"edge_keys": keys, "state_dir": state, "build": DecayingShop}
    with Served(DecayingShop(), data, **options) as served:
        served.client.update(Change().remove_edges_by_key(range(100)))
        served.client.update(Change().remove_edges_by_key([100], "buys", undirected=False))
        left, _ = gnnserve.load_graph(served.client.snapshot())
    assert left[typed.BUYS].edge_keys.tolist() == list(range(101, len(order)))
    back = left[typed.BOUGHT]
    assert sorted(back.edge_keys) == list(range(100, len(order)))
    assert back.edge_index.flip(0).equal(data[typed.BUYS].edge_index[:, back.edge_keys])


REFUSED = {
    "in use by another edge: 10": Change().add_edges([3], [4], keys=[10], amount=1),
    "in use by another edge: 7": Change().add_edges([3, 3], [4, 4], keys=[7, 7], amount=1),
    "in use by another edge: 8": Change().add_edges([3, 3], [3, 3], keys=[8, 8], amount=1),
    "in use by another edge: 11": Change().add_edges([1], [0], keys=[11], amount=1),
    "not in the graph: 13. Pass missing_ok": Change().remove_edges_by_key([10, 13]),
    "not in the graph: 10": Change().remove_nodes([0]).set_edge_features([10], amount=1),
    "given more than once: 10": Change().set_edge_features([10, 10], amount=1),
    "have integer keys, but the request has text": Change().remove_edges_by_key(["10"], None, True),
    "has no attribute to set": Change().set_edge_features([10]),
    "reads only 'amount'": Change().set_edge_features([10], fee=1),
    "amount has nan for 11": Change().set_edge_features([10, 11], amount=[1, np.nan]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_faulty_step_is_refused(keyed, message):
    with pytest.raises(InvalidRequestError, match=message):
        paid(keyed, assuming=REFUSED[message])


def test_an_unknown_key_can_be_passed_over(keyed):
    change = Change().remove_edges_by_key([13, 10], missing_ok=True)
    change.set_edge_features([10, 11], missing_ok=True, amount=[5, 16])
    assert paid(keyed, assuming=change) == [0, 20, 8]
    assert keyed.client.describe().edge_types["node", "to", "node"].key_kind == "integer"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([1, 2, 3], "3 keys for 4 edges"),
        ([1, 2, 1, 3], "other edges share 1"),
        ([1, 2, "3", 4], "keys mix integers and text"),
        ([1.5, 2, 3, 4], "key 1.5 is a float"),
        ({"buys": [1]}, "edge types are"),
    ],
)
def test_faulty_keys_are_not_packed(keys, message):
    with pytest.raises(gnnserve.DataError, match=message):
        Served(Summing(), payments(), edge_keys=keys)


def test_a_repacked_snapshot_keeps_its_keys_and_belongs_to_the_log(tmp_path, state):
    options = {"model": Summing(), "build": Summing}
    bundle = gnnserve.pack(tmp_path / "b", data=payments(), **options)
    with ServedBundle(bundle, state_dir=state) as served:
        served.client.update(Change().add_edges([0], [2], keys=["a"], amount=16))
        data, ids = gnnserve.load_graph(served.client.snapshot())
        gnnserve.pack(bundle, data=data, ids=ids, edge_keys=[None] * 5, **options)
        with pytest.raises(InvalidRequestError, match="lacks edge_keys"):
            served.client.reload()
        gnnserve.pack(bundle, data=data, ids=ids, **options)
    with ServedBundle(bundle, state_dir=state) as served:
        assert paid(served) == [0, 7, 24]
        assert paid(served, assuming=Change().remove_edges_by_key(["a"])) == [0, 7, 8]


@pytest.mark.slow
def test_no_python_object_is_kept_for_each_key(state):
    def blocks():
        gc.collect()
        return sys.getallocatedblocks()

    count = 200_000
    with Served(Summing(), payments(), state_dir=state) as served:
        before = blocks()
        keys = (f"payment-{number}" for number in range(count))
        served.client.update(Change().add_edges([0] * count, [1] * count, keys=keys, amount=0))
        served.client.update(Change().remove_edges_by_key(["payment-7"]))
        assert blocks() - before < count / 10
