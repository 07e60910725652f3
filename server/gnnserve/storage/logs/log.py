"""The update log: each change, the requests that made them, and the graphs it knows.

What both databases do alike is here. docs/formats.md gives the format, every released version of
which must stay readable.
"""

import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from gnnserve.errors import StateError
from gnnserve_client.wire import pb
from gnnserve_client.wire.changes import Step, decode_steps, encode_steps

REQUEST_LIFE_SECONDS = 24 * 60 * 60

_READ_CHANGES, _READ_BYTES = 1024, 4 << 20  # at a time, after which a writer may have its turn


class LogUnavailableError(StateError):
    """The database has failed, and may recover. Any other StateError will come again."""


class Receipt(NamedTuple):
    request_id: str
    digest: bytes  # of the change as it was sent
    version: int


class Entry(NamedTuple):
    version: int
    change: bytes
    crc: int


class Extent(NamedTuple):
    id: str  # empty until it has begun
    origin: int  # the version that the log began at
    trimmed: int  # it holds the changes after this version
    head: int


class Log(ABC):
    """Any thread may use it. Every method raises StateError, and has then done all or nothing."""

    shared: ClassVar[bool]  # whether other servers append to it too
    name: str  # to follow "the log in". It holds no secret
    trimmed: int  # as last seen, for those who must not wait for the database

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def extent(self) -> Extent: ...

    @abstractmethod
    def begin_at(self, fingerprints: Sequence[str], version: int) -> None:
        """Make a graph the origin, unless the log is bound to another."""

    @abstractmethod
    def at_head(self) -> AbstractContextManager[int]:
        """Gives the head, which nobody else moves during the block. `append` within it."""

    @abstractmethod
    def receipts(self, request_ids: Sequence[str]) -> dict[str, Receipt]: ...

    @abstractmethod
    def trim(self, version: int) -> None:
        """Forget the changes up to a version. Their receipts stay."""

    def watch(self, on_append: Callable[[int], None]) -> None:  # noqa: B027
        """Until `close`, have another thread tell of most new heads that other servers make."""

    def rely_on(self, version: int) -> None:  # noqa: B027
        """A graph in use has the changes up to a version, so a shared log must not lose them."""

    def append(self, changes: dict[int, list[Step]], receipts: Sequence[Receipt]) -> None:
        """Changes by version. They are all on disk once the block of `at_head` has ended."""
        entries = []
        for version, steps in changes.items():
            encode_steps(steps, message := pb.Change())
            entries.append(Entry(version, data := message.SerializeToString(), zlib.crc32(data)))
        self._append(entries, receipts)

    def changes(self, after: int, last: int) -> Iterator[tuple[int, list[Step]]]:
        """Each with its version."""
        while after < last:
            for version, data, crc in self._entries(after, last) or [Entry(-1, b"", 0)]:
                if version != after + 1 or not isinstance(data, bytes) or zlib.crc32(data) != crc:
                    raise self._lacks(after + 1)
                after = version
                yield version, decode_steps(pb.Change.FromString(data))

    def crc_of(self, version: int) -> int | None:
        """Of the change that made a version, if the log still has it."""
        rows = self._query("SELECT crc FROM {changes} WHERE version = ?", version)
        return int(rows[0][0]) if rows else None

    def add_graph(self, fingerprints: Sequence[str], version: int) -> None:
        for fingerprint in fingerprints:
            self._query(
                "INSERT INTO {graphs} VALUES (?, ?)"
                " ON CONFLICT (fingerprint) DO UPDATE SET version = excluded.version"
                " WHERE excluded.version > {graphs}.version",
                fingerprint,
                version,
            )

    def version_of(self, fingerprint: str) -> int | None:
        rows = self._query("SELECT version FROM {graphs} WHERE fingerprint = ?", fingerprint)
        return int(rows[0][0]) if rows else None

    def newest_graph(self) -> int:
        """The version of the latest snapshot, or of the origin."""
        return int(self._query("SELECT coalesce(max(version), 0) FROM {graphs}")[0][0])

    def note(self, name: str) -> Any:
        rows = self._query("SELECT json FROM {notes} WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_note(self, name: str, value: Any) -> None:
        self._query(
            "INSERT INTO {notes} VALUES (?, ?)"
            " ON CONFLICT (name) DO UPDATE SET json = excluded.json",
            name,
            json.dumps(value),
        )

    def needs_snapshot(self, version: int) -> StateError:
        """For a graph of a version whose next change has been trimmed."""
        return StateError(
            f"this graph is at version {version:,}, and the log in {self.name} has been trimmed to"
            f" {self.trimmed:,}. Serve a snapshot of at least that version: the newest is"
            f" {self.newest_graph():,}"
        )

    @abstractmethod
    def _query(self, statement: str, *values: Any, nbytes: int = 0) -> list[Any]:
        """A table's name is in braces, and a value's place is a question mark.

        `nbytes` is about how much it moves, if that is a lot.
        """

    @abstractmethod
    def _append(self, entries: list[Entry], receipts: Sequence[Receipt]) -> None: ...

    def _entries(self, after: int, last: int) -> list[Entry]:
        """The first few. A large one is fetched apart, with the time that its size needs."""
        rows = self._query(
            "SELECT version, CASE WHEN size <= ? THEN change END, crc, size FROM ("
            " SELECT *, length(change) AS size, sum(length(change)) OVER (ORDER BY version) AS upto"
            " FROM {changes} WHERE version > ? AND version <= ?"
            ") AS sized WHERE upto - size < ? ORDER BY version",
            _READ_BYTES,
            after,
            min(last, after + _READ_CHANGES),
            _READ_BYTES,
        )
        if rows and (size := rows[-1][3]) > _READ_BYTES:
            whole = "SELECT version, change, crc FROM {changes} WHERE version = ?"
            rows[-1:] = self._query(whole, rows[-1][0], nbytes=size)
        return [Entry(*row[:3]) for row in rows]

    def _lacks(self, version: int) -> StateError:
        if version <= self.extent().trimmed:
            return self.needs_snapshot(version - 1)
        return StateError(
            f"the log in {self.name} is damaged at change {version:,}. Restore it from a backup,"
            " or serve a snapshot from after that change"
        )


def with_tables(statement: str, prefix: str = "") -> str:
    names = "log", "graphs", "notes", "changes", "requests"
    return statement.format_map({name: prefix + name for name in names})


def require_readable(name: str, version: int, newest: int) -> None:
    if version > newest:
        raise StateError(
            f"the log in {name} has format version {version}, which is newer than this gnnserve"
            f" reads ({newest}). Upgrade gnnserve"
        )
