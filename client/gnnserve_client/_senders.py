"""This module holds the senders, which do all of a client's I/O.

A sender runs a flow, which is a generator from `_core`, by performing each step that the flow
yields (see `_steps`). It also merges the small RPCs of concurrent calls (see `_merging`).
`ThreadSender` blocks its calling thread, and `TaskSender` uses asyncio.
"""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar, cast

import grpc

from gnnserve_client._channels import Channels
from gnnserve_client._errors import UnavailableError
from gnnserve_client._merging import (
    SEND_ALONE,
    Failure,
    Waiter,
    deliver,
    expired,
    group_waiters,
    merge,
)
from gnnserve_client._security import Security
from gnnserve_client._steps import Background, Flow, Reconnect, Rpc
from gnnserve_client.wire import REQUEST_ID_HEADER, pb
from gnnserve_client.wire.tracing import TRACE_HEADER

T = TypeVar("T")


class _Sender(ABC):
    """This class holds what both senders share: the channels, and the RPCs waiting to be merged."""

    def __init__(self, api: Any, security: Security, merging: bool) -> None:
        self.channels = Channels(api, security)
        self._headers = security.headers
        # A method leaves this set if a server turns out not to have it.
        self._merged_methods = {"PredictMany", "UpdateMany"} if merging else set()
        # This counts the RPCs in progress that are small enough to be merged. If a new RPC is the
        # only one, it has nothing to be merged with, and need not become a waiter.
        self._mergeable_calls = 0
        self._waiters: list[Waiter] = []

    def _may_merge(self, rpc: Rpc) -> bool:
        return rpc.mergeable and rpc.merged_method in self._merged_methods

    def _start(self, rpc: Rpc, *, blocking: bool = True) -> Any:
        """Start an RPC. Return its response or, under asyncio, an awaitable for the response.

        With threads, `blocking=False` returns a future instead of waiting for the response.
        """
        method = self.channels.method(rpc.address, rpc.method)
        start = method if blocking else method.future
        headers = (*self._headers, (REQUEST_ID_HEADER, rpc.request_id))
        if rpc.traceparent:
            headers += ((TRACE_HEADER, rpc.traceparent),)
        return start(rpc.request, timeout=rpc.deadline - time.monotonic(), metadata=headers)

    def _dispatch(self, waiters: list[Waiter]) -> None:
        """Divide the waiting RPCs into groups, and send each group as one merged RPC.

        If a group has only one RPC, its caller is told to send that RPC itself.
        """
        for group in group_waiters(waiters):
            if len(group) > 1:
                # Either of these errors means that the client or the channel has been closed. The
                # code below then tells each caller to send its own RPC, so that each one learns of
                # the closure by itself.
                with suppress(UnavailableError, ValueError):
                    merged_call = self._start_merged(group)
                    _cancel_when_abandoned(group, merged_call)
                    continue
            for waiter in group:
                waiter.resolve(SEND_ALONE)

    @abstractmethod
    def _start_merged(self, group: list[Waiter]) -> Any:
        """Start one RPC for a whole group. When it ends, each waiter is given its own outcome.

        Return a future, which can be cancelled to cancel the RPC.
        """


class ThreadSender(_Sender):
    """A `ThreadSender` does the I/O of `Client`, on the threads that call it."""

    def __init__(self, security: Security, merging: bool) -> None:
        super().__init__(grpc, security, merging)
        # This lock guards `_mergeable_calls` and `_waiters`.
        self._lock = threading.Lock()

    def run(self, flow: Flow[T]) -> T:
        """Perform each step that a flow yields, and return the flow's result.

        `TaskSender.run` is the same loop with `await`, so change the two together. A loop that
        served both senders would have to be a coroutine, and every blocking call would then pay for
        creating and driving coroutines.
        """
        try:
            step = next(flow)
            while True:
                try:
                    reply = self._send(step) if isinstance(step, Rpc) else self._perform(step)
                except grpc.RpcError as failure:
                    step = flow.throw(failure)
                else:
                    step = flow.send(reply)
        except StopIteration as finished:
            return cast(T, finished.value)
        finally:
            flow.close()

    def close(self) -> None:
        for channel in self.channels.release():
            channel.close()

    def _perform(self, step: Reconnect | Background | float) -> Any:
        """Perform a step that is not an RPC."""
        if isinstance(step, Reconnect):
            for channel in self.channels.release_one(step.address):
                channel.close()
        elif isinstance(step, Background):
            self.channels.require_this_process()
            threading.Thread(target=self._run_until_closed, args=[step.flow], daemon=True).start()
        else:
            time.sleep(step)

    def _run_until_closed(self, flow: Flow[None]) -> None:
        """Run a background flow, and end it quietly if the client is closed meanwhile."""
        with suppress(UnavailableError):
            self.run(flow)

    def _call(self, rpc: Rpc) -> Any:
        """Make an RPC without merging it, and return its response."""
        try:
            return self._start(rpc)
        except ValueError:
            # gRPC raises ValueError if another thread has just closed the channel.
            raise _closed() from None

    def _send(self, rpc: Rpc) -> Any:
        """Make an RPC, merged with those of other threads if possible, and return its response."""
        if not self._may_merge(rpc):
            return self._call(rpc)
        # Check for a fork before taking the lock. If another thread held the lock at the moment of
        # the fork, the child's copy stays locked, and taking it would block for ever.
        self.channels.require_this_process()
        waiter = None
        with self._lock:
            self._mergeable_calls += 1
            if self._mergeable_calls > 1:
                waiter = Waiter(rpc, Future())
                is_first_waiter = not self._waiters
                self._waiters.append(waiter)
        try:
            if waiter is None:
                return self._call(rpc)
            # The thread that adds the first waiter does the sending. It sends its own RPC together
            # with the RPCs that other threads add in the meantime.
            if is_first_waiter:
                self._flush()
            outcome = waiter.future.result(rpc.deadline - time.monotonic())
            return self._call(rpc) if outcome is SEND_ALONE else _unwrap(outcome)
        except TimeoutError:
            raise expired() from None
        finally:
            if waiter:
                waiter.future.cancel()
            with self._lock:
                self._mergeable_calls -= 1

    def _flush(self) -> None:
        """Give other threads a chance to add their RPCs, and then send all the waiting RPCs."""
        try:
            # Sleeping releases the GIL, so that every thread that is ready can run.
            time.sleep(0)
        finally:
            with self._lock:
                waiters = self._waiters
                self._waiters = []
            self._dispatch(waiters)

    def _start_merged(self, group: list[Waiter]) -> Any:
        def finish(call: Any) -> None:
            if call.cancelled():
                return
            server_can_merge = deliver(group, call.exception() or call.result())
            if not server_can_merge:
                self._merged_methods.discard(group[0].rpc.merged_method)

        call = self._start(merge(group), blocking=False)
        call.add_done_callback(finish)
        return call


class TaskSender(_Sender):
    """A `TaskSender` does the I/O of `AsyncClient`. It runs on one event loop, with no lock."""

    def __init__(self, security: Security, merging: bool) -> None:
        super().__init__(grpc.aio, security, merging)
        # The event loop keeps only weak references to tasks. This set holds the task of each merged
        # RPC, so that the task is not garbage-collected while it runs.
        self._tasks: set[asyncio.Task[None]] = set()
        self._background: asyncio.Task[None] | None = None
        # This is False while calls come one at a time, so that they do not wait for others in vain.
        self._expects_others = True
        # The server answers a look-up in less time than the client takes to make it. So the first
        # of several look-ups is sent at once, and the server works while the client makes the rest.
        self._last_was_lookup = False

    async def run(self, flow: Flow[T]) -> T:
        """Perform each step that a flow yields, and return its result, like `ThreadSender.run`."""
        try:
            step = next(flow)
            while True:
                try:
                    if isinstance(step, Rpc):
                        reply = await self._send(step)
                    else:
                        reply = await self._perform(step)
                except grpc.RpcError as failure:
                    step = flow.throw(failure)
                else:
                    step = flow.send(reply)
        except StopIteration as finished:
            return cast(T, finished.value)
        finally:
            flow.close()

    async def close(self) -> None:
        channels = self.channels.release()
        if self._background:
            self._background.cancel()
        for channel in channels:
            await channel.close()

    async def _perform(self, step: Reconnect | Background | float) -> Any:
        """Perform a step that is not an RPC."""
        if isinstance(step, Reconnect):
            for channel in self.channels.release_one(step.address):
                await channel.close()
        elif isinstance(step, Background):
            self._background = asyncio.create_task(self._run_until_closed(step.flow))
        else:
            await asyncio.sleep(step)

    async def _run_until_closed(self, flow: Flow[None]) -> None:
        """Run a background flow, and end it quietly if the client is closed meanwhile."""
        with suppress(UnavailableError):
            await self.run(flow)

    async def _send(self, rpc: Rpc) -> Any:
        """Make an RPC, merged with those of other tasks if possible, and return its response."""
        if not self._may_merge(rpc):
            return await self._call(rpc)
        self._mergeable_calls += 1
        try:
            outcome = await self._merge_with_others(rpc)
            response = await self._call(rpc) if outcome is SEND_ALONE else _unwrap(outcome)
        finally:
            self._mergeable_calls -= 1
        self._last_was_lookup = rpc.method != "Update" and not response.timing.forward_seconds
        return response

    async def _call(self, rpc: Rpc) -> Any:
        """Make an RPC without merging it, and return its response."""
        try:
            return await self._start(rpc)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            # Nobody cancelled this task, so gRPC cancelled the RPC because its channel was closed.
            raise _closed() from None

    async def _merge_with_others(self, rpc: Rpc) -> object:
        """Return an RPC's response or `Failure`, or `SEND_ALONE` if no other RPC is waiting."""
        is_first = self._mergeable_calls == 1
        if is_first:
            if self._expects_others and not self._last_was_lookup:
                await asyncio.sleep(0)  # This lets the tasks that are ready add their RPCs.
            if not self._waiters:
                self._expects_others = False
                return SEND_ALONE
        self._expects_others = True
        loop = asyncio.get_running_loop()
        if not self._waiters:
            # `call_soon` runs `_flush` after all the tasks that are ready now. Those tasks can
            # therefore add their RPCs before the waiting RPCs are sent.
            loop.call_soon(self._flush)
        waiter = Waiter(rpc, loop.create_future())
        self._waiters.insert(0 if is_first else len(self._waiters), waiter)
        timer = loop.call_later(rpc.deadline - time.monotonic(), lambda: waiter.resolve(expired()))
        try:
            return await waiter.future
        finally:
            timer.cancel()

    def _flush(self) -> None:
        waiters = self._waiters
        self._waiters = []
        self._dispatch(waiters)

    def _start_merged(self, group: list[Waiter]) -> Any:
        async def run() -> None:
            try:
                reply = await self._call(merge(group))
            except grpc.RpcError as failure:
                reply = failure
            except UnavailableError:
                # The client has been closed. Given an empty response, `deliver` tells each caller
                # to send its own RPC. Each caller then gets its own error for the closed client.
                reply = pb.PredictManyResponse()
            server_can_merge = deliver(group, reply)
            if not server_can_merge:
                self._merged_methods.discard(group[0].rpc.merged_method)

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _closed() -> Failure:
    return Failure(grpc.StatusCode.CANCELLED, "the connection was closed")


def _unwrap(outcome: object) -> Any:
    if isinstance(outcome, grpc.RpcError):
        raise outcome
    return outcome


def _cancel_when_abandoned(group: list[Waiter], call: Any) -> None:
    """Arrange to cancel a merged RPC once all of its callers have stopped waiting for it."""

    def check(future: Any) -> None:
        if future.cancelled() and all(waiter.future.done() for waiter in group):
            call.cancel()

    for waiter in group:
        waiter.future.add_done_callback(check)
