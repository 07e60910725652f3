"""This module keeps a connection to PostgreSQL that reconnects itself and never waits for ever."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from gnnserve.errors import ConfigError
from gnnserve.storage.logs.log import LogUnavailableError

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise ConfigError("--database needs psycopg: pip install 'gnnserve[postgres]'") from None

# The database has `PATIENCE_SECONDS` to answer a statement. A statement that moves much data gets
# extra time: as long as its bytes would take at `_SLOWEST_BYTES_A_SECOND`.
PATIENCE_SECONDS = 8.0
_SLOWEST_BYTES_A_SECOND = 4 << 20
# The background threads wake this often, to check for a missed deadline or for `close`.
_TICK_SECONDS = 0.25

# The URL may override any of these connection parameters.
_DEFAULTS = {
    "application_name": "gnnserve",
    "connect_timeout": "3",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    # If the URL lists several hosts, this setting picks the primary.
    "target_session_attrs": "read-write",
}
# Every new connection runs these statements. A replica locks the log while it writes, so one that
# froze in the middle of a transaction would block every other writer. The idle timeout ends such a
# transaction, which releases the lock.
_SESSION = """
    SET default_transaction_isolation = 'read committed';
    SET lock_timeout = '5s';
    SET idle_in_transaction_session_timeout = '20s';
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off';
"""
_IDLE = psycopg.pq.TransactionStatus.IDLE

Connection = psycopg.Connection[tuple[Any, ...]]


class _ConnectionLostError(LogUnavailableError):
    """The connection broke. The database itself may be well."""


class _PendingStatement(NamedTuple):
    """A statement is waiting on `socket` for an answer, which is due by `deadline`."""

    socket: socket.socket
    deadline: float


class Database:
    """A `Database` runs statements on one connection. Any thread may use it.

    When the database fails, the methods raise LogUnavailableError, whose message holds no password.
    """

    def __init__(self, url: str) -> None:
        """Parse the URL, and raise ConfigError if it is not valid. The first statement connects."""
        try:
            self._parameters: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            # The original error is hidden, because it would quote the URL and so its password.
            raise ConfigError(
                "--database has a parameter or a %-escape that is not valid"
            ) from None
        # psycopg gives text as bytes if the database's encoding is SQL_ASCII. Asking for UTF-8
        # makes it give strings for every database.
        self._parameters["client_encoding"] = "UTF8"
        self.name = _url_without_secrets(self._parameters)
        # This lock is held for one statement, or for a whole transaction.
        self._lock = threading.RLock()
        self._connection: Connection | None = None
        # This duplicate of the connection's socket lets another thread shut the connection down.
        self._socket: socket.socket | None = None
        # After a failure to connect, callers get the same message until `_retry_at`.
        self._connect_failure = ""
        self._retry_at = 0.0
        # This is the statement that is waiting for an answer, if any. The thread that enforces
        # deadlines reads it without the lock, because the waiting statement holds the lock.
        self._pending: _PendingStatement | None = None
        self._closed = threading.Event()
        _start_thread(self._enforce_deadlines)

    def close(self) -> None:
        """Disconnect for good, and stop the background threads. A waiting statement is cut off."""
        self._closed.set()
        with self._lock:
            self._disconnect()

    def execute(self, statement: str, values: Sequence[Any] = (), nbytes: int = 0) -> list[Any]:
        """Run a statement, which sends or fetches about `nbytes`, and return its rows.

        A connection may have broken while it lay idle, for example because the database restarted.
        If a statement outside a transaction finds the connection broken, the statement is therefore
        tried once more, on a new connection.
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
        """Run the `with` block in a transaction, which an error in the block rolls back.

        If the commit itself fails, the caller cannot know whether the transaction took effect.
        """
        with self._lock:
            self.execute("BEGIN")
            try:
                yield
            except BaseException:
                self._disconnect()
                raise
            self.execute("COMMIT")

    def listen(self, channel: str, on_notice: Callable[[str], None]) -> None:
        """Call `on_notice` with the payload of each NOTIFY on a channel, until `close`.

        The listener has a thread and a connection of its own. Notifications that are sent while
        that connection is down are lost.
        """

        def keep_listening() -> None:
            while not self._closed.is_set():
                with suppress(psycopg.Error), self._open() as connection:
                    connection.execute(f'LISTEN "{channel}"')
                    while not self._closed.is_set():
                        for notice in connection.notifies(timeout=_TICK_SECONDS):
                            on_notice(notice.payload)
                self._closed.wait(2 * _TICK_SECONDS)

        _start_thread(keep_listening)

    def _open(self) -> Connection:
        return psycopg.connect(autocommit=True, **self._parameters)

    def _execute_once(
        self, statement: str, values: Sequence[Any] = (), nbytes: int = 0
    ) -> list[Any]:
        """Run a statement on the open connection. A failure disconnects, and so rolls back."""
        connection = self._connection
        assert connection and self._socket
        deadline = time.monotonic() + PATIENCE_SECONDS + nbytes / _SLOWEST_BYTES_A_SECOND
        self._pending = _PendingStatement(self._socket, deadline)
        try:
            cursor = connection.execute(statement, values or None, binary=bool(values))
            return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            kind = _ConnectionLostError if connection.broken else LogUnavailableError
            self._disconnect()
            if time.monotonic() > deadline:
                raise LogUnavailableError(self._failure_message("it does not answer")) from None
            raise kind(self._failure_message(error)) from None
        finally:
            self._pending = None

    def _connect(self) -> None:
        """Log in and set the session up, or raise LogUnavailableError if either step fails.

        A login alone does not show that the database is up, because a connection pooler may accept
        the login with no database behind it. The session's statements do have to reach the
        database.
        """
        if self._closed.is_set():
            raise LogUnavailableError(self._failure_message("it is closed"))
        started = time.monotonic()
        if started < self._retry_at:
            raise LogUnavailableError(self._connect_failure)
        try:
            self._connection = self._open()
            self._socket = socket.socket(fileno=os.dup(self._connection.fileno()))
            self._execute_once(_SESSION)
        except (psycopg.Error, OSError, LogUnavailableError) as error:
            self._disconnect()
            if isinstance(error, LogUnavailableError):
                self._connect_failure = str(error)
            else:
                self._connect_failure = self._failure_message(error)
            # Other callers may have been waiting for the lock during this failed attempt, and
            # should not each repeat a slow failure. Until `_retry_at`, they get the same error at
            # once. That pause lasts as long as this attempt took, up to one second.
            now = time.monotonic()
            self._retry_at = now + min(now - started, 1)
            raise LogUnavailableError(self._connect_failure) from None

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        if self._socket:
            self._socket.close()
        self._connection = None
        self._socket = None

    def _enforce_deadlines(self) -> None:
        """Cut off a statement that is overdue, or that is still waiting when `close` is called.

        Shutting down the connection's socket makes the statement fail at once.

        This method runs on a thread of its own. It is needed because libpq has no timeout for a
        server that accepts a statement and then freezes.
        """
        while not self._closed.wait(_TICK_SECONDS) or self._pending:
            pending = self._pending
            if pending and (time.monotonic() > pending.deadline or self._closed.is_set()):
                with suppress(OSError):
                    pending.socket.shutdown(socket.SHUT_RDWR)

    def _failure_message(self, cause: object) -> str:
        """Return the user's message for a failure, with only the first line of its cause."""
        line = " ".join(str(cause).partition("\n")[0].split())
        return f"cannot use the log in {self.name}: {line}"


def _url_without_secrets(parameters: dict[str, Any]) -> str:
    address = parameters.get("host", "")
    if port := parameters.get("port"):
        address = f"{address}:{port}"
    return f"postgresql://{address}/{parameters.get('dbname', '')}"


def _start_thread(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name="gnnserve-database", daemon=True).start()
