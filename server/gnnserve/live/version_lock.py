"""Keeps each call on one version of the graph and the model. It belongs to the event loop.

A call is inside the gate from its first look at the graph to its answer. A change shuts the gate,
and is made once nobody is inside. While it waits for that, a call that is only a look-up still
passes, as it never pauses. Only one that would have to wait for the engine thread is held back.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from enum import Enum, auto
from typing import Any, TypeVar

from gnnserve.metrics import Timings

T = TypeVar("T")

_PATIENCE_SECONDS = 0.05  # that newcomers are held back for, behind a call that takes longer
_LULL_SECONDS = 0.003


class _State(Enum):
    OPEN = auto()
    CLOSING = auto()
    SHUT = auto()


class _HeldBack(BaseException):
    """No handler of a query's errors must see it."""


class Gate:
    def __init__(self) -> None:
        self._state, self._opened = _State.OPEN, asyncio.Event()
        self._inside: set[object] = set()
        self._awaited: set[object] = set()  # those of them that a change is waiting for
        self._left = asyncio.Event()
        self._slipping = False  # whether the code that is running is a look-up on trial

    async def through(
        self, timings: Timings, work: Callable[..., Awaitable[T]], *arguments: Any
    ) -> T:
        """`work` must call `require_entry` before it first pauses, and may then be begun again."""
        while self._state is not _State.OPEN:
            if self._state is _State.CLOSING:
                self._slipping = True
                try:
                    with suppress(_HeldBack):
                        return await work(*arguments)
                finally:
                    self._slipping = False
            await self._opened.wait()
            timings.lap("queue")
        self._inside.add(ticket := object())
        try:
            return await work(*arguments)
        finally:
            self._inside.remove(ticket)
            if self._awaited:
                self._awaited.discard(ticket)
                if not self._awaited:
                    self._left.set()

    def require_entry(self) -> None:
        if self._slipping:
            raise _HeldBack

    @asynccontextmanager
    async def shut(self) -> AsyncIterator[None]:
        """Nobody is inside during the block. One task at a time may use this, or `lull`."""
        try:
            if not await self._close(_PATIENCE_SECONDS):
                self._open()  # so that short calls go on passing the long one, but only this once
                await self._left.wait()
                await self._close(None)
            self._state = _State.SHUT
            yield
        finally:
            self._open()

    @asynccontextmanager
    async def lull(self) -> AsyncIterator[None]:
        """Hold calls back for as much of the block as is brief.

        Changes then gather while calls finish, and calls gather while changes are made. Without
        it, each is handled nearly alone, and callers who both write and read get a sixth less.
        """
        await asyncio.sleep(0)  # in which those who were held back for the last change go in
        timer = None
        try:
            seconds = _LULL_SECONDS * await self._close(_PATIENCE_SECONDS / 2)
            timer = asyncio.get_running_loop().call_later(seconds, self._open)
            yield
        finally:
            if timer:
                timer.cancel()
            self._open()

    async def _close(self, seconds: float | None) -> bool:
        """Returns whether all who were inside have left in time."""
        self._state, self._awaited = _State.CLOSING, set(self._inside)
        self._opened.clear()
        self._left.clear()
        if self._awaited:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._left.wait()
        return not self._awaited

    def _open(self) -> None:
        self._state = _State.OPEN
        self._opened.set()
