"""A server that follows another's log."""

import asyncio

import numpy as np
import pytest
import torch

from gnnserve_client import AsyncClient, AuthError, Change, Client, InvalidRequestError
from tests.graphs import assert_exact
from tests.live.logs import compacted, new_node
from tests.live.mirror import KINDS, STREAM_KINDS, Mirror
from tests.servers import Served, ServedBundle
from tests.streams.timed import DecayingShop, timed_shop
from tests.waiting import PATIENCE_SECONDS, wait_until


def test_another_server_that_takes_the_changes_gives_the_same_answers(log, tmp_path):
    """The graph has a reverse type and a transform, which must not be applied a second time."""
    model, data = DecayingShop(), timed_shop({"user": 50, "item": 40, "shop": 6})
    mirror, rng = Mirror(data), np.random.default_rng(0)
    kinds = [kind for kind in KINDS + STREAM_KINDS if kind != "add_to_features"]
    with (
        Served(model, data, transform=torch.tanh, **log.flags) as leader,
        Served(model, data, transform=torch.tanh, state_dir=tmp_path / "other") as follower,
    ):
        for _ in range(8):
            leader.client.update(mirror.random_change(rng, rng.permutation(kinds)))
        leader.client.update(Change().add_nodes([], node_type="user"))  # This alters nothing.
        for version, change in leader.client.changes(follow=False):
            assert follower.client.update(change) == version
        assert version == 9
        for name in ("user", "item"):
            ids = leader.client.ids(name)
            assert follower.client.ids(name) == ids
            assert_exact(follower.predict(ids, node_type=name), leader.predict(ids, node_type=name))


def test_the_stream_waits_for_new_changes(bundle, state, pool):
    async def next_two(address):
        async with AsyncClient(address) as client:
            stream = client.changes(since=1)
            return [(await anext(stream))[0] for _ in range(2)]

    with ServedBundle(bundle, state_dir=state) as served:
        served.client.update(new_node(500))
        reading = pool.submit(asyncio.run, next_two(served.address))
        for id in (501, 502):
            served.client.update(new_node(id))
        assert reading.result(PATIENCE_SECONDS) == [2, 3]
        with pytest.raises(InvalidRequestError, match=r"since is 4, and the graph .* version 3"):
            next(served.client.changes(since=4))


def test_a_version_that_was_compacted_away_names_the_oldest_one(bundle, state):
    with ServedBundle(bundle, state_dir=state, compact_after=3) as served:
        for id in range(500, 503):
            served.client.update(new_node(id))
        compacted(served)
        with pytest.raises(InvalidRequestError, match="followed from is 3") as caught:
            next(served.client.changes(since=2))
        assert caught.value.reason == "TRIMMED"
        assert not list(served.client.changes(since=3, follow=False))


def test_a_follower_outlasts_erasures_even_of_a_node_whose_key_was_used_again(bundle, tmp_path):
    with (
        ServedBundle(bundle, state_dir=tmp_path / "primary") as primary,
        ServedBundle(bundle, state_dir=tmp_path / "standby") as standby,
    ):
        changes = primary.client.changes()
        primary.client.update(Change().add_edges([7], [3], keys=["pay"]))
        standby.client.update(next(changes)[1])
        primary.client.update(Change().remove_nodes([7]).add_edges([8], [3], keys=["pay"]))
        for id in (7, 9, 10):
            primary.client.erase([id])
        for _ in range(4):
            standby.client.update(next(changes)[1])
        assert standby.client.ids() == primary.client.ids()
        assert_exact(standby.predict([3]), primary.predict([3]))


def test_a_compaction_does_not_spare_a_follower_who_is_far_behind(bundle, state, monkeypatch):
    monkeypatch.setattr("gnnserve.live.compaction._MIN_SPARED_CHANGES", 2)

    def write_and_compact(first, number):
        for id in range(first, first + 3):
            served.client.update(new_node(id))
        wait_until(lambda: served.metric("gnnserve_chores_total", chore="compact") == number)

    with ServedBundle(bundle, state_dir=state, compact_after=3) as served:
        assert not list(served.client.changes(follow=False))
        write_and_compact(500, 1)
        assert [version for version, _ in served.client.changes(1, follow=False)] == [2, 3]
        write_and_compact(600, 2)
        with pytest.raises(InvalidRequestError, match="followed from is 3"):
            next(served.client.changes())


@pytest.mark.parametrize("share_graph", [False, True])
def test_a_read_token_does_not_show_the_log_unless_the_graph_is_shared(bundle, state, share_graph):
    tokens = {"read_token": "reader-token-0123", "write_token": "writer-token-0123"}
    with (
        ServedBundle(bundle, state_dir=state, share_graph=share_graph, **tokens) as served,
        Client(served.address, token=tokens["read_token"]) as reader,
        Client(served.address, token=tokens["write_token"]) as writer,
    ):
        writer.update(new_node(500))
        assert next(writer.changes())[0] == 1
        assert reader.offsets() == {}
        assert len(next(reader.watch(-np.inf))) == 401
        with pytest.raises(AuthError, match="write token"):
            reader.erase([500])
        if share_graph:
            assert next(reader.changes())[0] == 1
        else:
            with pytest.raises(AuthError, match="--share-graph"):
                next(reader.changes())


@pytest.mark.slow
def test_a_replica_that_is_behind_does_not_end_the_log_early(replica, deaf):
    ahead, behind = replica(), replica()
    ahead.client.update(new_node(500))
    assert [version for version, _ in behind.client.changes(follow=False)] == [1]
