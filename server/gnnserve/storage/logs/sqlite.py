"""The update log of one server, in its state folder."""

import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from gnnserve.errors import StateError
from gnnserve.storage.logs.log import (
    REQUEST_LIFE_SECONDS,
    Entry,
    Extent,
    Log,
    LogUnavailableError,
    Receipt,
    require_readable,
    with_tables,
)

_APPLICATION_ID, _FORMAT_VERSION = 0x676E6E73, 1
_SCHEMA = f"""
    BEGIN;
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
    PRAGMA user_version = {_FORMAT_VERSION};
    COMMIT;
"""
_MAX_IDLE_WAL_BYTES = 64 << 20


class SqliteLog(Log):
    shared = False

    def __init__(self, path: Path) -> None:
        self.name, self._lock, self._expired_at = str(path), threading.Lock(), 0.0
        with self._guarded():
            self._db = db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            try:
                self._prepare(db)
            except BaseException:
                db.close()
                raise
        _, _, self.trimmed, self._head = self.extent()

    def close(self) -> None:
        with self._guarded():
            self._db.close()

    def extent(self) -> Extent:
        query = "SELECT *, coalesce((SELECT max(version) FROM changes), trimmed) FROM log"
        return Extent(*self._query(query)[0])

    def begin_at(self, fingerprints: Sequence[str], version: int) -> None:
        """It is bound only by its first change, as until then nothing can be lost."""
        extent = self.extent()
        if extent.head > extent.origin or self.version_of(fingerprints[0]) is not None:
            return
        with self._transaction() as db:
            db.execute("DELETE FROM graphs")
            rows = [(fingerprint, version) for fingerprint in fingerprints]
            db.executemany("INSERT INTO graphs VALUES (?, ?)", rows)
            values = secrets.token_hex(16), version, version
            db.execute("UPDATE log SET id = ?, origin = ?, trimmed = ?", values)
        self.trimmed = self._head = version

    def at_head(self) -> AbstractContextManager[int]:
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

    def _query(self, statement: str, *values: Any, nbytes: int = 0) -> list[Any]:
        with self._guarded():
            return self._db.execute(with_tables(statement), values).fetchall()

    def _append(self, entries: list[Entry], receipts: Sequence[Receipt]) -> None:
        now = time.time()
        with self._transaction() as db:
            db.executemany("INSERT INTO changes VALUES (?, ?, ?)", entries)
            db.executemany(
                "INSERT INTO requests VALUES (?, ?, ?, ?)", [(*each, now) for each in receipts]
            )
            if abs(now - self._expired_at) > 1:
                db.execute("DELETE FROM requests WHERE time < ?", (now - REQUEST_LIFE_SECONDS,))
                self._expired_at = now
        self._head = entries[-1].version

    def _prepare(self, db: sqlite3.Connection) -> None:
        [application], [version], [tables] = (
            db.execute(query).fetchone()
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if tables and application != _APPLICATION_ID:
            raise StateError(f"{self.name} is not a gnnserve update log")
        require_readable(self.name, version, _FORMAT_VERSION)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # or macOS leaves a commit in the drive's cache
        db.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_WAL_BYTES}")
        if not tables:
            db.executescript(_SCHEMA)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                raise LogUnavailableError(f"cannot use the log in {self.name}: {error}") from None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._guarded(), self._db as db:  # which commits, or rolls back
            db.execute("BEGIN IMMEDIATE")
            yield db
