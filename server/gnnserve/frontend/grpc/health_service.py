"""This module implements gRPC's standard health service."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse


class Health(health.aio.HealthServicer):
    """`Health` reports NOT_SERVING at first, SERVING after `open`, and NOT_SERVING after `close`.

    Closing is final. Only the event loop's thread may change the status.
    """

    def __init__(self, services: Collection[str]) -> None:
        super().__init__()
        self._services = {"", *services}
        self._opened = asyncio.Event()
        self._closed = asyncio.Event()

    @property
    def serving(self) -> bool:
        return self._opened.is_set() and not self._closed.is_set()

    async def publish(self) -> None:
        """Give every service's current status to the base class, which answers `Check` calls."""
        for service in self._services:
            await self.set(service, self._status(service).status)

    async def open(self) -> None:
        self._opened.set()
        await self.publish()

    async def close(self) -> None:
        self._closed.set()
        # Setting `_opened` wakes the `Watch` calls that are still waiting for the warm-up to end.
        self._opened.set()
        await self.publish()
        # Yielding to the event loop lets each `Watch` call send its last status.
        await asyncio.sleep(0)

    async def Watch(  # type: ignore[override]
        self, request: HealthCheckRequest, context: Any
    ) -> AsyncIterator[HealthCheckResponse]:
        """Stream the status and each change to it, and end the stream after the last change.

        gRPC's own `Watch` never ends, so it would hold up a shutdown for the whole grace period.
        """
        last = self._status(request.service)
        yield last
        for change in (self._opened, self._closed):
            await change.wait()
            status = self._status(request.service)
            if status != last:
                last = status
                yield status

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self.serving else "NOT_SERVING")
