"""This module keeps the update log that replicas share, in PostgreSQL.

A writer locks the only row of the `log` table, which holds the head: the newest version. Changes
therefore get their versions in commit order and with no gap. A PostgreSQL sequence would ensure
neither, because transactions take its numbers before they commit or roll back.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from gnnserve.errors import StateError
from gnnserve.graph.history import History, Position, Receipt
from gnnserve.storage.logs.database import Database
from gnnserve.storage.logs.log import (
    REQUEST_LIFE_SECONDS,
    Entry,
    Extent,
    Log,
    LogUnavailableError,
    require_readable,
    with_tables,
)

# This number names a PostgreSQL advisory lock. A replica holds the lock while it creates or
# migrates the tables, so that replicas that start together do not each do so.
_CREATION_LOCK = 0x676E6E73
_FIRST_SCHEMA = """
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
    INSERT INTO {log} VALUES (1, '', 0, 0, 0);
"""
_SECOND_SCHEMA = """
    ALTER TABLE {changes} ADD COLUMN rewritten_crc bigint;
    CREATE TABLE {offsets} (
        source bytea PRIMARY KEY, last_offset bigint NOT NULL, version bigint NOT NULL
    );
    UPDATE {log} SET format_version = 2;
"""
# Entry i takes a log from format version i to the next one. A database with no log has version 0.
_MIGRATIONS = [_FIRST_SCHEMA, _SECOND_SCHEMA]
_EXTENT = """
    SELECT id, origin, trimmed, head, (SELECT crc FROM {changes} WHERE version = ?) FROM {log}
"""
# A receipt, which records that a request was applied, expires after a while. Its time comes from
# the database's clock, so that every replica agrees on its age.
_NOW = "extract(epoch FROM now())::double precision"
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
# A statement's timeout grows with the bytes that it sends or fetches. Deleting one batch of changes
# sends few bytes but can be slow. It is therefore treated as if it sent `_DELETION_BYTES`, which
# adds 16 seconds to its timeout.
_DELETION_BYTES = 64 << 20


class PostgresLog(Log):
    """A `PostgresLog` is one replica's view of the shared log.

    It remembers the newest change that this replica has read, written or started from. It can then
    notice if the database loses that change, for example in a restore from a backup.
    """

    shared = True

    def __init__(self, url: str, *, create: bool = True) -> None:
        """Connect to the log. If the database has none and `create` is true, create one.

        Raises:
            ConfigError: The URL is not valid.
            StateError: The database is unavailable, or its log is missing or has a newer format.
        """
        self._db = Database(url)
        self.name = self._db.name
        self._id = ""
        # Old receipts were last deleted at this time on the monotonic clock.
        self._expired_at = 0.0
        # This is the newest version that this replica has read, written or started from, with the
        # CRC of the change that made it. The two are in one tuple, so that another thread never
        # sees a version with the wrong CRC.
        self._relied_on: tuple[int, int | None] = 0, None
        # This is the last entry that the open transaction has appended, without its bytes.
        self._last_appended: Entry | None = None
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

    def begin_at(self, fingerprints: Sequence[str], version: int, history: History) -> None:
        """Begin the log at this graph, unless a replica has begun it already.

        Once a replica has begun the log, no other graph can take the log over, even if it has no
        changes yet. The reason is that the first replica may still be serving its graph.
        """
        with self._db.transaction():
            if not self._extent("FOR UPDATE").id:
                self.add_graph(fingerprints, version)
                statement = "UPDATE {log} SET id = ?, origin = ?, trimmed = ?, head = ?"
                self._query(statement, secrets.token_hex(16), version, version, version)
                self._replace_history(history)
        self.extent()

    @contextmanager
    def lock_head(self) -> Iterator[int]:
        self._last_appended = None
        with self._db.transaction():
            yield self._extent("FOR UPDATE").head
        if appended := self._last_appended:
            self._rely_on_entry(appended)

    def receipts(self, request_ids: Sequence[str]) -> dict[str, Receipt]:
        query = "SELECT id, digest, version FROM {requests} WHERE id = ANY(?::bytea[])"
        rows = self._query(query, [request_id.encode() for request_id in request_ids])
        receipts = [Receipt(raw_id.decode(), digest, version) for raw_id, digest, version in rows]
        return {receipt.request_id: receipt for receipt in receipts}

    def trim(self, version: int) -> None:
        self._query("UPDATE {log} SET trimmed = greatest(trimmed, ?)", version)
        [[first]] = self._query("SELECT coalesce(min(version), ?) FROM {changes}", version)
        for start in range(first, version + 1, _DELETED_AT_ONCE):
            last = min(start + _DELETED_AT_ONCE - 1, version)
            statement = "DELETE FROM {changes} WHERE version BETWEEN ? AND ?"
            self._query(statement, start, last, nbytes=_DELETION_BYTES)
        self.extent()

    def purge(self) -> None:
        """Rewrite the table of changes, and the samples of it that the query planner keeps."""
        [[size, may_vacuum]] = self._query(
            "SELECT pg_total_relation_size(oid), pg_has_role(relowner, 'USAGE') FROM pg_class"
            " WHERE oid = '{changes}'::regclass"
        )
        if not may_vacuum:  # VACUUM would skip the table, with only a warning.
            raise StateError(f"to rewrite the log in {self.name}, connect as the tables' owner")
        self._query("VACUUM (FULL, ANALYZE) {changes}", nbytes=size)

    def watch(self, on_append: Callable[[int], None]) -> None:
        def on_notice(head: str) -> None:
            if head.isdecimal():
                on_append(int(head))

        self._db.listen(f"gnnserve_{self._id}", on_notice)

    def rely_on(self, version: int) -> None:
        relied_version, _ = self._relied_on
        if version > relied_version:
            self._relied_on = version, self.crc_of(version)

    def _query(self, statement: str, *values: Any, nbytes: int = 0) -> list[Any]:
        return self._db.execute(_for_postgres(statement), values, nbytes)

    def _stored_id(self, request_id: str) -> bytes:
        return request_id.encode()  # PostgreSQL's text cannot hold a zero byte.

    def _append(
        self, entries: list[Entry], receipts: Sequence[Receipt], positions: Mapping[str, Position]
    ) -> None:
        self._query(
            _APPEND,
            [entry.version for entry in entries],
            [entry.change for entry in entries],
            [entry.crc for entry in entries],
            [receipt.request_id.encode() for receipt in receipts],
            [receipt.digest for receipt in receipts],
            [receipt.version for receipt in receipts],
            entries[-1].version,
            nbytes=sum(len(entry.change) for entry in entries),
        )
        self._store_positions(positions)
        # Old receipts are deleted at most once a second.
        now = time.monotonic()
        if now - self._expired_at > 1:
            self._query(_EXPIRE, _DELETED_AT_ONCE)
            self._expired_at = now
        self._last_appended = entries[-1]._replace(change=b"")

    def _read_page(self, after: int, last: int) -> list[Entry]:
        entries = super()._read_page(after, last)
        if entries:
            self._rely_on_entry(entries[-1])
        return entries

    def _rely_on_entry(self, entry: Entry) -> None:
        """Record that this replica has read or committed an entry.

        `_extent` raises StateError if it later finds that the log has lost the entry.
        """
        relied_version, _ = self._relied_on
        if entry.version > relied_version:
            self._relied_on = entry.version, entry.crc

    def _extent(self, locking: str) -> Extent:
        """Read the log's extent. `locking` is "FOR UPDATE" to lock the head too, or else empty.

        Raises:
            StateError: The log has been replaced, or has lost a change that this replica relies on.
        """
        version, own_crc = self._relied_on
        rows = self._query(_EXTENT + locking, version)
        if not rows:
            raise LogUnavailableError(f"the log in {self.name} is empty, as during a restore")
        [[*columns, stored_crc]] = rows
        extent = Extent(*columns)
        # The CRCs are compared only if both are known. A CRC is None if the log did not hold the
        # change when it was asked, for example after a trim.
        is_another_change = None not in (stored_crc, own_crc) and stored_crc != own_crc
        is_another_log = self._id not in ("", extent.id)
        if is_another_change or is_another_log or version > extent.head:
            raise StateError(
                f"the log in {self.name} has lost changes that this replica has, up to"
                f" {version:,}, as after a restore. Start it again, with an empty --state-dir"
            )
        self._id = extent.id
        self.trimmed = extent.trimmed
        return extent

    def _prepare(self, create: bool) -> None:
        """Create the tables if they are missing and `create` allows it, or migrate them."""
        with self._db.transaction():
            self._query("SELECT pg_advisory_xact_lock(?)::text", _CREATION_LOCK)
            [[exists]] = self._query(
                "SELECT count(*) FROM pg_class WHERE relname = '{log}' AND pg_table_is_visible(oid)"
            )
            if not exists and not create:
                raise StateError(f"{self.name} has no log")
            version = 0
            if exists:
                [[version]] = self._query("SELECT max(format_version) FROM {log}")
            if version is None:
                return  # The tables are empty, as during a restore. `extent` will say so.
            require_readable(self.name, version, len(_MIGRATIONS))
            if exists and version < len(_MIGRATIONS):
                # A running replica locks the head and then the changes. Taking the locks in the
                # same order avoids a deadlock with it.
                self._query("SELECT head FROM {log} FOR UPDATE")
            for migration in _MIGRATIONS[version:]:
                self._query(migration)


@cache
def _for_postgres(statement: str) -> str:
    """Fill in a statement's table names, and turn each `?` into psycopg's binary placeholder."""
    return with_tables(statement, "gnnserve_").replace("?", "%b")
