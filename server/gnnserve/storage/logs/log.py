"""This module defines the update log, with the parts that SQLite and PostgreSQL share.

The log records each change to the graph, and the request that made it. Each change raises the
graph's version by one, and the newest version is called the *head*.

A replay of the changes can start from the graph that the log began with, or from any snapshot. The
log recognises each of those graphs by a hash, which is called its *fingerprint*.

docs/formats.md gives the format. Every released version of it must stay readable.
"""

import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from gnnserve.errors import StateError
from gnnserve.graph.history import History, Position, Receipt
from gnnserve_client.wire import pb
from gnnserve_client.wire.changes import Step, decode_steps, encode_steps

REQUEST_LIFE_SECONDS = 24 * 60 * 60

# Changes are read in pages, so that a writer can run between two pages. A page ends after this many
# changes, or with the change that brings it to this many bytes.
_PAGE_CHANGES = 1024
_PAGE_BYTES = 4 << 20

_RECEIPTS_READ_AT_ONCE = 10_000
# An old SQLite allows at most 999 values in a statement.
_RECEIPTS_WRITTEN_AT_ONCE = 200


class LogUnavailableError(StateError):
    """The database has failed, but may recover. This is the only StateError worth retrying."""


class Entry(NamedTuple):
    """An `Entry` is one stored change: the version that it made, its protobuf and its CRC-32.

    Attributes:
        crc: This is the CRC of the change as it was first written. Replicas and checkpoints
            recognise the change by it, so it stays the same when an erasure rewrites the change.
        rewritten_crc: This is the CRC of a change that has been rewritten, and is otherwise None.
    """

    version: int
    change: bytes
    crc: int
    rewritten_crc: int | None = None

    @property
    def is_intact(self) -> bool:
        expected = self.crc if self.rewritten_crc is None else self.rewritten_crc
        return isinstance(self.change, bytes) and zlib.crc32(self.change) == expected


class Extent(NamedTuple):
    """An `Extent` says which log this is, and which versions it covers.

    Attributes:
        id: This random id is empty until `begin_at` has given the log its first graph.
        origin: The log began at this version.
        trimmed: The log holds only the changes after this version.
        head: This is the newest version.
    """

    id: str
    origin: int
    trimmed: int
    head: int


class Log(ABC):
    """A `Log` stores the graph's changes in order. Any thread may use it.

    Every method may raise StateError. The method has then done either all of its work or none.

    Attributes:
        shared: This is true if other servers append to the same log.
        name: This says where the log is, for messages such as "cannot use the log in ...". It is a
            file's path, or a database's URL without any secret.
        trimmed: The changes up to this version have been deleted. This is the last known value of
            `Extent.trimmed`, so a caller can read it without waiting for the database.
    """

    shared: ClassVar[bool]
    name: str
    trimmed: int

    @abstractmethod
    def close(self) -> None:
        """Close the connection to the database."""

    @abstractmethod
    def extent(self) -> Extent:
        """Read from the database which versions the log covers now."""

    @abstractmethod
    def begin_at(self, fingerprints: Sequence[str], version: int, history: History) -> None:
        """Record the graph with these fingerprints as the log's starting point, at `version`.

        The log also takes over the graph's history. Nothing happens if the log's starting point is
        already fixed. Each subclass's `begin_at` says when the starting point becomes fixed.
        """

    @abstractmethod
    def lock_head(self) -> AbstractContextManager[int]:
        """Yield the newest version, and stop other servers appending until the `with` block ends.

        Call `append` only inside that block.
        """

    @abstractmethod
    def receipts(self, request_ids: Sequence[str]) -> dict[str, Receipt]:
        """Return the receipts that the log has for these requests, by request id."""

    @abstractmethod
    def trim(self, version: int) -> None:
        """Delete the changes up to and including a version.

        Their receipts are kept, so that a retry of one of those requests is still recognised.
        """

    @abstractmethod
    def purge(self) -> None:
        """Rewrite the database's files, so that they lack what has been deleted or overwritten."""

    def watch(self, on_append: Callable[[int], None]) -> None:  # noqa: B027
        """Call `on_append` with the new head when another server appends, until `close`.

        The calls come from another thread, and some may be missed. Only a shared log makes any.
        """

    def rely_on(self, version: int) -> None:  # noqa: B027
        """Record that this server's graph includes the changes up to a version.

        A shared log can lose changes, for example when its database is restored from a backup. If
        it later finds that it has lost any of these changes, it raises StateError.
        """

    def append(
        self,
        changes: dict[int, list[Step]],
        receipts: Sequence[Receipt],
        positions: Mapping[str, Position],
    ) -> None:
        """Append changes, keyed by the versions that they make, with their receipts and offsets.

        They are all on disk once the `with` block of `lock_head` has ended.
        """
        entries = []
        for version, steps in changes.items():
            data = _serialised(steps)
            entries.append(Entry(version, data, zlib.crc32(data)))
        self._append(entries, receipts, positions)

    def rewrite(self, version: int, rewritten: Callable[[list[Step]], list[Step]]) -> None:
        """Replace the steps of one change with what a function makes of them."""
        with self.lock_head():  # The lock keeps two replicas from undoing each other's work.
            [(_, steps)] = self.changes(version - 1, version)
            data = _serialised(rewritten(steps))
            statement = "UPDATE {changes} SET change = ?, rewritten_crc = ? WHERE version = ?"
            self._query(statement, data, zlib.crc32(data), version, nbytes=len(data))

    def positions(self, source: str | None = None) -> dict[str, Position]:
        """Return the position of every source of events, or only of one if it has any."""
        query = "SELECT source, last_offset, version FROM {offsets}"
        if source is None:
            rows = self._query(query)
        else:
            rows = self._query(query + " WHERE source = ?", source.encode())
        return {name.decode(): Position(offset, version) for name, offset, version in rows}

    def count_sources(self) -> int:
        return int(self._query("SELECT count(*) FROM {offsets}")[0][0])

    def receipts_up_to(self, version: int) -> Iterator[tuple[Receipt, float]]:
        """Yield the receipts of the changes up to a version, each with its Unix time."""
        query = "SELECT id, digest, version, time FROM {requests} WHERE id > ? ORDER BY id LIMIT ?"
        last_id = self._stored_id("")
        while rows := self._query(query, last_id, _RECEIPTS_READ_AT_ONCE):
            for last_id, digest, made, time in rows:
                if made <= version:
                    request_id = last_id.decode() if isinstance(last_id, bytes) else last_id
                    yield Receipt(request_id, digest, made), time

    def changes(self, after: int, last: int) -> Iterator[tuple[int, list[Step]]]:
        """Yield each change after version `after`, up to and including `last`, with its version.

        Raises:
            StateError: One of those changes has been trimmed, or is missing or damaged.
        """
        while after < last:
            page = self._read_page(after, last)
            if not page:
                raise self._missing_change_error(after + 1)
            for entry in page:
                if entry.version != after + 1 or not entry.is_intact:
                    raise self._missing_change_error(after + 1)
                after = entry.version
                yield after, decode_steps(pb.Change.FromString(entry.change))

    def crc_of(self, version: int) -> int | None:
        """Return the CRC of the change that made a version, or None if the log lacks the change."""
        rows = self._query("SELECT crc FROM {changes} WHERE version = ?", version)
        return int(rows[0][0]) if rows else None

    def add_graph(self, fingerprints: Sequence[str], version: int) -> None:
        """Record that the graph with these fingerprints is the graph at a version.

        If the same graph occurs at several versions, the newest of them is kept.
        """
        for fingerprint in fingerprints:
            self._query(
                "INSERT INTO {graphs} VALUES (?, ?)"
                " ON CONFLICT (fingerprint) DO UPDATE SET version = excluded.version"
                " WHERE excluded.version > {graphs}.version",
                fingerprint,
                version,
            )

    def version_of(self, fingerprint: str) -> int | None:
        """Return the version of the graph with this fingerprint, or None if it is unknown."""
        rows = self._query("SELECT version FROM {graphs} WHERE fingerprint = ?", fingerprint)
        return int(rows[0][0]) if rows else None

    def newest_graph(self) -> int:
        """Return the version of the latest snapshot or, if there is none, of the first graph."""
        return int(self._query("SELECT coalesce(max(version), 0) FROM {graphs}")[0][0])

    def note(self, name: str) -> Any:
        """Return the value that `set_note` stored under a name, or None if there is none."""
        rows = self._query("SELECT json FROM {notes} WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_note(self, name: str, value: Any) -> None:
        """Store a JSON value under a name, in place of any earlier value."""
        self._query(
            "INSERT INTO {notes} VALUES (?, ?)"
            " ON CONFLICT (name) DO UPDATE SET json = excluded.json",
            name,
            json.dumps(value),
        )

    def snapshot_needed_error(self, version: int) -> StateError:
        """Return the error for a graph that is too old, because its next change was trimmed."""
        return StateError(
            f"this graph is at version {version:,}, and the log in {self.name} has been trimmed to"
            f" {self.trimmed:,}. Serve a snapshot of at least that version: the newest is"
            f" {self.newest_graph():,}"
        )

    @abstractmethod
    def _query(self, statement: str, *values: Any, nbytes: int = 0) -> list[Any]:
        """Run an SQL statement, and return its rows.

        In the statement, each table's name is in braces, and a question mark stands for each value.
        If the statement moves a lot of data, `nbytes` says about how much, so it gets more time.
        """

    @abstractmethod
    def _append(
        self, entries: list[Entry], receipts: Sequence[Receipt], positions: Mapping[str, Position]
    ) -> None:
        """Store entries, receipts and positions atomically, and make the last entry the head."""

    @abstractmethod
    def _stored_id(self, request_id: str) -> str | bytes:
        """Return a request id in the form that the database stores."""

    def _store_positions(self, positions: Mapping[str, Position]) -> None:
        for source, position in positions.items():
            self._query(
                "INSERT INTO {offsets} VALUES (?, ?, ?) ON CONFLICT (source)"
                " DO UPDATE SET last_offset = excluded.last_offset, version = excluded.version",
                source.encode(),
                *position,
            )

    def _replace_history(self, history: History) -> None:
        """Replace all positions and receipts. The caller must have begun a transaction."""
        self._query("DELETE FROM {offsets}")
        self._query("DELETE FROM {requests}")
        self._store_positions(history.positions)
        receipts = iter(history.receipts())
        while some := list(islice(receipts, _RECEIPTS_WRITTEN_AT_ONCE)):
            values: list[Any] = []
            for (request_id, digest, version), time in some:
                values += [self._stored_id(request_id), digest, version, time]
            marks = ", ".join(["(?, ?, ?, ?)"] * len(some))
            self._query("INSERT INTO {requests} VALUES " + marks, *values)

    def _read_page(self, after: int, last: int) -> list[Entry]:
        """Return the first page of the entries after version `after`, up to and including `last`.

        A change that is larger than `_PAGE_BYTES` is always the last entry of its page. The first
        query returns only the size of such a change. A second query fetches it, with a timeout that
        allows for that size.
        """
        rows = self._query(
            "SELECT version, CASE WHEN size <= ? THEN change END, crc, rewritten_crc, size FROM ("
            " SELECT *, length(change) AS size, sum(length(change)) OVER (ORDER BY version) AS upto"
            " FROM {changes} WHERE version > ? AND version <= ?"
            ") AS sized WHERE upto - size < ? ORDER BY version",
            _PAGE_BYTES,
            after,
            min(last, after + _PAGE_CHANGES),
            _PAGE_BYTES,
        )
        if not rows:
            return []
        version, *_, size = rows[-1]
        if size > _PAGE_BYTES:
            query = "SELECT version, change, crc, rewritten_crc FROM {changes} WHERE version = ?"
            rows[-1:] = self._query(query, version, nbytes=size)
        return [Entry(*row[:4]) for row in rows]

    def _missing_change_error(self, version: int) -> StateError:
        """Return the error for a change that cannot be read, because of a trim or of damage."""
        if version <= self.extent().trimmed:
            return self.snapshot_needed_error(version - 1)
        return StateError(
            f"the log in {self.name} is damaged at change {version:,}. Restore it from a backup,"
            " or serve a snapshot from after that change"
        )


def _serialised(steps: list[Step]) -> bytes:
    message = pb.Change()
    encode_steps(steps, message)
    return message.SerializeToString()


def with_tables(statement: str, prefix: str = "") -> str:
    """Replace each placeholder such as `{changes}` in a statement by the prefixed table name."""
    names = "log", "graphs", "notes", "changes", "requests", "offsets"
    return statement.format_map({name: prefix + name for name in names})


def require_readable(name: str, version: int, newest: int) -> None:
    """Raise StateError if a log's format version is newer than the newest that can be read."""
    if version > newest:
        raise StateError(
            f"the log in {name} has format version {version}, which is newer than this gnnserve"
            f" reads ({newest}). Upgrade gnnserve"
        )
