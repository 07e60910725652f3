"""The RPCs of InferenceService. Each decodes, calls the engine, and encodes."""

import time
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from gnnserve.engine.engine import Engine
from gnnserve.errors import RequestError
from gnnserve.metrics import Metrics, Tally
from gnnserve.sizes import format_size
from gnnserve.transport.description import describe, id_limit, output_spec
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import decode_ids
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import encode_tensor

M = TypeVar("M", bound=Message)


class Service:
    """Its methods take and return serialised messages, and raise RequestError."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._metrics = engine, metrics
        self._output_spec = output_spec(engine)
        self._id_limits = {raw: id_limit(engine, raw=raw) for raw in (True, False)}

    async def predict(self, payload: bytes, deadline: float) -> bytes:
        started, tally, engine = time.perf_counter(), Tally(), self._engine
        request = self._parse(pb.PredictRequest, payload)
        try:
            ids = decode_ids(request.ids)
        except ValueError as error:
            raise RequestError(str(error), Reason.INVALID_REQUEST) from None
        limit, setting = self._id_limits[request.raw_outputs]
        if len(ids) > limit:
            message = f"the request has {len(ids):,} ids, and {setting} allows {limit:,} a call"
            raise RequestError(message, Reason.OVER_LIMIT)
        tally.lap("decode")

        answer = await engine.predict(
            request.node_type, ids, request.allow_missing, deadline, tally
        )

        version = engine.servable.model_version
        response = pb.PredictResponse(graph_version=answer.graph_version, model_version=version)
        _fill_timing(response.timing, time.perf_counter() - started, tally, answer.batches)
        encode_tensor(answer.outputs, response.outputs, raw=request.raw_outputs)
        if len(answer.missing):
            response.missing_positions.extend(answer.missing.tolist())
        if request.known_model_version != version:
            response.output_spec.CopyFrom(self._output_spec)
        encoded = response.SerializeToString()
        tally.lap("encode")
        self._metrics.record(tally)
        self._metrics.nodes.inc(len(ids))
        return encoded

    async def describe(self, payload: bytes, deadline: float) -> bytes:
        self._parse(pb.DescribeRequest, payload)
        return describe(self._engine).SerializeToString()

    def _parse(self, kind: type[M], payload: bytes) -> M:
        if len(payload) > (limit := self._engine.config.max_message_size):
            raise RequestError(
                f"the request has {len(payload):,} bytes, and --max-message-size is {format_size(limit)}",
                Reason.OVER_LIMIT,
            )
        try:
            return kind.FromString(payload)
        except DecodeError:
            message = f"the request is not a valid {kind.__name__}"
            raise RequestError(message, Reason.INVALID_REQUEST) from None


def _fill_timing(timing: pb.Timing, seconds: float, call: Tally, batches: list[Tally]) -> None:
    timing.total_seconds = seconds
    timing.lookup_seconds = call.seconds["lookup"]
    timing.queue_seconds = call.seconds.get("queue", 0.0)
    for batch in batches:
        timing.sample_seconds += batch.seconds.get("sample", 0.0)
        timing.gather_seconds += batch.seconds.get("gather", 0.0)
        timing.forward_seconds += batch.seconds.get("forward", 0.0)
