"""A real PostgreSQL and a real PgBouncer, on free loopback ports. Both ask for a password."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psycopg

from tests.waiting import PATIENCE_SECONDS, free_ports, run, wait_until

PASSWORD = "hunter2/@horse"


def find_programs():
    """Their folder. Debian keeps them off the PATH."""
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    return next((Path(each).resolve().parent for each in found if each), None)


def execute(url, statement, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else []


class _Service:
    """A program with a folder and a port of its own, which a test starts and stops."""

    _crash_signal = signal.SIGKILL

    def __init__(self):
        [self.port] = free_ports(1)
        self._folder = Path(tempfile.mkdtemp(prefix="gnnserve-postgres-"))
        self._as_user = []
        if os.getuid() == 0:  # Neither PostgreSQL nor PgBouncer will run as root.
            # subprocess's own `user=` makes it fork, and gRPC's fork handler aborts the child if
            # another thread is inside gRPC. Without it, subprocess runs no fork handler.
            nobody = pwd.getpwnam("nobody")
            ids = f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}"
            self._as_user = ["setpriv", *ids, "--clear-groups"]
            shutil.chown(self._folder, "nobody")

    def url(self, name):
        return f"postgresql://gnnserve:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{name}"

    def _run(self, *command):
        finished = run(*self._as_user, *command, cwd=self._folder)
        assert finished.returncode == 0, finished.stderr

    def _start(self, *command):
        def answers():
            assert self._process.poll() is None, (self._folder / "log").read_text()
            with suppress(psycopg.OperationalError):
                return execute(self.url("postgres"), "SELECT 1")

        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*self._as_user, *command], stdout=log, stderr=log, cwd=self._folder
            )
        wait_until(answers)

    def stop(self):
        """As in a crash: nothing is rolled back or flushed, and the next start recovers."""
        self._process.send_signal(self._crash_signal)
        self._process.wait(PATIENCE_SECONDS)

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)


class PgBouncer(_Service):
    """A pooler in session mode, before every database of one server."""

    def __init__(self, program, postgres):
        super().__init__()
        (self._folder / "users").write_text(f'"gnnserve" "{PASSWORD}"\n')
        (self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "pool_mode = session\nauth_type = scram-sha-256\nauth_file = users\n"
            "server_login_retry = 1\n"
        )
        self._start(program, "pgbouncer.ini")


class Postgres(_Service):
    _crash_signal = signal.SIGQUIT  # SIGKILL would leave its child processes behind.

    def __init__(self, programs, primary=None):
        """With a `primary`, it is a standby of that server."""
        super().__init__()
        self._programs, self._serial = programs, itertools.count()
        if primary:
            options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--pgdata=data"]
            self._run(programs / "pg_basebackup", "--dbname", primary.url("postgres"), *options)
        else:
            (self._folder / "password").write_text(PASSWORD)
            options = ["--username=gnnserve", "--pwfile=password", "--auth=scram-sha-256"]
            self._run(programs / "initdb", "--no-locale", "-Eutf8", "--no-sync", *options, "data")
        self.start()

    def create(self, template="template1", options=""):
        """A new database's URL."""
        name = f"test_{next(self._serial)}"
        execute(self.url("postgres"), f"CREATE DATABASE {name} TEMPLATE {template} {options}")
        return self.url(name)

    def start(self):
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._start(self._programs / "postgres", "-D", "data", *where)

    @contextmanager
    def away(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Connections stay open, and nothing answers on them."""
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'gnnserve'"
        pids = [self._process.pid, *(pid for [pid] in execute(self.url("postgres"), query))]

        def send(number):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

        send(signal.SIGSTOP)
        try:
            yield
        finally:
            send(signal.SIGCONT)
