"""This module keeps the update log of a single server, as an SQLite file in its state folder."""

import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from gnnserve.errors import StateError
from gnnserve.graph.history import History, Position, Receipt
from gnnserve.storage.logs.log import (
    REQUEST_LIFE_SECONDS,
    Entry,
    Extent,
    Log,
    LogUnavailableError,
    require_readable,
    with_tables,
)

# SQLite stores this number in the file's header, to mark the file as ours. It is "gnns" in ASCII.
_APPLICATION_ID = 0x676E6E73
_FIRST_SCHEMA = f"""
    CREATE TABLE log (id TEXT NOT NULL, origin INTEGER NOT NULL, trimmed INTEGER NOT NULL);
    CREATE TABLE graphs (fingerprint TEXT PRIMARY KEY, version INTEGER NOT NULL);
    CREATE TABLE notes (name TEXT PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE changes (version INTEGER PRIMARY KEY, change BLOB NOT NULL, crc INTEGER NOT NULL);
    CREATE TABLE requests (
        id TEXT PRIMARY KEY, digest BLOB NOT NULL, version INTEGER NOT NULL, time REAL NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX requests_by_time ON requests (time);
    INSERT INTO log VALUES ('', 0, 0);
    PRAGMA application_id = {_APPLICATION_ID};
"""
_SECOND_SCHEMA = """
    ALTER TABLE changes ADD COLUMN rewritten_crc INTEGER;
    CREATE TABLE offsets (
        source BLOB PRIMARY KEY, last_offset INTEGER NOT NULL, version INTEGER NOT NULL
    );
"""
# Entry i takes a log from format version i to the next one. An empty file has version 0.
_MIGRATIONS = [_FIRST_SCHEMA, _SECOND_SCHEMA]
_FORMAT_VERSION = len(_MIGRATIONS)
_MAX_IDLE_WAL_BYTES = 64 << 20


class SqliteLog(Log):
    """An `SqliteLog` has only one writer, so it keeps its head in memory and need not lock it."""

    shared = False

    def __init__(self, path: Path) -> None:
        """Open or create the log at `path`. Raise StateError if the file is not a usable log."""
        self.name = str(path)
        self._lock = threading.RLock()
        # Old receipts were last deleted at this Unix time.
        self._expired_at = 0.0
        with self._guarded():
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            try:
                self._prepare(self._db)
            except BaseException:
                self._db.close()
                raise
        extent = self.extent()
        self.trimmed = extent.trimmed
        self._head = extent.head

    def close(self) -> None:
        with self._guarded():
            self._db.close()

    def extent(self) -> Extent:
        query = "SELECT *, coalesce((SELECT max(version) FROM changes), trimmed) FROM log"
        return Extent(*self._query(query)[0])

    def begin_at(self, fingerprints: Sequence[str], version: int, history: History) -> None:
        """Begin the log at this graph, unless the log has had a change or already knows the graph.

        A log with no changes has nothing to lose, so another graph may still take it over.
        """
        extent = self.extent()
        if extent.head > extent.origin or self.version_of(fingerprints[0]) is not None:
            return
        with self._transaction() as db:
            db.execute("DELETE FROM graphs")
            rows = [(fingerprint, version) for fingerprint in fingerprints]
            db.executemany("INSERT INTO graphs VALUES (?, ?)", rows)
            values = secrets.token_hex(16), version, version
            db.execute("UPDATE log SET id = ?, origin = ?, trimmed = ?", values)
            self._replace_history(history)
        self.trimmed = version
        self._head = version

    def lock_head(self) -> AbstractContextManager[int]:
        return nullcontext(self._head)

    def receipts(self, request_ids: Sequence[str]) -> dict[str, Receipt]:
        marks = ", ".join("?" * len(request_ids))
        query = f"SELECT id, digest, version FROM requests WHERE id IN ({marks})"
        return {row[0]: Receipt(*row) for row in self._query(query, *request_ids)}

    def trim(self, version: int) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM changes WHERE version <= ?", (version,))
            db.execute("UPDATE log SET trimmed = max(trimmed, ?)", (version,))
        self.trimmed = max(self.trimmed, version)

    def purge(self) -> None:
        self._query("VACUUM")
        [(is_blocked, _, _)] = self._query("PRAGMA wal_checkpoint(TRUNCATE)")
        if is_blocked:
            raise LogUnavailableError(f"another program is reading {self.name}")

    def _stored_id(self, request_id: str) -> str:
        return request_id

    def _query(self, statement: str, *values: Any, nbytes: int = 0) -> list[Any]:
        with self._guarded():
            return self._db.execute(with_tables(statement), values).fetchall()

    def _append(
        self, entries: list[Entry], receipts: Sequence[Receipt], positions: Mapping[str, Position]
    ) -> None:
        now = time.time()
        with self._transaction() as db:
            db.executemany("INSERT INTO changes VALUES (?, ?, ?, ?)", entries)
            self._store_positions(positions)
            rows = [(*receipt, now) for receipt in receipts]
            db.executemany("INSERT INTO requests VALUES (?, ?, ?, ?)", rows)
            # Old receipts are deleted at most once a second. Without `abs`, deletion would stop for
            # a while if the system clock were set back.
            if abs(now - self._expired_at) > 1:
                db.execute("DELETE FROM requests WHERE time < ?", (now - REQUEST_LIFE_SECONDS,))
                self._expired_at = now
        self._head = entries[-1].version

    def _prepare(self, db: sqlite3.Connection) -> None:
        """Check the file's format, make commits durable, and create or migrate the tables."""
        [application] = db.execute("PRAGMA application_id").fetchone()
        [version] = db.execute("PRAGMA user_version").fetchone()
        [tables] = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
        if tables and application != _APPLICATION_ID:
            raise StateError(f"{self.name} is not a gnnserve update log")
        require_readable(self.name, version, _FORMAT_VERSION)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        # Without fullfsync, macOS may leave a commit in the drive's cache, where a power cut would
        # lose it.
        db.execute("PRAGMA fullfsync = ON")
        db.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_WAL_BYTES}")
        if migrations := "".join(_MIGRATIONS[version if tables else 0 :]):
            db.executescript(f"BEGIN; {migrations} PRAGMA user_version = {_FORMAT_VERSION}; COMMIT")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Hold the connection's lock, and turn any SQLite error into LogUnavailableError."""
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                raise LogUnavailableError(f"cannot use the log in {self.name}: {error}") from None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Run the block in a transaction, which commits on success and rolls back on an error."""
        with self._guarded(), self._db as db:
            db.execute("BEGIN IMMEDIATE")
            yield db
