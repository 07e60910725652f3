"""This module finds OpenTelemetry's tracer, for a program that has set one up.

Such a program has already imported OpenTelemetry. So this module never imports it, and any other
program pays nothing for tracing.
"""

import sys
from typing import Any

TRACE_HEADER = "traceparent"


def current_tracer() -> Any:
    """Return the tracer that gnnserve's spans go to, or None if the program records no traces."""
    trace = sys.modules.get("opentelemetry.trace")
    if not trace or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return None
    return trace.get_tracer("gnnserve")


def traceparent_of(span: Any) -> str:
    """Return the W3C header that makes a server's span the child of `span`."""
    context = span.get_span_context()
    if not context.is_valid:
        return ""
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


def start_span(tracer: Any, name: str, kind: str, **options: Any) -> Any:
    """Start a span of the kind "CLIENT" or "SERVER"."""
    kinds = sys.modules["opentelemetry.trace"].SpanKind
    return tracer.start_span(name, kind=kinds[kind], **options)


def end_span(span: Any, code: str, request_id: str, end_time: int | None = None) -> None:
    """End the span of a call, which has ended with the gRPC status that `code` names."""
    span.set_attributes({"gnnserve.request_id": request_id, "gnnserve.code": code})
    if code != "OK":
        span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR, code)
    span.end(end_time)
