"""Edges that expire by an attribute, and counters that are added to."""

from unittest import mock

import numpy as np
import pytest
import torch

import gnnserve
from gnnserve.graph.sorted_runs import SortedRuns
from gnnserve_client import Change, InvalidRequestError
from tests import typed
from tests.live.logs import compacted
from tests.servers import Served, ServedBundle
from tests.streams.summing import Summing, paid, payments
from tests.streams.timed import DecayingShop, timed_shop


@pytest.fixture(scope="module")
def served():
    data = payments().update({"count": torch.tensor([2**60, 0, 0, 0, 0])})
    with Served(Summing(), data, keep=["time", "count"], edge_keys=range(4)) as served:
        yield served


@pytest.mark.parametrize(
    ("threshold", "left"),
    [(5, [7, 8]), (5.5, [7, 0]), (20, [6, 0]), (21, [2, 0]), (np.inf, [0, 0]), (-np.inf, [7, 8])],
)
def test_only_the_edges_below_the_threshold_go(served, threshold, left):
    assert paid(served, [1, 2], assuming=Change().remove_edges_before("time", threshold)) == left


def test_an_edge_expires_by_its_latest_value(served):
    change = Change().set_edge_features([0, 1], time=[1, 2]).set_edge_features([0], time=50)
    assert paid(served, assuming=change.remove_edges_before("time", 15)) == [0, 5, 0]
    change.add_edges([0], [2], amount=16, time=3)  # This one is late, and older than the window.
    assert paid(served, assuming=change) == [0, 5, 16]
    assert paid(served, assuming=change.remove_edges_before("time", 21)) == [0, 1, 0]


def test_a_float_is_compared_as_torch_compares_it(served):
    change = Change().set_edge_features([3], amount=0.7)  # float32 rounds this down.
    assert paid(served, [2], assuming=change.remove_edges_before("amount", 0.7)) != [0]


def test_a_window_survives_restarts_and_compactions(log, tmp_path):
    options = {"model": Summing(), "data": payments(), "build": Summing, "keep": ["time"]}
    bundle = gnnserve.pack(tmp_path / "b", **options)
    for start in (100, 110, 120):
        with ServedBundle(bundle, compact_after=7, **log.flags) as served:
            for now in range(start, start + 10):
                change = Change().add_edges([0, 0], [1, 1], amount=1, time=now)
                served.client.update(change.remove_edges_before("time", now - 2))
                assert paid(served) == [0, 2 * min(now - 99, 3), 0]


def test_an_expiry_looks_only_at_what_it_removes(state):
    data = payments()
    data.update({"edge_index": torch.zeros(2, 9000).long(), "time": torch.arange(9000)})
    data.amount, seen, below = torch.ones(9000), [], SortedRuns.below

    def spy(runs, threshold):
        seen.append(len(found := below(runs, threshold)))
        return found

    with Served(Summing(), data, keep="time", state_dir=state) as served:
        with mock.patch.object(SortedRuns, "below", spy):
            for threshold in (3000, 3010, 3010, 3020):
                served.client.update(Change().remove_edges_before("time", threshold))
        assert paid(served, [0]) == [9000 - 3020]
    assert seen == [3000, 10, 0, 10]


def test_expired_edges_are_compacted_away_before_many_changes_have_come(state):
    with Served(Summing(), payments(), keep="time", state_dir=state) as served:
        ends = np.zeros(120_000, int)
        served.client.update(Change().add_edges(ends, ends, amount=1, time=0))
        served.client.update(Change().remove_edges_before("time", 1))
        compacted(served)
        assert paid(served) == [0, 7, 8]


def test_every_type_expires_unless_one_is_named(state):
    def counts():
        return [it.num_edges for it in served.client.describe().edge_types.values()]

    data = timed_shop(typed.COUNTS)
    old = [int((store.edge_time < 50).sum()) for store in data.edge_stores]
    with Served(DecayingShop(), data, state_dir=state) as served:
        before = counts()
        served.client.update(Change().remove_edges_before("edge_time", 50, "buys"))
        assert np.subtract(before, counts()).tolist() == [old[0], 0, 0, 0, old[-1]]
        served.client.update(Change().remove_edges_before("edge_time", 50))
        assert np.subtract(before, counts()).tolist() == old


def test_a_reverse_type_that_could_not_expire_is_not_left_behind_silently():
    data = timed_shop(typed.COUNTS)
    del data[typed.BUYS].edge_time
    with Served(DecayingShop(), data) as served:
        change = Change().remove_edges_before("edge_time", 5)
        with pytest.raises(InvalidRequestError, match="has no edge_time, so its edges would stay"):
            served.client.predict([0], "user", assuming=change)
        change = Change().remove_edges_before("edge_time", 5, undirected=False)
        assert len(served.client.predict([0], "user", assuming=change)) == 1


def test_counters_are_added_to_with_no_read_first(log, pool):
    with Served(Summing(), payments(), **log.flags) as served:
        change = Change().add_to_features([1, 2, 1], [[1, 0], [2, 0], [4, 0]])
        list(pool.map(lambda _: served.client.update(change), range(40)))
        assert served.predict([1, 2])[:, 0].tolist() == [200, 80]
        change.add_nodes([9], [[3, 0]]).add_to_features([9, 1], [[1, 0], [1, 0]])
        assert served.predict([1, 9], assuming=change)[:, 0].tolist() == [206, 4]
    with Served(Summing(), payments(), **log.flags) as served:
        assert served.predict([1, 2])[:, 0].tolist() == [200, 80]


def test_a_large_integer_is_added_to_exactly(state):
    data = payments().update({"count": torch.tensor([2**60, 0, 0, 0, 0])})
    with Served(Summing(), data, keep="count", state_dir=state, build=Summing) as served:
        served.client.update(Change().add_to_features([0, 0], count=[1, 2.0]))
        assert gnnserve.load_graph(served.client.snapshot())[0]["count"][0] == 2**60 + 3


def test_raw_numbers_are_not_added_to_transformed_ones():
    with (
        Served(Summing(), payments(), transform=torch.log1p) as served,
        pytest.raises(InvalidRequestError, match="stored after its transform"),
    ):
        paid(served, assuming=Change().add_to_features([0], [[1, 1]]))


REFUSED = {
    r"pack with keep=\['day'\]": Change().remove_edges_before("day", 1),
    "threshold is NaN": Change().remove_edges_before("time", np.nan),
    "one number as its threshold": Change().remove_edges_before("time", [1, 2]),
    "edge_type 'buys' is not one": Change().remove_edges_before("time", 1, "buys"),
    r"x has shape \[1, 3\], and needs \[1, 2\]": Change().add_to_features([0], [[1, 2, 3]]),
    "no value of int64": Change().add_to_features([1], count=0.5),
    "does not fit in 64 bits": Change().add_to_features([0], count=2**63 - 1),
    "no value of float32": Change().add_to_features([0, 0], np.full((2, 2), 3e38)),
    "has no attribute to set": Change().add_to_features([0]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_faulty_step_is_refused(served, message):
    with pytest.raises(InvalidRequestError, match=message):
        paid(served, assuming=REFUSED[message])


def test_a_time_column_in_any_letter_case_belongs_to_the_edges(tmp_path):
    # The graph has as many edges as nodes, so the column's length does not show whose it is.
    (tmp_path / "edges.csv").write_text("source,target,Amount,Time\na,b,1,1\nb,c,1,2\nc,a,1,3\n")
    data, ids = gnnserve.read_graph(
        edges=tmp_path / "edges.csv", edge_attributes="amount,time", dtype="float32"
    )
    data.x = torch.zeros(3, 2)
    with Served(Summing(), data, ids=ids, keep=["time"]) as served:
        expired = Change().remove_edges_before("time", 2)
        assert [len(served.client.get_edges(id, assuming=expired)) for id in "abc"] == [1, 0, 1]
