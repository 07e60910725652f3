"""The RPCs of InferenceService. Each maps bytes to bytes, or raises RequestError."""

import asyncio
import time
from collections.abc import Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from gnnserve.engine.asking import find_node_type
from gnnserve.errors import RequestError
from gnnserve.sizes import MIB, format_size
from gnnserve.transport.description import Served
from gnnserve.transport.exchange import Exchange, Reporter
from gnnserve.transport.queries import LinksQuery, NodesQuery, Query, TopQuery
from gnnserve_client.wire import ENVELOPE_BYTES, MAX_QUERIES, pb
from gnnserve_client.wire.ids import count_ids, encode_ids
from gnnserve_client.wire.reasons import Reason

M = TypeVar("M", bound=Message)

_PAGE_NODES = 8192
_PAGE_BYTES = 2 * MIB


class Service:
    def __init__(self, served: Served, reporter: Reporter) -> None:
        self.served, self._engine, self._reporter = served, served.engine, reporter

    async def predict(self, payload: bytes, exchange: Exchange) -> bytes:
        query = NodesQuery(self.served, self.parse(pb.PredictRequest, payload), exchange)
        await query.finish(response := pb.PredictResponse())
        return response.SerializeToString()

    async def score_links(self, payload: bytes, exchange: Exchange) -> bytes:
        query = LinksQuery(self.served, self.parse(pb.ScoreLinksRequest, payload), exchange)
        await query.finish(response := pb.ScoreLinksResponse())
        return response.SerializeToString()

    async def top_links(self, payload: bytes, exchange: Exchange) -> bytes:
        query = TopQuery(self.served, self.parse(pb.TopLinksRequest, payload), exchange)
        await query.finish(response := pb.TopLinksResponse())
        return response.SerializeToString()

    async def predict_many(self, payload: bytes, rpc: Exchange) -> bytes:
        """Each query is a call of its own, to the engine, in the metrics and in the log."""
        arrived, response = time.monotonic(), pb.PredictManyResponse()
        asked = self.parse(pb.PredictManyRequest, payload).queries
        self._require_room(asked)
        begun: list[tuple[Query, pb.Outcome]] = []
        with self._engine.together():
            for each in asked:
                outcome, seconds = response.outcomes.add(), each.timeout_seconds
                deadline = min(rpc.deadline, arrived + seconds) if seconds > 0 else rpc.deadline
                method = "ScoreLinks" if each.HasField("links") else "Predict"
                exchange = Exchange(method, rpc.context, deadline, each.request_id)
                exchange.tally.started = rpc.tally.started
                try:
                    begun.append((self._begin(each, exchange), outcome))
                except Exception as error:
                    self._fail(exchange, error, outcome)
        waiting = []
        for query, outcome in begun:
            if query.pending:
                waiting.append(self._settle(query, outcome))
            else:
                await self._settle(query, outcome)  # which does not suspend
        if waiting:
            await asyncio.gather(*waiting)
        return response.SerializeToString()

    async def predict_all(self, payload: bytes, exchange: Exchange) -> bytes:
        request, engine = self.parse(pb.PredictAllRequest, payload), self._engine
        node_type = find_node_type(engine.servable, request.node_type)
        nodes, token = engine.graph.nodes[node_type], request.page_token or "0"
        if not (
            token.isascii() and token.isdigit() and len(token) < 20 and int(token) < nodes.count
        ):
            raise RequestError(
                "page_token is not one that this server gave", Reason.INVALID_REQUEST
            )
        # Half of a message is left to the rows, and half to their ids.
        limit, _ = self.served.id_limits[request.raw_outputs]
        fitting = _PAGE_BYTES // max(engine.tables[node_type].row_bytes, 1)
        size = max(1, min(limit // 2, _PAGE_NODES, fitting))
        ids = nodes.ids.page(int(token), size, engine.config.max_message_size // 2 - ENVELOPE_BYTES)

        end = int(token) + len(ids)
        response = pb.PredictAllResponse(
            num_nodes=nodes.count, next_page_token=str(end) if end < nodes.count else ""
        )
        encode_ids(ids, response.ids, raw=request.raw_outputs)
        if not request.ids_only:
            asked = pb.PredictRequest(
                ids=response.ids, node_type=node_type, raw_outputs=request.raw_outputs
            )
            await NodesQuery(self.served, asked, exchange).finish(response.nodes)
        return response.SerializeToString()

    async def describe(self, payload: bytes, exchange: Exchange) -> bytes:
        self.parse(pb.DescribeRequest, payload)
        return self.served.describe().SerializeToString()

    def parse(self, kind: type[M], payload: bytes) -> M:
        if len(payload) > (limit := self._engine.config.max_message_size):
            size = f"{len(payload):,} bytes, and --max-message-size is {format_size(limit)}"
            raise RequestError(f"the request has {size}", Reason.OVER_LIMIT)
        try:
            return kind.FromString(payload)
        except DecodeError:
            message = f"the request is not a valid {kind.__name__}"
            raise RequestError(message, Reason.INVALID_REQUEST) from None

    def _begin(self, query: pb.Query, exchange: Exchange) -> Query:
        if query.HasField("nodes"):
            return NodesQuery(self.served, query.nodes, exchange)
        if query.HasField("links"):
            return LinksQuery(self.served, query.links, exchange)
        raise RequestError("a query must set nodes or links", Reason.INVALID_REQUEST)

    async def _settle(self, query: Query, outcome: pb.Outcome) -> None:
        try:
            await query.finish(outcome.links if isinstance(query, LinksQuery) else outcome.nodes)
        except asyncio.CancelledError:
            self._reporter.cancelled(query.exchange)
            raise
        except Exception as error:
            self._fail(query.exchange, error, outcome)
        else:
            self._reporter.succeeded(query.exchange)

    def _fail(self, exchange: Exchange, error: Exception, outcome: pb.Outcome) -> None:
        code, told = self._reporter.failed(exchange, error)
        outcome.failure.CopyFrom(
            pb.Failure(
                code=code.value[0], message=str(told), reason=told.reason, details=told.trailers
            )
        )

    def _require_room(self, queries: Sequence[pb.Query]) -> None:
        """The queries' answers must fit in one message together."""
        if len(queries) > MAX_QUERIES:
            raise RequestError(
                f"there are {len(queries):,} queries, and at most {MAX_QUERIES:,} may be",
                Reason.OVER_LIMIT,
            )
        limits = self.served.id_limits
        share = len(queries) * self.served.envelope_bytes / self._engine.config.max_message_size
        for query in queries:
            if query.HasField("links"):
                count, raw = 2 * count_ids(query.links.sources), query.links.raw_outputs
            else:
                count, raw = count_ids(query.nodes.ids), query.nodes.raw_outputs
            share += count / max(limits[raw][0], 1)
        if share > 1:
            raise RequestError(
                f"together, the queries are over {limits[True][1]}", Reason.OVER_LIMIT
            )
