"""The update log that replicas share, in PostgreSQL.

A writer locks the log's one row, which holds the head. So versions are given in the order that
they commit, with no gap, which a sequence would not ensure.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from gnnserve.errors import StateError
from gnnserve.storage.logs.database import Database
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

_FORMAT_VERSION = 1
_CREATION_LOCK = 0x676E6E73
_SCHEMA = """
    CREATE TABLE {log} (
        format_version integer NOT NULL,
        id text NOT NULL,
        origin bigint NOT NULL,
        trimmed bigint NOT NULL,
        head bigint NOT NULL
    );
    CREATE TABLE {graphs} (fingerprint text PRIMARY KEY, version bigint NOT NULL);
    CREATE TABLE {notes} (name text PRIMARY KEY, json text NOT NULL);
    CREATE TABLE {changes} (version bigint PRIMARY KEY, change bytea NOT NULL, crc bigint NOT NULL);
    CREATE TABLE {requests} (
        id bytea PRIMARY KEY,
        digest bytea NOT NULL,
        version bigint NOT NULL,
        time double precision NOT NULL
    );
    CREATE INDEX ON {requests} (time);
"""
_EXTENT = """
    SELECT id, origin, trimmed, head, (SELECT crc FROM {changes} WHERE version = ?) FROM {log}
"""
_NOW = "extract(epoch FROM now())::double precision"  # one clock for every replica
_APPEND = f"""
    WITH changed AS (
        INSERT INTO {{changes}} SELECT * FROM unnest(?::bigint[], ?::bytea[], ?::bigint[])
    ), requested AS (
        INSERT INTO {{requests}} SELECT *, {_NOW} FROM unnest(?::bytea[], ?::bytea[], ?::bigint[])
    )
    UPDATE {{log}} SET head = ? RETURNING pg_notify('gnnserve_' || id, head::text)::text
"""
_EXPIRE = f"""
    DELETE FROM {{requests}} WHERE id IN (
        SELECT id FROM {{requests}} WHERE time < {_NOW} - {REQUEST_LIFE_SECONDS} LIMIT ?
    )
"""
_DELETED_AT_ONCE = 20_000
_DELETION_BYTES = 64 << 20  # for the time that those may take


class PostgresLog(Log):
    shared = True

    def __init__(self, url: str, *, create: bool = True) -> None:
        """Raises ConfigError or StateError."""
        self._db = Database(url)
        self.name, self._expired_at = self._db.name, 0.0
        self._id = ""
        self._relied_on: tuple[int, int | None] = 0, None  # the newest version, and its CRC
        self._appended: list[Entry] = []  # in the open transaction
        try:
            self._prepare(create)
            self.extent()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def extent(self) -> Extent:
        return self._extent("")

    def begin_at(self, fingerprints: Sequence[str], version: int) -> None:
        """The first replica binds it, as that may be serving its graph already."""
        with self._db.transaction():
            if not self._extent("FOR UPDATE").id:
                self.add_graph(fingerprints, version)
                self._query(
                    "UPDATE {log} SET id = ?, origin = ?, trimmed = ?, head = ?",
                    secrets.token_hex(16),
                    *[version] * 3,
                )
        self.extent()

    @contextmanager
    def at_head(self) -> Iterator[int]:
        self._appended = []
        with self._db.transaction():
            yield self._extent("FOR UPDATE").head
        self._saw(self._appended)

    def receipts(self, request_ids: Sequence[str]) -> dict[str, Receipt]:
        query = "SELECT id, digest, version FROM {requests} WHERE id = ANY(?::bytea[])"
        rows = self._query(query, [each.encode() for each in request_ids])
        return {id.decode(): Receipt(id.decode(), *rest) for id, *rest in rows}

    def trim(self, version: int) -> None:
        self._query("UPDATE {log} SET trimmed = greatest(trimmed, ?)", version)
        [[first]] = self._query("SELECT coalesce(min(version), ?) FROM {changes}", version)
        for start in range(first, version + 1, _DELETED_AT_ONCE):
            last = min(start + _DELETED_AT_ONCE - 1, version)
            statement = "DELETE FROM {changes} WHERE version BETWEEN ? AND ?"
            self._query(statement, start, last, nbytes=_DELETION_BYTES)
        self.extent()

    def watch(self, on_append: Callable[[int], None]) -> None:
        def on_notice(head: str) -> None:
            if head.isdecimal():
                on_append(int(head))

        self._db.listen(f"gnnserve_{self._id}", on_notice)

    def rely_on(self, version: int) -> None:
        if version > self._relied_on[0]:
            self._relied_on = version, self.crc_of(version)

    def _query(self, statement: str, *values: Any, nbytes: int = 0) -> list[Any]:
        return self._db.execute(_spelled(statement), values, nbytes)

    def _append(self, entries: list[Entry], receipts: Sequence[Receipt]) -> None:
        rows = [(each.request_id.encode(), *each[1:]) for each in receipts]
        columns = [[row[at] for row in table] for table in (entries, rows) for at in range(3)]
        nbytes = sum(len(each.change) for each in entries)
        self._query(_APPEND, *columns, entries[-1].version, nbytes=nbytes)
        if (now := time.monotonic()) - self._expired_at > 1:
            self._query(_EXPIRE, _DELETED_AT_ONCE)
            self._expired_at = now
        self._appended = [entries[-1]._replace(change=b"")]

    def _entries(self, after: int, last: int) -> list[Entry]:
        entries = super()._entries(after, last)
        self._saw(entries)
        return entries

    def _saw(self, entries: list[Entry]) -> None:
        if entries and entries[-1].version > self._relied_on[0]:
            self._relied_on = entries[-1].version, entries[-1].crc

    def _extent(self, locking: str) -> Extent:
        """It also shows whether the database has been replaced, or has lost what it committed."""
        version, own_crc = self._relied_on
        if not (rows := self._query(_EXTENT + locking, version)):
            raise LogUnavailableError(f"the log in {self.name} is empty, as during a restore")
        [[*row, crc]] = rows
        extent, differs = Extent(*row), len({crc, own_crc} - {None}) > 1
        if differs or version > extent.head or self._id not in ("", extent.id):
            raise StateError(
                f"the log in {self.name} has lost changes that this replica has, up to"
                f" {version:,}, as after a restore. Start it again, with an empty --state-dir"
            )
        self._id, self.trimmed = extent.id, extent.trimmed
        return extent

    def _prepare(self, create: bool) -> None:
        with self._db.transaction():
            self._query("SELECT pg_advisory_xact_lock(?)::text", _CREATION_LOCK)
            [[exists]] = self._query(
                "SELECT count(*) FROM pg_class WHERE relname = '{log}' AND pg_table_is_visible(oid)"
            )
            if not exists and not create:
                raise StateError(f"{self.name} has no log")
            if not exists:
                self._query(_SCHEMA)
                self._query("INSERT INTO {log} VALUES (?, '', 0, 0, 0)", _FORMAT_VERSION)
            [[version]] = self._query("SELECT coalesce(max(format_version), 0) FROM {log}")
        require_readable(self.name, version, _FORMAT_VERSION)


@cache
def _spelled(statement: str) -> str:
    return with_tables(statement, "gnnserve_").replace("?", "%b")
