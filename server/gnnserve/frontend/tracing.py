"""This module continues a caller's trace, with a span for the call and one for each of its stages.

The spans are made once the call has ended, from its timings. So a call that is not traced costs
nothing, and a batch that several calls share appears in the trace of each.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from gnnserve.errors import ConfigError
from gnnserve.metrics import Timings
from gnnserve_client.wire.tracing import TRACE_HEADER, end_span, start_span

_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}


def record_call(
    tracer: Any, traceparent: str, method: str, code: str, request_id: str, timings: Timings
) -> None:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent = TraceContextTextMapPropagator().extract({TRACE_HEADER: traceparent})
    if not trace.get_current_span(parent).get_span_context().trace_flags.sampled:
        return
    ended = time.perf_counter()
    ended_ns = time.time_ns()

    def nanoseconds(moment: float) -> int:
        """Convert a moment on `time.perf_counter` to one on the wall clock, within the call."""
        return ended_ns - round(1e9 * (ended - min(max(moment, timings.started), ended)))

    began_ns = nanoseconds(timings.started)
    name = f"gnnserve.{method}"
    span = start_span(tracer, name, "SERVER", context=parent, start_time=began_ns)
    within = trace.set_span_in_context(span)
    for stage, started, seconds in timings.stages():
        stage_span = tracer.start_span(stage, within, start_time=nanoseconds(started))
        stage_span.end(nanoseconds(started + seconds))
    end_span(span, code, request_id, ended_ns)


@contextmanager
def exporting_traces() -> Iterator[None]:
    """Send this process's spans to the collector that OpenTelemetry's variables name, if any.

    Raises:
        ConfigError: The variables name a collector, and the packages or the protocol are missing.
    """
    if not _setting("ENDPOINT"):
        yield
        return
    protocol = _setting("PROTOCOL") or "grpc"
    if protocol not in _EXPORTERS:
        raise ConfigError(f"the OTLP protocol is {protocol!r}, but must be grpc or http/protobuf")
    try:
        from opentelemetry import trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        package = f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}"
        exporter = import_module(f"{package}.trace_exporter").OTLPSpanExporter()
    except ImportError:
        raise ConfigError("to send traces, install the extra: pip install '.[otel]'") from None
    service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "gnnserve"}
    provider = TracerProvider(resource=Resource.create(service))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def _setting(name: str) -> str | None:
    variables = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return next(filter(None, map(os.environ.get, variables)), None)
