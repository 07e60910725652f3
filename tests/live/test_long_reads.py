"""Long reads and writes pass each other, and each read still sees exactly one version."""

import asyncio
import gc
import threading
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

from gnnserve.engine import served_model
from gnnserve.frontend.many import ManyQueries
from gnnserve.graph.adjacency import Rewired
from gnnserve.graph.changes import _MAKERS
from gnnserve.graph.view import GraphView
from gnnserve.plans.whole_plan import WholePlan
from gnnserve_client import Change, Client, DeadlineExceededError, GnnServeError, Links, Nodes
from gnnserve_client.wire.changes import Kind
from tests.gate import BROKEN, HELD, GatedServer
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.live.logs import compacted
from tests.live.mirror import KINDS, Mirror
from tests.live.slowed import Brake, Slowed, every_score
from tests.servers import Served
from tests.waiting import PATIENCE_SECONDS, wait_until

NODES, SOURCES = 400, list(range(0, 400, 16))


@pytest.fixture
def slowed(monkeypatch, tmp_path):
    """Start a server on which a ranking of `SOURCES` takes 2,000 calls of the decoder."""
    monkeypatch.setattr("gnnserve.engine.ranking._TILE_DECODED_PAIRS", 5)
    monkeypatch.setattr("gnnserve.engine.ranking._TILE_SOURCES", 5)
    monkeypatch.setattr("gnnserve.engine.ranking._SPAN_ROWS", 50)

    @contextmanager
    def start(**options):
        torch.manual_seed(0)
        model, data = Slowed(Brake()), directed_graph(NODES)
        with Served(model, data, links="decode", state_dir=tmp_path, **options) as served:
            served.callback(model.brake.released.set)
            yield served, model, Mirror(data)

    return start


def start_ranking(served, model, pool, **options):
    """Return once the ranking is running, or is queued behind the slice of another."""
    client = served.enter_context(Client(served.address, timeout=PATIENCE_SECONDS, retries=0))
    is_second = model.brake.applied
    model.brake.applied = True
    ranking = pool.submit(client.top_links, SOURCES, NODES, exclude_existing=False, **options)
    assert model.brake.felt.wait(PATIENCE_SECONDS)
    if is_second:
        wait_until(lambda: served.metric("gnnserve_queue_nodes") >= 1)
    return ranking


def assert_ranked(ranking, model, data, version):
    ranked, scores = ranking.result(), every_score(model, data)
    assert ranked.graph_version == version
    for source, ids, served_scores in zip(SOURCES, ranked.ids, ranked.scores, strict=True):
        assert sorted(ids) == list(range(NODES))
        assert_exact(served_scores, scores[source, ids])


def change_and_read(served, model, mirror, rng, kinds=KINDS):
    served.client.update(mirror.random_change(rng, rng.choice(kinds, 4)), timeout=30)
    data = mirror.data()
    mirror.assert_served(served.client, {"node": oracle(model, data.x, data.edge_index)})


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "options",
    [
        {"plan": "layered"},
        {"plan": "layered", "answer_cache": False},
        {"plan": "subgraph"},
        {"plan": "whole"},
    ],
    ids=str,
)
def test_writes_and_reads_pass_a_ranking_which_stays_at_its_version(slowed, options, device, pool):
    with slowed(device=device, **options) as (served, model, mirror):
        before, rng = mirror.data(), np.random.default_rng(0)
        ranking = start_ranking(served, model, pool)
        for _ in range(4):
            change_and_read(served, model, mirror, rng)
        assert not ranking.done()
        model.brake.released.set()
        assert_ranked(ranking, model, before, 0)
        change_and_read(served, model, mirror, rng)  # The ranking has left no old output behind.


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["layered", "subgraph"])
def test_a_what_if_stays_exact_while_the_graph_under_it_changes(slowed, plan, pool):
    with slowed(plan=plan) as (served, model, mirror):
        assumed, rng = mirror.data(), np.random.default_rng(1)
        assumed.x = assumed.x.clone()
        assumed.x[1] = 3
        assumed.edge_index = torch.cat([assumed.edge_index, torch.tensor([[399], [0]])], dim=1)
        change = Change().set_features([1], np.full((1, FEATURES), 3)).add_edges([399], [0])
        what_if = start_ranking(served, model, pool, assuming=change)
        plain = start_ranking(served, model, pool)
        before = mirror.data()
        for _ in range(3):
            change_and_read(served, model, mirror, rng)
        assert not what_if.done() and not plain.done()
        model.brake.released.set()
        assert_ranked(what_if, model, assumed, 0)
        assert_ranked(plain, model, before, 0)


@pytest.mark.slow
def test_compaction_waits_for_a_long_read_only_if_it_has_rows_to_drop(slowed, pool, monkeypatch):
    with slowed(compact_after=1) as (served, model, mirror):
        before, rng = mirror.data(), np.random.default_rng(2)
        ranking = start_ranking(served, model, pool)
        change_and_read(served, model, mirror, rng, ["add_nodes", "add_edges", "set_features"])
        compacted(served)

        waits, lock = threading.Event(), served.server._tasks.runtime.graph.lock
        wait = lock.wait_for_long_reads
        monkeypatch.setattr(lock, "wait_for_long_reads", lambda: waits.set() or wait())
        change_and_read(served, model, mirror, rng, ["remove_nodes"])
        assert waits.wait(PATIENCE_SECONDS)
        change_and_read(served, model, mirror, rng)
        assert served.metric("gnnserve_uncompacted_changes") == 2

        model.brake.released.set()
        assert_ranked(ranking, model, before, 0)
        wait_until(lambda: not served.metric("gnnserve_uncompacted_changes"))
        change_and_read(served, model, mirror, rng)


def test_look_ups_pass_an_update_that_waits_for_a_cancelled_batch(tmp_path, pool):
    with GatedServer(state_dir=tmp_path) as served, Client(served.address) as writer:
        served.predict([7])
        with pytest.raises(DeadlineExceededError):
            served.predict([HELD], timeout=0.5)
        assert served.gate.entered.wait(PATIENCE_SECONDS)
        update = pool.submit(writer.update, Change().set_features([7], [[100]]))
        wait_until(lambda: served.server._tasks.runtime.default.worker._num_pauses)
        assert served.predict([7], timeout=10).tolist() == [[14]]
        assert not update.done()
        served.gate.released.set()
        assert served.predict([7], min_version=update.result()).tolist() == [[200]]


@pytest.mark.parametrize("call", ["what-if", "update"])
def test_a_change_of_many_steps_stops_at_its_deadline(sage, tmp_path, monkeypatch, call):
    made, caller_has_gone, add_edges = [], threading.Event(), _MAKERS[Kind.ADD_EDGES]

    def slow_step(editor, step):
        made.append(step)
        caller_has_gone.wait(PATIENCE_SECONDS)
        threading.Event().wait(0.01)
        return add_edges(editor, step)

    change = Change()
    for _ in range(1000):
        change.add_edges([1], [2])
    with Served(*sage[:2], state_dir=tmp_path, client={"retries": 0}) as served:
        monkeypatch.setitem(_MAKERS, Kind.ADD_EDGES, slow_step)
        with pytest.raises(DeadlineExceededError):
            if call == "update":
                served.client.update(change, timeout=1)
            else:
                served.predict([2], assuming=change, timeout=1)
        caller_has_gone.set()
        assert served.client.update(Change().set_features([0], np.ones((1, FEATURES)))) == 1
        wait_until(lambda: served.metric("gnnserve_queue_nodes") == 0)
    assert 1 <= len(made) < 100


@pytest.mark.parametrize("plan", ["layered", "subgraph"])
def test_a_what_if_copies_no_hubs_edges_on_the_event_loop(sage, plan, monkeypatch):
    threads, rewrite = set(), Rewired._rewrite

    def noted(*arguments):
        threads.add(threading.current_thread().name)
        rewrite(*arguments)

    monkeypatch.setattr(Rewired, "_rewrite", noted)
    with Served(*sage[:2], plan=plan, links="dot") as served:
        for change in (Change().add_edges([5], [0]), Change().remove_nodes([1])):
            for count in (1, 2 * served_model._FEW_TARGETS):
                served.predict([0] * count, assuming=change)
                served.client.score_links([(0, 5)] * count, assuming=change)
    assert threads == {"gnnserve-engine"}


@pytest.mark.slow
def test_a_ranking_on_the_whole_plan_makes_one_pass_for_its_old_version(slowed, pool):
    with slowed(plan="whole") as (served, model, mirror):
        before, passes, run = mirror.data(), [], WholePlan._run
        ranking = start_ranking(served, model, pool)
        with mock.patch.object(
            WholePlan, "_run", lambda *given: passes.append(given[1].version) or run(*given)
        ):
            change_and_read(served, model, mirror, np.random.default_rng(0))
            model.brake.released.set()
            assert_ranked(ranking, model, before, 0)
        assert passes.count(0) == 1


def test_queries_that_are_cancelled_before_they_wait_leave_the_queue(pool, monkeypatch):
    finish = ManyQueries.finish

    async def cancelled_at_once(self, response):
        asyncio.current_task().cancel()
        await finish(self, response)

    with GatedServer(links="dot", client={"retries": 0}) as served:
        served.hold(pool)
        monkeypatch.setattr(ManyQueries, "finish", cancelled_at_once)
        with pytest.raises(GnnServeError):
            served.client.predict_many([Nodes([1, 2]), Links([(3, 4)])], timeout=1)
        wait_until(lambda: served.queued() == 0)
        served.gate.released.set()
        served.predict([5])
        assert served.gate.batches == [[HELD], [5]]


def test_a_read_that_fails_lets_go_of_its_view_without_a_collection(monkeypatch, caplog):
    caplog.set_level("CRITICAL", "gnnserve")  # A captured log record would hold the traceback.
    views, with_change = [], GraphView.with_change

    def noted(*arguments):
        views.append(weakref.ref(view := with_change(*arguments)))
        return view

    monkeypatch.setattr(GraphView, "with_change", noted)
    with GatedServer() as served:
        gc.disable()
        try:
            with pytest.raises(GnnServeError, match="internal error"):
                served.predict([1], assuming=Change().set_features([1], [[BROKEN]]))
            wait_until(lambda: views[0]() is None)
        finally:
            gc.enable()
