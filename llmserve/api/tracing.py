"""Exports OpenTelemetry spans. Its packages are optional, so they are imported on first use."""

from collections.abc import Mapping
from typing import Any

from starlette.types import Scope

from llmserve import __version__

_ATTRIBUTES = {
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "error": "error.type",
}


class Span:
    def __init__(self, span: Any) -> None:
        self._span = span
        context = span.get_span_context()
        self.trace_id = f"{context.trace_id:032x}"
        self.traceparent = f"00-{self.trace_id}-{context.span_id:016x}-{context.trace_flags:02x}"

    def end(self, fields: Mapping[str, Any]) -> None:
        from opentelemetry.trace import StatusCode

        for name, value in fields.items():
            if value is not None:
                self._span.set_attribute(_ATTRIBUTES.get(name, f"llmserve.{name}"), value)
        if "outcome" in fields:  # On other routes, the path may be any text that a client sent.
            self._span.update_name(f"{fields['method']} {fields['path']}")
        if fields.get("outcome") == "failed" or fields.get("status", 0) >= 500:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


class Tracer:
    def __init__(self, endpoint: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        ours = Resource.create({"service.name": "llmserve", "service.version": __version__})
        provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer, self._kind = provider.get_tracer("llmserve"), SpanKind.SERVER
        self._propagator = TraceContextTextMapPropagator()

    def start(self, scope: Scope) -> Span:
        headers = {n.decode(): v.decode("latin-1") for n, v in scope["headers"] if b"trace" in n}
        parent = self._propagator.extract(headers)
        return Span(self._tracer.start_span(scope["method"], parent, self._kind))
