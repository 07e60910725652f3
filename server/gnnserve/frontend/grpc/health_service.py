"""gRPC's health service."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse


class Health(health.aio.HealthServicer):
    """NOT_SERVING, then SERVING, then NOT_SERVING for good. It belongs to the event loop."""

    def __init__(self, services: Collection[str]) -> None:
        super().__init__()
        self._services = {"", *services}
        self._opened, self._closed = asyncio.Event(), asyncio.Event()

    @property
    def serving(self) -> bool:
        return self._opened.is_set() and not self._closed.is_set()

    async def publish(self) -> None:
        for service in self._services:
            await self.set(service, self._status(service).status)

    async def open(self) -> None:
        self._opened.set()
        await self.publish()

    async def close(self) -> None:
        self._closed.set()
        self._opened.set()  # wakes those who are watching a warm-up
        await self.publish()
        await asyncio.sleep(0)  # in which each watcher is told

    async def Watch(  # type: ignore[override]
        self, request: HealthCheckRequest, context: Any
    ) -> AsyncIterator[HealthCheckResponse]:
        """It ends after the last change. The stock one would hold up a shutdown to its limit."""
        yield (last := self._status(request.service))
        for change in (self._opened, self._closed):
            await change.wait()
            if (status := self._status(request.service)) != last:
                yield (last := status)

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self.serving else "NOT_SERVING")
