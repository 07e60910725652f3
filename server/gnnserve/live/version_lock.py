"""The version lock keeps each read on one version of the graph. It belongs to the event loop.

A read holds the lock from its first look at the graph until its answer. A write goes through three
phases:

1. While the lock is *open*, every read enters.
2. While it is *draining*, the writer waits for the reads that are inside. A new read still enters
   if it is only a look-up, because that ends without ever suspending. Other new reads wait.
3. While it is *writing*, every new read waits.

The writer waits only briefly. Reads that outlast that wait are *left behind*: they keep running,
and the writer must see to it that their version stays readable. `LiveGraph` does so by freezing
their view.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from enum import Enum, auto

# A writer waits this long for the running reads to end. It then writes anyway, and those reads
# carry on with the old version of the graph.
PATIENCE_SECONDS = 0.05

# At most this many old versions of the graph may still have reads running on them. Each such
# version costs memory, and adds to the work of every write.
MAX_OLD_VERSIONS = 8

# During a commit, new reads are held back for at most this long.
_COMMIT_WINDOW_SECONDS = 0.003


class _Phase(Enum):
    OPEN = auto()
    DRAINING = auto()
    WRITING = auto()


class Readers:
    """`Readers` counts the reads that are on one version."""

    def __init__(self) -> None:
        self.count = 0


class VersionLock:
    """A `VersionLock` is a readers-writer lock whose writer waits only briefly for the readers.

    Any number of tasks may read. Only one task at a time may use the methods for writing.
    """

    def __init__(self, patience_seconds: float | None = None) -> None:
        self._patience_seconds = PATIENCE_SECONDS if patience_seconds is None else patience_seconds
        self._phase = _Phase.OPEN
        self._opened = asyncio.Event()
        self._readers = Readers()
        self._left_behind: set[Readers] = set()
        self._some_version_emptied = asyncio.Event()

    @property
    def has_readers(self) -> bool:
        """Return whether any read is running, on the current version or on an older one."""
        return bool(self._readers.count or self._left_behind)

    def try_enter(self, is_lookup: Callable[[], bool]) -> Readers | None:
        """Let a read in if it need not wait. `is_lookup` is called only while draining."""
        if self._phase is _Phase.OPEN or (self._phase is _Phase.DRAINING and is_lookup()):
            self._readers.count += 1
            return self._readers
        return None

    async def enter(self) -> Readers:
        """Let a read in once the lock is open. The read must pass the result to `leave`."""
        while not (readers := self.try_enter(lambda: False)):
            await self._opened.wait()
        return readers

    def leave(self, readers: Readers) -> None:
        readers.count -= 1
        if not readers.count:
            self._left_behind.discard(readers)
            self._some_version_emptied.set()

    @asynccontextmanager
    async def draining(self, *, to_the_last: bool = False) -> AsyncIterator[None]:
        """Hold new reads back, and wait briefly for those inside. The block may call `writing`.

        With `to_the_last`, wait however long it takes for every read, on old versions too.
        """
        try:
            if to_the_last:
                self._hold_back()
                await self._wait_until(lambda: not self.has_readers)
            else:
                await self._drain(self._patience_seconds)
                while self._readers.count and len(self._left_behind) >= MAX_OLD_VERSIONS:
                    self._open()  # This wait may be long, so reads go on during it.
                    await self.wait_for_room()
                    await self._drain(self._patience_seconds)
            yield
        finally:
            self._open()

    @contextmanager
    def writing(self) -> Iterator[bool]:
        """Keep all new reads out during the block.

        Yield True if some reads are still running on the version that the write will replace.
        """
        assert self._phase is _Phase.DRAINING
        self._phase = _Phase.WRITING
        is_left_behind = self._readers.count > 0
        if is_left_behind:
            self._left_behind.add(self._readers)
            self._readers = Readers()
        try:
            yield is_left_behind
        finally:
            self._phase = _Phase.DRAINING

    @asynccontextmanager
    async def commit_window(self) -> AsyncIterator[None]:
        """Wait briefly for running reads, and hold new ones back while a commit begins.

        More changes queue up while the running reads finish, and new reads queue up during the
        first few milliseconds of the commit. Both are therefore handled in larger groups. That
        raises throughput by a fifth for callers who both write and read.
        """
        # Yielding to the event loop lets in the reads that the previous write held back.
        await asyncio.sleep(0)
        timer = None
        try:
            await self._drain(self._patience_seconds / 2)
            seconds = 0 if self._readers.count else _COMMIT_WINDOW_SECONDS
            timer = asyncio.get_running_loop().call_later(seconds, self._open)
            yield
        finally:
            if timer:
                timer.cancel()
            self._open()

    async def wait_for_room(self) -> None:
        """Wait until a write could leave one more version behind. Reads go on meanwhile."""
        await self._wait_until(lambda: len(self._left_behind) < MAX_OLD_VERSIONS)

    async def wait_for_long_reads(self) -> None:
        """Wait until the last read on any one version has ended. New reads may enter meanwhile."""
        if self.has_readers:
            self._some_version_emptied.clear()
            await self._some_version_emptied.wait()

    async def _drain(self, seconds: float) -> None:
        self._hold_back()
        if self._readers.count:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._wait_until(lambda: not self._readers.count)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._some_version_emptied.clear()
            await self._some_version_emptied.wait()

    def _hold_back(self) -> None:
        self._phase = _Phase.DRAINING
        self._opened.clear()

    def _open(self) -> None:
        self._phase = _Phase.OPEN
        self._opened.set()
