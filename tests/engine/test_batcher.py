import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gnnserve.engine.scheduler import Job, Scheduler


def job(name, costs, deadline=np.inf, batch=4):
    """Its rows cost that many edges, and a batch holds `batch` of them."""
    return Job(name, np.array(costs) / batch, deadline)


def take(batcher, now=0):
    return [(part.job.owner, part.start, part.stop) for part in batcher.take(now)[0]]


def test_a_batch_is_budgeted_by_edges_and_not_by_calls():
    batcher = Scheduler(100, max_queue_seconds=1, max_stretch=1)
    for name, costs in [("a", [1, 1]), ("b", [2]), ("c", [3, 3]), ("hub", [50]), ("d", [1])]:
        batcher.admit(job(name, costs, batch=10), 0)
    assert take(batcher) == [("a", 0, 2), ("b", 0, 1), ("c", 0, 2)]
    assert take(batcher) == [("hub", 0, 1)]
    assert take(batcher) == [("d", 0, 1)]


def test_small_jobs_pass_between_the_parts_of_a_huge_one():
    batcher = Scheduler(100, max_queue_seconds=1, max_stretch=1)
    batcher.admit(job("huge", [1] * 12), 0)
    assert take(batcher) == [("huge", 0, 4)]
    batcher.admit(job("small", [1]), 0)
    assert take(batcher) == [("small", 0, 1)]
    assert take(batcher) == [("huge", 4, 8)]


def test_an_expired_job_is_dropped():
    batcher, late = Scheduler(100, max_queue_seconds=1, max_stretch=1), job("late", [1], deadline=5)
    batcher.admit(late, 0)
    batcher.admit(job("patient", [1], deadline=9), 0)
    parts, expired = batcher.take(now=6)
    assert ([part.job.owner for part in parts], expired) == (["patient"], [late])


def test_long_jobs_of_one_size_finish_in_turn():
    batcher = Scheduler(100, max_queue_seconds=1, max_stretch=1)
    for name in "ab":
        batcher.admit(job(name, [1] * 12), 0)
    assert [take(batcher)[0][0] for _ in range(6)] == list("aaabbb")


def test_many_waiting_jobs_stretch_a_batch_and_one_huge_job_does_not():
    batcher = Scheduler(1000, max_queue_seconds=1, max_stretch=3)
    batcher.admit(huge := job("huge", [1] * 400), 0)
    assert take(batcher) == [("huge", 0, 4)]
    batcher.withdraw(huge)
    for name in range(10):
        batcher.admit(job(name, [1] * 4), 0)
    assert [len(take(batcher)) for _ in range(5)] == [3, 3, 2, 1, 1]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("rows", "timeout"), [(1, 30), (30, 30), (30, 0.5), (1, 0.1)])
def test_under_overload_the_model_works_only_for_callers_who_get_their_answer(rows, timeout):
    """A batch is 10 rows and takes 10 ms, and five times as many arrive."""
    batcher = Scheduler(10**6, max_queue_seconds=1, max_stretch=1)
    owed, latencies, refusals = 0, [], []
    for now in np.arange(0, 10, 0.01):
        owed += 50
        while owed >= rows:
            owed -= rows
            refusals.append(batcher.admit(job(now, [1] * rows, now + timeout, batch=10), now))
        done = [part.job for part in batcher.take(now)[0] if part.stop == rows]
        latencies += [now + 0.01 - each.owner for each in done if now + 0.01 <= each.deadline]
    assert len(latencies) * rows >= 0.99 * 10_000
    assert max(latencies) < 1.1
    assert ("--max-queue-seconds" if timeout > 1 else "deadline") in next(filter(None, refusals))


def test_a_huge_job_gets_neither_small_ones_nor_its_like_refused():
    batcher = Scheduler(10**6, max_queue_seconds=1, max_stretch=1)
    batcher.admit(job("huge", [1] * 4000), 0)
    for now in (0, 0.1, 0.2):
        take(batcher, now)
    assert batcher.admit(job("small", [1], deadline=0.5), 0.2) is None
    assert batcher.admit(job("also huge", [1] * 4000), 0.2) is None
    assert batcher.admit(job("small", [1]), 0.2) is None


def test_idle_time_does_not_count_as_the_models():
    batcher, cancelled = (
        Scheduler(100, max_queue_seconds=1, max_stretch=1),
        job("cancelled", [4, 4]),
    )
    batcher.admit(cancelled, 0)
    take(batcher)
    batcher.withdraw(cancelled)
    batcher.admit(job("later", [1]), 1000)
    take(batcher, 1000)
    assert not any(batcher.admit(job(name, [4]), 1000) for name in range(20))


@given(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=20), max_size=12))
def test_every_admitted_row_is_batched_once_and_within_the_limits(all_costs):
    batcher = Scheduler(max_queue_nodes=60, max_queue_seconds=1, max_stretch=1)
    jobs = [job(name, costs, batch=40) for name, costs in enumerate(all_costs)]
    batched = {each: [] for each in jobs if not batcher.admit(each, 0)}
    assert batcher.queue_nodes == sum(len(each.sizes) for each in batched) <= 60
    while batcher.queue_nodes:
        parts, _ = batcher.take(0)
        assert 0 < sum(each.sizes[start:stop].sum() for each, start, stop in parts) < 1.001
        for each, start, stop in parts:
            batched[each] += range(start, stop)
    assert all(rows == list(range(len(each.sizes))) for each, rows in batched.items())
