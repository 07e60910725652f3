"""A connection to PostgreSQL that comes back by itself, and never waits for good."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from gnnserve.errors import ConfigError
from gnnserve.storage.logs.log import LogUnavailableError

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise ConfigError("--database needs psycopg: pip install 'gnnserve[postgres]'") from None

PATIENCE_SECONDS = 8.0  # for an answer, besides the time that its bytes take
_SLOWEST_BYTES_A_SECOND = 4 << 20
_TICK_SECONDS = 0.25

_DEFAULTS = {  # which the URL may override
    "application_name": "gnnserve",
    "connect_timeout": "3",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "target_session_attrs": "read-write",  # so that of several hosts, the primary is found
}
_SESSION = """
    SET default_transaction_isolation = 'read committed';
    SET lock_timeout = '5s';
    SET idle_in_transaction_session_timeout = '20s';  -- frees the head from a replica that froze
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off';
"""
_IDLE = psycopg.pq.TransactionStatus.IDLE

Connection = psycopg.Connection[tuple[Any, ...]]


class _ConnectionLostError(LogUnavailableError):
    """The connection broke. The database itself may be well."""


class Database:
    """Any thread may use it. Its methods raise LogUnavailableError, which holds no password."""

    def __init__(self, url: str) -> None:
        """It connects on first use. Raises ConfigError."""
        try:
            self._parameters: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except (psycopg.Error, ValueError):  # whose message would quote it
            raise ConfigError(
                "--database has a parameter or a %-escape that is not valid"
            ) from None
        # From a database whose encoding is SQL_ASCII, psycopg would otherwise give text as bytes.
        self._parameters["client_encoding"] = "UTF8"
        host, port, name = (self._parameters.get(key, "") for key in ("host", "port", "dbname"))
        self.name = f"postgresql://{host}{f':{port}' * bool(port)}/{name}"
        self._lock = threading.RLock()  # held for a statement, or for a whole transaction
        self._connection: Connection | None = None
        self._failure = "", 0.0  # of the last attempt to connect, and until when it stands
        self._wait: tuple[socket.socket, float] | None = None  # for an answer, and its deadline
        self._socket: socket.socket | None = None  # a copy of the connection's
        self._closed = threading.Event()
        self._start(self._cut_off_silence)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._disconnect()

    def execute(self, statement: str, values: Sequence[Any] = (), nbytes: int = 0) -> list[Any]:
        """Run a statement, which sends or fetches about `nbytes`, and return its rows.

        A connection may have broken while it lay idle, and the database may be back already. So a
        statement outside a transaction gets one more try, on a new connection.
        """
        with self._lock:
            if self._connection and self._connection.info.transaction_status == _IDLE:
                with suppress(_ConnectionLostError):
                    return self._execute_once(statement, values, nbytes)
            if not self._connection:
                self._connect()
            return self._execute_once(statement, values, nbytes)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If the commit itself fails, nobody here can know whether it took effect."""
        with self._lock:
            self.execute("BEGIN")
            try:
                yield
            except BaseException:
                self._disconnect()
                raise
            self.execute("COMMIT")

    def listen(self, channel: str, on_notice: Callable[[str], None]) -> None:
        """On a thread and a connection of its own. Notices are lost while that is down."""

        def keep_listening() -> None:
            while not self._closed.is_set():
                with suppress(psycopg.Error), self._open() as connection:
                    connection.execute(f'LISTEN "{channel}"')
                    while not self._closed.is_set():
                        for notice in connection.notifies(timeout=_TICK_SECONDS):
                            on_notice(notice.payload)
                self._closed.wait(2 * _TICK_SECONDS)

        self._start(keep_listening)

    def _open(self) -> Connection:
        return psycopg.connect(autocommit=True, **self._parameters)

    def _execute_once(
        self, statement: str, values: Sequence[Any] = (), nbytes: int = 0
    ) -> list[Any]:
        """Use the open connection. Any failure closes it, which also rolls back."""
        connection = self._connection
        assert connection and self._socket
        deadline = time.monotonic() + PATIENCE_SECONDS + nbytes / _SLOWEST_BYTES_A_SECOND
        self._wait = self._socket, deadline
        try:
            cursor = connection.execute(statement, values or None, binary=bool(values))
            return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            kind = _ConnectionLostError if connection.broken else LogUnavailableError
            self._disconnect()
            if time.monotonic() > deadline:
                raise LogUnavailableError(self._explained("it does not answer")) from None
            raise kind(self._explained(error)) from None
        finally:
            self._wait = None

    def _connect(self) -> None:
        """Log in and set the session up. A pooler may accept the login with no database behind."""
        if self._closed.is_set():
            raise LogUnavailableError(self._explained("it is closed"))
        message, until = self._failure
        if (started := time.monotonic()) < until:
            raise LogUnavailableError(message)
        try:
            self._connection = self._open()
            self._socket = socket.socket(fileno=os.dup(self._connection.fileno()))
            self._execute_once(_SESSION)
        except (psycopg.Error, OSError, LogUnavailableError) as error:
            self._disconnect()
            ours = isinstance(error, LogUnavailableError)
            message = str(error) if ours else self._explained(error)
            # Those who have queued behind a slow failure need not each repeat it.
            now = time.monotonic()
            self._failure = message, now + min(now - started, 1)
            raise LogUnavailableError(message) from None

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        if self._socket:
            self._socket.close()
        self._connection = self._socket = None

    def _cut_off_silence(self) -> None:
        """libpq has no limit for a server that takes a statement and then freezes."""
        while not self._closed.wait(_TICK_SECONDS) or self._wait:
            if (wait := self._wait) and (time.monotonic() > wait[1] or self._closed.is_set()):
                with suppress(OSError):
                    wait[0].shutdown(socket.SHUT_RDWR)

    def _explained(self, cause: object) -> str:
        line = " ".join(str(cause).partition("\n")[0].split())
        return f"cannot use the log in {self.name}: {line}"

    def _start(self, duty: Callable[[], None]) -> None:
        threading.Thread(target=duty, name="gnnserve-database", daemon=True).start()
