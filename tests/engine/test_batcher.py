import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gnnserve.engine.batcher import Batcher, Job


def job(name, costs, deadline=np.inf):
    return Job(name, np.arange(len(costs)), np.array(costs, float), deadline)


def take(batcher, now=0):
    return [(part.job.owner, part.start, part.stop) for part in batcher.take(now)[0]]


def test_a_batch_is_budgeted_by_edges_and_not_by_calls():
    batcher = Batcher(100, batch_edges=10, batch_nodes=100)
    for name, costs in [("a", [1, 1]), ("b", [2]), ("c", [3, 3]), ("hub", [50]), ("d", [1])]:
        batcher.admit(job(name, costs))
    assert take(batcher) == [("a", 0, 2), ("b", 0, 1), ("c", 0, 2)]
    assert take(batcher) == [("hub", 0, 1)]
    assert take(batcher) == [("d", 0, 1)]


def test_small_jobs_pass_between_the_parts_of_a_huge_one():
    batcher = Batcher(100, batch_edges=4, batch_nodes=100)
    batcher.admit(job("huge", [1] * 12))
    assert take(batcher) == [("huge", 0, 4)]
    batcher.admit(job("small", [1]))
    assert take(batcher) == [("small", 0, 1)]
    assert take(batcher) == [("huge", 4, 8)]


def test_an_expired_job_is_dropped():
    batcher, late = Batcher(100, 10, 10), job("late", [1], deadline=5)
    batcher.admit(late)
    batcher.admit(job("patient", [1], deadline=9))
    parts, expired = batcher.take(now=6)
    assert ([part.job.owner for part in parts], expired) == (["patient"], [late])


@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=20), max_size=12))
def test_every_admitted_row_is_batched_once_and_within_the_limits(all_costs):
    batcher = Batcher(max_queue_nodes=60, batch_edges=40, batch_nodes=7)
    jobs = [each for each in map(job, range(12), all_costs) if batcher.admit(each)]
    assert batcher.queue_nodes == sum(len(each.rows) for each in jobs) <= 60
    batched = {each: [] for each in jobs}
    while batcher.queue_nodes:
        parts, _ = batcher.take(0)
        assert 0 < sum(len(part.rows) for part in parts) <= 7
        assert sum(part.job.costs[part.rows].sum() for part in parts) <= 40
        for part in parts:
            batched[part.job] += part.rows.tolist()
    assert all(rows == each.rows.tolist() for each, rows in batched.items())
