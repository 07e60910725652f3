"""This module keeps track of the callers who wait for changes. It belongs to the event loop."""

import asyncio
import time
from collections import deque
from contextlib import suppress

# A reader of the log who has not asked for more within this time is taken to have gone.
_READER_LIFE_SECONDS = 60
_MAX_LOG_READERS = 1024


class WriteSignal:
    """A `WriteSignal` wakes the calls that are waiting for the graph or the model to change.

    Attributes:
        count: This counts the writes so far.
    """

    def __init__(self) -> None:
        self.count = 0
        self._is_closed = False
        self._fired = asyncio.Event()

    def fire(self) -> None:
        self.count += 1
        self._fired.set()
        self._fired.clear()

    def close(self) -> None:
        """End every wait, now and from now on, so that no waiting call delays a shutdown."""
        self._is_closed = True
        self._fired.set()

    async def wait(self, count: int, until: float) -> bool:
        """Wait for a write after the first `count`. Return False if it is time to stop waiting."""
        if self.count == count and not self._is_closed:
            with suppress(TimeoutError):
                async with asyncio.timeout(until - time.monotonic()):
                    await self._fired.wait()
        return self.count > count and not self._is_closed and time.monotonic() < until


class LogReaders:
    """`LogReaders` knows how far the callers of `Changes` have read, so that a trim spares them."""

    def __init__(self) -> None:
        # Each entry holds the version that one reader will go on from, and when it was last seen.
        self._readers: deque[tuple[int, float]] = deque(maxlen=_MAX_LOG_READERS)

    def move(self, old_version: int, new_version: int) -> None:
        """Take note that one reader has moved on. Readers at the same version are alike."""
        for reader in self._readers:
            if reader[0] == old_version:
                self._readers.remove(reader)
                break
        self._readers.append((new_version, time.monotonic()))

    def versions(self) -> list[int]:
        earliest = time.monotonic() - _READER_LIFE_SECONDS
        return [version for version, seen_at in self._readers if seen_at > earliest]
