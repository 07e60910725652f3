"""The RPCs of InferenceService. Each decodes, calls the engine, and encodes."""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

from gnnserve.engine.engine import Answer, Engine
from gnnserve.errors import RequestError
from gnnserve.metrics import Metrics
from gnnserve.sizes import MIB, format_size
from gnnserve.transport.description import describe, id_limit, output_spec
from gnnserve.transport.exchange import Exchange, Reporter
from gnnserve_client.wire import ENVELOPE_BYTES, MAX_QUERIES, pb
from gnnserve_client.wire.ids import decode_ids, encode_ids
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import encode_tensor

M = TypeVar("M", bound=Message)

_PAGE_NODES = 8192
_PAGE_BYTES = 2 * MIB


class _Query(NamedTuple):
    """A request that the engine has begun to answer."""

    request: pb.PredictRequest
    answer: Answer
    exchange: Exchange


class Service:
    """Its RPCs take and return serialised messages, and raise RequestError."""

    def __init__(self, engine: Engine, metrics: Metrics, reporter: Reporter) -> None:
        self._engine, self._metrics, self._reporter = engine, metrics, reporter
        self.model_version = engine.servable.model_version
        self._output_spec = output_spec(engine)
        self._id_limits = {raw: id_limit(engine, raw=raw) for raw in (True, False)}

    async def predict(self, payload: bytes, exchange: Exchange) -> bytes:
        response = await self.answer(self.parse(pb.PredictRequest, payload), exchange)
        return response.SerializeToString()

    async def predict_many(self, payload: bytes, rpc: Exchange) -> bytes:
        """Each query is a call of its own, to the engine, in the metrics and in the log."""
        arrived, response = time.monotonic(), pb.PredictManyResponse()
        queries = self.parse(pb.PredictManyRequest, payload).queries
        self._require_room(queries)

        async def settle(query: _Query, outcome: pb.Outcome) -> None:
            try:
                await self._finish(query, outcome.nodes)
            except asyncio.CancelledError:
                self._reporter.cancelled(query.exchange)
                raise
            except Exception as error:
                fail(query.exchange, error, outcome)
            else:
                self._reporter.succeeded(query.exchange)

        def fail(exchange: Exchange, error: Exception, outcome: pb.Outcome) -> None:
            code, told = self._reporter.failed(exchange, error)
            outcome.failure.CopyFrom(
                pb.Failure(
                    code=code.value[0], message=str(told), reason=told.reason, details=told.trailers
                )
            )

        waiting = []  # all are queued before any is awaited, so that they can share a batch
        for each in queries:
            outcome, seconds = response.outcomes.add(), each.timeout_seconds
            deadline = min(rpc.deadline, arrived + seconds) if seconds > 0 else rpc.deadline
            exchange = Exchange("Predict", rpc.context, deadline, each.request_id)
            exchange.tally.started = rpc.tally.started
            try:
                if not each.HasField("nodes"):
                    raise RequestError("a query must set nodes", Reason.INVALID_REQUEST)
                query = self._begin(each.nodes, exchange)
            except Exception as error:
                fail(exchange, error, outcome)
                continue
            if query.answer.pending:
                waiting.append(settle(query, outcome))
            else:
                await settle(query, outcome)  # which does not suspend
        if waiting:
            await asyncio.gather(*waiting)
        return response.SerializeToString()

    async def predict_all(self, payload: bytes, exchange: Exchange) -> bytes:
        request = self.parse(pb.PredictAllRequest, payload)
        nodes, token = self._engine.nodes(request.node_type), request.page_token or "0"
        if not (
            token.isascii() and token.isdigit() and len(token) < 20 and int(token) < nodes.count
        ):
            raise RequestError(
                "page_token is not one that this server gave", Reason.INVALID_REQUEST
            )
        # Half of a message is left to the rows, and half to their ids.
        limit, _ = self._id_limits[request.raw_outputs]
        size = max(
            1, min(limit // 2, _PAGE_NODES, _PAGE_BYTES // max(self._engine.table.row_bytes, 1))
        )
        ids = nodes.ids.page(
            int(token), size, self._engine.config.max_message_size // 2 - ENVELOPE_BYTES
        )

        end = int(token) + len(ids)
        response = pb.PredictAllResponse(
            num_nodes=nodes.count, next_page_token=str(end) if end < nodes.count else ""
        )
        if request.raw_outputs or isinstance(ids, list):
            encode_ids(ids, response.ids)
        else:
            response.ids.integers.extend(ids.tolist())
        if not request.ids_only:
            asked = pb.PredictRequest(
                ids=response.ids, node_type=request.node_type, raw_outputs=request.raw_outputs
            )
            await self._finish(self._begin(asked, exchange), response.nodes)
        return response.SerializeToString()

    async def describe(self, payload: bytes, exchange: Exchange) -> bytes:
        self.parse(pb.DescribeRequest, payload)
        return self.description().SerializeToString()

    def description(self) -> pb.DescribeResponse:
        return describe(self._engine)

    async def answer(self, request: pb.PredictRequest, exchange: Exchange) -> pb.PredictResponse:
        await self._finish(self._begin(request, exchange), response := pb.PredictResponse())
        return response

    def require_within_limit(self, request: pb.PredictRequest, num_ids: int) -> None:
        limit, setting = self._id_limits[request.raw_outputs]
        if num_ids > limit:
            message = f"the request has {num_ids:,} ids, and {setting} allows {limit:,} a call"
            raise RequestError(message, Reason.OVER_LIMIT)

    def _begin(self, request: pb.PredictRequest, exchange: Exchange) -> _Query:
        try:
            ids = decode_ids(request.ids)
        except ValueError as error:
            raise RequestError(str(error), Reason.INVALID_REQUEST) from None
        exchange.nodes = len(ids)
        self.require_within_limit(request, len(ids))
        exchange.tally.lap("decode")
        answer = self._engine.begin(
            request.node_type, ids, request.allow_missing, exchange.deadline, exchange.tally
        )
        return _Query(request, answer, exchange)

    async def _finish(self, query: _Query, response: pb.PredictResponse) -> None:
        request, answer, tally = query.request, query.answer, query.exchange.tally
        timing = response.timing
        if answer.pending:
            await self._engine.finish(answer.pending, tally)
            timing.queue_seconds = tally.seconds["queue"]
            timing.sample_seconds = tally.shared_seconds.get("sample", 0.0)
            timing.gather_seconds = tally.shared_seconds.get("gather", 0.0)
            timing.forward_seconds = tally.shared_seconds.get("forward", 0.0)
        timing.lookup_seconds = tally.seconds["lookup"]
        timing.total_seconds = time.perf_counter() - tally.started

        response.graph_version = answer.graph_version
        response.model_version = self.model_version
        encode_tensor(answer.outputs, response.outputs, raw=request.raw_outputs)
        if len(answer.missing):
            response.missing_positions.extend(answer.missing.tolist())
        if request.known_model_version != self.model_version:
            response.output_spec.CopyFrom(self._output_spec)
        tally.lap("encode")
        self._metrics.record(tally)
        self._metrics.nodes.inc(len(answer.outputs))

    def _require_room(self, queries: Sequence[pb.Query]) -> None:
        """The queries' answers must fit in one message together."""
        if len(queries) > MAX_QUERIES:
            raise RequestError(
                f"there are {len(queries):,} queries, and at most {MAX_QUERIES:,} may be",
                Reason.OVER_LIMIT,
            )
        share = (
            len(queries)
            * (ENVELOPE_BYTES + self._output_spec.ByteSize())
            / self._engine.config.max_message_size
        )
        for request in (query.nodes for query in queries):
            ids = request.ids
            count = len(ids.raw_integers) // 8 or len(ids.texts) or len(ids.integers)
            share += count / max(self._id_limits[request.raw_outputs][0], 1)
        if share > 1:
            _, setting = self._id_limits[True]
            raise RequestError(f"together, the queries are over {setting}", Reason.OVER_LIMIT)

    def parse(self, kind: type[M], payload: bytes) -> M:
        if len(payload) > (limit := self._engine.config.max_message_size):
            size = f"{len(payload):,} bytes, and --max-message-size is {format_size(limit)}"
            raise RequestError(f"the request has {size}", Reason.OVER_LIMIT)
        try:
            return kind.FromString(payload)
        except DecodeError:
            message = f"the request is not a valid {kind.__name__}"
            raise RequestError(message, Reason.INVALID_REQUEST) from None
