"""Does the I/O that a flow asks for, and merges its RPCs: with threads, and with asyncio."""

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
from gnnserve_client._merging import SEND_ALONE, Failure, Waiter, deliver, expired, groups, merge
from gnnserve_client._security import Security
from gnnserve_client._steps import Background, Flow, Reconnect, Rpc
from gnnserve_client.wire import REQUEST_ID_HEADER, pb

T = TypeVar("T")


class _Sender(ABC):
    def __init__(self, api: Any, security: Security, merging: bool) -> None:
        self.channels, self._headers = Channels(api, security), security.headers
        self._merging = merging
        self._calls = 0  # mergeable ones in progress. The first has nobody to merge with
        self._waiters: list[Waiter] = []

    def _start(self, rpc: Rpc, *, blocking: bool = True) -> Any:
        method = self.channels.method(rpc.address, rpc.method)
        start = method if blocking else method.future
        headers = (*self._headers, (REQUEST_ID_HEADER, rpc.request_id))
        return start(rpc.request, timeout=rpc.deadline - time.monotonic(), metadata=headers)

    def _dispatch(self, waiters: list[Waiter]) -> None:
        for group in groups(waiters):
            if len(group) > 1:
                with suppress(UnavailableError, ValueError):  # closed, as each caller will find
                    _cancel_when_abandoned(group, self._launch(group))
                    continue
            for waiter in group:
                waiter.settle(SEND_ALONE)

    @abstractmethod
    def _launch(self, group: list[Waiter]) -> Any:
        """Start a merged RPC that will deliver its outcomes. Returns something to cancel."""


class ThreadSender(_Sender):
    def __init__(self, security: Security, merging: bool) -> None:
        super().__init__(grpc, security, merging)
        self._lock = threading.Lock()  # guards the count and the waiters

    def run(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    reply = self._send(step) if isinstance(step, Rpc) else self._take(step)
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

    def _take(self, step: Reconnect | Background | float) -> Any:
        if isinstance(step, Reconnect):
            for channel in self.channels.release_one(step.address):
                channel.close()
        elif isinstance(step, Background):
            self.channels.require_this_process()
            threading.Thread(target=self._run_until_closed, args=[step.flow], daemon=True).start()
        else:
            time.sleep(step)

    def _run_until_closed(self, flow: Flow[None]) -> None:
        with suppress(UnavailableError):
            self.run(flow)

    def _call(self, rpc: Rpc) -> Any:
        try:
            return self._start(rpc)
        except ValueError:  # gRPC raises this if another thread has just closed the channel.
            raise _closed() from None

    def _send(self, rpc: Rpc) -> Any:
        if not (self._merging and rpc.mergeable):
            return self._call(rpc)
        self.channels.require_this_process()  # a fork may have copied the lock while it was held
        with self._lock:
            self._calls += 1
            waiter = Waiter(rpc, Future()) if self._calls > 1 else None
            leads = waiter and not self._waiters
            if waiter:
                self._waiters.append(waiter)
        try:
            if leads:
                self._flush()
            outcome = (
                waiter.future.result(rpc.deadline - time.monotonic()) if waiter else SEND_ALONE
            )
            return self._call(rpc) if outcome is SEND_ALONE else _unwrap(outcome)
        except TimeoutError:
            raise expired() from None
        finally:
            if waiter:
                waiter.future.cancel()
            with self._lock:
                self._calls -= 1

    def _flush(self) -> None:
        try:
            time.sleep(0)  # gives up the GIL, so that every thread that is ready can join
        finally:
            with self._lock:
                waiters, self._waiters = self._waiters, []
            self._dispatch(waiters)

    def _launch(self, group: list[Waiter]) -> Any:
        def finish(call: Any) -> None:
            if not call.cancelled() and not deliver(group, call.exception() or call.result()):
                self._merging = False

        call = self._start(merge(group), blocking=False)
        call.add_done_callback(finish)
        return call


class TaskSender(_Sender):
    def __init__(self, security: Security, merging: bool) -> None:
        super().__init__(grpc.aio, security, merging)
        self._tasks: set[asyncio.Task[None]] = set()  # the loop itself holds them only weakly
        self._background: asyncio.Task[None] | None = None

    async def run(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    reply = await (self._send(step) if isinstance(step, Rpc) else self._take(step))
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

    async def _take(self, step: Reconnect | Background | float) -> Any:
        if isinstance(step, Reconnect):
            for channel in self.channels.release_one(step.address):
                await channel.close()
        elif isinstance(step, Background):
            self._background = asyncio.create_task(self._run_until_closed(step.flow))
        else:
            await asyncio.sleep(step)

    async def _run_until_closed(self, flow: Flow[None]) -> None:
        with suppress(UnavailableError):
            await self.run(flow)

    async def _send(self, rpc: Rpc) -> Any:
        if not (self._merging and rpc.mergeable):
            return await self._call(rpc)
        self._calls += 1
        try:
            outcome = await self._wait(rpc) if self._calls > 1 else SEND_ALONE
            return await self._call(rpc) if outcome is SEND_ALONE else _unwrap(outcome)
        finally:
            self._calls -= 1

    async def _call(self, rpc: Rpc) -> Any:
        try:
            return await self._start(rpc)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            # Nobody cancelled the caller: gRPC did this because the channel was closed.
            raise _closed() from None

    async def _wait(self, rpc: Rpc) -> object:
        loop = asyncio.get_running_loop()
        if not self._waiters:
            loop.call_soon(self._flush)  # after every task that is ready to run
        self._waiters.append(waiter := Waiter(rpc, loop.create_future()))
        timer = loop.call_later(rpc.deadline - time.monotonic(), lambda: waiter.settle(expired()))
        try:
            return await waiter.future
        finally:
            timer.cancel()

    def _flush(self) -> None:
        waiters, self._waiters = self._waiters, []
        self._dispatch(waiters)

    def _launch(self, group: list[Waiter]) -> Any:
        async def run() -> None:
            try:
                reply = await self._call(merge(group))
            except grpc.RpcError as failure:
                reply = failure
            except UnavailableError:  # closed meanwhile, which each caller will find for itself
                reply = pb.PredictManyResponse()
            if not deliver(group, reply):
                self._merging = False

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)
        return task


def _closed() -> Failure:
    return Failure(grpc.StatusCode.CANCELLED, "the connection was closed")


def _unwrap(outcome: object) -> object:
    if isinstance(outcome, grpc.RpcError):
        raise outcome
    return outcome


def _cancel_when_abandoned(group: list[Waiter], call: Any) -> None:
    def check(future: Any) -> None:
        if future.cancelled() and all(waiter.future.done() for waiter in group):
            call.cancel()

    for waiter in group:
        waiter.future.add_done_callback(check)
