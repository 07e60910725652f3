"""This module wraps gnnserve's SDK and Triton's client, so that one load generator drives both."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

import aiohttp
import numpy as np
import orjson

from gnnserve_client import AsyncClient

_READY_SECONDS = 300

Predict = Callable[[np.ndarray], Awaitable[np.ndarray]]
Connection = AbstractAsyncContextManager[Predict]


@asynccontextmanager
async def through_sdk(address: str, merge: bool, timeout: float) -> AsyncIterator[Predict]:
    async def predict(ids: np.ndarray) -> np.ndarray:
        return (await client.predict(ids)).outputs

    async with AsyncClient(address, merge=merge, timeout=timeout, retries=0) as client:
        await client.wait_ready(_READY_SECONDS)
        yield predict


@asynccontextmanager
async def through_tritonclient(address: str) -> AsyncIterator[Predict]:
    from tritonclient.grpc import aio as triton

    async def predict(ids: np.ndarray) -> np.ndarray:
        tensor = triton.InferInput("ids", [len(ids), 1], "INT64").set_data_from_numpy(ids[:, None])
        return (await client.infer("default", [tensor])).as_numpy("outputs")

    async with triton.InferenceServerClient(address) as client:
        async with asyncio.timeout(_READY_SECONDS):
            while True:
                with suppress(triton.InferenceServerException):
                    if await client.is_model_ready("default"):
                        break
                await asyncio.sleep(0.5)
        yield predict


@asynccontextmanager
async def through_http(address: str) -> AsyncIterator[Predict]:
    async def predict(ids: np.ndarray) -> np.ndarray:
        async with session.post("/v1/predict", json={"ids": ids.tolist()}) as response:
            response.raise_for_status()
            return np.array(orjson.loads(await response.read())["outputs"], np.float32)

    async with aiohttp.ClientSession(f"http://{address}") as session:
        async with asyncio.timeout(_READY_SECONDS):
            while True:
                with suppress(aiohttp.ClientError):
                    await session.get("/v2/health/ready", raise_for_status=True)
                    break
                await asyncio.sleep(0.1)
        yield predict
