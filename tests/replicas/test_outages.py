"""A database that is away, frozen or restored, and a password that is never shown."""

import os
import sys
from pathlib import Path

import pytest

import gnnserve
from gnnserve.storage.logs.database import Database
from gnnserve.storage.logs.log import LogUnavailableError
from gnnserve_client import Client, UnavailableError
from tests.graphs import assert_exact
from tests.live.logs import Log, new_node
from tests.postgres import PASSWORD
from tests.servers import Command, cli, fetch
from tests.waiting import run, wait_until

SECRET = PASSWORD.partition("/")[0]


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["away", "frozen"])
def test_reads_go_on_writes_fail_and_all_resumes(sage, replica, postgres, outage, monkeypatch):
    monkeypatch.setattr("gnnserve.storage.logs.database.PATIENCE_SECONDS", 2)
    a, b = replica(), replica()
    with Client(a.address, retries=0) as client:
        client.update(new_node(500))
        with getattr(postgres, outage)():
            with pytest.raises(UnavailableError, match="cannot use the log") as caught:
                client.update(new_node(501), "again")
            assert caught.value.reason == "STORAGE_FAILED"
            wait_until(lambda: a.metric("gnnserve_lag_seconds") > 3)
            assert client.is_serving()
            assert client.predict([500]).graph_version == 1
            assert_exact(b.predict(range(400)), sage[2])
        wait_until(lambda: a.metric("gnnserve_lag_seconds") < 1)
        assert client.update(new_node(501), "again") == 2
    wait_until(lambda: b.metric("gnnserve_graph_version") == 2)


def test_a_commit_whose_answer_is_lost_is_found_by_the_retry(replica, monkeypatch):
    served, execute, lost = replica(), Database.execute, []

    def lose_the_first_commit(self, statement, *rest):
        rows = execute(self, statement, *rest)
        if statement == "COMMIT" and not lost:
            lost.append(statement)
            raise LogUnavailableError("the connection broke")
        return rows

    monkeypatch.setattr(Database, "execute", lose_the_first_commit)
    assert served.client.update(new_node(500)) == 1
    assert lost
    assert served.client.update(new_node(501)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("written_since", [0, 2])
def test_a_replica_stops_if_the_database_has_lost_its_changes(
    deaf, replica, database, tmp_path, written_since
):
    ahead = replica(state_dir=tmp_path, compact_after=2)
    for id in (500, 501):
        ahead.client.update(new_node(id))
    wait_until(lambda: not ahead.metric("gnnserve_uncompacted_changes"))
    Log(tmp_path, database).execute(  # as a restore does, or a failover to a standby that lagged
        "DELETE FROM {changes} WHERE version > 1; UPDATE {log} SET head = 1"
    )
    other = replica()
    for id in range(written_since):
        other.client.update(new_node(600 + id))

    with pytest.raises(UnavailableError):
        ahead.client.update(new_node(502))
    with pytest.raises(gnnserve.GnnServeError, match="has lost changes"):
        ahead.server.wait()
    ahead.close()
    with pytest.raises(gnnserve.StateError, match="empty --state-dir"):
        replica(state_dir=tmp_path)
    assert replica().client.ids()[400:] == [500, 600, 601][: 1 + written_since]


@pytest.mark.slow
@pytest.mark.parametrize("written_since", [0, 2])
def test_so_does_one_that_started_from_a_snapshot(deaf, replica, database, tmp_path, written_since):
    first = replica(state_dir=tmp_path)
    for id in (500, 501):
        first.client.update(new_node(id))
    ahead, log = replica(Path(first.client.snapshot())), Log(tmp_path, database)
    log.execute("DELETE FROM {changes} WHERE version > 1; UPDATE {log} SET head = 1")
    for id in range(written_since):
        replica().client.update(new_node(600 + id))
    with pytest.raises(UnavailableError):
        ahead.client.update(new_node(502))
    with pytest.raises(gnnserve.GnnServeError, match="has lost changes"):
        ahead.server.wait()
    assert log.execute("SELECT head FROM {log}") == [(1 + written_since,)]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("request_id", [None, "its own"])
def test_a_client_follows_a_log_that_has_gone_back_once_it_writes(replica, postgres, request_id):
    old = replica()
    with Client(old.address) as client:
        assert [client.update(new_node(id)) for id in (500, 501)] == [1, 2]
        old.close()
        replica(database=postgres.create(), port=int(old.address.rpartition(":")[2]))
        assert client.predict([0], min_version=0).graph_version == 0
        assert client.update(new_node(600), request_id) == client.predict([600]).graph_version == 1


@pytest.mark.slow
def test_a_restart_of_the_database_between_two_writes_goes_unseen(deaf, replica, postgres):
    with Client(replica().address, retries=0) as client:
        client.update(new_node(500))
        with postgres.away():
            pass
        assert client.update(new_node(501)) == 2


def test_a_log_that_is_being_restored_is_only_away(deaf, replica, database, tmp_path):
    log = Log(tmp_path, database)
    with Client(replica().address, retries=0) as client:
        log.execute("CREATE TABLE saved AS TABLE {log}; DELETE FROM {log}")
        with pytest.raises(UnavailableError, match="during a restore"):
            client.update(new_node(500))
        log.execute("INSERT INTO {log} TABLE saved")
        assert client.update(new_node(500)) == 1


@pytest.mark.slow
def test_the_password_reaches_no_log_error_or_metric(sage_bundle, postgres, database):
    with Command("serve", sage_bundle, env={"GNNSERVE_DATABASE": database}) as served:
        with postgres.away():
            with pytest.raises(UnavailableError) as caught:
                served.client.update(new_node(500))
            served.wait_for("cannot follow the log")
        served.wait_for("following the log again")
        metrics = fetch(f"http://{served.metrics_address}/metrics")
        shown = f"{caught.value} {served.client.describe()} {metrics} {served.output}"
    assert f"127.0.0.1:{postgres.port}" in shown
    assert SECRET not in shown


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://gnnserve:{secret}@{place}/postgres", "password authentication failed"),
        ("postgresql://{place}/postgres?user=gnnserve&password={secret}", "authentication failed"),
        ("postgresql://gnnserve:{secret}@{place}/postgres?nonsense=1", "parameter"),
        ("postgresql://gnnserve:{secret}%zz@{place}/postgres", "%-escape"),
        ("postgresql://gnnserve:a@{secret}@{place}/postgres", "%-escaped"),
        ("postgresql://gnnserve:a/{secret}@{place}/postgres", "%-escaped"),
        ("mysql://gnnserve:{secret}@{place}/postgres", "must be postgresql://"),
    ],
)
def test_a_bad_url_says_why_and_does_not_show_the_password(replica, postgres, url, message):
    with pytest.raises(gnnserve.GnnServeError, match=message) as caught:
        replica(database=url.format(secret=SECRET, place=f"127.0.0.1:{postgres.port}"))
    assert SECRET not in str(caught.getrepr(style="native")).rpartition("Error:")[2]
    assert caught.value.__cause__ is None


def test_the_password_may_come_from_the_environment_and_help_hides_the_url(postgres, database):
    url = f"postgresql://gnnserve@{database.partition('@')[2]}"
    env = os.environ | {"PGPASSWORD": PASSWORD, "GNNSERVE_DATABASE": url + "\n"}
    assert "has no log" in cli("trim", 0, env=env).stderr
    helped = cli("serve", "--help", env=env | {"GNNSERVE_DATABASE": database})
    assert "--database" in helped.stdout
    assert SECRET not in helped.stdout
    assert cli("serve", database).stderr.endswith("URL must follow --database\n")


@pytest.mark.slow
def test_without_psycopg_it_names_the_extra():
    script = "import sys; sys.modules['psycopg'] = None; from gnnserve.cli import main; main()"
    finished = run(sys.executable, "-c", script, "trim", 0, "--database", "postgresql:///absent")
    assert finished.returncode
    assert "pip install 'gnnserve[postgres]'" in finished.stderr


@pytest.mark.slow_after_first
@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_the_databases_encoding_does_not_matter(replica, postgres, encoding):
    """initdb chooses SQL_ASCII wherever the locale is C, as in many containers."""
    database = postgres.create("template0", f"ENCODING '{encoding}' LOCALE 'C'")
    first, second = replica(database=database), replica(database=database)
    for each in (first, second):
        assert each.client.update(new_node(500), "Łódź") == 1
    assert second.client.ids()[-1] == 500
