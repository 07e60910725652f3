"""Each event of a queue is applied once."""

from pathlib import Path

import pytest

import gnnserve
from gnnserve_client import Change, InvalidRequestError, UnknownNodeError
from tests.live.logs import compacted
from tests.servers import ServedBundle, cli


def pay():
    return Change().add_edges([0], [1])


def num_edges(served):
    return served.client.describe().edge_types["node", "to", "node"].num_edges


def test_an_offset_at_or_below_the_stored_one_is_a_repeat(bundle, log, connect):
    with ServedBundle(bundle, **log.flags) as served:
        client, before = connect(served.address), num_edges(served)
        assert client.offsets() == {}
        versions = [client.update(pay(), source="a", offset=offset) for offset in (0, 0, 5, 3, 5)]
        assert versions == [1, 1, 2, 2, 2]
        assert client.update(pay(), source="é\0'", offset=1) == 3
        assert client.update(Change(), source="a", offset=2**63 - 1) == 4
        assert client.offsets() == {"a": 2**63 - 1, "é\0'": 1}
        assert num_edges(served) == before + 3


def test_copies_that_arrive_together_are_applied_once(bundle, log, pool):
    with ServedBundle(bundle, **log.flags) as served:
        for offset in range(5):
            where = {"source": "a", "offset": offset}
            copies = [pool.submit(served.client.update, pay(), **where) for _ in range(8)]
            assert {copy.result() for copy in copies} == {offset + 1}


def test_a_refused_change_stores_no_offset(bundle, log):
    with ServedBundle(bundle, **log.flags) as served:
        with pytest.raises(UnknownNodeError):
            served.client.update(Change().add_edges([0], [-1]), source="a", offset=1)
        assert served.client.offsets() == {}


def test_a_batch_that_is_partly_applied_is_refused(bundle, log):
    with ServedBundle(bundle, **log.flags) as served:
        served.client.update(pay(), source="a", first_offset=10, offset=19)
        with pytest.raises(InvalidRequestError, match="Go on from 20") as caught:
            served.client.update(pay(), source="a", first_offset=10, offset=25)
        assert caught.value.reason == "OFFSET_OVERLAP"
        assert served.client.update(pay(), source="a", first_offset=10, offset=15) == 1
        assert served.client.update(pay(), source="a", first_offset=20, offset=25) == 2


@pytest.mark.parametrize(
    "given",
    [
        {"source": "a"},
        {"offset": 1},
        {"source": "", "offset": 1},
        {"source": "a", "offset": -1},
        {"source": "a", "offset": 1.5},
        {"source": "a", "offset": 1, "first_offset": 2},
        {"source": "a" * 257, "offset": 1},
    ],
)
def test_faulty_offsets_are_refused(sage_server, given):
    with pytest.raises(InvalidRequestError, match=r"source|offset"):
        sage_server.client.update(pay(), **given)


def test_offsets_and_request_ids_outlast_compaction_trimming_and_a_restore(
    bundle, log, tmp_path, request
):
    def send_all(served):
        assert served.client.update(pay(), source="a", offset=41) == 1
        assert [served.client.update(pay(), f"payment-{n}") for n in (2, 3)] == [2, 3]
        assert served.client.offsets() == {"a": 41}
        return num_edges(served)

    with ServedBundle(bundle, compact_after=3, **log.flags) as served:
        expected = send_all(served)
        compacted(served)
        snapshot = Path(served.client.snapshot())
    if log.database:
        assert cli("trim", 3, "--database", log.database).returncode == 0
    with ServedBundle(snapshot, **log.flags) as served:
        assert send_all(served) == expected
    database = log.database and request.getfixturevalue("postgres").create()
    with ServedBundle(snapshot, state_dir=tmp_path / "new", database=database) as served:
        assert send_all(served) == expected
        with pytest.raises(InvalidRequestError, match="another change"):
            served.client.update(pay().remove_nodes([5]), "payment-2")


@pytest.mark.slow
def test_a_snapshot_has_the_changes_that_its_offsets_stand_for(replica, deaf, tmp_path):
    ahead, behind = replica(), replica(state_dir=tmp_path / "behind")
    ahead.client.update(pay(), source="a", offset=7)
    assert behind.client.offsets() == {"a": 7}
    snapshot = Path(behind.client.snapshot())
    assert gnnserve.load_graph(snapshot)[0].num_edges == num_edges(ahead)
    assert behind.client.update(pay(), source="a", offset=7) == 1
