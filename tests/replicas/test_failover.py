"""Replicas behind a connection pooler, and across a failover to a standby."""

from contextlib import closing

import pytest

from gnnserve_client import Client, UnavailableError
from tests.graphs import assert_exact
from tests.live.logs import new_node
from tests.postgres import PgBouncer, Postgres, execute, find_programs
from tests.waiting import wait_until


@pytest.mark.slow
def test_behind_a_pooler_reads_outlast_an_outage(
    sage, replica, postgres, database, program, monkeypatch
):
    monkeypatch.setattr("gnnserve.storage.logs.database.PATIENCE_SECONDS", 1)
    with closing(PgBouncer(program("pgbouncer"), postgres)) as pooler:
        url = pooler.url(database.rpartition("/")[2])
        a, b = replica(database=url), replica(database=url)
        with Client(a.address, retries=0) as client:
            client.update(new_node(500))
            with postgres.away():
                for _ in range(3):  # The pooler holds the first statements, and then drops them.
                    with pytest.raises(UnavailableError, match="cannot use the log") as caught:
                        client.update(new_node(501), "again")
                    assert caught.value.reason == "STORAGE_FAILED"
                wait_until(lambda: b.metric("gnnserve_lag_seconds") > 3)
                for each in (a, b):
                    assert_exact(each.predict(range(400)), sage[2])
            wait_until(lambda: a.metric("gnnserve_lag_seconds") < 1)
            assert client.update(new_node(501), "again") == 2
        wait_until(lambda: b.metric("gnnserve_graph_version") == 2)


@pytest.mark.slow
def test_a_url_with_two_hosts_follows_a_promoted_standby(sage, replica):
    with (
        closing(Postgres(find_programs())) as primary,
        closing(Postgres(find_programs(), primary)) as standby,
    ):
        # The standby is first, so a replica that took the first host to answer could not write.
        url = primary.url("postgres").replace("@127", f"@127.0.0.1:{standby.port},127")
        a, b = replica(database=url), replica(database=url)
        assert a.client.update(new_node(500), "first") == 1
        [[written]] = execute(primary.url("postgres"), "SELECT pg_current_wal_lsn()")
        caught_up = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
        wait_until(lambda: execute(standby.url("postgres"), caught_up, written)[0][0])

        primary.stop()
        with pytest.raises(UnavailableError, match="cannot use the log"):
            a.client.update(new_node(501), "second")
        assert_exact(b.predict(range(400)), sage[2])
        assert execute(standby.url("postgres"), "SELECT pg_promote()") == [(True,)]

        assert b.client.update(new_node(500), "first") == 1
        assert a.client.update(new_node(501), "second") == 2
        wait_until(lambda: b.metric("gnnserve_graph_version") == 2)
        assert a.client.ids()[400:] == b.client.ids()[400:] == [500, 501]
        assert execute(standby.url("postgres"), "SELECT head FROM gnnserve_log") == [(2,)]
