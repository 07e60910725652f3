"""This module holds the client for asyncio.

The methods hold no logic of their own. Each gets a generator from `_core`, which yields the RPCs
that the method needs. A `TaskSender` then makes those RPCs.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Literal, Self

from gnnserve_client._arguments import Asked, EdgeTypeName, EventOffsets
from gnnserve_client._base_client import LONG_SECONDS, BaseClient
from gnnserve_client._change import Change
from gnnserve_client._comparison import Comparison, compare_request
from gnnserve_client._core import Cursor
from gnnserve_client._description import Description
from gnnserve_client._prediction import Prediction
from gnnserve_client._queries import EdgesQuery, Links, Nodes, TopQuery
from gnnserve_client._scores import LinkScores, TopLinks
from gnnserve_client._seeing import (
    Edges,
    Explanation,
    NodeRecords,
    edges_request,
    explain_request,
    nodes_request,
)
from gnnserve_client._senders import TaskSender
from gnnserve_client._streams import Stream


class AsyncClient(BaseClient):
    """An `AsyncClient` calls a gnnserve server from asyncio, with the same methods as `Client`.

    Use a client on only one event loop. Its connections are tied to the loop on which it makes its
    first call.
    """

    _sender_type = TaskSender
    _sender: TaskSender

    async def predict(
        self,
        ids: Iterable[Any],
        node_type: str | None = None,
        *,
        missing: Literal["raise", "nan"] = "raise",
        assuming: Change | None = None,
        min_version: int | None = None,
        output: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Prediction:
        """This is the asyncio form of `Client.predict`.

        Cancelling the task cancels the call on the server too.
        """
        nodes = Nodes(ids, node_type, output=output)
        options = self._core.read_options(missing, assuming, min_version, model)
        return await self._sender.run(self._core.predict(nodes, options, timeout))

    async def predict_edges(
        self,
        keys: Iterable[Any],
        edge_type: EdgeTypeName = None,
        *,
        missing: Literal["raise", "nan"] = "raise",
        assuming: Change | None = None,
        min_version: int | None = None,
        output: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Prediction:
        """This is the asyncio form of `Client.predict_edges`."""
        edges = EdgesQuery(keys, edge_type, output)
        options = self._core.read_options(missing, assuming, min_version, model)
        return await self._sender.run(self._core.predict_edges(edges, options, timeout))

    async def score_links(
        self,
        pairs: Iterable[Any],
        edge_type: EdgeTypeName = None,
        *,
        missing: Literal["raise", "nan"] = "raise",
        assuming: Change | None = None,
        min_version: int | None = None,
        attributes: Mapping[str, Any] | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> LinkScores:
        """This is the asyncio form of `Client.score_links`."""
        links = Links(pairs, edge_type, attributes=attributes)
        options = self._core.read_options(missing, assuming, min_version, model)
        return await self._sender.run(self._core.score_links(links, options, timeout))

    async def top_links(
        self,
        ids: Iterable[Any],
        k: int,
        edge_type: EdgeTypeName = None,
        candidates: Iterable[Any] | None = None,
        exclude_existing: bool = True,
        *,
        exclude_self: bool = False,
        assuming: Change | None = None,
        min_version: int | None = None,
        exclude: Iterable[Any] | None = None,
        missing: Literal["raise", "skip"] = "raise",
        attributes: Mapping[str, Any] | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> TopLinks:
        """This is the asyncio form of `Client.top_links`."""
        query = TopQuery(
            ids,
            k,
            edge_type,
            candidates,
            exclude_existing,
            exclude_self,
            exclude,
            attributes,
            missing,
        )
        options = self._core.read_options("raise", assuming, min_version, model)
        return await self._sender.run(self._core.top_links(query, options, timeout))

    async def predict_many(
        self,
        queries: Iterable[Nodes | Links],
        *,
        missing: Literal["raise", "nan"] = "raise",
        assuming: Change | None = None,
        min_version: int | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """This is the asyncio form of `Client.predict_many`."""
        options = self._core.read_options(missing, assuming, min_version, model)
        return await self._sender.run(self._core.predict_many(queries, options, timeout))

    async def predict_all(
        self,
        node_type: str | None = None,
        *,
        output: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[Prediction]:
        """This is the asyncio form of `Client.predict_all`."""
        asked = Asked.of(node_type, output, model)
        cursor: Cursor | None = Cursor()
        while cursor:
            page, cursor = await self._sender.run(self._core.page(asked, cursor, timeout))
            yield page

    async def ids(
        self,
        node_type: str | None = None,
        *,
        model: str | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """This is the asyncio form of `Client.ids`."""
        return await self._sender.run(self._core.ids(Asked.of(node_type, None, model), timeout))

    async def compare(
        self,
        model: str,
        other: str,
        node_type: str | None = None,
        *,
        output: str | None = None,
        top: int = 10,
        min_version: int | None = None,
        timeout: float = LONG_SECONDS,
    ) -> Comparison:
        """This is the asyncio form of `Client.compare`."""
        request = compare_request(other, node_type, output, top)
        options = self._core.read_options("raise", None, min_version, model)
        return await self._sender.run(self._core.compare(request, options, timeout))

    async def get_nodes(
        self,
        ids: Iterable[Any],
        node_type: str | None = None,
        *,
        assuming: Change | None = None,
        min_version: int | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> NodeRecords:
        """This is the asyncio form of `Client.get_nodes`."""
        request = nodes_request(ids, node_type)
        options = self._core.read_options("raise", assuming, min_version, model)
        return await self._sender.run(self._core.get_nodes(request, options, timeout))

    async def get_edges(
        self,
        id: Any,
        node_type: str | None = None,
        edge_type: EdgeTypeName = None,
        direction: Literal["in", "out", "both"] = "in",
        limit: int = 1000,
        *,
        page_token: str | None = None,
        assuming: Change | None = None,
        min_version: int | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Edges:
        """This is the asyncio form of `Client.get_edges`."""
        request = edges_request(id, node_type, edge_type, direction, limit, page_token)
        options = self._core.read_options("raise", assuming, min_version, model)
        return await self._sender.run(self._core.get_edges(request, options, timeout))

    async def explain(
        self,
        id: Any,
        node_type: str | None = None,
        column: int | None = None,
        top: int = 10,
        assuming: Change | None = None,
        *,
        undirected: bool = False,
        min_version: int | None = None,
        output: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Explanation:
        """This is the asyncio form of `Client.explain`."""
        request = explain_request([id], node_type, None, column, top, undirected, output)
        options = self._core.read_options("raise", assuming, min_version, model)
        return await self._sender.run(self._core.explain(request, options, timeout))

    async def explain_link(
        self,
        source: Any,
        target: Any,
        edge_type: EdgeTypeName = None,
        column: int | None = None,
        top: int = 10,
        assuming: Change | None = None,
        *,
        undirected: bool = False,
        min_version: int | None = None,
        attributes: Mapping[str, Any] | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Explanation:
        """This is the asyncio form of `Client.explain_link`."""
        request = explain_request(
            [source, target], None, edge_type, column, top, undirected, attributes=attributes
        )
        options = self._core.read_options("raise", assuming, min_version, model)
        return await self._sender.run(self._core.explain(request, options, timeout))

    async def update(
        self,
        change: Change,
        request_id: str | None = None,
        *,
        source: str | None = None,
        offset: int | None = None,
        first_offset: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """This is the asyncio form of `Client.update`.

        The change may be applied even if the task is cancelled.
        """
        offsets = EventOffsets(source, offset, first_offset)
        return await self._sender.run(self._core.update(change, request_id, offsets, timeout))

    async def offsets(self, *, timeout: float | None = None) -> dict[str, int]:
        """This is the asyncio form of `Client.offsets`."""
        return await self._sender.run(self._core.offsets(timeout))

    def changes(
        self, since: int = 0, *, follow: bool = True, timeout: float | None = None
    ) -> AsyncIterator[tuple[int, Change]]:
        """This is the asyncio form of `Client.changes`. Use it with `async for`."""
        return self._iterate(self._core.changes(since, follow, timeout))

    def watch(
        self,
        above: float,
        column: int = 0,
        node_type: str | None = None,
        *,
        output: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[Prediction]:
        """This is the asyncio form of `Client.watch`. Use it with `async for`."""
        return self._iterate(
            self._core.watch(above, column, Asked.of(node_type, output, model), timeout)
        )

    async def erase(
        self, ids: Iterable[Any], node_type: str | None = None, *, timeout: float = LONG_SECONDS
    ) -> list[str]:
        """This is the asyncio form of `Client.erase`."""
        return await self._sender.run(self._core.erase(ids, node_type, timeout))

    async def snapshot(self, *, model: str | None = None, timeout: float = LONG_SECONDS) -> str:
        """This is the asyncio form of `Client.snapshot`."""
        await asyncio.to_thread(self._core.require_one_server, "snapshot")
        return await self._sender.run(self._core.snapshot(model, timeout))

    async def reload(self, *, model: str | None = None, timeout: float = LONG_SECONDS) -> str:
        """This is the asyncio form of `Client.reload`."""
        await asyncio.to_thread(self._core.require_one_server, "reload")
        return await self._sender.run(self._core.reload(model, timeout))

    async def describe(
        self, *, model: str | None = None, timeout: float | None = None
    ) -> Description:
        """This is the asyncio form of `Client.describe`."""
        return await self._sender.run(self._core.describe(model, timeout))

    async def is_serving(self, *, timeout: float | None = None) -> bool:
        """This is the asyncio form of `Client.is_serving`."""
        return await self._sender.run(self._core.is_serving(timeout))

    async def wait_ready(self, timeout: float = 60) -> None:
        """This is the asyncio form of `Client.wait_ready`."""
        await self._sender.run(self._core.wait_ready(timeout))

    async def close(self) -> None:
        """This is the asyncio form of `Client.close`."""
        await self._sender.close()

    async def _iterate(self, stream: Stream) -> AsyncIterator[Any]:
        while not stream.has_ended:
            for item in await self._sender.run(stream.poll()):
                yield item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
