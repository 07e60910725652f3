"""The RPCs of InferenceService. Each maps bytes to bytes, or raises RequestError."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from google.protobuf.message import Message

from gnnserve.errors import RequestError
from gnnserve.frontend.context import Reporter, RequestContext
from gnnserve.frontend.grpc.parsing import parse
from gnnserve.frontend.metadata import Served
from gnnserve.frontend.queries import (
    BehindError,
    LinksQuery,
    NodesQuery,
    Query,
    TopQuery,
    decoded_steps,
    require_version,
)
from gnnserve.graph.naming import invalid
from gnnserve.live.background import Steward
from gnnserve.sizes import MIB
from gnnserve.variants import variant
from gnnserve_client.wire import ENVELOPE_BYTES, MAX_QUERIES, pb
from gnnserve_client.wire.ids import count_ids, encode_ids
from gnnserve_client.wire.reasons import Reason

M = TypeVar("M", bound=Message)
Method: TypeAlias = Callable[["Service", bytes, RequestContext], Awaitable[bytes]]

_PAGE_NODES = 8192
_PAGE_BYTES = 2 * MIB


class Service:
    def __init__(self, steward: Steward, reporter: Reporter) -> None:
        self.steward, self._reporter, runtime = steward, reporter, steward.runtime
        self.gate, self._pages, self._config = runtime.gate, runtime.pages, runtime.config
        self.served = Served(runtime.engine)
        runtime.on_takeover = lambda engine: setattr(self, "served", Served(engine))

    async def read(self, method: Method, payload: bytes, exchange: RequestContext) -> bytes:
        """Answer inside the gate. A call that is ahead of the graph waits outside, once."""
        try:
            return await self.gate.through(exchange.timings, method, self, payload, exchange)
        except BehindError as error:
            await self.steward.receptive_field(error.min_version, exchange.deadline)
        exchange.has_waited = True
        exchange.timings.lap("queue")
        return await self.gate.through(exchange.timings, method, self, payload, exchange)

    async def predict(self, payload: bytes, exchange: RequestContext) -> bytes:
        request = self.parse(pb.PredictRequest, payload)
        return await self._answer(NodesQuery, request, pb.PredictResponse(), exchange)

    async def score_links(self, payload: bytes, exchange: RequestContext) -> bytes:
        request = self.parse(pb.ScoreLinksRequest, payload)
        return await self._answer(LinksQuery, request, pb.ScoreLinksResponse(), exchange)

    async def top_links(self, payload: bytes, exchange: RequestContext) -> bytes:
        request = self.parse(pb.TopLinksRequest, payload)
        return await self._answer(TopQuery, request, pb.TopLinksResponse(), exchange)

    async def predict_many(self, payload: bytes, rpc: RequestContext) -> bytes:
        """Each query is a call of its own, to the engine, in the metrics and in the log."""
        arrived, response = time.monotonic(), pb.PredictManyResponse()
        request = self.parse(pb.PredictManyRequest, payload)
        self._require_room(request.queries)
        if request.HasField("assuming") or (self.steward.is_replica and not rpc.has_waited):
            asked = (max(q.nodes.min_version, q.links.min_version) for q in request.queries)
            require_version(self.served, max(asked, default=0))  # or else each fails by itself
        served = await self._assuming(request, rpc) if request.HasField("assuming") else self.served
        begun: list[tuple[Query, pb.Outcome]] = []
        failed = []
        with served.engine.together():
            for each in request.queries:
                outcome, seconds = response.outcomes.add(), each.timeout_seconds
                deadline = min(rpc.deadline, arrived + seconds) if seconds > 0 else rpc.deadline
                method = "ScoreLinks" if each.HasField("links") else "Predict"
                exchange = RequestContext(method, rpc.context, deadline, each.request_id)
                exchange.timings.started = rpc.timings.started
                try:
                    begun.append((_begin(served, each, exchange), outcome))
                except Exception as error:
                    failed.append((exchange, error, outcome))
        if any(query.pending for query, _ in begun):
            self.gate.require_entry()  # before anything is reported, as it may be begun again
        for failure in failed:
            self._fail(*failure)
        waiting = []
        for query, outcome in begun:
            if query.pending:
                waiting.append(self._settle(query, outcome))
            else:
                await self._settle(query, outcome)  # which does not suspend
        if waiting:
            await asyncio.gather(*waiting)
        return response.SerializeToString()

    async def predict_all(self, payload: bytes, exchange: RequestContext) -> bytes:
        request, engine = self.parse(pb.PredictAllRequest, payload), self.served.engine
        require_version(self.served, request.min_version)
        node_type = engine.find_node_type(request.node_type)
        # Half of a message is left to the rows, and half to their ids.
        limit, _ = self.served.id_limits[request.raw_outputs]
        fitting = _PAGE_BYTES // max(engine.tables[node_type].row_bytes, 1)
        size = max(1, min(limit // 2, _PAGE_NODES, fitting))
        room = self._config.max_message_size // 2 - ENVELOPE_BYTES
        ids, token = self._pages.page(engine.graph, node_type, request.page_token, size, room)
        count = engine.graph.nodes[node_type].num_alive
        response = pb.PredictAllResponse(
            num_nodes=count, next_page_token=token, graph_version=engine.graph.version
        )
        encode_ids(ids, response.ids, raw=request.raw_outputs)
        if not request.ids_only:
            asked = pb.PredictRequest(
                ids=response.ids, node_type=node_type, raw_outputs=request.raw_outputs
            )
            await NodesQuery(self.served, asked, exchange).finish(response.nodes)
        return response.SerializeToString()

    async def describe(self, payload: bytes, exchange: RequestContext) -> bytes:
        require_version(self.served, self.parse(pb.DescribeRequest, payload).min_version)
        return self.served.describe().SerializeToString()

    def parse(self, kind: type[M], payload: bytes) -> M:
        return parse(kind, payload, self._config)

    async def _answer(
        self, kind: Any, request: Any, response: Message, exchange: RequestContext
    ) -> bytes:
        require_version(self.served, request.min_version)  # before a what-if is checked against it
        served = (
            await self._assuming(request, exchange) if request.HasField("assuming") else self.served
        )
        await kind(served, request, exchange).finish(response)
        return response.SerializeToString()

    async def _assuming(self, request: Any, exchange: RequestContext) -> Served:
        steps, count = decoded_steps(request.assuming), _count_targets(request)
        exchange.timings.lap("decode")
        engine = await self.served.engine.assuming(
            steps, count, exchange.deadline, exchange.timings
        )
        return variant(self.served, engine=engine)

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

    def _fail(self, exchange: RequestContext, error: Exception, outcome: pb.Outcome) -> None:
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
        share = len(queries) * self.served.envelope_bytes / self._config.max_message_size
        for query in queries:
            request = query.links if query.HasField("links") else query.nodes
            share += _count_targets(request) / max(limits[request.raw_outputs][0], 1)
        if share > 1:
            raise RequestError(
                f"together, the queries are over {limits[True][1]}", Reason.OVER_LIMIT
            )


def _begin(served: Served, query: pb.Query, exchange: RequestContext) -> Query:
    if not (field := query.WhichOneof("kind")):
        raise invalid("a query must set nodes or links")
    if (request := getattr(query, field)).HasField("assuming"):
        message = "a query may not have an assuming of its own: set the PredictManyRequest's"
        raise invalid(message)
    return (NodesQuery if field == "nodes" else LinksQuery)(served, request, exchange)


def _count_targets(request: Any) -> float:
    if isinstance(request, pb.PredictRequest):
        return count_ids(request.ids)
    if isinstance(request, pb.ScoreLinksRequest):
        return 2 * count_ids(request.sources)
    if isinstance(request, pb.PredictManyRequest):
        return sum(_count_targets(q.nodes) + _count_targets(q.links) for q in request.queries)
    return math.inf
