from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gnnserve.engine.scheduler import Job, Scheduler


def job(name, costs, deadline=np.inf, batch=4):
    """Its rows cost that many edges, and a batch holds `batch` of them."""
    return Job(name, np.array(costs) / batch, deadline)


def take(scheduler, now=0):
    return [(part.job.owner, part.start, part.stop) for part in scheduler.take(now)[0]]


def test_a_batch_is_budgeted_by_edges_and_not_by_calls():
    scheduler = Scheduler(100, max_queue_seconds=1, max_stretch=1)
    for name, costs in [("a", [1, 1]), ("b", [2]), ("c", [3, 3]), ("hub", [50]), ("d", [1])]:
        scheduler.admit(job(name, costs, batch=10), 0)
    assert take(scheduler) == [("a", 0, 2), ("b", 0, 1), ("c", 0, 2)]
    assert take(scheduler) == [("hub", 0, 1)]
    assert take(scheduler) == [("d", 0, 1)]


def test_small_jobs_pass_between_the_parts_of_a_huge_one():
    scheduler = Scheduler(100, max_queue_seconds=1, max_stretch=1)
    scheduler.admit(job("huge", [1] * 12), 0)
    assert take(scheduler) == [("huge", 0, 4)]
    scheduler.admit(job("small", [1]), 0)
    assert take(scheduler) == [("small", 0, 1)]
    assert take(scheduler) == [("huge", 4, 8)]


def test_an_expired_job_is_dropped():
    scheduler, late = (
        Scheduler(100, max_queue_seconds=1, max_stretch=1),
        job("late", [1], deadline=5),
    )
    scheduler.admit(late, 0)
    scheduler.admit(job("patient", [1], deadline=9), 0)
    parts, expired = scheduler.take(now=6)
    assert ([part.job.owner for part in parts], expired) == (["patient"], [late])


def test_long_jobs_of_one_size_finish_in_turn():
    scheduler = Scheduler(100, max_queue_seconds=1, max_stretch=1)
    for name in "ab":
        scheduler.admit(job(name, [1] * 12), 0)
    assert [take(scheduler)[0][0] for _ in range(6)] == list("aaabbb")


def test_many_waiting_jobs_stretch_a_batch_and_one_huge_job_does_not():
    scheduler = Scheduler(1000, max_queue_seconds=1, max_stretch=3)
    scheduler.admit(huge := job("huge", [1] * 400), 0)
    assert take(scheduler) == [("huge", 0, 4)]
    scheduler.withdraw(huge)
    for name in range(10):
        scheduler.admit(job(name, [1] * 4), 0)
    assert [len(take(scheduler)) for _ in range(5)] == [3, 3, 2, 1, 1]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("rows", "timeout"), [(1, 30), (30, 30), (30, 0.5), (1, 0.1)])
def test_under_overload_the_model_works_only_for_callers_who_get_their_answer(rows, timeout):
    """A batch is 10 rows and takes 10 ms, and five times as many arrive."""
    scheduler = Scheduler(10**6, max_queue_seconds=1, max_stretch=1)
    owed, latencies, refusals = 0, [], []
    for now in np.arange(0, 10, 0.01):
        owed += 50
        while owed >= rows:
            owed -= rows
            refusals.append(scheduler.admit(job(now, [1] * rows, now + timeout, batch=10), now))
        done = [part.job for part in scheduler.take(now)[0] if part.stop == rows]
        latencies += [now + 0.01 - each.owner for each in done if now + 0.01 <= each.deadline]
    assert len(latencies) * rows >= 0.99 * 10_000
    assert max(latencies) < 1.1
    assert ("--max-queue-seconds" if timeout > 1 else "deadline") in next(filter(None, refusals))


def test_a_huge_job_gets_neither_small_ones_nor_its_like_refused():
    scheduler = Scheduler(10**6, max_queue_seconds=1, max_stretch=1)
    scheduler.admit(job("huge", [1] * 4000), 0)
    for now in (0, 0.1, 0.2):
        take(scheduler, now)
    assert scheduler.admit(job("small", [1], deadline=0.5), 0.2) is None
    assert scheduler.admit(job("also huge", [1] * 4000), 0.2) is None
    assert scheduler.admit(job("small", [1]), 0.2) is None


def test_idle_time_does_not_count_as_the_models():
    scheduler, cancelled = (
        Scheduler(100, max_queue_seconds=1, max_stretch=1),
        job("cancelled", [4, 4]),
    )
    scheduler.admit(cancelled, 0)
    take(scheduler)
    scheduler.withdraw(cancelled)
    scheduler.admit(job("later", [1]), 1000)
    take(scheduler, 1000)
    assert not any(scheduler.admit(job(name, [4]), 1000) for name in range(20))


@given(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=20), max_size=12))
def test_every_admitted_row_is_batched_once_and_within_the_limits(all_costs):
    scheduler = Scheduler(max_queue_nodes=60, max_queue_seconds=1, max_stretch=1)
    jobs = [job(name, costs, batch=40) for name, costs in enumerate(all_costs)]
    batched = {each: [] for each in jobs if not scheduler.admit(each, 0)}
    assert scheduler.queue_nodes == sum(len(each.sizes) for each in batched) <= 60
    while scheduler.queue_nodes:
        parts, _ = scheduler.take(0)
        assert 0 < sum(each.sizes[start:stop].sum() for each, start, stop in parts) < 1.001
        for each, start, stop in parts:
            batched[each] += range(start, stop)
    assert all(rows == list(range(len(each.sizes))) for each, rows in batched.items())


@pytest.mark.parametrize("seed", range(3))
def test_at_five_times_capacity_under_one_admitted_call_in_a_hundred_is_late(seed):
    """Deadlines are 1 s. A call is 0.6 of a batch, and a batch's time varies by a half each way."""
    scheduler = Scheduler(10**6, max_queue_seconds=2, max_stretch=8)
    rng, seconds_a_batch = np.random.default_rng(seed), 0.07
    arrivals = deque(rng.exponential(0.6 * seconds_a_batch / 5, 20_000).cumsum())
    now, admitted, in_time = 0, 0, 0
    while arrivals:
        parts, _ = scheduler.take(now)
        size = sum(each.sizes[start:stop].sum() for each, start, stop in parts)
        now = now + size * seconds_a_batch * rng.uniform(0.5, 1.5) if parts else arrivals[0]
        in_time += sum(stop == 6 and now <= each.deadline for each, _, stop in parts)
        while arrivals and arrivals[0] <= now:
            arrival = arrivals.popleft()
            admitted += not scheduler.admit(job("", [1] * 6, arrival + 1, batch=10), arrival)
    assert in_time + scheduler.queue_nodes / 6 > 0.99 * admitted
    assert in_time > 0.95 * 20_000 / 5
