"""A caller's trace continues through the SDK and the server."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gnnserve_client import AsyncClient, Change, UnknownNodeError
from tests.http.calling import send
from tests.servers import Command, Served


@pytest.fixture
def spans(monkeypatch):
    """Record this process's spans. OpenTelemetry's own way to set a provider works only once."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def children(spans, parent):
    found = [it for it in spans() if it.parent and it.parent.span_id == parent.context.span_id]
    return sorted(found, key=lambda span: span.start_time)


def test_each_stage_has_a_span_within_the_callers(sage, spans, tmp_path):
    with (
        Served(*sage[:2], state_dir=tmp_path, answer_cache=False) as served,
        trace.get_tracer("test").start_as_current_span("checkout") as root,
    ):
        prediction = served.client.predict([7])
        served.client.update(Change().add_edges([1], [2]))
        with pytest.raises(UnknownNodeError):
            served.predict([900])
    calls = children(spans, root)
    read, write, failed = (children(spans, call)[0] for call in calls)
    assert [call.kind for call in calls] == [trace.SpanKind.CLIENT] * 3
    assert (read.name, read.kind) == ("gnnserve.Predict", trace.SpanKind.SERVER)
    assert read.attributes["gnnserve.request_id"] == prediction.request_id
    stages = children(spans, read)
    expected = ["decode", "lookup", "queue", "sample", "gather", "forward", "encode"]
    assert sorted(stage.name for stage in stages) == sorted(expected)
    assert all(read.start_time <= it.start_time <= it.end_time <= read.end_time for it in stages)
    assert [stage.name for stage in children(spans, write)] == ["commit", "apply"]
    assert failed.status.description == calls[2].status.description == "NOT_FOUND"


def test_merged_calls_stay_in_their_own_traces(sage_server, spans):
    async def traced(client, id):
        with trace.get_tracer("test").start_as_current_span("root") as root:
            await client.predict([id])
        return root

    async def main():
        async with AsyncClient(sage_server.address) as client:
            return await asyncio.gather(*(traced(client, id) for id in range(8)))

    for root in asyncio.run(main()):
        [call] = children(spans, root)
        assert [span.name for span in children(spans, call)] == ["gnnserve.Predict"]


def test_http_continues_only_a_trace_that_is_sampled(sage, spans):
    with Served(*sage[:2], http_port=0) as served:
        for header in ("garbage", f"00-{'a' * 32}-{'b' * 16}-00", f"00-{'c' * 32}-{'d' * 16}-01"):
            assert send(served, "/v1/predict", {"ids": [1]}, {"traceparent": header}).status == 200
    assert {span.context.trace_id for span in spans()} == {int("c" * 32, 16)}


@pytest.mark.slow
def test_the_command_sends_its_spans_to_a_collector(sage_bundle, spans):
    received = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.extend(request.resource_spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    endpoint = f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    try:
        with Command("serve", sage_bundle, env={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}) as served:
            served.predict([7])
            served.process.send_signal(signal.SIGTERM)
            assert served.exit_code() == 0
    finally:
        collector.stop(0)
    [call] = spans()
    exported = [span for each in received for scope in each.scope_spans for span in scope.spans]
    [served_span] = [span for span in exported if span.name == "gnnserve.Predict"]
    assert served_span.parent_span_id == call.context.span_id.to_bytes(8)
    assert "gnnserve" in [it.value.string_value for it in received[0].resource.attributes]
